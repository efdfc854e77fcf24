//! A share of the soak, and the checks that the simulator itself works.

use varve_sim::{Config, Coverage, Verbosity, simulate, simulate_cluster};

fn run(seeds: std::ops::Range<u64>) -> Coverage {
    let mut coverage = Coverage::default();
    for seed in seeds {
        let outcome = simulate(Config::from_seed(seed), Verbosity::Quiet);
        assert_eq!(outcome.violation, None, "replay it with `cargo run -p varve-sim -- --seed {seed}`");
        coverage.merge(&outcome.coverage);
    }
    coverage
}

#[test]
fn the_first_seeds_pass_and_reach_every_path() {
    let coverage = run(0..150);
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

fn replays_exactly(hash: fn(u64) -> u64) {
    let hashes: Vec<_> = (200..220).map(hash).collect();
    // Another thread has other addresses, task ids and thread-local state.
    let again = std::thread::spawn(move || (200..220).rev().map(hash).collect::<Vec<_>>());
    assert!(again.join().unwrap().iter().rev().eq(&hashes));
    assert!(hashes.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn a_seed_replays_exactly() {
    replays_exactly(|seed| simulate(Config::from_seed(seed), Verbosity::Quiet).trace_hash);
}

#[test]
fn a_cluster_seed_replays_exactly() {
    replays_exactly(|seed| simulate_cluster(seed, Verbosity::Quiet).trace_hash);
}
