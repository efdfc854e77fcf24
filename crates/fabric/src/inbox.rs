//! A connection's bytes, read many messages at a time.

use crate::in_time;
use bytes::{Buf, BufMut, BytesMut};
use std::io;
use tokio::io::AsyncReadExt;
use tokio::net::tcp::OwnedReadHalf;

const BUFFER_BYTES: usize = 68 << 10;

pub struct Inbox {
    pub(crate) source: OwnedReadHalf,
    pub(crate) buffer: BytesMut,
}

fn some(count: usize) -> io::Result<()> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

impl Inbox {
    async fn fill(&mut self) -> io::Result<()> {
        if !self.buffer.try_reclaim(BUFFER_BYTES - self.buffer.len()) {
            self.buffer.reserve(BUFFER_BYTES - self.buffer.len());
        }
        some(self.source.read_buf(&mut self.buffer).await?)
    }

    /// The start of a message, for which it waits however long.
    pub async fn start<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        if self.buffer.is_empty() {
            self.fill().await?;
        }
        self.array().await
    }

    pub async fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.gather(N).await?;
        self.buffer.copy_to_slice(&mut array);
        Ok(array)
    }

    async fn gather(&mut self, length: usize) -> io::Result<()> {
        if self.buffer.len() >= length {
            return Ok(());
        }
        let fill = async {
            while self.buffer.len() < length {
                self.fill().await?;
            }
            Ok(())
        };
        Box::pin(in_time(fill)).await
    }

    pub async fn bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut data = Vec::with_capacity(length);
        self.append(&mut data, length).await.map(|()| data)
    }

    /// What is long goes from the socket straight to `data`.
    pub async fn append(&mut self, data: &mut Vec<u8>, length: usize) -> io::Result<()> {
        if length <= BUFFER_BYTES / 4 {
            self.gather(length).await?;
        }
        let (end, at_hand) = (data.len() + length, self.buffer.len().min(length));
        data.extend_from_slice(&self.buffer[..at_hand]);
        self.buffer.advance(at_hand);
        if at_hand == length {
            return Ok(());
        }
        data.reserve_exact(length - at_hand);
        let rest = async {
            while let left @ 1.. = end - data.len() {
                some(self.source.read_buf(&mut (&mut *data).limit(left)).await?)?;
            }
            Ok(())
        };
        Box::pin(in_time(rest)).await
    }

    pub async fn skip(&mut self, mut length: usize) -> io::Result<()> {
        while length > 0 {
            let step = length.min(BUFFER_BYTES / 4);
            self.gather(step).await?;
            self.buffer.advance(step);
            length -= step;
        }
        Ok(())
    }

    /// The peer has hung up, although what it sent before may still be unread.
    pub(crate) fn is_abandoned(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut socket = [PollFd::new(self.source.as_ref(), PollFlags::RDHUP)];
        poll(&mut socket, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}
