//! How soon blocks are read again through this node, from a sample of them in fixed memory (SHARDS).
//!
//! A block is in the sample if its hash is below a threshold, so every read of it is seen. The number of
//! other sampled blocks read since its last read, over the sampling rate, is the size from which a cache
//! that evicts the least recently used would have had it. When the sample is full, the threshold falls.
//!
//! One hash serves a run of 32 blocks: its low bits choose the only one of them that can be sampled.

use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use varve_io::mix;
use varve_store::{BLOCK_BYTES, touched};

const RUN_BLOCKS: u64 = 32;
/// The cache takes no longer read.
const CACHED_BLOCKS: u64 = 32;
/// They take under 1 MiB.
const MOST_SAMPLES: usize = 8192;
/// A session adds to the node's count of reads only in steps, as all cores share that.
const UNTOLD_BLOCKS: u64 = 64;
/// A block that has not been read for so many calls of [`Sampler::age`] leaves the working set.
const KEPT_AGES: u32 = 7;
const SIZES_PER_DOUBLING: f64 = 8.0;

/// Reads are counted in blocks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reuse {
    pub reads: f64,
    /// The size of all the blocks that have been read.
    pub touched_bytes: f64,
    /// First reads, and first reads after a write. No cache has those.
    pub cold_reads: f64,
    /// The other reads, by the step of the smallest cache that would have had them.
    pub again: BTreeMap<u16, f64>,
}

impl Reuse {
    /// The share of reads that a cache of this size would miss.
    pub fn miss_ratio(&self, cache_bytes: f64) -> f64 {
        let step = (cache_bytes / BLOCK_BYTES as f64).log2() * SIZES_PER_DOUBLING;
        // A step holds the sizes from the one before up to its own.
        let beyond = |(&own, reads): (&u16, &f64)| reads * (f64::from(own) - step).clamp(0.0, 1.0);
        let misses = self.cold_reads + self.again.iter().map(beyond).sum::<f64>();
        // Over the true count: whether the very hottest blocks fell in the sample then hardly matters.
        if cache_bytes > 0.0 && self.reads > 0.0 { (misses / self.reads).min(1.0) } else { 1.0 }
    }
}

struct Sample {
    stamp: u64,
    age: u32,
    is_overwritten: bool,
}

#[derive(Default)]
struct Samples {
    by_hash: BTreeMap<u64, Sample>,
    /// Of each one's last read, in rising order.
    stamps: Vec<u64>,
    age: u32,
    reuse: Reuse,
}

impl Samples {
    /// Also says how many have been read since, with itself.
    fn remove(&mut self, hash: u64) -> Option<(Sample, usize)> {
        let sample = self.by_hash.remove(&hash)?;
        let at = self.stamps.binary_search(&sample.stamp).expect("each sample has its stamp");
        self.stamps.remove(at);
        Some((sample, self.stamps.len() + 1 - at))
    }
}

pub struct Sampler {
    most_samples: usize,
    /// It changes only under the lock.
    threshold: AtomicU64,
    reads: AtomicU64,
    samples: Mutex<Samples>,
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new(MOST_SAMPLES)
    }
}

impl Sampler {
    pub fn new(most_samples: usize) -> Self {
        Self { most_samples, threshold: u64::MAX.into(), reads: 0.into(), samples: Mutex::default() }
    }

