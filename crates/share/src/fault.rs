//! Why a request to a share has failed.

use serde::{Deserialize, Serialize};
use varve_io::{Error, ErrorKind};

pub type Outcome<T> = Result<T, Fault>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Fault {
    /// The file, its snapshot or its share is gone for good.
    #[error("the file no longer exists")]
    Stale,
    #[error("no such file or directory")]
    NoEntry,
    #[error("the name is taken")]
    Exists,
    #[error("not a directory")]
    NotDirectory,
    #[error("is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    /// `EACCES`.
    #[error("permission denied")]
    Access,
    /// `EPERM`.
    #[error("the operation is not permitted")]
    NotPermitted,
    /// The client is not on the share's allow-list, or its key does not reach the share.
    #[error("this client may not use the share")]
    Refused,
    #[error("the share or snapshot is read-only")]
    ReadOnly,
    #[error("the name is too long")]
    NameTooLong,
    #[error("the request makes no sense")]
    Invalid,
    #[error("the files are in different shares")]
    CrossDevice,
    #[error("the file has too many links")]
    TooManyLinks,
    #[error("the file or attribute would be too large")]
    TooLarge,
    /// The share has reached its size limit.
    #[error("the share is full")]
    OverLimit,
    #[error("no such attribute")]
    NoAttribute,
    /// Another share is joined at the directory.
    #[error("the directory is in use")]
    Busy,
    /// [`crate::Edit::if_changed_at`] does not hold.
    #[error("the file has changed meanwhile")]
    NotSame,
    #[error("too many locks or open files")]
    TooManyLocks,
    /// The holder has to [`crate::Files::renew`] first.
    #[error("the share does not know this client")]
    NoHolder,
    /// After `Unavailable` a change may have taken effect. Its [`crate::Once`] makes a repeat safe.
    #[error(transparent)]
    Storage(#[from] Error),
}

impl Fault {
    /// The same request may succeed later.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Storage(error) if error.kind == ErrorKind::Unavailable)
    }
}
