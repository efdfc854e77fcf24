//! What the catalog keeps about a dataset, and how that is shown.

use crate::copies::{Held, Import, Mirror};
use crate::moving::{Attempt, Forward};
use serde::{Deserialize, Serialize};
use std::fmt;
use varve_cluster::Rate;
use varve_io::{Result, fail};
use varve_store::{Count, Dataset, Moment, Store};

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
pub enum Kind {
    Volume = 0,
    Bucket = 1,
    Share = 2,
}

impl Kind {
    /// The word for it in messages, and its command.
    pub fn word(self) -> &'static str {
        match self {
            Self::Volume => "volume",
            Self::Bucket => "bucket",
            Self::Share => "share",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.word())
    }
}

/// Of a dataset or a snapshot.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Attributes {
    #[prost(enumeration = "Kind", tag = "1")]
    pub kind: i32,
    #[prost(uint64, tag = "2")]
    pub size_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub created_unix: u64,
    #[prost(string, optional, tag = "4")]
    pub origin: Option<String>,
    #[prost(string, repeated, tag = "5")]
    pub allow: Vec<String>,
    /// Marks the hidden copy of a dataset that is being moved here.
    #[prost(message, optional, tag = "6")]
    pub arriving: Option<Attempt>,
    /// Marks the stub of a dataset that has just been moved away.
    #[prost(message, optional, tag = "7")]
    pub departed: Option<Forward>,
    /// The kind's own. A rollback keeps the present ones, and a clone gets none.
    #[prost(bytes = "vec", tag = "8")]
    pub settings: Vec<u8>,
    /// The kind's own. A clone inherits its parent's.
    #[prost(bytes = "vec", tag = "9")]
    pub traits: Vec<u8>,
    /// The kind raises it when it changes either.
    #[prost(uint64, tag = "10")]
    pub revision: u64,
    /// Tells it from all others for life, wherever it moves. A snapshot's is its number.
    #[prost(fixed64, tag = "11")]
    pub identity: u64,
    #[prost(uint64, tag = "12")]
    pub rollbacks: u64,
    /// How many snapshots a share has ever had.
    #[prost(uint64, tag = "13")]
    pub snapshots_taken: u64,
    /// A clone gets none.
    #[prost(message, required, tag = "14")]
    pub rate: Rate,
    /// Names a snapshot's contents in every cluster. Zero in the oldest snapshots.
    #[prost(fixed64, tag = "15")]
    pub stamp: u64,
    #[prost(message, optional, boxed, tag = "16")]
    pub held: Option<Box<Held>>,
    #[prost(message, optional, boxed, tag = "17")]
    pub mirror: Option<Box<Mirror>>,
    #[prost(message, optional, boxed, tag = "18")]
    pub import: Option<Box<Import>>,
}

impl Attributes {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let attributes: Self = varve_cluster::decode(bytes)?;
        match Kind::try_from(attributes.kind) {
            Ok(_) => Ok(attributes),
            Err(_) => fail!(Invalid, "a dataset is of a kind that this release does not know; upgrade Varve"),
        }
    }

    /// Like the identity, but another after each rollback.
    pub fn incarnation(&self) -> u64 {
        varve_io::mix(self.identity, self.rollbacks)
    }

    /// Its owner may change it unasked: it is neither a part of a move, nor held for a stream.
    pub fn is_tended(&self) -> bool {
        self.arriving.is_none() && self.departed.is_none() && self.held.is_none()
    }

    pub fn bytes(&self) -> Vec<u8> {
        varve_cluster::encode(self)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct DatasetInfo {
    pub name: String,
    pub kind: Kind,
    pub pool: String,
    pub tenant: String,
    /// A volume's.
    pub size_bytes: u64,
    /// A bucket's objects or a share's files, and their bytes.
    pub count: Count,
    /// With its snapshots, and without what it shares with its origin. Lags writes by seconds.
    pub stored_bytes: u64,
    pub created_unix: u64,
    /// For a clone, `DATASET@SNAPSHOT` as it was named then.
    pub origin: Option<String>,
    /// The networks whose clients may connect.
    pub allow: Vec<String>,
    /// Oldest first.
    pub snapshots: Vec<SnapshotInfo>,
    /// If not, its store cannot open, and only its name, kind, pool and tenant are known.
    pub online: bool,
    /// In a cluster, the name of the node that owns it.
    pub node: Option<String>,
    /// How it uses the flash of a hybrid pool.
    pub flash: varve_cluster::Flash,
    /// See [`Attributes::identity`] and [`Attributes::incarnation`].
    pub identity: u64,
    pub incarnation: u64,
    /// Its tenant's limits hold as well.
    pub rate: Rate,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SnapshotInfo {
    pub name: String,
    pub size_bytes: u64,
    pub count: Count,
    pub created_unix: u64,
}

impl DatasetInfo {
    /// The pool and the tenant are not the store's to know, and are left empty.
    pub(crate) fn of(store: &Store, dataset: &Dataset) -> Result<Self> {
        let attributes = Attributes::read(&dataset.attributes)?;
        let (identity, incarnation) = (attributes.identity, attributes.incarnation());
        let (kind, Attributes { size_bytes, created_unix, origin, allow, departed, rate, .. }) =
            (attributes.kind(), attributes);
        let mut snapshots = Vec::new();
        for snapshot in &dataset.snapshots {
            let Attributes { size_bytes, created_unix, .. } = Attributes::read(&snapshot.attributes)?;
            let count = store.count(dataset.id(), Moment(snapshot.generation));
            snapshots.push(SnapshotInfo { name: snapshot.name.clone(), size_bytes, count, created_unix });
        }
        let (name, stored_bytes) = (dataset.name.clone(), store.stored_bytes(dataset.id()));
        Ok(Self {
            name,
            kind,
            size_bytes,
            count: store.count(dataset.id(), Moment::NOW),
            stored_bytes,
            created_unix,
            origin,
            allow,
            snapshots,
            identity,
            incarnation,
            rate,
            online: departed.is_none(),
            ..Self::default()
        })
    }
}
