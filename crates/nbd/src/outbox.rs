//! Replies on their way to the client.
//!
//! Invariants: replies go out whole and in order, as many in one system call as are ready, and their
//! data is never copied here. A reply keeps its charge on the budget until its last byte is sent.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;
use tokio::io::AsyncWrite;

use crate::reply::Reply;

/// Linux takes no more in one `writev`.
const MAX_SLICES: usize = 1024;
/// What a connection sends in one turn before the core's other tasks get theirs.
const TURN_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Outbox {
    /// Each with its charge.
    queue: VecDeque<(Reply, u32)>,
    /// How far the first reply has been sent.
    part: usize,
    part_offset: usize,
    /// TLS may still hold bytes.
    unflushed: bool,
    sent_bytes: u64,
    freed_bytes: usize,
}

impl Outbox {
    pub fn push(&mut self, reply: Reply, charge: u32) {
        self.queue.push_back((reply, charge));
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && !self.unflushed
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// The charges of the replies that have gone since the last call.
    pub fn take_freed_bytes(&mut self) -> usize {
        mem::take(&mut self.freed_bytes)
    }

    /// Drops every reply. Nothing more can be sent.
    pub fn abandon(&mut self) {
        self.freed_bytes += self.queue.drain(..).map(|(_, charge)| charge as usize).sum::<usize>();
        self.unflushed = false;
    }

    /// Sends for one turn. `Pending` means that the client is not taking any more.
    pub fn poll_send(
        &mut self,
        cx: &mut Context,
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let turn_ends_at = self.sent_bytes + TURN_BYTES;
        while !self.queue.is_empty() {
            if self.sent_bytes >= turn_ends_at {
                return Poll::Ready(Ok(()));
            }
            let count = ready!(self.poll_write(cx, sink))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.unflushed = true;
            self.advance(count);
        }
        if self.unflushed {
            ready!(Pin::new(sink).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(&self, cx: &mut Context, sink: &mut (impl AsyncWrite + Unpin)) -> Poll<io::Result<usize>> {
        let mut slices = SmallVec::<[IoSlice; 256]>::new();
        let (mut index, mut offset) = (self.part, self.part_offset);
        'gather: for (reply, _) in &self.queue {
            while let Some(part) = reply.part(index) {
                slices.push(IoSlice::new(&part[offset..]));
                if slices.len() == MAX_SLICES {
                    break 'gather;
                }
                (index, offset) = (index + 1, 0);
            }
            index = 0;
        }
        Pin::new(sink).poll_write_vectored(cx, &slices)
    }

    fn advance(&mut self, count: usize) {
        self.sent_bytes += count as u64;
        self.part_offset += count;
        while let Some((reply, charge)) = self.queue.front() {
            match reply.part(self.part) {
                Some(part) if self.part_offset < part.len() => break,
                Some(part) => {
                    self.part_offset -= part.len();
                    self.part += 1;
                }
                None => {
                    self.freed_bytes += *charge as usize;
                    self.queue.pop_front();
                    self.part = 0;
                }
            }
        }
    }
}
