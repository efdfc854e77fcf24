//! Sizes and reserves. No I/O.
//!
//! Invariant: the reserves are nested, so that the work that frees space always has some.

use crate::{Inventory, Rule};
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::{DriveId, DriveRecord, NodeId};
use varve_io::sabotage::{Fault, broken};

/// With more drives than this, their room is not added up for every caller.
const FEW_DRIVES: usize = 64;
/// A sum stands this long for each drive in it, which is some hundred times what it takes to make.
const ROOM_STANDS: Duration = Duration::from_micros(20);
/// Less room than this many segments is always added up anew.
const SCANT_SEGMENTS: u64 = 256;

/// Who is asking for space. Each stops while those below it still have room, and checkpoints and
/// takeover never stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    Write,
    Repair,
    /// Trims free nothing that a snapshot holds, so they must leave room to delete that.
    Trim,
    Delete,
    Move,
}

impl Reserve {
    /// How many eighths of the reserve it leaves alone.
    pub(crate) fn eighths(self) -> u64 {
        match self {
            Self::Write if broken(Fault::NoReserve) => 0,
            Self::Write => 8,
            Self::Repair => 7,
            Self::Trim => 4,
            Self::Delete => 2,
            Self::Move => 1,
        }
    }
}

impl Inventory {
    /// Small enough that a few segments are a small part of the smallest drive, but some extents of
    /// the largest, whose table would otherwise fill before its space does.
    pub fn segment_bytes(&self) -> u64 {
        *self.derived.segment_bytes.get_or_init(|| {
            let sizes = || self.map.drives.iter().map(|drive| drive.size_bytes);
            let least_bytes = 4 * varve_drive::Label::extent_bytes_for(sizes().max().unwrap_or(0));
            (sizes().min().unwrap_or(0) / 320).next_power_of_two().clamp(least_bytes.max(128 << 10), 32 << 20)
        })
    }

    pub(crate) fn extent_bytes(&self) -> u64 {
        *self.derived.extent_bytes.get_or_init(|| {
            let here = self.drives.values().map(|drive| drive.label().extent_bytes);
            here.chain(self.remotes.values().map(|remote| remote.extent_bytes)).max().unwrap_or(1)
        })
    }

    pub fn domains_up(&self, rule: &Rule) -> u32 {
        self.prospect(rule).domains_up
    }

    /// It is draining or slow, or its node is about to stop.
    pub(crate) fn is_spared(&self, drive: &DriveRecord) -> bool {
        drive.draining
            || self.slow.contains(&DriveId(drive.id))
            || self.map.node(NodeId(drive.host)).is_some_and(|node| node.maintenance)
    }

    /// One drive's room above `reserve`.
    pub(crate) fn spare_bytes(&self, drive: &DriveRecord, reserve: Reserve) -> u64 {
        let eighth = (drive.size_bytes / 20 / 8).max(self.segment_bytes());
        self.free_bytes(drive).saturating_sub(reserve.eighths() * eighth)
    }

    pub fn room_bytes(&self, rule: &Rule, reserve: Reserve) -> u64 {
        let prospect = self.prospect(rule);
        let add_up = || self.fit_bytes(rule, &prospect.takers, |drive| self.spare_bytes(drive, reserve));
        if self.map.drives.len() <= FEW_DRIVES {
            return add_up();
        }
        let known = &mut prospect.rooms.lock().expect("a panic ends the process")[reserve as usize];
        let stands = |(bytes, since): &(u64, Instant)| {
            *bytes >= SCANT_SEGMENTS * self.segment_bytes()
                && since.elapsed() < ROOM_STANDS * self.map.drives.len() as u32
        };
        known.insert(known.filter(stands).unwrap_or_else(|| (add_up(), Instant::now()))).0
    }

    pub(crate) fn fit_bytes(
        &self,
        rule: &Rule,
        domains: &[Vec<usize>],
        room: impl Fn(&DriveRecord) -> u64,
    ) -> u64 {
        let sum = |domain: &Vec<usize>| domain.iter().map(|at| room(&self.map.drives[*at])).sum();
        let (width, data_shards) =
            (rule.protection.width.min(domains.len() as u32), rule.protection.data_shards);
        let piece_bytes = varve_placement::fit_bytes(&mut domains.iter().map(sum).collect::<Vec<_>>(), width);
        if width < data_shards { 0 } else { piece_bytes * u64::from(data_shards) }
    }
}
