//! The flags that limit a tenant's or a dataset's rate.

use super::{Optional, Parsed, interval, or_word, positive, size};
use std::time::Duration;
use varve_admin::words::bytes;
use varve_node::Rate;

#[derive(clap::Args)]
pub struct RateFlags {
    /// The most operations a second, over all nodes
    #[arg(long, value_name = "N|off", value_parser = or_word("off", positive))]
    iops: Option<Optional<usize>>,
    /// The most bytes a second, read and written together, such as 100M or 1GiB/s
    #[arg(long, value_name = "RATE|off", value_parser = or_word("off", bandwidth))]
    bandwidth: Option<Optional<u64>>,
    /// How much unused time may be saved up and spent at once, such as 30s [default: a tenth of a second]
    #[arg(long, value_name = "INTERVAL|off", value_parser = or_word("off", interval))]
    burst: Option<Optional<Duration>>,
}

/// A size above zero, as zero means no limit to the API.
pub fn limit(text: &str) -> Parsed<u64> {
    size::parse(text)
        .and_then(|bytes| if bytes > 0 { Ok(bytes) } else { Err("write a size above 0".to_owned()) })
}

/// `Mbps` and `Mbit/s` are refused, as they count bits.
pub fn bandwidth(text: &str) -> Parsed<u64> {
    let text = text.trim();
    let size = ["/s", "/S", "/sec"].iter().find_map(|suffix| text.strip_suffix(suffix)).unwrap_or(text);
    limit(size).map_err(|_| "write bytes a second, such as 100M or 1GiB/s".to_owned())
}

/// As the API takes it.
pub fn or_zero(flag: Option<Optional<u64>>) -> Option<u64> {
    flag.map(|Optional(value)| value.unwrap_or(0))
}

impl RateFlags {
    pub fn change(self) -> Rate {
        Rate {
            iops: self.iops.map(|Optional(iops)| iops.unwrap_or(0) as u64),
            bytes_per_second: or_zero(self.bandwidth),
            burst_ms: self
                .burst
                .map(|Optional(burst)| burst.map_or(0, |burst| burst.as_secs().saturating_mul(1000))),
        }
    }
}

pub fn describe(rate: Rate) -> Option<String> {
    let limits = [rate.iops.map(|iops| format!("{iops} operations")), rate.bytes_per_second.map(bytes)];
    let burst = rate.burst_ms.map(|ms| format!(", in bursts of {} s", ms as f64 / 1e3)).unwrap_or_default();
    rate.is_limited().then(|| {
        format!("{} a second{burst}", limits.into_iter().flatten().collect::<Vec<_>>().join(" and "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bandwidth_counts_bytes() {
        for text in ["100M", "100MB/s", " 100 MiB/sec "] {
            assert_eq!(bandwidth(text), Ok(100 << 20), "{text:?}");
        }
        for text in ["", "0", "/s", "100Mbps", "100Mbit/s", "100M/min"] {
            assert!(bandwidth(text).is_err(), "{text:?}");
        }
    }
}
