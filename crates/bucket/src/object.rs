//! What is kept about objects and their parts.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// The most that one put or one part holds.
pub const MAX_PUT_BYTES: u64 = 5 << 30;
pub const MAX_PARTS: u32 = 10_000;

/// Numbers rise with each version, whatever the clocks do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VersionId {
    /// Written while versioning was off or suspended.
    Null,
    Number(u64),
}

fn hex(text: &str) -> Option<u64> {
    let is_plain = text.len() == 16 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    u64::from_str_radix(text, 16).ok().filter(|_| is_plain)
}

impl VersionId {
    pub fn parse(text: &str) -> Option<Self> {
        if text == "null" { Some(Self::Null) } else { hex(text).map(Self::Number) }
    }
}

impl fmt::Display for VersionId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => out.write_str("null"),
            Self::Number(number) => write!(out, "{number:016x}"),
        }
    }
}

/// The uploads of one name are in the order in which they began, as text too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UploadId {
    pub(crate) blob: u64,
    pub(crate) stamp: u64,
}

impl UploadId {
    pub fn parse(text: &str) -> Option<Self> {
        let (blob, stamp) = text.split_at_checked(16)?;
        Some(Self { blob: hex(blob).filter(|blob| *blob < 1 << 48)?, stamp: hex(stamp)? })
    }
}

impl fmt::Display for UploadId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}{:016x}", self.blob, self.stamp)
    }
}

#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Tag {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Checksum {
    /// As S3 spells it, such as `CRC32`.
    #[prost(string, tag = "1")]
    pub algorithm: String,
    /// The digest itself. An upload that has only chosen its algorithm has none.
    #[prost(bytes = "vec", tag = "2")]
    pub digest: Vec<u8>,
    /// It is over the parts' digests, not over the data.
    #[prost(bool, tag = "3")]
    pub composite: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Retention {
    /// If not, it is governance, which a request may bypass.
    #[prost(bool, tag = "1")]
    pub compliance: bool,
    #[prost(uint64, tag = "2")]
    pub until_ms: u64,
}

/// Marks a large object of Swift's, which stands for other objects in a row.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Composed {
    /// `CONTAINER/PREFIX` of a dynamic one. A static one has none: its own data lists its segments.
    #[prost(string, optional, tag = "1")]
    pub location: Option<String>,
    /// Of a static one's segments together.
    #[prost(uint64, tag = "2")]
    pub size_bytes: u64,
    #[prost(string, tag = "3")]
    pub etag: String,
}

/// What a gateway says about an object. In all it may take 128 KiB.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Description {
    /// Without quotes.
    #[prost(string, tag = "1")]
    pub etag: String,
    /// The tenant that wrote it.
    #[prost(string, tag = "2")]
    pub owner: String,
    #[prost(bytes = "vec", tag = "3")]
    pub content_type: Vec<u8>,
    /// Other standard headers, such as `cache-control`, by their names in lower case.
    #[prost(btree_map = "string, bytes", tag = "4")]
    pub headers: BTreeMap<String, Vec<u8>>,
    /// The user's, by names in lower case and without a protocol's prefix.
    #[prost(btree_map = "string, bytes", tag = "5")]
    pub metadata: BTreeMap<String, Vec<u8>>,
    #[prost(message, repeated, tag = "6")]
    pub tags: Vec<Tag>,
    #[prost(message, optional, tag = "7")]
    pub checksum: Option<Checksum>,
    /// A new object without one gets the bucket's default.
    #[prost(message, optional, tag = "8")]
    pub retention: Option<Retention>,
    #[prost(bool, optional, tag = "9")]
    pub legal_hold: Option<bool>,
    /// From then on it is not shown as the current version, and soon it is deleted.
    #[prost(uint64, optional, tag = "10")]
    pub delete_at_unix: Option<u64>,
    #[prost(message, optional, tag = "11")]
    pub composed: Option<Composed>,
    /// Set if the data is encrypted with a customer's key: what S3 needs to check that key and use it.
    #[prost(bytes = "vec", optional, tag = "12")]
    pub customer_key: Option<Vec<u8>>,
    /// S3's, in its own encoding. Empty gives the owner full control, and nobody else anything.
    #[prost(bytes = "vec", tag = "13")]
    pub acl: Vec<u8>,
}