    fn samples(&self) -> MutexGuard<'_, Samples> {
        self.samples.lock().expect("a panic ends the process")
    }

    /// How many blocks each sampled one stands for.
    fn weight(&self) -> f64 {
        RUN_BLOCKS as f64 * u64::MAX as f64 / self.threshold.load(Relaxed) as f64
    }

    #[cold]
    fn read(&self, hash: u64) {
        let mut samples = self.samples();
        if hash >= self.threshold.load(Relaxed) {
            return;
        }
        let weight = self.weight();
        match samples.remove(hash).filter(|(sample, _)| !sample.is_overwritten) {
            Some((_, depth)) => {
                let step = ((depth as f64 * weight).log2() * SIZES_PER_DOUBLING).ceil() as u16;
                *samples.reuse.again.entry(step).or_default() += weight;
            }
            None => samples.reuse.cold_reads += weight,
        }
        let (stamp, age) = (samples.stamps.last().map_or(0, |last| last + 1), samples.age);
        samples.stamps.push(stamp);
        samples.by_hash.insert(hash, Sample { stamp, age, is_overwritten: false });
        if samples.stamps.len() > self.most_samples
            && let Some((&highest, _)) = samples.by_hash.last_key_value()
        {
            samples.remove(highest);
            self.threshold.store(highest, Relaxed);
        }
    }

    #[cold]
    fn write(&self, hash: u64) {
        self.samples().by_hash.entry(hash).and_modify(|sample| sample.is_overwritten = true);
    }

    /// Halves the weight of the past, and forgets blocks that have long been unread.
    pub fn age(&self) {
        let samples = &mut *self.samples();
        let Reuse { reads, cold_reads, again, .. } = &mut samples.reuse;
        *reads += self.reads.swap(0, Relaxed) as f64;
        again.values_mut().chain([reads, cold_reads]).for_each(|count| *count /= 2.0);
        samples.age += 1;
        samples.by_hash.retain(|_, sample| samples.age - sample.age <= KEPT_AGES);
        samples.stamps = samples.by_hash.values().map(|sample| sample.stamp).collect();
        samples.stamps.sort_unstable();
        // The working set has shrunk so far that few samples are left, so sampling starts afresh.
        if samples.stamps.len() < self.most_samples / 16 && self.threshold.swap(u64::MAX, Relaxed) < u64::MAX
        {
            *samples = Samples::default();
        }
    }

    pub fn reuse(&self) -> Reuse {
        let samples = self.samples();
        Reuse {
            reads: samples.reuse.reads + self.reads.load(Relaxed) as f64,
            touched_bytes: samples.stamps.len() as f64 * self.weight() * BLOCK_BYTES as f64,
            ..samples.reuse.clone()
        }
    }
}

/// One session's way to the sampler. `file` tells apart the files or objects of its dataset.
pub struct Probe {
    sampler: Arc<Sampler>,
    dataset: u64,
    untold: Cell<u64>,
}

impl Probe {
    pub fn new(sampler: Arc<Sampler>, dataset: u64) -> Self {
        Self { sampler, dataset: mix(dataset, 0), untold: Cell::new(0) }
    }

    fn sampled(&self, file: u64, blocks: Range<u64>, note: fn(&Sampler, u64)) {
        let threshold = self.sampler.threshold.load(Relaxed);
        for run in blocks.start / RUN_BLOCKS..blocks.end.div_ceil(RUN_BLOCKS) {
            let hash = mix(self.dataset ^ file, run);
            if hash < threshold && blocks.contains(&(run * RUN_BLOCKS + hash % RUN_BLOCKS)) {
                note(&self.sampler, hash);
            }
        }
    }

    pub fn read(&self, file: u64, offset: u64, length: u64) {
        let blocks = touched(offset, length);
        if length == 0 || blocks.end - blocks.start > CACHED_BLOCKS {
            return;
        }
        self.untold.update(|untold| untold + blocks.end - blocks.start);
        if self.untold.get() >= UNTOLD_BLOCKS {
            self.sampler.reads.fetch_add(self.untold.take(), Relaxed);
        }
        self.sampled(file, blocks, Sampler::read);
    }

    /// A write gives a block a new address, under which nothing is cached.
    pub fn write(&self, file: u64, offset: u64, length: u64) {
        // The owner has yet to refuse a range that no file can have.
        if offset.checked_add(length).is_some() {
            self.sampled(file, touched(offset, length), Sampler::write);
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.sampler.reads.fetch_add(self.untold.get(), Relaxed);
    }
}
