//! A simulated cluster: real nodes on their machines, a network, and the cluster state.
//!
//! Invariant: a process touches another only through the network and the state. Clients and the
//! operator are tasks outside every process, so they outlive crashes and go on during pauses.

mod connection;
mod host;
mod network;
mod process;
mod state;
mod stream;

pub use connection::{Connection, Gateway};
pub use host::Host;
pub use network::Noise;

use crate::trace::Trace;
use crate::{Check, Dice, Ending, Outcome, Verbosity, panics};
use network::Network;
use state::Keeper;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio::task::LocalSet;
use tokio::time::{Instant, timeout};
use varve_cluster::{NodeId, Records};
use varve_io::Result;
use varve_node::{FIRST_NODE, admit_node};
use varve_store::Tuning;

/// Every wait in a node has a bound, and no run adds up to this many of them.
const STUCK_AFTER: Duration = Duration::from_secs(3600);

/// What each node has.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub drives: usize,
    pub cores: usize,
    pub tuning: Tuning,
}

/// The trace, with the cluster's clock.
#[derive(Clone)]
pub(crate) struct Scribe {
    pub trace: Trace,
    began: Instant,
}

impl Scribe {
    pub fn say(&self, level: Verbosity, text: &str) {
        self.trace.say(self.began.elapsed(), level, text);
    }

    pub fn event(&self, text: &str) {
        self.say(Verbosity::Events, text);
    }

    pub fn count(&self, path: &'static str) {
        self.trace.count(path, 1);
    }

    fn sent(&self, from: NodeId, to: NodeId, length_bytes: usize) {
        self.trace.sent(self.began.elapsed(), from, to, length_bytes);
    }
}

pub struct Cluster {
    pub network: Network,
    pub state: Keeper,
    pub(crate) scribe: Scribe,
    shape: Shape,
    dice: Dice,
    hosts: RefCell<Vec<Rc<Host>>>,
}

fn runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().expect("it needs nothing of the system")
}

impl Cluster {
    /// Runs `script` on a cluster that has one machine, which is not yet started.
    pub fn run(
        seed: u64,
        shape: Shape,
        verbosity: Verbosity,
        script: impl AsyncFnOnce(&Rc<Self>) -> Check,
    ) -> Outcome {
        let trace = Trace::new(verbosity);
        let main = async {
            let scribe = Scribe { trace: trace.clone(), began: Instant::now() };
            let cluster = Rc::new(Self {
                network: Network::new(Dice::new(seed, 10), scribe.clone()),
                state: Keeper::new(Dice::new(seed, 11), scribe.clone()),
                scribe,
                shape,
                dice: Dice::new(seed, 12),
                hosts: RefCell::default(),
            });
            cluster.new_host(FIRST_NODE);
            let verdict = timeout(STUCK_AFTER, Box::pin(script(&cluster))).await;
            for host in cluster.hosts() {
                cluster.crash(&host, Ending::Kill);
                trace.count("disk I/Os", host.machine.ios());
            }
            trace.count("simulated seconds", cluster.scribe.began.elapsed().as_secs());
            verdict.map_err(|_| "the run never ends".to_owned())?
        };
        let verdict = panics::catch(|| runtime().block_on(async { LocalSet::new().run_until(main).await }));
        trace.outcome(verdict.err())
    }

    /// Also those that have left the cluster.
    pub fn hosts(&self) -> Vec<Rc<Host>> {
        self.hosts.borrow().clone()
    }

    pub fn host(&self, id: NodeId) -> Rc<Host> {
        self.hosts.borrow().iter().find(|host| host.id == id).expect("it was admitted here").clone()
    }

    /// A new machine with a place in the map. It is not yet started.
    pub async fn admit(&self) -> Result<Rc<Host>> {
        Ok(self.new_host(admit_node(&Records(self.state.memory()), self.dice.throw()).await?))
    }

    /// Starts the first node, and has others join until there are this many.
    pub async fn form(self: &Rc<Self>, nodes: usize) -> Result<()> {
        let first = self.host(FIRST_NODE);
        self.start(&first);
        self.await_ready(&first).await?;
        for _ in 1..nodes {
            self.start(&self.admit().await?);
        }
        for host in self.hosts() {
            self.await_ready(&host).await?;
        }
        Ok(())
    }

    /// Cuts a node off from the others, both ways, but not from the cluster state.
    pub fn isolate(&self, node: NodeId) {
        for other in self.hosts().iter().filter(|host| host.id != node) {
            self.network.cut(node, other.id);
            self.network.cut(other.id, node);
        }
    }
}
