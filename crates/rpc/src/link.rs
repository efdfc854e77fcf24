//! The calling side: one core's links to other nodes.
//!
//! Invariants:
//! - Every call ends. A link that has calls under way and stays silent is given up, and they all
//!   fail. Silence is counted in ticks, so a pause of this process is not held against a peer.
//! - A link that fails, in use or idle, is held against its node, unless it is stale: it leads to a
//!   process or an address that the node is known to have left. No call is sent on a stale link.

use crate::frame::{HELLO, Inbox, Outbox, PING, REFUSAL, REPLY};
use crate::life::{Life, meet};
use crate::message::{Lane, Message, Request};
use crate::network::{Network, Stream};
use crate::{Directory, Hello, PROTOCOL, TICK};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};
use varve_cluster::NodeId;

const SILENT_TICKS: u32 = 4;
const IDLE_TICKS: u32 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peer {
    pub node: NodeId,
    /// Taken modulo the number that the node has.
    pub core: u32,
}

/// The call may have run, may yet run, or may never arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} does not answer")]
pub struct NoAnswer(pub NodeId);

impl From<NoAnswer> for varve_io::Error {
    fn from(silence: NoAnswer) -> Self {
        varve_io::error!(Unavailable, "{silence}; see `varve status`")
    }
}

#[derive(Clone)]
pub struct Links(Rc<Shared>);

struct Shared {
    /// A single machine has none.
    network: Option<Arc<dyn Network>>,
    directory: Arc<dyn Directory>,
    open: RefCell<BTreeMap<(Peer, Lane), Rc<Link>>>,
    troubles: RefCell<BTreeMap<NodeId, String>>,
}

struct Link {
    node: NodeId,
    address: Option<String>,
    /// The process that has answered the greeting, or until then the one that is expected to.
    life: RefCell<Option<Arc<Life>>>,
    greeted: Cell<bool>,
    /// Another link has taken its place.
    replaced: Notify,
    outbox: RefCell<Outbox>,
    /// Each caller bounds its own calls, which bounds these.
    calls: RefCell<BTreeMap<u64, oneshot::Sender<Message>>>,
    last_call: Cell<u64>,
}

impl Links {
    pub fn new(network: Option<Arc<dyn Network>>, directory: Arc<dyn Directory>) -> Self {
        Self(Rc::new(Shared { network, directory, open: RefCell::default(), troubles: RefCell::default() }))
    }

    /// Sends `request` at once. It runs to its end even if the future is dropped.
    pub fn call<R: Request>(
        &self,
        peer: Peer,
        request: &R,
    ) -> impl Future<Output = Result<R::Reply, NoAnswer>> + use<R> {
        let link = self.link(peer, R::LANE);
        let (call, (reply, outcome)) = (link.last_call.get() + 1, oneshot::channel());
        link.last_call.set(call);
        link.calls.borrow_mut().insert(call, reply);
        link.outbox.borrow_mut().push(R::METHOD, call, request);
        async move { outcome.await.ok().and_then(Message::decode).ok_or(NoAnswer(peer.node)) }
    }

    /// Why the last link to the node failed.
    pub fn trouble(&self, node: NodeId) -> Option<String> {
        self.0.troubles.borrow().get(&node).cloned()
    }

    fn link(&self, peer: Peer, lane: Lane) -> Rc<Link> {
        let (directory, mut open) = (&*self.0.directory, self.0.open.borrow_mut());
        if let Some(link) = open.get(&(peer, lane)) {
            if !link.is_stale(directory) {
                return link.clone();
            }
            link.replaced.notify_one();
        }
        let link = Rc::new(Link::new(directory, peer.node, lane));
        open.insert((peer, lane), link.clone());
        tokio::task::spawn_local(self.0.clone().run(peer, lane, link.clone()));
        link
    }
}

impl Shared {
    /// A link's task. Its calls fail when it ends.
    async fn run(self: Rc<Self>, peer: Peer, lane: Lane, link: Rc<Link>) {
        let directory = &*self.directory;
        let outcome = tokio::select! {
            biased;
            () = link.replaced.notified() => return,
            outcome = async { link.carry(directory, self.connect(peer, &link).await?).await } => outcome,
        };
        self.open.borrow_mut().remove(&(peer, lane));
        if let Err(error) = outcome
            && !link.is_stale(directory)
        {
            self.troubles.borrow_mut().insert(peer.node, error.to_string());
            directory.lose(peer.node);
        }
    }

