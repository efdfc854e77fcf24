//! A mount's connections, and what it knows of the nodes' addresses.
//!
//! Invariant: a request waits at most [`DIAL_WAIT`] for the node that it prefers while another answers.

use crate::Token;
use crate::handshake::{self, Channel, Preamble, Rebuff, Welcome};
use crate::line::Line;
use crate::message::Lane;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use varve_cluster::NodeId;
use varve_io::{Error, error};

const DIAL_TIME: Duration = Duration::from_secs(6);
/// Also how long one address has before the next is tried beside it.
const DIAL_WAIT: Duration = Duration::from_millis(300);
/// Between tries of an address that has failed, while another answers.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The same while none does.
const SEARCH_PAUSE: Duration = Duration::from_millis(200);
const LOOK_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub lane: Lane,
    pub address: SocketAddr,
    pub core: u32,
}

enum Slot {
    Dialing(Instant),
    Up(Rc<Line>),
}

/// The last that was seen of an address, if that was a failure.
struct Trouble {
    at: Instant,
    rebuff: Option<Rebuff>,
    why: String,
}

/// No address leads anywhere just now.
pub enum Stuck {
    Refused,
    /// Some node is there, and may soon serve.
    Busy(Error),
    Unreachable(Error),
}

pub struct Lines {
    token: Token,
    connector: TlsConnector,
    /// For when any core will do.
    pub seed: u32,
    pub read_only: Cell<bool>,
    /// As the nodes tell it.
    listed: RefCell<BTreeMap<NodeId, SocketAddr>>,
    /// Where each has last answered, which may be through a translated address.
    met: RefCell<BTreeMap<NodeId, SocketAddr>>,
    slots: RefCell<BTreeMap<Target, Slot>>,
    troubles: RefCell<BTreeMap<SocketAddr, Trouble>>,
    changed: Notify,
}

impl Lines {
    pub fn new(token: Token) -> Rc<Self> {
        Rc::new(Self {
            token,
            connector: handshake::connector(),
            seed: varve_io::entropy() as u32,
            read_only: Cell::new(false),
            listed: RefCell::default(),
            met: RefCell::default(),
            slots: RefCell::default(),
            troubles: RefCell::default(),
            changed: Notify::new(),
        })
    }

    pub fn learn(&self, nodes: Vec<(NodeId, SocketAddr)>) {
        // Seen from another machine, a loopback address would lead to that machine itself.
        let is_local = self.token.addresses.iter().any(|address| address.ip().is_loopback());
        let is_usable = |(_, address): &(_, SocketAddr)| {
            !address.ip().is_unspecified() && (is_local || !address.ip().is_loopback())
        };
        self.met.borrow_mut().retain(|met, _| nodes.iter().any(|(node, _)| node == met));
        self.listed.replace(nodes.into_iter().filter(is_usable).collect());
        let known = self.addresses();
        self.troubles.borrow_mut().retain(|address, _| known.binary_search(address).is_ok());
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.listed.borrow().keys().copied().collect()
    }

    pub fn is_cluster(&self) -> bool {
        self.listed.borrow().len() > 1
    }

    pub fn address_of(&self, node: NodeId) -> Option<SocketAddr> {
        self.met.borrow().get(&node).copied().or_else(|| self.listed.borrow().get(&node).copied())
    }

    /// In order.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut all: Vec<_> = self.listed.borrow().values().chain(&self.token.addresses).copied().collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    /// Whether the target's line is up, or its address worked when it was last used. If not, it is
    /// tried again in time.
    pub fn is_well(self: &Rc<Self>, target: Target) -> bool {
        let failed_at = self.troubles.borrow().get(&target.address).map(|trouble| trouble.at);
        if failed_at.is_some_and(|at| at.elapsed() >= RETRY_PAUSE) {
            self.dial(target);
        }
        failed_at.is_none() || self.up(target).is_some()
    }

    fn up(&self, target: Target) -> Option<Rc<Line>> {
        match self.slots.borrow().get(&target)? {
            Slot::Up(line) => Some(line.clone()),
            Slot::Dialing(_) => None,
        }
    }

    /// The line that is wanted if it can be had, and otherwise any of that lane.
    pub async fn get(self: &Rc<Self>, lane: Lane, wanted: Option<Target>) -> Result<Rc<Line>, Stuck> {
        let began = Instant::now();
        loop {
            let wanted = wanted.filter(|target| self.is_well(*target));
            if let Some(line) = wanted.and_then(|target| self.up(target)) {
                return Ok(line);
            }
            if wanted.is_none_or(|target| self.dial(target).elapsed() >= DIAL_WAIT) {
                if let Some(line) = self.any(lane) {
                    return Ok(line);
                }
                self.search(lane, began)?;
            }
            let _ = timeout(LOOK_PAUSE, self.changed.notified()).await;
        }
    }

    fn any(&self, lane: Lane) -> Option<Rc<Line>> {
        let slots = self.slots.borrow();
        slots.keys().filter(|target| target.lane == lane).find_map(|target| self.up(*target))
    }