impl Description {
    /// A lock on a large object would protect none of its data, which lies in other objects.
    pub(crate) fn check_lockable(&self) -> varve_io::Result<()> {
        if self.composed.is_some() && (self.retention.is_some() || self.legal_hold == Some(true)) {
            varve_io::fail!(
                Invalid,
                "an object that is made of segments cannot be under retention or a legal hold"
            );
        }
        Ok(())
    }
}

/// One version of an object, a delete marker, or an upload in parts that is under way.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Object {
    #[prost(uint64, tag = "1")]
    pub size_bytes: u64,
    /// For an upload, when it began.
    #[prost(uint64, tag = "2")]
    pub modified_ms: u64,
    #[prost(message, required, tag = "3")]
    pub description: Description,
    #[prost(bool, tag = "4")]
    pub is_marker: bool,
    /// How many parts it was uploaded in, or zero.
    #[prost(uint32, tag = "5")]
    pub parts: u32,
    #[prost(uint64, tag = "6")]
    pub(crate) sequence: u64,
    #[prost(bool, tag = "7")]
    pub(crate) is_null: bool,
    /// Only in the newest version: the sequence of an older one that is the null version.
    #[prost(uint64, optional, tag = "8")]
    pub(crate) null_sequence: Option<u64>,
    /// The store's object that has its data, in so many blocks from the first.
    #[prost(uint64, tag = "9")]
    pub(crate) blob: u64,
    #[prost(uint64, tag = "10")]
    pub(crate) blocks: u64,
    /// Random. A request that is repeated finds by it what it made.
    #[prost(fixed64, tag = "11")]
    pub(crate) stamp: u64,
    /// Rises with each change to the description.
    #[prost(uint32, tag = "12")]
    pub(crate) revision: u32,
}

impl Object {
    pub fn version(&self) -> VersionId {
        if self.is_null { VersionId::Null } else { VersionId::Number(self.sequence) }
    }

    /// Of an upload, or of the upload that made an object with parts.
    pub fn upload(&self) -> UploadId {
        UploadId { blob: self.blob, stamp: self.stamp }
    }

    /// Whether, as the newest version, it makes its name exist.
    pub(crate) fn shows(&self, now_ms: u64) -> bool {
        !self.is_marker && self.description.delete_at_unix.is_none_or(|at| now_ms / 1000 < at)
    }

    pub(crate) fn is_locked(&self, now_ms: u64, bypass_governance: bool) -> bool {
        let holds = |retention: Retention| {
            now_ms < retention.until_ms && (retention.compliance || !bypass_governance)
        };
        self.description.legal_hold == Some(true) || self.description.retention.is_some_and(holds)
    }

    /// Tells this state of this version from all others.
    pub(crate) fn state(&self) -> (u64, u32) {
        (self.sequence, self.revision)
    }
}

#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Part {
    #[prost(uint32, tag = "1")]
    pub number: u32,
    #[prost(uint64, tag = "2")]
    pub size_bytes: u64,
    /// This and the time are dropped when the upload is completed.
    #[prost(string, tag = "3")]
    pub etag: String,
    #[prost(uint64, tag = "4")]
    pub modified_ms: u64,
    #[prost(message, optional, tag = "5")]
    pub checksum: Option<Checksum>,
    /// For data under a customer's key: up to 32 bytes.
    #[prost(bytes = "vec", tag = "6")]
    pub nonce: Vec<u8>,
    #[prost(uint64, tag = "7")]
    pub(crate) first_block: u64,
}

/// What a change asks of the version that it would replace or delete. An ETag may be `*`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Condition {
    /// With no object to match, a put fails with [`crate::Fault::NoObject`], and a delete goes ahead.
    pub if_match: Option<String>,
    pub if_none_match: Option<String>,
    pub size_bytes: Option<u64>,
    pub modified_unix: Option<u64>,
    pub bypass_governance: bool,
}

impl Condition {
    pub(crate) fn holds(&self, object: &Object) -> bool {
        let matches = |etag: &String| etag == "*" || *etag == object.description.etag;
        self.if_match.as_ref().is_none_or(matches)
            && !self.if_none_match.as_ref().is_some_and(matches)
            && self.size_bytes.is_none_or(|size| size == object.size_bytes)
            && self.modified_unix.is_none_or(|time| time == object.modified_ms / 1000)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub version: VersionId,
    pub modified_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Deleted {
    /// The version that was asked for, or the marker that was added.
    pub version: Option<VersionId>,
    /// That version is or was a marker.
    pub is_marker: bool,
    /// There was something to delete.
    pub existed: bool,
}
