//! Measuring load, and turning counts into rates.

use crate::wire::Load;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use varve_node::Node;
use varve_node::traffic::{Counts, FIRST_BOUND_MICROS};

/// In place of a dataset's identity.
pub const WHOLE_NODE: u64 = 0;
const MOST_DATASETS: usize = 256;

/// One tick's traffic.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub seconds: f64,
    pub total: Counts,
    /// The busiest, first.
    pub datasets: Vec<(u64, Counts)>,
    pub cpu: f64,
}

/// Not by rustix, which looks for the vDSO where valgrind has unmapped it, and so crashes there.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn busiest(datasets: BTreeMap<u64, Counts>) -> Vec<(u64, Counts)> {
    let mut datasets = Vec::from_iter(datasets);
    let weight =
        |counts: &Counts| counts.requests.iter().sum::<u64>() + counts.bytes.iter().sum::<u64>() / (32 << 10);
    datasets.sort_by_key(|(_, counts)| std::cmp::Reverse(weight(counts)));
    datasets.truncate(MOST_DATASETS);
    datasets
}

pub struct Meter(Instant, Duration);

impl Meter {
    pub fn new() -> Self {
        Self(Instant::now(), cpu_time())
    }

    pub fn read(&mut self, node: &Node, totals: &mut BTreeMap<u64, Counts>) -> Reading {
        let (last, datasets, mut total) =
            (std::mem::replace(self, Self::new()), node.drain_traffic(), Counts::default());
        for (dataset, counts) in &datasets {
            totals.entry(*dataset).or_default().add(counts);
            total.add(counts);
        }
        totals.entry(WHOLE_NODE).or_default().add(&total);
        let seconds = (self.0 - last.0).as_secs_f64().max(1e-3);
        let cpu = self.1.saturating_sub(last.1).as_secs_f64() / seconds / node.cores().count() as f64;
        Reading { seconds, total, datasets: busiest(datasets), cpu: cpu.min(1.0) }
    }
}

impl Reading {
    pub fn of_all(readings: impl Iterator<Item = Self>) -> Self {
        let (mut all, mut datasets, mut nodes) = (Self::default(), BTreeMap::<u64, Counts>::new(), 0.0);
        for reading in readings.filter(|reading| reading.seconds > 0.0) {
            all.total.add(&reading.total);
            reading
                .datasets
                .iter()
                .for_each(|(dataset, counts)| datasets.entry(*dataset).or_default().add(counts));
            (all.seconds, all.cpu, nodes) =
                (all.seconds + reading.seconds, all.cpu.max(reading.cpu), nodes + 1.0);
        }
        Self { seconds: all.seconds / f64::max(nodes, 1.0), datasets: busiest(datasets), ..all }
    }
}

/// Within its bucket it is a guess, so it may be off by up to a factor of two.
fn p99_micros(latencies: &[u64]) -> Option<f64> {
    let mut left = 0.99 * latencies.iter().sum::<u64>() as f64;
    latencies.iter().enumerate().filter(|(_, count)| **count > 0).find_map(|(bucket, &count)| {
        left -= count as f64;
        (left <= 0.0).then(|| (FIRST_BOUND_MICROS << bucket) as f64 * (left / count as f64).exp2())
    })
}

pub fn rates(counts: &Counts, seconds: f64) -> Load {
    let rate = |count: u64| (count as f64 / seconds.max(1e-3) * 100.0).round() / 100.0;
    let ([read_iops, write_iops, other_iops], bytes) = (counts.requests.map(rate), counts.bytes.map(rate));
    Load {
        read_iops,
        write_iops,
        other_iops,
        read_bytes_per_second: bytes[0],
        write_bytes_per_second: bytes[1],
        latency_us: counts
            .timed_micros
            .checked_div(counts.latencies.iter().sum())
            .map(|micros| micros as f64),
        p99_us: p99_micros(&counts.latencies).map(f64::round),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_tail_lies_in_the_bucket_of_the_slowest_hundredth() {
        assert_eq!(super::p99_micros(&[0, 0]), None);
        assert_eq!(super::p99_micros(&[98, 0, 0, 2]).map(f64::round), Some(91.0));
    }
}
