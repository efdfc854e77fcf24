//! Finds a store's owner, and runs an operation there.
//!
//! Invariant: an operation is sent again only if it is known not to have begun, or is repeatable.

use crate::{Client, offline};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{NodeId, StoreId, StoreRecord};
use varve_io::{Error, ErrorKind, Result};
use varve_pool::Shelf;
use varve_rpc::{Lane, NoAnswer, Peer, Request, Server};
use varve_store::Store;

/// A request to a store's owner.
pub trait Operation: Clone + Serialize + DeserializeOwned + Send + 'static {
    /// See [`Request::METHOD`].
    const METHOD: u16;
    /// Running it twice does no harm.
    const REPEATABLE: bool = false;
    /// How long a cluster may look for an owner. The default outlasts a takeover.
    const PATIENCE: Duration = Duration::from_secs(15);
    const LANE: Lane = Lane::Store;
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    /// About how much data the reply holds.
    fn reply_bytes(&self) -> usize {
        0
    }

    fn run(self, store: &Store) -> impl Future<Output = Result<Self::Reply>>;

    /// Starts, on the owner's core, whatever is to go on after a run that has succeeded.
    fn follow_up(_: &Self::Reply, _: &Client, _: &Store) {}
}

#[derive(Serialize, Deserialize)]
struct Addressed<O>(StoreId, O);

impl<O: Operation> Request for Addressed<O> {
    const METHOD: u16 = O::METHOD;
    const LANE: Lane = O::LANE;
    /// `None` if the core does not own the store.
    type Reply = Option<Result<O::Reply>>;

    fn reply_bytes(&self) -> usize {
        self.1.reply_bytes()
    }
}

/// Where stores of other nodes were last found.
#[derive(Default)]
pub(crate) struct Routes {
    owners: BTreeMap<StoreId, Peer>,
    /// The shelf's count when the owners were last checked.
    departures: u64,
}

impl Routes {
    /// Forgets the owners that have died, or left the cluster, since this core last looked.
    fn get(&mut self, shelf: &Shelf, store: StoreId) -> Option<Peer> {
        let departures = shelf.departures();
        if std::mem::replace(&mut self.departures, departures) != departures {
            let inventory = shelf.inventory();
            self.owners.retain(|_, peer| inventory.reached.contains(&peer.node));
        }
        self.owners.get(&store).copied()
    }
}

/// Pauses between tries: short at first for a planned move, and never long after a takeover.
pub(crate) struct Backoff {
    began: Instant,
    pause: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self { began: Instant::now(), pause: Duration::ZERO }
    }

    /// Gives back the error once `patience` is used up.
    pub async fn wait(&mut self, patience: Duration, error: Error) -> Result<()> {
        if self.began.elapsed() >= patience {
            return Err(error);
        }
        if !self.pause.is_zero() {
            sleep(self.pause).await;
        }
        self.pause = (self.began.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(250));
        Ok(())
    }
}

impl Client {
    /// Lets other nodes run this kind of operation on the core's stores.
    pub fn answer<O: Operation>(&self, server: &mut Server) {
        let client = self.clone();
        server.answer(move |Addressed::<O>(store, operation)| {
            let (store, client) = (client.owned(store).ok(), client.clone());
            async move {
                let store = store?;
                Some(operation.run(&store).await.inspect(|reply| O::follow_up(reply, &client, &store)))
            }
        });
    }

    /// Runs `operation` at the store's owner. After `Unavailable` it may have run, or may yet.
    pub async fn call<O: Operation>(&self, store: StoreId, operation: O) -> Result<O::Reply> {
        let mut backoff = Backoff::new();
        loop {
            let error = match self.send(store, operation.clone()).await {
                Ok(Err(error)) if O::REPEATABLE && error.kind == ErrorKind::Unavailable => error,
                Ok(outcome) => return outcome,
                Err(unsent) => unsent,
            };
            backoff
                .wait(if self.cores().is_clustered() { O::PATIENCE } else { Duration::ZERO }, error)
                .await?;
        }
    }

    /// One try. The outer error means that the operation has not begun, and never will.
    pub(crate) async fn send<O: Operation>(&self, store: StoreId, operation: O) -> Result<Result<O::Reply>> {
        let here = self.0.owned.borrow().get(&store).cloned();
        match here {
            Some(store) => Ok(operation.run(&store).await.inspect(|reply| O::follow_up(reply, self, &store))),
            None => Box::pin(self.send_away(store, operation)).await,
        }
    }

    async fn send_away<O: Operation>(&self, store: StoreId, operation: O) -> Result<Result<O::Reply>> {
        if let Some(core) = self.cores().owner(store) {
            let run = move |client: Client| async move {
                let store = client.owned(store)?;
                Ok(operation.run(&store).await.inspect(|reply| O::follow_up(reply, &client, &store)))
            };
            return self.cores().run(core, run).await;
        }
        let known = self.0.routes.borrow_mut().get(&self.reach().shelf, store);
        let peer = match known {
            Some(peer) => peer,
            None => self.find_owner(store).await?,
        };
        let reply = self.reach().call(peer, &Addressed(store, operation)).await;
        // An owner that cannot serve may not know that it has been replaced.
        if matches!(reply, Err(_) | Ok(None | Some(Err(Error { kind: ErrorKind::Unavailable, .. })))) {
            self.0.routes.borrow_mut().owners.remove(&store);
        }
        reply.unwrap_or_else(|silence| Some(Err(silence.into()))).ok_or_else(|| offline(store))
    }

    async fn find_owner(&self, store: StoreId) -> Result<Peer> {
        if !self.cores().is_clustered() {
            return Err(offline(store));
        }
        let found = self.records().get::<StoreRecord>(&store.0.to_string()).await?;
        let owner = |record: StoreRecord| Some(Peer { node: NodeId(record.holder?.node), core: record.core });
        let shelf = &self.reach().shelf;
        let peer = found.and_then(|found| owner(found.record)).filter(|peer| peer.node != shelf.this);
        let peer = peer.ok_or_else(|| offline(store))?;
        // Waiting for a dead node would add seconds to the pause after its stores have moved.
        if !shelf.inventory().reached.contains(&peer.node) {
            return Err(Error::from(NoAnswer(peer.node)).about(format!("{store} is offline")));
        }
        self.0.routes.borrow_mut().owners.insert(store, peer);
        Ok(peer)
    }
}
