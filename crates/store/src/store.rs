//! What datasets may do with a store.

use crate::catalog::{Catalog, Moment};
use crate::counts::Count;
use crate::key::{BLOCK_BYTES, DatasetId, Key};
use crate::lock::{Access, RangeGuard};
use crate::owner::{Owner, add};
use crate::requests::{Done, RequestId};
use crate::session::{STALLED_AFTER, Session, SessionId, Sessions};
use crate::transaction::{Kind, Transaction};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use varve_cluster::{Epoch, NodeId, PoolId, Records, StoreId};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Error, Payload, Result, error, fail};

/// [`Store::map`] answers for less than it was asked rather than gather more pieces than this.
const MAP_PIECES: usize = 1 << 14;

/// A handle on a store that this core owns.
#[derive(Clone)]
pub struct Store(pub(crate) Rc<Owner>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub blocks: u64,
    pub hole: bool,
}

impl Store {
    pub fn id(&self) -> StoreId {
        self.0.pool().store()
    }

    pub fn epoch(&self) -> Epoch {
        self.0.epoch
    }

    pub fn pool(&self) -> PoolId {
        self.0.pool().id()
    }

    /// Fails unless what the store holds may be shown just now.
    pub fn check(&self) -> Result<()> {
        let owner = &self.0;
        if !owner.lease.holds() && !broken(Fault::IgnoreLease) {
            fail!(Unavailable, "the owner of {} cannot renew its lease; see `varve status`", self.id());
        }
        if owner.tail_in_doubt.get() && !owner.desk.settled.get() && owner.lease.holder().is_some() {
            fail!(Unavailable, "{} needs more drives to finish its takeover; see `varve status`", self.id());
        }
        owner.check()
    }

    /// Fails once the store has closed, been fenced or lost its lease. Then only a new opening can serve it.
    pub fn check_open(&self) -> Result<()> {
        if self.0.lease.has_ended() {
            fail!(Unavailable, "the lease on {} has ended", self.id());
        }
        self.0.check()
    }

    /// The owner's node, in a cluster.
    pub fn node(&self) -> Option<NodeId> {
        self.0.lease.holder().map(|holder| NodeId(holder.node))
    }

    pub fn tenant(&self) -> &str {
        &self.0.recorder.tenant
    }

    pub fn records(&self) -> &Records {
        self.0.recorder.records()
    }

    /// Begins a session, or resumes one that began when this function returned `since`.
    ///
    /// Afterwards it is settled which of its earlier requests took effect. The caller holds the catalog.
    pub async fn begin_session(
        &self,
        id: SessionId,
        (dataset, moment): (DatasetId, Moment),
        remote: bool,
        since: Option<u64>,
    ) -> Result<u64> {
        let owner = &self.0;
        self.check()?;
        if since.is_some_and(|since| !owner.requests.borrow().remembers(id.caller, since)) {
            fail!(Conflict, "this connection was away for too long; connect again");
        }
        if owner.sessions.begin(id, dataset, moment, remote, since.is_none())? {
            owner.drain_journal().await?;
        }
        Ok(owner.requests.borrow().clock())
    }

    /// Waits until the gateways that are well have resumed their sessions after a change of owner.
    pub async fn await_sessions(&self) {
        if self.node().is_some() && self.epoch() > Epoch(1) {
            tokio::time::sleep_until(self.0.opened.get() + STALLED_AFTER / 2).await;
        }
    }

    /// Fences a session for good, at its gateway's word.
    pub fn end_session(&self, caller: u64) {
        self.0.sessions.end(caller);
        self.0.requests.borrow_mut().release(caller);
        self.0.revoke_grants(|holder, _| holder == caller);
    }

    pub fn catalog(&self) -> Rc<Catalog> {
        self.0.view().catalog.clone()
    }

    pub fn sessions(&self) -> &Sessions {
        &self.0.sessions
    }

    /// Held from reading the catalog until a change to it is committed.
    pub async fn lock_catalog(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.0.catalog_lock.lock().await
    }

