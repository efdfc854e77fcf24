//! The body of a response.

use std::io::IoSlice;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::stream::{LocalBoxStream, Stream};
use hyper::body::{Frame, SizeHint};
use varve_io::{Error, Payload, Result};

use crate::watch::Watch;

pub struct Body(Source);

enum Source {
    Whole(Slices),
    Stream(LocalBoxStream<'static, Result<Payload>>),
}

impl Body {
    pub fn empty() -> Self {
        Payload::new().into()
    }

    /// Sent in chunks, unless the response has a `Content-Length`. An error cuts the connection.
    pub fn stream(stream: impl Stream<Item = Result<Payload>> + 'static) -> Self {
        Self(Source::Stream(Box::pin(stream)))
    }
}

impl Default for Body {
    fn default() -> Self {
        Self::empty()
    }
}

impl From<Payload> for Body {
    fn from(payload: Payload) -> Self {
        Self(Source::Whole(Slices::new(payload)))
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Payload::from_buf([bytes]).into()
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

/// A payload as one buffer, so that one system call writes many of its slices.
#[derive(Default)]
pub(crate) struct Slices {
    /// None is empty.
    slices: Payload,
    next: usize,
    remaining_bytes: usize,
}

impl Slices {
    fn new(mut slices: Payload) -> Self {
        slices.retain(|slice| !slice.is_empty());
        Self { remaining_bytes: slices.iter().map(Bytes::len).sum(), slices, next: 0 }
    }
}

impl Buf for Slices {
    fn remaining(&self) -> usize {
        self.remaining_bytes
    }

    fn chunk(&self) -> &[u8] {
        self.slices.get(self.next).map_or(&[], |slice| slice)
    }

    fn chunks_vectored<'a>(&'a self, out: &mut [IoSlice<'a>]) -> usize {
        let rest = &self.slices[self.next..];
        for (place, slice) in out.iter_mut().zip(rest) {
            *place = IoSlice::new(slice);
        }
        out.len().min(rest.len())
    }

    fn advance(&mut self, mut count: usize) {
        self.remaining_bytes -= count;
        while count > 0 {
            let slice = &mut self.slices[self.next];
            if count < slice.len() {
                return slice.advance(count);
            }
            count -= std::mem::take(slice).len();
            self.next += 1;
        }
    }
}

/// A body in hyper's hands. Its end is the end of the request.
pub(crate) struct Outgoing {
    pub body: Body,
    pub watch: Rc<Watch>,
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.watch.answered();
    }
}

impl hyper::body::Body for Outgoing {
    type Data = Slices;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Slices>>>> {
        let next = match &mut self.body.0 {
            Source::Whole(slices) => slices.has_remaining().then(|| Ok(std::mem::take(slices))),
            Source::Stream(stream) => {
                ready!(stream.as_mut().poll_next(context)).map(|next| next.map(Slices::new))
            }
        };
        if let Some(Err(error)) = &next {
            tracing::warn!("cut a response short: {error}");
        }
        Poll::Ready(next.map(|next| next.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.body.0, Source::Whole(slices) if !slices.has_remaining())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.body.0 {
            Source::Whole(slices) => SizeHint::with_exact(slices.remaining_bytes as u64),
            Source::Stream(_) => SizeHint::new(),
        }
    }
}
