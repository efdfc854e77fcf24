//! What the catalog keeps about a volume, and how that is shown.

use crate::moving::{Attempt, Forward};
use serde::{Deserialize, Serialize};
use varve_io::Result;
use varve_store::{Dataset, Store};

/// Of a volume or a snapshot. Tag 1 is kept for the kind of dataset, where zero is a volume.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Attributes {
    #[prost(uint64, tag = "2")]
    pub size_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub created_unix: u64,
    #[prost(string, optional, tag = "4")]
    pub origin: Option<String>,
    #[prost(string, repeated, tag = "5")]
    pub allow: Vec<String>,
    /// Marks the hidden copy of a volume that is being moved here.
    #[prost(message, optional, tag = "6")]
    pub arriving: Option<Attempt>,
    /// Marks the stub of a volume that has just been moved away.
    #[prost(message, optional, tag = "7")]
    pub departed: Option<Forward>,
}

impl Attributes {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        varve_cluster::decode(bytes)
    }

    pub fn bytes(&self) -> Vec<u8> {
        varve_cluster::encode(self)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VolumeInfo {
    pub name: String,
    pub pool: String,
    pub tenant: String,
    pub size_bytes: u64,
    /// With its snapshots, and without what it shares with its origin. Lags writes by seconds.
    pub stored_bytes: u64,
    pub created_unix: u64,
    /// For a clone, `VOLUME@SNAPSHOT` as it was named then.
    pub origin: Option<String>,
    /// The networks whose clients may connect.
    pub allow: Vec<String>,
    /// Oldest first.
    pub snapshots: Vec<SnapshotInfo>,
    /// If not, its store cannot open, and only its name, pool and tenant are known.
    pub online: bool,
    /// In a cluster, the name of the node that owns it.
    pub node: Option<String>,
    /// How it uses the flash of a hybrid pool.
    pub flash: varve_cluster::Flash,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub name: String,
    pub size_bytes: u64,
    pub created_unix: u64,
}

impl VolumeInfo {
    /// The pool and the tenant are not the store's to know, and are left empty.
    pub(crate) fn of(store: &Store, dataset: &Dataset) -> Result<Self> {
        let Attributes { size_bytes, created_unix, origin, allow, departed, .. } =
            Attributes::read(&dataset.attributes)?;
        let mut snapshots = Vec::new();
        for snapshot in &dataset.snapshots {
            let Attributes { size_bytes, created_unix, .. } = Attributes::read(&snapshot.attributes)?;
            snapshots.push(SnapshotInfo { name: snapshot.name.clone(), size_bytes, created_unix });
        }
        let (name, stored_bytes) = (dataset.name.clone(), store.stored_bytes(dataset.id()));
        Ok(Self {
            name,
            size_bytes,
            stored_bytes,
            created_unix,
            origin,
            allow,
            snapshots,
            online: departed.is_none(),
            ..Self::default()
        })
    }
}
