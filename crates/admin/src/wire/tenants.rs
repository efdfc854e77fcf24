//! The bodies of the routes for tenants, their usage, tokens and the audit log.

use serde::{Deserialize, Serialize};
use varve_node::{AuditEntry, Compression, Kind, Rate, Role, TenantInfo, TokenInfo, Usage};

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Tenants {
    pub tenants: Vec<TenantInfo>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Tenant {
    #[serde(flatten)]
    pub info: TenantInfo,
    /// These three are names, in order.
    pub volumes: Vec<String>,
    pub shares: Vec<String>,
    pub buckets: Vec<String>,
    pub stored_bytes: u64,
    /// Old data that has yet to be brought into line with its settings, or with its pool's.
    pub converting_bytes: u64,
}

/// What is left out stays as it is, and zero removes a limit.
#[derive(Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TenantSettings {
    /// Only of a new tenant.
    pub name: Option<String>,
    pub email: Option<String>,
    pub quota_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub compression: Option<Compression>,
    pub dedupe: Option<bool>,
    pub encrypt: Option<bool>,
    pub rate: Rate,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct DatasetUsage {
    pub name: String,
    pub kind: Kind,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TenantUsage {
    pub name: String,
    /// With what deleted datasets hold for their clones.
    #[serde(flatten)]
    pub usage: Usage,
    pub datasets: Vec<DatasetUsage>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SnapshotUsage {
    pub dataset: String,
    pub name: String,
    /// What deleting it would free.
    pub logical_bytes: u64,
    pub physical_bytes: u64,
    pub raw_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub name: String,
    pub role: Role,
    pub tenant: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct IssuedToken {
    #[serde(flatten)]
    pub info: TokenInfo,
    pub token: String,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<TokenInfo>,
}

#[derive(Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RotateSecret {
    pub destroy_old: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Audit {
    /// Oldest first.
    pub entries: Vec<AuditEntry>,
    /// The nodes whose logs could not be read.
    pub missing_nodes: Vec<String>,
}
