//! Accepting connections, and bringing each to the core that owns its export.
//!
//! Core 0 accepts and negotiates. When a client has chosen an export, its connection moves to that
//! export's core, attaches there, and only then hears that it succeeded.
//!
//! Invariant: a connection holds a permit from start to end, first among the handshakes and then
//! among the sessions. So clients that never finish a handshake take nothing from those that have.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::UnixListener;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::budget::Budget;
use crate::config::Limits;
use crate::export::{Backend, Exports, Failure, FailureKind};
use crate::handshake::{Choice, Handshake};
use crate::listen::{Listeners, SocketFile};
use crate::socket::{Socket, Stream};
use crate::tls::Security;
use crate::transmit::{self, CoreMemory};

/// Further clients wait in the kernel's backlog.
const MAX_HANDSHAKES: u32 = 128;
/// How long a shutdown waits for requests to finish and clients to take their replies.
const STOP_TIME: Duration = Duration::from_secs(5);
/// Ends the session of a client whose machine has vanished, after two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

/// A running gateway. Dropping this leaves it running.
pub struct Server {
    gateway: Arc<Gateway>,
}

impl Server {
    /// Takes no more connections or requests, answers those in flight, and closes the sockets. Call
    /// it before stopping the node, so that clients see a lost connection instead of I/O errors.
    pub async fn stop(self) {
        let gateway = &self.gateway;
        gateway.stopping.store(true, Ordering::SeqCst);
        gateway.stop.notify_waiters();
        let all_gone = async {
            let _handshakes = gateway.handshakes.acquire_many(MAX_HANDSHAKES).await;
            let _sessions = gateway.sessions.acquire_many(gateway.limits.connections).await;
        };
        if timeout(STOP_TIME, all_gone).await.is_err() {
            tracing::warn!("stopping without waiting longer for NBD clients to take their replies");
        }
    }
}

/// What all cores share.
pub(crate) struct Gateway {
    pub budget: Budget,
    pub limits: Limits,
    security: Option<Security>,
    handshakes: Arc<Semaphore>,
    sessions: Semaphore,
    stopping: AtomicBool,
    stop: Notify,
}

impl Gateway {
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    pub async fn stopped(&self) {
        let stop = self.stop.notified();
        if !self.is_stopping() {
            stop.await;
        }
    }

    /// `None` if the gateway stops first.
    async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stopped() => None,
            output = work => Some(output),
        }
    }
}

pub(crate) fn start<B: Backend>(listeners: Listeners, backend: &B) -> Server {
    let Listeners { tcp, unix, security, memory_bytes, limits } = listeners;
    let memory_bytes = usize::try_from(memory_bytes).unwrap_or(usize::MAX);
    let arena_bytes = memory_bytes / 8;
    let gateway = Arc::new(Gateway {
        budget: Budget::new(memory_bytes - arena_bytes),
        limits,
        security,
        handshakes: Arc::new(Semaphore::new(MAX_HANDSHAKES as usize)),
        sessions: Semaphore::new(limits.connections as usize),
        stopping: AtomicBool::new(false),
        stop: Notify::new(),
    });
    let count = backend.core_count();
    let (doors, arrivals): (Vec<_>, Vec<_>) =
        (0..count).map(|_| mpsc::channel(MAX_HANDSHAKES as usize)).unzip();
    let mut sockets = Some((tcp, unix));
    for (index, mut arrivals) in arrivals.into_iter().enumerate() {
        let (gateway, doors, (tcp, unix)) =
            (gateway.clone(), doors.clone(), sockets.take().unwrap_or_default());
        backend.run_on(index, move |exports| async move {
            let memory = CoreMemory::new(arena_bytes / count);
            let core = Rc::new(Core { index, gateway, exports, memory, doors });
            if let Some(tcp) = tcp {
                spawn_local(core.clone().listen(tcp.listen().map(Listener::Tcp), None));
            }
            if let Some((unix, file)) = unix {
                spawn_local(
                    core.clone().listen(UnixListener::from_std(unix).map(Listener::Unix), Some(file)),
                );
            }
            while let Some(Some(arrival)) = core.gateway.until_stopped(arrivals.recv()).await {
                spawn_local(core.clone().take_over(arrival));
            }
        });
    }
    Server { gateway }
}

enum Listener {
    Tcp(varve_listen::Acceptor),
    Unix(UnixListener),
}

impl Listener {
    /// The address is `None` for a client of the Unix socket.
    async fn accept(&mut self) -> io::Result<(Socket, Option<SocketAddr>)> {
        match self {
            Self::Tcp(listener) => {
                let (socket, address) = listener.accept().await?;
                socket.set_nodelay(true)?;
                SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
                Ok((Socket::Tcp(socket), Some(address)))
            }
            Self::Unix(listener) => Ok((Socket::Unix(listener.accept().await?.0), None)),
        }
    }
}

/// A connection that has yet to attach an export.
struct Visitor {
    handshake: Handshake,
    address: Option<SocketAddr>,
    deadline: Instant,
    permit: OwnedSemaphorePermit,
}

