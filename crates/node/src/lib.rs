//! A running node: its cores, its drives, the stores that it opens, and their supervision.
//! Knows nothing of what keys mean.
//!
//! Control runs on core 0. Clients' reads and writes never pass through it.

mod addresses;
mod api;
mod arrays;
mod assign;
mod audit;
mod buckets;
mod calls;
mod control;
mod controller;
mod copies;
mod datasets;
mod drives;
mod exports;
mod fairness;
mod floating;
mod gather;
mod imports;
mod inquiry;
mod intake;
mod keychain;
mod keys;
mod ledger;
mod member;
mod moves;
mod nodes;
mod observe;
mod outside;
mod peers;
mod platform;
mod pool_summary;
mod pools;
mod recover;
mod report;
mod roll_call;
mod schedules;
mod scrub;
mod secret;
mod share;
mod share_keys;
mod shares;
mod smb;
mod standing;
mod start;
mod stores;
mod summary;
mod supervise;
mod tally;
mod tenant_settings;
mod tenants;
mod terms;
mod tokens;
mod upgrade;
mod vault;

pub use addresses::{AddressInfo, parse_floating};
pub use api::Node;
pub use assign::{Posting, Seat, assign};
pub use audit::{AuditEntry, AuditLog, AuditQuery};
pub use copies::{Landing, PeerRecord};
pub use exports::Ports;
pub use floating::{Assignment, Holding};
pub use imports::NewImport;
pub use inquiry::Informant;
pub use keychain::SecretInfo;
pub use keys::{Issued, KeyInfo, Narrowing};
pub use member::{FIRST_NODE, Membership, Quorum, Roster, admit_node};
pub use platform::{DriveSpec, Opened, Platform};
pub use pools::{PoolChange, PoolSpec};
pub use recover::{Recovered, Salvage};
pub use report::*;
pub use secret::{SecretSource, SecretSpec};
pub use share_keys::{ShareDetails, ShareKeyInfo};
pub use shares::{Joined, NfsExport};
pub use smb::{NewSmbUser, SmbExport, SmbExports, SmbUserInfo};
pub use start::{Config, MIN_MEMORY_BYTES, Setup};
pub use tenant_settings::TenantChange;
pub use tenants::TenantInfo;
pub use tokens::TokenInfo;
pub use upgrade::{NodeRelease, Upgrade};
pub use varve_bucket::check_s3_name;
pub use varve_client::{Cores, reuse, traffic};
pub use varve_cluster::{
    CephRecord, ColdRecord, Compression, DEFAULT_TENANT, DriveClass, FailureDomain, Flash, NodeId,
    Protection, Rate, Retention, Role, ScheduleRecord, period,
};
pub use varve_dataset::copies::{
    MOST_PACK_BYTES, Role as MirrorRole, Span, Standing as CopyStanding, Step as CopyStep,
};
pub use varve_dataset::together::MOST_TOGETHER;
pub use varve_dataset::usage::Usage;
pub use varve_dataset::{
    DatasetInfo, Kind, SnapshotInfo, check_name, networks as check_networks, no_dataset,
};
pub use varve_io::{Error, ErrorKind, Progress};
pub use varve_share::manage::Top;
pub use varve_share::{MountKey, SmbUser};
pub use varve_vault::Secrets;
