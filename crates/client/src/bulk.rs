//! The bulk path: large transfers go between the gateway and the drives, and the owner only keeps
//! the addresses.
//!
//! Invariant: it is only ever a short cut. Whatever goes wrong, the request goes by the owner instead.

use crate::attachment::{Attachment, Shared, Touch};
use crate::{Client, Operation};
use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use varve_cluster::{DriveId, Flash, PoolRecord, StoreId};
use varve_io::{Error, Payload, Result};
use varve_pool::Native;
use varve_store::{
    BLOCK_BYTES, Found, Grant, Located, Packer, Placed, RequestId, SessionId, Store, Suspicion, interrupted,
};

const LEAST_BYTES: u64 = 256 << 10;
/// After this many bytes written in order, writes of the next size count as part of a stream.
const STREAM_BYTES: u64 = 1 << 20;
const LEAST_STREAM_BYTES: u64 = 64 << 10;
/// How long a write waits for a grant that is on its way.
const GRANT_WAIT: Duration = Duration::from_millis(200);
/// The same where the journal would have the data written twice, and wear the flash, or where
/// grants are preferred.
const PATIENT_GRANT_WAIT: Duration = Duration::from_secs(3);
/// A store that falls idle revokes both of a gateway's grants, and the gateway is not told.
const PREFERRED_TRIES: usize = 3;
/// A gateway that has filled a grant this lately is streaming.
const STREAM_TIME: Duration = Duration::from_secs(5);
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub struct AskGrant(SessionId);

impl Operation for AskGrant {
    const METHOD: u16 = 202;
    type Reply = Grant;

    async fn run(self, store: &Store) -> Result<Grant> {
        store.grant(&*store.sessions().get(self.0)?).await
    }
}

/// Asks for one that has a piece on one of these drives, if that is to be had.
#[derive(Clone, Serialize, Deserialize)]
pub struct AskNearGrant(SessionId, Vec<DriveId>);

impl Operation for AskNearGrant {
    const METHOD: u16 = 206;
    type Reply = Grant;

