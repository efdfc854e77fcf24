//! How much of what the bare hardware can do a step has reached.

use super::step::Flow;
use super::{Report, Step, ratio};
use crate::Workload;
use varve_io::{Result, fail};

/// The best of any step.
#[derive(Clone, Copy)]
struct Ceiling {
    per_second: f64,
    bytes_per_second: f64,
}

impl Ceiling {
    fn of(report: &Report, side: fn(&Step) -> &Flow) -> Result<Self> {
        let best = |rate: fn(&Flow) -> f64| report.steps.iter().map(side).map(rate).fold(0.0, f64::max);
        let (per_second, bytes_per_second) =
            (best(|flow| flow.per_second), best(|flow| flow.bytes_per_second));
        if per_second <= 0.0 || bytes_per_second <= 0.0 || !report.faults().is_empty() {
            fail!(
                Invalid,
                "the report has failures, or lacks some workloads; run `varve bench {}` in full",
                report.kind
            );
        }
        Ok(Self { per_second, bytes_per_second })
    }

    /// How many such devices the flow would keep busy.
    fn needed_for(self, flow: &Flow) -> f64 {
        f64::max(flow.per_second / self.per_second, flow.bytes_per_second / self.bytes_per_second)
    }
}

/// What `varve bench drive` and `varve bench network` have found.
#[derive(Clone, Copy, Default)]
pub struct Raw {
    /// Reads and writes.
    drive: Option<(Ceiling, Ceiling)>,
    sent_by_each_node: Option<f64>,
}

impl Raw {
    /// Returns what it has taken from the report, in words.
    pub fn learn(&mut self, report: &Report) -> Result<String> {
        let words = |ceiling: Ceiling| {
            format!(
                "{:.0} a second and {:.0} MiB/s",
                ceiling.per_second,
                ceiling.bytes_per_second / 1_048_576.0
            )
        };
        match &*report.kind {
            "drive" if self.drive.is_none() => {
                let (reads, writes) =
                    (Ceiling::of(report, |step| &step.reads)?, Ceiling::of(report, |step| &step.writes)?);
                self.drive = Some((reads, writes));
                Ok(format!("reads up to {}; writes up to {}", words(reads), words(writes)))
            }
            "network" if self.sent_by_each_node.is_none() => {
                let all = Ceiling::of(report, |step| &step.writes)?.bytes_per_second;
                let each = self.sent_by_each_node.insert(all / f64::from(report.steps[0].shape.nodes.max(1)));
                Ok(format!("{:.0} MiB/s from each node", *each / 1_048_576.0))
            }
            _ => fail!(
                Invalid,
                "--raw takes one report of `varve bench drive`, and one of `varve bench network`"
            ),
        }
    }
}

/// What stands behind a pool.
pub struct Hardware {
    pub raw: Raw,
    pub nodes: usize,
    pub cores: usize,
    pub drives: usize,
    /// For each byte written, the bytes that go to drives, and the fewest that cross the network.
    pub stored_factor: f64,
    pub sent_factor: f64,
}

impl Hardware {
    pub fn weigh(&self, step: &mut Step) {
        step.core_share = ratio(step.by_node.iter().map(|node| node.server_cores).sum(), self.cores as f64);
        // A request about names has no counterpart on a drive or a wire.
        if step.shape.workload == Workload::FileServer.name() {
            return;
        }
        step.drive_share = self.raw.drive.and_then(|(reads, writes)| {
            let needed = reads.needed_for(&step.reads) + self.stored_factor * writes.needed_for(&step.writes);
            ratio(needed, self.drives as f64)
        });
        let sent = self.sent_factor * step.writes.bytes_per_second;
        step.network_share = self
            .raw
            .sent_by_each_node
            .filter(|_| sent > 0.0)
            .and_then(|each| ratio(sent, each * self.nodes as f64));
    }
}
