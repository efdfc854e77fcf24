//! Requests and replies as bytes. No I/O.
//!
//! A message is a small body in postcard's encoding, and data that travels beside it uncopied.

use bytes::Bytes;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::cell::RefCell;
use varve_io::Payload;

/// Each lane has links and a memory budget of its own. A call may wait only for calls of a later
/// lane, so a full one never holds up what would empty it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    Control,
    /// Writes to stores, which may wait long for room.
    Write,
    Store,
    Drive,
}

pub trait Request: Serialize + DeserializeOwned + 'static {
    /// Unique over all crates: `pool` has 100 to 199, `client` 200 to 299, `node` 300 to 399,
    /// `volume` and `dataset` 400 to 499, `bucket` 500 to 599, `share` 600 to 649,
    /// and `link` 650 to 699.
    const METHOD: u16;
    const LANE: Lane;
    type Reply: Serialize + DeserializeOwned + 'static;

    /// About how much data the reply holds.
    fn reply_bytes(&self) -> usize {
        0
    }
}

/// Data inside a request or a reply. It arrives in one part.
#[derive(Clone, Debug, Default)]
pub struct Attached(pub Payload);

impl From<Bytes> for Attached {
    fn from(bytes: Bytes) -> Self {
        Self([bytes].into())
    }
}

impl Attached {
    pub fn into_bytes(mut self) -> Bytes {
        if self.0.len() == 1 { self.0.remove(0) } else { self.0.concat().into() }
    }
}

// Serde has no way to pass these down. They are empty between calls of `encode` and `decode`.
thread_local! {
    static LEAVING: RefCell<Vec<Bytes>> = const { RefCell::new(Vec::new()) };
    static ARRIVING: RefCell<Bytes> = const { RefCell::new(Bytes::new()) };
}

impl Serialize for Attached {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        LEAVING.with_borrow_mut(|parts| parts.extend(self.0.iter().filter(|part| !part.is_empty()).cloned()));
        out.serialize_u64(self.0.iter().map(|part| part.len() as u64).sum())
    }
}

impl<'a> Deserialize<'a> for Attached {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        let length = u64::deserialize(input)?;
        ARRIVING
            .with_borrow_mut(|data| {
                (length <= data.len() as u64).then(|| data.split_to(length as usize).into())
            })
            .ok_or_else(|| D::Error::custom("its data is short"))
    }
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub body: Bytes,
    pub data: Bytes,
}

impl Message {
    pub fn decode<T: DeserializeOwned>(self) -> Option<T> {
        ARRIVING.set(self.data);
        let value = postcard::from_bytes(&self.body).ok();
        ARRIVING.take();
        value
    }
}

/// Appends the body to `body`, and lends the data to `take`.
pub fn encode<T>(
    value: &impl Serialize,
    body: &mut Vec<u8>,
    take: impl FnOnce(&[u8], &mut Vec<Bytes>) -> T,
) -> T {
    *body = postcard::to_extend(value, std::mem::take(body)).expect("every message has an encoding");
    LEAVING.with_borrow_mut(|parts| {
        let taken = take(body, parts);
        parts.clear();
        taken
    })
}