    async fn connect(&self, peer: Peer, link: &Link) -> io::Result<Stream> {
        let address = link.address.as_deref().filter(|address| !address.is_empty());
        let (network, address) =
            self.network.as_ref().zip(address).ok_or_else(|| io::Error::other("it has no address"))?;
        let mut connecting = network.connect(peer.node, address, peer.core);
        for _ in 0..SILENT_TICKS {
            if let Ok(outcome) = timeout(TICK, &mut connecting).await {
                return outcome;
            }
            if link.is_stale(&*self.directory) {
                break;
            }
        }
        Err(io::Error::other("it does not take a connection"))
    }
}

impl Link {
    fn new(directory: &dyn Directory, node: NodeId, lane: Lane) -> Self {
        let (mut outbox, lives) = (Outbox::default(), directory.lives());
        outbox.push(
            HELLO,
            0,
            &Hello { protocol: PROTOCOL, cluster: directory.cluster(), lane, life: lives.own },
        );
        Self {
            node,
            address: directory.address(node),
            life: lives.of(node).into(),
            greeted: false.into(),
            replaced: Notify::new(),
            outbox: outbox.into(),
            calls: RefCell::default(),
            last_call: 0.into(),
        }
    }

    /// Once the greeting is answered, this takes no lock.
    fn is_stale(&self, directory: &dyn Directory) -> bool {
        self.life.borrow().as_ref().is_some_and(|life| life.has_ended())
            || (!self.greeted.get() && directory.address(self.node) != self.address)
    }

    fn take_greeting(&self, directory: &dyn Directory, message: Message) -> io::Result<()> {
        let id = message.decode().ok_or_else(|| io::Error::other("its greeting is not understood"))?;
        self.life.replace(Some(meet(directory, self.node, id)));
        self.greeted.set(true);
        Ok(())
    }

    /// Returns `Ok` once the link has long been idle, or is stale.
    async fn carry(&self, directory: &dyn Directory, mut stream: Stream) -> io::Result<()> {
        let (mut inbox, mut tick, mut quiet_ticks, mut silent_ticks) =
            (Inbox::default(), pin!(sleep(TICK)), 0, 0);
        poll_fn(|context| {
            while let Poll::Ready((header, message)) = inbox.poll_next(context, &mut stream)? {
                if header.method.get() == u32::from(REFUSAL) {
                    let why = message.decode::<String>().unwrap_or_default();
                    return Poll::Ready(Err(io::Error::other(format!("it refuses this node: {why}"))));
                }
                if header.method.get() == u32::from(HELLO) {
                    self.take_greeting(directory, message)?;
                } else if header.method.get() == u32::from(REPLY)
                    && let Some(caller) = self.calls.borrow_mut().remove(&header.call.get())
                {
                    // It may have stopped waiting.
                    let _ = caller.send(message);
                }
            }
            let mut outbox = self.outbox.borrow_mut();
            while tick.as_mut().poll(context).is_ready() {
                tick.as_mut().reset(Instant::now() + TICK);
                let (waiting, heard) = (!self.calls.borrow().is_empty(), std::mem::take(&mut inbox.heard));
                quiet_ticks = if waiting || heard { 0 } else { quiet_ticks + 1 };
                silent_ticks = if waiting && !heard { silent_ticks + 1 } else { 0 };
                if silent_ticks > SILENT_TICKS {
                    return Poll::Ready(Err(io::Error::other("it has fallen silent")));
                }
                if quiet_ticks > IDLE_TICKS || self.is_stale(directory) {
                    return Poll::Ready(Ok(()));
                }
                if silent_ticks > 0 {
                    outbox.push(PING, 0, &());
                }
            }
            let _ = outbox.poll_send(context, &mut stream)?;
            outbox.task = Some(context.waker().clone());
            Poll::Pending
        })
        .await
    }
}
