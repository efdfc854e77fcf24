//! A share of the soak, and the checks that the simulator itself works.

use varve_sim::{Config, Coverage, Outcome, Verbosity, simulate, simulate_cluster, simulate_tenant_cluster};

fn machine(seed: u64) -> Outcome {
    simulate(Config::from_seed(seed), Verbosity::Quiet)
}

fn tiered(seed: u64) -> Outcome {
    simulate(Config::tiered(seed), Verbosity::Quiet)
}

fn cluster(seed: u64) -> Outcome {
    simulate_cluster(seed, Verbosity::Quiet)
}

fn run(kind: &str, seeds: std::ops::Range<u64>, simulate: fn(u64) -> Outcome) -> Coverage {
    let mut coverage = Coverage::default();
    for seed in seeds {
        let outcome = simulate(seed);
        assert_eq!(
            outcome.violation, None,
            "replay it with `cargo run -p varve-sim -- --kind {kind} --seed {seed}`"
        );
        coverage.merge(&outcome.coverage);
    }
    coverage
}

#[test]
fn the_first_seeds_pass_and_reach_every_path() {
    let coverage = run("machine", 0..150, machine);
    let paths = [
        "clean stops",
        "cleaned bytes",
        "commands settled after doubt",
        "crashes in a recovery",
        "crashes in a repair",
        "crashes in a start or takeover",
        "crashes in service",
        "damaged copies found by a scrub",
        "drives added",
        "drives drained",
        "drives replaced",
        "faults: absent drive",
        "faults: bad sectors",
        "faults: cluster state",
        "faults: damage on every drive",
        "faults: dead drive",
        "faults: decay",
        "faults: flipped reads",
        "faults: flipped writes",
        "faults: hang",
        "faults: host full",
        "faults: lost writes",
        "faults: misplaced writes",
        "faults: read errors",
        "faults: stalls",
        "faults: swapped for a blank",
        "faults: swapped paths",
        "faults: write errors",
        "index cache misses",
        "pools filled",
        "reads that failed",
        "rebuilt bytes",
        "recoveries",
        "runs that ended empty",
        "stores found offline",
        "writes cut off",
        "writes that failed",
    ];
    let missed: Vec<_> = paths.into_iter().filter(|path| coverage.get(path) == 0).collect();
    assert_eq!(missed, [""; 0]);
}

#[test]
fn the_first_tiered_seeds_pass_and_reach_every_path() {
    let coverage = run("tiered", 0..80, tiered);
    let paths = [
        "changes of flash",
        "changes of protection",
        "crashes in a move between tiers",
        "faults: outage",
        "hits on flash",
        "objects made on Ceph",
        "objects put in the cold tier",
        "pools filled",
        "pools with stripes",
        "reads of objects",
    ];
    let missed: Vec<_> = paths.into_iter().filter(|path| coverage.get(path) == 0).collect();
    assert_eq!(missed, [""; 0]);
}

#[test]
fn the_first_cluster_seeds_pass_and_reach_every_path() {
    let coverage = run("cluster", 0..150, cluster);
    let paths = [
        "addresses changed",
        "clean stops",
        "damaged copies found by a scrub",
        "dead nodes rebuilt",
        "deaths under a promise",
        "doubts cleared",
        "drives marked out",
        "faults in a recovery",
        "faults in a repair",
        "faults in a takeover",
        "faults: crash",
        "faults: cut off from the state",
        "faults: decay",
        "faults: drive errors and stalls",
        "faults: network noise",
        "faults: one-way partition",
        "faults: partition",
        "faults: pause",
        "faults: power cut to all",
        "faults: silent drive errors",
        "faults: state down",
        "faults: state noise",
        "faults: wall clock jump",
        "grants for the bulk path",
        "leases taken away",
        "moves to a node",
        "moves to a pool",
        "network: bits flipped",
        "network: connections refused",
        "network: pipes held up",
        "network: resets",
        "network: writes delayed",
        "network: writes duplicated",
        "network: writes lost",
        "nodes added",
        "nodes drained",
        "nodes put in maintenance",
        "promises kept",
        "recoveries",
        "requests given up",
        "single machines that became clusters",
        "snapshots",
        "state: commits that landed late",
        "writes in doubt that were fenced",
    ];
    let missed: Vec<_> = paths.into_iter().filter(|path| coverage.get(path) == 0).collect();
    assert_eq!(missed, [""; 0]);
}

#[test]
fn the_first_seeds_with_every_feature_of_a_tenant_pass_and_reach_every_path() {
    let coverage = run("tenant", 0..40, |seed| simulate(Config::tenant(seed), Verbosity::Quiet));
    let paths = [
        "bytes saved by compression",
        "bytes saved by deduplication",
        "changes to the tenant",
        "cleaned bytes",
        "crashes while data is brought into line",
        "pools filled",
        "pools with stripes",
        "recoveries",
        "runs that ended empty",
    ];
    let missed: Vec<_> = paths.into_iter().filter(|path| coverage.get(path) == 0).collect();
    assert_eq!(missed, [""; 0]);
    let coverage = run("tenant-cluster", 0..20, |seed| simulate_tenant_cluster(seed, Verbosity::Quiet));
    assert!(coverage.get("changes to the tenant") > 20 && coverage.get("promises kept") > 0);
}

fn replays_exactly(simulate: fn(u64) -> Outcome) {
    let hash = move |seed| simulate(seed).trace_hash;
    let hashes: Vec<_> = (200..220).map(hash).collect();
    // Another thread has other addresses, task ids and thread-local state.
    let again = std::thread::spawn(move || (200..220).rev().map(hash).collect::<Vec<_>>());
    assert!(again.join().unwrap().iter().rev().eq(&hashes));
    assert!(hashes.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn a_seed_replays_exactly() {
    replays_exactly(machine);
}

#[test]
fn a_cluster_seed_replays_exactly() {
    replays_exactly(cluster);
}
