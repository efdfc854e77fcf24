//! Which drives should hold a segment: a pure function of the map. Knows nothing of I/O.
//!
//! This is CRUSH's weighted straw2 draw, made once over all drives, with a drive passed over when
//! its failure domain is already taken. Adding or removing a drive moves the data that it gains or
//! loses, and a little more where it changes the weight of its domain.

mod straws;
mod weights;

pub use straws::Straws;
pub use weights::shares;

use smallvec::SmallVec;
use varve_cluster::{DriveId, DriveRecord, FailureDomain, StoreId};
use varve_io::mix;

/// The number of placement groups in a new pool. A group costs nothing, and with this many nearly
/// every segment has its own, so chance evens the drives out and all of them share a repair.
pub const GROUPS: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group(pub u32);

pub fn group_of(groups: u32, store: StoreId, segment_number: u64) -> Group {
    Group((mix(u64::from(store.0), segment_number) % u64::from(groups)) as u32)
}

/// The first `width` of `ranked` that share no failure domain, or as many as there are.
pub fn choose<'a>(
    ranked: impl IntoIterator<Item = &'a DriveRecord>,
    level: FailureDomain,
    width: u32,
) -> Vec<DriveId> {
    let (mut ranked, mut chosen) = (ranked.into_iter(), SmallVec::<[&DriveRecord; 8]>::new());
    while chosen.len() < width as usize
        && let Some(drive) = ranked.next()
    {
        if chosen.iter().all(|other| other.domain(level) != drive.domain(level)) {
            chosen.push(drive);
        }
    }
    chosen.into_iter().map(|drive| DriveId(drive.id)).collect()
}

/// How many bytes fit, with a copy in each of `width` failure domains that have this much room.
pub fn fit_bytes(room_by_domain: &mut [u64], width: u32) -> u64 {
    room_by_domain.sort_unstable_by(|a, b| b.cmp(a));
    // A domain takes at most one copy of everything, so the largest may not be usable in full.
    let share =
        |full: usize| room_by_domain.iter().skip(full).sum::<u64>() / (u64::from(width) - full as u64);
    (0..width as usize).map(share).min().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use varve_cluster::{Map, PoolRecord};

    fn map(sizes: &[u64]) -> Map {
        let drive = |(at, &size_bytes)| DriveRecord {
            id: at as u32 + 1,
            size_bytes,
            host: at as u32 / 2,
            ..Default::default()
        };
        Map { drives: sizes.iter().enumerate().map(drive).collect(), ..Map::default() }
    }

    fn placements(map: &Map, level: FailureDomain, width: u32) -> Vec<Vec<DriveId>> {
        let pool = PoolRecord { id: 1, copies: width, failure_domain: level.into(), ..Default::default() };
        let straws = Straws::new(map, &pool);
        let ranked = |group| straws.rank(Group(group)).map(|at| &map.drives[at]);
        (0..20_000).map(|group| choose(ranked(group), level, width)).collect()
    }

    #[test]
    fn drives_fill_by_weight() {
        let placed = placements(&map(&[100, 100, 200, 400]), FailureDomain::Drive, 1);
        for (id, share) in [(1, 0.125), (2, 0.125), (3, 0.25), (4, 0.5)] {
            let found = placed.iter().filter(|drives| drives[0] == DriveId(id)).count() as f64 / 20_000.0;
            assert!((found / share - 1.0).abs() < 0.05, "drive {id} got {found}");
        }
    }

    #[test]
    fn uneven_domains_fill_by_weight() {
        let sizes = [100, 100, 100, 100, 100, 300, 200, 200, 300, 300];
        let placed = placements(&map(&sizes), FailureDomain::Host, 2);
        for (size, id) in sizes.into_iter().zip(1..) {
            let found = placed.iter().filter(|drives| drives.contains(&DriveId(id))).count() as f64;
            assert!((found / (40_000.0 * size as f64 / 1800.0) - 1.0).abs() < 0.06, "drive {id} got {found}");
        }
    }

    #[test]
    fn drives_keep_their_order_whatever_others_there_are() {
        let sizes: Vec<_> = (0..300).map(|at| 1 << (mix(at, 0) % 40)).collect();
        let (all, mut some, pool) = (map(&sizes), map(&sizes[..130]), PoolRecord::default());
        some.drives.retain(|drive| drive.id % 3 == 0 && !(16..64).contains(&drive.id));
        for group in (0..50).map(Group) {
            let ids = |map: &Map| -> Vec<_> {
                Straws::new(map, &pool).rank(group).map(|at| map.drives[at].id).collect()
            };
            let mut ranked = ids(&all);
            let common: Vec<_> =
                ranked.iter().copied().filter(|id| some.drive(DriveId(*id)).is_some()).collect();
            assert_eq!(ids(&some), common);
            ranked.sort_unstable();
            assert!(ranked.into_iter().eq(1..=300));
        }
    }

    #[test]
    fn copies_never_share_a_domain() {
        for drives in placements(&map(&[1; 6]), FailureDomain::Host, 5) {
            let mut hosts: Vec<_> = drives.iter().map(|drive| (drive.0 - 1) / 2).collect();
            hosts.sort_unstable();
            assert_eq!(hosts, [0, 1, 2]);
        }
    }

    #[test]
    fn a_new_drive_takes_its_share_and_nothing_else_moves() {
        let before = placements(&map(&[1; 9]), FailureDomain::Drive, 3);
        let after = placements(&map(&[1; 10]), FailureDomain::Drive, 3);
        let moved: Vec<_> = before
            .iter()
            .zip(&after)
            .flat_map(|(old, new)| new.iter().filter(|drive| !old.contains(drive)))
            .collect();
        assert!(moved.iter().all(|drive| **drive == DriveId(10)));
        assert!((5_700..6_300).contains(&moved.len()), "{} moved", moved.len());
    }

    #[test]
    fn a_large_domain_is_limited_by_the_small_ones() {
        assert_eq!(fit_bytes(&mut [10, 10, 10], 2), 15);
        assert_eq!(fit_bytes(&mut [10, 100, 10], 2), 20);
        assert_eq!(fit_bytes(&mut [10, 100, 7], 3), 7);
        assert_eq!(fit_bytes(&mut [10], 2), 0);
    }
}
