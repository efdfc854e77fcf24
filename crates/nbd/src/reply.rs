//! The bytes of a reply. No I/O.
//!
//! Invariant: a reply is one simple reply or one final chunk. Read data is complete and checked
//! before its header is made, so nothing can fail half way, and "don't fragment" always holds.

use bytes::{BufMut, Bytes};
use smallvec::smallvec;

use crate::export::{Extent, Failure, FailureKind, Payload};
use crate::options::{self, ALLOCATION_CONTEXT_ID};
use crate::request::Request;

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const CHUNK_MAGIC: u32 = 0x668e_33ef;
const CHUNK_DONE: u16 = 1;

const CHUNK_NONE: u16 = 0;
const CHUNK_DATA: u16 = 1;
const CHUNK_BLOCK_STATUS: u16 = 5;
const CHUNK_ERROR: u16 = 1 << 15 | 1;

const STATE_HOLE_AND_ZERO: u32 = 3;

/// The most extents in one reply. A client asks again for the rest.
pub(crate) const MAX_EXTENTS: usize = 8192;

/// A chunk's header, and the offset that opens a data chunk.
const MAX_HEAD_BYTES: usize = 28;

pub(crate) struct Reply {
    head: [u8; MAX_HEAD_BYTES],
    head_bytes: u8,
    body: Payload,
}

impl Reply {
    /// Success, without data.
    pub fn done(request: &Request, structured: bool) -> Self {
        if structured && request.is_read() {
            Self::chunk(request, CHUNK_NONE, &[], Payload::new())
        } else {
            Self::simple(request, 0, Payload::new())
        }
    }

    pub fn data(request: &Request, structured: bool, data: Payload) -> Self {
        assert_eq!(length_of(&data), request.length as usize, "a read returned the wrong number of bytes");
        if structured {
            Self::chunk(request, CHUNK_DATA, &request.offset.to_be_bytes(), data)
        } else {
            Self::simple(request, 0, data)
        }
    }

    /// Block status, with like neighbours joined and nothing past the request's end.
    pub fn status(request: &Request, one: bool, extents: &[Extent]) -> Self {
        let mut descriptors = Vec::new();
        let mut left = request.length;
        for run in extents.chunk_by(|a, b| a.hole == b.hole).take(if one { 1 } else { MAX_EXTENTS }) {
            let length = run.iter().map(|extent| extent.length_bytes).sum::<u64>().min(left.into()) as u32;
            if length == 0 {
                break;
            }
            left -= length;
            descriptors.put_u32(length);
            descriptors.put_u32(if run[0].hole { STATE_HOLE_AND_ZERO } else { 0 });
        }
        if descriptors.is_empty() {
            // The client must get ahead, and "data" is always a safe answer.
            descriptors.put_u32(request.length);
            descriptors.put_u32(0);
        }
        let context = ALLOCATION_CONTEXT_ID.to_be_bytes();
        Self::chunk(request, CHUNK_BLOCK_STATUS, &context, smallvec![descriptors.into()])
    }

    pub fn failed(request: &Request, structured: bool, failure: &Failure) -> Self {
        let errno: u32 = match failure.kind {
            FailureKind::Denied => 1,
            FailureKind::Unavailable => 5,
            FailureKind::Invalid => 22,
            FailureKind::NoSpace => 28,
            FailureKind::TooLarge => 75,
        };
        if !structured {
            return Self::simple(request, errno, Payload::new());
        }
        let message = options::clip(&failure.message);
        let fields = [&errno.to_be_bytes()[..], &(message.len() as u16).to_be_bytes()].concat();
        Self::chunk(request, CHUNK_ERROR, &fields, smallvec![Bytes::copy_from_slice(message)])
    }

    /// The header is part 0. `None` past the last part.
    pub fn part(&self, index: usize) -> Option<&[u8]> {
        match index.checked_sub(1) {
            None => Some(&self.head[..self.head_bytes.into()]),
            Some(index) => self.body.get(index).map(|bytes| &bytes[..]),
        }
    }

    fn simple(request: &Request, errno: u32, body: Payload) -> Self {
        Self::new(body, |head| {
            head.put_u32(SIMPLE_MAGIC);
            head.put_u32(errno);
            head.put_u64(request.cookie);
        })
    }

    fn chunk(request: &Request, kind: u16, fields: &[u8], body: Payload) -> Self {
        let length = fields.len() + length_of(&body);
        Self::new(body, |head| {
            head.put_u32(CHUNK_MAGIC);
            head.put_u16(CHUNK_DONE);
            head.put_u16(kind);
            head.put_u64(request.cookie);
            head.put_u32(length as u32);
            head.put_slice(fields);
        })
    }

    fn new(body: Payload, fill: impl FnOnce(&mut &mut [u8])) -> Self {
        let mut head = [0; MAX_HEAD_BYTES];
        let mut room = &mut head[..];
        fill(&mut room);
        let head_bytes = (MAX_HEAD_BYTES - room.len()) as u8;
        Self { head, head_bytes, body }
    }
}

fn length_of(payload: &Payload) -> usize {
    payload.iter().map(Bytes::len).sum()
}
