//! Tenants and their keys. They are part of the map, so every node and drive has them.

use crate::{Map, Rate};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

pub const DEFAULT_TENANT: &str = "default";

#[derive(Clone, PartialEq, prost::Message)]
pub struct TenantRecord {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub created_unix: u64,
    /// Finds the tenant in an S3 grant by e-mail address. May be empty.
    #[prost(string, tag = "3")]
    pub email: String,
    /// Of its Swift account.
    #[prost(btree_map = "string, bytes", tag = "4")]
    pub metadata: BTreeMap<String, Vec<u8>>,
    #[prost(uint64, optional, tag = "5")]
    pub quota_bytes: Option<u64>,
    #[prost(uint64, optional, tag = "6")]
    pub reserved_bytes: Option<u64>,
    #[prost(enumeration = "Compression", tag = "7")]
    pub compression: i32,
    #[prost(bool, tag = "8")]
    pub dedupe: bool,
    #[prost(bool, tag = "9")]
    pub encrypt: bool,
    /// Zero until it is first encrypted. It then keeps its vault for life.
    #[prost(fixed64, tag = "10")]
    pub vault: u64,
    /// How many keys that holds.
    #[prost(uint32, tag = "11")]
    pub key_version: u32,
    #[prost(message, required, tag = "12")]
    pub rate: Rate,
}

impl TenantRecord {
    /// Whether the nodes add up what it uses.
    pub fn is_counted(&self) -> bool {
        self.quota_bytes.or(self.reserved_bytes).is_some()
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    Off = 0,
    Lz4 = 1,
    Zstd = 2,
}

impl Compression {
    pub fn word(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }
}

/// A tenant's encryption keys, wrapped by the operator's secret.
#[derive(Clone, PartialEq, prost::Message)]
pub struct VaultRecord {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// The secret's fingerprint.
    #[prost(fixed64, tag = "2")]
    pub secret: u64,
    #[prost(bytes = "vec", tag = "3")]
    pub wrapped: Vec<u8>,
}

/// A credential for the admin API.
#[derive(Clone, PartialEq, prost::Message)]
pub struct TokenRecord {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(enumeration = "Role", tag = "2")]
    pub role: i32,
    /// Unless this is empty, it reaches no other.
    #[prost(string, tag = "3")]
    pub tenant: String,
    #[prost(bytes = "vec", tag = "4")]
    pub digest: Vec<u8>,
    #[prost(uint64, tag = "5")]
    pub created_unix: u64,
}

/// One that this release does not know counts as the first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    ReadOnly = 0,
    TenantAdmin = 1,
    ClusterAdmin = 2,
}

impl Role {
    pub fn word(self) -> &'static str {
        match self {
            Self::ReadOnly => "read-only",
            Self::TenantAdmin => "tenant-admin",
            Self::ClusterAdmin => "cluster-admin",
        }
    }
}

/// A credential for a tenant's buckets.
#[derive(Clone, PartialEq, prost::Message)]
#[prost(skip_debug)]
pub struct KeyRecord {
    /// Unique within its tenant.
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub tenant: String,
    #[prost(string, tag = "3")]
    pub access_key: String,
    #[prost(string, tag = "4")]
    pub secret_key: String,
    /// The secret before the last rotation, which holds until `old_secret_until_unix`.
    #[prost(string, tag = "5")]
    pub old_secret_key: String,
    #[prost(uint64, tag = "6")]
    pub old_secret_until_unix: u64,
    /// If there are any, it reaches no other bucket.
    #[prost(string, repeated, tag = "7")]
    pub buckets: Vec<String>,
    #[prost(bool, tag = "8")]
    pub read_only: bool,
    #[prost(uint64, tag = "9")]
    pub created_unix: u64,
}

impl fmt::Debug for KeyRecord {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "key {} of {}", self.name, self.tenant)
    }
}

impl KeyRecord {
    /// The secrets that hold just now, the newest first.
    pub fn secrets(&self, now_unix: u64) -> impl Iterator<Item = &str> {
        let old = (now_unix < self.old_secret_until_unix).then_some(self.old_secret_key.as_str());
        [self.secret_key.as_str()].into_iter().chain(old)
    }

    /// Whether its narrowing leaves room for a request. Who may use the bucket is another matter.
    pub fn reaches(&self, bucket: &str, writes: bool) -> bool {
        !(writes && self.read_only)
            && (self.buckets.is_empty() || self.buckets.iter().any(|name| name == bucket))
    }
}

impl Map {
    pub fn key(&self, access_key: &str) -> Option<&KeyRecord> {
        self.keys.get(self.keys.binary_search_by(|key| key.access_key.as_str().cmp(access_key)).ok()?)
    }

    pub fn tenant(&self, name: &str) -> Option<&TenantRecord> {
        self.tenants.get(self.tenants.binary_search_by(|tenant| tenant.name.as_str().cmp(name)).ok()?)
    }

    pub fn has_tenant(&self, name: &str) -> bool {
        name == DEFAULT_TENANT || self.tenant(name).is_some()
    }
}
