//! Where a new segment goes, and what an old one needs. No I/O.
//!
//! Invariant: a plan drops a place that may hold good bytes only when the segment will be whole,
//! on working drives, without it.

use crate::prospect::Prospect;
use crate::tiers::lies_within;
use crate::{Inventory, Layout, Place, PoolError, Reserve, Rule, Tiers};
use std::cmp::Reverse;
use varve_cluster::{DriveId, DriveRecord, Protection, StoreId};
use varve_placement::{Group, choose, group_of};

/// Segments are placed before they grow, so a drive this many segments from its reserve is tight.
const TIGHT_SEGMENTS: u64 = 4;
/// A protected segment moves to where placement wants it only if that drive is emptier by this
/// share. Segments that were placed by free space are as well off where they are.
const BALANCE_MARGIN: f64 = 0.02;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assessment {
    /// How many failure domains have a good copy on a working drive. A stripe counts as the number of
    /// copies that would survive as many failures.
    pub copies: u32,
    /// That is as many as the pool asks for.
    pub protected: bool,
    /// Reads do not fail for want of a drive.
    pub readable: bool,
    /// Every place can take appends, and a new segment would be no wider.
    pub appendable: bool,
    /// How many pieces lie on working drives that take no new segments. Freeing those makes no room.
    pub leaving: u32,
    pub plan: Option<Plan>,
}

impl Assessment {
    /// Ceph and the cold tier protect what they hold, and nothing here can repair it.
    pub(crate) fn outside(copies: u32, readable: bool) -> Self {
        Self { copies, protected: true, readable, appendable: true, leaving: 0, plan: None }
    }
}

/// Copy the segment to `add`; then it lies there and at `keep`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub keep: Vec<Place>,
    pub add: Vec<DriveId>,
    /// Which shard each of those gets.
    pub shards: Vec<u32>,
    /// Safety or a drain calls for it, not only balance.
    pub urgent: bool,
}

impl Inventory {
    fn is_tight(&self, drive: &DriveRecord) -> bool {
        self.spare_bytes(drive, Reserve::Write) < TIGHT_SEGMENTS * self.segment_bytes()
    }

