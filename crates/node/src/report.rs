//! What a node says about itself. These are facts; `admin` turns them into advice.
//!
//! The admin API sends these types as JSON, so a field may be added but never renamed or removed.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use varve_cluster::{CephRecord, ColdRecord, DriveClass, FailureDomain};

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Report {
    pub cluster_id: String,
    /// Rises with each `varve recover`.
    pub generation: u64,
    /// Every stored byte has all the copies that its pool asks for, on working drives.
    pub protected: bool,
    /// Over all working drives.
    pub raw_total_bytes: u64,
    pub raw_used_bytes: u64,
    /// `io_uring`, or `threads` where io_uring is blocked.
    pub io_engine: String,
    pub cores: usize,
    pub drives: Vec<DriveReport>,
    /// Remembered paths that hold no drive of this cluster.
    pub strays: Vec<Stray>,
    pub pools: Vec<PoolReport>,
    pub scrub: ScrubReport,
    pub counters: Counters,
    /// The node that made this report.
    pub node: u32,
    pub nodes: Vec<NodeReport>,
    /// `None` on a single machine.
    pub quorum: Option<QuorumReport>,
    /// Why this node cannot read or write the cluster state just now.
    pub state_trouble: Option<String>,
    /// How long a node may be down before its data is rebuilt elsewhere.
    pub grace_seconds: u64,
    pub quotas: Vec<QuotaReport>,
    pub addresses: Vec<crate::AddressInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct QuotaReport {
    pub tenant: String,
    pub quota_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct NodeReport {
    pub id: u32,
    pub name: String,
    /// Where other nodes reach it. Empty on a single machine, and until its first start.
    pub address: String,
    pub client_address: String,
    pub rack: Option<String>,
    /// It answers the node that made this report.
    pub up: bool,
    pub controller: bool,
    pub maintenance: bool,
    /// It leaves the cluster once its drives are empty.
    pub draining: bool,
    pub cores: usize,
    /// How many stores it owns.
    pub stores: usize,
    /// Why it cannot open some encrypted tenant's keys.
    pub secret_trouble: Option<String>,
    /// Bytes that stores keep on its drives.
    pub held_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct QuorumReport {
    /// Someone else runs this etcd, so Varve neither adds nor removes voters.
    pub external: bool,
    /// A majority of the voters answers.
    pub held: bool,
    pub voters: Vec<VoterReport>,
    /// How many voters a cluster of this size should have.
    pub voters_wanted: usize,
    /// etcd's alarms, such as `NOSPACE`.
    pub alarms: Vec<String>,
    pub size_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct VoterReport {
    /// `None` in an external etcd.
    pub node: Option<u32>,
    pub url: String,
    pub up: bool,
    pub leader: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DriveState {
    Up,
    /// Works, and is being emptied. It leaves the cluster once it is empty.
    Draining,
    /// Not found when the node started.
    Missing,
    /// Returned errors.
    Failed,
    /// Stopped answering.
    Stalled,
    /// Its node does not answer.
    Unreachable,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct DriveReport {
    pub id: u32,
    pub node: u32,
    /// It works, but so much more slowly than the others that it is passed over.
    pub slow: bool,
    /// Where the drive was last seen.
    pub path: PathBuf,
    pub class: DriveClass,
    pub state: DriveState,
    /// Why the drive is not up.
    pub trouble: Option<String>,
    /// The grace time has passed, and its data is being, or has been, rebuilt elsewhere.
    pub given_up: bool,
    pub size_bytes: u64,
    pub used_bytes: u64,
    /// Bytes that stores still keep here. A drain or a rebuild is over when this is zero.
    pub held_bytes: u64,
    /// Reads that failed or gave wrong bytes since the node started.
    pub bad_reads: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Stray {
    pub node: u32,
    pub path: PathBuf,
    pub reason: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct PoolReport {
    pub name: String,
    /// `copies:2`, `ec:4+2` or `ceph`.
    pub protect: String,
    /// With an erasure code, those of the log tier.
    pub copies: u32,
    /// The fewest copies or shards that new data gets.
    pub min: u32,
    pub failure_domain: FailureDomain,
    pub domains_up: u32,
    /// How many more failure domains can be lost without losing data.
    pub failures_survived: u32,
    /// What the capacity tier would hold with no reserve. Zero on a Ceph that does not tell.
    pub nominal_bytes: u64,
    /// Live data, counted once. Overwritten blocks leave this figure when the index is merged.
    pub stored_bytes: u64,
    /// What can still be written, dead space included.
    pub available_bytes: u64,
    /// Writes get a no-space error.
    pub full: bool,
    /// Data with too few good copies.
    pub degraded_bytes: u64,
    /// The part of `degraded_bytes` that cannot be repaired now, for want of a drive or of space.
    pub stuck_bytes: u64,
    /// Protected data that waits to move to other drives.
    pub misplaced_bytes: u64,
    /// Data with no copy on a working drive.
    pub unreachable_bytes: u64,
    /// Blocks found bad on every copy.
    pub lost_blocks: u64,
    /// One reason for each of the pool's stores that cannot open. Their datasets are offline.
    pub offline: Vec<String>,
    /// The log tier if it differs from the capacity tier, then that, and the cold tier if there is one.
    pub tiers: Vec<TierReport>,
    /// Data that has yet to take the pool's form, or to reach its tier.
    pub converting_bytes: u64,
    /// What its volumes could still be filled with.
    pub promised_bytes: u64,
    /// `None` if nothing is cached.
    pub cache: Option<CacheReport>,
    /// To the flash drives that it may use, by all pools, since their nodes started.
    pub flash_written_bytes: u64,
    pub ceph: Option<CephRecord>,
    pub cold: Option<ColdRecord>,
    pub cold_after_seconds: Option<u64>,
    /// Why Ceph or the cold tier cannot be used, and how much data that keeps out of reach.
    pub outside_trouble: Option<String>,
    pub stranded_bytes: u64,
}

impl PoolReport {
    /// It lies on protected drives, whose own redundancy `failures_survived` does not count.
    pub fn is_on_arrays(&self) -> bool {
        self.tiers.iter().any(|tier| tier.class == Some(DriveClass::Protected))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TierReport {
    /// `log`, `capacity` or `cold`.
    pub tier: String,
    /// `None` if it uses drives of both classes, or none.
    pub class: Option<DriveClass>,
    /// As for a pool, or `s3`.
    pub protect: String,
    /// How many failure domains a segment should take, how many it must, and how many are up.
    pub width: u32,
    pub min: u32,
    pub domains_up: u32,
    /// Of its working drives, which other pools and tiers may share.
    pub raw_total_bytes: u64,
    /// By this pool, with copies, parity and dead blocks.
    pub raw_used_bytes: u64,
    /// These two are `None` where there is no known limit.
    pub usable_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub stored_bytes: u64,
}

/// Reads of blocks from disks or the cold tier, since each store was opened.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct CacheReport {
    pub memory_hits: u64,
    pub flash_hits: u64,
    pub misses: u64,
    /// From 0 to 1. `None` before the first read.
    pub hit_rate: Option<f64>,
    pub flash_used_bytes: u64,
    pub flash_blocks: u64,
}

/// The scrub that is running, or else the last one since the node started.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ScrubReport {
    /// Counts scrubs since the node started.
    pub run: u64,
    pub running: bool,
    pub total_bytes: u64,
    pub checked_bytes: u64,
    /// Copies of segments found damaged.
    pub damaged: u64,
    /// Damaged copies that were not replaced.
    pub unrepaired: u64,
    /// Blocks that are bad on every copy.
    pub lost_blocks: u64,
    /// Stores that were offline, and so not checked.
    pub skipped_stores: u64,
    /// When a scrub last ran to its end, or the cluster was made. Kept across restarts.
    pub last_finished_unix: u64,
}

/// Totals over the nodes that answer, each since it started.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Counters {
    pub client_written_bytes: u64,
    pub client_read_bytes: u64,
    /// The part of those two that passed through the stores' owners.
    pub owner_relayed_bytes: u64,
    /// Every copy counted.
    pub drive_written_bytes: u64,
    pub drive_read_bytes: u64,
    /// Live data that the cleaner moved, counted once.
    pub cleaned_bytes: u64,
    /// Copies rebuilt by repair, drains and rebalancing.
    pub rebuilt_bytes: u64,
    pub index_bytes: u64,
    pub index_cache_bytes: u64,
    pub index_cache_hits: u64,
    pub index_cache_misses: u64,
}
