//! Sizes and reserves. No I/O.
//!
//! Invariant: the reserves are nested, so that the work that frees space always has some.

use crate::Inventory;
use std::collections::BTreeMap;
use varve_cluster::{DriveId, DriveRecord, NodeId, PoolRecord};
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
    /// Small enough that a few segments are a small part of the smallest drive, but some extents of
    /// the largest, whose table would otherwise fill before its space does.
    pub fn segment_bytes(&self) -> u64 {
        let sizes = || self.map.drives.iter().map(|drive| drive.size_bytes);
        let least_bytes = 4 * varve_drive::Label::extent_bytes_for(sizes().max().unwrap_or(0));
        (sizes().min().unwrap_or(0) / 320).next_power_of_two().clamp(least_bytes.max(128 << 10), 32 << 20)
    }

    pub fn shape(&self, pool: &PoolRecord) -> Shape {
        let extents = self.drives.values().map(|drive| drive.label().extent_bytes);
        Shape {
            segment_bytes: self.segment_bytes(),
            extent_bytes: extents
                .chain(self.remotes.values().map(|remote| remote.extent_bytes))
                .max()
                .unwrap_or(1),
            nominal_bytes: self.fit_bytes(pool, |drive| drive.size_bytes),
            width: pool.copies.min(self.domains_up(pool)),
        }
    }

    pub fn domains_up(&self, pool: &PoolRecord) -> u32 {
        self.map.domains(pool.failure_domain(), |drive| self.is_up(drive))
    }

    /// It is draining or slow, or its node is about to stop.
    pub(crate) fn is_spared(&self, drive: &DriveRecord) -> bool {
        drive.draining
            || self.slow.contains(&DriveId(drive.id))
            || self.map.node(NodeId(drive.host)).is_some_and(|node| node.maintenance)
    }

    /// The drives that new segments may go to. Spared ones stand in only when others are short.
    pub(crate) fn takers(&self, pool: &PoolRecord) -> Vec<&DriveRecord> {
        let fit = |drive: &DriveRecord| self.is_up(drive) && !self.is_spared(drive);
        let enough = self.map.domains(pool.failure_domain(), fit) >= pool.copies;
        self.map.drives.iter().filter(|drive| if enough { fit(drive) } else { self.is_up(drive) }).collect()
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
