//! Judges how short of room a pool is, and what would make some. No I/O.

use super::Upkeep;
use super::clean::Move;
use crate::key::BLOCK_BYTES;
use crate::sizing;
use varve_pool::{Reserve, Tier};

/// Cleaning a segment with less dead than this is not worth it even in a full pool.
const LEAST_DEAD: f64 = 0.03;
/// An idle store cleans segments with this share dead. Who chooses a code is after space.
const IDLE_DEAD: f64 = 0.15;
const IDLE_CODED_DEAD: f64 = 0.07;
/// On Ceph, dead space is held to half of the living data.
const BORROWED_DEAD: f64 = 0.33;
/// The flash of a hybrid pool is emptied at full speed when less than this part of it is free.
const DESTAGE_PART: u64 = 5;

pub struct Pressure {
    /// Whose room is short.
    tier: Tier,
    /// Segments with this share dead should be cleaned.
    dead: f64,
    /// Free and dead space together.
    pub slack_bytes: u64,
}

impl Upkeep {
    /// The log is within a segment of refusing trims.
    pub(super) fn is_scarce(&self) -> bool {
        self.owner.pool().room_bytes(Tier::Log, Reserve::Trim) < self.owner.shape.get().segment_bytes
    }

    /// The most pressing first.
    pub(super) fn pressures(&self, desperate: bool) -> Vec<Pressure> {
        let shape = self.owner.shape.get();
        let capacity = shape.split.then(|| self.pressure(Tier::Capacity, desperate));
        let mut pressures: Vec<_> =
            self.pressure(Tier::Log, desperate).into_iter().chain(capacity.flatten()).collect();
        // Disks that lack the room for a whole segment would get small ones, each with the seeks of a large.
        if pressures.len() > 1
            && self.owner.pool().room_bytes(Tier::Capacity, Reserve::Write)
                < 2 * sizing::target_bytes(&shape, Tier::Capacity)
        {
            pressures.reverse();
        }
        pressures
    }

    fn pressure(&self, tier: Tier, desperate: bool) -> Option<Pressure> {
        let (shape, room_bytes) =
            (self.owner.shape.get(), self.owner.pool().room_bytes(tier, Reserve::Write));
        let (least_bytes, nominal_bytes) = (6 * shape.segment_bytes, shape.form(tier).nominal_bytes);
        let garbage_bytes = || self.garbage_bytes(tier, if shape.split { tier } else { Tier::Capacity });
        // Writers wait for the log, which full disks hold up only if they are indeed short of room.
        let desperate = desperate && (tier == Tier::Log || room_bytes < least_bytes);
        if shape.split && tier == Tier::Log {
            let pressed = desperate || room_bytes < least_bytes.max(nominal_bytes / DESTAGE_PART);
            let dead = if desperate { LEAST_DEAD } else { BORROWED_DEAD };
            return pressed.then(|| Pressure { tier, dead, slack_bytes: room_bytes + garbage_bytes() });
        }
        if desperate || room_bytes < least_bytes.max(nominal_bytes / 16) {
            let slack_bytes = room_bytes + garbage_bytes();
            let filled =
                if desperate { 0.0 } else { room_bytes as f64 / least_bytes.max(slack_bytes / 16) as f64 };
            if filled < 1.0 {
                return Some(Pressure { tier, dead: LEAST_DEAD + 0.3 * filled, slack_bytes });
            }
        }
        let slack_bytes = self.owner.view().tree.live_blocks() * BLOCK_BYTES as u64 / 2 + least_bytes;
        (shape.borrowed && garbage_bytes() > slack_bytes).then_some(Pressure {
            tier,
            dead: BORROWED_DEAD,
            slack_bytes,
        })
    }

    pub(super) fn relief(&self, &Pressure { tier, dead, .. }: &Pressure) -> Option<Move> {
        let shape = self.owner.shape.get();
        let first = if shape.split && tier == Tier::Log {
            self.to_destage()
        } else {
            self.to_clean(tier, Tier::Capacity, dead)
        };
        // The capacity tier may be full, or short of drives for a stripe.
        first.or_else(|| {
            (tier == Tier::Log && shape.is_tiered()).then(|| self.to_clean(tier, tier, dead)).flatten()
        })
    }

    pub(super) fn tidying(&self) -> Option<Move> {
        let is_coded = self.owner.shape.get().form(Tier::Capacity).protection.is_coded();
        self.to_clean(Tier::Capacity, Tier::Capacity, if is_coded { IDLE_CODED_DEAD } else { IDLE_DEAD })
    }
}
