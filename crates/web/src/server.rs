//! Accepting connections, and dealing them out to the cores.
//!
//! Core 0 accepts, and gives each connection to the core that has the fewest. The kernel's own
//! spreading is by hash, which is uneven for the dozen connections of a typical client.

use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use varve_client::{Client, Cores};
use varve_io::LocalFuture;
use varve_listen::{Port, Security, Unusable};

use crate::config::{BindError, Config, Limits};
use crate::{Request, Response, connection};

/// Connections over the limit that are being told so. Further ones are just closed.
const MAX_REFUSALS: usize = 128;
/// How long a shutdown waits for requests to finish.
const STOP_TIME: Duration = Duration::from_secs(5);

pub(crate) type Handler = Box<dyn Fn(Request) -> LocalFuture<'static, Response>>;

/// A port that is bound, but not yet served. Clients that connect meanwhile wait.
pub struct Listeners {
    listener: Port,
    address: SocketAddr,
    security: Option<Security>,
    limits: Limits,
}

impl Listeners {
    /// Loads the TLS files and binds the port. Needs no runtime.
    pub fn bind(Config { address, tls }: Config) -> Result<Self, BindError> {
        let security = tls.as_ref().map(Security::load).transpose();
        let security =
            security.map_err(|Unusable { role, path, cause }| BindError::Tls { role, path, cause })?;
        let failed = |cause| BindError::Tcp { address, cause };
        let listener = Port::bind(address).map_err(failed)?;
        let address = listener.address();
        Ok(Self { listener, address, security, limits: Limits::default() })
    }

    /// Replaces the default limits.
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// With the port that the kernel picked, if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn aliases(&self) -> varve_listen::Aliases {
        self.listener.aliases()
    }

    /// Starts serving, and returns at once. `make` runs once on each core, and gives its handler.
    pub fn serve<H>(self, cores: Cores, make: impl Fn(Client) -> H + Send + Sync + 'static) -> Server
    where
        H: AsyncFn(Request) -> Response + 'static,
    {
        let (server, shares) = self.share(cores.count());
        let make = Arc::new(make);
        for (core, share) in shares.into_iter().enumerate() {
            let make = make.clone();
            cores.spawn(core, move |client| share.serve(boxed(make(client))));
        }
        server
    }

    pub(crate) fn share(self, count: usize) -> (Server, Vec<Share>) {
        let gateway = Arc::new(Gateway {
            limits: self.limits,
            security: self.security,
            places: Arc::new(Semaphore::new(self.limits.connections as usize + 1)),
            loads: (0..count).map(|_| AtomicU32::new(0)).collect(),
            stopping: AtomicBool::new(false),
            stop: Notify::new(),
        });
        let (doors, arrivals): (Vec<_>, Vec<_>) = (0..count).map(|_| mpsc::unbounded_channel()).unzip();
        let _place = gateway.places.clone().try_acquire_owned().expect("there is one for the listener");
        let mut entrance = Some(Entrance { listener: self.listener, doors, _place });
        let share =
            |(core, arrivals)| Share { core, gateway: gateway.clone(), arrivals, entrance: entrance.take() };
        let shares = arrivals.into_iter().enumerate().map(share).collect();
        (Server { gateway }, shares)
    }
}

pub(crate) fn boxed(handler: impl AsyncFn(Request) -> Response + 'static) -> Handler {
    let handler = Rc::new(handler);
    Box::new(move |request| {
        let handler = handler.clone();
        Box::pin(async move { handler(request).await })
    })
}

/// A running server. Dropping this leaves it running.
pub struct Server {
    gateway: Arc<Gateway>,
}

impl Server {
    /// Takes no more connections or requests, and answers those in flight. Call it before stopping
    /// the node.
    pub async fn stop(self) {
        let gateway = &self.gateway;
        gateway.stopping.store(true, Ordering::SeqCst);
        gateway.stop.notify_waiters();
        if timeout(STOP_TIME, gateway.places.acquire_many(gateway.limits.connections + 1)).await.is_err() {
            tracing::warn!("stopping without waiting longer for S3 and Swift requests to finish");
        }
    }
}

