//! The body of a request.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hyper::body::{Body as _, Incoming};
use tokio::time::{Instant, timeout, timeout_at};

/// Reading this much that nobody wants is cheaper than a new connection.
const DRAIN_BYTES: u64 = 256 << 10;
const DRAIN_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BodyError {
    #[error("the request's body stopped coming")]
    Stalled,
    #[error("the request's body ended early, or its chunks are malformed")]
    Incomplete,
    /// Only from [`RequestBody::collect`].
    #[error("the request's body is too large")]
    TooLarge,
}

/// A client that expects `100 Continue` gets it at the first read.
#[derive(Default)]
pub struct RequestBody {
    /// `None` after the end, or an error.
    incoming: Option<Incoming>,
    failure: Option<BodyError>,
    asked: bool,
    stall_time: Duration,
    remains: Option<Rc<Remains>>,
}

impl RequestBody {
    pub(crate) fn new(incoming: Incoming, stall_time: Duration, remains: Rc<Remains>) -> Self {
        Self { incoming: Some(incoming), failure: None, asked: false, stall_time, remains: Some(remains) }
    }

    /// The next bytes, which are never empty, or `None` once the whole body has come.
    pub async fn next(&mut self) -> Result<Option<Bytes>, BodyError> {
        self.asked = true;
        while let Some(incoming) = &mut self.incoming {
            if incoming.is_end_stream() {
                self.incoming = None;
                break;
            }
            let frame = poll_fn(|context| Pin::new(&mut *incoming).poll_frame(context));
            self.failure = match timeout(self.stall_time, frame).await {
                Ok(Some(Ok(frame))) => match frame.into_data() {
                    Ok(data) if !data.is_empty() => return Ok(Some(data)),
                    _ => continue,
                },
                Ok(None) => None,
                Ok(Some(Err(_))) => Some(BodyError::Incomplete),
                Err(_) => Some(BodyError::Stalled),
            };
            self.incoming = None;
        }
        self.failure.map_or(Ok(None), Err)
    }

    /// The rest of the body, which must all come within the time of one stall. One that is declared to
    /// be over the limit is refused unread.
    pub async fn collect(&mut self, limit_bytes: usize) -> Result<Bytes, BodyError> {
        if self.remaining_bytes().is_some_and(|bytes| bytes > limit_bytes as u64) {
            return Err(BodyError::TooLarge);
        }
        let (mut all, deadline) = (BytesMut::new(), Instant::now() + self.stall_time);
        while let Some(data) = timeout_at(deadline, self.next()).await.map_err(|_| BodyError::Stalled)?? {
            if all.len() + data.len() > limit_bytes {
                return Err(BodyError::TooLarge);
            }
            if all.is_empty() && self.remaining_bytes() == Some(0) {
                return Ok(data);
            }
            all.extend_from_slice(&data);
        }
        Ok(all.freeze())
    }

    /// `None` while a body comes in chunks.
    pub fn remaining_bytes(&self) -> Option<u64> {
        self.incoming.as_ref().map_or(Some(0), |incoming| incoming.size_hint().exact())
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        let Some(remains) = self.remains.take() else { return };
        let left = match (self.failure, self.remaining_bytes()) {
            (Some(_), _) => Left::Unknown,
            (None, Some(0)) => Left::Nothing,
            (None, _) => Left::Unread(Self { incoming: self.incoming.take(), remains: None, ..*self }),
        };
        remains.0.set(left);
    }
}

/// Where a body goes when its handler drops it.
#[derive(Default)]
pub(crate) struct Remains(Cell<Left>);

#[derive(Default)]
enum Left {
    /// The body failed, or is still in use.
    #[default]
    Unknown,
    Nothing,
    Unread(RequestBody),
}

impl Remains {
    /// Reads what is left, if that is little. Returns whether another request can follow.
    pub async fn clear(&self, expects_continue: bool) -> bool {
        let mut body = match self.0.take() {
            Left::Unknown => return false,
            Left::Nothing => return true,
            Left::Unread(body) => body,
        };
        // A client that was never told to continue may or may not send its body.
        if (expects_continue && !body.asked)
            || body.remaining_bytes().is_some_and(|bytes| bytes > DRAIN_BYTES)
        {
            return false;
        }
        let drain = async {
            let mut drained_bytes = 0;
            while drained_bytes <= DRAIN_BYTES {
                match body.next().await {
                    Ok(Some(data)) => drained_bytes += data.len() as u64,
                    end => return end.is_ok(),
                }
            }
            false
        };
        timeout(DRAIN_TIME, drain).await.unwrap_or(false)
    }
}
