//! Counts of the requests that clients make of each dataset through this node.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::time::Instant;

/// Reading the clock is most of the cost, so one request in this many is timed.
const TIMED_ONE_IN: u64 = 8;
/// The bucket at index `n` holds latencies below `FIRST_BOUND_MICROS << n`, and the last holds the rest.
pub const LATENCY_BUCKETS: usize = 22;
pub const FIRST_BOUND_MICROS: u64 = 16;

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
    Other,
}

/// The first two are by [`Access`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts<T = u64> {
    pub requests: [T; 3],
    pub bytes: [T; 3],
    pub latencies: [T; LATENCY_BUCKETS],
    pub timed_micros: T,
}

impl Counts {
    pub fn add(&mut self, other: &Self) {
        let own = self.requests.iter_mut().chain(&mut self.bytes).chain(&mut self.latencies);
        own.zip(other.requests.iter().chain(&other.bytes).chain(&other.latencies))
            .for_each(|(own, more)| *own += more);
        self.timed_micros += other.timed_micros;
    }
}

pub type Traffic = Counts<AtomicU64>;

/// Notes a request's latency when it is dropped.
pub struct Timing<'a>(&'a Traffic, Instant);

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        let micros = self.1.elapsed().as_micros() as u64;
        let bucket = (u64::BITS - (micros / FIRST_BOUND_MICROS).leading_zeros()) as usize;
        self.0.latencies[bucket.min(LATENCY_BUCKETS - 1)].fetch_add(1, Relaxed);
        self.0.timed_micros.fetch_add(micros, Relaxed);
    }
}

impl Traffic {
    pub fn begin(&self, access: Access, bytes: u64) -> Option<Timing<'_>> {
        self.carry(access, bytes);
        let number = self.requests[access as usize].fetch_add(1, Relaxed);
        number.is_multiple_of(TIMED_ONE_IN).then(|| Timing(self, Instant::now()))
    }

    /// For bytes whose number was not known when their request began.
    pub fn carry(&self, access: Access, bytes: u64) {
        self.bytes[access as usize].fetch_add(bytes, Relaxed);
    }
}

/// By the datasets' identities.
#[derive(Default)]
pub struct Traffics(Mutex<BTreeMap<u64, Arc<Traffic>>>);

impl Traffics {
    pub(crate) fn of(&self, dataset: u64) -> Arc<Traffic> {
        self.0.lock().expect("a panic ends the process").entry(dataset).or_default().clone()
    }

    /// What has been counted since the last call.
    pub fn drain(&self) -> BTreeMap<u64, Counts> {
        let (mut drained, take) = (BTreeMap::new(), |count: &AtomicU64| count.swap(0, Relaxed));
        self.0.lock().expect("a panic ends the process").retain(|&dataset, traffic| {
            let is_in_use = Arc::strong_count(traffic) > 1;
            let counts = Counts {
                requests: traffic.requests.each_ref().map(take),
                bytes: traffic.bytes.each_ref().map(take),
                latencies: traffic.latencies.each_ref().map(take),
                timed_micros: take(&traffic.timed_micros),
            };
            if counts.requests.iter().chain(&counts.bytes).chain(&counts.latencies).any(|&count| count > 0) {
                drained.insert(dataset, counts);
            }
            is_in_use
        });
        drained
    }
}
