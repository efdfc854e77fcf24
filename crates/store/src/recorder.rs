//! Publishes the store's record: first in the cluster state, then as a note on the drives.
//!
//! Invariant: a new root or journal segment is acted on only once both have it. So the drives alone
//! always know a root whose segments all exist, and every journal segment that was written.

use std::time::Duration;
use tokio::sync::{Mutex, MutexGuard};
use varve_cluster::{Epoch, Records, StoreRecord, Versioned};
use varve_io::sabotage::{Fault, broken};
use varve_io::{ErrorKind, Result};
use varve_pool::{Note, Pool, PoolError};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Recorder {
    records: Records,
    pub tenant: String,
    record: Mutex<Versioned<StoreRecord>>,
}

/// While this is held, nobody else makes journal segments or changes the record.
pub struct Pen<'a> {
    records: &'a Records,
    record: MutexGuard<'a, Versioned<StoreRecord>>,
}

impl Recorder {
    pub fn new(records: Records, record: Versioned<StoreRecord>) -> Self {
        Self { records, tenant: record.record.tenant.clone(), record: Mutex::new(record) }
    }

    /// No segments are on their way onto the record.
    pub fn is_idle(&self) -> bool {
        self.record.try_lock().is_ok()
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub async fn take(&self) -> Pen<'_> {
        Pen { records: &self.records, record: self.record.lock().await }
    }
}

/// These try for as long as it takes, so their outcome is never in doubt. They fail only when the
/// store has a newer owner.
impl Pen<'_> {
    pub async fn publish(&mut self, pool: &dyn Pool, change: impl FnOnce(&mut StoreRecord)) -> Result<()> {
        let mut next = self.record.record.clone();
        change(&mut next);
        next.version += 1;
        let mut warned = false;
        self.record.revision = loop {
            match self.records.swap(&self.record.name, self.record.revision, Some(&next)).await {
                Ok(revision) => break revision,
                Err(error) if error.kind == ErrorKind::Conflict => return Err(error),
                Err(_) if std::mem::replace(&mut warned, true) => {}
                Err(error) => {
                    tracing::warn!("{} cannot publish, and will keep trying: {error}", pool.store())
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        self.record.record = next;
        self.note(pool).await
    }

    pub async fn note(&self, pool: &dyn Pool) -> Result<()> {
        let record = &self.record.record;
        let tenant = if record.vault == 0 { record.tenant.clone() } else { String::new() };
        let body = varve_cluster::encode(&StoreRecord { tenant, ..record.clone() });
        let note = Note { subject: record.id, generation: record.generation, version: record.version, body };
        if broken(Fault::SkipNotes) && record.version > 2 {
            return Ok(());
        }
        loop {
            match pool.note(Epoch(record.epoch), note.clone()).await {
                outcome @ (Ok(()) | Err(PoolError::Fenced)) => return Ok(outcome?),
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }
}
