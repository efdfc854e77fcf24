//! Messages on a stream: a header, the body, the data.
//!
//! Invariant: a message is delivered whole, unchanged, once and in order, or the stream is given up.
//! TCP's own checksum is too weak for that, and the stream may be unencrypted.

use crate::message::{self, Message};
use crate::network::Stream;
use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use tokio::io::{AsyncReadExt, AsyncWrite};
use varve_io::{Buffer, Crc32c, crc32c};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const HELLO: u16 = 1;
pub const PING: u16 = 2;
pub const PONG: u16 = 3;
pub const REPLY: u16 = 4;
/// Its body says why the link is being closed.
pub const REFUSAL: u16 = 5;

/// The limit for a body, and for data: twice the largest request of a gateway.
const MOST_BYTES: usize = 64 << 20;
const RECEIVE_BYTES: usize = 192 << 10;
const LEAST_ROOM_BYTES: usize = 16 << 10;
/// Data that lacks this much is received straight into memory that a drive can write from.
const DIRECT_BYTES: usize = 16 << 10;
/// Linux takes no more in one `writev`.
const MOST_SLICES: usize = 1024;
const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// Covers the rest of the header.
    sum: U32,
    /// Covers the body and the data.
    contents_sum: U32,
    /// Counts the messages of this direction.
    sequence: U32,
    pub method: U32,
    /// Pairs a reply with its request.
    pub call: U64,
    body_bytes: U32,
    data_bytes: U32,
}

#[derive(Default)]
pub struct Outbox {
    parts: VecDeque<Bytes>,
    /// Headers and bodies that follow `parts`.
    tail: BytesMut,
    body: Vec<u8>,
    sequence: u32,
    pub bytes: usize,
    /// TLS may still hold some.
    unflushed: bool,
    /// The task that sends.
    pub task: Option<Waker>,
}

impl Outbox {
    pub fn push(&mut self, method: u16, call: u64, value: &impl Serialize) {
        self.body.clear();
        message::encode(value, &mut self.body, |body, data| {
            let data_bytes = data.iter().map(Bytes::len).sum::<usize>();
            let mut sum = Crc32c::default();
            sum.add(body);
            data.iter().for_each(|part| sum.add(part));
            let mut header = Header {
                sum: 0.into(),
                contents_sum: sum.get().into(),
                sequence: self.sequence.into(),
                method: u32::from(method).into(),
                call: call.into(),
                body_bytes: (body.len() as u32).into(),
                data_bytes: (data_bytes as u32).into(),
            };
            header.sum = crc32c(&header.as_bytes()[4..]).into();
            if self.tail.capacity() - self.tail.len() < HEADER_BYTES + body.len() {
                self.tail.reserve(4096 + body.len());
            }
            self.tail.extend_from_slice(header.as_bytes());
            self.tail.extend_from_slice(body);
            if data_bytes > 0 {
                self.parts.push_back(self.tail.split().freeze());
                self.parts.extend(data.drain(..));
            }
            self.bytes += HEADER_BYTES + body.len() + data_bytes;
        });
        self.sequence = self.sequence.wrapping_add(1);
        self.body.shrink_to(4096);
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    /// Ready once all has been sent.
    pub fn poll_send(&mut self, context: &mut Context, stream: &mut Stream) -> Poll<io::Result<()>> {
        if !self.tail.is_empty() {
            self.parts.push_back(self.tail.split().freeze());
        }
        while !self.parts.is_empty() {
            let slices: SmallVec<[_; 128]> =
                self.parts.iter().take(MOST_SLICES).map(|part| IoSlice::new(part)).collect();
            let mut sent = ready!(Pin::new(&mut *stream).poll_write_vectored(context, &slices))?;
            drop(slices);
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            (self.unflushed, self.bytes) = (true, self.bytes - sent);
            while let Some(first) = self.parts.pop_front_if(|first| first.len() <= sent) {
                sent -= first.len();
            }
            if let Some(first) = self.parts.front_mut() {
                first.advance(sent);
            }
        }
        if self.unflushed {
            ready!(Pin::new(stream).poll_flush(context))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }
}

#[derive(Default)]
pub struct Inbox {
    buffer: BytesMut,
    /// A message whose data is still arriving.
    large: Option<(Header, Bytes, Buffer)>,
    sequence: u32,
    /// Set whenever bytes arrive.
    pub heard: bool,
}

fn broken(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

impl Inbox {
    pub fn poll_next(
        &mut self,
        context: &mut Context,
        stream: &mut Stream,
    ) -> Poll<io::Result<(Header, Message)>> {
        loop {
            if let Some((header, message)) = self.take()? {
                let mut sum = Crc32c::default();
                sum.add(&message.body);
                sum.add(&message.data);
                if sum.get() != header.contents_sum.get() {
                    return Poll::Ready(Err(broken("a message was damaged on its way")));
                }
                match header.sequence.get().wrapping_sub(self.sequence) as i32 {
                    0 => self.sequence = self.sequence.wrapping_add(1),
                    ..0 => continue,
                    _ => return Poll::Ready(Err(broken("a message was lost"))),
                }
                return Poll::Ready(Ok((header, message)));
            }
            let received = match &mut self.large {
                Some((header, _, data)) => {
                    ready!(data.poll_fill(context, Pin::new(&mut *stream), header.data_bytes.get() as usize))?
                }
                None => {
                    if self.buffer.capacity() - self.buffer.len() < LEAST_ROOM_BYTES {
                        // A link that has carried little keeps a small buffer.
                        self.buffer.reserve(if self.sequence < 64 {
                            2 * LEAST_ROOM_BYTES
                        } else {
                            RECEIVE_BYTES
                        });
                    }
                    ready!(pin!(stream.read_buf(&mut self.buffer)).poll(context))?
                }
            };
            if received == 0 {
                return Poll::Ready(Err(io::Error::other("the other end closed the connection")));
            }
            self.heard = true;
        }
    }

    fn take(&mut self) -> io::Result<Option<(Header, Message)>> {
        if self.large.is_some() {
            let whole =
                self.large.take_if(|(header, _, data)| data.len() == header.data_bytes.get() as usize);
            return Ok(whole.map(|(header, body, data)| (header, Message { body, data: data.freeze() })));
        }
        let Ok((header, rest)) = Header::read_from_prefix(&self.buffer) else { return Ok(None) };
        if header.sum.get() != crc32c(&header.as_bytes()[4..]) {
            return Err(broken("a message's header was damaged on its way"));
        }
        let (body_bytes, data_bytes) = (header.body_bytes.get() as usize, header.data_bytes.get() as usize);
        if body_bytes.max(data_bytes) > MOST_BYTES {
            return Err(broken("a message is over the limit of 64 MiB"));
        }
        let lacking = (body_bytes + data_bytes).saturating_sub(rest.len());
        if rest.len() < body_bytes || (1..DIRECT_BYTES).contains(&lacking) {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let body = self.buffer.split_to(body_bytes).freeze();
        if lacking == 0 {
            return Ok(Some((header, Message { body, data: self.buffer.split_to(data_bytes).freeze() })));
        }
        let mut data = Buffer::with_capacity(data_bytes);
        data.push(&self.buffer);
        self.buffer.clear();
        self.large = Some((header, body, data));
        Ok(None)
    }
}

#[cfg(test)]
mod tests;
