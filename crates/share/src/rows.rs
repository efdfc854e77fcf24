//! How a share is stored. No I/O.
//!
//! A key is an inode in five bytes, a letter, and what the letter calls for. So a directory lies
//! next to its entries, and files that were made together lie together. Inode zero has the rows of
//! the share as a whole. A file's blocks are the store's object with its inode's number.

use crate::file::{Attr, FileId, FileKind, Time};
use crate::locks::Lock;
use std::collections::BTreeMap;
use varve_store::BLOCK_BYTES;

/// Keeps every key's first byte below 255.
pub const INODES: u64 = 1 << 39;
/// Cookies 1 and 2 are left for `.` and `..`.
pub const FIRST_COOKIE: u64 = 3;

pub const HOLDERS: u8 = b'h';
pub const LOCKS: u8 = b'k';
pub const ORPHANS: u8 = b'o';
pub const RECEIPTS: u8 = b'r';
pub const LISTED: u8 = b'l';

pub fn key(inode: u64, letter: u8, rest: &[u8]) -> Vec<u8> {
    [&inode.to_be_bytes()[3..], &[letter], rest].concat()
}

pub fn numbered(inode: u64, letter: u8, number: u64) -> Vec<u8> {
    key(inode, letter, &number.to_be_bytes())
}

/// Of a key that [`numbered`] has made.
pub fn number_of(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |number| u64::from_be_bytes(*number))
}

pub fn inode(inode: u64) -> Vec<u8> {
    key(inode, b'i', &[])
}

pub fn named(directory: u64, name: &[u8]) -> Vec<u8> {
    key(directory, b'n', name)
}

pub fn xattrs(inode: u64) -> Vec<u8> {
    key(inode, b'x', &[])
}

/// No inode from this [`Number`] on has been used.
pub fn counter() -> Vec<u8> {
    key(0, b'c', &[])
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Number {
    #[prost(uint64, tag = "1")]
    pub value: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Inode {
    #[prost(enumeration = "FileKind", tag = "1")]
    pub kind: i32,
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    #[prost(uint32, tag = "3")]
    pub links: u32,
    #[prost(uint32, tag = "4")]
    pub uid: u32,
    #[prost(uint32, tag = "5")]
    pub gid: u32,
    /// Invariant: the bytes of a file's blocks beyond this are zeros.
    #[prost(uint64, tag = "6")]
    pub size_bytes: u64,
    /// Those that are not holes.
    #[prost(uint64, tag = "7")]
    pub blocks: u64,
    #[prost(message, required, tag = "8")]
    pub accessed: Time,
    #[prost(message, required, tag = "9")]
    pub modified: Time,
    #[prost(message, required, tag = "10")]
    pub changed: Time,
    #[prost(message, required, tag = "11")]
    pub born: Time,
    #[prost(uint64, tag = "12")]
    pub version: u64,
    /// A directory's, as are the next two.
    #[prost(uint64, tag = "13")]
    pub parent: u64,
    #[prost(uint64, tag = "14")]
    pub entries: u64,
    /// How many cookies it has given out.
    #[prost(uint64, tag = "15")]
    pub cookies: u64,
    #[prost(bytes = "vec", tag = "16")]
    pub target: Vec<u8>,
    #[prost(uint32, tag = "17")]
    pub major: u32,
    #[prost(uint32, tag = "18")]
    pub minor: u32,
    #[prost(bool, tag = "19")]
    pub has_xattrs: bool,
    #[prost(fixed64, optional, tag = "20")]
    pub verifier: Option<u64>,
    /// A share is joined here if the settings say so too. They outlast a rollback, and inodes do not.
    #[prost(bool, tag = "21")]
    pub is_junction: bool,
}

impl Inode {
    pub fn new(kind: FileKind, (uid, gid): (u32, u32), mode: u32, now: Time) -> Self {
        let links = if kind == FileKind::Directory { 2 } else { 1 };
        let (accessed, modified, changed, born) = (now, now, now, now);
        Self {
            kind: kind.into(),
            mode,
            links,
            uid,
            gid,
            accessed,
            modified,
            changed,
            born,
            ..Self::default()
        }
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == FileKind::Directory
    }

    pub fn attr(&self, id: FileId) -> Attr {
        Attr {
            id,
            kind: self.kind(),
            mode: self.mode,
            links: self.links,
            uid: self.uid,
            gid: self.gid,
            size_bytes: if self.is_directory() { BLOCK_BYTES as u64 } else { self.size_bytes },
            used_bytes: self.blocks * BLOCK_BYTES as u64,
            device: (self.major, self.minor),
            accessed: self.accessed,
            modified: self.modified,
            changed: self.changed,
            born: self.born,
            version: self.version,
            has_xattrs: self.has_xattrs,
        }
    }
}

/// Each entry of a directory has two rows: one under its name, which has the cookie, and one under
/// its cookie, which has the name.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Link {
    #[prost(uint64, tag = "1")]
    pub inode: u64,
    #[prost(enumeration = "FileKind", tag = "2")]
    pub kind: i32,
    #[prost(uint64, tag = "3")]
    pub cookie: u64,
    #[prost(bytes = "vec", tag = "4")]
    pub name: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Xattr {
    #[prost(bytes = "vec", tag = "1")]
    pub name: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Xattrs {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Xattr>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Holder {
    /// A clone or a rollback brings back the holders of another [`crate::ShareId`]. They have lapsed.
    #[prost(fixed64, tag = "1")]
    pub share: u64,
    #[prost(fixed64, tag = "2")]
    pub life: u64,
    #[prost(fixed64, tag = "3")]
    pub term: u64,
    #[prost(uint32, tag = "4")]
    pub lease_seconds: u32,
}

/// Of one file.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Locks {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Lock>,
}

pub type LocksByInode = BTreeMap<u64, Vec<Lock>>;

/// Says that a request has taken effect. Its key is a slot, which later receipts take over.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Receipt {
    /// The halves of [`crate::Once::key`].
    #[prost(fixed64, tag = "1")]
    pub high: u64,
    #[prost(fixed64, tag = "2")]
    pub low: u64,
    /// For a part of a write, where it starts.
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    /// The inode that was made, or the bytes that were written or copied.
    #[prost(uint64, tag = "4")]
    pub result: u64,
    /// Stands for the client.
    #[prost(fixed64, tag = "5")]
    pub source: u64,
    /// Counts the share's changes.
    #[prost(uint64, tag = "6")]
    pub number: u64,
    /// By the gateway's clock.
    #[prost(sint64, tag = "7")]
    pub seconds: i64,
}
