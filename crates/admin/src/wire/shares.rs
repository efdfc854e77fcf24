//! The bodies of the routes under `/shares`.

use super::Dataset;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use varve_node::{Joined, ShareKeyInfo, SmbUserInfo};

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Shares {
    pub shares: Vec<Dataset>,
}

/// Of a share that is offline, only `dataset` means anything.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Share {
    #[serde(flatten)]
    pub dataset: Dataset,
    pub limit_bytes: Option<u64>,
    /// Its mounts and NFS 4 clients.
    pub holders: u64,
    pub nfs: Nfs,
    /// `None` unless it is exported over SMB.
    pub smb: Option<Smb>,
    pub joins: Vec<Joined>,
    pub keys: Vec<ShareKeyInfo>,
    pub users: Vec<SmbUserInfo>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Nfs {
    /// `None` while the node's port is off.
    pub address: Option<SocketAddr>,
    pub read_only: bool,
    pub root_squash: bool,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Smb {
    /// `None` while the node's port is off.
    pub address: Option<SocketAddr>,
    pub read_only: bool,
    /// Why the node that answers does not serve it as it should.
    pub trouble: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewShare {
    pub name: String,
    pub pool: Option<String>,
    pub tenant: Option<String>,
    pub limit_bytes: Option<u64>,
    /// These three are the top directory's.
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    /// It must be there. `null` lifts the limit.
    #[serde(deserialize_with = "Option::deserialize")]
    pub limit_bytes: Option<u64>,
}

/// What is left out stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExportNfs {
    /// Added to the allow-list.
    pub allow: Vec<String>,
    pub read_only: Option<bool>,
    pub root_squash: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportSmb {
    pub read_only: Option<bool>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct SmbExported {
    #[serde(flatten)]
    pub share: Share,
    /// Made if the share had no user.
    pub first_user: Option<SmbUser>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct MountToken {
    pub token: String,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ShareKeys {
    pub keys: Vec<ShareKeyInfo>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewShareKey {
    pub name: String,
    #[serde(default)]
    pub read_only: bool,
    /// For the token, in place of the nodes' own.
    #[serde(default)]
    pub addresses: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct ShareKey {
    #[serde(flatten)]
    pub info: ShareKeyInfo,
    pub addresses: Vec<SocketAddr>,
    pub token: String,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SmbUsers {
    pub users: Vec<SmbUserInfo>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSmbUser {
    pub name: String,
    pub password: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Password {
    pub password: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct SmbUser {
    #[serde(flatten)]
    pub info: SmbUserInfo,
    /// Only in the answer that generated it.
    pub password: Option<String>,
}
