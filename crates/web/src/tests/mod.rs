//! The server on real sockets, with threads in place of a node's cores.

mod headers;
mod serving;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use varve_io::{Payload, error};

use crate::server::boxed;
use crate::{Body, Config, Limits, Listeners, Request, Response, Server};

const PATIENCE: Duration = Duration::from_secs(60);

struct Rig {
    address: SocketAddr,
    server: Server,
    /// Set at the end of a request for `/slow`.
    finished: Arc<AtomicBool>,
}

fn runtime() -> tokio::runtime::LocalRuntime {
    tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default()).unwrap()
}

/// A thousand slices, of 0 to 999 bytes.
fn slices() -> Payload {
    (0..1000).map(|length| Bytes::from(vec![b'a' + (length % 26) as u8; length])).collect()
}

async fn handle(mut request: Request, core: usize, finished: &AtomicBool) -> Response {
    Response::new(match request.uri().path() {
        "/core" => core.to_string().into(),
        "/echo" => request
            .body_mut()
            .collect(1 << 20)
            .await
            .map_or_else(|error| format!("{error:?}").into(), Body::from),
        "/slices" => slices().into(),
        "/endless" => Body::stream(stream::repeat_with(|| Ok(slices()))),
        "/broken" => Body::stream(stream::iter([Ok(slices()), Err(error!(Damaged, "on purpose"))])),
        "/slow" => {
            tokio::time::sleep(Duration::from_millis(200)).await;
            finished.store(true, Ordering::SeqCst);
            Body::empty()
        }
        path => path.to_owned().into(),
    })
}

impl Rig {
    fn new(limits: Limits) -> Self {
        let listeners = Listeners::bind(Config { address: ([127, 0, 0, 1], 0).into(), tls: None }).unwrap();
        let (address, finished) = (listeners.address(), Arc::new(AtomicBool::new(false)));
        let (server, shares) = listeners.with_limits(limits).share(2);
        for (core, share) in shares.into_iter().enumerate() {
            let finished = finished.clone();
            std::thread::spawn(move || {
                runtime().block_on(async {
                    share.serve(boxed(async move |request| handle(request, core, &finished).await)).await;
                    // A node's core outlives the server.
                    tokio::time::sleep(PATIENCE).await;
                });
            });
        }
        Self { address, server, finished }
    }

    fn send(&self, text: &str) -> Peer {
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut peer = Peer(BufReader::new(socket));
        peer.send(text);
        peer
    }
}

struct Peer(BufReader<TcpStream>);

impl Peer {
    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// The status and the body of the next response.
    fn receive(&mut self) -> (u16, String) {
        let head: Vec<_> =
            (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut body).unwrap();
        (head[0][9..12].parse().unwrap(), String::from_utf8(body).unwrap())
    }

    /// What comes until the server closes the connection.
    fn rest(mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        self.0.read_to_end(&mut rest).unwrap();
        rest
    }
}
