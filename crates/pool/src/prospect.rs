//! What follows for one pool from the map and the drives' health, worked out once. No I/O.
//!
//! With this, placing or assessing a segment takes no longer for thousands of drives than for ten.

use crate::{Inventory, Shape};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};
use tokio::time::Instant;
use varve_cluster::{DriveRecord, PoolRecord};
use varve_placement::Straws;

pub(crate) struct Prospect {
    pub straws: Straws,
    /// For each of the map's drives: whether new segments may go to it. Spared ones stand in only
    /// when others are short.
    pub takes: Vec<bool>,
    /// The places in the map's list of the drives that take segments, by failure domain.
    pub takers: Vec<Vec<usize>>,
    /// The domains that have a taker which is not leaving.
    pub open_domains: BTreeSet<u32>,
    pub domains_up: u32,
    pub shape: Shape,
    /// For each reserve, the room that was last found above it, and when.
    pub rooms: Mutex<[Option<(u64, Instant)>; 4]>,
}

/// A pool's id, copies and failure domain.
type Terms = (u32, u32, i32);

/// What an inventory has worked out. A copy starts afresh, as it is about to be changed.
#[derive(Default)]
pub(crate) struct Derived {
    pub segment_bytes: OnceLock<u64>,
    /// Each with the inventory's version when it was made.
    prospects: Mutex<BTreeMap<Terms, (u64, Arc<Prospect>)>>,
}

impl Clone for Derived {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Prospect {
    fn new(inventory: &Inventory, pool: &PoolRecord) -> Self {
        let (map, level) = (&inventory.map, pool.failure_domain());
        let fit = |drive: &DriveRecord| inventory.is_up(drive) && !inventory.is_spared(drive);
        let enough = map.domains(level, fit) >= pool.copies;
        let takes: Vec<_> =
            map.drives.iter().map(|drive| if enough { fit(drive) } else { inventory.is_up(drive) }).collect();
        let (mut takers, mut open_domains) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for (at, drive) in map.drives.iter().enumerate().filter(|(at, _)| takes[*at]) {
            takers.entry(drive.domain(level)).or_default().push(at);
            open_domains.extend(drive.wanted().then_some(drive.domain(level)));
        }
        let takers: Vec<_> = takers.into_values().collect();
        let domains_up = map.domains(level, |drive| inventory.is_up(drive));
        let here = inventory.drives.values().map(|drive| drive.label().extent_bytes);
        let there = inventory.remotes.values().map(|remote| remote.extent_bytes);
        let shape = Shape {
            segment_bytes: inventory.segment_bytes(),
            extent_bytes: here.chain(there).max().unwrap_or(1),
            nominal_bytes: inventory.fit_bytes(pool, &takers, |drive| drive.size_bytes),
            width: pool.copies.min(domains_up),
        };
        Self {
            straws: Straws::new(map, pool),
            takes,
            takers,
            open_domains,
            domains_up,
            shape,
            rooms: Mutex::default(),
        }
    }
}

impl Inventory {
    pub(crate) fn prospect(&self, pool: &PoolRecord) -> Arc<Prospect> {
        let (terms, version) = ((pool.id, pool.copies, pool.failure_domain), self.version());
        let mut prospects = self.derived.prospects.lock().expect("a panic ends the process");
        if let Some((_, prospect)) = prospects.get(&terms).filter(|(made, _)| *made == version) {
            return prospect.clone();
        }
        let prospect = Arc::new(Prospect::new(self, pool));
        prospects.insert(terms, (version, prospect.clone()));
        prospect
    }
}
