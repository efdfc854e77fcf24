//! Why a request to a bucket fails. Gateways map these to their protocol's codes.

use crate::object::VersionId;
use serde::{Deserialize, Serialize};

pub type Outcome<T> = Result<T, Fault>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Fault {
    #[error("the bucket does not exist")]
    NoBucket,
    /// By any kind of dataset, of any tenant.
    #[error("the name is taken")]
    NameTaken,
    #[error("the bucket has objects or snapshots")]
    NotEmpty,
    #[error("the object does not exist")]
    NoObject,
    #[error("the version does not exist")]
    NoVersion,
    /// The newest version, or the one that was asked for, is a delete marker.
    #[error("the object is marked as deleted")]
    Marker { version: VersionId, modified_ms: u64 },
    #[error("the upload does not exist")]
    NoUpload,
    #[error("a part is missing, or has been uploaded anew")]
    BadPart,
    #[error("a condition of the request does not hold")]
    Precondition,
    #[error("the version is under retention or a legal hold")]
    Locked,
    #[error("someone else keeps changing it")]
    Changed,
    /// `Invalid` is a broken limit, `ReadOnly` a change to a snapshot, and `NoSpace` a full pool. After
    /// `Unavailable`, `Conflict` or `NotFound` the request is worth repeating.
    #[error(transparent)]
    Storage(#[from] varve_io::Error),
}
