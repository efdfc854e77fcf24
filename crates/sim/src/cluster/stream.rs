//! A connection: a pipe each way, whose unit is one write call.
//!
//! Locks are taken in this order: the fabric, then pipes.

use super::network::Network;
use crate::lock;
use bytes::Bytes;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};
use varve_cluster::NodeId;

pub enum Chunk {
    Data(Bytes),
    Close,
    Reset,
}

pub type Shared = Arc<Mutex<Pipe>>;

pub struct Pipe {
    /// Each is a node, and which of its processes.
    pub from: (NodeId, u64),
    pub to: (NodeId, u64),
    /// Its reader is gone.
    pub abandoned: bool,
    /// Each with when it arrives, unless a cut holds it up. None passes another.
    chunks: VecDeque<(Chunk, Option<Instant>)>,
    reader: Option<Waker>,
}

impl Pipe {
    pub fn shared(from: (NodeId, u64), to: (NodeId, u64)) -> Shared {
        Arc::new(Mutex::new(Self { from, to, abandoned: false, chunks: VecDeque::new(), reader: None }))
    }

    pub fn push(&mut self, chunk: Chunk, due: Option<Instant>) {
        self.chunks.push_back((chunk, due));
        if self.chunks.len() == 1 {
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    pub fn is_held(&self) -> bool {
        self.chunks.back().is_some_and(|(_, due)| due.is_none())
    }

    pub fn release(&mut self, at: Instant) {
        self.chunks.iter_mut().for_each(|(_, due)| _ = due.get_or_insert(at));
        self.reader.take().into_iter().for_each(Waker::wake);
    }
}

pub struct End {
    network: Network,
    sends: Shared,
    receives: Shared,
    arrival: Pin<Box<Sleep>>,
}

impl End {
    pub fn new(network: Network, sends: Shared, receives: Shared) -> Self {
        Self { network, sends, receives, arrival: Box::pin(sleep_until(Instant::now())) }
    }
}

impl AsyncRead for End {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let (mut pipe, before) = (lock(&this.receives), out.filled().len());
        while out.remaining() > 0 {
            let idle = out.filled().len() == before;
            match pipe.chunks.front_mut() {
                Some((chunk, Some(due))) if *due <= Instant::now() => match chunk {
                    Chunk::Data(bytes) => {
                        out.put_slice(&bytes.split_to(bytes.len().min(out.remaining())));
                        if bytes.is_empty() {
                            pipe.chunks.pop_front();
                        }
                    }
                    Chunk::Reset if idle => return Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
                    Chunk::Reset | Chunk::Close => break,
                },
                _ if !idle => break,
                Some((_, Some(due))) => {
                    this.arrival.as_mut().reset(*due);
                    ready!(this.arrival.as_mut().poll(context));
                }
                _ => {
                    pipe.reader = Some(context.waker().clone());
                    return Poll::Pending;
                }
            }
        }
        let sender = pipe.from;
        drop(pipe);
        if out.filled().len() > before {
            lock(&this.network.0).hear(sender);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for End {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let length = parts.iter().map(|part| part.len()).sum();
        if length > 0 {
            let mut bytes = Vec::with_capacity(length);
            parts.iter().for_each(|part| bytes.extend_from_slice(part));
            lock(&self.network.0).send(&mut lock(&self.sends), &mut lock(&self.receives), bytes);
        }
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        lock(&self.network.0).close(&mut lock(&self.sends));
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.network.0).close(&mut lock(&self.sends));
        let mut pipe = lock(&self.receives);
        pipe.abandoned = true;
        pipe.chunks.clear();
    }
}
