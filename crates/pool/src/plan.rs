//! Where a new segment goes, and what an old one needs. No I/O.
//!
//! Invariant: a plan drops a place that may hold good bytes only when the segment will be whole,
//! on working drives, without it.

use crate::prospect::Prospect;
use crate::{Inventory, Layout, Place, PoolError, Reserve};
use std::cmp::Reverse;
use varve_cluster::{DriveId, DriveRecord, PoolRecord, StoreId};
use varve_placement::{Group, choose, group_of};

/// Segments are placed before they grow, so a drive this many segments from its reserve is tight.
const TIGHT_SEGMENTS: u64 = 4;
/// A protected segment moves to where placement wants it only if that drive is emptier by this
/// share. Segments that were placed by free space are as well off where they are.
const BALANCE_MARGIN: f64 = 0.02;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assessment {
    /// How many failure domains have a good copy on a working drive.
    pub copies: u32,
    /// That is as many as the pool asks for.
    pub protected: bool,
    /// Every place can take appends, and a new segment would be no wider.
    pub appendable: bool,
    pub plan: Option<Plan>,
}

/// Copy the segment to `add`; then it lies there and at `keep`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub keep: Vec<Place>,
    pub add: Vec<DriveId>,
    /// Safety or a drain calls for it, not only balance.
    pub urgent: bool,
}

impl Inventory {
    fn is_tight(&self, drive: &DriveRecord) -> bool {
        self.spare_bytes(drive, Reserve::Write) < TIGHT_SEGMENTS * self.segment_bytes()
    }

    /// The drives that can take the segment: in placement's order, but the tight ones last.
    fn preference<'a>(
        &'a self,
        prospect: &'a Prospect,
        group: Group,
    ) -> impl Iterator<Item = &'a DriveRecord> {
        let ranked = move || {
            prospect.straws.rank(group).filter(|at| prospect.takes[*at]).map(|at| &self.map.drives[at])
        };
        // These are all the takers again, so that one which has just become roomy is not missed.
        let sorted = move || {
            let mut all: Vec<_> = ranked().collect();
            all.sort_by_cached_key(|drive| {
                (self.is_spared(drive), self.is_tight(drive).then(|| Reverse(self.free_bytes(drive))))
            });
            all
        };
        let roomy = ranked().filter(|drive| !self.is_spared(drive) && !self.is_tight(drive));
        roomy.chain(std::iter::once_with(sorted).flatten())
    }

    /// Where a new segment goes.
    pub fn place(&self, pool: &PoolRecord, store: StoreId, number: u64) -> Result<Vec<DriveId>, PoolError> {
        let prospect = self.prospect(pool);
        let width = pool.copies.min(prospect.takers.len() as u32);
        let drives =
            choose(self.preference(&prospect, group_of(pool, store, number)), pool.failure_domain(), width);
        if drives.len() < pool.min as usize { Err(PoolError::Down) } else { Ok(drives) }
    }

    /// See [`crate::Pool::assess`].
    pub fn assess(
        &self,
        pool: &PoolRecord,
        store: StoreId,
        layout: &Layout,
        bytes: u64,
        bad: &[Place],
    ) -> Assessment {
        let (level, prospect, group) =
            (pool.failure_domain(), self.prospect(pool), group_of(pool, store, layout.number));
        let sound: Vec<(Place, &DriveRecord)> = (layout.places.iter().filter(|place| !bad.contains(place)))
            .filter_map(|place| Some((*place, self.map.drive(place.drive())?)))
            .collect();
        let records = || sound.iter().map(|(_, drive)| *drive);
        let working = choose(records().filter(|drive| self.is_up(drive)), level, u32::MAX);
        let copies = working.len() as u32;

        // A drive that is down keeps its places until it is marked out.
        let staying = choose(records().filter(|drive| drive.wanted()), level, pool.copies);
        let mut target = staying.clone();
        let mut urgent = true;
        if staying.len() < pool.copies as usize {
            let fits = |drive: &&DriveRecord| {
                let replaces =
                    bad.iter().any(|place| place.drive == drive.id && layout.places.contains(place));
                drive.wanted()
                    && self.spare_bytes(drive, if replaces { Reserve::Move } else { Reserve::Repair })
                        >= bytes
            };
            // Asking for more domains than there are would go through every drive.
            let kept = staying.iter().filter_map(|id| self.map.drive(*id));
            let closed = kept.filter(|drive| !prospect.open_domains.contains(&drive.domain(level))).count();
            let width = pool.copies.min((prospect.open_domains.len() + closed) as u32);
            let others = self.preference(&prospect, group).filter(fits);
            target = choose(records().filter(|drive| drive.wanted()).chain(others), level, width);
        } else if staying.len() == layout.places.len() {
            urgent = false;
            let ranked = prospect.straws.rank(group).map(|at| &self.map.drives[at]);
            let ideal = choose(ranked.filter(|drive| drive.wanted()), level, pool.copies);
            let fill = |id: &DriveId| {
                self.map
                    .drive(*id)
                    .map_or(1.0, |drive| 1.0 - self.free_bytes(drive) as f64 / drive.size_bytes as f64)
            };
            let leaving = staying.iter().filter(|id| !ideal.contains(id)).map(fill).fold(0.0, f64::max);
            let takes = |id: &DriveId| {
                let fit = |drive| self.is_up(drive) && !self.is_spared(drive) && !self.is_tight(drive);
                let roomy = self.map.drive(*id).is_some_and(fit);
                staying.contains(id) || (roomy && fill(id) + BALANCE_MARGIN < leaving)
            };
            if copies == pool.copies && ideal.iter().all(takes) {
                target = ideal;
            }
        }

        let add: Vec<_> =
            target.iter().copied().filter(|id| records().all(|drive| drive.id != id.0)).collect();
        let whole = target.len() == pool.copies as usize && target.iter().all(|id| self.works(*id));
        let keep: Vec<_> = sound
            .iter()
            .map(|(place, _)| *place)
            .filter(|place| !whole || target.contains(&place.drive()))
            .collect();
        let worthwhile = !add.is_empty() || (whole && keep.len() < layout.places.len());
        let takes = |place: &Place| {
            self.map
                .drives
                .binary_search_by_key(&place.drive, |drive| drive.id)
                .is_ok_and(|at| prospect.takes[at])
        };
        let all_take = layout.places.iter().all(|place| !bad.contains(place) && takes(place));
        Assessment {
            copies,
            protected: copies >= pool.copies,
            appendable: all_take && copies >= pool.copies.min(prospect.domains_up).max(pool.min),
            plan: worthwhile.then_some(Plan { keep, add, urgent }),
        }
    }
}
