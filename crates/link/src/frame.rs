//! Frames on a stream: a header, a body, and data that is sent uncopied.
//!
//! Invariant: a header is checked against the limits, and shown to the receiver, before any memory
//! is taken for what follows it.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncReadExt, AsyncWrite};
use varve_io::Crc32c;
use varve_rpc::Stream;
use varve_share::MAX_IO_BYTES;

/// Of a body, of data, and of the reply that is expected.
pub const MOST_BYTES: usize = MAX_IO_BYTES as usize;
/// The call number of a frame that is only a sign of life.
pub const ALIVE: u64 = 0;
const HEADER_BYTES: usize = 24;
const RECEIVE_BYTES: usize = 32 << 10;
/// A frame that lacks this much is received straight into its own memory.
const DIRECT_BYTES: usize = 8 << 10;
/// Linux takes no more in one `writev`.
const MOST_SLICES: usize = 1024;

/// On the wire, in this order and little-endian.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Header {
    /// Pairs a reply with its request.
    pub call: u64,
    pub body_bytes: u32,
    pub data_bytes: u32,
    /// The room that a request asks for its reply.
    pub reply_bytes: u32,
    /// Of the whole frame, where nothing but TCP's weak checksum would guard it. Otherwise zero.
    sum: u32,
}

impl Header {
    fn encode(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let mut out = &mut bytes[..];
        out.put_u64_le(self.call);
        for field in [self.body_bytes, self.data_bytes, self.reply_bytes, self.sum] {
            out.put_u32_le(field);
        }
        bytes
    }

    fn decode(mut bytes: &[u8]) -> io::Result<Self> {
        let call = bytes.get_u64_le();
        let [body_bytes, data_bytes, reply_bytes, sum] = [(); 4].map(|()| bytes.get_u32_le());
        let limit = if call == ALIVE { 0 } else { MOST_BYTES };
        if body_bytes.max(data_bytes).max(reply_bytes) as usize > limit {
            return Err(malformed("a frame is over its limit"));
        }
        Ok(Self { call, body_bytes, data_bytes, reply_bytes, sum })
    }

    fn sum(self, body: &[u8], data: &[Bytes]) -> u32 {
        let mut sum = Crc32c::default();
        sum.add(&Self { sum: 0, ..self }.encode());
        sum.add(body);
        data.iter().for_each(|part| sum.add(part));
        sum.get()
    }
}

#[derive(Debug, PartialEq)]
pub struct Frame {
    pub header: Header,
    pub body: Bytes,
    pub data: Bytes,
}

