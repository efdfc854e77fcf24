//! One seed of a cluster: clients work throughout, while one episode after another befalls it.
//!
//! Invariant: safety is owed whatever happens. Answers are owed only under a [`Promise`], which is
//! given when the cluster is whole and at most one thing is about to go wrong.

mod clients;
mod config;
mod episode;
mod operator;
mod settle;
mod storm;

use crate::history::History;
use crate::{Check, Cluster, Dice, Host, Outcome, Verbosity};
use clients::Promise;
use config::Config;
use futures_util::future::{try_join, try_join_all};
use operator::Snapshot;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::Instant;
use varve_cluster::NodeId;

struct Trial {
    config: Config,
    dice: Dice,
    cluster: Rc<Cluster>,
    history: RefCell<History>,
    last_number: Cell<u32>,
    /// Sets off a burst of requests from every client.
    stir: Notify,
    promise: RefCell<Option<Rc<Promise>>>,
    /// Since when the cluster has been whole, if it is.
    calm_since: Cell<Option<Instant>>,
    /// Some drive has been made to fail reads.
    ailing: Cell<bool>,
    /// The clients are to stop.
    closing: Cell<bool>,
    /// Nodes that are being drained, or have left.
    leaving: RefCell<BTreeSet<NodeId>>,
    /// Nodes that are dead for good.
    lost: RefCell<BTreeSet<NodeId>>,
    /// The operator's calls that may still be under way.
    commands: RefCell<Vec<JoinHandle<Check>>>,
    snapshots: RefCell<Vec<Snapshot>>,
}

pub fn simulate_cluster(seed: u64, verbosity: Verbosity) -> Outcome {
    simulate(seed, Config::from_seed(seed), verbosity)
}

/// With compression, deduplication and encryption.
pub fn simulate_tenant_cluster(seed: u64, verbosity: Verbosity) -> Outcome {
    simulate(seed, Config { tenancy: true, ..Config::from_seed(seed) }, verbosity)
}

fn simulate(seed: u64, config: Config, verbosity: Verbosity) -> Outcome {
    Cluster::run(seed, config.shape, verbosity, async |cluster| {
        let trial = Trial {
            config,
            dice: Dice::new(seed, 21),
            cluster: cluster.clone(),
            history: RefCell::default(),
            last_number: Cell::new(0),
            stir: Notify::new(),
            promise: RefCell::default(),
            calm_since: Cell::new(None),
            ailing: Cell::new(false),
            closing: Cell::new(false),
            leaving: RefCell::default(),
            lost: RefCell::default(),
            commands: RefCell::default(),
            snapshots: RefCell::default(),
        };
        Rc::new(trial).run().await
    })
}

async fn verdict(task: JoinHandle<Check>) -> Check {
    task.await.map_err(|panic| panic.to_string())?
}

impl Trial {
    async fn run(self: Rc<Self>) -> Check {
        self.say(&format!("{:?}", self.config));
        self.found().await?;
        let client = |number| verdict(spawn_local(self.clone().client(number)));
        let episodes = async {
            for _ in 0..self.config.episodes {
                self.episode().await?;
            }
            self.settle().await?;
            self.closing.set(true);
            self.stir.notify_waiters();
            Ok(())
        };
        try_join(try_join_all((1..=self.config.clients).map(client)), episodes).await?;
        self.finale().await?;
        self.history.borrow().check()
    }

    fn say(&self, text: &str) {
        self.cluster.scribe.event(text);
    }

    fn count(&self, path: &'static str) {
        self.cluster.scribe.count(path);
    }

    fn next_number(&self) -> u32 {
        self.last_number.set(self.last_number.get() + 1);
        self.last_number.get()
    }

    /// The machines that should be running.
    fn members(&self) -> Vec<Rc<Host>> {
        let mut hosts = self.cluster.hosts();
        let (leaving, lost) = (self.leaving.borrow(), self.lost.borrow());
        let has_left = |id| leaving.contains(&id) && self.cluster.state.map().node(id).is_none();
        hosts.retain(|host| !lost.contains(&host.id) && !has_left(host.id));
        hosts
    }

    fn any_member(&self) -> Rc<Host> {
        self.dice.one_of(&self.members())
    }

    fn other_than(&self, host: &Host) -> Rc<Host> {
        self.dice
            .pick(self.members().into_iter().filter(|other| other.id != host.id))
            .expect("there are three")
    }

    fn any_serving(&self) -> Option<Rc<Host>> {
        let leaving = self.leaving.borrow().clone();
        self.dice
            .pick(self.members().into_iter().filter(|host| host.is_serving() && !leaving.contains(&host.id)))
    }
}
