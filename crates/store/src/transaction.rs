//! A transaction is a list of effects on keys. They reach the journal in one frame, or not at all.

use crate::catalog::{Action, Change};
use crate::key::{BLOCK_BYTES, DatasetId, Key, MAX_BLOCKS};
use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;
use varve_pool::Reserve;

/// Consecutive blocks of one object.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Stretch {
    #[prost(uint32, tag = "1")]
    dataset: u32,
    #[prost(uint64, tag = "2")]
    object: u64,
    #[prost(uint64, tag = "3")]
    block: u64,
    #[prost(uint64, tag = "4")]
    pub blocks: u64,
}

impl Stretch {
    fn new(key: Key, blocks: u64) -> Self {
        assert!(blocks > 0 && blocks <= MAX_BLOCKS - key.block());
        Self { dataset: key.dataset().0, object: key.object(), block: key.block(), blocks }
    }

    pub fn key(&self) -> Key {
        Key::new(DatasetId(self.dataset), self.object, self.block)
    }
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Kind {
    /// These keys now name the frame's next cells.
    #[prost(message, tag = "1")]
    Write(Stretch),
    #[prost(message, tag = "2")]
    Zero(Stretch),
    #[prost(message, boxed, tag = "3")]
    Catalog(Box<Change>),
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Effect {
    #[prost(oneof = "Kind", tags = "1, 2, 3")]
    pub kind: Option<Kind>,
}

#[derive(Default)]
pub struct Transaction {
    pub(crate) effects: SmallVec<[Effect; 1]>,
    pub(crate) data: SmallVec<[Bytes; 1]>,
    pub(crate) effects_bytes: usize,
    pub(crate) blocks: usize,
    frees_space: bool,
}

impl Transaction {
    /// `data` is whole blocks. A transaction takes at most [`crate::Store::transaction_blocks`].
    pub fn write(mut self, key: Key, data: Bytes) -> Self {
        assert!(data.len().is_multiple_of(BLOCK_BYTES));
        let blocks = data.len() / BLOCK_BYTES;
        self.blocks += blocks;
        self.data.push(data);
        self.with(Kind::Write(Stretch::new(key, blocks as u64)))
    }

    pub fn zero(self, key: Key, blocks: u64) -> Self {
        self.with(Kind::Zero(Stretch::new(key, blocks)))
    }

    /// The caller holds [`crate::Store::lock_catalog`], and has checked that the action makes sense.
    pub fn change(self, dataset: DatasetId, action: Action) -> Self {
        self.with(Kind::Catalog(Box::new(Change { dataset: dataset.0, action: Some(action) })))
    }

    /// Lets the transaction use the reserve that keeps a full pool able to delete.
    pub fn freeing_space(mut self) -> Self {
        self.frees_space = true;
        self
    }

    fn with(mut self, kind: Kind) -> Self {
        let effect = Effect { kind: Some(kind) };
        let bytes = effect.encoded_len();
        self.effects_bytes += bytes + prost::length_delimiter_len(bytes);
        self.effects.push(effect);
        self
    }

    pub(crate) fn reserve(&self) -> Reserve {
        if self.frees_space { Reserve::Delete } else { Reserve::Write }
    }

    /// About what it adds to a frame.
    pub(crate) fn bytes(&self) -> u64 {
        (self.effects_bytes + self.blocks * crate::cell::CELL_BYTES) as u64
    }
}