    pub async fn lock(&self, keys: Range<Key>, access: Access) -> RangeGuard<'_> {
        self.0.locks.lock(keys, access).await
    }

    /// The most blocks that one transaction should write.
    pub fn transaction_blocks(&self) -> usize {
        (self.0.shape.get().segment_bytes as usize / 8 / BLOCK_BYTES).min(128)
    }

    /// Returns when the transaction is durable on every copy, and visible.
    pub async fn commit(&self, mut transaction: Transaction, session: Option<&Session>) -> Result<()> {
        if let Some(receipt) = session.and_then(|session| transaction.receipt(session.id.caller)) {
            if self.0.requests.borrow().has(&receipt)? {
                // It counts only if every later owner will find it.
                return self.check();
            }
            transaction = transaction.with(Kind::Done(receipt));
        }
        if session.is_some_and(|session| session.is_beyond_quota.get()) {
            transaction = transaction.beyond_quota();
        }
        let admitted = self.admit(&transaction).await?;
        self.submit(admitted, transaction, session)?.await
    }

    /// Whether a request of one transaction, which starts with a row or a count, has taken effect.
    pub fn has_done(&self, session: &Session, request: RequestId) -> Result<bool> {
        self.check()?;
        self.0.requests.borrow().has(&Done::new(session.id.caller, request, 0, 0))
    }

    pub fn count(&self, dataset: DatasetId, moment: Moment) -> Count {
        self.0.counts.borrow().get(dataset, moment)
    }

    /// What a kind of dataset keeps in memory for as long as this opening lasts. It must not hold the store.
    pub fn companion<T: Default + 'static>(&self) -> Rc<T> {
        let mut companions = self.0.companions.borrow_mut();
        companions.iter().find_map(|companion| companion.clone().downcast().ok()).unwrap_or_else(|| {
            let companion = Rc::new(T::default());
            companions.push(companion.clone());
            companion
        })
    }

    /// The owner's wall clock.
    pub fn unix_seconds(&self) -> u64 {
        (self.0.resources.unix_seconds)()
    }

    /// Settles the fate of transactions that failed with `Unavailable`: they never take effect.
    pub async fn barrier(&self) -> Result<()> {
        // It names no block.
        self.commit(Transaction::default().zero(Key::default(), 1).freeing_space(), None).await
    }

    /// Blocks that were never written read as zeros.
    pub async fn read(&self, key: Key, blocks: u64, moment: Moment) -> Result<Payload> {
        self.check()?;
        add(&self.0.totals.read_bytes, blocks * BLOCK_BYTES as u64);
        add(&self.0.totals.relayed_bytes, blocks * BLOCK_BYTES as u64);
        self.0.reader().read(key, blocks, moment).await.map_err(|error| self.explain(error))
    }

    /// What looks like damage to an owner that has been replaced may be its successor's cleaning.
    pub(crate) fn explain(&self, error: Error) -> Error {
        self.check().err().unwrap_or(error)
    }

    /// Says which blocks hold data, for the whole range or for a first part of it.
    pub async fn map(&self, key: Key, mut blocks: u64, moment: Moment) -> Result<Vec<Stretch>> {
        let pieces = loop {
            self.check()?;
            match self
                .0
                .reader()
                .search(key, blocks, moment, MAP_PIECES)
                .await
                .map_err(|error| self.explain(error))?
            {
                Some(pieces) => break pieces,
                None => blocks = (blocks / 16).max(MAP_PIECES as u64),
            }
        };
        let alike = pieces.chunk_by(|a, b| a.address.is_hole() == b.address.is_hole());
        Ok(alike
            .map(|run| Stretch {
                blocks: run.iter().map(|piece| piece.blocks).sum(),
                hole: run[0].address.is_hole(),
            })
            .collect())
    }

    /// What a dataset and its snapshots hold, as of the last flush and merge. Copies count in full.
    pub fn stored_bytes(&self, dataset: DatasetId) -> u64 {
        self.0.view().tree.blocks.get(&dataset).map_or(0, |blocks| blocks * BLOCK_BYTES as u64)
    }

    /// Takes a checkpoint if it can in time, so that the next opening has little to replay.
    pub async fn checkpoint(&self, patience: Duration) {
        let _ = tokio::time::timeout(patience, self.0.ask_upkeep(false)).await;
    }

    /// Lets what is queued land, if it does in time.
    pub async fn drain(&self, patience: Duration) {
        let _ = tokio::time::timeout(patience, self.0.drain_journal()).await;
    }

    /// Stops at once. To its segments this is no different from a crash.
    pub fn close(&self) {
        self.0.halt(error!(Unavailable, "{} is closed", self.id()));
    }
}
