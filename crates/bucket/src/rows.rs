//! A bucket's rows, and their keys. No I/O.
//!
//! An object's data is a *blob*: one object of the store, whose number is never used again. Blob
//! zero holds nothing. Invariant: every block of a bucket is named by exactly one version, part,
//! draft or trash row, and is zeroed in the transaction that removes that row.
//!
//! | Key | Value |
//! |---|---|
//! | `d` blob, first block | A [`DraftRow`]: blocks that are being written |
//! | `e` time, name | Nothing. The newest version of the name is to be deleted then |
//! | `i` | A [`Number`] above all the blobs and sequences that have been given out |
//! | `l` blob | The [`PartList`] of an object that was uploaded in parts |
//! | `o` name, 0 | The newest version, an `Object` |
//! | `o` name, 0, inverted sequence | An older version |
//! | `p` blob, number | A `Part` of an upload |
//! | `t` blob | The [`Number`] of blocks of a deleted object that is still being read |
//! | `u` name, 0, blob | An upload, as an `Object` |

use crate::object::Part;
use serde::{Deserialize, Serialize};

pub const DRAFTS: u8 = b'd';
pub const EXPIRIES: u8 = b'e';
pub const LAST_ID: &[u8] = b"i";
pub const VERSIONS: u8 = b'o';
pub const TRASH: u8 = b't';
pub const UPLOADS: u8 = b'u';

/// Blocks of a blob, from the first on, that a gateway may fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Draft {
    pub blob: u64,
    pub first_block: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct DraftRow {
    #[prost(uint64, tag = "1")]
    pub blocks: u64,
    /// Of the session that began it.
    #[prost(fixed64, tag = "2")]
    pub caller: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Number {
    #[prost(uint64, tag = "1")]
    pub value: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PartList {
    #[prost(message, repeated, tag = "1")]
    pub parts: Vec<Part>,
}

fn numbered(table: u8, number: u64, rest: &[u8]) -> Vec<u8> {
    [&[table], &number.to_be_bytes()[..], rest].concat()
}

/// The number after the table's letter, and what follows it.
pub fn number_of(key: &[u8]) -> (u64, &[u8]) {
    let (number, rest) = key[1..].split_first_chunk().expect("the table's keys start with a number");
    (u64::from_be_bytes(*number), rest)
}

pub fn named(table: u8, name: &str, rest: &[u8]) -> Vec<u8> {
    [&[table], name.as_bytes(), &[0], rest].concat()
}

/// The name in a key of versions or uploads, and whether nothing follows it.
pub fn name_of(key: &[u8]) -> (&str, bool) {
    let length = key[1..].iter().position(|byte| *byte == 0).expect("a name ends with zero");
    (str::from_utf8(&key[1..=length]).expect("names are text"), key.len() == length + 2)
}

/// The least key above all that start with `prefix`.
pub fn beyond(prefix: &[u8]) -> Vec<u8> {
    let last = prefix.iter().rposition(|byte| *byte < u8::MAX).expect("a key starts with a letter");
    [&prefix[..last], &[prefix[last] + 1]].concat()
}

pub fn newest(name: &str) -> Vec<u8> {
    named(VERSIONS, name, &[])
}

pub fn older(name: &str, sequence: u64) -> Vec<u8> {
    named(VERSIONS, name, &(!sequence).to_be_bytes())
}

pub fn upload(name: &str, blob: u64) -> Vec<u8> {
    named(UPLOADS, name, &blob.to_be_bytes())
}

pub fn expiry(at_unix: u64, name: &str) -> Vec<u8> {
    numbered(EXPIRIES, at_unix, name.as_bytes())
}

pub fn part_list(blob: u64) -> Vec<u8> {
    numbered(b'l', blob, &[])
}

pub fn parts_of(blob: u64) -> Vec<u8> {
    numbered(b'p', blob, &[])
}

pub fn part(blob: u64, number: u32) -> Vec<u8> {
    numbered(b'p', blob, &number.to_be_bytes())
}

pub fn trash(blob: u64) -> Vec<u8> {
    numbered(TRASH, blob, &[])
}

pub fn drafts_of(blob: u64) -> Vec<u8> {
    numbered(DRAFTS, blob, &[])
}

impl Draft {
    pub fn key(self) -> Vec<u8> {
        numbered(DRAFTS, self.blob, &self.first_block.to_be_bytes())
    }

    pub fn of(key: &[u8]) -> Self {
        let (blob, rest) = number_of(key);
        Self {
            blob,
            first_block: u64::from_be_bytes(rest.try_into().expect("a draft's key has two numbers")),
        }
    }
}
