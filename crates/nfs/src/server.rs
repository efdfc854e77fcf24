//! The port, and bringing each connection to its core.
//!
//! Invariants: all connections from one address go to one core, so what is known of a client is local
//! to that core. The listener and each connection hold a permit to their end, which is how a shutdown
//! waits for them.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustc_hash::FxHashMap;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};
use varve_client::Cores;
use varve_cluster::Lease;
use varve_listen::{Port, tcp_advice};
use varve_share::{Clock, Files, Shares};

use crate::budget::{Account, Limit};
use crate::connection::{Connection, STOP_TIME};
use crate::programs::Programs;
use crate::rpcbind;

/// The smallest budget that lets one connection have a few of the longest calls in flight.
pub const MIN_MEMORY_BYTES: u64 = 16 << 20;
/// Further ones are closed at once.
const MAX_CONNECTIONS: u32 = 1024;
const MAX_CONNECTIONS_OF_CLIENT: usize = 256;
/// A flood of connections makes no more lines in the log than one in this time.
const COMPLAINT_TIME: Duration = Duration::from_secs(10);
/// Ends the connection of a client whose machine has vanished, after two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

#[derive(Clone, Debug)]
pub struct Config {
    /// Port 0 picks a free port.
    pub address: SocketAddr,
    /// Bounds the calls and replies of all connections together. At least [`MIN_MEMORY_BYTES`].
    pub memory_bytes: u64,
    /// Registers the port with this machine's rpcbind, if one runs.
    pub rpcbind: bool,
}

/// Why the gateway cannot start.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen for NFS on {address}: {cause}; {}", tcp_advice(cause))]
    Tcp { address: SocketAddr, cause: io::Error },
    #[error(
        "NFS needs {MIN_MEMORY_BYTES} bytes for its buffers, and was given {0}; give the node more memory"
    )]
    Memory(u64),
}

/// A port that is bound, but not yet served. Clients that connect meanwhile wait.
pub struct Listeners {
    listener: Port,
    config: Config,
}

impl Listeners {
    /// Needs no runtime.
    pub fn bind(config: Config) -> Result<Self, BindError> {
        if config.memory_bytes < MIN_MEMORY_BYTES {
            return Err(BindError::Memory(config.memory_bytes));
        }
        let failed = |cause| BindError::Tcp { address: config.address, cause };
        let listener = Port::bind(config.address).map_err(failed)?;
        let address = listener.address();
        Ok(Self { listener, config: Config { address, ..config } })
    }

    /// With the port that the kernel picked if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.config.address
    }

    pub fn aliases(&self) -> varve_listen::Aliases {
        self.listener.aliases()
    }

    /// Starts serving on the node's cores, and returns at once.
    pub fn serve(self, cores: &Cores, clock: Clock) -> Server {
        let Self { listener, config } = self;
        let gateway = Arc::new(Gateway {
            cores: cores.clone(),
            limit: Arc::new(Limit::of_node(config.memory_bytes)),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize + 1)),
            stopping: AtomicBool::new(false),
            stop: Notify::new(),
        });
        let mut doors = Vec::new();
        for index in 0..cores.count() {
            // The permits bound it.
            let (door, mut arrivals) = mpsc::unbounded_channel();
            doors.push(door);
            let (gateway, clock, seed) = (gateway.clone(), clock.clone(), cores.random());
            cores.spawn(index, move |client| async move {
                let programs =
                    Rc::new(Programs::new(Files(Shares::new(client, clock)), seed, config.address));
                let core =
                    Rc::new(Core { gateway, programs, clients: RefCell::default(), log: Log::default() });
                while let Some(arrival) = arrivals.recv().await {
                    spawn_local(core.clone().attend(arrival));
                }
            });
        }
        let permit = gateway.permits.clone().try_acquire_owned().expect("all permits are free");
        let listening = gateway.clone();
        cores.spawn(0, move |_| async move {
            let advertise = async {
                if config.rpcbind {
                    let is_registered = rpcbind::register(config.address).await;
                    listening.stopped().await;
                    if is_registered {
                        rpcbind::unregister(config.address).await;
                    }
                }
            };
            tokio::join!(listening.listen(listener, doors), advertise);
            drop(permit);
        });
        Server { gateway }
    }
}

/// A running gateway. Dropping this leaves it running.
pub struct Server {
    gateway: Arc<Gateway>,
}

