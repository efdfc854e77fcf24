//! The mount port: accepting connections, and bringing each to the core that it asks for.
//!
//! Invariant: a connection holds a place from start to end, first among the handshakes and then
//! among the connections. So strangers take nothing from mounts that have proved a key.

use crate::connection::{self, Budget};
use crate::handshake::{self, Preamble, Rebuff, Visitor, Welcome};
use crate::message::Lane;
use crate::scope::Scope;
use crate::service::Service;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use varve_client::{Client, Cores};
use varve_cluster::NodeId;
use varve_io::{Result, error};
use varve_share::{Clock, Shares};

/// Further connections wait in the kernel's backlog.
const MOST_HANDSHAKES: usize = 256;
/// Further connections from one address are closed.
const MOST_HANDSHAKES_OF_ONE: usize = 32;
const MOST_CONNECTIONS: usize = 1024;
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(250);
const STOP_TIME: Duration = Duration::from_secs(2);

pub struct Config {
    pub address: SocketAddr,
    /// For requests and their replies. At least 16 MiB is taken.
    pub memory_bytes: u64,
}

/// Who the nodes are.
pub trait Peers: Send + Sync {
    fn this(&self) -> NodeId;

    /// Each node's mount port.
    fn all(&self) -> Vec<(NodeId, SocketAddr)>;

    /// Whether traffic that leaves the machine stays encrypted after the handshake.
    fn encrypts(&self) -> bool;
}

pub struct Listeners {
    listener: varve_listen::Port,
    address: SocketAddr,
    acceptor: TlsAcceptor,
    memory_bytes: u64,
}

/// A running mount port. Dropping this leaves it running.
pub struct Server(Arc<Port>);

/// What all cores share.
struct Port {
    acceptor: TlsAcceptor,
    budgets: [Budget; 3],
    handshakes: Arc<Semaphore>,
    handshakes_of: Mutex<BTreeMap<IpAddr, usize>>,
    connections: Semaphore,
    /// Each task holds a receiver until it has ended.
    is_stopping: watch::Sender<bool>,
}

/// A place among the handshakes.
struct Place {
    port: Arc<Port>,
    from: IpAddr,
    deadline: Instant,
    _permit: OwnedSemaphorePermit,
}

type Arrival = (std::net::TcpStream, Lane, Place);

impl Listeners {
    /// Needs no runtime.
    pub fn bind(Config { address, memory_bytes }: Config) -> Result<Self> {
        let failed = |cause: io::Error| {
            error!(
                Conflict,
                "cannot serve mounts on {address}: {cause}; {}",
                varve_listen::tcp_advice(&cause)
            )
        };
        let listener = varve_listen::Port::bind(address).map_err(failed)?;
        let acceptor = handshake::acceptor()
            .map_err(|cause| error!(Unavailable, "cannot make a certificate for the mount port: {cause}"))?;
        Ok(Self { address: listener.address(), listener, acceptor, memory_bytes })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn aliases(&self) -> varve_listen::Aliases {
        self.listener.aliases()
    }

    pub fn serve(self, cores: &Cores, clock: Clock, peers: Arc<dyn Peers>) -> Server {
        let port = Arc::new(Port {
            acceptor: self.acceptor,
            budgets: Lane::ALL.map(|lane| Budget::new(lane, self.memory_bytes)),
            handshakes: Arc::new(Semaphore::new(MOST_HANDSHAKES)),
            handshakes_of: Mutex::default(),
            connections: Semaphore::new(MOST_CONNECTIONS),
            is_stopping: watch::Sender::new(false),
        });
        let mut doors = Vec::new();
        for core in 0..cores.count() {
            let (door, arrivals) = mpsc::channel(MOST_HANDSHAKES);
            doors.push(door);
            let (port, clock, peers) = (port.clone(), clock.clone(), peers.clone());
            cores.spawn(core, move |client: Client| async move {
                let service = Service { shares: Shares::new(client.clone(), clock), client, peers };
                port.until_stopped(port.host(Rc::new(service), arrivals)).await;
            });
        }
        let server = Server(port.clone());
        cores.spawn(0, move |_| async move { port.until_stopped(port.listen(self.listener, doors)).await });
        server
    }
}

impl Server {
    /// Closes the port and all connections. Mounts repeat what was unanswered.
    pub async fn stop(self) {
        self.0.is_stopping.send_replace(true);
        let _ = timeout(STOP_TIME, self.0.is_stopping.closed()).await;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut counts = self.port.handshakes_of();
        if let Some(count @ 2..) = counts.remove(&self.from) {
            counts.insert(self.from, count - 1);
        }
    }
}

impl Port {
    fn handshakes_of(&self) -> MutexGuard<'_, BTreeMap<IpAddr, usize>> {
        self.handshakes_of.lock().expect("a panic ends the process")
    }