pub fn malformed(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

#[derive(Default)]
pub struct Outbox {
    is_summed: bool,
    parts: VecDeque<Bytes>,
    /// Headers and bodies that follow `parts`.
    tail: BytesMut,
    /// Since the connection began.
    pub pushed_bytes: u64,
    pub sent_bytes: u64,
    /// TLS may still hold some.
    is_unflushed: bool,
}

impl Outbox {
    pub fn new(is_summed: bool) -> Self {
        Self { is_summed, ..Self::default() }
    }

    pub fn push(&mut self, call: u64, reply_bytes: u32, body: &[u8], data: &[Bytes]) {
        let data_bytes = data.iter().map(Bytes::len).sum::<usize>();
        assert!(body.len().max(data_bytes) <= MOST_BYTES);
        let mut header = Header {
            call,
            body_bytes: body.len() as u32,
            data_bytes: data_bytes as u32,
            reply_bytes,
            sum: 0,
        };
        if self.is_summed {
            header.sum = header.sum(body, data);
        }
        if self.tail.capacity() - self.tail.len() < HEADER_BYTES + body.len() {
            self.tail.reserve(4096 + body.len());
        }
        self.tail.extend_from_slice(&header.encode());
        self.tail.extend_from_slice(body);
        if data_bytes > 0 {
            self.parts.push_back(self.tail.split().freeze());
            self.parts.extend(data.iter().filter(|part| !part.is_empty()).cloned());
        }
        self.pushed_bytes += (HEADER_BYTES + body.len() + data_bytes) as u64;
    }

    pub fn is_empty(&self) -> bool {
        self.sent_bytes == self.pushed_bytes
    }

    /// Sends what the stream takes, and has the task woken when it takes more.
    pub fn send(&mut self, context: &mut Context, stream: &mut Stream) -> io::Result<()> {
        if !self.tail.is_empty() {
            self.parts.push_back(self.tail.split().freeze());
        }
        while !self.parts.is_empty() {
            let slices: SmallVec<[_; 32]> =
                self.parts.iter().take(MOST_SLICES).map(|part| IoSlice::new(part)).collect();
            let Poll::Ready(mut sent) = Pin::new(&mut *stream).poll_write_vectored(context, &slices)? else {
                return Ok(());
            };
            drop(slices);
            if sent == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            (self.is_unflushed, self.sent_bytes) = (true, self.sent_bytes + sent as u64);
            while let Some(first) = self.parts.pop_front_if(|first| first.len() <= sent) {
                sent -= first.len();
            }
            if let Some(first) = self.parts.front_mut() {
                first.advance(sent);
            }
        }
        if self.is_unflushed {
            self.is_unflushed = Pin::new(stream).poll_flush(context)?.is_pending();
        }
        Ok(())
    }
}

pub struct Inbox {
    is_summed: bool,
    buffer: BytesMut,
    header: Option<Header>,
    /// What has come of its body and data.
    contents: Vec<u8>,
    /// Set whenever bytes arrive.
    pub heard: bool,
}

impl Inbox {
    pub fn new(is_summed: bool) -> Self {
        let buffer = BytesMut::with_capacity(RECEIVE_BYTES);
        Self { is_summed, buffer, header: None, contents: Vec::new(), heard: false }
    }

    /// The same header until its frame has been taken.
    pub fn poll_header(&mut self, context: &mut Context, stream: &mut Stream) -> Poll<io::Result<Header>> {
        loop {
            if let Some(header) = self.header {
                return Poll::Ready(Ok(header));
            }
            if self.buffer.len() < HEADER_BYTES {
                ready!(self.poll_more(context, stream, 0))?;
            } else {
                self.header = Some(Header::decode(&self.buffer)?);
                self.buffer.advance(HEADER_BYTES);
            }
        }
    }

    pub fn poll_frame(&mut self, context: &mut Context, stream: &mut Stream) -> Poll<io::Result<Frame>> {
        let header = ready!(self.poll_header(context, stream))?;
        let length = (header.body_bytes + header.data_bytes) as usize;
        self.contents.reserve_exact(length - self.contents.len());
        loop {
            let buffered = self.buffer.len().min(length - self.contents.len());
            self.contents.extend_from_slice(&self.buffer[..buffered]);
            self.buffer.advance(buffered);
            match length - self.contents.len() {
                0 => break,
                lacking => ready!(self.poll_more(context, stream, lacking))?,
            }
        }
        self.header = None;
        let mut body = Bytes::from(std::mem::take(&mut self.contents));
        let data = body.split_off(header.body_bytes as usize);
        if self.is_summed && header.sum != header.sum(&body, std::slice::from_ref(&data)) {
            return Poll::Ready(Err(malformed("a frame was damaged on its way")));
        }
        Poll::Ready(Ok(Frame { header, body, data }))
    }

    fn poll_more(
        &mut self,
        context: &mut Context,
        stream: &mut Stream,
        lacking: usize,
    ) -> Poll<io::Result<()>> {
        let received = if lacking >= DIRECT_BYTES {
            ready!(pin!(stream.read_buf(&mut (&mut self.contents).limit(lacking))).poll(context))?
        } else {
            self.buffer.reserve(RECEIVE_BYTES - self.buffer.len());
            ready!(pin!(stream.read_buf(&mut self.buffer)).poll(context))?
        };
        if received == 0 {
            return Poll::Ready(Err(io::Error::other("the other end closed the connection")));
        }
        self.heard = true;
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use std::task::Waker;
    use tokio::io::{AsyncRead, ReadBuf};

    /// Gives out its bytes at most `step` at a time, and then ends.
    struct Tape {
        bytes: Bytes,
        step: usize,
    }

    impl AsyncRead for Tape {
        fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, room: &mut ReadBuf) -> Poll<io::Result<()>> {
            let count = self.step.min(self.bytes.len()).min(room.remaining());
            room.put_slice(&self.bytes.split_to(count));
            Poll::Ready(Ok(()))
        }
    }

    type Sample = (Bytes, Bytes);

    fn encoded(samples: &[Sample], is_summed: bool) -> Vec<u8> {
        let mut outbox = Outbox::new(is_summed);
        for (body, data) in samples {
            outbox.push(1, 0, body, &[data.slice(..data.len() / 2), data.slice(data.len() / 2..)]);
        }
        outbox.parts.push_back(outbox.tail.split().freeze());
        outbox.parts.make_contiguous().concat()
    }

    fn decoded(bytes: Vec<u8>, step: usize, is_summed: bool) -> (Vec<Sample>, Inbox) {
        let tape = Tape { bytes: bytes.into(), step };
        let mut stream: Stream = Box::new(tokio::io::join(tape, tokio::io::sink()));
        let (mut inbox, mut samples) = (Inbox::new(is_summed), Vec::new());
        while let Poll::Ready(Ok(frame)) =
            inbox.poll_frame(&mut Context::from_waker(Waker::noop()), &mut stream)
        {
            samples.push((frame.body, frame.data));
        }
        (samples, inbox)
    }

    fn samples(most_bytes: usize) -> impl Strategy<Value = Vec<Sample>> {
        let fill = |(length, seed): (usize, u8)| -> Bytes {
            let mut bytes = (0..251).map(|at| at ^ seed).collect::<Vec<_>>().repeat(length / 251 + 1);
            bytes.truncate(length);
            bytes.into()
        };
        let part = move || (prop_oneof![Just(0), 1..40usize, 0..most_bytes], any::<u8>()).prop_map(fill);
        prop::collection::vec((part(), part()), 1..6)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_survive_any_split(
            samples in samples(80_000),
            step in prop_oneof![19..200usize, 200..100_000usize],
            is_summed: bool,
        ) {
            prop_assert!(decoded(encoded(&samples, is_summed), step, is_summed).0 == samples);
        }

        #[test]
        fn a_flipped_bit_is_never_delivered(samples in samples(100), at: Index, bit in 0..8) {
            let mut bytes = encoded(&samples, true);
            *at.get_mut(&mut bytes) ^= 1u8 << bit;
            let (found, _) = decoded(bytes, 64, true);
            prop_assert!(found.len() < samples.len() && samples.starts_with(&found));
        }

        #[test]
        fn a_claim_over_the_limit_takes_no_memory(field in 0..3usize, claim in MOST_BYTES as u32 + 1..) {
            let mut bytes = encoded(&[(vec![1; 9].into(), vec![2; 9].into())], false);
            bytes[8 + 4 * field..][..4].copy_from_slice(&claim.to_le_bytes());
            let (found, inbox) = decoded(bytes, 64, false);
            prop_assert_eq!((found.len(), inbox.contents.capacity()), (0, 0));
        }
    }
}