/// What all cores share.
pub(crate) struct Gateway {
    pub limits: Limits,
    pub security: Option<Security>,
    /// One for each connection, and one for the listener, so that a shutdown waits for it to close.
    places: Arc<Semaphore>,
    /// The connections of each core.
    loads: Box<[AtomicU32]>,
    stopping: AtomicBool,
    stop: Notify,
}

impl Gateway {
    /// `None` if the server stops first.
    pub async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut stop = std::pin::pin!(self.stop.notified());
        let mut work = std::pin::pin!(work);
        let mut listening = false;
        std::future::poll_fn(|context| {
            // Polling `stop` takes a lock that all cores share. Once is enough: a task's waker is constant.
            let heard = !std::mem::replace(&mut listening, true) && stop.as_mut().poll(context).is_ready();
            if heard || self.stopping.load(Ordering::SeqCst) {
                return None.into();
            }
            work.as_mut().poll(context).map(Some)
        })
        .await
    }
}

struct Arrival {
    socket: TcpStream,
    peer: SocketAddr,
    admitted: bool,
    /// Among the connections or the refusals. That bounds the channels too.
    permit: OwnedSemaphorePermit,
}

struct Entrance {
    listener: Port,
    doors: Vec<mpsc::UnboundedSender<Arrival>>,
    _place: OwnedSemaphorePermit,
}

impl Entrance {
    async fn admit(self, gateway: &Gateway) {
        let mut listener = match self.listener.listen() {
            Ok(listener) => listener,
            Err(error) => return tracing::error!("cannot serve S3 and Swift: {error}; restart the node"),
        };
        let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
        let mut last = 0;
        loop {
            let accepted = listener.accept().await;
            let (socket, peer) = match accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))) {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept an HTTP connection: {error}");
                    // Most likely out of file descriptors, which trying again at once will not cure.
                    sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            let place = gateway.places.clone().try_acquire_owned();
            let admitted = place.is_ok();
            let Ok(permit) = place.or_else(|_| refusals.clone().try_acquire_owned()) else { continue };
            let in_turn = (1..=self.doors.len()).map(|step| (last + step) % self.doors.len());
            last = in_turn
                .min_by_key(|&core| gateway.loads[core].load(Ordering::Relaxed))
                .expect("a node has a core");
            gateway.loads[last].fetch_add(1, Ordering::Relaxed);
            // This fails only if that core has stopped.
            let _ = self.doors[last].send(Arrival { socket, peer, admitted, permit });
        }
    }
}

/// One core's part of the server.
pub(crate) struct Share {
    core: usize,
    gateway: Arc<Gateway>,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    entrance: Option<Entrance>,
}

impl Share {
    /// Boxed, so that the path of a request is compiled in this crate and not in the caller's.
    pub fn serve(self, handler: Handler) -> LocalFuture<'static, ()> {
        Box::pin(self.run(Rc::new(handler)))
    }

    async fn run(mut self, handler: Rc<Handler>) {
        if let Some(entrance) = self.entrance {
            let gateway = self.gateway.clone();
            spawn_local(async move { gateway.until_stopped(entrance.admit(&gateway)).await });
        }
        while let Some(Arrival { socket, peer, admitted, permit }) = self.arrivals.recv().await {
            let (core, gateway, handler) = (self.core, self.gateway.clone(), handler.clone());
            spawn_local(async move {
                if let Ok(socket) = tokio::net::TcpStream::from_std(socket) {
                    connection::serve(&gateway, admitted.then_some(&*handler), socket, peer).await;
                }
                gateway.loads[core].fetch_sub(1, Ordering::Relaxed);
                drop(permit);
            });
        }
    }
}
