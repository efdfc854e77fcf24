//! Sizes and reserves. No I/O.
//!
//! Invariant: the reserves are nested, so that the work that frees space always has some.

use crate::Inventory;
use std::collections::BTreeMap;
use varve_cluster::{DriveId, DriveRecord, PoolRecord};
use varve_io::sabotage::{Fault, broken};

/// Who is asking for space. Each stops while those below it still have room, and checkpoints and
/// takeover never stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    Write,
    Repair,
    Delete,
    Move,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Writers start a new segment rather than grow one past this.
    pub segment_bytes: u64,
    /// A segment occupies a multiple of this.
    pub extent_bytes: u64,
    /// What the pool would hold with no reserve and no other pool on its drives.
    pub nominal_bytes: u64,
    /// How many copies a new segment gets.
    pub width: u32,
}

impl Inventory {
    /// Small enough that a few segments are a small part of the smallest drive.
    pub(crate) fn segment_bytes(&self) -> u64 {
        let smallest = self.map.drives.iter().map(|drive| drive.size_bytes).min().unwrap_or(0);
        (smallest / 320).next_power_of_two().clamp(128 << 10, 32 << 20)
    }

    pub fn shape(&self, pool: &PoolRecord) -> Shape {
        Shape {
            segment_bytes: self.segment_bytes(),
            extent_bytes: self.drives.values().map(|drive| drive.label().extent_bytes).max().unwrap_or(1),
            nominal_bytes: self.fit_bytes(pool, |drive| drive.size_bytes),
            width: pool.copies.min(self.domains_up(pool)),
        }
    }

    pub fn domains_up(&self, pool: &PoolRecord) -> u32 {
        self.map.domains(pool.failure_domain(), |drive| self.is_up(drive))
    }

    /// The drives that new segments may go to. Draining ones stand in only when others are short.
    pub(crate) fn takers(&self, pool: &PoolRecord) -> Vec<&DriveRecord> {
        let enough = self.map.domains(pool.failure_domain(), |drive| self.is_up(drive) && !drive.draining)
            >= pool.copies;
        self.map.drives.iter().filter(|drive| self.is_up(drive) && !(enough && drive.draining)).collect()
    }

    pub(crate) fn free_bytes(&self, drive: &DriveRecord) -> u64 {
        self.drives.get(&DriveId(drive.id)).map_or(0, |drive| drive.free_bytes())
    }

    /// One drive's room above `reserve`.
    pub(crate) fn spare_bytes(&self, drive: &DriveRecord, reserve: Reserve) -> u64 {
        let eighth = (drive.size_bytes / 20 / 8).max(self.segment_bytes());
        let eighths = match reserve {
            Reserve::Write if broken(Fault::NoReserve) => 0,
            Reserve::Write => 8,
            Reserve::Repair => 7,
            Reserve::Delete => 4,
            Reserve::Move => 1,
        };
        self.free_bytes(drive).saturating_sub(eighths * eighth)
    }

    pub fn room_bytes(&self, pool: &PoolRecord, reserve: Reserve) -> u64 {
        self.fit_bytes(pool, |drive| self.spare_bytes(drive, reserve))
    }

    fn fit_bytes(&self, pool: &PoolRecord, room: impl Fn(&DriveRecord) -> u64) -> u64 {
        let mut by_domain = BTreeMap::new();
        for drive in self.takers(pool) {
            *by_domain.entry(drive.domain(pool.failure_domain())).or_insert(0) += room(drive);
        }
        let width = pool.copies.min(by_domain.len() as u32);
        varve_placement::fit_bytes(&mut by_domain.into_values().collect::<Vec<_>>(), width)
    }
}
