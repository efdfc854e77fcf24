//! What the catalog keeps about a share. A rollback keeps the present settings, and a clone gets none.

use crate::file::ShareId;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Settings {
    /// Of the blocks of its present files.
    #[prost(uint64, optional, tag = "1")]
    pub limit_bytes: Option<u64>,
    /// For NFS clients.
    #[prost(bool, tag = "2")]
    pub nfs_read_only: bool,
    /// NFS clients' user and group zero count as 65534.
    #[prost(bool, tag = "3")]
    pub root_squash: bool,
    #[prost(message, repeated, tag = "4")]
    pub joins: Vec<Join>,
    #[prost(message, repeated, tag = "5")]
    pub keys: Vec<MountKey>,
    #[prost(bool, tag = "6")]
    pub smb: bool,
    #[prost(bool, tag = "7")]
    pub smb_read_only: bool,
    #[prost(message, repeated, tag = "8")]
    pub smb_users: Vec<SmbUser>,
}

/// Another share, shown in place of a directory.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Join {
    #[prost(uint64, tag = "1")]
    pub inode: u64,
    /// As it was typed. The directory's ancestors may have been renamed since.
    #[prost(string, tag = "2")]
    pub path: String,
    #[prost(string, tag = "3")]
    pub share: String,
    /// [`ShareInfo::identity`], which tells it from a later share of that name.
    #[prost(fixed64, tag = "4")]
    pub identity: u64,
}

/// Lets `varve mount` reach the share, and those that are joined beneath it.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct MountKey {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes = "vec", tag = "2")]
    pub secret: Vec<u8>,
    #[prost(bool, tag = "3")]
    pub read_only: bool,
    #[prost(uint64, tag = "4")]
    pub created_unix: u64,
}

#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct SmbUser {
    #[prost(string, tag = "1")]
    pub name: String,
    /// The NT hash of the password.
    #[prost(bytes = "vec", tag = "2")]
    pub hash: Vec<u8>,
    /// Whom its files belong to.
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(uint32, tag = "4")]
    pub gid: u32,
}

/// What a gateway may know of a share. It has no secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareInfo {
    pub name: String,
    pub id: ShareId,
    /// The same for life, through rollbacks too.
    pub identity: u64,
    /// The networks whose NFS clients may use it.
    pub allow: Vec<String>,
}
