//! The interface of a cluster-state engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use varve_io::{LocalFuture, Result};

/// Rises with each commit. A key that does not exist has revision zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// The commit that last changed it.
    pub revision: Revision,
}

/// Sets or deletes a key that is still at the revision expected.
#[derive(Clone, Debug)]
pub struct Change {
    pub key: String,
    pub expected: Revision,
    pub value: Option<Vec<u8>>,
}

/// A linearizable, durable key-value store.
pub trait State: Send + Sync {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>>;

    /// In key order.
    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>>;

    /// Makes all the changes or none. `None` means that some key was not at its expected revision.
    /// After an error, the changes may or may not have been made.
    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>>;

    /// The right to answer reads for the stores that the caller owns.
    fn lease(&self) -> LocalFuture<'_, Result<Lease>>;
}

/// While this holds, no other owner serves the holder's stores. Its engine ends it.
///
/// The embedded engine's leases last as long as its lock on the state file.
#[derive(Clone, Debug, Default)]
pub struct Lease {
    ended: Arc<AtomicBool>,
}

impl Lease {
    pub fn holds(&self) -> bool {
        !self.ended.load(Ordering::Acquire)
    }

    pub fn end(&self) {
        self.ended.store(true, Ordering::Release);
    }
}
