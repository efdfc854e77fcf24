//! How safe a store's data is, and what it has done.

use crate::hot::HotUse;
use crate::key::BLOCK_BYTES;
use crate::store::Store;
use std::collections::{BTreeMap, BTreeSet};
use varve_cluster::DriveId;
use varve_io::breathe;
use varve_pool::Tier;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct TierUse {
    /// Living blocks and index pages, counted once.
    pub stored_bytes: u64,
    /// With copies, parity, padding and dead blocks.
    pub raw_bytes: u64,
}

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Health {
    /// The fewest good copies on working drives that any segment has. `None` if there is no data.
    pub fewest_copies: Option<u32>,
    pub degraded_bytes: u64,
    /// Degraded, with no repair possible just now.
    pub stuck_bytes: u64,
    pub misplaced_bytes: u64,
    pub unreachable_bytes: u64,
    /// Copies that are known to be damaged.
    pub damaged_copies: u64,
    pub lost_blocks: u64,
    /// What the store, or its published root, keeps on each drive. An empty piece counts as a byte.
    pub held_bytes: BTreeMap<DriveId, u64>,
    /// The store's record has been noted on the drives since they last changed.
    pub noted: bool,
    /// The map that this was judged by.
    pub map_version: u64,
    pub stored_bytes: u64,
    /// Space that cleaning could free.
    pub dead_bytes: u64,
    /// The last write was refused for want of space.
    pub refusing: bool,
    pub index_bytes: u64,
    pub written_bytes: u64,
    pub read_bytes: u64,
    /// What of those two has passed through the owner.
    pub relayed_bytes: u64,
    pub cleaned_bytes: u64,
    pub rebuilt_bytes: u64,
    /// Of the log, the capacity and the cold tier.
    pub tiers: [TierUse; 3],
    /// Living data that has yet to take the pool's form, or to reach its tier.
    pub converting_bytes: u64,
    /// What lies on Ceph or in the cold tier while that does not answer, and why it does not.
    pub stranded_bytes: u64,
    pub trouble: Option<String>,
    /// It may need the cold tier's objects, whatever `tiers` says.
    pub unsettled_cold: bool,
    pub cache: HotUse,
    /// What its volumes could still be filled with. The node fills this in.
    pub promised_bytes: u64,
}

impl Store {
    pub async fn health(&self) -> Health {
        let (owner, view) = (&self.0, self.0.view());
        let mut health = Health {
            noted: owner.desk.noted_version.get() == Some(owner.pool().version()) && owner.recorder.is_idle(),
            map_version: owner.pool().map_version(),
            refusing: owner.admission.refusing.get(),
            lost_blocks: owner.lost_blocks(),
            stored_bytes: view.tree.live_blocks() * BLOCK_BYTES as u64,
            index_bytes: view.tree.blobs().map(|blob| u64::from(blob.bytes)).sum(),
            written_bytes: owner.totals.written_bytes.get(),
            read_bytes: owner.totals.read_bytes.get(),
            relayed_bytes: owner.totals.relayed_bytes.get(),
            cleaned_bytes: owner.totals.cleaned_bytes.get(),
            rebuilt_bytes: owner.totals.rebuilt_bytes.get(),
            trouble: owner.pool().trouble(),
            unsettled_cold: owner.desk.unsettled_cold.get(),
            cache: owner.hot().usage(),
            ..Health::default()
        };
        let closed = || {
            view.tree.segments.values().filter(|segment| !view.journal.contains_key(&segment.layout.number))
        };
        health.dead_bytes = closed()
            .filter(|segment| segment.layout.medium() != varve_pool::Medium::Cold)
            .map(|segment| segment.length_bytes.saturating_sub(segment.live_bytes()))
            .sum();

        // A repair counts only once a root has published it.
        let superseded = owner.desk.superseded.borrow().clone();
        let used = owner.journal.used.borrow().clone();
        let journal = view
            .journal
            .values()
            .map(|layout| (&**layout, used.get(&layout.number).map_or(0, |used| used.length_bytes)));
        let segments = closed().map(|segment| (&segment.layout, segment.length_bytes));
        let (shape, now_unix) = (owner.pool().shape(), (owner.resources.unix_seconds)());
        for (n, (layout, bytes)) in segments.chain(journal).enumerate() {
            let olds = || superseded.iter().filter(|old| old.number == layout.number);
            let places: BTreeSet<_> = olds().chain([layout]).flat_map(|layout| &layout.places).collect();
            let listed = view.tree.segments.get(&layout.number);
            let live_bytes = listed.map_or(0, |segment| segment.stored_cells() * BLOCK_BYTES as u64);
            let (piece_bytes, tier) =
                (layout.piece_bytes(bytes), &mut health.tiers[owner.pool().holder(layout) as usize]);
            tier.stored_bytes += live_bytes;
            tier.raw_bytes += piece_bytes.next_multiple_of(shape.extent_bytes) * layout.places.len() as u64;
            let bound_for = listed
                .filter(|_| !view.journal.contains_key(&layout.number))
                .and_then(|segment| owner.bound_for(&shape, segment, now_unix));
            health.converting_bytes += bound_for.map_or(0, |_| live_bytes);

            let layout = olds().next().unwrap_or(layout);
            for place in places.into_iter().filter(|_| !layout.is_outside()) {
                *health.held_bytes.entry(place.drive()).or_default() += piece_bytes.max(1);
            }
            if bytes == 0 {
                continue;
            }
            let bad = owner.media.bad(layout.number);
            let assessment = owner.pool().assess(layout, bytes, &bad);
            health.damaged_copies += bad.len() as u64;
            health.fewest_copies = Some(health.fewest_copies.unwrap_or(u32::MAX).min(assessment.copies));
            let count = |condition: bool| if condition { bytes } else { 0 };
            let can_move = |tier: Tier| {
                shape.form(tier).open
                    && owner.pool().room_bytes(tier, varve_pool::Reserve::Repair) >= live_bytes
            };
            let stuck =
                (assessment.plan.is_none() && !assessment.protected && !bound_for.is_some_and(can_move))
                    || owner.desk.skipped.borrow().contains(&layout.number);
            health.degraded_bytes += count(!assessment.protected);
            health.stuck_bytes += count(!assessment.protected && stuck);
            health.misplaced_bytes += count(assessment.protected && assessment.plan.is_some());
            health.unreachable_bytes += count(!assessment.readable && !layout.is_outside());
            health.stranded_bytes += count(!assessment.readable && layout.is_outside());
            if n % 64 == 63 {
                breathe().await;
            }
        }
        health
    }
}
