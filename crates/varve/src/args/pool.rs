//! The options that `varve pool create` and `varve pool set` share, and those of a pool on Ceph.

use super::{Optional, Parsed, choice, interval, or_word};
use std::time::Duration;
use varve_admin::wire::EditPool;
use varve_admin::words::count;
use varve_node::{CephRecord, ColdRecord, FailureDomain};

#[derive(clap::Args)]
pub struct Terms {
    /// 1 to 5 copies, or an erasure code of 2 to 20 data shards and 1 to 4 parity shards
    #[arg(long, value_name = "copies:N|ec:K+M")]
    protect: Option<String>,
    /// The fewest copies or shards that new data may get [default: one copy fewer than all, or K+1]
    #[arg(long, value_name = "COUNT")]
    min: Option<u32>,
    /// What no two copies or shards may share [default: drive, and host once there are hosts enough]
    #[arg(long, value_name = "drive|host|rack", value_parser = choice::<FailureDomain>("drive, host or rack"))]
    failure_domain: Option<FailureDomain>,
    /// An S3 bucket for old data: http[s]://HOST[:PORT]/BUCKET[/PREFIX]
    #[arg(long, value_name = "URL")]
    cold: Option<String>,
    /// How long after it was written data goes there; `never` calls it all back [default: 30d]
    #[arg(long, value_name = "AGE|never", value_parser = or_word("never", interval))]
    cold_after: Option<Optional<Duration>>,
    /// A file on every node with the keys, in AWS's format [default: each node's environment]
    #[arg(long, value_name = "FILE", requires = "cold", value_parser = shared_path)]
    cold_credentials: Option<String>,
    /// The bucket's region [default: us-east-1]
    #[arg(long, value_name = "REGION", requires = "cold")]
    cold_region: Option<String>,
}

#[derive(clap::Args)]
pub struct OnCeph {
    /// Keep the data on the Ceph cluster of this configuration file, which every node must have
    #[arg(long, value_name = "CEPH_CONF", requires = "ceph_pool", value_parser = shared_path)]
    ceph: Option<String>,
    /// The Ceph pool to keep it in
    #[arg(long, value_name = "POOL", requires = "ceph", conflicts_with = "protect")]
    ceph_pool: Option<String>,
    /// The Ceph user [default: admin]
    #[arg(long, value_name = "USER", requires = "ceph", conflicts_with = "protect")]
    ceph_user: Option<String>,
    /// That user's keyring [default: as the configuration says]
    #[arg(long, value_name = "FILE", requires = "ceph", conflicts_with = "protect", value_parser = shared_path)]
    ceph_keyring: Option<String>,
}

pub fn age_in_words(seconds: u64) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds.is_multiple_of(*length)).unwrap_or((1, "second"));
    count(seconds / length, unit)
}

fn shared_path(text: &str) -> Parsed<String> {
    Ok(super::path(text)?.display().to_string())
}

impl Terms {
    pub fn edit(self) -> EditPool {
        let Self { protect, min, failure_domain, cold, cold_after, cold_credentials, cold_region } = self;
        EditPool {
            protect,
            min,
            failure_domain,
            cold: cold.map(|url| ColdRecord { url, region: cold_region, credentials: cold_credentials }),
            cold_after_seconds: cold_after.as_ref().and_then(|age| age.0).map(|age| age.as_secs()),
            recall: cold_after.is_some_and(|age| age.0.is_none()),
        }
    }
}

impl OnCeph {
    pub fn record(self) -> Option<CephRecord> {
        Some(CephRecord {
            conf: self.ceph?,
            pool: self.ceph_pool?,
            user: self.ceph_user,
            keyring: self.ceph_keyring,
        })
    }
}
