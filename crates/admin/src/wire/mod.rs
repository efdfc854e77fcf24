//! The JSON bodies of `/api/v1`, shared with the command line. `docs/api.md` describes them.
//!
//! A field may be added, but never renamed, removed or given a new meaning. Requests refuse fields
//! that they do not know, so that a misspelt option is never silently dropped.

mod bench;
mod copies;
mod san;
mod shares;
mod tenants;
mod watch;
mod working_set;

pub use bench::*;
pub use copies::*;
pub use san::*;
pub use shares::*;
pub use tenants::*;
pub use watch::*;
pub use working_set::*;

use crate::health::Health;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;
use varve_node::{
    CephRecord, ColdRecord, DatasetInfo, DriveClass, DriveReport, DriveSpec, FailureDomain, Flash, KeyInfo,
    Kind, NodeReport, PoolReport, QuorumReport, Report, SnapshotInfo,
};

pub const PREFIX: &str = "/api/v1";

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Failure {
    pub error: FailureDetail,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct FailureDetail {
    /// For programs. The message, which is for people, may change.
    pub code: String,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Status {
    pub version: String,
    pub health: Health,
    /// All data is fully protected, and the cluster state is in good order.
    pub sound: bool,
    /// `None` while no data is being repaired or moved.
    pub repair: Option<Repair>,
    /// `None` when scheduled scrubs are off.
    pub scrub_every_seconds: Option<u64>,
    #[serde(default)]
    pub mirrors: Vec<Mirror>,
    #[serde(default)]
    pub imports: Vec<Import>,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Repair {
    pub remaining_bytes: u64,
    /// How far back the reports go that the pace is judged from.
    pub watched_seconds: u64,
    /// Both are `None` until progress has been seen.
    pub bytes_per_second: Option<u64>,
    pub seconds_left: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Deleted {
    pub deleted: String,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Pools {
    pub pools: Vec<PoolReport>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPool {
    pub name: String,
    /// A pool takes either this or `ceph`.
    pub protect: Option<String>,
    pub min: Option<u32>,
    pub failure_domain: Option<FailureDomain>,
    pub class: Option<DriveClass>,
    pub ceph: Option<CephRecord>,
    pub cold: Option<ColdRecord>,
    pub cold_after_seconds: Option<u64>,
}

/// What is left out stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EditPool {
    pub protect: Option<String>,
    pub min: Option<u32>,
    pub failure_domain: Option<FailureDomain>,
    pub cold: Option<ColdRecord>,
    pub cold_after_seconds: Option<u64>,
    /// Brings all cold data back to the drives, and sends no more.
    pub recall: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetFlash {
    pub flash: Flash,
}

/// A volume, a share or a bucket.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Dataset {
    #[serde(flatten)]
    pub info: DatasetInfo,
    /// One for each way in which clients can reach it.
    pub uris: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Volumes {
    pub volumes: Vec<Dataset>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVolume {
    pub name: String,
    pub size_bytes: u64,
    pub pool: Option<String>,
    pub tenant: Option<String>,
    pub flash: Option<Flash>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Buckets {
    pub buckets: Vec<Dataset>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewBucket {
    pub name: String,
    pub pool: Option<String>,
    pub tenant: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Key {
    #[serde(flatten)]
    pub info: KeyInfo,
    /// Only in the answer to creating or rotating it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key: Option<String>,
    /// These two are `None` while the node's port for S3 and Swift is off.
    pub s3_endpoint: Option<String>,
    pub swift_auth_url: Option<String>,
    pub s3_region: String,
    pub swift_user: String,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Keys {
    pub keys: Vec<Key>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub name: String,
    pub buckets: Option<Vec<String>>,
    pub read_only: Option<bool>,
}

/// What is left out stays as it is.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditKey {
    /// An empty list stands for all.
    pub buckets: Option<Vec<String>>,
    pub read_only: Option<bool>,
}

#[derive(Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rotate {
    pub grace_seconds: u64,
}

/// The body of a request that needs only a name: a rename, a new snapshot or a new clone.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewName {
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grow {
    pub size_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Allow {
    pub allow: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EditAllow {
    pub add: Vec<String>,
    pub remove: Vec<String>,
}

/// Takes exactly one of its fields.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Move {
    pub node: Option<String>,
    pub pool: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Moves {
    pub moves: Vec<Moving>,
}

/// A dataset on its way to another pool.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Moving {
    /// Its name, also if it is a share or a bucket.
    pub volume: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    pub snapshot: String,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Snapshot {
    pub dataset: String,
    pub kind: Kind,
    #[serde(flatten)]
    pub info: SnapshotInfo,
    pub uris: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Snapshots {
    pub snapshots: Vec<Snapshot>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Drives {
    pub drives: Vec<DriveReport>,
    /// Drives on their way in. A new file is zeroed first, which takes a while.
    pub preparing: Vec<Preparing>,
    /// The node that answers.
    pub node: u32,
    pub node_names: BTreeMap<u32, String>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Preparing {
    pub path: PathBuf,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewDrive {
    pub path: PathBuf,
    pub size_bytes: Option<u64>,
    pub class: Option<DriveClass>,
    #[serde(default)]
    pub wipe: bool,
    #[serde(default)]
    pub sparse: bool,
}

impl From<NewDrive> for DriveSpec {
    fn from(NewDrive { path, size_bytes, class, wipe, sparse }: NewDrive) -> DriveSpec {
        DriveSpec { path, size_bytes, class, wipe, sparse }
    }
}

/// The answer to starting or cancelling a drain. An empty drive may be gone by the time it is read.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Drain {
    pub id: u32,
    pub draining: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ScrubStarted {
    pub run: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Nodes {
    pub nodes: Vec<NodeReport>,
    /// The node that answers.
    pub node: u32,
    pub quorum: Option<QuorumReport>,
    pub state_trouble: Option<String>,
    pub grace_seconds: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct NodeDrain {
    pub node: String,
    pub draining: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Maintenance {
    pub node: String,
    pub maintenance: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grace {
    pub grace_seconds: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewJoinToken {
    pub valid_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct JoinToken {
    pub token: String,
    pub expires_unix: u64,
}
