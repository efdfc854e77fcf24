//! A limit on how fast a tenant or a dataset may be used.

use serde::{Deserialize, Serialize};
use varve_io::{Result, fail};

const LEAST_BYTES_PER_SECOND: u64 = 64 << 10;
const MOST_BURST_MS: u64 = 600_000;

/// Over all nodes, for reads and writes together.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rate {
    #[prost(uint64, optional, tag = "1")]
    pub iops: Option<u64>,
    #[prost(uint64, optional, tag = "2")]
    pub bytes_per_second: Option<u64>,
    /// How much unused time is saved up.
    #[prost(uint64, optional, tag = "3")]
    pub burst_ms: Option<u64>,
}

/// What is left out stays as it is, and zero removes it.
pub fn changed(old: Option<u64>, change: Option<u64>) -> Option<u64> {
    change.or(old).filter(|value| *value > 0)
}

impl Rate {
    pub fn is_limited(&self) -> bool {
        self.iops.or(self.bytes_per_second).is_some()
    }

    /// See [`changed`].
    pub fn with(self, change: Self) -> Result<Self> {
        let rate = Self {
            iops: changed(self.iops, change.iops),
            bytes_per_second: changed(self.bytes_per_second, change.bytes_per_second),
            burst_ms: changed(self.burst_ms, change.burst_ms),
        };
        if rate.bytes_per_second.is_some_and(|bytes| bytes < LEAST_BYTES_PER_SECOND) {
            fail!(
                Invalid,
                "a bandwidth must be at least 64 KiB a second; write it with its unit, such as 100M"
            );
        }
        if rate.burst_ms > Some(MOST_BURST_MS) {
            fail!(Invalid, "a burst may last at most 10 minutes");
        }
        Ok(rate)
    }
}
