//! A session is one client's connection to one dataset, as the store's present owner knows it.
//!
//! Invariant: once a session is fenced, none of its writes enters the journal. So a write that was
//! held up cannot land after its client has given up, reconnected and written again.
//!
//! Protocols such as NBD do not say who a client is, so any new connection to a dataset may be a
//! reconnection. It therefore suspends the dataset's sessions on other nodes. A gateway that is well
//! resumes them at once. One that has been silent for [`STALLED_AFTER`] may not.

use crate::catalog::Moment;
use crate::key::DatasetId;
use serde::{Deserialize, Serialize};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::Instant;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Error, Result, error, fail};

pub const STALLED_AFTER: Duration = Duration::from_secs(5);
/// Of the sessions of silent gateways, this many are remembered.
const MOST_SILENT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionId {
    /// Random, and the same at every owner.
    pub caller: u64,
    /// It rises each time that the session is resumed, which fences what went before.
    pub attempt: u32,
}

/// Who a client says it is, where its protocol tells. A new session ends an older one with the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// The way by which it has come.
    pub path: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Suspended,
    Ended,
}

pub struct Session {
    pub id: SessionId,
    pub dataset: DatasetId,
    pub moment: Moment,
    /// When a gateway on another node last showed that it is there.
    seen: Cell<Option<Instant>>,
    state: Cell<State>,
    /// What it writes is counted elsewhere.
    pub is_beyond_quota: Cell<bool>,
    pub client: OnceCell<Identity>,
    /// Whether it may read, and whether it may write, once its dataset has worked that out.
    pub rights: Cell<Option<(bool, bool)>>,
    /// Its dataset has been found to keep all of its data in the store.
    pub is_self_contained: Cell<bool>,
}

/// What a request gets from a session that cannot be resumed.
pub fn ended() -> Error {
    error!(Conflict, "this connection has been ended; connect again")
}

/// What a request gets from a session that has to be resumed.
pub fn interrupted() -> Error {
    error!(Unavailable, "this connection has been interrupted")
}

impl Session {
    /// After `Unavailable` the session may be resumed.
    pub fn check(&self) -> Result<()> {
        match self.state.get() {
            State::Open => Ok(()),
            State::Suspended => Err(interrupted()),
            State::Ended => Err(ended()),
        }
    }

    /// Its gateway has stalled or died.
    pub fn is_silent(&self) -> bool {
        self.seen.get().is_some_and(|seen| seen.elapsed() >= STALLED_AFTER)
    }

    /// Its gateway is on another node.
    pub fn is_remote(&self) -> bool {
        self.seen.get().is_some()
    }

    fn fence(&self, state: State) {
        if self.state.get() != State::Ended && !broken(Fault::IgnoreSessionFence) {
            self.state.set(state);
        }
    }
}

#[derive(Default)]
pub struct Sessions(RefCell<BTreeMap<u64, Rc<Session>>>);

impl Sessions {
    /// Returns whether it takes the place of an earlier attempt.
    pub(crate) fn begin(
        &self,
        id: SessionId,
        dataset: DatasetId,
        moment: Moment,
        remote: bool,
        first: bool,
    ) -> Result<bool> {
        let mut sessions = self.0.borrow_mut();
        if let Some(old) = sessions.get(&id.caller) {
            if old.state.get() == State::Suspended && old.is_silent() && !broken(Fault::ResumeStalled) {
                old.state.set(State::Ended);
            }
            if old.state.get() == State::Ended {
                return Err(ended());
            }
            if old.id.attempt >= id.attempt {
                fail!(Unavailable, "this connection has been resumed since");
            }
            old.fence(State::Suspended);
        }
        let is_rival = |other: &&Rc<Session>| {
            other.dataset == dataset && other.moment == Moment::NOW && other.is_remote()
        };
        if first && moment == Moment::NOW {
            sessions.values().filter(is_rival).for_each(|other| other.fence(State::Suspended));
        }
        let silent = || sessions.values().filter(|session| session.is_silent());
        if let Some(oldest) =
            silent().nth(MOST_SILENT).and(silent().min_by_key(|old| old.seen.get())).cloned()
        {
            oldest.fence(State::Ended);
            sessions.remove(&oldest.id.caller);
        }
        let (seen, state) = (Cell::new(remote.then(Instant::now)), Cell::new(State::Open));
        let (is_beyond_quota, client, rights, is_self_contained) = Default::default();
        let session =
            Session { id, dataset, moment, seen, state, is_beyond_quota, client, rights, is_self_contained };
        Ok(sessions.insert(id.caller, Rc::new(session)).is_some())
    }

    /// Also shows that its gateway is there.
    pub fn get(&self, id: SessionId) -> Result<Rc<Session>> {
        let found = self.0.borrow().get(&id.caller).filter(|session| session.id == id).cloned();
        let session = found.ok_or_else(interrupted)?;
        session.check()?;
        session.seen.set(session.is_remote().then(Instant::now));
        Ok(session)
    }

    /// Ends the session against its gateway's will. It cannot be resumed.
    pub fn evict(&self, session: &Session) {
        session.fence(State::Ended);
    }

    /// Has the dataset's gateways resume their sessions before they go on.
    pub fn suspend(&self, dataset: DatasetId) {
        self.matching(|session| session.dataset == dataset)
            .iter()
            .for_each(|session| session.fence(State::Suspended));
    }

    pub(crate) fn end(&self, caller: u64) {
        if let Some(session) = self.0.borrow_mut().remove(&caller) {
            session.fence(State::Ended);
        }
    }

    pub(crate) fn is_live(&self, caller: u64) -> bool {
        self.0.borrow().get(&caller).is_some_and(|session| !session.is_silent())
    }

    /// Those that have not ended.
    pub fn matching(&self, matches: impl Fn(&Session) -> bool) -> Vec<Rc<Session>> {
        let sessions = self.0.borrow();
        sessions
            .values()
            .filter(|session| session.state.get() != State::Ended && matches(session))
            .cloned()
            .collect()
    }
}
