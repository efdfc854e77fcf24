//! An NBD client with many requests in flight on one connection.
//!
//! It sends each request, and takes each reply, with system calls of its own, as fio, QEMU and the
//! kernel do. Batching them would wake the server less often than real clients wake it.

use super::target::{Moved, Target};
use crate::noise::{Random, check_read};
use crate::workload::Operation;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use varve_io::{Result, entropy, error};

const GREETING: &[u8; 16] = b"NBDMAGICIHAVEOPT";
const FIXED_NEWSTYLE: u32 = 1;
const OPTION_GO: u32 = 7;
const OPTION_ACK: u32 = 1;
const OPTION_ERROR: u32 = 1 << 31;
const MOST_OPTION_BYTES: u32 = 16 << 10;
const REQUEST_MAGIC: u32 = 0x2560_9513;
pub(super) const REPLY_MAGIC: u32 = 0x6744_6698;
pub(super) const REQUEST_BYTES: usize = 28;
pub(super) const REPLY_BYTES: usize = 16;

/// Reads and writes share the buffers, one at a time, so memory does not grow with the depth.
pub struct Pipeline {
    stream: TcpStream,
    item_bytes: u32,
    random: Random,
    /// By slot, which is also the request's cookie.
    in_flight: Vec<Option<Operation>>,
    unsent: VecDeque<(usize, Operation)>,
    request: Vec<u8>,
    sending: std::ops::Range<usize>,
    reply: Vec<u8>,
    received: usize,
}

pub async fn connect(address: SocketAddr, export: &str, item_bytes: u32) -> Result<Box<dyn Target>> {
    let open = async {
        let mut stream = TcpStream::connect(address).await?;
        negotiate(&mut stream, export).await?;
        Pipeline::over(stream, item_bytes)
    };
    open.await.map_err(|cause| error!(Unavailable, "cannot open nbd://{address}/{export}: {cause}"))
}

async fn negotiate(stream: &mut TcpStream, export: &str) -> io::Result<()> {
    let mut greeting = [0; 18];
    stream.read_exact(&mut greeting).await?;
    if !greeting.starts_with(GREETING) {
        return Err(io::Error::other("what answers there does not speak NBD"));
    }
    let name_bytes = export.len() as u32;
    let [flags, go, length, name_length] =
        [FIXED_NEWSTYLE, OPTION_GO, name_bytes + 6, name_bytes].map(u32::to_be_bytes);
    let parts = [&flags[..], &GREETING[8..], &go, &length, &name_length, export.as_bytes(), &[0; 2]];
    stream.write_all(&parts.concat()).await?;
    loop {
        stream.read_exact(&mut [0; 12]).await?;
        let (kind, length) = (stream.read_u32().await?, stream.read_u32().await?);
        if length > MOST_OPTION_BYTES {
            return Err(io::Error::other("its answer is too long"));
        }
        let mut data = vec![0; length as usize];
        stream.read_exact(&mut data).await?;
        match kind {
            OPTION_ACK => return Ok(()),
            OPTION_ERROR.. => return Err(io::Error::other(String::from_utf8_lossy(&data))),
            _ => {}
        }
    }
}

impl Pipeline {
    /// The handshake is over.
    pub(super) fn over(stream: TcpStream, item_bytes: u32) -> io::Result<Box<dyn Target>> {
        stream.set_nodelay(true)?;
        Ok(Box::new(Self {
            stream,
            item_bytes,
            random: Random::new(entropy()),
            in_flight: Vec::new(),
            unsent: VecDeque::new(),
            request: Vec::new(),
            sending: 0..0,
            reply: Vec::new(),
            received: 0,
        }))
    }

    fn compose(&mut self, slot: usize, Operation { verb, item, items }: Operation) {
        let length = items * self.item_bytes;
        self.sending = 0..REQUEST_BYTES + if verb.is_write() { length as usize } else { 0 };
        grow(&mut self.request, self.sending.end);
        let (head, data) = self.request[self.sending.clone()].split_at_mut(REQUEST_BYTES);
        head[..4].copy_from_slice(&REQUEST_MAGIC.to_be_bytes());
        head[4..8].copy_from_slice(&u32::from(verb.is_write()).to_be_bytes());
        head[8..16].copy_from_slice(&(slot as u64).to_be_bytes());
        head[16..24].copy_from_slice(&(item * u64::from(self.item_bytes)).to_be_bytes());
        head[24..].copy_from_slice(&length.to_be_bytes());
        self.random.fill(data);
    }

    fn poll_send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            while !self.sending.is_empty() {
                let rest = &self.request[self.sending.clone()];
                self.sending.start += ready!(Pin::new(&mut self.stream).poll_write(context, rest))?;
            }
            let Some((slot, operation)) = self.unsent.pop_front() else { return Poll::Ready(Ok(())) };
            self.compose(slot, operation);
        }
    }

    /// Receives until the reply has `length` bytes.
    fn poll_fill(&mut self, context: &mut Context, length: usize) -> Poll<io::Result<()>> {
        grow(&mut self.reply, length);
        while self.received < length {
            let mut room = ReadBuf::new(&mut self.reply[self.received..length]);
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut room))?;
            match room.filled().len() {
                0 => return Poll::Ready(Err(io::Error::other("the other end has closed it"))),
                more => self.received += more,
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_reply(&mut self, context: &mut Context) -> Poll<io::Result<(usize, Moved)>> {
        ready!(self.poll_fill(context, REPLY_BYTES))?;
        let head = u128::from_be_bytes(*self.reply.first_chunk().expect("it has been filled"));
        let (magic, code, slot) = ((head >> 96) as u32, (head >> 64) as i32, head as usize);
        let (REPLY_MAGIC, Some(&Some(operation))) = (magic, self.in_flight.get(slot)) else {
            return Poll::Ready(Err(io::Error::other("a reply answers no request")));
        };
        let length = operation.items * self.item_bytes;
        let outcome = if code != 0 {
            // NBD's codes are Linux's.
            Err(io::Error::from_raw_os_error(code).to_string())
        } else if operation.verb.is_write() {
            Ok(())
        } else {
            ready!(self.poll_fill(context, REPLY_BYTES + length as usize))?;
            check_read(&self.reply[REPLY_BYTES..])
        };
        (self.received, self.in_flight[slot]) = (0, None);
        Poll::Ready(Ok((slot, outcome.map(|()| length.into()))))
    }
}

fn grow<T: Clone + Default>(list: &mut Vec<T>, length: usize) {
    if list.len() < length {
        list.resize(length, T::default());
    }
}

impl Target for Pipeline {
    fn start(&mut self, slot: usize, operation: Operation) {
        grow(&mut self.in_flight, slot + 1);
        self.in_flight[slot] = Some(operation);
        self.unsent.push_back((slot, operation));
    }

    fn poll_end(&mut self, context: &mut Context) -> Poll<Result<(usize, Moved), String>> {
        let lost = |cause| format!("the connection is lost: {cause}");
        // Replies are taken while a request waits for room, or both ends could wait for ever.
        let _ = self.poll_send(context).map_err(lost)?;
        self.poll_reply(context).map_err(lost)
    }
}
