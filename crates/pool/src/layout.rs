//! Where a segment is.

use serde::{Deserialize, Serialize};
use varve_cluster::{DriveId, StoreId};
use varve_drive::PieceId;

/// One piece of a segment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
pub struct Place {
    #[prost(uint32, tag = "1")]
    pub drive: u32,
    /// The epoch that made the piece.
    #[prost(uint32, tag = "2")]
    pub epoch: u32,
    /// Zero for the segment's first pieces, and unique within the epoch for rebuilt ones.
    #[prost(uint32, tag = "3")]
    pub serial: u32,
}

#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Layout {
    /// With the store, the epoch and the number name the segment for ever.
    #[prost(uint32, tag = "1")]
    pub epoch: u32,
    #[prost(uint64, tag = "2")]
    pub number: u64,
    #[prost(message, repeated, tag = "3")]
    pub places: Vec<Place>,
}

impl Place {
    pub fn drive(self) -> DriveId {
        DriveId(self.drive)
    }

    pub(crate) fn piece(self, store: StoreId, number: u64) -> PieceId {
        PieceId { store: store.0, epoch: self.epoch, number, serial: self.serial }
    }
}

impl Layout {
    /// The same segment in other places.
    pub fn at(&self, places: Vec<Place>) -> Self {
        Self { epoch: self.epoch, number: self.number, places }
    }
}
