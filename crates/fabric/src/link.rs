//! One connection, from its login on one core to its commands on another.
//!
//! Invariant: a connection counts against the limit until its last command has finished.

use crate::budget::Account;
use crate::{Charge, Fabric, Inbox, Outbox, Use, in_time};
use bytes::BytesMut;
use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::{sleep, timeout};
use varve_volume::Protocol;

/// How long last words may take.
const LINGER_TIME: Duration = Duration::from_secs(2);

const LOOK_PAUSE: Duration = Duration::from_millis(50);
const DISCOVERY_TIME: Duration = Duration::from_secs(120);

pub struct Link {
    pub inbox: Inbox,
    sink: OwnedWriteHalf,
    ends: Ends,
}

struct Ends {
    fabric: Arc<Fabric>,
    protocol: Protocol,
    local: SocketAddr,
    peer: SocketAddr,
    /// Among the logins at first, so those who never finish one take nothing from those who have.
    permit: OwnedSemaphorePermit,
    /// Its identity. A session for discovery has none.
    volume: Option<u64>,
}

/// A connection between cores.
pub struct Parked(std::net::TcpStream, BytesMut, Ends);

impl Parked {
    pub fn resume(self) -> io::Result<Link> {
        let (source, sink) = TcpStream::from_std(self.0)?.into_split();
        Ok(Link { inbox: Inbox { source, buffer: self.1 }, sink, ends: self.2 })
    }
}

impl Link {
    pub(crate) fn new(
        (fabric, protocol): (Arc<Fabric>, Protocol),
        stream: TcpStream,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<Self> {
        let plain = |at: SocketAddr| SocketAddr::new(at.ip().to_canonical(), at.port());
        let (local, peer) = (plain(stream.local_addr()?), plain(stream.peer_addr()?));
        let ((source, sink), ends) =
            (stream.into_split(), Ends { fabric, protocol, local, peer, permit, volume: None });
        Ok(Self { inbox: Inbox { source, buffer: BytesMut::new() }, sink, ends })
    }

    pub fn fabric(&self) -> &Arc<Fabric> {
        &self.ends.fabric
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.ends.protocol
    }

    pub fn local(&self) -> SocketAddr {
        self.ends.local
    }

    pub fn peer(&self) -> SocketAddr {
        self.ends.peer
    }

    pub async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        in_time(self.sink.write_all(message)).await
    }

    /// Sends a refusal. Closing with bytes unread would reset the connection, and could lose it.
    pub async fn send_last(&mut self, message: &[u8]) {
        if self.send(message).await.is_ok() && self.sink.shutdown().await.is_ok() {
            let _ = timeout(LINGER_TIME, self.inbox.skip(usize::MAX)).await;
        }
    }

    /// Counts it as logged in to a volume or for discovery, unless the node has its limit of those.
    /// Discovery admits anyone, so it has places and memory of its own.
    pub fn admit(&mut self, volume: Option<u64>) -> bool {
        let Fabric { sessions, discoveries, .. } = &*self.ends.fabric;
        let permit = if volume.is_some() { sessions } else { discoveries }.clone().try_acquire_owned();
        self.ends.volume = volume;
        permit.map(|permit| self.ends.permit = permit).is_ok()
    }

    pub fn park(self) -> io::Result<Parked> {
        let stream = self.inbox.source.reunite(self.sink).expect("they are one socket's halves");
        Ok(Parked(stream.into_std()?, self.inbox.buffer, self.ends))
    }

    /// Logs why the connection has ended.
    pub fn reporter(&self) -> impl FnOnce(io::Result<()>) + Send + use<> {
        let (protocol, peer) = (self.ends.protocol, self.ends.peer);
        move |outcome| match outcome {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                tracing::warn!("dropped an {protocol} initiator at {peer}: {error}");
            }
            Err(error) => tracing::debug!("an {protocol} initiator at {peer} left: {error}"),
            Ok(()) => {}
        }
    }

    /// Runs `read` while replies are sent. `lost` is called as soon as the connection takes no more commands.
    pub async fn converse(
        self,
        read: impl AsyncFnOnce(&mut Inbox, Rc<Wire>) -> io::Result<()>,
        lost: impl FnOnce(),
    ) -> io::Result<()> {
        let Self { mut inbox, mut sink, ends } = self;
        let (account, outbox) = (ends.fabric.account(ends.volume), Outbox::default());
        let wire = Rc::new(Wire {
            outbox,
            account,
            ends,
            cause: None.into(),
            is_over: false.into(),
            over: Notify::new(),
        });
        let (outcome, can_send) = {
            let mut pump = pin!(wire.outbox.pump(&mut sink));
            let (outcome, can_send) = tokio::select! {
                biased;
                () = wire.ended() => (wire.cause.take().map_or(Ok(()), Err), true),
                () = wire.ends.fabric.stopped() => (Ok(()), true),
                () = sleep(DISCOVERY_TIME), if wire.ends.volume.is_none() => (Ok(()), true),
                outcome = read(&mut inbox, wire.clone()) => (outcome, true),
                error = &mut pump => (Err(error), false),
            };
            lost();
            wire.hang_up(None);
            if can_send {
                let flush = async {
                    tokio::select! { _ = pump => {}, () = wire.outbox.down_to(0) => {} }
                };
                let _ = timeout(LINGER_TIME, flush).await;
            }
            (outcome, can_send)
        };
        wire.outbox.close();
        if can_send && sink.shutdown().await.is_ok() && outcome.is_err() {
            let _ = timeout(LINGER_TIME, inbox.skip(usize::MAX)).await;
        }
        outcome
    }
}

/// What a connection's commands share.
pub struct Wire {
    pub outbox: Outbox,
    account: Arc<Account>,
    ends: Ends,
    cause: RefCell<Option<io::Error>>,
    is_over: Cell<bool>,
    over: Notify,
}

impl Wire {
    /// Ends the connection, and lets nothing further into it.
    pub fn hang_up(&self, cause: Option<io::Error>) {
        if !self.is_over.replace(true) {
            self.cause.replace(cause);
            self.outbox.seal();
            self.over.notify_waiters();
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_over.get()
    }

    pub async fn ended(&self) {
        if !self.is_over() {
            self.over.notified().await;
        }
    }

    pub fn try_take(&self, purpose: Use, bytes: u32) -> Option<Charge> {
        self.account.try_take(purpose, bytes)
    }

    /// `None` if the connection ends first.
    pub async fn take(&self, purpose: Use, bytes: u32) -> Option<Charge> {
        if let Some(charge) = self.try_take(purpose, bytes) {
            return Some(charge);
        }
        let wait = async {
            tokio::select! {
                biased;
                () = self.ended() => None,
                charge = self.account.take(purpose, bytes) => Some(charge),
            }
        };
        Box::pin(wait).await
    }

    /// For the reader. An initiator that gave up during the wait may have sent newer data by another path.
    pub async fn take_for(&self, inbox: &Inbox, bytes: u32) -> io::Result<Charge> {
        if let Some(charge) = self.try_take(Use::Whole, bytes) {
            return Ok(charge);
        }
        let abandoned = async {
            while !inbox.is_abandoned() {
                sleep(LOOK_PAUSE).await;
            }
        };
        let wait = async {
            tokio::select! { charge = self.take(Use::Whole, bytes) => charge, () = abandoned => None }
        };
        let charge = Box::pin(wait).await.filter(|_| !inbox.is_abandoned());
        charge.ok_or_else(|| ErrorKind::ConnectionAborted.into())
    }
}
