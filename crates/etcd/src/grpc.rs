//! gRPC's unary calls: one message each way on an HTTP/2 stream, and a status in the trailers.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::HeaderMap;
use std::sync::Arc;
use std::{fmt, io};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

/// A flag for compression, which is never asked for, and a length.
const PREFIX_BYTES: usize = 5;
const WINDOW_BYTES: u32 = 4 << 20;
/// A whole page of a list, if every value has the largest size.
const MAX_REPLY_BYTES: usize = 256 << 20;

pub const INVALID_ARGUMENT: u32 = 3;
pub const OUT_OF_RANGE: u32 = 11;

#[derive(Clone, Debug)]
pub enum Failure {
    /// No answer came, and the request may have been carried out.
    Broken(String),
    Answered {
        code: u32,
        message: String,
    },
}

impl Failure {
    pub fn broken(cause: impl fmt::Display) -> Failure {
        Failure::Broken(cause.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Failure::Broken(message) | Failure::Answered { message, .. }) = self;
        out.write_str(message.trim_start_matches("etcdserver: "))
    }
}

pub fn frame(message: &impl prost::Message) -> Bytes {
    let mut bytes = BytesMut::with_capacity(PREFIX_BYTES + message.encoded_len());
    bytes.put_u8(0);
    bytes.put_u32(message.encoded_len() as u32);
    message.encode(&mut bytes).expect("the buffer grows");
    bytes.freeze()
}

fn unframe(mut bytes: Bytes) -> Result<Bytes, Failure> {
    let whole = bytes.len() >= PREFIX_BYTES && bytes.get_u8() == 0 && bytes.get_u32() as usize == bytes.len();
    if whole { Ok(bytes) } else { Err(Failure::broken("the answer is not one gRPC message")) }
}

fn status(headers: &HeaderMap) -> Option<Result<(), Failure>> {
    let code = headers.get("grpc-status")?.to_str().ok()?.parse().ok()?;
    let message = headers.get("grpc-message").map_or(&[][..], |message| message.as_bytes());
    let message = percent_encoding::percent_decode(message).decode_utf8_lossy().into_owned();
    Some(if code == 0 { Ok(()) } else { Err(Failure::Answered { code, message }) })
}

/// One connection. It is closed with its last clone, even if the other end has gone silent.
#[derive(Clone)]
pub struct Channel {
    sender: h2::client::SendRequest<Bytes>,
    driver: Arc<Driver>,
    url: Arc<str>,
}

struct Driver(AbortHandle);

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Channel {
    pub async fn open(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        url: String,
    ) -> io::Result<Channel> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .enable_push(false)
            .handshake(stream)
            .await
            .map_err(io::Error::other)?;
        let driver = Arc::new(Driver(tokio::spawn(connection).abort_handle()));
        Ok(Channel { sender, driver, url: url.into() })
    }

    pub fn is(&self, other: &Channel) -> bool {
        Arc::ptr_eq(&self.driver, &other.driver)
    }

    pub fn is_closed(&self) -> bool {
        self.driver.0.is_finished()
    }

    /// With `needs_leader`, a member that has none says so at once, and does not wait for one.
    pub async fn call(&self, method: &str, needs_leader: bool, framed: Bytes) -> Result<Bytes, Failure> {
        let mut request = http::Request::post(format!("{}/etcdserverpb.{method}", self.url))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if needs_leader {
            request = request.header("hasleader", "true");
        }
        let request = request.body(()).map_err(Failure::broken)?;
        let mut sender = self.sender.clone().ready().await.map_err(Failure::broken)?;
        let (response, mut upload) = sender.send_request(request, false).map_err(Failure::broken)?;
        upload.send_data(framed, true).map_err(Failure::broken)?;

        let (head, mut body) = response.await.map_err(Failure::broken)?.into_parts();
        status(&head.headers).transpose()?;
        if !head.status.is_success() {
            return Err(Failure::broken(format!("it answers {}, so it may not be etcd", head.status)));
        }
        let mut reply = BytesMut::new();
        while let Some(data) = body.data().await {
            let data = data.map_err(Failure::broken)?;
            if reply.len() + data.len() > MAX_REPLY_BYTES {
                return Err(Failure::broken(format!("the answer is over {} MiB", MAX_REPLY_BYTES >> 20)));
            }
            body.flow_control().release_capacity(data.len()).map_err(Failure::broken)?;
            reply.extend_from_slice(&data);
        }
        let trailers = body.trailers().await.map_err(Failure::broken)?;
        trailers.as_ref().and_then(status).ok_or_else(|| Failure::broken("the answer has no status"))??;
        unframe(reply.freeze())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::Put;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use prost::Message;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_a_whole_frame_is_a_message(key: Vec<u8>, value: Vec<u8>, cut: prop::sample::Index) {
            let put = Put { key, value };
            let framed = frame(&put);
            prop_assert_eq!(Put::decode(unframe(framed.clone()).unwrap()).unwrap(), put);
            prop_assert!(unframe(framed.slice(..cut.index(framed.len()))).is_err());
            prop_assert!(unframe([&framed[..], &framed[..]].concat().into()).is_err());
        }
    }
}
