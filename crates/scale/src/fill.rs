//! How evenly drives fill, and share the repair of one that has died.

use crate::moves::{STORE, View, layout};
use std::collections::BTreeMap;
use varve_cluster::{DriveId, Map, PoolRecord};
use varve_placement::{Straws, choose, group_of};

/// Varve's placement, and two simpler ones to compare it with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Varve,
    /// A drive's weight is its size alone.
    Uncorrected,
    /// So few groups that a table of exceptions could list them.
    FewGroups,
}

const FEW_GROUPS: u32 = 1 << 16;

pub fn ideal(map: &Map, pool: &PoolRecord, straws: &Straws, number: u64) -> Vec<DriveId> {
    let ranked = straws.rank(group_of(pool.groups, STORE, number)).map(|at| &map.drives[at]);
    choose(ranked.filter(|drive| drive.wanted()), pool.failure_domain(), pool.copies)
}

/// Places segments until a mean drive has this many pieces. Returns the fill of the fullest drive
/// over that of the whole cluster, and the numbers of the segments on the first drive.
pub fn fill(map: &Map, scheme: Scheme, pieces: u64) -> (f64, Vec<u64>) {
    let mut pool = map.pools[0].clone();
    let mut segments = pieces * map.drives.len() as u64 / u64::from(pool.copies);
    let straws = match scheme {
        Scheme::Uncorrected => Straws::weighted(map, &pool, |_| 1.0),
        _ => Straws::new(map, &pool),
    };
    if scheme == Scheme::FewGroups {
        // More segments than this only repeat the same groups.
        (pool.groups, segments) = (FEW_GROUPS, segments.min(32 * u64::from(FEW_GROUPS)));
    }
    let (mut counts, mut on_first) = (vec![0u64; map.drives.len()], Vec::new());
    for number in 0..segments {
        for DriveId(id) in ideal(map, &pool, &straws, number) {
            counts[id as usize - 1] += 1;
            on_first.extend((id == 1).then_some(number));
        }
    }
    let mean = counts.iter().sum::<u64>() as f64
        / map.drives.iter().map(|drive| drive.size_bytes as f64).sum::<f64>();
    let fills = counts.iter().zip(&map.drives).map(|(count, drive)| *count as f64 / drive.size_bytes as f64);
    (fills.fold(0.0, f64::max) / mean, on_first)
}

#[derive(Clone, Copy, Debug)]
pub struct Repair {
    pub pieces: usize,
    /// How many drives are read or written.
    pub drives: usize,
    /// The most pieces that any one drive is given.
    pub most_pieces: usize,
}

/// The pool's plans for these segments of the first drive, once it is out.
pub fn repair(map: &Map, segments: &[u64]) -> Repair {
    let (pool, mut after) = (&map.pools[0], map.clone());
    after.drives[0].out = true;
    let (straws, view, mut given) = (Straws::new(map, pool), View::new(after), BTreeMap::new());
    for &number in segments {
        let layout = layout(number, &ideal(map, pool, &straws, number));
        let plan = view.plan(&layout).expect("a lost piece is rebuilt");
        assert_eq!((plan.keep.len(), plan.add.len()), (2, 1));
        given.entry(plan.keep[number as usize % 2].drive()).or_insert(0);
        *given.entry(plan.add[0]).or_insert(0) += 1;
    }
    Repair {
        pieces: segments.len(),
        drives: given.len(),
        most_pieces: given.into_values().max().unwrap_or(0),
    }
}
