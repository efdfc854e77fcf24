//! One step of a benchmark as plain data: what each node is to do, and what came of it.
//!
//! Invariant: a job holds no address and no dataset's name. It can reach only the gateways of the node
//! that runs it, and only the datasets that are named after its [`Run`].

use crate::BLOCK_BYTES;
use crate::histogram::Histogram;
use crate::workload::{LEAST_DATABASE_ITEMS, Workload};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;
use varve_io::{Result, fail};

pub const MOST_CLIENTS: u32 = 256;
pub const MOST_DEPTH: u32 = 1024;
const MOST_ITEM_BYTES: u32 = 32 << 20;
/// In flight from one node.
const MOST_BUFFER_BYTES: u64 = 2 << 30;
const MOST_DATASET_BYTES: u64 = 1 << 50;
const MOST_SECONDS: f64 = 86_400.0;
const MOST_PER_SECOND: u64 = 1_000_000_000;

/// Names one benchmark, its scratch tenant and that tenant's datasets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct Run(u64);

impl Run {
    pub fn random() -> Self {
        Self(varve_io::entropy())
    }

    /// Takes only what `Display` writes.
    pub fn parse(name: &str) -> Option<Self> {
        let run = Self(u64::from_str_radix(name.strip_prefix("bench-")?, 16).ok()?);
        (run.to_string() == name).then_some(run)
    }

    /// It marks the tenant as scratch, so that a name alone gets nothing deleted.
    pub fn email(self) -> String {
        format!("{self}@scratch.invalid")
    }

    /// Datasets are dealt out to the nodes in turn.
    pub fn dataset(self, number: u32) -> String {
        format!("{self}-{number}")
    }

    pub fn names(self, dataset: &str) -> bool {
        let number = dataset.rsplit('-').next().and_then(|number| number.parse().ok());
        number.is_some_and(|number| self.dataset(number) == dataset)
    }
}

impl fmt::Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "bench-{:016x}", self.0)
    }
}

impl From<Run> for String {
    fn from(run: Run) -> Self {
        run.to_string()
    }
}

impl TryFrom<String> for Run {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::parse(&name).ok_or("a run is named `bench-` and 16 hexadecimal digits")
    }
}

/// What the load is put on. It has no `Debug`, so that no secret slips into a log.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[schemars(rename = "BenchSubject")]
pub enum Subject {
    /// Only in the process that has opened it.
    Drive,
    /// Each node sends to the next, and the last to the first.
    Network,
    Volume,
    /// A key's token for each share.
    Share {
        secrets: Vec<String>,
    },
    Bucket {
        access_key: String,
        secret_key: String,
    },
}

