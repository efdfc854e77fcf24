//! Requests to a share's owner, and its answers, as plain data.

use crate::file::{
    Attr, Changed, Created, Edit, FileId, Found, Listing, New, Rename, Renamed, Space, Time, XattrMode,
};
use crate::locks::{HolderId, Lock, Renewal, Standing};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Via {
    /// The owner applies the allow-list, read-only mode and root squashing, and checks permissions.
    Nfs(IpAddr),
    /// The gateway has checked the mount's key, and the mount's kernel the permissions.
    Mount { read_only: bool },
}

/// Makes a change take effect once, also through another node or after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Once {
    /// The same for every sending of one request, and different for all others. A mount's
    /// keys all have the same upper half.
    pub key: u128,
    /// Only a [`crate::Route`] sets this, on a repeat: how many changes it knew the share to have had
    /// before the first sending. If the share has forgotten later ones, it refuses.
    pub since: Option<u64>,
    /// A route raises this each time that it gives up on a sending.
    pub attempt: u32,
}

impl Once {
    pub fn new(key: u128) -> Self {
        Self { key, since: None, attempt: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub via: Via,
    pub credentials: Credentials,
    /// One key serves one change. Without one, the route makes one up.
    pub once: Option<Once>,
    /// The holder and term of the locks that a change relies on. Once that term has ended, the change
    /// fails with [`crate::Fault::NoHolder`].
    pub under: Option<(HolderId, u64)>,
}

impl Caller {
    /// It passes every check.
    pub fn administrator() -> Self {
        Self {
            via: Via::Mount { read_only: false },
            credentials: Credentials::default(),
            once: None,
            under: None,
        }
    }
}

/// All but reads and writes. [`crate::Files`] says what each means.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    Stat,
    Access,
    LookUp { name: Vec<u8> },
    List { after: u64, most: u32, with_attrs: bool },
    ReadLink,
    Seek { offset: u64, hole: bool },
    Space,
    GetXattr { name: Vec<u8> },
    ListXattrs,
    TestLock(Lock),
    Locks(HolderId),
    Open(HolderId),
    Close(HolderId),
    Renew(Renewal),
    Leave(HolderId),
    Lock { lock: Lock, wait: bool },
    Edit(Edit),
    Create { name: Vec<u8>, new: Box<New> },
    Link { inode: u64, name: Vec<u8> },
    Remove { name: Vec<u8>, directory: Option<bool> },
    Rename { name: Vec<u8>, to: u64, to_name: Vec<u8>, how: Rename },
    SetXattr { name: Vec<u8>, value: Option<Vec<u8>>, mode: XattrMode },
    Allocate { offset: u64, length: u64, zero: bool, grow: bool },
    Copy { offset: u64, from: FileId, from_offset: u64, length: u64 },
}

impl Call {
    pub(crate) fn commits(&self) -> bool {
        self.is_change() || matches!(self, Self::Renew(_) | Self::Leave(_) | Self::Close(_))
    }

    /// A limit on the rate must not cost a client its locks, and waiting for one uses nothing.
    pub(crate) fn is_paced(&self) -> bool {
        !matches!(self, Self::Renew(_) | Self::Leave(_) | Self::Close(_) | Self::Lock { .. } | Self::Locks(_))
    }

    /// Whether it needs a [`Once`].
    pub fn is_change(&self) -> bool {
        use Call::*;
        matches!(
            self,
            Lock { .. }
                | Edit(_)
                | Create { .. }
                | Link { .. }
                | Remove { .. }
                | Rename { .. }
                | SetXattr { .. }
                | Allocate { .. }
                | Copy { .. }
        )
    }
}

/// Who asks, about which file, and when by the gateway's clock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub caller: Caller,
    pub file: FileId,
    pub now: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Attr(Attr),
    Access(Attr, u32),
    Found(Box<Found>),
    Listing(Box<Listing>),
    Bytes(Vec<u8>),
    Names(Vec<Vec<u8>>),
    Offset(Option<u64>),
    Space(Space),
    Conflict(Option<Lock>),
    Locks(Vec<(FileId, Lock)>),
    Standing(Standing),
    Changed(Box<Changed>),
    Created(Box<Created>),
    Renamed(Box<Renamed>),
    Copied(Box<Changed>, u64),
}
