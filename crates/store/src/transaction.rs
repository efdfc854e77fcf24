//! A transaction is a list of effects on keys. They reach the journal in one frame, or not at all.

use crate::catalog::{Action, Change};
use crate::counts::{Count, Counted};
use crate::groups::Groups;
use crate::key::{Address, BLOCK_BYTES, DatasetId, Key, MAX_BLOCKS};
use crate::references::{Referral, Source};
use crate::requests::{Clocks, Done, RequestId};
use crate::rows::{MAX_KEY_BYTES, MAX_VALUE_BYTES, full_key};
use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;
use std::rc::Rc;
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
    pub fn new(key: Key, blocks: u64) -> Self {
        assert!(blocks > 0 && blocks <= MAX_BLOCKS - key.block());
        Self { dataset: key.dataset().0, object: key.object(), block: key.block(), blocks }
    }

    pub fn key(&self) -> Key {
        Key::new(DatasetId(self.dataset), self.object, self.block)
    }
}

/// These keys now name consecutive cells of a granted segment.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Placement {
    #[prost(message, required, tag = "1")]
    pub stretch: Stretch,
    #[prost(uint64, tag = "2")]
    pub address: u64,
}

/// Without a value, it removes the row.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct RowChange {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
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
    #[prost(message, tag = "4")]
    Place(Placement),
    #[prost(message, tag = "5")]
    Done(Done),
    /// Comes before the requests that a dataset brings from another store.
    #[prost(message, tag = "6")]
    Inherit(Clocks),
    #[prost(message, boxed, tag = "7")]
    Row(Box<RowChange>),
    #[prost(message, tag = "8")]
    Count(Counted),
    #[prost(message, boxed, tag = "9")]
    Refer(Box<Referral>),
    /// The frame's last cells are these compressed groups, whose slots are not given.
    #[prost(message, tag = "10")]
    Groups(Groups),
}

impl Kind {
    /// The keys that it changes.
    pub fn stretch(&self) -> Option<&Stretch> {
        match self {
            Self::Write(stretch) | Self::Zero(stretch) | Self::Place(Placement { stretch, .. }) => {
                Some(stretch)
            }
            Self::Refer(referral) => Some(&referral.stretch),
            Self::Catalog(_)
            | Self::Done(_)
            | Self::Inherit(_)
            | Self::Row(_)
            | Self::Count(_)
            | Self::Groups(_) => None,
        }
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Effect {
    #[prost(oneof = "Kind", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10")]
    pub kind: Option<Kind>,
}

impl Effect {
    pub fn of(kind: Kind) -> Self {
        Self { kind: Some(kind) }
    }

    /// In a frame.
    pub fn bytes(&self) -> usize {
        let bytes = self.encoded_len();
        bytes + prost::length_delimiter_len(bytes)
    }
}

#[derive(Default)]
pub struct Transaction {
    pub(crate) effects: SmallVec<[Effect; 2]>,
    pub(crate) data: SmallVec<[Bytes; 1]>,
    pub(crate) effects_bytes: usize,
    pub(crate) blocks: usize,
    /// What its references were taken from.
    pub(crate) sources: Vec<Rc<Source>>,
    request: Option<RequestId>,
    reserve: Option<Reserve>,
    is_beyond_quota: bool,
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

    /// Sets a row, or removes it.
    pub fn row(self, dataset: DatasetId, key: &[u8], value: Option<Bytes>) -> Self {
        assert!(
            key.len() <= MAX_KEY_BYTES && value.as_ref().is_none_or(|value| value.len() <= MAX_VALUE_BYTES)
        );
        self.with(Kind::Row(Box::new(RowChange { key: full_key(dataset, key).into(), value })))
    }

    /// Adds to the dataset's totals.
    pub fn count(self, dataset: DatasetId, count: Count) -> Self {
        self.with(Kind::Count(Counted { dataset: dataset.0, count, generation: None }))
    }

    pub(crate) fn place(self, key: Key, blocks: u64, address: Address) -> Self {
        self.with(Kind::Place(Placement { stretch: Stretch::new(key, blocks), address: address.0 }))
    }

    /// Makes it part of a session's request, which takes effect once however often it is committed.
    /// The parts of one request are told apart by the blocks of their first effect.
    pub fn once(mut self, request: RequestId) -> Self {
        self.request = Some(request);
        self
    }

    /// The record that this part of the caller's request is done.
    pub(crate) fn receipt(&self, caller: u64) -> Option<Done> {
        let (block, blocks) =
            self.kinds().next()?.stretch().map_or((0, 0), |stretch| (stretch.block, stretch.blocks));
        Some(Done::new(caller, self.request?, block, blocks))
    }

    /// The caller holds [`crate::Store::lock_catalog`], and has checked that the action makes sense.
    pub fn change(self, dataset: DatasetId, action: Action) -> Self {
        self.with(Kind::Catalog(Box::new(Change { dataset: dataset.0, action: Some(action) })))
    }

    /// Lets the transaction use the reserve that keeps a full pool able to delete.
    pub fn freeing_space(mut self) -> Self {
        self.reserve = Some(Reserve::Delete);
        self
    }

    /// Lets a trim use some of that reserve.
    pub fn trimming(mut self) -> Self {
        self.reserve = Some(Reserve::Trim);
        self
    }

    /// Lets a write that is part of a trim use a little of the reserve, but none that deletes need.
    pub fn zeroing(mut self) -> Self {
        self.reserve = Some(Reserve::Repair);
        self
    }

    pub(crate) fn with(mut self, kind: Kind) -> Self {
        let effect = Effect::of(kind);
        self.effects_bytes += effect.bytes();
        self.effects.push(effect);
        self
    }

    pub(crate) fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.effects.iter().filter_map(|effect| effect.kind.as_ref())
    }

    /// Lets it go ahead although the tenant's quota is used up.
    pub fn beyond_quota(mut self) -> Self {
        self.is_beyond_quota = true;
        self
    }

    pub(crate) fn is_held_to_quota(&self) -> bool {
        !self.is_beyond_quota && self.reserve.is_none()
    }

    pub(crate) fn reserve(&self) -> Reserve {
        self.reserve.unwrap_or(Reserve::Write)
    }

    /// About what it adds to a frame.
    pub(crate) fn bytes(&self) -> u64 {
        (self.effects_bytes + self.blocks * crate::cell::CELL_BYTES) as u64
    }
}
