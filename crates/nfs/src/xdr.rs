//! XDR (RFC 4506). No I/O.
//!
//! Invariants: a reader allocates nothing, and takes no length on trust. A writer never copies the
//! payloads that it is given, and is a whole number of words long between calls.

use bytes::Bytes;
use varve_io::Payload;

/// The bytes are not what the protocol allows there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

pub type Parsed<T> = Result<T, Malformed>;

/// What `bytes` of opaque data take with their padding, but without their length.
pub const fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(4)
}

/// Cloning one copies no bytes.
#[derive(Clone, Debug, Default)]
pub struct Reader {
    bytes: Bytes,
    at: usize,
}

impl Reader {
    pub fn new(bytes: Bytes) -> Self {
        Self { bytes, at: 0 }
    }

    /// What has not been read.
    pub fn rest(&self) -> &[u8] {
        &self.bytes[self.at..]
    }

    pub fn position(&self) -> usize {
        self.at
    }

    /// What has been read since [`Self::position`] gave `start`.
    pub fn since(&self, start: usize) -> &[u8] {
        &self.bytes[start..self.at]
    }

    /// Opaque data of fixed length.
    pub fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let start = self.skip(N)?;
        self.bytes[start..].first_chunk().copied().ok_or(Malformed)
    }

    pub fn u32(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Parsed<u64> {
        self.fixed().map(u64::from_be_bytes)
    }

    pub fn bool(&mut self) -> Parsed<bool> {
        Ok(self.count(1)? == 1)
    }

    /// The length of an array or a string, or the value of an enumeration, if it is at most `most`.
    pub fn count(&mut self, most: usize) -> Parsed<usize> {
        Some(self.u32()? as usize).filter(|&count| count <= most).ok_or(Malformed)
    }

    pub fn optional<T>(&mut self, read: fn(&mut Self) -> Parsed<T>) -> Parsed<Option<T>> {
        self.bool()?.then(|| read(self)).transpose()
    }

    /// A string, or opaque data of at most `most` bytes. It keeps the whole request in memory, so
    /// copy what is to outlive the reply.
    pub fn opaque(&mut self, most: usize) -> Parsed<Bytes> {
        let length = self.count(most)?;
        let start = self.skip(length)?;
        Ok(self.bytes.slice(start..start + length))
    }

    /// As [`Self::opaque`], but borrowed.
    pub fn slice(&mut self, most: usize) -> Parsed<&[u8]> {
        let length = self.count(most)?;
        let start = self.skip(length)?;
        Ok(&self.bytes[start..start + length])
    }

    /// Passes `length` bytes and their padding, and says where they start.
    fn skip(&mut self, length: usize) -> Parsed<usize> {
        let (start, left) = (self.at, self.bytes.len() - self.at);
        if length > left || padded(length) > left {
            return Err(Malformed);
        }
        self.at += padded(length);
        Ok(start)
    }
}

/// A place in a [`Writer`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    own_bytes: usize,
    carried: usize,
    carried_bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Writer {
    own: Vec<u8>,
    /// Each part, and how many of the writer's own bytes come before it.
    carried: Vec<(usize, Bytes)>,
    carried_bytes: usize,
}

impl Writer {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { own: Vec::with_capacity(bytes), ..Self::default() }
    }

    /// With the payloads.
    pub fn len(&self) -> usize {
        self.own.len() + self.carried_bytes
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.own.reserve(bytes);
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.own.extend_from_slice(&value.to_be_bytes());
        self
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.own.extend_from_slice(&value.to_be_bytes());
        self
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    /// Opaque data of fixed length, or what is XDR already.
    pub fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.own.extend_from_slice(bytes);
        self.pad(bytes.len())
    }

    /// A string, or opaque data with its length.
    pub fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32).fixed(bytes)
    }

    /// As [`Self::opaque`], without a copy.
    pub fn payload(&mut self, payload: Payload) -> &mut Self {
        let length: usize = payload.iter().map(Bytes::len).sum();
        self.u32(length as u32);
        let at = self.own.len();
        self.carried.extend(payload.into_iter().map(|part| (at, part)));
        self.carried_bytes += length;
        self.pad(length)
    }

    fn pad(&mut self, length: usize) -> &mut Self {
        self.own.extend_from_slice(&[0; 3][..padded(length) - length]);
        self
    }

    /// Where the next thing will go.
    pub fn mark(&self) -> Mark {
        Mark { own_bytes: self.own.len(), carried: self.carried.len(), carried_bytes: self.carried_bytes }
    }

    /// Writes a word that [`Self::patch`] fills in later.
    pub fn blank(&mut self) -> Mark {
        let mark = self.mark();
        self.u32(0);
        mark
    }

    /// Replaces the word that was written at `mark`.
    pub fn patch(&mut self, mark: Mark, value: u32) {
        self.own[mark.own_bytes..][..4].copy_from_slice(&value.to_be_bytes());
    }

    /// Takes back all that was written from `mark` on.
    pub fn truncate(&mut self, mark: Mark) {
        self.own.truncate(mark.own_bytes);
        self.carried.truncate(mark.carried);
        self.carried_bytes = mark.carried_bytes;
    }

    pub fn len_since(&self, mark: Mark) -> usize {
        self.len() - mark.own_bytes - mark.carried_bytes
    }

    /// A copy of all that was written from `mark` on, payloads too.
    pub fn copy_since(&self, mark: Mark) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.len_since(mark));
        let mut at = mark.own_bytes;
        for (before, part) in &self.carried[mark.carried..] {
            copy.extend_from_slice(&self.own[at..*before]);
            copy.extend_from_slice(part);
            at = *before;
        }
        copy.extend_from_slice(&self.own[at..]);
        copy
    }

    /// Gives the contents in order, in parts that are not empty.
    pub fn into_parts(self, mut take: impl FnMut(Bytes)) {
        let (mut own, mut at) = (Bytes::from(self.own), 0);
        for (before, part) in self.carried {
            if before > at {
                take(own.split_to(before - at));
                at = before;
            }
            if !part.is_empty() {
                take(part);
            }
        }
        if !own.is_empty() {
            take(own);
        }
    }
}
