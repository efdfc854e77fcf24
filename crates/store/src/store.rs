//! What datasets may do with a store.

use crate::catalog::{Catalog, Moment};
use crate::key::{BLOCK_BYTES, DatasetId, Key};
use crate::lock::{Access, RangeGuard};
use crate::media::PATIENCE;
use crate::owner::{Owner, add};
use crate::session::{Session, Sessions};
use crate::transaction::Transaction;
use std::ops::Range;
use std::rc::Rc;
use varve_cluster::StoreId;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Payload, Result, error, fail};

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

    /// Fails once the store has closed or lost its lease. Then only a new opening can serve it.
    pub fn check(&self) -> Result<()> {
        if !self.0.lease.holds() && !broken(Fault::IgnoreLease) {
            fail!(Unavailable, "the lease on {} has ended", self.id());
        }
        self.0.check()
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
    pub async fn commit(&self, transaction: Transaction, session: Option<&Session>) -> Result<()> {
        assert!(transaction.blocks <= 256 && !transaction.effects.is_empty());
        self.0.admit(&transaction).await?;
        session.map_or(Ok(()), Session::check)?;
        self.0.enqueue(transaction).await
    }

    /// Settles the fate of transactions that failed with `Unavailable`: they never take effect.
    pub async fn barrier(&self) -> Result<()> {
        // No dataset has id zero.
        self.commit(Transaction::default().zero(Key::default(), 1).freeing_space(), None).await
    }

    /// Blocks that were never written read as zeros.
    pub async fn read(&self, key: Key, blocks: u64, moment: Moment) -> Result<Payload> {
        self.check()?;
        add(&self.0.totals.read_bytes, blocks * BLOCK_BYTES as u64);
        self.0.reader().read(key, blocks, moment).await
    }

    /// Says which blocks hold data, for the whole range or for a first part of it.
    pub async fn map(&self, key: Key, mut blocks: u64, moment: Moment) -> Result<Vec<Stretch>> {
        let pieces = loop {
            self.check()?;
            match self.0.reader().search(key, blocks, moment, MAP_PIECES).await? {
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

    /// What a dataset and its snapshots hold, as of the last flush and merge.
    pub fn stored_bytes(&self, dataset: DatasetId) -> u64 {
        self.0.view().tree.blocks.get(&dataset).map_or(0, |blocks| blocks * BLOCK_BYTES as u64)
    }

    /// Takes a checkpoint if it can, so that the next opening has nothing to replay, and stops.
    pub async fn close(&self) {
        let _ = tokio::time::timeout(PATIENCE / 3, self.0.ask_upkeep(false)).await;
        self.0.halt(error!(Unavailable, "{} is closed", self.id()));
    }
}
