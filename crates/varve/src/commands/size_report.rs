//! What `varve size` prints for people.

use crate::output::{fields, headed_table, table};
use varve_admin::wire::WorkingSet;
use varve_admin::words::{bytes, count};
use varve_sizing::{CACHE_PER_MEMORY, CACHE_SHARE, Drives, Outlook, Plan, Resource, Served};

const A_MODEL: &str = "These are a model's figures, not measurements. Try the hardware before you buy many.";

/// `1,234,567`.
fn grouped(number: f64) -> String {
    let digits = format!("{:.0}", number.abs());
    digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect::<Vec<_>>().join(",")
}

/// As on a data sheet: `7.68 TB`.
fn decimal(number: f64, unit: &str) -> String {
    let power = (1..=6).rev().find(|&power| number >= 0.9995 * 1000f64.powi(power)).unwrap_or(0);
    let number = number / 1000f64.powi(power);
    let scale = if number < 10.0 { 100.0 } else { 10.0 };
    format!(
        "{} {}{unit}",
        (number * scale).round() / scale,
        ["", "k", "M", "G", "T", "P", "E"][power as usize]
    )
}

fn percent(share: f64) -> String {
    format!("{}%", grouped(share * 100.0))
}

fn worst(plan: &Plan) -> &Outlook {
    plan.spares_lost.as_ref().unwrap_or(&plan.all_up)
}

fn rate(iops: f64, bytes_per_second: f64) -> String {
    format!("{} IOPS, {}", grouped(iops), decimal(bytes_per_second, "B/s"))
}

fn hardware(plan: &Plan) -> Vec<String> {
    let drives = |drives: Drives| {
        format!(
            "{} in each node, {} in all, {}",
            drives.per_node,
            drives.count,
            decimal(drives.raw_bytes, "B")
        )
    };
    let spares = plan.spares_lost.as_ref().map(|_| format!(", with room to lose {}", plan.spare_nodes));
    let by_protection = plan.fits && plan.nodes == plan.least_nodes;
    let note = if by_protection { "; the protection allows no fewer" } else { "" };
    let (ports, outlook) = (count(plan.ports, "port"), worst(plan));
    let rows = [
        ("Nodes", Some(format!("{}{}{note}", plan.nodes, spares.unwrap_or_default()))),
        ("Flash", plan.ssds.map(drives)),
        ("Disks", plan.hdds.map(drives)),
        ("Network", Some(format!("{ports} of {}", decimal(plan.port_bits_per_second, "bit/s")))),
        ("Racks", Some(plan.racks.to_string())),
        ("Power", plan.watts.map(|watts| decimal(watts, "W"))),
        ("Cost", plan.cost.map(grouped)),
        ("Bottleneck", Some(plan.bottleneck.to_string())),
        (
            "Cache",
            outlook.cache_hit_share.map(|share| format!("flash answers {} of small reads", percent(share))),
        ),
        (
            "Memory",
            outlook.uses.iter().any(|one| one.resource == Resource::Memory).then(|| {
                format!(
                    "the plan gives each node a --memory of {}",
                    bytes(outlook.memory_budget_bytes as u64)
                )
            }),
        ),
    ];
    fields(rows.into_iter().filter_map(|(label, value)| Some((label, value?))).collect())
}

fn uses(plan: &Plan) -> Vec<String> {
    let lost = plan.spares_lost.as_ref().map(|_| format!("{} LOST", plan.spare_nodes));
    let rows = worst(plan).uses.iter().map(|one| {
        let all_up = plan.all_up.uses.iter().find(|other| other.resource == one.resource).unwrap_or(one);
        let degraded = if lost.is_some() { percent(one.used) } else { String::new() };
        [one.resource.to_string(), percent(one.limit), percent(all_up.used), degraded]
    });
    headed_table(["USE OF", "LIMIT", "ALL UP", lost.as_deref().unwrap_or_default()], rows)
}

fn workloads(plan: &Plan) -> Vec<String> {
    let row = |load: &Served| {
        let if_busy = |text: String| if load.iops > 0.0 { text } else { "-".to_owned() };
        [
            load.name.clone(),
            decimal(load.capacity_bytes, "B"),
            if_busy(rate(load.iops, load.bytes_per_second)),
            if_busy(rate(load.most_iops, load.most_bytes_per_second)),
            if_busy(format!("{:.2} ms", load.latency_us / 1e3)),
            load.least_datasets.to_string(),
        ]
    };
    let asked = if plan.years > 0.0 { format!("ASKED, IN YEAR {}", plan.years) } else { "ASKED".to_owned() };
    let head = ["WORKLOAD", "DATA", &asked, "AT THE LIMIT", "LATENCY", "LEAST DATASETS"];
    headed_table(head, worst(plan).workloads.iter().map(row))
}

pub fn whole(plan: &Plan) -> Vec<String> {
    let problems = plan.problems.iter().map(|problem| format!("It does not fit: {problem}."));
    [hardware(plan), uses(plan), workloads(plan), problems.chain([A_MODEL.to_owned()]).collect()]
        .join(&String::new())
}

/// Each plan has one workload.
pub fn each(plans: &[Plan]) -> Vec<String> {
    let row = |plan: &Plan| {
        let (outlook, load) = (worst(plan), &worst(plan).workloads[0]);
        let if_busy = |text: String| if load.iops > 0.0 { text } else { "-".to_owned() };
        [
            load.name.clone(),
            plan.nodes.to_string(),
            if_busy(rate(load.iops, load.bytes_per_second)),
            if_busy(rate(load.most_iops, load.most_bytes_per_second)),
            if_busy(format!("{:.2}", load.most_iops / load.iops)),
            outlook.rate_limit.map_or("-".to_owned(), |resource| resource.to_string()),
            if plan.fits { "yes" } else { "no" }.to_owned(),
        ]
    };
    let head = ["WORKLOAD", "NODES", "ASKED", "AT THE LIMIT", "RATIO", "LIMITED BY", "FITS"];
    [headed_table(head, plans.iter().map(row)), vec![A_MODEL.to_owned()]].join(&String::new())
}

pub fn working_set(found: &WorkingSet) -> Vec<String> {
    let unheard = (found.nodes_heard < found.nodes).then(|| {
        format!("Only {} of {} nodes have answered, so reads are missing.", found.nodes_heard, found.nodes)
    });
    if found.curve.is_empty() {
        let early = "Too little has been read, in requests of up to 128 KiB, since the nodes started.";
        return unheard.into_iter().chain([early.to_owned()]).collect();
    }
    let cache = match found.cache_bytes.zip(found.miss_ratio) {
        Some((held, misses)) => {
            format!("{}, for which the curve gives {} misses", bytes(held), percent(misses))
        }
        None => "none: no pool has flash in front of disks or a cold tier".to_owned(),
    };
    let summary = [
        [
            "Read".to_owned(),
            format!("{}, of {} of data", bytes(found.read_bytes), bytes(found.touched_bytes)),
        ],
        ["Working set".to_owned(), bytes(found.working_set_bytes)],
        ["Cache now".to_owned(), cache],
    ];
    let rows = found.curve.iter().map(|point| {
        let [flash, memory] =
            [CACHE_SHARE, CACHE_PER_MEMORY].map(|part| bytes((point.cache_bytes as f64 / part) as u64));
        [bytes(point.cache_bytes), percent(point.miss_ratio), flash, memory]
    });
    let curve = headed_table(["CACHE", "MISSES", "NEEDS FLASH", "AND --memory, IN ALL"], rows);
    [table(summary), curve].join(&String::new()).into_iter().chain(unheard).collect()
}
