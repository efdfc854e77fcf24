//! One step's figures, from what each node has counted.

use super::ratio;
use crate::histogram::Histogram;
use crate::job::{Job, Length, Outcome, Side, Tally};
use serde::{Deserialize, Serialize};

/// What was asked. Two steps can be compared if theirs are equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub workload: String,
    /// Of a block, an object or a file.
    pub item_bytes: u32,
    /// Those that drive load.
    pub nodes: u32,
    /// On each of them.
    pub clients: u32,
    pub depth: u32,
    pub offered_per_second: Option<u64>,
}

/// In microseconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub p9999: f64,
    pub max: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub per_second: f64,
    pub bytes_per_second: f64,
    pub latency_us: Option<Latency>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodePart {
    pub name: String,
    pub per_second: f64,
    pub bytes_per_second: f64,
    pub p99_us: Option<f64>,
    /// CPU seconds each second.
    pub server_cores: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    #[serde(flatten)]
    pub shape: Shape,
    pub seconds: f64,
    pub operations: u64,
    pub failed: u64,
    pub first_failure: Option<String>,
    pub unsent: u64,
    pub per_second: f64,
    pub bytes_per_second: f64,
    /// Of reads, writes and the unsent together.
    pub latency_us: Option<Latency>,
    pub reads: Flow,
    pub writes: Flow,
    /// For each operation, over all nodes.
    pub server_cpu_us: Option<f64>,
    pub generator_cpu_us: Option<f64>,
    /// The share of its threads' time that the busiest node's generator has used.
    pub generator_busy: f64,
    /// These three are fractions of the raw hardware.
    pub core_share: Option<f64>,
    pub drive_share: Option<f64>,
    pub network_share: Option<f64>,
    pub cost_per_iops: Option<f64>,
    pub by_node: Vec<NodePart>,
}

impl Shape {
    /// Such as `write 4 KiB`.
    pub fn work(&self) -> String {
        match self.item_bytes {
            _ if ["database", "file-server"].contains(&&*self.workload) => self.workload.clone(),
            bytes if bytes.is_multiple_of(1 << 20) => format!("{} {} MiB", self.workload, bytes >> 20),
            bytes => format!("{} {} KiB", self.workload, bytes >> 10),
        }
    }

    pub fn title(&self) -> String {
        let rate = self.offered_per_second.map(|rate| format!(", {rate} a second")).unwrap_or_default();
        format!("{}, {}, depth {}{rate}", self.work(), self.callers(), self.depth)
    }

    pub(super) fn callers(&self) -> String {
        let clients = format!("{} client{}", self.clients, if self.clients == 1 { "" } else { "s" });
        if self.nodes > 1 { format!("{} × {clients}", self.nodes) } else { clients }
    }

    pub fn of(job: &Job, nodes: u32) -> Self {
        let Job { workload, item_bytes, clients, depth, per_second, .. } = *job;
        let workload = workload.name().to_owned();
        Self { workload, item_bytes, nodes, clients, depth, offered_per_second: per_second }
    }
}

impl Latency {
    fn of(histogram: &Histogram) -> Option<Self> {
        let [p50, p90, p99, p999, p9999] =
            [0.5, 0.9, 0.99, 0.999, 0.9999].map(|share| histogram.quantile_nanos(share) as f64 / 1e3);
        let (mean, max) = (histogram.mean_nanos() / 1e3, histogram.max_nanos() as f64 / 1e3);
        (histogram.count() > 0).then_some(Self { mean, p50, p90, p99, p999, p9999, max })
    }

    fn of_all(tally: &Tally) -> Option<Self> {
        let mut all = tally.unsent.clone();
        all.add(&tally.reads.latencies);
        all.add(&tally.writes.latencies);
        Self::of(&all)
    }
}

impl Step {
    /// `outcomes` are of all nodes, by name, and `nodes` of them have driven load. The job is timed.
    pub fn new(job: &Job, nodes: u32, outcomes: &[(String, Outcome)]) -> Self {
        let Length::Seconds(seconds) = job.length else { panic!("only a timed job has figures") };
        let mut tally = Tally::default();
        outcomes.iter().for_each(|(_, outcome)| tally.add(&outcome.tally));
        let flow = |side: &Side| Flow {
            per_second: side.operations as f64 / seconds,
            bytes_per_second: side.bytes as f64 / seconds,
            latency_us: Latency::of(&side.latencies),
        };
        let part = |(name, Outcome { tally, server_cpu_seconds, .. }): &(String, Outcome)| NodePart {
            name: name.clone(),
            per_second: (tally.reads.operations + tally.writes.operations) as f64 / seconds,
            bytes_per_second: (tally.reads.bytes + tally.writes.bytes) as f64 / seconds,
            p99_us: Latency::of_all(tally).map(|latency| latency.p99),
            server_cores: server_cpu_seconds / seconds,
        };
        let operations = tally.reads.operations + tally.writes.operations;
        let each = |cpu_seconds: f64| ratio(cpu_seconds * 1e6, operations as f64);
        let generators = || outcomes.iter().map(|(_, outcome)| outcome.generator_cpu_seconds);
        Self {
            shape: Shape::of(job, nodes),
            seconds,
            operations,
            failed: tally.failed,
            unsent: tally.unsent.count(),
            per_second: operations as f64 / seconds,
            bytes_per_second: (tally.reads.bytes + tally.writes.bytes) as f64 / seconds,
            latency_us: Latency::of_all(&tally),
            reads: flow(&tally.reads),
            writes: flow(&tally.writes),
            server_cpu_us: each(outcomes.iter().map(|(_, outcome)| outcome.server_cpu_seconds).sum())
                .filter(|_| job.subject.is_served()),
            generator_cpu_us: each(generators().sum()),
            // A network's generators also receive, and a drive's polls.
            generator_busy: match job.subject.is_served() {
                true => generators().fold(0.0, f64::max) / seconds / f64::from(job.clients),
                false => 0.0,
            },
            core_share: None,
            drive_share: None,
            network_share: None,
            cost_per_iops: None,
            by_node: outcomes.iter().map(part).collect(),
            first_failure: tally.first_failure,
        }
    }
}
