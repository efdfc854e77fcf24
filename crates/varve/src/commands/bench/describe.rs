//! The configuration, in the words of a report.

use super::flags::Pricing;
use super::scratch::Scratch;
use varve_admin::wire::{BenchNode, Status};
use varve_admin::words::{bytes, count};
use varve_bench::Machine;
use varve_bench::report::{Cost, Hardware, Raw, Report};
use varve_node::{DriveState, FailureDomain, NodeReport, PoolReport, TenantInfo};

/// The cluster as a benchmark finds it.
pub struct Site<'a> {
    pub status: &'a Status,
    pub pool: Option<&'a PoolReport>,
    pub up: &'a [BenchNode],
    pub drivers: &'a [&'a BenchNode],
}

pub fn machine(Machine { processor, threads, memory_bytes, kernel, release }: &Machine) -> String {
    format!(
        "{release}; {} of {processor}, {}, {kernel}",
        count(*threads as u64, "thread"),
        bytes(*memory_bytes)
    )
}

fn yes_or_no(is: bool) -> String {
    if is { "yes" } else { "no" }.to_owned()
}

impl Pricing {
    pub fn cost(&self, usable_bytes: u64) -> Option<Cost> {
        Some(Cost::new(self.price?, self.currency.clone().unwrap_or_default(), usable_bytes))
    }
}

pub fn scratch(
    report: &mut Report,
    scratch: &Scratch,
    tenant: &TenantInfo,
    owners: &[String],
    total_bytes: u64,
) {
    let drivers = scratch.drivers.iter().cycle();
    let local = owners.iter().zip(drivers).filter(|(owner, driver)| **owner == driver.name).count();
    let datasets = scratch.datasets as usize * scratch.drivers.len();
    let rows = [
        ("Datasets", format!("{datasets}, with {} in all", bytes(total_bytes))),
        ("Owned by their clients' node", (if owners.is_empty() { datasets } else { local }).to_string()),
        ("Overwritten at random", format!("{} times, after a fill", scratch.placing.age)),
        ("Compression", tenant.compression.word().to_owned()),
        ("Deduplication", yes_or_no(tenant.dedupe)),
        ("Encryption", yes_or_no(tenant.encrypt)),
    ];
    report.describe("Scratch data", rows);
}

impl Site<'_> {
    fn nodes(&self) -> impl Iterator<Item = &NodeReport> {
        self.status.report.nodes.iter().filter(|node| node.up)
    }

    pub fn fewest_cores(&self) -> u32 {
        self.nodes().map(|node| node.cores).min().unwrap_or(1).max(1) as u32
    }

    /// `None` if nothing is stored.
    pub fn hardware(&self, raw: Raw) -> Option<Hardware> {
        let pool = self.pool?;
        let capacity = pool.tiers.iter().find(|tier| tier.tier == "capacity");
        let class = capacity.and_then(|tier| tier.class);
        let drives = self.status.report.drives.iter().filter(|drive| {
            pool.ceph.is_none()
                && drive.state == DriveState::Up
                && class.is_none_or(|class| class == drive.class)
        });
        let pieces = f64::from(capacity.map_or(pool.copies, |tier| tier.width));
        let data_pieces =
            pool.protect.strip_prefix("ec:").and_then(|code| code.split('+').next()?.parse().ok());
        let data_pieces: f64 = data_pieces.unwrap_or(1.0);
        // The writer's own node can hold one piece, or all if only drives are told apart.
        let sent = if pool.failure_domain == FailureDomain::Drive { 0.0 } else { pieces - 1.0 };
        Some(Hardware {
            raw,
            nodes: self.nodes().count(),
            cores: self.nodes().map(|node| node.cores).sum(),
            drives: drives.count(),
            stored_factor: pieces / data_pieces,
            sent_factor: sent / data_pieces,
        })
    }

    pub fn describe(&self, report: &mut Report) {
        let all = &self.status.report;
        if let Some(pool) = self.pool {
            let tier = |tier: &varve_node::TierReport| {
                format!(
                    "{} {}{}",
                    tier.tier,
                    tier.protect,
                    tier.class.map(|class| format!(" on {class}")).unwrap_or_default()
                )
            };
            let rows = [
                ("Name", pool.name.clone()),
                ("Protection", format!("{}, failure domain {}", pool.protect, pool.failure_domain)),
                ("Tiers", pool.tiers.iter().map(tier).collect::<Vec<_>>().join("; ")),
                ("Usable", bytes(pool.nominal_bytes)),
                ("Stored before", bytes(pool.stored_bytes)),
            ];
            report.describe("Pool", rows);
        }
        let problems: Vec<_> = self.status.health.problems.iter().map(|problem| &*problem.message).collect();
        let drivers: Vec<_> = self.drivers.iter().map(|node| &*node.name).collect();
        let rows = [
            ("Load from", drivers.join(", ")),
            ("I/O engine", all.io_engine.clone()),
            ("Problems", if problems.is_empty() { "none".to_owned() } else { problems.join(" ") }),
        ];
        report.describe("Cluster", rows);

        let node = |node: &NodeReport| {
            let site = self.up.iter().find(|up| up.id == node.id).and_then(|up| up.standing.site.as_ref());
            let words = site.map_or("down".to_owned(), |site| {
                let rack = node.rack.as_ref().map(|rack| format!(", in rack {rack}")).unwrap_or_default();
                let wire = match site.encrypts_wire {
                    Some(is) => format!(", wire encryption {}", if is { "on" } else { "off" }),
                    None => String::new(),
                };
                let (cores, memory) = (count(node.cores as u64, "core"), bytes(site.memory_bytes));
                format!("{}; uses {cores} and {memory}{rack}{wire}", machine(&site.machine))
            });
            (node.name.clone(), words)
        };
        report.describe("Nodes", all.nodes.iter().map(node));
        let drive = |drive: &varve_node::DriveReport| {
            let node = all.nodes.iter().find(|node| node.id == drive.node).map_or("", |node| &node.name);
            let (size, state) = (bytes(drive.size_bytes), format!("{:?}", drive.state).to_lowercase());
            (drive.id, format!("{node} {}: {size}, {}, {state}", drive.path.display(), drive.class))
        };
        report.describe("Drives", all.drives.iter().map(drive));
    }
}
