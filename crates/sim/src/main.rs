//! Runs many seeds, or replays one.
//!
//! The wall clock is read only here, outside the runs: for the time taken, and to name a seed whose
//! run spins without waiting.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use varve_sim::{
    Config, Coverage, Outcome, Verbosity, print_log, simulate, simulate_cluster, simulate_tenant_cluster,
};

const USAGE: &str = "\
Usage: varve-sim [--kind KIND] [--seeds COUNT] [--from FIRST] [--threads COUNT]
       varve-sim [--kind KIND] --seed SEED [--requests | --io] [--log]

  --kind      machine, tiered, cluster, tenant or tenant-cluster (each in turn)
  --seeds     how many seeds of each kind to run (100)
  --from      the first of them (0)
  --threads   how many to run at once (one for each core)
  --seed      replay one seed, and print its events
  --requests  also print each client request
  --io        also print each client request, disk I/O and write to the network
  --log       also print the nodes' own log";

const SPINNING_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    run: fn(u64, Verbosity) -> Outcome,
}

const KINDS: [Kind; 5] = [
    Kind { name: "machine", run: |seed, verbosity| simulate(Config::from_seed(seed), verbosity) },
    Kind { name: "tiered", run: |seed, verbosity| simulate(Config::tiered(seed), verbosity) },
    Kind { name: "cluster", run: simulate_cluster },
    Kind { name: "tenant", run: |seed, verbosity| simulate(Config::tenant(seed), verbosity) },
    Kind { name: "tenant-cluster", run: simulate_tenant_cluster },
];

struct Options {
    kinds: Vec<Kind>,
    seeds: u64,
    from: u64,
    threads: u64,
    seed: Option<u64>,
    verbosity: Verbosity,
    log: bool,
}

fn parse(mut words: impl Iterator<Item = String>) -> Result<Options, String> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let mut options = Options {
        kinds: KINDS.to_vec(),
        seeds: 100,
        from: 0,
        threads,
        seed: None,
        verbosity: Verbosity::Events,
        log: false,
    };
    while let Some(flag) = words.next() {
        let mut number =
            || words.next().and_then(|word| word.parse().ok()).ok_or(format!("{flag} needs a number"));
        match flag.as_str() {
            "--kind" => {
                let name = words.next().unwrap_or_default();
                let kind = KINDS.into_iter().find(|kind| kind.name == name);
                options.kinds = vec![kind.ok_or(format!("`{name}` is not a kind"))?];
            }
            "--seeds" => options.seeds = number()?,
            "--from" => options.from = number()?,
            "--threads" => options.threads = number()?.clamp(1, 1024),
            "--seed" => options.seed = Some(number()?),
            "--requests" => options.verbosity = Verbosity::Requests,
            "--io" => options.verbosity = Verbosity::Io,
            "--log" => options.log = true,
            _ => return Err(format!("{flag} is not an option")),
        }
    }
    Ok(options)
}

fn replay(kind: Kind, seed: u64, options: &Options) -> bool {
    let run = || (kind.run)(seed, options.verbosity);
    let outcome = if options.log { print_log(run) } else { run() };
    print!("{}", outcome.coverage);
    println!(
        "{} seed {seed}, trace {:016x}: {}",
        kind.name,
        outcome.trace_hash,
        outcome.violation.as_deref().unwrap_or("passed")
    );
    outcome.violation.is_none()
}

struct Soak {
    seeds: std::ops::Range<u64>,
    running: BTreeMap<u64, Instant>,
    failed: u64,
    coverage: Coverage,
}

fn lock(soak: &Mutex<Soak>) -> MutexGuard<'_, Soak> {
    soak.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local!(static SEED: Cell<(&str, u64)> = const { Cell::new(("", 0)) });

fn work(kind: Kind, soak: &Mutex<Soak>) {
    loop {
        let Some(seed) = lock(soak).seeds.next() else { return };
        SEED.set((kind.name, seed));
        lock(soak).running.insert(seed, Instant::now());
        let outcome = (kind.run)(seed, Verbosity::Quiet);
        let mut soak = lock(soak);
        soak.running.remove(&seed);
        soak.coverage.merge(&outcome.coverage);
        if let Some(violation) = outcome.violation {
            println!("{} seed {seed} failed: {violation}", kind.name);
            soak.failed += 1;
        }
    }
}

/// In a release build a panic ends the process, so the seed is named first.
fn name_seeds_that_panic() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let (kind, seed) = SEED.get();
        eprintln!("{kind} seed {seed} panicked");
        usual(panic);
    }));
}

fn soak(kind: Kind, options: &Options) -> bool {
    let (began, seeds) = (Instant::now(), options.from..options.from.saturating_add(options.seeds));
    let soak = Mutex::new(Soak { seeds, running: BTreeMap::new(), failed: 0, coverage: Coverage::default() });
    std::thread::scope(|scope| {
        let (working, all_done) = mpsc::channel::<()>();
        for working in vec![working; options.threads as usize] {
            scope.spawn(|| {
                work(kind, &soak);
                drop(working);
            });
        }
        while all_done.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout) {
            if let Some((seed, _)) =
                lock(&soak).running.iter().find(|(_, since)| since.elapsed() > SPINNING_AFTER)
            {
                let name = kind.name;
                println!(
                    "{name} seed {seed} failed: it has run for {SPINNING_AFTER:?}, so some task never waits"
                );
                std::process::exit(1);
            }
        }
    });
    let soak = lock(&soak);
    print!("{}", soak.coverage);
    println!("{} of {} {} seeds failed, in {:.1?}", soak.failed, options.seeds, kind.name, began.elapsed());
    soak.failed == 0
}

fn main() -> ExitCode {
    if std::env::args().any(|word| word == "--help") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    match parse(std::env::args().skip(1)) {
        Ok(options) => {
            if options.seed.is_none() {
                name_seeds_that_panic();
            }
            let mut passed = true;
            for &kind in &options.kinds {
                passed &=
                    options.seed.map_or_else(|| soak(kind, &options), |seed| replay(kind, seed, &options));
            }
            if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(mistake) => {
            eprintln!("{mistake}\n\n{USAGE}");
            ExitCode::from(2)
        }
    }
}
