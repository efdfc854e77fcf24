//! Where a segment is.

use serde::{Deserialize, Serialize};
use varve_cluster::{DriveId, Protection, StoreId};
use varve_drive::PieceId;
use varve_io::SECTOR_BYTES;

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
    /// Which shard of each stripe it holds. Zero for a copy.
    #[prost(uint32, tag = "4")]
    pub shard: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Medium {
    Drives = 0,
    Ceph = 1,
    Cold = 2,
}

/// A segment that is cut into units. A stripe is one unit for each data shard, and its parity.
///
/// On a drive each unit is padded to whole columns, and followed by its checksum and by zeros up to
/// the next sector. In the cold tier a stripe is one unit, which is one object.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Stripes {
    #[prost(uint32, tag = "1")]
    pub codec: u32,
    #[prost(uint32, tag = "2")]
    pub data_shards: u32,
    #[prost(uint32, tag = "3")]
    pub parity_shards: u32,
    /// More than a sector.
    #[prost(uint32, tag = "4")]
    pub unit_bytes: u32,
}

impl Stripes {
    pub fn new(protection: Protection, unit_bytes: u32) -> Self {
        let Protection { data_shards, width } = protection;
        Self { codec: varve_code::CODEC, data_shards, parity_shards: width - data_shards, unit_bytes }
    }

    pub fn protection(self) -> Protection {
        Protection::code(self.data_shards, self.parity_shards)
    }

    /// The data in one stripe.
    pub fn stripe_bytes(self) -> u64 {
        u64::from(self.data_shards) * u64::from(self.unit_bytes)
    }

    pub(crate) fn coded_bytes(self) -> usize {
        (self.unit_bytes as usize).next_multiple_of(varve_code::COLUMN_BYTES)
    }

    /// What a unit takes in its piece.
    pub(crate) fn stride_bytes(self) -> u64 {
        (self.coded_bytes() + size_of::<u32>()).next_multiple_of(SECTOR_BYTES) as u64
    }

    /// The length of each piece of a segment, whose own length may have been rounded up to a sector.
    pub fn piece_bytes(self, length_bytes: u64) -> u64 {
        length_bytes.saturating_sub(SECTOR_BYTES as u64 - 1).div_ceil(self.stripe_bytes())
            * self.stride_bytes()
    }

    /// The stripe and the shard that hold a byte of the segment, and its offset in that unit.
    pub fn locate(self, offset_bytes: u64) -> (u64, u32, u64) {
        let (unit_bytes, within) = (u64::from(self.unit_bytes), offset_bytes % self.stripe_bytes());
        (offset_bytes / self.stripe_bytes(), (within / unit_bytes) as u32, within % unit_bytes)
    }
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
    /// With these, appends start on a stripe, and a read stays inside a unit.
    #[prost(message, optional, tag = "4")]
    pub stripes: Option<Stripes>,
    #[prost(enumeration = "Medium", tag = "5")]
    pub medium: i32,
    /// Its writer sets this if it encrypts the segment. No pool looks at it.
    #[prost(message, optional, tag = "6")]
    pub key: Option<KeyName>,
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct KeyName {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(fixed64, tag = "2")]
    pub salt: u64,
}

impl Place {
    /// Stands for Ceph or the cold tier. No drive has this id.
    pub const OUTSIDE: DriveId = DriveId(0);

    /// A segment's first piece on that drive.
    pub fn new(drive: DriveId, epoch: u32) -> Self {
        Self { drive: drive.0, epoch, serial: 0, shard: 0 }
    }

    /// A drive does not know which shard a piece is.
    pub fn is_piece(self, other: Self) -> bool {
        Self { shard: other.shard, ..self } == other
    }

    pub fn drive(self) -> DriveId {
        DriveId(self.drive)
    }

    pub(crate) fn piece(self, store: StoreId, number: u64) -> PieceId {
        PieceId { store: store.0, epoch: self.epoch, number, serial: self.serial }
    }
}

impl Layout {
    /// Whole copies on drives.
    pub fn new(epoch: u32, number: u64, places: Vec<Place>) -> Self {
        Self { epoch, number, places, ..Self::default() }
    }

    pub(crate) fn outside(medium: Medium, epoch: u32, number: u64) -> Self {
        Self { medium: medium.into(), ..Self::new(epoch, number, vec![Place::new(Place::OUTSIDE, epoch)]) }
    }

    pub fn is_outside(&self) -> bool {
        self.medium() != Medium::Drives
    }

    /// Its erasure code.
    pub fn code(&self) -> Option<Stripes> {
        self.stripes.filter(|stripes| stripes.parity_shards > 0)
    }

    /// Whether this release knows how it is stored.
    pub fn is_known(&self) -> bool {
        Medium::try_from(self.medium).is_ok()
            && self.stripes.is_none_or(|stripes| stripes.codec == varve_code::CODEC)
    }

    pub fn piece_bytes(&self, length_bytes: u64) -> u64 {
        self.code().map_or(length_bytes, |code| code.piece_bytes(length_bytes))
    }

    /// The same segment in other places.
    pub fn at(&self, places: Vec<Place>) -> Self {
        Self { places, ..*self }
    }
}
