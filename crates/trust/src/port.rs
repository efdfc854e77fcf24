//! The port on which nodes meet: the real [`Network`], and lines for the service that keeps the quorum.
//!
//! A connection is a preamble, a TLS 1.3 handshake, and one byte from the server to say that it
//! accepts the client. Without wire encryption both ends then go on with the bare socket.
//!
//! Invariant: each end sends nothing while the other may still be reading through TLS, so no byte
//! of data is left behind in a buffer of the handshake.

use crate::authority::{any_node, fingerprint, node_name};
use crate::identity::{self, Identity};
use crate::preamble::{self, Preamble};
use crate::token::Token;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use varve_cluster::NodeId;
use varve_io::LocalFuture;
use varve_rpc::{Accept, Network, Stream};

/// Further connections wait in the kernel's backlog.
const MAX_HANDSHAKES: usize = 512;
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
/// For a line, from its first byte to its last.
const LINE_TIME: Duration = Duration::from_secs(20);
const ACCEPT_RETRY: Duration = Duration::from_millis(200);
const MAX_AUTHORITY_BYTES: usize = 4096;
/// rustls reads 4 KiB at a time, which would be a system call each.
const READ_BYTES: usize = 64 << 10;

/// Always encrypted, because secrets pass over it.
pub type Line = TlsStream<BufReader<TcpStream>>;

/// Who is on a line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Node(NodeId),
    /// It has proved nothing.
    Guest,
}

pub struct Port {
    identity: Arc<Identity>,
    encrypts: bool,
    accept: Mutex<Option<Accept>>,
}

/// Connects from the address `from`, so that traffic keeps to the network that it belongs to.
pub async fn dial(from: IpAddr, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if from.is_ipv4() == to.is_ipv4() {
        socket.bind((from, 0).into())?;
    }
    let stream = socket.connect(to).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Returns the certificate of the authority that the node at `to` says it belongs to.
async fn knock(from: IpAddr, to: SocketAddr) -> io::Result<(TcpStream, Vec<u8>)> {
    let mut stream = dial(from, to).await?;
    stream.write_all(&Preamble::Guest.encode()).await?;
    let length = usize::from(stream.read_u16_le().await?);
    if length > MAX_AUTHORITY_BYTES {
        return Err(io::Error::other("what answers there is not a Varve node"));
    }
    let mut authority = vec![0; length];
    stream.read_exact(&mut authority).await?;
    Ok((stream, authority))
}

/// Whether a node of any cluster answers in time.
pub async fn is_node_at(from: IpAddr, to: SocketAddr) -> bool {
    in_time(HANDSHAKE_TIME, knock(from, to)).await.is_ok()
}

/// Opens a line to the cluster that made `token`. Fails if anyone else answers.
pub async fn call_as_guest(from: IpAddr, to: SocketAddr, token: &Token) -> io::Result<Line> {
    let (stream, authority) = knock(from, to).await?;
    if fingerprint(&authority) != token.fingerprint {
        return Err(io::Error::other("what answers there is not the token's cluster"));
    }
    let config = identity::client(&CertificateDer::from(authority), None).map_err(io::Error::other)?;
    Ok(TlsConnector::from(config).connect(any_node(), BufReader::new(stream)).await?.into())
}

async fn in_time<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(limit, work).await?
}

async fn call(
    own: &Identity,
    to: SocketAddr,
    preamble: Preamble,
    name: ServerName<'static>,
) -> io::Result<Line> {
    let mut stream = dial(own.address, to).await?;
    stream.write_all(&preamble.encode()).await?;
    let stream = BufReader::with_capacity(READ_BYTES, stream);
    Ok(TlsConnector::from(own.client.clone()).connect(name, stream).await?.into())
}

/// Succeeds if the client's certificate is from this cluster's authority, and bears `name`.
async fn answer(own: &Identity, stream: TcpStream, name: ServerName<'_>) -> io::Result<Line> {
    let stream = BufReader::with_capacity(READ_BYTES, stream);
    let line = TlsAcceptor::from(own.server.clone()).accept(stream).await?;
    let shown = line.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let shown = shown.ok_or_else(|| io::Error::other("it showed no certificate"))?;
    let check = ParsedCertificate::try_from(shown)
        .and_then(|shown| rustls::client::verify_server_name(&shown, &name));
    check.map_err(io::Error::other)?;
    Ok(line.into())
}

