//! A stream carries one snapshot, whole or as its difference from another. No I/O.
//!
//! It is a [`Header`] and then [`Batch`]es, each in a frame of its own. A batch says at which
//! [`Position`] it starts and ends, and the last one ends at [`Position::End`]. So a frame that is missing,
//! out of order or from another stream is noticed, and a stream can start again at any position.

mod frame;
mod position;

pub use frame::{Frame, HEAD_BYTES, MAGIC, MOST_FRAME_BYTES, frame_bytes, split_frames};
pub use position::Position;

use bytes::Bytes;
use prost::Message;
use varve_io::{Result, fail};

pub const BLOCK_BYTES: usize = 4096;

/// What a stream holds. A snapshot's `stamp` names its contents in every cluster.
#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(string, tag = "2")]
    pub dataset: String,
    #[prost(string, tag = "3")]
    pub snapshot: String,
    #[prost(fixed64, tag = "4")]
    pub stamp: u64,
    /// Of the snapshot that the receiver must have, unless the stream is full.
    #[prost(fixed64, optional, tag = "5")]
    pub base: Option<u64>,
    #[prost(string, tag = "6")]
    pub base_name: String,
    #[prost(uint64, tag = "7")]
    pub created_unix: u64,
    #[prost(uint64, tag = "8")]
    pub size_bytes: u64,
    /// The snapshot's count of files or objects, and of their bytes.
    #[prost(sint64, tag = "9")]
    pub items: i64,
    #[prost(sint64, tag = "10")]
    pub item_bytes: i64,
    /// These two are the kind's own.
    #[prost(bytes = "vec", tag = "11")]
    pub traits: Vec<u8>,
    #[prost(bytes = "vec", tag = "12")]
    pub settings: Vec<u8>,
}

impl Header {
    /// The same for all streams that make the same snapshot from the same base.
    pub fn id(&self) -> u64 {
        varve_io::mix(varve_io::mix(self.stamp, 1), self.base.unwrap_or(0))
    }
}

/// Consecutive blocks of one object. Without data they are a hole.
#[derive(Clone, PartialEq, Message)]
pub struct Extent {
    #[prost(uint64, tag = "1")]
    pub object: u64,
    #[prost(uint64, tag = "2")]
    pub block: u64,
    #[prost(uint64, tag = "3")]
    pub blocks: u64,
    #[prost(bytes = "bytes", tag = "4")]
    pub data: Bytes,
}

/// Without a value, the row is removed.
#[derive(Clone, PartialEq, Message)]
pub struct Row {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
}

/// All that differs between two positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    /// See [`Header::id`].
    pub stream: u64,
    pub start: Position,
    pub end: Position,
    pub extents: Vec<Extent>,
    pub rows: Vec<Row>,
}

impl Batch {
    pub fn data_bytes(&self) -> u64 {
        let rows = self.rows.iter().map(|row| row.key.len() + row.value.as_ref().map_or(0, Bytes::len));
        self.extents.iter().map(|extent| extent.data.len()).chain(rows).sum::<usize>() as u64
    }

    /// Whether it still has to be applied by a receiver that has all of `stream` before `reached`.
    pub fn continues(&self, stream: u64, reached: &Position) -> Result<bool> {
        if self.stream != stream {
            fail!(Invalid, "the stream is damaged: it has a part of another stream");
        }
        if self.start > *reached {
            fail!(
                Invalid,
                "the stream lacks a part: it goes on at {}, and what has arrived ends at {reached}",
                self.start
            );
        }
        Ok(self.end > *reached)
    }
}
