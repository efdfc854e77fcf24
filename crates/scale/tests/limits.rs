//! The limits of docs/scale.md, on samples that take seconds.

use varve_scale::{
    Build, CHANGES, Cluster, Demand, Load, MOST_BYTES, MOST_REQUEST_BYTES, MOST_REQUESTS, Sample, Scheme,
    count_commits, fill, repair, spread,
};

const LARGE: Cluster = Cluster { nodes: 1000, drives: 15, build: Build::Mixed };

fn few_drives(build: Build) -> Cluster {
    Cluster { nodes: 24, drives: 3, build }
}

#[test]
fn the_fullest_drive_is_within_a_twentieth_of_the_mean() {
    for build in [Build::Even, Build::Mixed, Build::Racks(5)] {
        let (fullest, _) = fill(&few_drives(build).map(), Scheme::Varve, 10_000);
        assert!(fullest < 1.05, "{build:?}: {fullest}");
    }
    assert!(fill(&few_drives(Build::Mixed).map(), Scheme::Uncorrected, 10_000).0 > 1.05);
}

#[test]
fn every_drive_helps_to_repair_a_dead_one() {
    let map = Cluster { drives: 6, ..few_drives(Build::Even) }.map();
    let found = repair(&map, &fill(&map, Scheme::Varve, 3000).1);
    assert_eq!(found.drives, map.drives.len() - 1);
    // The other drives of its host get about twice the mean, as they had been passed over for it.
    assert!(found.most_pieces < 3 * found.pieces / found.drives, "{found:?}");
}

#[test]
fn a_change_moves_little_more_than_it_must() {
    for cluster in [Build::Mixed, Build::Racks(8)].map(few_drives) {
        let sample = Sample::new(cluster.map(), 2000);
        for change in CHANGES {
            let moved = sample.moved(&cluster.changed(change));
            assert!(
                (0.9..1.2).contains(&moved.by_plans) && moved.fullest < 1.05,
                "{cluster:?}, {change:?}: {moved:?}"
            );
        }
    }
}

#[test]
fn stores_spread_by_cores_and_few_move() {
    let found = spread(&Cluster { nodes: 100, ..LARGE }.map());
    assert!(found.busiest < 1.05 && found.moved_on_loss < 1.2 && found.moved_on_joining < 1.2, "{found:?}");
}

#[test]
fn a_thousand_nodes_stay_inside_the_limits_of_etcd() {
    let [idle, trickle, bulk] =
        [Load::Idle, Load::Trickle, Load::Bulk].map(|load| count_commits(load, 256).unwrap());
    assert_eq!(idle.count, 0);
    let found = Demand::new(&LARGE.map(), trickle, &[bulk]);
    assert!(found.map_bytes < MOST_REQUEST_BYTES && found.peak_bytes < MOST_BYTES, "{found:?}");
    assert!(found.reads + found.busy_writes.max(found.trickle_writes) < MOST_REQUESTS, "{found:?}");
}