    async fn until_stopped(&self, work: impl Future<Output = ()>) {
        let mut is_stopping = self.is_stopping.subscribe();
        tokio::select! {
            biased;
            () = work => {}
            _ = is_stopping.wait_for(|is_stopping| *is_stopping) => {}
        }
    }

    async fn listen(self: &Arc<Self>, listener: varve_listen::Port, doors: Vec<mpsc::Sender<Arrival>>) {
        let (mut listener, doors) = match listener.listen() {
            Ok(listener) => (listener, Rc::new(doors)),
            Err(error) => return tracing::error!("cannot serve mounts: {error}; restart the node"),
        };
        loop {
            let _permit = self.handshakes.clone().acquire_owned().await.expect("it is never closed");
            let (socket, from) = match listener.accept().await {
                Ok((socket, from)) => (socket, from.ip()),
                Err(error) => {
                    tracing::warn!("cannot accept a mount's connection: {error}");
                    sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            let count = *self.handshakes_of().entry(from).and_modify(|count| *count += 1).or_insert(1);
            let place =
                Place { port: self.clone(), from, deadline: Instant::now() + HANDSHAKE_TIME, _permit };
            if count <= MOST_HANDSHAKES_OF_ONE {
                let doors = doors.clone();
                spawn_local(async move { log_end(from, usher(socket, place, &doors).await) });
            }
        }
    }

    async fn host(self: &Arc<Self>, service: Rc<Service>, mut arrivals: mpsc::Receiver<Arrival>) {
        while let Some(arrival) = arrivals.recv().await {
            let (port, service, from) = (self.clone(), service.clone(), arrival.2.from);
            spawn_local(async move {
                port.until_stopped(async { log_end(from, port.attend(&service, arrival).await) }).await;
            });
        }
    }

    async fn attend(&self, service: &Service, (socket, lane, place): Arrival) -> io::Result<()> {
        let lease = service.client.cores().lease();
        let greet = async {
            let visitor = Visitor::hear(TcpStream::from_std(socket)?, &self.acceptor).await?;
            let admit = async {
                if !lease.holds() {
                    return Err(Rebuff::Busy);
                }
                let names = (visitor.share(), visitor.key());
                let scope =
                    Scope::open(&service.client, &service.shares, names, |secret| visitor.knows(secret))
                        .await?;
                Ok((scope, self.connections.try_acquire().map_err(|_| Rebuff::Busy)?))
            };
            let (scope, connection) = match admit.await {
                Ok(admitted) => admitted,
                Err(rebuff) => {
                    visitor.rebuff(rebuff).await?;
                    return Err(io::Error::other(format!("it was turned away ({rebuff:?})")));
                }
            };
            let welcome = Welcome { node: service.peers.this(), read_only: scope.key.read_only };
            let channel = visitor.welcome(welcome, &scope.key.secret, service.peers.encrypts()).await?;
            Ok((channel, scope, connection))
        };
        let (channel, scope, _connection) = timeout_at(place.deadline, Box::pin(greet)).await??;
        drop(place);
        connection::carry(channel, service, &scope, &self.budgets[lane as usize], &lease).await
    }
}

async fn usher(mut socket: TcpStream, place: Place, doors: &[mpsc::Sender<Arrival>]) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let Preamble { lane, core } = timeout_at(place.deadline, Preamble::answer(&mut socket)).await??;
    // Each door has room for all handshakes, so this fails only if the core has stopped.
    let _ = doors[core as usize % doors.len()].try_send((socket.into_std()?, lane, place));
    Ok(())
}

/// Anyone can cause these, so they must not fill the log.
fn log_end(from: IpAddr, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!("a connection from {from} to the mount port has ended: {error}");
    }
}
