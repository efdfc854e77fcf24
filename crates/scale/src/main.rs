//! Prints the tables of docs/scale.md.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;
use varve_cluster::StoreId;
use varve_pool::{Layout, Place, Reserve};
use varve_scale::{
    Build, CHANGES, Cluster, Demand, Load, Sample, Scheme, View, count_commits, fill, repair, spread,
};

const USAGE: &str = "usage: varve-scale [fill | moves | speed | stores | etcd]...";
const TABLES: [(&str, fn()); 5] =
    [("fill", fills), ("moves", moves), ("speed", speed), ("stores", stores), ("etcd", etcd)];
const MIB: f64 = (1 << 20) as f64;

const fn small(build: Build) -> Cluster {
    Cluster { nodes: 24, drives: 72, build }
}

const fn large(build: Build) -> Cluster {
    Cluster { nodes: 1000, drives: 15, build }
}

const CLUSTERS: [Cluster; 7] = [
    small(Build::Even),
    small(Build::Mixed),
    small(Build::Racks(8)),
    small(Build::Racks(5)),
    large(Build::Even),
    large(Build::Mixed),
    large(Build::Racks(24)),
];

fn header(columns: &str) {
    println!("\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
}

fn excess(ratio: f64) -> String {
    format!("{:+.1}%", 100.0 * (ratio - 1.0))
}

fn fills() {
    header(
        "Nodes | Drives | Fullest | Uncorrected | 65,536 groups | Pieces to repair | Drives that help | Most for one",
    );
    for cluster in CLUSTERS {
        let map = cluster.map();
        let (fullest, lost) = fill(&map, Scheme::Varve, 20_000);
        let uncorrected = match cluster.nodes < 100 && cluster.build != Build::Even {
            true => excess(fill(&map, Scheme::Uncorrected, 20_000).0),
            false => String::new(),
        };
        let [fullest, few] = [fullest, fill(&map, Scheme::FewGroups, 20_000).0].map(excess);
        let (name, drives, repair) = (cluster.name(), map.drives.len(), repair(&map, &lost));
        println!(
            "| {name} | {drives} | {fullest} | {uncorrected} | {few} | {} | {} | {} |",
            repair.pieces, repair.drives, repair.most_pieces
        );
    }
}

fn moves() {
    header("Nodes | Add a drive | Lose a drive | Add a node | Lose a node | Fullest afterwards");
    for cluster in CLUSTERS {
        let sample = Sample::new(cluster.map(), if cluster.nodes < 100 { 2000 } else { 200 });
        let moved = CHANGES.map(|change| sample.moved(&cluster.changed(change)));
        let cells =
            moved.map(|moved| format!("{:.2} ({:.2})", moved.by_plans, moved.by_placement)).join(" | ");
        let fullest = moved.iter().map(|moved| moved.fullest).fold(0.0, f64::max);
        println!("| {} | {cells} | {} |", cluster.name(), excess(fullest));
    }
}

fn speed() {
    header("Nodes | Place a segment | Assess one | Ask for room | First call after a change");
    for cluster in CLUSTERS {
        let inventory = View::new(cluster.map()).inventory();
        let (pool, store) = (&inventory.map.pools[0], StoreId(1));
        let micros = |calls: u64, call: &dyn Fn(u64)| {
            let began = Instant::now();
            (0..calls).for_each(call);
            format!("{:.1} µs", began.elapsed().as_secs_f64() * 1e6 / calls as f64)
        };
        let tiers = inventory.tiers(pool, varve_cluster::Flash::Auto);
        let place = |number| inventory.place(&tiers.log, store, number).expect("all drives work");
        let first = micros(1, &|_| drop(black_box(place(0))));
        let places = |number| place(number).iter().map(|id| Place::new(*id, 1)).collect();
        let layouts: Vec<_> = (0..100_000).map(|number| Layout::new(1, number, places(number))).collect();
        let assess =
            |number| drop(black_box(inventory.assess(&tiers, store, &layouts[number as usize], 1, &[])));
        println!(
            "| {} | {} | {} | {} | {first} |",
            cluster.name(),
            micros(100_000, &|number| drop(black_box(place(number)))),
            micros(100_000, &assess),
            micros(100_000, &|_| _ = black_box(inventory.room_bytes(&tiers.log, Reserve::Write))),
        );
    }
}

fn stores() {
    header("Nodes | Stores | Busiest node | Lose a node | Add a node");
    for cluster in CLUSTERS.into_iter().filter(|cluster| !matches!(cluster.build, Build::Racks(_))) {
        let (name, found) = (cluster.name(), spread(&cluster.map()));
        let busiest = excess(found.busiest);
        println!(
            "| {name} | {} | {busiest} | {:.2} | {:.2} |",
            found.stores, found.moved_on_loss, found.moved_on_joining
        );
    }
}

fn etcd() {
    header("Load | Written | Simulated time | Commits | Largest record");
    let [_, trickle, _, small, bulk] =
        [Load::Idle, Load::Trickle, Load::FirstTrickle, Load::Small, Load::Bulk].map(|load| {
            let found = count_commits(load, 1024).expect("the simulated disks have no faults");
            let written = found.written_bytes as f64 / MIB;
            println!(
                "| {load:?} | {written:.0} MiB | {:.0} s | {} | {} bytes |",
                found.seconds, found.count, found.record_bytes
            );
            found
        });
    header(
        "Nodes | Map | All records | With history | Reads/s | Read/s | Writes/s, busy | Writes/s, trickle | Clients may write",
    );
    for cluster in CLUSTERS.into_iter().filter(|cluster| cluster.build == Build::Even) {
        let found = Demand::new(&cluster.map(), trickle, &[small, bulk]);
        let [map, live, peak, read] =
            [found.map_bytes as f64, found.live_bytes as f64, found.peak_bytes, found.read_bytes]
                .map(|bytes| bytes / MIB);
        println!(
            "| {} | {map:.2} MiB | {live:.1} MiB | {peak:.0} MiB | {:.0} | {read:.1} MiB | {:.0} | {:.0} | {:.0} GiB/s |",
            cluster.nodes,
            found.reads,
            found.busy_writes,
            found.trickle_writes,
            found.most_write_bytes / MIB / 1024.0
        );
    }
}

fn main() -> ExitCode {
    let asked: Vec<_> = std::env::args_os().skip(1).collect();
    if asked.iter().any(|name| TABLES.iter().all(|(table, _)| name != table)) {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    }
    for (_, print) in
        TABLES.iter().filter(|(table, _)| asked.is_empty() || asked.iter().any(|name| name == table))
    {
        print();
    }
    ExitCode::SUCCESS
}
