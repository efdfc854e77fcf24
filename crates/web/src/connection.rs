//! One connection, from its first byte to its close.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_TYPE, EXPECT, RETRY_AFTER};
use http::{HeaderValue, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use varve_io::LocalFuture;

use crate::body::Outgoing;
use crate::config::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::request::{Remains, RequestBody};
use crate::server::{Gateway, Handler};
use crate::watch::Watch;
use crate::wire::{Socket, Wire};
use crate::{Connection, Response};

/// The receive buffer starts at 8 KiB, and grows to this while a client keeps it full.
const BUFFER_BYTES: usize = 128 << 10;
/// The type of the record that opens a TLS handshake. No HTTP method starts with it.
const TLS_HANDSHAKE: u8 = 22;
/// How long a connection that is to be refused may take to say what it wants.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const LINGER_TIME: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

/// Without a handler, the server is full and says so.
pub(crate) async fn serve(gateway: &Gateway, handler: Option<&Handler>, socket: TcpStream, peer: SocketAddr) {
    let visit = Visit {
        gateway,
        handler,
        peer: SocketAddr::new(peer.ip().to_canonical(), peer.port()),
        watch: Rc::default(),
        interim: Cell::default(),
        handling: RefCell::default(),
    };
    let overstayed = async {
        match handler {
            Some(_) => visit.watch.expired(&gateway.limits).await,
            None => tokio::time::sleep(REFUSAL_TIME).await,
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = visit.run(socket) => outcome,
        () = overstayed => Err(io::ErrorKind::TimedOut.into()),
    };
    if let Err(error) = outcome {
        tracing::debug!("an HTTP client at {peer} left: {error}");
    }
    if let Some(abandoned) = visit.handling.take() {
        abandoned.await;
    }
}

struct Visit<'a> {
    gateway: &'a Gateway,
    handler: Option<&'a Handler>,
    peer: SocketAddr,
    watch: Rc<Watch>,
    interim: Cell<&'static [u8]>,
    /// Kept here because hyper drops its futures with the connection, and a change to storage that
    /// is dropped half way cannot clean up after itself.
    handling: RefCell<Option<LocalFuture<'static, Response>>>,
}

impl Visit<'_> {
    async fn run(&self, mut socket: TcpStream) -> io::Result<()> {
        let gateway = self.gateway;
        socket.set_nodelay(true)?;
        let mut first = [0];
        let Some(peeked) = gateway.until_stopped(socket.peek(&mut first)).await else { return Ok(()) };
        if peeked? == 0 {
            return Ok(());
        }
        self.watch.received();
        let outcome = match &gateway.security {
            Some(security) if first == [TLS_HANDSHAKE] => {
                let handshake = Box::pin(security.acceptor.accept(&mut socket));
                let Some(session) = gateway.until_stopped(handshake).await else { return Ok(()) };
                self.watch.answered();
                self.converse(&mut *Box::new(session?), true).await
            }
            _ => self.converse(&mut socket, false).await,
        };
        // hyper has answered a head that it could not parse. After other errors the cut is the message.
        if outcome.as_ref().err().is_none_or(hyper::Error::is_parse) {
            gateway.until_stopped(timeout(LINGER_TIME, linger(&mut socket))).await;
        }
        outcome.map_err(io::Error::other)
    }

    async fn converse(&self, socket: &mut dyn Socket, secure: bool) -> hyper::Result<()> {
        let wire = Wire { socket, watch: &self.watch, interim: &self.interim };
        let service = service_fn(|request| {
            self.watch.requested();
            self.answer(request, secure)
        });
        let mut conversation = pin!(
            http1::Builder::new()
                .half_close(true)
                .max_buf_size(BUFFER_BYTES)
                .max_header_size(MAX_HEAD_BYTES)
                .max_headers(MAX_HEADERS)
                .serve_connection(TokioIo::new(wire), service)
        );
        if let Some(outcome) = self.gateway.until_stopped(conversation.as_mut()).await {
            return outcome;
        }
        conversation.as_mut().graceful_shutdown();
        conversation.await
    }

    async fn answer(
        &self,
        request: http::Request<Incoming>,
        secure: bool,
    ) -> Result<http::Response<Outgoing>, Infallible> {
        let must_be_secure = self.gateway.security.as_ref().is_some_and(|tls| tls.required);
        let response = match self.handler {
            None => refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "SlowDown",
                "This node has its limit of connections.",
            ),
            Some(_) if must_be_secure && !secure => {
                refusal(StatusCode::FORBIDDEN, "AccessDenied", "This port requires TLS. Use https://.")
            }
            Some(handler) => self.handle(handler, request, secure).await,
        };
        Ok(response.map(|body| Outgoing { body, watch: self.watch.clone() }))
    }

    async fn handle(&self, handler: &Handler, request: http::Request<Incoming>, secure: bool) -> Response {
        let (mut head, incoming) = request.into_parts();
        head.extensions.insert(Connection { peer: self.peer, secure });
        let expects_continue = head.version == Version::HTTP_11
            && head
                .headers
                .get(EXPECT)
                .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        let remains = (!incoming.is_end_stream()).then(Rc::<Remains>::default);
        if expects_continue && remains.is_none() {
            // hyper sends none for an empty body, and botocore then misreads the next response.
            self.interim.set(b"HTTP/1.1 100 Continue\r\n\r\n");
            poll_fn(|_| if self.interim.get().is_empty() { Poll::Ready(()) } else { Poll::Pending }).await;
        }
        let body = remains.clone().map_or_else(RequestBody::default, |remains| {
            RequestBody::new(incoming, self.gateway.limits.stall_time, remains)
        });
        self.handling.replace(Some(handler(http::Request::from_parts(head, body))));
        let mut response = poll_fn(|context| {
            let mut handling = self.handling.borrow_mut();
            let response = ready!(handling.as_mut().expect("set above").as_mut().poll(context));
            *handling = None;
            Poll::Ready(response)
        })
        .await;
        if let Some(remains) = remains
            && !remains.clear(expects_continue).await
        {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

/// In S3's form, whose clients need a code. Swift's show any body as it is.
fn refusal(status: StatusCode, code: &str, message: &str) -> Response {
    let mut response =
        Response::new(format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>").into());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/xml"));
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

/// Closing a socket with bytes unread resets it, which can destroy a response that the client has
/// yet to read. Many clients read only once they have sent everything.
async fn linger(socket: &mut TcpStream) {
    let mut waste = Vec::with_capacity(16 << 10);
    while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, socket.read_buf(&mut waste)).await {
        waste.clear();
    }
}
