//! One run: a node lives, crashes and starts again, through a number of episodes and a finale.
//!
//! Invariant: all that must outlive a crash is in the [`World`], and is brought up to date before
//! the step that it describes begins. Any `await` may be the last of its process.

mod catalog;
mod episode;
mod faults;
mod finale;
mod operator;
mod start;
mod tiers;
mod traffic;

use crate::model::Model;
use crate::{Check, Config, Dice, Ending, Machine, Outcome, Verbosity, panics};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;
use varve_client::Client;
use varve_cluster::Memory;
use varve_node::{Node, Report};

/// Every wait in the node has a bound, and no step of a run adds up to this many of them.
const STUCK_AFTER: Duration = Duration::from_secs(3 * 3600);

struct World {
    config: Config,
    dice: Dice,
    machine: Machine,
    state: RefCell<Arc<Memory>>,
    model: RefCell<Model>,
    harm: RefCell<faults::Harm>,
    stage: Cell<start::Stage>,
    /// What a crash just now would interrupt, as a path of the coverage.
    doing: Cell<&'static str>,
    episodes_left: Cell<usize>,
    last_name: Cell<u32>,
}

/// One process.
struct Life<'a> {
    world: &'a World,
    node: Node,
    clients: Vec<Client>,
    /// Every takeover is known to be complete, so what a read has seen stays.
    settled: Cell<bool>,
}

impl std::ops::Deref for Life<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        self.world
    }
}

/// Why a process ends, if it does not crash.
#[derive(PartialEq)]
enum Exit {
    Restart,
    Finished,
}

pub fn simulate(config: Config, verbosity: Verbosity) -> Outcome {
    let world = World {
        dice: Dice::new(config.seed, 2),
        machine: Machine::new(config.seed, verbosity),
        state: RefCell::default(),
        model: RefCell::default(),
        harm: RefCell::default(),
        stage: Cell::default(),
        doing: Cell::new(""),
        episodes_left: Cell::new(config.episodes),
        last_name: Cell::new(0),
        config,
    };
    let violation = panics::catch(|| world.run()).err();
    world.machine.count("disk I/Os", world.machine.ios());
    world.machine.count("simulated seconds", world.machine.now().as_secs());
    world.machine.trace().outcome(violation)
}

async fn in_time<T>(what: &str, step: impl Future<Output = Check<T>>) -> Check<T> {
    tokio::time::timeout(STUCK_AFTER, Box::pin(step)).await.map_err(|_| format!("{what} never ends"))?
}

impl World {
    fn run(&self) -> Check {
        self.say(&format!("{:?}", self.config));
        for _ in 0..self.config.drives {
            self.plug_new_disk();
        }
        while !panics::seen() {
            let ending = self.dice.one_of(&[Ending::Kill, Ending::PowerCut, Ending::PowerCut]);
            match self.machine.run(ending, self.live()).transpose()? {
                Some(Exit::Finished) => break,
                Some(Exit::Restart) => self.say(&format!("the process exits, then {ending:?}")),
                None => {
                    self.say(&format!("crash: {ending:?}"));
                    self.count(self.doing.get());
                }
            }
            self.model.borrow_mut().crash();
            self.tamper_while_down();
        }
        Ok(())
    }

    async fn live(&self) -> Check<Exit> {
        let Some(life) = in_time("the start", self.start()).await? else { return Ok(Exit::Restart) };
        self.doing.set("crashes in service");
        in_time("the check after a start", life.check_all(false)).await?;
        while let Some(left) = self.episodes_left.get().checked_sub(1) {
            self.episodes_left.set(left);
            if let Some(exit) = in_time("an episode", life.episode()).await? {
                return Ok(exit);
            }
        }
        in_time("the finale", life.finale()).await
    }

    fn say(&self, text: &str) {
        self.machine.say(Verbosity::Events, text);
    }

    fn count(&self, path: &'static str) {
        self.machine.count(path, 1);
    }

    fn next_number(&self) -> u32 {
        self.last_name.set(self.last_name.get() + 1);
        self.last_name.get()
    }

    fn pool(&self) -> &'static str {
        if self.config.default_pool { "default" } else { "sim" }
    }
}

impl Life<'_> {
    /// The node's report, checked for what must hold at any time.
    async fn report(&self) -> Check<Report> {
        let report = self.node.report().await;
        let cached_bytes = report.counters.index_cache_bytes;
        crate::ensure!(
            cached_bytes <= self.config.cache_bytes,
            "the index cache has grown to {cached_bytes} bytes"
        );
        Ok(report)
    }
}
