//! The map: which drives and pools there are.

use crate::{DriveId, PoolId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Map {
    #[prost(fixed64, tag = "1")]
    pub cluster: u64,
    /// Rises with each recovery from the drives.
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    /// Rises with each change.
    #[prost(uint64, tag = "3")]
    pub version: u64,
    #[prost(message, repeated, tag = "4")]
    pub drives: Vec<DriveRecord>,
    #[prost(message, repeated, tag = "5")]
    pub pools: Vec<PoolRecord>,
    /// The last id given to a drive, a pool or a store.
    #[prost(uint32, tag = "6")]
    pub last_drive: u32,
    #[prost(uint32, tag = "7")]
    pub last_pool: u32,
    #[prost(uint32, tag = "8")]
    pub last_store: u32,
    /// Stores of deleted pools. Whatever a drive still holds of them is garbage.
    #[prost(uint32, repeated, tag = "9")]
    pub retired_stores: Vec<u32>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct DriveRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// The random number in the drive's label.
    #[prost(fixed64, tag = "2")]
    pub serial: u64,
    /// Where it was last seen: a hint, never an identity.
    #[prost(bytes = "vec", tag = "3")]
    pub path: Vec<u8>,
    /// Its capacity for pieces, and so its weight in placement.
    #[prost(uint64, tag = "4")]
    pub size_bytes: u64,
    #[prost(enumeration = "DriveClass", tag = "5")]
    pub class: i32,
    #[prost(uint32, tag = "6")]
    pub host: u32,
    #[prost(uint32, tag = "7")]
    pub rack: u32,
    /// Down for longer than the grace time: its data is rebuilt elsewhere.
    #[prost(bool, tag = "8")]
    pub out: bool,
    #[prost(bool, tag = "9")]
    pub draining: bool,
    #[prost(bool, tag = "10")]
    pub sparse: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PoolRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(uint32, tag = "3")]
    pub copies: u32,
    /// Clients' writes stop when fewer failure domains than this are up.
    #[prost(uint32, tag = "4")]
    pub min: u32,
    #[prost(enumeration = "FailureDomain", tag = "5")]
    pub failure_domain: i32,
    /// The number of placement groups.
    #[prost(uint32, tag = "6")]
    pub groups: u32,
    /// Keeps three copies, or one for each failure domain where there are fewer.
    #[prost(bool, tag = "7")]
    pub automatic: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DriveClass {
    Ssd = 0,
    Hdd = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FailureDomain {
    Drive = 0,
    Host = 1,
    Rack = 2,
}

impl fmt::Display for DriveClass {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Ssd => "ssd",
            Self::Hdd => "hdd",
        })
    }
}

impl fmt::Display for FailureDomain {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Drive => "drive",
            Self::Host => "host",
            Self::Rack => "rack",
        })
    }
}

impl DriveRecord {
    /// Which failure domain of this level the drive is in.
    pub fn domain(&self, level: FailureDomain) -> u32 {
        match level {
            FailureDomain::Drive => self.id,
            FailureDomain::Host => self.host,
            FailureDomain::Rack => self.rack,
        }
    }

    /// Whether data should be placed on it.
    pub fn wanted(&self) -> bool {
        !self.out && !self.draining
    }
}

impl Map {
    pub fn drive(&self, id: DriveId) -> Option<&DriveRecord> {
        self.drives.iter().find(|drive| drive.id == id.0)
    }

    pub fn drive_mut(&mut self, id: DriveId) -> Option<&mut DriveRecord> {
        self.drives.iter_mut().find(|drive| drive.id == id.0)
    }

    pub fn pool(&self, id: PoolId) -> Option<&PoolRecord> {
        self.pools.iter().find(|pool| pool.id == id.0)
    }

    pub fn pool_named(&self, name: &str) -> Option<&PoolRecord> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// How many failure domains have a drive that passes `counts`.
    pub fn domains(&self, level: FailureDomain, counts: impl Fn(&DriveRecord) -> bool) -> u32 {
        let drives = self.drives.iter().filter(|drive| counts(drive));
        drives.map(|drive| drive.domain(level)).collect::<BTreeSet<_>>().len() as u32
    }
}
