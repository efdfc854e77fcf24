//! Imports, schedules, streams, peers and mirrors.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use varve_node::{Kind, MirrorRole, Retention, ScheduleRecord};

/// The header of an answer with frames that says where the stream goes on.
pub const NEXT_POSITION: &str = "varve-next-position";

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Import {
    pub name: String,
    pub source: String,
    /// The node that reads the source.
    pub node: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// `None` without a limit.
    pub bytes_per_second: Option<u64>,
    /// Why the copy stands still.
    pub trouble: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Imports {
    pub imports: Vec<Import>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImportState {
    pub name: String,
    /// `None` once the volume needs no source.
    pub import: Option<Import>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditImport {
    pub source: Option<String>,
    /// Zero is no limit.
    pub bytes_per_second: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshots {
    pub datasets: Vec<String>,
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSchedule {
    pub datasets: Vec<String>,
    pub keep: Retention,
    /// By default the shortest period of which some are kept.
    pub every_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Schedules {
    pub schedules: Vec<ScheduleRecord>,
}

/// What a sender or a receiver of streams has to know of a dataset.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StreamEnd {
    pub name: String,
    pub kind: Kind,
    pub tenant: String,
    pub identity: u64,
    pub stored_bytes: u64,
    /// Oldest first.
    pub snapshots: Vec<StampedSnapshot>,
    /// Only streams may change it.
    pub held: bool,
    pub importing: bool,
    /// Where the stream that it is receiving goes on.
    pub position: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StampedSnapshot {
    pub name: String,
    /// Names its contents in every cluster, in 16 hexadecimal digits.
    pub stamp: String,
    pub created_unix: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Loaded {
    pub loaded_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Peer {
    pub name: String,
    pub addresses: Vec<String>,
    /// Set while its invitation has not been taken up.
    pub invited_until_unix: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Peers {
    pub peers: Vec<Peer>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pairing {
    /// The other cluster's invitation. Without one, this cluster makes one.
    pub secret: Option<String>,
    /// Where the peer reaches this cluster's admin ports. By default, where the nodes listen.
    #[serde(default)]
    pub addresses: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Paired {
    #[serde(flatten)]
    pub peer: Peer,
    /// It is shown only now.
    pub invitation: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Mirror {
    pub name: String,
    pub kind: Kind,
    pub role: MirrorRole,
    pub peer: String,
    /// The name of the other end.
    pub peer_dataset: String,
    pub every_seconds: u64,
    /// The last snapshot that both ends are known to have.
    pub snapshot: Option<String>,
    /// The replica lacks nothing that is older than this. `None` until the first copy is whole.
    pub lag_seconds: Option<u64>,
    /// What the last round that had something to send has sent.
    pub sent_bytes: u64,
    /// Both ends have become primaries.
    pub diverged: bool,
    /// Why the last round failed. Only a primary knows.
    pub trouble: Option<String>,
    /// The snapshots that hold what only this replica had. Listings leave them out.
    pub kept_snapshots: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Mirrors {
    pub mirrors: Vec<Mirror>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewMirror {
    pub dataset: String,
    pub peer: String,
    pub every_seconds: Option<u64>,
    /// These three are the replica's.
    pub name: Option<String>,
    pub pool: Option<String>,
    pub tenant: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditMirror {
    pub every_seconds: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Force {
    pub force: bool,
}
