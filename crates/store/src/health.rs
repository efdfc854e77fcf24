//! How safe a store's data is, and what it has done.

use crate::key::BLOCK_BYTES;
use crate::store::Store;
use std::collections::{BTreeMap, BTreeSet};
use varve_cluster::DriveId;
use varve_io::breathe;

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
    pub cleaned_bytes: u64,
    pub rebuilt_bytes: u64,
}

impl Store {
    pub async fn health(&self) -> Health {
        let (owner, view) = (&self.0, self.0.view());
        let mut health = Health {
            noted: owner.desk.noted_version.get() == Some(owner.pool().version()) && owner.recorder.is_idle(),
            map_version: owner.pool().map_version(),
            refusing: owner.admission.refusing.get(),
            lost_blocks: owner.totals.lost_blocks.get(),
            stored_bytes: view.tree.live_blocks() * BLOCK_BYTES as u64,
            index_bytes: view.tree.index_bytes(),
            written_bytes: owner.totals.written_bytes.get(),
            read_bytes: owner.totals.read_bytes.get(),
            cleaned_bytes: owner.totals.cleaned_bytes.get(),
            rebuilt_bytes: owner.totals.rebuilt_bytes.get(),
            ..Health::default()
        };
        let closed = || {
            view.tree.segments.values().filter(|segment| !view.journal.contains_key(&segment.layout.number))
        };
        health.dead_bytes =
            closed().map(|segment| segment.length_bytes.saturating_sub(segment.live_bytes())).sum();

        // A repair counts only once a root has published it.
        let superseded = owner.desk.superseded.borrow().clone();
        let used = owner.journal.used.borrow().clone();
        let journal = view
            .journal
            .values()
            .map(|layout| (&**layout, used.get(&layout.number).map_or(0, |used| used.length_bytes)));
        let segments = closed().map(|segment| (&segment.layout, segment.length_bytes));
        for (n, (layout, bytes)) in segments.chain(journal).enumerate() {
            let olds = || superseded.iter().filter(|old| old.number == layout.number);
            let places: BTreeSet<_> = olds().chain([layout]).flat_map(|layout| &layout.places).collect();
            let layout = olds().next().unwrap_or(layout);
            for place in places {
                *health.held_bytes.entry(place.drive()).or_default() += bytes.max(1);
            }
            if bytes == 0 {
                continue;
            }
            let bad = owner.media.bad(layout.number);
            let assessment = owner.pool().assess(layout, bytes, &bad);
            health.damaged_copies += bad.len() as u64;
            health.fewest_copies = Some(health.fewest_copies.unwrap_or(u32::MAX).min(assessment.copies));
            let count = |condition: bool| if condition { bytes } else { 0 };
            let stuck = assessment.plan.is_none() || owner.desk.skipped.borrow().contains(&layout.number);
            health.degraded_bytes += count(!assessment.protected);
            health.stuck_bytes += count(!assessment.protected && stuck);
            health.misplaced_bytes += count(assessment.protected && assessment.plan.is_some());
            health.unreachable_bytes += count(assessment.copies == 0 && layout.places.len() > bad.len());
            if n % 64 == 63 {
                breathe().await;
            }
        }
        health
    }
}
