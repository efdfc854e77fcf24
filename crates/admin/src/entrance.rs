//! The admin port's connections. Its first byte says whether one is plain HTTP, and a TLS hello
//! whether it is HTTPS or from a peer.

use crate::access::Peer;
use crate::error::ApiError;
use axum::Router;
use axum::http::header::{CONNECTION, HOST, LOCATION};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use varve_listen::{Acceptor, Security};
use varve_node::Node;

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 16 << 10;
/// Also how long an idle connection is kept.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(200);
const TLS_HANDSHAKE: u8 = 0x16;

/// A browser is sent to HTTPS. A program is refused, since its token has already crossed in the clear.
async fn needs_https(uri: Uri, headers: HeaderMap) -> Response {
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if let Some(host) = host.filter(|_| uri.path() == "/") {
        return (StatusCode::TEMPORARY_REDIRECT, [(LOCATION, format!("https://{host}/"))]).into_response();
    }
    let message = "from another machine use https on this port, or start the node with --admin-tls optional";
    ([(CONNECTION, "close")], ApiError::new(StatusCode::FORBIDDEN, "forbidden", message)).into_response()
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    router: Router,
) -> io::Result<()> {
    let (mut http, routes) = (http1::Builder::new(), TowerToHyperService::new(router));
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(Peer(peer));
        routes.call(request)
    });
    http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}

async fn welcome(
    stream: TcpStream,
    peer: SocketAddr,
    tls: Security,
    node: Node,
    router: Router,
) -> io::Result<()> {
    let mut first = [0];
    timeout(HEADER_TIMEOUT, stream.peek(&mut first)).await??;
    if first == [TLS_HANDSHAKE] {
        let hello = timeout(HEADER_TIMEOUT, LazyConfigAcceptor::new(Default::default(), stream)).await??;
        if hello.client_hello().server_name().is_some_and(|name| name.ends_with(varve_mirror::SERVER_SUFFIX))
        {
            return varve_mirror::serve(node, hello).await;
        }
        return serve(
            timeout(HEADER_TIMEOUT, hello.into_stream(tls.acceptor.config().clone())).await??,
            peer,
            router,
        )
        .await;
    }
    let is_local = peer.ip().to_canonical().is_loopback() || peer.ip() == stream.local_addr()?.ip();
    serve(stream, peer, if is_local || !tls.required { router } else { Router::new().fallback(needs_https) })
        .await
}

pub(crate) async fn accept(mut listener: Acceptor, tls: Security, node: Node, router: Router) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, peer)) => drop(connections.spawn(welcome(stream, peer, tls.clone(), node.clone(), router.clone()))),
                Err(error) => {
                    tracing::warn!("cannot accept an admin connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            },
        }
    }
}
