//! Files as gateways see them. No I/O.

use serde::{Deserialize, Serialize};
use varve_io::Payload;

pub const MAX_NAME_BYTES: usize = 255;
/// Of a symbolic link.
pub const MAX_TARGET_BYTES: usize = 4095;
pub const MAX_XATTR_BYTES: usize = 64 << 10;
pub const MAX_FILE_BYTES: u64 = 512 << 50;
/// Of a file that is not a directory.
pub const MAX_LINKS: u32 = 65_000;
/// Of one read or write.
pub const MAX_IO_BYTES: u32 = 1 << 20;
/// The inode of a share's top directory. Inodes are below 2^40. Only a rollback has one used again.
pub const ROOT: u64 = 1;
/// In every directory, but never listed.
pub const SNAPSHOTS: &[u8] = b".snapshot";
/// Likewise. It names the snapshots by their times, as Windows does: `@GMT-2011.03.04-05.06.07`.
pub const SNAPSHOT_TIMES: &[u8] = b".snapshot-times";

/// Whether mounts show an extended attribute of this name. The others are Varve's own notes.
pub fn is_users_xattr(name: &[u8]) -> bool {
    [&b"user."[..], b"trusted.", b"security."].iter().any(|start| name.starts_with(start))
}

/// Bits for [`crate::Files::access`].
pub mod may {
    pub const EXECUTE: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const READ: u32 = 4;
}

/// It outlives restarts and moves. A rollback gives the share a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShareId(pub u64);

/// Names a file for life, on every node. An inode is unique only within a share and a view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub share: ShareId,
    /// [`Self::PRESENT`], [`Self::SNAPSHOT_LIST`], [`Self::TIME_LIST`], or else a snapshot as it was
    /// entered from one directory. So no directory has two paths.
    pub view: u64,
    pub inode: u64,
}

impl FileId {
    pub const PRESENT: u64 = 0;
    /// The `.snapshot` directory of the directory `inode`.
    pub const SNAPSHOT_LIST: u64 = 1;
    pub const TIME_LIST: u64 = 2;
    pub const HANDLE_BYTES: usize = 28;
    /// The version, a spare byte, and the dataset's partition.
    const HANDLE_START: [u8; 4] = [1, 0, 0, 0];

    pub fn root(share: ShareId) -> Self {
        Self { share, view: Self::PRESENT, inode: ROOT }
    }

    pub fn with_inode(self, inode: u64) -> Self {
        Self { inode, ..self }
    }

    pub fn handle(self) -> [u8; Self::HANDLE_BYTES] {
        let mut handle = [0; Self::HANDLE_BYTES];
        handle[..4].copy_from_slice(&Self::HANDLE_START);
        for (bytes, number) in handle[4..].chunks_mut(8).zip([self.share.0, self.view, self.inode]) {
            bytes.copy_from_slice(&number.to_be_bytes());
        }
        handle
    }

    pub fn from_handle(handle: &[u8]) -> Option<Self> {
        let (&[share, view, inode], []) = handle.strip_prefix(&Self::HANDLE_START)?.as_chunks() else {
            return None;
        };
        let [share, view, inode] = [share, view, inode].map(u64::from_be_bytes);
        Some(Self { share: ShareId(share), view, inode })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
pub enum FileKind {
    File = 0,
    Directory = 1,
    Symlink = 2,
    BlockDevice = 3,
    CharacterDevice = 4,
    Fifo = 5,
    Socket = 6,
}

/// Since 1970. `nanos` is below 10^9, and counts forward.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
pub struct Time {
    #[prost(sint64, tag = "1")]
    pub seconds: i64,
    #[prost(uint32, tag = "2")]
    pub nanos: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attr {
    pub id: FileId,
    pub kind: FileKind,
    /// The low twelve bits.
    pub mode: u32,
    /// Zero for a file that lives on only because it is open.
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size_bytes: u64,
    pub used_bytes: u64,
    /// Major and minor.
    pub device: (u32, u32),
    /// Reading does not change it.
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub born: Time,
    /// Rises by one with each change to the file, or to a directory's entries.
    pub version: u64,
    pub has_xattrs: bool,
}

/// One file on both sides of a change, with no other change between. After a repeated request
/// `before` is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changed {
    pub before: Option<Attr>,
    pub after: Attr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetTime {
    Now,
    To(Time),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// If it differs from the present size, it also sets the time of modification.
    pub size_bytes: Option<u64>,
    pub accessed: Option<SetTime>,
    pub modified: Option<SetTime>,
    pub if_changed_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IfExists {
    #[default]
    Fail,
    /// Gives whatever has the name, unchanged, and without a look at its permissions.
    Keep,
    /// Gives it only if it was made with this verifier, and has not been written or edited since.
    Verify(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct New {
    pub kind: FileKind,
    /// Without a mode, it is for its owner alone. No umask is applied.
    pub edit: Edit,
    /// A symbolic link's.
    pub target: Vec<u8>,
    pub device: (u32, u32),
    pub if_exists: IfExists,
    /// Also opens it, as [`crate::Files::open`] does.
    pub open: Option<crate::HolderId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Created {
    pub file: Attr,
    /// Also when the request is a repeat, or its verifier matches.
    pub is_new: bool,
    pub directory: Changed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rename {
    #[default]
    Replace,
    NoReplace,
    Exchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renamed {
    pub from: Changed,
    pub to: Changed,
}

/// What a name leads to. A missing name is no fault, so that the directory comes with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub file: Option<Attr>,
    pub directory: Attr,
    /// The share that is joined there. [`crate::Files`] has already followed it.
    pub(crate) joined: Option<crate::Join>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Vec<u8>,
    /// A listing goes on from here, on any node and at any later time. It is at least 3.
    pub cookie: u64,
    pub id: FileId,
    pub kind: FileKind,
    /// If asked for. Never where another share is joined: a look-up leads there.
    pub attr: Option<Attr>,
}

/// It has neither `.` nor `..`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub directory: Attr,
    pub parent: FileId,
    /// At least one, unless it is the end.
    pub entries: Vec<Entry>,
    pub is_end: bool,
}

#[derive(Clone, Debug)]
pub struct Data {
    pub file: Attr,
    /// Short only at the file's end.
    pub bytes: Payload,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum XattrMode {
    #[default]
    Any,
    Create,
    Replace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub used_bytes: u64,
    /// Within the share's limit and its pool's room.
    pub free_bytes: u64,
    pub files: u64,
    pub free_files: u64,
}
