//! A session is one client's connection to one dataset.
//!
//! Invariant: once a session is fenced, none of its writes enters the journal. So a write that was
//! held up cannot land after its client has given up, reconnected and written again.

use crate::catalog::Moment;
use crate::key::DatasetId;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_cluster::Epoch;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Result, error};

/// Holds its owner's epoch, so a later owner never takes it for one of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(u64);

pub struct Session {
    pub dataset: DatasetId,
    pub moment: Moment,
    fenced: Cell<bool>,
}

fn ended() -> varve_io::Error {
    error!(Conflict, "this connection has been ended; connect again")
}

impl Session {
    pub fn check(&self) -> Result<()> {
        if self.fenced.get() { Err(ended()) } else { Ok(()) }
    }
}

pub struct Sessions {
    open: RefCell<BTreeMap<SessionId, Rc<Session>>>,
    last: Cell<u64>,
}

impl Sessions {
    pub(crate) fn new(epoch: Epoch) -> Self {
        Self { open: RefCell::default(), last: Cell::new(u64::from(epoch.0) << 40) }
    }

    pub fn begin(&self, dataset: DatasetId, moment: Moment) -> SessionId {
        self.last.set(self.last.get() + 1);
        let id = SessionId(self.last.get());
        self.open.borrow_mut().insert(id, Rc::new(Session { dataset, moment, fenced: Cell::new(false) }));
        id
    }

    pub fn get(&self, id: SessionId) -> Result<Rc<Session>> {
        self.open.borrow().get(&id).cloned().ok_or_else(ended)
    }

    pub fn fence(&self, id: SessionId) {
        if let Some(session) = self.open.borrow_mut().remove(&id) {
            session.fenced.set(!broken(Fault::IgnoreSessionFence));
        }
    }

    pub fn matching(&self, matches: impl Fn(&Session) -> bool) -> Vec<SessionId> {
        self.open.borrow().iter().filter(|(_, session)| matches(session)).map(|(id, _)| *id).collect()
    }
}
