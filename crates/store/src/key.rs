//! Keys and addresses.

use serde::{Deserialize, Serialize};

pub const BLOCK_BYTES: usize = 4096;
/// An object has at most this many blocks, which is 1 EiB.
pub const MAX_BLOCKS: u64 = (1 << 48) - 1;

/// Names a dataset within its store, for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DatasetId(pub u32);

impl DatasetId {
    /// The store keeps rows of its own under this one.
    pub(crate) const OWN: Self = Self(0);
}

/// One block of one object of a dataset. What an object is, the dataset decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub(crate) u128);

impl Key {
    pub(crate) const END: Self = Self(u128::MAX);

    pub fn new(dataset: DatasetId, object: u64, block: u64) -> Self {
        assert!(object < 1 << 48 && block <= MAX_BLOCKS);
        Self(u128::from(dataset.0) << 96 | u128::from(object) << 48 | u128::from(block))
    }

    /// Every key of the dataset.
    pub fn all_of(dataset: DatasetId) -> std::ops::Range<Self> {
        Self::new(dataset, 0, 0)..Self::new(dataset, (1 << 48) - 1, MAX_BLOCKS)
    }

    pub fn dataset(self) -> DatasetId {
        DatasetId((self.0 >> 96) as u32)
    }

    pub fn object(self) -> u64 {
        (self.0 >> 48) as u64 & MAX_BLOCKS
    }

    pub fn block(self) -> u64 {
        self.0 as u64 & MAX_BLOCKS
    }

    pub(crate) fn within(self, dataset: DatasetId) -> Self {
        Self::new(dataset, self.object(), self.block())
    }

    pub fn plus(self, blocks: u64) -> Self {
        Self(self.0 + u128::from(blocks))
    }

    /// The distance from an earlier key of the same object.
    pub(crate) fn since(self, earlier: Self) -> u64 {
        (self.0 - earlier.0) as u64
    }
}

/// A block's permanent name: the segment that it was born in, and its slot there. Segments are
/// numbered from 1. That leaves zero to stand for a hole, and the rest of segment 0 for written zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Address(pub u64);

const SLOT_BITS: u32 = 16;

impl Address {
    pub const HOLE: Self = Self(0);

    pub fn new(segment: u64, slot: u32) -> Self {
        // The last slot stays empty, so that no run of addresses reaches into the next segment.
        assert!(slot < (1 << SLOT_BITS) - 1 && segment < 1 << (64 - SLOT_BITS));
        Self(segment << SLOT_BITS | u64::from(slot))
    }

    pub fn segment(self) -> u64 {
        self.0 >> SLOT_BITS
    }

    pub fn slot(self) -> u32 {
        self.0 as u32 & ((1 << SLOT_BITS) - 1)
    }

    pub fn is_hole(self) -> bool {
        self == Self::HOLE
    }

    /// For a block of zeros that was written. Those of neighbouring keys make a run.
    pub fn zeros(key: Key) -> Self {
        Self(1 + key.block() % (1 << (SLOT_BITS - 1)))
    }

    /// Whether it names a block that takes space.
    pub fn is_stored(self) -> bool {
        self.segment() > 0
    }

    /// Further along a run. A hole goes on being a hole.
    pub fn plus(self, blocks: u64) -> Self {
        if self.is_hole() { self } else { Self(self.0 + blocks) }
    }
}