fn into_stream(line: Line, encrypts: bool) -> io::Result<Stream> {
    let socket = match line {
        _ if encrypts => return Ok(Box::new(line)),
        TlsStream::Client(line) => line.into_inner().0,
        TlsStream::Server(line) => line.into_inner().0,
    };
    if !socket.buffer().is_empty() {
        return Err(io::Error::other("it sent data before the handshake was over"));
    }
    Ok(Box::new(socket.into_inner()))
}

impl Port {
    pub fn new(identity: Arc<Identity>, encrypts: bool) -> Arc<Port> {
        Arc::new(Port { identity, encrypts, accept: Mutex::new(None) })
    }

    /// Opens a line to `node`, or to whichever node of this cluster is at the address. The caller
    /// bounds the wait.
    pub async fn call(&self, node: Option<NodeId>, address: SocketAddr) -> io::Result<Line> {
        let name = node.map_or_else(any_node, |node| node_name(node, None));
        call(&self.identity, address, Preamble::Talk { from: self.identity.node }, name).await
    }

    /// Accepts connections until it is dropped, and has `talk` serve the lines. Needs a local runtime.
    pub async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        talk: impl AsyncFn(Caller, Line) -> io::Result<()> + Clone + 'static,
    ) {
        let (places, mut tasks) = (Arc::new(Semaphore::new(MAX_HANDSHAKES)), JoinSet::new());
        loop {
            let place = places.clone().acquire_owned().await.expect("it is never closed");
            let (stream, from) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection from another node: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            while tasks.try_join_next().is_some() {}
            let (port, talk) = (self.clone(), talk.clone());
            tasks.spawn_local(async move {
                if let Err(error) = in_time(LINE_TIME, port.receive(stream, place, talk)).await {
                    tracing::debug!("dropped a connection from {from}: {error}");
                }
            });
        }
    }

    async fn receive(
        &self,
        mut stream: TcpStream,
        place: OwnedSemaphorePermit,
        talk: impl AsyncFn(Caller, Line) -> io::Result<()>,
    ) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut bytes = [0; preamble::BYTES];
        in_time(HANDSHAKE_TIME, stream.read_exact(&mut bytes)).await?;
        let own = &self.identity;
        match Preamble::decode(bytes)? {
            Preamble::Data { from, core } => self.hand_to_core(stream, place, from, core),
            Preamble::Talk { from } => {
                let line = in_time(HANDSHAKE_TIME, answer(own, stream, node_name(from, None))).await?;
                talk(Caller::Node(from), line).await
            }
            Preamble::Guest => {
                let handshake = async {
                    let length = (own.authority.len() as u16).to_le_bytes();
                    stream.write_all(&[&length[..], &own.authority].concat()).await?;
                    TlsAcceptor::from(own.server_for_guests.clone()).accept(BufReader::new(stream)).await
                };
                talk(Caller::Guest, in_time(HANDSHAKE_TIME, handshake).await?.into()).await
            }
        }
    }

    fn hand_to_core(
        &self,
        stream: TcpStream,
        place: OwnedSemaphorePermit,
        from: NodeId,
        core: u32,
    ) -> io::Result<()> {
        let accept = self.accept.lock().expect("a panic ends the process").clone();
        let accept = accept.ok_or_else(|| io::Error::other("this node is not serving"))?;
        let (own, encrypts, socket) = (self.identity.clone(), self.encrypts, stream.into_std()?);
        let handshake = async move {
            let _place = place;
            let name = node_name(from, Some(own.founding));
            let mut line = answer(&own, TcpStream::from_std(socket)?, name).await?;
            line.write_u8(encrypts.into()).await?;
            line.flush().await?;
            Ok((from, into_stream(line, encrypts)?))
        };
        accept(core, Box::new(move || Box::pin(in_time(HANDSHAKE_TIME, handshake))));
        Ok(())
    }
}

impl Network for Port {
    fn connect(&self, node: NodeId, address: &str, core: u32) -> LocalFuture<'static, io::Result<Stream>> {
        let (own, encrypts, address) = (self.identity.clone(), self.encrypts, address.parse());
        Box::pin(async move {
            let address = address.map_err(|_| io::Error::other("its address is not known"))?;
            let preamble = Preamble::Data { from: own.node, core };
            let mut line = call(&own, address, preamble, node_name(node, Some(own.founding))).await?;
            if line.read_u8().await? != u8::from(encrypts) {
                return Err(io::Error::other("the two nodes differ on whether to encrypt"));
            }
            into_stream(line, encrypts)
        })
    }

    fn listen(&self, accept: Option<Accept>) {
        *self.accept.lock().expect("a panic ends the process") = accept;
    }
}
