//! The node's cores, and which of them owns each store.

use crate::{Client, Local, Meters, attachment, bulk, names};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, RwLock};
use tokio::sync::{mpsc, oneshot};
use varve_cluster::{Lease, Records, StoreId};
use varve_io::{LocalFuture, Result, error};
use varve_pool::{Reach, Shelf};
use varve_rpc::{Incoming, Links, Network, Server};
use varve_store::Resources;

type Equip = Box<dyn FnOnce(&mut Server, &Client)>;

enum Letter {
    Job(Box<dyn FnOnce(Client) + Send>),
    Connection(Incoming),
    Stop,
}

/// What all of a node's cores work with.
pub struct Surroundings {
    pub records: Records,
    pub shelf: Arc<Shelf>,
    /// A single machine has none.
    pub network: Option<Arc<dyn Network>>,
    pub random: Box<dyn Fn() -> u64 + Send + Sync>,
}

#[derive(Clone)]
pub struct Cores(Arc<Shared>);

struct Shared {
    /// Each sender bounds its own requests in flight, which bounds these.
    mailboxes: Vec<mpsc::UnboundedSender<Letter>>,
    routes: RwLock<BTreeMap<StoreId, usize>>,
    lease: RwLock<Lease>,
    meters: Arc<Meters>,
    surroundings: Surroundings,
}

pub struct Mailbox {
    core: usize,
    cores: Cores,
    letters: mpsc::UnboundedReceiver<Letter>,
}

/// Companions hold their client, so they have to be let go.
struct Parting(Client);

impl Drop for Parting {
    fn drop(&mut self) {
        drop(self.0.0.companions.take());
    }
}

impl Mailbox {
    /// A core's main task. `equip` adds the calls of the layers above to those that it answers.
    pub fn serve(self, resources: Resources, equip: Equip) -> LocalFuture<'static, ()> {
        // Boxed, so that it is compiled in this crate and not in the caller's.
        Box::pin(self.run(resources, equip))
    }

    async fn run(mut self, resources: Resources, equip: Equip) {
        let Surroundings { shelf, network, .. } = &self.cores.0.surroundings;
        let mut server = Server::new(shelf.clone());
        varve_pool::serve(&mut server, shelf);
        let links = Links::new(network.clone(), shelf.clone());
        let client = Client(Rc::new(Local {
            core: self.core,
            reach: Reach { shelf: shelf.clone(), links, core: self.core as u32 },
            cores: self.cores,
            resources: Rc::new(resources),
            owned: Default::default(),
            routes: Default::default(),
            companions: Default::default(),
        }));
        client.answer::<attachment::Touch>(&mut server);
        client.answer::<attachment::Detach>(&mut server);
        client.answer::<bulk::AskGrant>(&mut server);
        client.answer::<bulk::AskNearGrant>(&mut server);
        client.answer::<bulk::GiveBack>(&mut server);
        client.answer::<bulk::Examine>(&mut server);
        client.answer::<names::Holds>(&mut server);
        equip(&mut server, &client);
        let _parting = Parting(client.clone());
        let server = Rc::new(server);
        while let Some(letter) = self.letters.recv().await {
            match letter {
                Letter::Job(job) => job(client.clone()),
                Letter::Connection(incoming) => {
                    let server = server.clone();
                    tokio::task::spawn_local(async move { server.serve(incoming).await });
                }
                Letter::Stop => break,
            }
        }
    }
}

impl Cores {
    pub fn new(count: usize, surroundings: Surroundings) -> (Self, Vec<Mailbox>) {
        let (mailboxes, receivers): (_, Vec<_>) = (0..count).map(|_| mpsc::unbounded_channel()).unzip();
        let lease = Lease::default();
        if surroundings.network.is_some() {
            lease.end();
        }
        let cores = Self(Arc::new(Shared {
            mailboxes,
            routes: RwLock::default(),
            lease: lease.into(),
            meters: Arc::default(),
            surroundings,
        }));
        let mailbox = |(core, letters)| Mailbox { core, cores: cores.clone(), letters };
        let mailboxes = receivers.into_iter().enumerate().map(mailbox).collect();
        (cores, mailboxes)
    }

    /// Starts to take connections from other nodes.
    pub fn listen(&self) {
        let mailboxes = self.0.mailboxes.clone();
        let accept = move |core: u32, incoming| {
            drop(mailboxes[core as usize % mailboxes.len()].send(Letter::Connection(incoming)))
        };
        if let Some(network) = &self.0.surroundings.network {
            network.listen(Some(Arc::new(accept)));
        }
    }

    pub fn is_clustered(&self) -> bool {
        self.0.surroundings.network.is_some()
    }

    pub fn random(&self) -> u64 {
        (self.0.surroundings.random)()
    }

    /// The node's newest lease, which may have ended.
    pub fn lease(&self) -> Lease {
        self.0.lease.read().expect("a panic ends the process").clone()
    }

    pub fn set_lease(&self, lease: Lease) {
        *self.0.lease.write().expect("a panic ends the process") = lease;
    }

    pub fn meters(&self) -> &Arc<Meters> {
        &self.0.meters
    }

    pub fn count(&self) -> usize {
        self.0.mailboxes.len()
    }

    pub fn records(&self) -> &Records {
        &self.0.surroundings.records
    }

    pub fn owner(&self, store: StoreId) -> Option<usize> {
        self.0.routes.read().expect("a panic ends the process").get(&store).copied()
    }

    /// Every open store, with its core.
    pub fn routes(&self) -> BTreeMap<StoreId, usize> {
        self.0.routes.read().expect("a panic ends the process").clone()
    }

    pub(crate) fn set_route(&self, store: StoreId, core: Option<usize>) {
        let mut routes = self.0.routes.write().expect("a panic ends the process");
        routes.remove(&store);
        routes.extend(core.map(|core| (store, core)));
    }

    /// Starts a task on a core. Tasks from one sender start in order.
    pub fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        core: usize,
        job: impl FnOnce(Client) -> F + Send + 'static,
    ) {
        // A core that has stopped drops its letters.
        let _ = self.0.mailboxes[core]
            .send(Letter::Job(Box::new(move |client| drop(tokio::task::spawn_local(job(client))))));
    }

    /// As [`Self::spawn`], with a result. The task runs to its end even if this future is dropped.
    pub fn run<T, F, J>(&self, core: usize, job: J) -> impl Future<Output = Result<T>> + Send + use<T, F, J>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + 'static,
        J: FnOnce(Client) -> F + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        self.spawn(core, move |client| async move { drop(reply.send(job(client).await)) });
        async { outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "the node is stopping"))) }
    }

    pub fn stop(&self) {
        if let Some(network) = &self.0.surroundings.network {
            network.listen(None);
        }
        for mailbox in &self.0.mailboxes {
            let _ = mailbox.send(Letter::Stop);
        }
    }
}