    /// The drives that can take the segment: in placement's order, but the tight, spared and full ones last.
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
                // The pool's room counts that of the spared takers, so it must be used before any reserve.
                let emptiest = Reverse(self.free_bytes(drive));
                let is_full = self.spare_bytes(drive, Reserve::Write) == 0;
                (is_full.then_some(emptiest), self.is_spared(drive), self.is_tight(drive).then_some(emptiest))
            });
            all
        };
        let roomy = ranked().filter(|drive| !self.is_spared(drive) && !self.is_tight(drive));
        roomy.chain(std::iter::once_with(sorted).flatten())
    }

    /// Where a new segment goes.
    pub fn place(&self, rule: &Rule, store: StoreId, number: u64) -> Result<Vec<DriveId>, PoolError> {
        let prospect = self.prospect(rule);
        let width = rule.protection.width.min(prospect.takers.len() as u32);
        let drives =
            choose(self.preference(&prospect, group_of(rule.groups, store, number)), rule.level, width);
        if drives.len() < rule.min as usize { Err(PoolError::Down) } else { Ok(drives) }
    }

    /// See [`crate::Pool::assess`].
    pub fn assess(
        &self,
        tiers: &Tiers,
        store: StoreId,
        layout: &Layout,
        bytes: u64,
        bad: &[Place],
    ) -> Assessment {
        let rule = tiers.rule_for(&self.map, layout);
        let (prospect, Protection { data_shards, width }) = (self.prospect(&rule), rule.protection);
        let mut sound: Vec<Held> = (layout.places.iter().filter(|place| !bad.contains(place)))
            .filter_map(|place| Some((*place, self.map.drive(place.drive())?)))
            .collect();
        if rule.protection.is_coded() {
            sound.sort_by_key(|(_, drive)| !drive.wanted());
        }
        let working = independent(&rule, &sound, |drive| self.is_up(drive)).len() as u32;
        let copies = (working + 1).saturating_sub(data_shards);

        // A drive that is down keeps its places until it is marked out.
        let mut staying = independent(&rule, &sound, DriveRecord::wanted);
        staying.truncate(width as usize);
        let case = Case {
            rule: &rule,
            prospect: &prospect,
            group: group_of(rule.groups, store, layout.number),
            staying: &staying,
        };
        let settled = staying.len() == width as usize && staying.len() == layout.places.len();
        let target = if staying.len() < width as usize {
            let replaced = |drive: &DriveRecord| {
                bad.iter().any(|place| place.drive == drive.id && layout.places.contains(place))
            };
            self.widened(&case, layout.piece_bytes(bytes), replaced)
        } else {
            let may_move = settled && working == width && lies_within(&self.map, layout, &rule);
            may_move.then(|| self.balanced(&case)).flatten().unwrap_or_else(|| case.drives().collect())
        };

        let add: Vec<_> = target.iter().copied().filter(|id| case.drives().all(|kept| kept != *id)).collect();
        let remains =
            |place: &Place| staying.iter().any(|(kept, _)| kept == place) && target.contains(&place.drive());
        let is_lacking =
            |shard: &u32| !layout.places.iter().any(|place| place.shard == *shard && remains(place));
        let shards: Vec<_> = match layout.code() {
            Some(_) => (0..width).filter(is_lacking).take(add.len()).collect(),
            None => vec![0; add.len()],
        };
        let whole = target.len() == width as usize && target.iter().all(|id| self.works(*id));
        // A damaged shard may be needed for its other stripes, until it has been replaced.
        let is_needed = |place: &&Place| {
            layout.code().is_some() && !whole && bad.contains(place) && !shards.contains(&place.shard)
        };
        let needed =
            layout.places.iter().filter(is_needed).filter(|place| self.map.drive(place.drive()).is_some());
        let keep: Vec<_> = sound
            .iter()
            .map(|(place, _)| *place)
            .filter(|place| !whole || remains(place))
            .chain(needed.copied())
            .collect();
        let worthwhile = !add.is_empty() || (whole && keep.len() < layout.places.len());
        let takes = |place: &Place| {
            self.map
                .drives
                .binary_search_by_key(&place.drive, |drive| drive.id)
                .is_ok_and(|at| prospect.takes[at])
        };
        let all_take = layout.places.iter().all(|place| !bad.contains(place) && takes(place));
        let readable = match layout.code() {
            Some(_) => {
                let is_there = |shard: &u32| {
                    layout.places.iter().any(|place| place.shard == *shard && self.works(place.drive()))
                };
                (0..width).filter(is_there).count() >= data_shards as usize
            }
            None => copies > 0 || layout.places.len() <= bad.len(),
        };
        Assessment {
            copies,
            protected: copies >= tiers.log.protection.width,
            readable,
            appendable: all_take && working >= width.min(prospect.domains_up).max(rule.min),
            leaving: layout.places.iter().filter(|place| self.works(place.drive()) && !takes(place)).count()
                as u32,
            plan: worthwhile.then_some(Plan { keep, add, shards, urgent: !settled }),
        }
    }

    /// The drives that stay, and as many more as have room for a piece.
    fn widened(
        &self,
        case: &Case,
        piece_bytes: u64,
        replaced: impl Fn(&DriveRecord) -> bool,
    ) -> Vec<DriveId> {
        let Case { rule, prospect, group, staying } = *case;
        let fits = |drive: &&DriveRecord| {
            let reserve = if replaced(drive) { Reserve::Move } else { Reserve::Repair };
            drive.wanted() && self.spare_bytes(drive, reserve) >= piece_bytes
        };
        // Asking for more domains than there are would go through every drive.
        let kept = || staying.iter().map(|(_, drive)| *drive);
        let closed =
            kept().filter(|drive| !prospect.open_domains.contains(&drive.domain(rule.level))).count();
        let width = rule.protection.width.min((prospect.open_domains.len() + closed) as u32);
        choose(kept().chain(self.preference(prospect, group).filter(fits)), rule.level, width)
    }

    /// Where placement wants a whole segment, if that is worth the move.
    fn balanced(&self, case: &Case) -> Option<Vec<DriveId>> {
        let Case { rule, prospect, group, .. } = *case;
        let ranked = prospect.straws.rank(group).map(|at| &self.map.drives[at]);
        let ideal = choose(ranked.filter(|drive| drive.wanted()), rule.level, rule.protection.width);
        let fill = |id: DriveId| {
            self.map
                .drive(id)
                .map_or(1.0, |drive| 1.0 - self.free_bytes(drive) as f64 / drive.size_bytes as f64)
        };
        let leaving = case.drives().filter(|id| !ideal.contains(id)).map(fill).fold(0.0, f64::max);
        let takes = |id: &DriveId| {
            let fit = |drive| self.is_up(drive) && !self.is_spared(drive) && !self.is_tight(drive);
            let roomy = self.map.drive(*id).is_some_and(fit);
            case.drives().any(|kept| kept == *id) || (roomy && fill(*id) + BALANCE_MARGIN < leaving)
        };
        ideal.iter().all(takes).then_some(ideal)
    }
}

