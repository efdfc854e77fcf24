//! The draw: each drive gets a straw for the group, and the shortest straws win.
//!
//! A straw is an exponentially distributed *time*, divided by the drive's weight. Times are not
//! drawn drive by drive. The ids are cut into bands, each twice as wide as the one before, and a
//! band deals out its ids in a random order at the times of sorted exponential variables. So the
//! winners are known after a few ids have been dealt, however many drives there are.
//!
//! Invariant: a time depends on nothing but the pool, the group and the id. Ids that have no drive
//! are dealt all the same.

use crate::Group;
use crate::weights::domain_factors;
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use varve_cluster::{DriveClass, DriveRecord, FailureDomain, Map, PoolRecord};
use varve_io::mix;

/// The first band has the ids below 2 to this power.
const FIRST_BAND_BITS: u32 = 4;

#[derive(Clone, Copy)]
struct Entrant {
    /// Its place among the map's drives.
    index: u32,
    /// One over its weight.
    stretch: f64,
}

struct Band {
    first_id: u32,
    /// One for each id. Their number is a power of two.
    slots: Vec<Option<Entrant>>,
    drives: u32,
    least_stretch: f64,
}

/// What the draw needs of one pool in one map.
pub struct Straws {
    pool: u32,
    /// Only those that have a drive.
    bands: Vec<Band>,
}

impl Straws {
    pub fn new(map: &Map, pool: &PoolRecord) -> Self {
        Self::among(map, pool.id, pool.failure_domain(), pool.copies, None)
    }

    /// For segments that take `width` drives, all of `class` if one is given.
    pub fn among(map: &Map, pool: u32, level: FailureDomain, width: u32, class: Option<DriveClass>) -> Self {
        let takes_part = |drive: &DriveRecord| drive.is_of(class);
        let mut by_domain = BTreeMap::new();
        for drive in map.drives.iter().filter(|drive| drive.wanted() && takes_part(drive)) {
            *by_domain.entry(drive.domain(level)).or_insert(0.0) += drive.size_bytes.max(1) as f64;
        }
        let factors = domain_factors(&by_domain.values().copied().collect::<Vec<_>>(), width as usize);
        by_domain.values_mut().zip(factors).for_each(|(value, factor)| *value = factor);
        Self::scaled(map, pool, |drive| {
            takes_part(drive).then(|| by_domain.get(&drive.domain(level)).copied().unwrap_or(1.0))
        })
    }

    /// With the size of each drive multiplied by `factor` of its failure domain.
    pub fn weighted(map: &Map, pool: &PoolRecord, factor: impl Fn(u32) -> f64) -> Self {
        Self::scaled(map, pool.id, |drive| Some(factor(drive.domain(pool.failure_domain()))))
    }

    /// A drive without a factor takes no part.
    fn scaled(map: &Map, pool: u32, factor: impl Fn(&DriveRecord) -> Option<f64>) -> Self {
        let mut bands = BTreeMap::new();
        for (drive, index) in map.drives.iter().zip(0..) {
            let Some(factor) = factor(drive) else { continue };
            let first_id = if drive.id >> FIRST_BAND_BITS == 0 { 0 } else { 1 << drive.id.ilog2() };
            let band = bands.entry(first_id).or_insert_with(|| Band {
                first_id,
                slots: vec![None; first_id.max(1 << FIRST_BAND_BITS) as usize],
                drives: 0,
                least_stretch: f64::INFINITY,
            });
            let weight = drive.size_bytes.max(1) as f64 * factor;
            band.slots[(drive.id - first_id) as usize] = Some(Entrant { index, stretch: 1.0 / weight });
            band.least_stretch = band.least_stretch.min(1.0 / weight);
            band.drives += 1;
        }
        Self { pool, bands: bands.into_values().collect() }
    }

    /// All drives, as places in the map's list, in the order in which the group wants them. Only
    /// those that are asked for are worked out.
    pub fn rank(&self, group: Group) -> impl Iterator<Item = usize> + '_ {
        let seed = mix(u64::from(self.pool), u64::from(group.0));
        let ids = self.bands.last().map_or(0, |band| band.first_id as usize + band.slots.len());
        Ranking {
            dealers: self.bands.iter().map(|band| Dealer::new(band, seed)).collect(),
            dealt: vec![0; ids.div_ceil(64)],
            drawn: BinaryHeap::with_capacity(32),
        }
    }
}

/// Deals out one band.
struct Dealer<'a> {
    band: &'a Band,
    seed: u64,
    throws: u64,
    ids_left: u32,
    drives_left: u32,
    /// Of the next id.
    time: f64,
    /// No straw that is still to come is shorter.
    bound: f64,
}

impl<'a> Dealer<'a> {
    fn new(band: &'a Band, seed: u64) -> Self {
        let (seed, ids_left) = (mix(seed, u64::from(band.first_id)), band.slots.len() as u32);
        let mut dealer =
            Self { band, seed, throws: 0, ids_left, drives_left: band.drives, time: 0.0, bound: 0.0 };
        dealer.wait(seed);
        dealer
    }

    /// Moves on to the least time among the ids that are left. It uses the high half of `random`.
    fn wait(&mut self, random: u64) {
        if self.drives_left == 0 {
            self.bound = f64::INFINITY;
            return;
        }
        // `libm` gives the same bits on every machine, which the system's logarithm need not.
        let wait = -libm::log(((random >> 32) as f64 + 0.5) / (1u64 << 32) as f64);
        self.time += wait / f64::from(self.ids_left);
        self.bound = self.time * self.band.least_stretch;
    }

    /// The straw and the place of the next id's drive, if it has one.
    fn deal(&mut self, dealt: &mut [u64]) -> Option<(f64, u32)> {
        loop {
            self.throws += 1;
            let random = mix(self.seed, self.throws);
            let slot = random as usize & (self.band.slots.len() - 1);
            let id = self.band.first_id as usize + slot;
            if dealt[id / 64] >> (id % 64) & 1 == 0 {
                dealt[id / 64] |= 1 << (id % 64);
                let drawn = self.band.slots[slot].map(|entrant| (self.time * entrant.stretch, entrant.index));
                self.ids_left -= 1;
                self.drives_left -= u32::from(drawn.is_some());
                self.wait(random);
                return drawn;
            }
        }
    }
}

struct Ranking<'a> {
    dealers: SmallVec<[Dealer<'a>; 12]>,
    /// A bit for each id.
    dealt: Vec<u64>,
    /// Straws by their bits, which order positive numbers as their values do.
    drawn: BinaryHeap<Reverse<(u64, u32)>>,
}

impl Iterator for Ranking<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        loop {
            let dealer = self.dealers.iter_mut().min_by_key(|dealer| dealer.bound.to_bits())?;
            let shortest = self.drawn.peek().map_or(f64::INFINITY.to_bits(), |straw| straw.0.0);
            if shortest <= dealer.bound.to_bits() {
                return self.drawn.pop().map(|straw| straw.0.1 as usize);
            }
            if let Some((straw, index)) = dealer.deal(&mut self.dealt) {
                self.drawn.push(Reverse((straw.to_bits(), index)));
            }
        }
    }
}
