//! The cluster's estimate of its own working set.

use serde::{Deserialize, Serialize};

/// It covers reads of up to 128 KiB, which are those that flash caches. Each day halves the past's weight.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct WorkingSet {
    /// Those that have answered, and those that the cluster has.
    pub nodes_heard: usize,
    pub nodes: usize,
    pub read_bytes: u64,
    /// All that has been read in the last week.
    pub touched_bytes: u64,
    /// The smallest cache that has 95% of the hits that any could have.
    pub working_set_bytes: u64,
    /// What the flash caches of all pools hold now. `None` if no pool has one.
    pub cache_bytes: Option<u64>,
    /// For a cache of that size.
    pub miss_ratio: Option<f64>,
    /// By rising size. It is empty until there are enough reads.
    pub curve: Vec<MissRatio>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct MissRatio {
    pub cache_bytes: u64,
    pub miss_ratio: f64,
}