impl Subject {
    /// Whether it is Varve that answers, and not the bare hardware.
    pub fn is_served(&self) -> bool {
        !matches!(self, Self::Drive | Self::Network)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Length {
    /// For each client.
    Operations(u64),
    /// After a warm-up.
    Seconds(f64),
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    pub subject: Subject,
    pub workload: Workload,
    /// On each node that drives load. Its clients are dealt out to them.
    pub datasets: u32,
    /// The blocks, objects or files of each dataset.
    pub items: u64,
    pub item_bytes: u32,
    /// Threads on each node that drives load, each with connections of its own.
    pub clients: u32,
    /// Operations that each client may have in flight.
    pub depth: u32,
    /// A fixed rate, for all nodes together.
    pub per_second: Option<u64>,
    pub length: Length,
}

impl Job {
    pub fn check(&self) -> Result<()> {
        let Self { clients, depth, item_bytes, items, .. } = *self;
        if ![clients, self.datasets].iter().all(|count| (1..=MOST_CLIENTS).contains(count)) {
            fail!(Invalid, "a node takes from 1 to {MOST_CLIENTS} clients, and as many datasets");
        }
        if !(1..=MOST_DEPTH).contains(&depth) {
            fail!(Invalid, "a depth is from 1 to {MOST_DEPTH}");
        }
        if !(1..=MOST_ITEM_BYTES).contains(&item_bytes) || !item_bytes.is_multiple_of(BLOCK_BYTES) {
            fail!(Invalid, "a request is a multiple of 4 KiB, up to {} MiB", MOST_ITEM_BYTES >> 20);
        }
        if u64::from(clients * depth) * u64::from(item_bytes) > MOST_BUFFER_BYTES {
            let most = MOST_BUFFER_BYTES >> 30;
            fail!(Invalid, "a node would have over {most} GiB in flight; lower --clients or --depths");
        }
        let least_items = if self.workload == Workload::Database { LEAST_DATABASE_ITEMS } else { 1 };
        if !(least_items..=MOST_DATASET_BYTES / u64::from(item_bytes)).contains(&items) {
            let least = (least_items * u64::from(item_bytes)) >> 10;
            fail!(Invalid, "the scratch data of each dataset must be from {least} KiB to 1 PiB");
        }
        let fits = match (&self.subject, self.workload) {
            (Subject::Share { .. }, workload) => matches!(workload, Workload::Fill | Workload::FileServer),
            (Subject::Network, workload) => workload == Workload::Write,
            (Subject::Volume, Workload::Database) => item_bytes < MOST_ITEM_BYTES / 2,
            (_, workload) => !matches!(workload, Workload::Database | Workload::FileServer),
        };
        if !fits {
            fail!(Invalid, "the workload {} cannot run there", self.workload.name());
        }
        match (self.length, self.per_second) {
            (Length::Seconds(seconds), _) if !(0.01..=MOST_SECONDS).contains(&seconds) => {
                fail!(Invalid, "a step lasts from 0.01 to {MOST_SECONDS} seconds")
            }
            (Length::Seconds(_), Some(1..=MOST_PER_SECOND)) | (_, None) => Ok(()),
            _ => fail!(Invalid, "a rate is from 1 to {MOST_PER_SECOND} a second, in a step that is timed"),
        }
    }

    pub fn warm_up_seconds(&self) -> f64 {
        match self.length {
            Length::Seconds(seconds) => (seconds / 5.0).min(5.0),
            Length::Operations(_) => 0.0,
        }
    }
}

/// Reads, or writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Side {
    pub operations: u64,
    pub bytes: u64,
    pub latencies: Histogram,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Tally {
    pub reads: Side,
    pub writes: Side,
    /// Due at the fixed rate, and still waiting for room at the end.
    pub unsent: Histogram,
    pub failed: u64,
    pub first_failure: Option<String>,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        for (own, more) in [(&mut self.reads, &other.reads), (&mut self.writes, &other.writes)] {
            own.operations += more.operations;
            own.bytes += more.bytes;
            own.latencies.add(&more.latencies);
        }
        self.unsent.add(&other.unsent);
        self.failed += other.failed;
        self.first_failure = self.first_failure.take().or(other.first_failure.clone());
    }
}

/// One node's part of a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    pub tally: Tally,
    /// The node's process, and the generator's, over the time that counts.
    pub server_cpu_seconds: f64,
    pub generator_cpu_seconds: f64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_a_runs_own_names_are_taken_for_scratch() {
        let run = Run(0xab);
        assert_eq!(Run::parse("bench-00000000000000ab"), Some(run));
        for name in ["bench", "bench-ab", "bench-00000000000000AB", "bench-+0000000000000ab", "default"] {
            assert_eq!(Run::parse(name), None, "{name}");
        }
        assert!(run.names(&run.dataset(12)) && !run.names(&Run(1).dataset(12)));
        for ending in ["", "-", "-01", "-1-1", "-keep", "-1.bak"] {
            assert!(!run.names(&format!("{run}{ending}")), "{ending}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_job_that_passes_is_bounded(numbers: [(u64, u8); 5], seconds: f64) {
            let [items, blocks, clients, depth, rate] = numbers.map(|(bits, shift)| bits >> (32 + shift % 32));
            let job = Job {
                subject: Subject::Volume,
                workload: Workload::Database,
                datasets: 1,
                items,
                item_bytes: (blocks << 12) as u32,
                clients: clients as u32,
                depth: depth as u32,
                per_second: Some(rate),
                length: Length::Seconds(if rate.is_multiple_of(2) { 1.0 } else { seconds }),
            };
            if job.check().is_ok() {
                let in_flight = u64::from(job.clients * job.depth) * u64::from(job.item_bytes);
                prop_assert!((1..=MOST_BUFFER_BYTES).contains(&in_flight) && items >= 1024 && rate > 0);
            }
        }
    }
}
