//! The map: which nodes, drives and pools there are.

use crate::{DriveId, KeyRecord, NodeId, PoolId, PoolRecord, TenantRecord, TokenRecord, VaultRecord};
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
    /// In order of id, as are the nodes.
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
    #[prost(message, repeated, tag = "10")]
    pub nodes: Vec<NodeRecord>,
    #[prost(uint32, tag = "11")]
    pub last_node: u32,
    /// The names of racks 1, 2 and so on. Rack 0 holds the nodes that were given none.
    #[prost(string, repeated, tag = "12")]
    pub racks: Vec<String>,
    /// Random, so that no writer takes another's equal change for its own.
    #[prost(fixed64, tag = "13")]
    pub stamp: u64,
    /// How long a node may be down before its drives are marked out, if not the default.
    #[prost(uint64, optional, tag = "14")]
    pub grace_seconds: Option<u64>,
    /// Set while this map only stands in for the one that a recovery is gathering from the nodes.
    #[prost(enumeration = "Recovery", optional, tag = "15")]
    pub recovery: Option<i32>,
    /// The stamps of the last few versions, by which a writer whose reply was lost knows its change.
    #[prost(fixed64, repeated, tag = "16")]
    pub earlier_stamps: Vec<u64>,
    /// In order of name. The default tenant exists whether or not it is listed.
    #[prost(message, repeated, tag = "17")]
    pub tenants: Vec<TenantRecord>,
    /// In order of access key.
    #[prost(message, repeated, tag = "18")]
    pub keys: Vec<KeyRecord>,
    /// Rises with each change to what is exported over SMB, which the shares themselves keep.
    #[prost(uint64, tag = "19")]
    pub smb_revision: u64,
    #[prost(message, repeated, tag = "20")]
    pub vaults: Vec<VaultRecord>,
    #[prost(message, repeated, tag = "21")]
    pub tokens: Vec<TokenRecord>,
    #[prost(message, repeated, tag = "22")]
    pub addresses: Vec<AddressRecord>,
    #[prost(uint32, tag = "23")]
    pub last_address: u32,
    /// The name under which the floating addresses are handed out, or empty.
    #[prost(string, tag = "24")]
    pub dns_name: String,
    /// The newest format that has been switched on. Zero is the first.
    #[prost(uint32, tag = "25")]
    pub format: u32,
    #[prost(string, repeated, tag = "26")]
    pub webhooks: Vec<String>,
    /// A drive that SMART says is failing is drained.
    #[prost(bool, tag = "27")]
    pub auto_drain: bool,
    /// In order of name.
    #[prost(message, repeated, tag = "28")]
    pub schedules: Vec<crate::ScheduleRecord>,
}

/// A floating address.
#[derive(Clone, PartialEq, prost::Message)]
pub struct AddressRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// With the length of its prefix.
    #[prost(string, tag = "2")]
    pub network: String,
    #[prost(string, tag = "3")]
    pub interface: String,
    /// The node that is to hold it, and the one that does whenever it can. Zero is none.
    #[prost(uint32, tag = "4")]
    pub node: u32,
    #[prost(uint32, tag = "5")]
    pub home: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Recovery {
    /// Waits for all the drives that could hold the newest writes.
    Careful = 0,
    Forced = 1,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NodeRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// Where other nodes last found it: a hint, never an identity.
    #[prost(string, tag = "3")]
    pub address: String,
    #[prost(string, tag = "4")]
    pub client_address: String,
    #[prost(uint32, tag = "5")]
    pub rack: u32,
    #[prost(uint32, tag = "6")]
    pub cores: u32,
    /// It is given no stores, and its drives are not marked out however long it is away.
    #[prost(bool, tag = "7")]
    pub maintenance: bool,
    #[prost(bool, tag = "8")]
    pub draining: bool,
    /// Where `varve mount` reaches it. Empty while that port is off.
    #[prost(string, tag = "9")]
    pub mount_address: String,
    /// The same for initiators.
    #[prost(string, tag = "10")]
    pub iscsi_address: String,
    #[prost(string, tag = "11")]
    pub nvme_address: String,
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
    /// The id of its node.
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

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    prost::Enumeration,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum DriveClass {
    Ssd = 0,
    Hdd = 1,
    /// A LUN of an array that protects it. Only pools of this class use it, and they use no other drive.
    Protected = 2,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    prost::Enumeration,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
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
            Self::Protected => "protected",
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

    /// No class stands for all but the protected one: two LUNs may be of one array, and fail together.
    pub fn is_of(&self, class: Option<DriveClass>) -> bool {
        class.map_or(self.class() != DriveClass::Protected, |class| self.class() == class)
    }

    /// Whether data should be placed on it.
    pub fn wanted(&self) -> bool {
        !self.out && !self.draining
    }
}

impl Map {
    pub fn drive(&self, id: DriveId) -> Option<&DriveRecord> {
        self.drives.get(self.drives.binary_search_by_key(&id.0, |drive| drive.id).ok()?)
    }

    pub fn drive_mut(&mut self, id: DriveId) -> Option<&mut DriveRecord> {
        self.drives.iter_mut().find(|drive| drive.id == id.0)
    }

    pub fn drives_of(&self, node: NodeId) -> impl Iterator<Item = &DriveRecord> {
        self.drives.iter().filter(move |drive| drive.host == node.0)
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeRecord> {
        self.nodes.get(self.nodes.binary_search_by_key(&id.0, |node| node.id).ok()?)
    }

    pub fn node_mut(&mut self, id: NodeId) -> Option<&mut NodeRecord> {
        self.nodes.iter_mut().find(|node| node.id == id.0)
    }

    /// Adds the rack if it is new.
    pub fn rack_id(&mut self, name: &str) -> u32 {
        let at = self.racks.iter().position(|rack| rack == name).unwrap_or_else(|| {
            self.racks.push(name.to_owned());
            self.racks.len() - 1
        });
        at as u32 + 1
    }

    /// Orders the maps of one cluster.
    pub fn age(&self) -> (u64, u64) {
        (self.generation, self.version)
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