impl Server {
    /// Takes no more connections or calls, answers those in flight, and closes the sockets. Call it
    /// before stopping the node, so that clients see a lost connection instead of errors.
    pub async fn stop(self) {
        let gateway = &self.gateway;
        gateway.stopping.store(true, Ordering::SeqCst);
        gateway.stop.notify_waiters();
        if timeout(2 * STOP_TIME, gateway.permits.acquire_many(MAX_CONNECTIONS + 1)).await.is_err() {
            tracing::warn!("stopping without waiting longer for NFS connections to close");
        }
    }
}

/// What all cores share.
struct Gateway {
    cores: Cores,
    limit: Arc<Limit>,
    permits: Arc<Semaphore>,
    stopping: AtomicBool,
    stop: Notify,
}

struct Arrival {
    socket: std::net::TcpStream,
    peer: IpAddr,
    lease: Lease,
    _permit: OwnedSemaphorePermit,
}

impl Gateway {
    async fn stopped(&self) {
        let stop = self.stop.notified();
        if !self.stopping.load(Ordering::SeqCst) {
            stop.await;
        }
    }

    async fn listen(&self, listener: Port, doors: Vec<mpsc::UnboundedSender<Arrival>>) {
        let mut listener = match listener.listen() {
            Ok(listener) => listener,
            Err(error) => return tracing::error!("cannot serve NFS: {error}; restart the node"),
        };
        let log = Log::default();
        loop {
            let accepted = tokio::select! {
                biased;
                () = self.stopped() => return,
                accepted = listener.accept() => accepted,
            };
            match accepted.and_then(|(socket, address)| Ok((socket.into_std()?, address.ip().to_canonical())))
            {
                Ok((socket, peer)) => match self.permits.clone().try_acquire_owned() {
                    // This fails only if that core has stopped.
                    Ok(_permit) => drop(doors[core_of(peer, doors.len())].send(Arrival {
                        socket,
                        peer,
                        lease: self.cores.lease(),
                        _permit,
                    })),
                    Err(_) => log.dropped(peer, format_args!("the node has {MAX_CONNECTIONS} connections")),
                },
                Err(error) => {
                    tracing::warn!("cannot accept an NFS connection: {error}");
                    // Most likely out of file descriptors, which trying again at once will not cure.
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }
}

/// Neighbouring addresses go to different cores.
fn core_of(peer: IpAddr, cores: usize) -> usize {
    let number = match peer {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    (number % cores as u128) as usize
}

/// The gateway's part of one core.
struct Core {
    gateway: Arc<Gateway>,
    programs: Rc<Programs>,
    /// Each address that has connections: how many, and the limit that they share.
    clients: RefCell<FxHashMap<IpAddr, (usize, Rc<Limit>)>>,
    log: Log,
}

impl Core {
    async fn attend(self: Rc<Self>, Arrival { socket, peer, lease, _permit }: Arrival) {
        use ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
        let Some(limit) = self.admit(peer) else {
            return self.log.dropped(peer, format_args!("it has {MAX_CONNECTIONS_OF_CLIENT} connections"));
        };
        let serve = async {
            let mut socket = TcpStream::from_std(socket)?;
            socket.set_nodelay(true)?;
            SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
            let local = socket.local_addr()?.ip().to_canonical();
            let (source, sink) = socket.split();
            let account = Account::new(self.gateway.limit.clone(), limit);
            let connection = Connection::new(self.programs.clone(), account, peer, local, lease);
            connection.serve(source, sink, self.gateway.stopped()).await
        };
        match serve.await {
            Ok(()) => {}
            // Plenty of clients leave without a goodbye.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | TimedOut | UnexpectedEof) => {
                tracing::debug!("an NFS client at {peer} left: {error}");
            }
            Err(error) => self.log.dropped(peer, format_args!("{error}")),
        }
        let mut clients = self.clients.borrow_mut();
        let (count, _) = clients.get_mut(&peer).expect("it was admitted");
        *count -= 1;
        if *count == 0 {
            clients.remove(&peer);
        }
    }

    fn admit(&self, peer: IpAddr) -> Option<Rc<Limit>> {
        let mut clients = self.clients.borrow_mut();
        let (count, limit) =
            clients.entry(peer).or_insert_with(|| (0, Rc::new(Limit::of_client(&self.gateway.limit))));
        (*count < MAX_CONNECTIONS_OF_CLIENT).then(|| {
            *count += 1;
            limit.clone()
        })
    }
}

#[derive(Default)]
struct Log {
    latest: Cell<Option<Instant>>,
}

impl Log {
    fn dropped(&self, peer: IpAddr, why: std::fmt::Arguments) {
        if self.latest.get().is_none_or(|latest| latest.elapsed() >= COMPLAINT_TIME) {
            self.latest.set(Some(Instant::now()));
            tracing::warn!("dropped a connection of the NFS client at {peer}: {why}");
        }
    }
}
