//! The parts of etcd's `rpc.proto` and `kv.proto` that Varve uses, with their field numbers.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Empty {}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Header {
    #[prost(uint64, tag = "2")]
    pub member: u64,
    #[prost(uint64, tag = "3")]
    pub revision: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub mod_revision: u64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    /// Empty for the one key.
    #[prost(bytes = "vec", tag = "2")]
    pub range_end: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub limit: u64,
    /// Zero for the newest.
    #[prost(uint64, tag = "4")]
    pub revision: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct RangeReply {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(message, repeated, tag = "2")]
    pub found: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

/// Its `result` is left at the default, which is "equal".
#[derive(Clone, PartialEq, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    pub target: i32,
    #[prost(bytes = "vec", tag = "3")]
    pub key: Vec<u8>,
    /// One of a `oneof`, so it is sent even when it is zero.
    #[prost(uint64, optional, tag = "6")]
    pub mod_revision: Option<u64>,
}

pub const TARGET_MOD_REVISION: i32 = 2;

#[derive(Clone, PartialEq, Message)]
pub struct Put {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Delete {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
}

/// Exactly one is set.
#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(message, optional, tag = "2")]
    pub put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    pub delete: Option<Delete>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TxnReply {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Compact {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    /// Answer only once the old revisions have left the file.
    #[prost(bool, tag = "2")]
    pub physical: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// Empty until the member has first started.
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub learner: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberAdd {
    #[prost(string, repeated, tag = "1")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "2")]
    pub learner: bool,
}

/// The request to remove a member, to promote it, or to make it the leader.
#[derive(Clone, PartialEq, Message)]
pub struct MemberId {
    #[prost(uint64, tag = "1")]
    pub id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberList {
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AlarmRequest {
    #[prost(int32, tag = "1")]
    pub action: i32,
    #[prost(uint64, tag = "2")]
    pub member: u64,
    #[prost(int32, tag = "3")]
    pub alarm: i32,
}

pub const ACTION_GET: i32 = 0;
pub const ACTION_DEACTIVATE: i32 = 2;
pub const ALARM_NOSPACE: i32 = 1;

#[derive(Clone, PartialEq, Message)]
pub struct Alarm {
    #[prost(uint64, tag = "1")]
    pub member: u64,
    #[prost(int32, tag = "2")]
    pub alarm: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct AlarmList {
    #[prost(message, repeated, tag = "2")]
    pub alarms: Vec<Alarm>,
}

/// What one member knows by itself, with or without a quorum.
#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(uint64, tag = "3")]
    pub size_bytes: u64,
    /// The id of its leader, or zero.
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    #[prost(uint64, tag = "7")]
    pub applied_index: u64,
    #[prost(string, repeated, tag = "8")]
    errors: Vec<String>,
    /// What would be left of `size_bytes` after defragmenting.
    #[prost(uint64, tag = "9")]
    pub used_bytes: u64,
    #[prost(bool, tag = "10")]
    pub learner: bool,
}

impl Status {
    pub fn member(&self) -> u64 {
        self.header.member
    }

    pub fn revision(&self) -> u64 {
        self.header.revision
    }

    pub fn leads(&self) -> bool {
        self.leader == self.header.member
    }

    /// etcd lists them among its errors, which unlike its `Alarm` call costs no write.
    pub fn alarms(&self) -> impl Iterator<Item = &'static str> {
        ["NOSPACE", "CORRUPT"].into_iter().filter(|alarm| self.errors.iter().any(|text| text.contains(alarm)))
    }
}