type Arrival<E> = (Visitor, Choice<<E as Exports>::Key>);

/// The gateway's part of one core.
struct Core<E: Exports> {
    index: usize,
    gateway: Arc<Gateway>,
    exports: E,
    memory: CoreMemory,
    /// The way to each core. Each has room for all handshakes.
    doors: Vec<mpsc::Sender<Arrival<E>>>,
}

impl<E: Exports> Core<E> {
    async fn listen(self: Rc<Self>, listener: io::Result<Listener>, file: Option<SocketFile>) {
        let mut listener = match listener {
            Ok(listener) => listener,
            Err(error) => return tracing::error!("cannot serve NBD: {error}; restart the node"),
        };
        let permit =
            || async { self.gateway.handshakes.clone().acquire_owned().await.expect("never closed") };
        // Holding a permit makes a shutdown wait until the socket is closed and its file gone.
        let listening = permit().await;
        let accept_all = async {
            loop {
                match listener.accept().await {
                    Ok((socket, address)) => {
                        spawn_local(self.clone().welcome(socket, address, permit().await));
                    }
                    Err(error) => {
                        tracing::warn!("cannot accept an NBD connection: {error}");
                        // Most likely out of file descriptors, which trying again at once will not cure.
                        sleep(Duration::from_millis(250)).await;
                    }
                }
            }
        };
        self.gateway.until_stopped(accept_all).await;
        drop((file, listener, listening));
    }

    async fn welcome(
        self: Rc<Self>,
        socket: Socket,
        address: Option<SocketAddr>,
        permit: OwnedSemaphorePermit,
    ) {
        let deadline = Instant::now() + self.gateway.limits.handshake_time;
        let peer = address.map_or(IpAddr::V4(Ipv4Addr::LOCALHOST), |address| address.ip().to_canonical());
        let tls_required =
            address.is_some() && self.gateway.security.as_ref().is_some_and(|tls| tls.required);
        let visit = async {
            let greeting = Handshake::greet(Stream::Plain(socket), peer, tls_required);
            let handshake = self.by(deadline, greeting).await?;
            self.attend(Visitor { handshake, address, deadline, permit }, None).await
        };
        log_end(address, visit.await);
    }

    async fn take_over(self: Rc<Self>, (mut visitor, choice): Arrival<E>) {
        let address = visitor.address;
        let visit = async {
            visitor.handshake.stream.join_core()?;
            self.attend(visitor, Some(choice)).await
        };
        log_end(address, visit.await);
    }

    /// Negotiates, then serves the connection or passes it to another core.
    async fn attend(&self, mut visitor: Visitor, mut chosen: Option<Choice<E::Key>>) -> io::Result<()> {
        let (gateway, deadline) = (&*self.gateway, visitor.deadline);
        loop {
            if chosen.is_none() {
                let negotiation = visitor.handshake.negotiate(&self.exports, gateway.security.as_ref());
                chosen = self.by(deadline, negotiation).await?;
            }
            let Some(choice) = chosen.take() else { return Ok(()) };
            if choice.export.core != self.index {
                visitor.handshake.stream.leave_core()?;
                // This fails only if that core has stopped.
                let _ = self.doors[choice.export.core].send((visitor, choice)).await;
                return Ok(());
            }
            let attach = async {
                let session = gateway.sessions.try_acquire().map_err(|_| {
                    let limit = gateway.limits.connections;
                    let message = format!("this node has its limit of {limit} NBD connections; close some");
                    Failure::new(FailureKind::Denied, message)
                })?;
                Ok((session, self.exports.attach(&choice.export.key).await?))
            };
            // Not under the deadline: an attach dropped half way could leave a session behind.
            match attach.await {
                Ok((_session, device)) => {
                    let terms = self.by(deadline, visitor.handshake.accept(&choice)).await?;
                    drop(visitor.permit);
                    let stream = visitor.handshake.stream;
                    return transmit::serve(gateway, &self.memory, stream, &device, terms, &choice.name)
                        .await;
                }
                Err(failure) => self.by(deadline, visitor.handshake.refuse(&choice, failure)).await?,
            }
        }
    }

    /// Runs a step of a handshake, unless its time runs out or the gateway stops.
    async fn by<T>(&self, deadline: Instant, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        match self.gateway.until_stopped(timeout_at(deadline, step)).await {
            Some(Ok(outcome)) => outcome,
            Some(Err(_)) => Err(io::Error::other("its handshake took too long")),
            None => Err(ErrorKind::ConnectionAborted.into()),
        }
    }
}

fn log_end(address: Option<SocketAddr>, outcome: io::Result<()>) {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let Err(error) = outcome else { return };
    let client = address.map_or("the Unix socket".to_owned(), |address| address.to_string());
    // Plenty of clients leave without a goodbye.
    if matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof) {
        tracing::debug!("an NBD client at {client} left: {error}");
    } else {
        tracing::warn!("dropped an NBD client at {client}: {error}");
    }
}
