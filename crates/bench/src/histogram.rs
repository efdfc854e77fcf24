//! Latencies in nanoseconds, each kept to within 1%.

use serde::{Deserialize, Serialize};

/// Each doubling is cut into this many buckets.
const STEPS: u64 = 64;
const BUCKETS: usize = bucket(u64::MAX) + 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Histogram {
    /// By bucket, up to the last that is used.
    counts: Vec<u64>,
    sum_nanos: f64,
    max_nanos: u64,
}

const fn bucket(nanos: u64) -> usize {
    let shift = (nanos | STEPS).ilog2() - STEPS.ilog2();
    (shift as u64 * STEPS + (nanos >> shift)) as usize
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket as u64 / STEPS).saturating_sub(1);
    ((bucket as u64 - shift * STEPS) << shift) + (1 << shift) / 2
}

impl Histogram {
    pub fn record(&mut self, nanos: u64, times: u64) {
        let bucket = bucket(nanos);
        if bucket >= self.counts.len() {
            self.counts.resize(bucket + 1, 0);
        }
        self.counts[bucket] += times;
        self.sum_nanos += nanos as f64 * times as f64;
        self.max_nanos = self.max_nanos.max(nanos);
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.resize(self.counts.len().max(other.counts.len()).min(BUCKETS), 0);
        self.counts.iter_mut().zip(&other.counts).for_each(|(own, more)| *own += more);
        self.sum_nanos += other.sum_nanos;
        self.max_nanos = self.max_nanos.max(other.max_nanos);
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn mean_nanos(&self) -> f64 {
        self.sum_nanos / self.count().max(1) as f64
    }

    pub fn max_nanos(&self) -> u64 {
        self.max_nanos
    }

    /// The latency that `share` of all stay within.
    pub fn quantile_nanos(&self, share: f64) -> u64 {
        let (rank, mut seen) = (((share * self.count() as f64).ceil() as u64).max(1), 0);
        let found = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        found.map_or(self.max_nanos, |bucket| middle(bucket).min(self.max_nanos))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quantiles_of_merged_halves_are_within_a_hundredth_of_the_exact_ones(
            mut all in prop::collection::vec((any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift), 1..200),
            share in 0.001..=1.0f64,
        ) {
            let mut halves = [Histogram::default(), Histogram::default()];
            all.iter().enumerate().for_each(|(index, &nanos)| halves[index % 2].record(nanos, 1));
            let [mut merged, other] = halves;
            merged.add(&other);
            all.sort_unstable();
            let exact = all[(share * all.len() as f64).ceil() as usize - 1];
            prop_assert!(merged.quantile_nanos(share).abs_diff(exact) <= exact / 100);
            prop_assert_eq!((merged.count(), merged.max_nanos()), (all.len() as u64, all[all.len() - 1]));
        }
    }
}