    /// Dials the next address when that is due. Fails once all have been tried since `began`.
    fn search(self: &Rc<Self>, lane: Lane, began: Instant) -> Result<(), Stuck> {
        let (mut addresses, troubles) = (self.addresses(), self.troubles.borrow());
        let is_recent = |trouble: &&Trouble| trouble.at + SEARCH_PAUSE >= began;
        let failed: Vec<_> =
            addresses.iter().filter_map(|address| troubles.get(address).filter(is_recent)).collect();
        let count = |rebuff| failed.iter().filter(|trouble| trouble.rebuff == Some(rebuff)).count();
        // One refusal may come from another cluster that has taken over an address.
        if count(Rebuff::Refused) >= if failed.len() == addresses.len() { 1 } else { 2 } {
            return Err(Stuck::Refused);
        }
        if failed.len() == addresses.len() {
            let causes: Vec<_> = failed.iter().take(3).map(|trouble| &*trouble.why).collect();
            let error =
                error!(Unavailable, "no node serves the share {}: {}", self.token.share, causes.join("; "));
            return Err(if count(Rebuff::Busy) > 0 { Stuck::Busy(error) } else { Stuck::Unreachable(error) });
        }
        let slots = self.slots.borrow();
        let dialing = || {
            slots.iter().filter_map(|(target, slot)| match slot {
                Slot::Dialing(since) if target.lane == lane => Some((target.address, *since)),
                _ => None,
            })
        };
        if dialing().any(|(_, since)| since.elapsed() < DIAL_WAIT) {
            return Ok(());
        }
        let turn = self.seed as usize % addresses.len();
        addresses.rotate_left(turn);
        addresses.retain(|address| dialing().all(|(other, _)| other != *address));
        addresses.retain(|address| troubles.get(address).filter(is_recent).is_none());
        let next =
            addresses.into_iter().min_by_key(|address| troubles.get(address).map(|trouble| trouble.at));
        drop(slots);
        if let Some(address) = next {
            self.dial(Target { lane, address, core: self.seed });
        }
        Ok(())
    }

    /// Starts to connect, unless that has been done. Returns when it began.
    fn dial(self: &Rc<Self>, target: Target) -> Instant {
        let (mut slots, now) = (self.slots.borrow_mut(), Instant::now());
        match slots.get(&target) {
            Some(Slot::Dialing(since)) => return *since,
            Some(Slot::Up(_)) => return now,
            None => slots.insert(target, Slot::Dialing(now)),
        };
        tokio::task::spawn_local(self.clone().run(target));
        now
    }

    async fn run(self: Rc<Self>, target: Target) {
        let late = |_| Err(io::Error::other("it does not answer"));
        let mut is_silent = false;
        let failure = match timeout(DIAL_TIME, self.connect(target)).await.unwrap_or_else(late) {
            Ok(Ok((welcome, channel))) => {
                let line = Rc::new(Line::new(&channel));
                self.read_only.set(welcome.read_only);
                self.met.borrow_mut().retain(|_, address| *address != target.address);
                self.met.borrow_mut().insert(welcome.node, target.address);
                self.troubles.borrow_mut().remove(&target.address);
                self.slots.borrow_mut().insert(target, Slot::Up(line.clone()));
                self.changed.notify_waiters();
                let error = line.carry(channel).await.err();
                if self.up(target).is_none_or(|present| !Rc::ptr_eq(&present, &line)) {
                    return;
                }
                is_silent = error.as_ref().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut);
                error.map(|error| (None, error.to_string()))
            }
            Ok(Err(Rebuff::Refused)) => Some((Some(Rebuff::Refused), "it refuses the key".into())),
            Ok(Err(Rebuff::Busy)) => Some((Some(Rebuff::Busy), "it cannot serve mounts just now".into())),
            Err(error) => Some((None, error.to_string())),
        };
        self.slots.borrow_mut().remove(&target);
        if let Some((rebuff, why)) = failure {
            let why = format!("{}: {why}", target.address);
            tracing::debug!("a connection has failed: {why}");
            self.met.borrow_mut().retain(|_, address| *address != target.address);
            self.troubles.borrow_mut().insert(target.address, Trouble { at: Instant::now(), rebuff, why });
            if is_silent {
                self.abandon(target.address);
            }
        }
        self.changed.notify_waiters();
    }

    /// Spares the other lines to a node from each finding out that it has fallen silent.
    fn abandon(&self, address: SocketAddr) {
        self.slots.borrow_mut().retain(|target, slot| match slot {
            Slot::Up(line) if target.address == address => {
                line.close();
                false
            }
            _ => true,
        });
    }

    async fn connect(&self, target: Target) -> io::Result<Result<(Welcome, Channel), Rebuff>> {
        let socket = TcpStream::connect(target.address).await?;
        socket.set_nodelay(true)?;
        // Otherwise the kernel would go on sending requests that have since been repeated elsewhere.
        socket.set_zero_linger()?;
        let preamble = Preamble { lane: target.lane, core: target.core };
        handshake::call(socket, &self.connector, preamble, &self.token).await
    }
}
