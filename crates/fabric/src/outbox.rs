//! Messages on their way to an initiator.
//!
//! Invariants: they go out in order, as many in one system call as are ready, and their data is never
//! copied. A charge is given back when all that was queued before it has been sent.

use crate::{Charge, in_time};
use bytes::Bytes;
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::AsyncWrite;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::Notify;
use varve_io::Payload;

const MAX_SLICES: usize = 256;
/// With more parts than this unsent, no further message is read.
const CROWDED_PARTS: usize = 512;

/// A header, padding or a digest.
pub type Head = SmallVec<[u8; 56]>;

enum Part {
    Head(Head),
    Data(Bytes),
    Charge(#[expect(dead_code, reason = "it is only held")] Charge),
}

impl Part {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Head(head) => head,
            Self::Data(data) => data,
            Self::Charge(_) => &[],
        }
    }
}

#[derive(Default)]
pub struct Outbox {
    queue: RefCell<VecDeque<Part>>,
    /// Of the first part.
    sent_bytes: Cell<usize>,
    is_closed: Cell<bool>,
    filled: Notify,
    drained: Notify,
}

/// Cuts up to `length` bytes off the front of `data`.
pub fn slices(data: &mut VecDeque<Bytes>, mut length: usize) -> Payload {
    let mut front = Payload::new();
    while let Some(part) = data.front_mut().filter(|_| length > 0) {
        let part =
            if part.len() > length { part.split_to(length) } else { data.pop_front().expect("it is there") };
        length -= part.len();
        front.push(part);
    }
    front
}

impl Outbox {
    fn push(&self, part: Part) {
        let mut queue = self.queue.borrow_mut();
        if !self.is_closed.get() {
            queue.push_back(part);
            if queue.len() == 1 {
                self.filled.notify_one();
            }
        }
    }

    pub fn head(&self, head: Head) {
        self.push(Part::Head(head));
    }

    pub fn data(&self, data: Payload) {
        data.into_iter().for_each(|data| self.push(Part::Data(data)));
    }

    pub fn release_after(&self, charge: Charge) {
        self.push(Part::Charge(charge));
    }

    /// Waits while the initiator is far behind in taking replies.
    pub async fn room(&self) {
        self.down_to(CROWDED_PARTS).await;
    }

    pub(crate) async fn down_to(&self, parts: usize) {
        while self.queue.borrow().len() > parts {
            self.drained.notified().await;
        }
    }

    /// What is queued still goes out.
    pub(crate) fn seal(&self) {
        self.is_closed.set(true);
    }

    pub(crate) fn close(&self) {
        self.seal();
        self.queue.take();
        self.drained.notify_waiters();
    }

    /// Sends until that fails.
    pub(crate) async fn pump(&self, sink: &mut OwnedWriteHalf) -> io::Error {
        loop {
            if self.queue.borrow().is_empty() {
                self.filled.notified().await;
            } else if let Err(error) = in_time(poll_fn(|cx| self.poll_send(cx, sink))).await {
                return error;
            }
        }
    }

    fn poll_send(&self, cx: &mut Context, sink: &mut OwnedWriteHalf) -> Poll<io::Result<()>> {
        let (mut queue, mut sent_bytes) = (self.queue.borrow_mut(), self.sent_bytes.get());
        let parts = queue.iter().map(Part::bytes).filter(|part| !part.is_empty()).take(MAX_SLICES);
        let mut slices: SmallVec<[_; MAX_SLICES]> = parts.map(IoSlice::new).collect();
        if let Some(first) = slices.first_mut() {
            first.advance(sent_bytes);
            sent_bytes += ready!(Pin::new(sink).poll_write_vectored(cx, &slices))?;
        }
        drop(slices);
        while let Some(left) = queue.front().and_then(|part| sent_bytes.checked_sub(part.bytes().len())) {
            queue.pop_front();
            sent_bytes = left;
        }
        self.sent_bytes.set(sent_bytes);
        self.drained.notify_waiters();
        Poll::Ready(Ok(()))
    }
}