    async fn run(self, store: &Store) -> Result<Grant> {
        store.grant_near(&*store.sessions().get(self.0)?, &self.1).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GiveBack {
    caller: u64,
    segment: u64,
}

impl Operation for GiveBack {
    const METHOD: u16 = 203;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        store.give_back(self.caller, self.segment);
        Ok(())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Examine(Suspicion);

impl Operation for Examine {
    const METHOD: u16 = 204;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        store.examine(self.0).await;
        Ok(())
    }
}

/// A grant. It is given back when the last write that uses it has ended.
struct Lot {
    packer: RefCell<Packer>,
    home: (Client, StoreId, u64),
}

impl Drop for Lot {
    fn drop(&mut self) {
        let (client, store, caller) = &self.home;
        client.post(*store, GiveBack { caller: *caller, segment: self.packer.get_mut().segment() });
    }
}

#[derive(Default)]
pub struct Lots {
    /// The one being filled, and the next.
    open: RefCell<VecDeque<Rc<Lot>>>,
    asking: Cell<bool>,
    is_tiered: Cell<bool>,
    is_preferred: Cell<bool>,
    filled: Cell<Option<Instant>>,
    refused: Cell<Option<Instant>>,
    answered: Notify,
    /// What the last writes have covered without a gap.
    stream: Cell<(u64, u64)>,
}

impl Shared {
    /// A gateway only follows layouts, and needs to know nothing of the pool.
    fn pool(&self) -> Native {
        Native::new(self.client.reach().clone(), PoolRecord::default(), self.store.get(), Flash::Auto)
    }

    /// Each gateway that attaches interrupts the sessions of the others, but leaves them their grants.
    /// Returns whether this one has been resumed, and should try again before it turns to the journal.
    async fn outlasts(&self, error: &Error) -> bool {
        self.lots.is_preferred.get() && *error == interrupted() && Box::pin(self.perform(Touch)).await.is_ok()
    }

    /// Also returns whose it is.
    async fn ask_grant(&self) -> Result<(Grant, u64)> {
        let (lots, mut caller) = (&self.lots, 0);
        let mut note = |session: SessionId| {
            caller = session.caller;
            session
        };
        // Only a stream is sure to use the grants that it passes over, so that placement stays even.
        let streams =
            lots.is_preferred.get() && lots.filled.get().is_some_and(|at| at.elapsed() < STREAM_TIME);
        let drives: Vec<_> = self.client.reach().shelf.inventory().drives.keys().copied().collect();
        let grant = match streams && !drives.is_empty() {
            true => self.attempt(|session| AskNearGrant(note(session), drives)).await?,
            false => self.attempt(|session| AskGrant(note(session))).await?,
        };
        Ok((grant, caller))
    }

    fn ask_ahead(self: &Rc<Self>) {
        let lots = &self.lots;
        let has_spare = lots.open.borrow().iter().any(|lot| !lot.packer.borrow().is_begun());
        if has_spare
            || lots.refused.get().is_some_and(|at| at.elapsed() < REFUSAL_PAUSE)
            || lots.asking.replace(true)
        {
            return;
        }
        let shared = self.clone();
        tokio::task::spawn_local(async move {
            let store = shared.store.get();
            let mut outcome = shared.ask_grant().await;
            while let Err(error) = &outcome
                && shared.outlasts(error).await
                && shared.store.get() == store
            {
                outcome = shared.ask_grant().await;
            }
            let pack = |(grant, caller): (Grant, u64)| {
                shared.lots.is_tiered.set(grant.is_tiered);
                Ok((Packer::new(grant, &shared.pool(), shared.client.resources())?, caller))
            };
            // The key is derived from the store's id.
            let outcome =
                outcome.and_then(
                    |granted| if shared.store.get() == store { Ok(granted) } else { Err(interrupted()) },
                );
            match outcome.and_then(pack) {
                Ok((packer, caller)) => {
                    let (packer, home) = (packer.into(), (shared.client.clone(), store, caller));
                    shared.lots.open.borrow_mut().push_back(Rc::new(Lot { packer, home }));
                }
                Err(error) => {
                    tracing::debug!("large writes go by the journal for a moment: {error}");
                    shared.lots.refused.set(Some(Instant::now()));
                }
            }
            shared.lots.asking.set(false);
            shared.lots.answered.notify_waiters();
        });
    }

    /// The grant to fill, unless none is to be had just now.
    async fn lot(self: &Rc<Self>) -> Option<Rc<Lot>> {
        loop {
            // A grant means nothing to a store that the dataset has since moved to.
            self.lots.open.borrow_mut().retain(|lot| lot.home.1 == self.store.get());
            if let Some(first) = self.lots.open.borrow().front() {
                return Some(first.clone());
            }
            self.ask_ahead();
            if !self.lots.asking.get()
                || self.lots.refused.get().is_some_and(|at| at.elapsed() < REFUSAL_PAUSE)
            {
                return None;
            }
            let is_patient = self.lots.is_tiered.get() || self.lots.is_preferred.get();
            let wait = if is_patient { PATIENT_GRANT_WAIT } else { GRANT_WAIT };
            if timeout(wait, self.lots.answered.notified()).await.is_err() {
                self.lots.refused.set(Some(Instant::now()));
            }
        }
    }

    async fn place(self: &Rc<Self>, data: &[u8]) -> Option<(Rc<Lot>, Result<Placed>)> {
        loop {
            let lot = self.lot().await?;
            if lot.packer.borrow().stripe_blocks().is_some_and(|blocks| blocks * BLOCK_BYTES != data.len()) {
                return None;
            }
            let append = lot.packer.borrow_mut().append(&self.pool(), data);
            if let Some(append) = append {
                self.ask_ahead();
                return Some((lot, append.await));
            }
            if !lot.packer.borrow().is_begun() {
                return None;
            }
            self.lots.open.borrow_mut().pop_front();
            self.lots.filled.set(Some(Instant::now()));
        }
    }
}

impl Client {
    /// A smaller write fits in one transaction, and is better off there.
    pub fn least_bulk_bytes(&self) -> u64 {
        LEAST_BYTES.min(self.reach().shelf.inventory().segment_bytes() / 8)
    }
}

impl Attachment {
    /// Where the dataset was when it was last heard of.
    pub fn store(&self) -> StoreId {
        self.0.store.get()
    }

    /// Large writes will wait seconds for a grant, and try several, rather than burden the owner.
    pub fn prefer_grants(&self) {
        self.0.lots.is_preferred.set(true);
    }

    /// Whether a write of whole blocks should go by [`Self::write_in_bulk`].
    pub fn is_bulk(&self, offset: u64, bytes: u64) -> bool {
        if bytes < 4 * BLOCK_BYTES as u64 {
            return false;
        }
        let Shared { client, store, lots, .. } = &*self.0;
        let start =
            Some(lots.stream.get()).filter(|(_, end)| *end == offset).map_or(offset, |(start, _)| start);
        lots.stream.set((start, offset + bytes));
        let (large, streams) = match client.cores().owner(store.get()) {
            Some(_) => {
                let favours =
                    client.owned(store.get()).map_or((false, false), |store| store.favours_grants());
                lots.is_tiered.set(favours.0);
                favours
            }
            None => (client.cores().is_clustered(), false),
        };
        (large && bytes >= client.least_bulk_bytes())
            || (streams && bytes >= LEAST_STREAM_BYTES && offset - start >= STREAM_BYTES)
    }

    /// Writes `data` in parts. For the part at some offset, `commit` gives the operation that names
    /// its placed blocks, and `write` the one that carries it to the owner. The future must not be dropped.
    pub async fn write_in_bulk<C: Operation, W: Operation<Reply = C::Reply>, All: FromIterator<C::Reply>>(
        &self,
        data: Bytes,
        commit: impl Fn(SessionId, RequestId, u64, Placed) -> C,
        write: impl Fn(SessionId, RequestId, u64, Bytes) -> W,
    ) -> Result<All> {
        let shared = &self.0;
        let stripe_blocks = shared.lot().await.and_then(|lot| lot.packer.borrow().stripe_blocks());
        let most_blocks = varve_store::bulk_blocks(shared.client.reach().shelf.inventory().segment_bytes());
        let part_bytes = stripe_blocks.unwrap_or(most_blocks) * BLOCK_BYTES;
        let write_part = async |offset: usize| {
            let (part, ticket) =
                (data.slice(offset..data.len().min(offset + part_bytes)), shared.ticket().await);
            for _ in 0..if shared.lots.is_preferred.get() { PREFERRED_TRIES } else { 1 } {
                let Some((lot, placed)) = shared.place(&part).await else { break };
                while let Ok(placed) = placed
                    && lot.home.1 == shared.store.get()
                {
                    match shared.attempt(|session| commit(session, ticket.id(), offset as u64, placed)).await
                    {
                        Ok(reply) => return Ok(reply),
                        Err(error) if shared.outlasts(&error).await => {}
                        Err(_) => break,
                    }
                }
                shared.lots.open.borrow_mut().retain(|other| !Rc::ptr_eq(other, &lot));
            }
            shared.perform(|session| write(session, ticket.id(), offset as u64, part.clone())).await
        };
        join_all((0..data.len()).step_by(part_bytes).map(write_part)).await.into_iter().collect()
    }

    /// Reads blocks, straight from the nearest drives if the owner says where they lie. `make` is told
    /// whether it may say so.
    pub async fn read<O: Operation<Reply = Found>>(
        &self,
        make: impl Fn(SessionId, bool) -> O,
    ) -> Result<Payload> {
        let mut may_locate = true;
        loop {
            match self.ask(|session| make(session, may_locate)).await? {
                Found::Data(data) => return Ok(data.0),
                Found::Located(located) => {
                    if let Ok(data) = Box::pin(self.fetch(located)).await {
                        return Ok(data);
                    }
                }
                Found::Withheld => {}
            }
            may_locate = false;
        }
    }

    /// After any failure, ask the owner for the data instead.
    pub async fn fetch(&self, located: Located) -> Result<Payload> {
        let (payload, suspicions) = located.read(Rc::new(self.0.pool()), self.0.client.resources()).await;
        suspicions
            .into_iter()
            .take(4)
            .for_each(|suspicion| self.0.client.post(self.0.store.get(), Examine(suspicion)));
        payload
    }
}
