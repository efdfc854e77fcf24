//! Rows: small values under keys of any length, in order. They are a second log-structured merge
//! tree beside the index, with the same layers, generations and checkpoints, so that one
//! transaction, snapshot or clone covers blocks and rows alike.
//!
//! Invariant: within a run, the versions of one key lie together, newest generation first.

mod changes;
mod leaf;
mod run;
mod search;

pub use leaf::Leaf;
pub use run::{Run, RunBuilder, Section, Unwritten};
pub use search::Scanned;

use crate::index::Version;
use crate::key::DatasetId;
use bytes::Bytes;

pub const MAX_KEY_BYTES: usize = 2048;
pub const MAX_VALUE_BYTES: usize = 1 << 20;
const DATASET_BYTES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// The dataset's id, then the dataset's own key.
    pub key: Bytes,
    pub generation: u64,
    /// `None` hides older versions.
    pub value: Option<Bytes>,
}

impl Version for Row {
    fn dataset(&self) -> DatasetId {
        DatasetId(u32::from_be_bytes(*self.key.first_chunk().expect("a key starts with its dataset")))
    }

    fn generation(&self) -> u64 {
        self.generation
    }

    fn is_hole(&self) -> bool {
        self.value.is_none()
    }
}

pub fn full_key(dataset: DatasetId, key: &[u8]) -> Vec<u8> {
    [&dataset.0.to_be_bytes(), key].concat()
}

/// The least key that is greater than `key`.
pub fn just_after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}
