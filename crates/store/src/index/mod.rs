//! The index: a log-structured merge tree from keys to runs of addresses.
//!
//! New entries go to a [`Layer`] in memory. Layers are flushed to a [`Run`] of pages, and runs are
//! merged. A newer layer or run hides an older one, so a write reads nothing.
//!
//! Invariant: within a run, two entries cover either the same keys or none of the same. Those that
//! cover the same keys form a *stack*, newest generation first.

mod changes;
mod layer;
mod merge;
mod page;
mod run;
mod search;
mod sift;

pub use layer::Layer;
pub use merge::{Merge, Output, Source};
pub use page::Page;
pub use run::{Run, Section};
pub use search::Piece;
pub use sift::{Sieve, Version};

use crate::key::{Address, DatasetId, Key};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub key: Key,
    pub blocks: u64,
    pub generation: u64,
    /// Of the first block. The others follow it.
    pub address: Address,
}

impl Entry {
    pub fn end(&self) -> Key {
        self.key.plus(self.blocks)
    }

    /// The part that lies between two keys, which must not be empty.
    pub fn clip(&self, from: Key, to: Key) -> Self {
        let (key, end) = (self.key.max(from), self.end().min(to));
        debug_assert!(key < end);
        Self {
            key,
            blocks: end.since(key),
            generation: self.generation,
            address: self.address.plus(key.since(self.key)),
        }
    }
}

impl Version for Entry {
    fn dataset(&self) -> DatasetId {
        self.key.dataset()
    }

    fn generation(&self) -> u64 {
        self.generation
    }

    fn is_hole(&self) -> bool {
        self.address.is_hole()
    }
}
