//! How much data moves after a change.

use crate::fill::ideal;
use std::collections::BTreeMap;
use std::sync::Arc;
use varve_cluster::{DriveId, Map, NodeId, StoreId};
use varve_placement::Straws;
use varve_pool::{Inventory, Layout, Outlook, Place, Plan, Shelf, Vitals};

pub const STORE: StoreId = StoreId(1);
/// How full every drive is before the change.
const FILL: f64 = 0.7;
/// A drive's free space is passed on when it has changed by one such part of its size.
const NEWS_PARTS: u64 = 500;
const SEGMENT_BYTES: u64 = 32 << 20;

pub fn layout(number: u64, drives: &[DriveId]) -> Layout {
    let places = drives.iter().map(|drive| Place::new(*drive, 1)).collect();
    Layout::new(1, number, places)
}

/// What a node knows of a cluster whose drives work unless they are out.
pub struct View {
    shelf: Shelf,
    /// As they are. The shelf has them as it last heard.
    vitals: BTreeMap<u32, Vec<Vitals>>,
}

impl View {
    pub fn new(map: Map) -> Self {
        let (shelf, mut vitals) = (Shelf::new(NodeId(0)), BTreeMap::<_, Vec<_>>::new());
        for drive in &map.drives {
            vitals.entry(drive.host).or_default().push(Vitals {
                drive: DriveId(drive.id),
                up: !drive.out,
                free_bytes: (drive.size_bytes as f64 * (1.0 - FILL)) as u64,
                extent_bytes: 1 << 20,
                latency_micros: 0,
            });
        }
        shelf.update(|inventory| inventory.map = Arc::new(map));
        let view = Self { shelf, vitals };
        view.hear_all();
        view
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.shelf.inventory()
    }

    pub fn plan(&self, layout: &Layout) -> Option<Plan> {
        let inventory = self.inventory();
        inventory
            .assess(
                &inventory.tiers(&inventory.map.pools[0], varve_cluster::Flash::Auto),
                STORE,
                layout,
                SEGMENT_BYTES,
                &[],
            )
            .plan
    }

    fn change_free_bytes(&mut self, id: DriveId, change: impl FnOnce(u64) -> u64) {
        let inventory = self.inventory();
        let drive = inventory.map.drive(id).expect("it is in the map");
        let vitals = self.vitals.get_mut(&drive.host).expect("each host has drives");
        let found = vitals.iter_mut().find(|vitals| vitals.drive == id).expect("its host has it");
        found.free_bytes = change(found.free_bytes);
        if found.up && found.free_bytes.abs_diff(inventory.free_bytes(drive)) > drive.size_bytes / NEWS_PARTS
        {
            self.shelf.hear(NodeId(drive.host), vitals, Outlook::default());
        }
    }

    fn hear_all(&self) {
        for (node, vitals) in &self.vitals {
            self.shelf.hear(NodeId(*node), vitals, Outlook::default());
        }
    }
}

/// Pieces that move, over the least possible: those of lost drives, or the share of new ones.
#[derive(Clone, Copy, Debug)]
pub struct Moved {
    /// If every segment went where placement now wants it.
    pub by_placement: f64,
    /// By the pool's plans, which leave a segment where it is unless that evens the drives out.
    pub by_plans: f64,
    /// The fill of the fullest drive after those plans, over that of the whole cluster.
    pub fullest: f64,
}

/// Some of a cluster's segments, which stand for all of them.
pub struct Sample {
    map: Map,
    segments: Vec<Vec<DriveId>>,
}

impl Sample {
    /// With this many pieces on a mean drive.
    pub fn new(map: Map, pieces: u64) -> Self {
        let (pool, straws) = (&map.pools[0], Straws::new(&map, &map.pools[0]));
        let count = pieces * map.drives.len() as u64 / u64::from(pool.copies);
        Self { segments: (0..count).map(|number| ideal(&map, pool, &straws, number)).collect(), map }
    }

    pub fn moved(&self, after: &Map) -> Moved {
        let (pool, straws) = (&after.pools[0], Straws::new(after, &after.pools[0]));
        let (mut least, mut by_placement, mut misplaced) = (0, 0, Vec::new());
        for (old, number) in self.segments.iter().zip(0..) {
            let new = ideal(after, pool, &straws, number);
            let moved = new.iter().filter(|id| !old.contains(id)).count();
            if moved > 0 {
                least += new.iter().filter(|id| id.0 > self.map.last_drive).count();
                least += old.iter().filter(|id| after.drive(**id).is_some_and(|drive| drive.out)).count();
                by_placement += moved;
                misplaced.push(layout(number, old));
            }
        }

        let mut view = View::new(after.clone());
        for drive in &after.drives[self.map.drives.len()..] {
            view.change_free_bytes(DriveId(drive.id), |_| drive.size_bytes);
        }
        let used_bytes = FILL * self.map.drives.iter().map(|drive| drive.size_bytes as f64).sum::<f64>();
        let piece_bytes = (used_bytes / self.segments.len() as f64) as u64 / u64::from(pool.copies);
        let (mut by_plans, mut before) = (0, None);
        while before.replace(by_plans) != Some(by_plans) {
            for segment in &mut misplaced {
                let Some(Plan { keep, add, .. }) = view.plan(segment) else { continue };
                for place in segment.places.iter().filter(|place| !keep.contains(place)) {
                    view.change_free_bytes(place.drive(), |bytes| bytes + piece_bytes);
                }
                add.iter()
                    .for_each(|id| view.change_free_bytes(*id, |bytes| bytes.saturating_sub(piece_bytes)));
                by_plans += add.len();
                *segment = layout(
                    segment.number,
                    &keep.iter().map(|place| place.drive()).chain(add).collect::<Vec<_>>(),
                );
            }
            view.hear_all();
        }
        let (inventory, working) = (view.inventory(), || after.drives.iter().filter(|drive| !drive.out));
        let fills = working().map(|drive| 1.0 - inventory.free_bytes(drive) as f64 / drive.size_bytes as f64);
        let mean = used_bytes / working().map(|drive| drive.size_bytes as f64).sum::<f64>();
        Moved {
            by_placement: by_placement as f64 / least as f64,
            by_plans: by_plans as f64 / least as f64,
            fullest: fills.fold(0.0, f64::max) / mean,
        }
    }
}
