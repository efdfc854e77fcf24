//! How large segments are made, and what they take on the drives. No I/O.

use crate::cell::{self, BATCH_CELLS, CELL_BYTES};
use crate::key::BLOCK_BYTES;
use varve_pool::{Shape, Stripes, Tier};

/// A stripe is held in memory three times while it is written.
const STRIPE_CELLS: u64 = 512;
/// With more, a unit's checksum would not fit in the padding of its last sector.
const UNIT_CELLS: u64 = 248;
const DISK_SEGMENT_BYTES: u64 = 32 << 20;
const OBJECT_CELLS: u64 = 1024;
/// Half an extent of each piece is lost to rounding, so pieces should be about this many.
const PIECE_EXTENTS: u64 = 16;

/// The most blocks that one append of a gateway should take, in a pool whose segments have this size.
pub fn bulk_blocks(segment_bytes: u64) -> usize {
    (segment_bytes as usize / 4 / BLOCK_BYTES).min(BATCH_CELLS)
}

/// The length that a segment of this tier should reach.
pub fn target_bytes(shape: &Shape, tier: Tier) -> u64 {
    match u64::from(shape.form(tier).protection.data_shards) {
        // Segments are sized for the smallest drive, which is flash, but each costs a disk several seeks.
        1 if shape.split && tier == Tier::Capacity => (shape.form(tier).nominal_bytes / 256)
            .min(DISK_SEGMENT_BYTES)
            .clamp(shape.segment_bytes, 8 * shape.segment_bytes),
        1 => shape.segment_bytes,
        shards => {
            (shards * PIECE_EXTENTS * shape.extent_bytes).clamp(shape.segment_bytes, 4 * shape.segment_bytes)
        }
    }
}

/// Whole cells, so that a block lies on one drive, and so many that `cells` fill the last stripe.
pub fn unit_bytes(shape: &Shape, tier: Tier, cells: u64) -> u32 {
    let shards = u64::from(shape.form(tier).protection.data_shards);
    let most = if tier == Tier::Cold { OBJECT_CELLS } else { (STRIPE_CELLS / shards).min(UNIT_CELLS) };
    let most = most.min(shape.segment_bytes / 4 / BLOCK_BYTES as u64);
    let stripes = cells.div_ceil(shards * most).max(1);
    (cells.div_ceil(shards * stripes).max(1) * CELL_BYTES as u64) as u32
}

/// The same for a grant, whose stripes are each one append of its gateway.
pub fn grant_unit_bytes(shape: &Shape) -> u32 {
    let shards = shape.form(Tier::Capacity).protection.data_shards as usize;
    ((bulk_blocks(shape.segment_bytes) / shards).max(1) * CELL_BYTES) as u32
}

/// What a new segment of `cells` would take, over all its pieces.
pub fn raw_bytes(shape: &Shape, tier: Tier, cells: u64) -> u64 {
    let (protection, length_bytes) = (shape.form(tier).protection, cell::length_to(cells as u32));
    let piece_bytes = match protection.is_coded() && protection.width >= protection.data_shards {
        true => Stripes::new(protection, unit_bytes(shape, tier, cells)).piece_bytes(length_bytes),
        false => length_bytes,
    };
    piece_bytes.next_multiple_of(shape.extent_bytes) * u64::from(protection.width)
}
