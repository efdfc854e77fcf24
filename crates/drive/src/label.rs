//! The label says whose drive this is and how it is laid out. It never changes.
//!
//! Invariant: a disk is never taken for ours once something else has been put on it.

use crate::envelope::{Envelope, FORMAT};
use bytes::Bytes;
use prost::Message;
use std::io;
use varve_cluster::DriveId;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Buffer, Disk, SECTOR_BYTES, Span};

const ENVELOPE: Envelope = Envelope { magic: *b"VARVEDRV", salt: 0 };
const SECTOR: u64 = SECTOR_BYTES as u64;
/// Two copies of the label, then zeros over where file systems and RAID keep their signatures.
const HEAD_BYTES: u64 = 128 << 10;
/// A disk is blank if this much of each end is zeros.
const BLANK_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Label {
    #[prost(fixed64, tag = "1")]
    pub cluster: u64,
    #[prost(uint32, tag = "2")]
    pub drive: u32,
    /// Random. It salts the log, so that no record of an earlier life passes for one of this.
    #[prost(fixed64, tag = "3")]
    pub serial: u64,
    #[prost(uint64, tag = "4")]
    pub size_bytes: u64,
    /// The unit in which pieces grow.
    #[prost(uint64, tag = "5")]
    pub extent_bytes: u64,
    /// The size of each of the four log areas.
    #[prost(uint64, tag = "6")]
    pub area_bytes: u64,
}

/// What a disk was found to hold.
#[derive(Debug, PartialEq)]
pub enum Contents {
    Blank,
    Drive(Label),
    NewerFormat { found: u32, known: u32 },
    Other,
}

impl Label {
    pub fn new(cluster: u64, drive: DriveId, serial: u64, disk_bytes: u64) -> Self {
        let size_bytes = disk_bytes - disk_bytes % SECTOR;
        let extent_bytes = Self::extent_bytes_for(size_bytes);
        let area_bytes = (size_bytes / extent_bytes * 32).next_multiple_of(SECTOR).max(128 << 10);
        let label = Self { cluster, drive: drive.0, serial, size_bytes, extent_bytes, area_bytes };
        assert!(size_bytes > 2 * label.data_offset() + extent_bytes, "callers refuse drives this small");
        label
    }

    pub fn extent_bytes_for(size_bytes: u64) -> u64 {
        (size_bytes / 16384).next_power_of_two().clamp(16 << 10, 1 << 20)
    }

    pub fn id(&self) -> DriveId {
        DriveId(self.drive)
    }

    /// Mirror 0 lies before the extents and mirror 1 after them.
    pub(crate) fn area_offset(&self, mirror: usize, area: usize) -> u64 {
        let base = if mirror == 0 { HEAD_BYTES } else { self.size_bytes - 2 * self.area_bytes };
        base + area as u64 * self.area_bytes
    }

    pub(crate) fn data_offset(&self) -> u64 {
        (HEAD_BYTES + 2 * self.area_bytes).next_multiple_of(self.extent_bytes)
    }

    pub(crate) fn extents(&self) -> u32 {
        u32::try_from((self.area_offset(1, 0) - self.data_offset()) / self.extent_bytes).unwrap_or(u32::MAX)
    }

    pub fn capacity_bytes(&self) -> u64 {
        u64::from(self.extents()) * self.extent_bytes
    }

    fn sector(&self) -> Bytes {
        ENVELOPE.wrap(0, 0, &self.encode_to_vec())
    }

    pub(crate) async fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        let mut head = Buffer::with_capacity(HEAD_BYTES as usize);
        head.push(&self.sector());
        head.push(&self.sector());
        head.pad_to(HEAD_BYTES as usize);
        disk.write(Span::one(0, head.len()), head.freeze()).await
    }

    /// Writes again each copy that is damaged, and returns whether there was one.
    pub(crate) async fn mend(&self, disk: &dyn Disk) -> io::Result<bool> {
        disk.check_attached().await?;
        let mut mended = false;
        for offset in [0, SECTOR] {
            if !disk.read(Span::one(offset, SECTOR_BYTES)).await.is_ok_and(|found| found == self.sector()) {
                disk.write(Span::one(offset, SECTOR_BYTES), self.sector()).await?;
                mended = true;
            }
        }
        Ok(mended)
    }
}

fn parse(sector: &[u8]) -> Option<Contents> {
    let found = ENVELOPE.header(sector)?.format.get();
    if found > FORMAT && !broken(Fault::IgnoreFormatVersion) {
        return Some(Contents::NewerFormat { found, known: FORMAT });
    }
    Label::decode(ENVELOPE.body(sector)?).ok().map(Contents::Drive)
}

/// Reads a disk, and changes nothing.
pub async fn inspect(disk: &dyn Disk) -> io::Result<Contents> {
    let size_bytes = disk.size_bytes() - disk.size_bytes() % SECTOR;
    if size_bytes >= 2 * SECTOR {
        let first = disk.read(Span::one(0, SECTOR_BYTES)).await;
        if let Some(contents) = first.as_ref().ok().and_then(|first| parse(first)) {
            return Ok(contents);
        }
        // The second copy stands in for a first that has decayed, not for one that was overwritten.
        let second = disk.read(Span::one(SECTOR, SECTOR_BYTES)).await?;
        let differences = |first: &Bytes| first.iter().zip(&second).filter(|(a, b)| a != b).count();
        if let Some(contents) = parse(&second).filter(|_| !first.is_ok_and(|first| differences(&first) > 8)) {
            return Ok(contents);
        }
    }
    let length = size_bytes.min(BLANK_BYTES);
    for offset in [0, size_bytes - length] {
        if length > 0 && disk.read(Span::one(offset, length as usize)).await?.iter().any(|&byte| byte != 0) {
            return Ok(Contents::Other);
        }
    }
    Ok(Contents::Blank)
}
