//! What follows for one tier of a pool from the map and the drives' health, worked out once. No I/O.
//!
//! With this, placing or assessing a segment takes no longer for thousands of drives than for ten.

use crate::{Form, Inventory, Rule, Tiers};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};
use tokio::time::Instant;
use varve_cluster::{DriveRecord, Flash, PoolRecord, Protection};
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
    pub form: Form,
    /// For each reserve, the room that was last found above it, and when.
    pub rooms: Mutex<[Option<(u64, Instant)>; 5]>,
}

/// What an inventory has worked out. A copy starts afresh, as it is about to be changed.
#[derive(Default)]
pub(crate) struct Derived {
    pub segment_bytes: OnceLock<u64>,
    pub extent_bytes: OnceLock<u64>,
    /// By the pool's id.
    tiers: Mutex<BTreeMap<(u32, Flash), Tiers>>,
    /// Each with the inventory's version when it was made.
    prospects: Mutex<BTreeMap<Rule, (u64, Arc<Prospect>)>>,
}

impl Clone for Derived {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Prospect {
    fn new(inventory: &Inventory, rule: &Rule) -> Self {
        let (map, level, width) = (&inventory.map, rule.level, rule.protection.width);
        let is_up = |drive: &DriveRecord| rule.admits(drive) && inventory.is_up(drive);
        let fit = |drive: &DriveRecord| is_up(drive) && !inventory.is_spared(drive);
        let enough = map.domains(level, fit) >= width;
        let takes: Vec<_> =
            map.drives.iter().map(|drive| if enough { fit(drive) } else { is_up(drive) }).collect();
        let (mut takers, mut open_domains) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for (at, drive) in map.drives.iter().enumerate().filter(|(at, _)| takes[*at]) {
            takers.entry(drive.domain(level)).or_default().push(at);
            open_domains.extend(drive.wanted().then_some(drive.domain(level)));
        }
        let takers: Vec<_> = takers.into_values().collect();
        let domains_up = map.domains(level, is_up);
        let form = Form {
            protection: Protection { width: width.min(domains_up), ..rule.protection },
            nominal_bytes: inventory.fit_bytes(rule, &takers, |drive| drive.size_bytes),
            open: domains_up >= rule.min,
        };
        let straws = Straws::among(map, rule.pool, level, width, rule.class);
        Self { straws, takes, takers, open_domains, domains_up, form, rooms: Mutex::default() }
    }
}

impl Inventory {
    pub fn tiers(&self, pool: &PoolRecord, flash: Flash) -> Tiers {
        // A caller's record may be older than the map, and stands in only for a pool that is gone.
        let Some(pool) = self.map.pool(varve_cluster::PoolId(pool.id)) else {
            return Tiers::of(&self.map, pool, flash);
        };
        let mut tiers = self.derived.tiers.lock().expect("a panic ends the process");
        *tiers.entry((pool.id, flash)).or_insert_with(|| Tiers::of(&self.map, pool, flash))
    }

    pub(crate) fn prospect(&self, rule: &Rule) -> Arc<Prospect> {
        let version = self.version();
        let mut prospects = self.derived.prospects.lock().expect("a panic ends the process");
        if let Some((_, prospect)) = prospects.get(rule).filter(|(made, _)| *made == version) {
            return prospect.clone();
        }
        let prospect = Arc::new(Prospect::new(self, rule));
        prospects.insert(*rule, (version, prospect.clone()));
        prospect
    }
}