type Held<'a> = (Place, &'a DriveRecord);

/// A segment that is being planned for.
#[derive(Clone, Copy)]
struct Case<'a> {
    rule: &'a Rule,
    prospect: &'a Prospect,
    group: Group,
    staying: &'a [Held<'a>],
}

impl Case<'_> {
    fn drives(&self) -> impl Iterator<Item = DriveId> {
        self.staying.iter().map(|(place, _)| place.drive())
    }
}

/// The first of the places that `count` and that share neither a failure domain nor a shard.
fn independent<'a>(rule: &Rule, places: &[Held<'a>], counts: impl Fn(&DriveRecord) -> bool) -> Vec<Held<'a>> {
    let mut chosen: Vec<Held> = Vec::with_capacity(places.len());
    for &(place, drive) in places.iter().filter(|(_, drive)| counts(drive)) {
        let clashes = |(other, beside): &Held| {
            beside.domain(rule.level) == drive.domain(rule.level)
                || (rule.protection.is_coded() && other.shard == place.shard)
        };
        if !chosen.iter().any(clashes) {
            chosen.push((place, drive));
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Outlook, Shelf, Stripes, Vitals};
    use varve_cluster::{Flash, Map, NodeId, PoolRecord};

    #[test]
    fn a_damaged_shard_is_kept_until_it_is_replaced() {
        let drive = |id| DriveRecord { id, host: 1, size_bytes: 1 << 30, ..DriveRecord::default() };
        let pool =
            PoolRecord { id: 1, data_shards: 4, copies: 2, min: 2, groups: 64, ..PoolRecord::default() };
        let map = Map { drives: (1..=5).map(drive).collect(), pools: vec![pool.clone()], ..Map::default() };
        let shelf = Shelf::new(NodeId(2));
        shelf.update(|inventory| inventory.map = map.into());
        // Only the first drive has room for a piece.
        let vitals = |id| Vitals {
            drive: DriveId(id),
            up: true,
            free_bytes: if id == 1 { 1 << 29 } else { 0 },
            extent_bytes: 1 << 16,
            latency_micros: 0,
        };
        shelf.hear(NodeId(1), &[1, 2, 3, 4, 5].map(vitals), Outlook::default());

        let places = (0..5).map(|shard| Place { shard, ..Place::new(DriveId(shard + 1), 1) }).collect();
        let layout =
            Layout { stripes: Some(Stripes::new(pool.protection(), 8224)), ..Layout::new(1, 1, places) };
        let inventory = shelf.inventory();
        let tiers = inventory.tiers(&pool, Flash::Auto);
        let plan = inventory.assess(&tiers, StoreId(1), &layout, 1 << 20, &layout.places[..3]).plan.unwrap();
        let mut shards: Vec<_> = plan.keep.iter().map(|place| place.shard).chain(plan.shards).collect();
        shards.sort_unstable();
        assert_eq!((plan.add, shards), (vec![DriveId(1)], vec![0, 1, 2, 3, 4]));
    }
}
