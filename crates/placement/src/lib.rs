//! Which drives should hold a segment: a pure function of the map. Knows nothing of I/O.
//!
//! This is CRUSH's weighted straw2 draw, made once over all drives, with a drive passed over when
//! its failure domain is already taken. A drive's straw depends on nothing but itself and the
//! group, so adding or removing one moves only the data that it gains or loses.

use varve_cluster::{DriveId, DriveRecord, FailureDomain, Map, PoolRecord, StoreId};
use varve_io::mix;

/// The number of placement groups in a new pool.
pub const GROUPS: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group(pub u32);

pub fn group_of(pool: &PoolRecord, store: StoreId, segment_number: u64) -> Group {
    Group((mix(u64::from(store.0), segment_number) % u64::from(pool.groups)) as u32)
}

/// All drives, in the order in which the group wants them.
pub fn rank<'a>(map: &'a Map, pool: &PoolRecord, group: Group) -> Vec<&'a DriveRecord> {
    let seed = mix(u64::from(pool.id), u64::from(group.0));
    let straw = |drive: &DriveRecord| {
        let uniform = ((mix(seed, u64::from(drive.id)) >> 11) + 1) as f64 / (1u64 << 53) as f64;
        // `libm` gives the same bits on every machine, which the system's logarithm need not.
        libm::log(uniform) / drive.size_bytes as f64
    };
    let mut draws: Vec<_> = map.drives.iter().map(|drive| (straw(drive), drive)).collect();
    draws.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.id.cmp(&b.1.id)));
    draws.into_iter().map(|(_, drive)| drive).collect()
}

/// The first `width` of `ranked` that share no failure domain, or as many as there are.
pub fn choose<'a>(
    ranked: impl IntoIterator<Item = &'a DriveRecord>,
    level: FailureDomain,
    width: u32,
) -> Vec<DriveId> {
    let mut chosen: Vec<&DriveRecord> = Vec::new();
    for drive in ranked {
        if chosen.len() == width as usize {
            break;
        }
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
        let pool = PoolRecord { id: 1, groups: GROUPS, ..Default::default() };
        (0..20_000).map(|group| choose(rank(map, &pool, Group(group)), level, width)).collect()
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
