//! The node's cores, and which of them owns each store.

use crate::{Client, Local, Operation, offline};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, RwLock};
use tokio::sync::{mpsc, oneshot};
use varve_cluster::{Records, StoreId};
use varve_io::{Result, error};
use varve_store::Resources;

/// `None` stops the core.
type Letter = Option<Box<dyn FnOnce(Client) + Send>>;

#[derive(Clone)]
pub struct Cores(Arc<Shared>);

struct Shared {
    /// Each sender bounds its own requests in flight, which bounds these.
    mailboxes: Vec<mpsc::UnboundedSender<Letter>>,
    routes: RwLock<BTreeMap<StoreId, usize>>,
    records: Records,
}

pub struct Mailbox {
    core: usize,
    cores: Cores,
    letters: mpsc::UnboundedReceiver<Letter>,
}

impl Mailbox {
    /// A core's main task.
    pub async fn serve(mut self, resources: Resources) {
        let local = Local {
            core: self.core,
            cores: self.cores,
            resources: Rc::new(resources),
            owned: Default::default(),
        };
        let client = Client(Rc::new(local));
        while let Some(Some(job)) = self.letters.recv().await {
            job(client.clone());
        }
    }
}

impl Cores {
    pub fn new(count: usize, records: Records) -> (Self, Vec<Mailbox>) {
        let (mailboxes, receivers): (_, Vec<_>) = (0..count).map(|_| mpsc::unbounded_channel()).unzip();
        let cores = Self(Arc::new(Shared { mailboxes, routes: RwLock::default(), records }));
        let mailbox = |(core, letters)| Mailbox { core, cores: cores.clone(), letters };
        let mailboxes = receivers.into_iter().enumerate().map(mailbox).collect();
        (cores, mailboxes)
    }

    pub fn count(&self) -> usize {
        self.0.mailboxes.len()
    }

    pub fn records(&self) -> &Records {
        &self.0.records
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
            .send(Some(Box::new(move |client| drop(tokio::task::spawn_local(job(client))))));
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

    /// Sends `operation` to the store's owner at once, from any thread.
    pub fn call<O: Operation>(
        &self,
        store: StoreId,
        operation: O,
    ) -> impl Future<Output = Result<O::Reply>> + Send + use<O> {
        let run = move |client: Client| async move { operation.run(&client.owned(store)?).await };
        let sent = self.owner(store).map(|core| self.run(core, run));
        async move { sent.ok_or_else(|| offline(store))?.await }
    }

    pub fn stop(&self) {
        for mailbox in &self.0.mailboxes {
            let _ = mailbox.send(None);
        }
    }
}
