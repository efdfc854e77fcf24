//! Cutting the client's byte stream into headers and payloads.
//!
//! Invariants: only a payload that one `recv` did not bring whole gets a buffer of its own, and only
//! its start is copied there. Reads for small requests ask for more than is expected, because a short
//! read tells tokio that the socket is empty, which saves a system call that would find nothing.

use std::cell::RefCell;
use std::io;
use std::mem;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::arena::Arenas;
use crate::request::HEADER_BYTES;

/// After a write this long the next is likely long too, so its header is read alone, and all its
/// payload lands in its own buffer.
const LARGE_WRITE_BYTES: usize = 128 << 10;
/// What a connection reads in one turn before the core's other tasks get theirs.
const TURN_BYTES: usize = 1 << 20;

pub(crate) struct Inbox<'a> {
    arenas: &'a RefCell<Arenas>,
    /// The start of the next header, if it came apart from the rest. It precedes `unparsed`.
    header: [u8; HEADER_BYTES],
    header_bytes: usize,
    /// Received and not yet looked at: a slice of an arena.
    unparsed: Bytes,
    /// The payload being gathered.
    payload: BytesMut,
    after_large_write: bool,
    received_bytes: u64,
    turn_ends_at: u64,
}

impl<'a> Inbox<'a> {
    pub fn new(arenas: &'a RefCell<Arenas>) -> Self {
        Self {
            arenas,
            header: [0; HEADER_BYTES],
            header_bytes: 0,
            unparsed: Bytes::new(),
            payload: BytesMut::new(),
            after_large_write: false,
            received_bytes: 0,
            turn_ends_at: 0,
        }
    }

    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    pub fn begin_turn(&mut self) {
        self.turn_ends_at = self.received_bytes + TURN_BYTES as u64;
    }

    /// If so, the polls return `Pending` with no wake-up to come, until the next turn begins.
    pub fn turn_is_over(&self) -> bool {
        self.received_bytes >= self.turn_ends_at
    }

    /// What has been received beyond the header that was taken last.
    pub fn unparsed(&self) -> &[u8] {
        &self.unparsed
    }

    /// Lets go of every buffer. Nothing more can be read.
    pub fn close(&mut self) {
        self.unparsed = Bytes::new();
        self.payload = BytesMut::new();
    }

    pub fn poll_header(
        &mut self,
        cx: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<[u8; HEADER_BYTES]>> {
        loop {
            let count = self.unparsed.len().min(HEADER_BYTES - self.header_bytes);
            self.header[self.header_bytes..][..count].copy_from_slice(&self.unparsed[..count]);
            self.header_bytes += count;
            self.consume(count);
            if self.header_bytes == HEADER_BYTES {
                self.header_bytes = 0;
                self.after_large_write = false;
                return Poll::Ready(Ok(self.header));
            }
            if self.turn_is_over() {
                return Poll::Pending;
            }
            let mut arenas = self.arenas.borrow_mut();
            let arena = if self.after_large_write { None } else { arenas.get() };
            let count = if let Some(arena) = arena {
                let count = ready!(poll_fill(cx, source, arena))?;
                self.unparsed = arena.split().freeze();
                count
            } else {
                let count = ready!(poll_fill(cx, source, &mut &mut self.header[self.header_bytes..]))?;
                self.header_bytes += count;
                count
            };
            self.received_bytes += count as u64;
        }
    }

    /// The `length` bytes after a header. After `Pending`, the next call must ask for the same.
    pub fn poll_payload(
        &mut self,
        cx: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
        length: usize,
    ) -> Poll<io::Result<Bytes>> {
        self.after_large_write = length >= LARGE_WRITE_BYTES;
        if self.unparsed.len() >= length {
            // Splitting off everything leaves no reference to the arena behind.
            return Poll::Ready(Ok(self.unparsed.split_to(length)));
        }
        if self.payload.capacity() == 0 {
            self.payload = BytesMut::with_capacity(length + HEADER_BYTES);
            self.payload.extend_from_slice(&mem::take(&mut self.unparsed));
        }
        while self.payload.len() < length {
            if self.turn_is_over() {
                return Poll::Pending;
            }
            let room = length + HEADER_BYTES - self.payload.len();
            self.received_bytes +=
                ready!(poll_fill(cx, source, &mut (&mut self.payload).limit(room)))? as u64;
        }
        let mut payload = mem::take(&mut self.payload);
        self.header_bytes = payload.len() - length;
        self.header[..self.header_bytes].copy_from_slice(&payload[length..]);
        payload.truncate(length);
        Poll::Ready(Ok(payload.freeze()))
    }

    /// Throws away the `left` bytes of a payload that was refused, counting down.
    pub fn poll_discard(
        &mut self,
        cx: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
        left: &mut usize,
    ) -> Poll<io::Result<()>> {
        let count = self.unparsed.len().min(*left);
        self.consume(count);
        *left -= count;
        while *left > 0 {
            if self.turn_is_over() {
                return Poll::Pending;
            }
            let mut scratch = [0; 16 << 10];
            let count = ready!(poll_fill(cx, source, &mut (&mut scratch[..]).limit(*left)))?;
            self.received_bytes += count as u64;
            *left -= count;
        }
        Poll::Ready(Ok(()))
    }

    fn consume(&mut self, count: usize) {
        if count == self.unparsed.len() {
            // Even an empty slice would pin its arena.
            self.unparsed = Bytes::new();
        } else {
            self.unparsed.advance(count);
        }
    }
}

/// Reads at least one byte into the spare room of `buffer`, without zeroing that first.
fn poll_fill(
    cx: &mut Context,
    source: &mut (impl AsyncRead + Unpin),
    buffer: &mut impl BufMut,
) -> Poll<io::Result<usize>> {
    Poll::Ready(match ready!(pin!(source.read_buf(buffer)).poll(cx))? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    })
}
