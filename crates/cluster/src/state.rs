//! The interface of a cluster-state engine.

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

/// A linearizable, durable key-value store. Every call ends, if need be with `Unavailable`.
pub trait State: Send + Sync {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>>;

    /// In key order.
    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>>;

    /// Makes all the changes or none. `None` means that some key was not at its expected revision.
    /// After an error, the changes may have been made, or may yet be.
    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>>;
}
