//! Brings a node up: for the first time, again, or from its drives alone.
//!
//! Invariant: a drive that is at fault may get a recovery refused, but never a start.

use super::faults::state_ails;
use super::{Check, Life, World};
use crate::{ensure, every_feature};
use std::cell::Cell;
use std::sync::Arc;
use varve_cluster::{Memory, Records};
use varve_io::ErrorKind;
use varve_node::{DEFAULT_TENANT, DriveSpec, Node, Progress, Salvage, Setup};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stage {
    /// The drives and the pool may not all have been made.
    #[default]
    New,
    Serving,
    StateLost,
    /// Faults have stopped, and the node has been healed and stopped once more.
    Closing,
}

impl World {
    /// `None` if the process only recovered the cluster state, or got no answer from it.
    pub(super) async fn start(&self) -> Check<Option<Life<'_>>> {
        if self.episodes_left.get() > 0 && self.dice.percent(self.config.crashes / 2) {
            self.machine
                .crash_after(self.dice.scaled(60 * self.config.drives) as u64 + self.dice.below(40) as u64);
        }
        if self.stage.get() == Stage::StateLost {
            return self.recover().await.map(|()| None);
        }
        self.say("start");
        self.doing.set("crashes in a start or takeover");
        let new = self.stage.get() == Stage::New;
        // A crash may have torn a new drive's label.
        let given = self.machine.plugged().into_keys().filter(|_| new);
        let setup = Setup {
            platform: Arc::new(self.machine.clone()),
            state: self.state.borrow().clone(),
            membership: None,
            drives: given.map(|path| DriveSpec { path, wipe: true, ..DriveSpec::default() }).collect(),
            fallback_drive: "/fallback".into(),
            secret: self.machine.secret_file(),
            audit: Default::default(),
            cores: self.config.cores,
            cache_bytes: self.config.cache_bytes,
            layer_bytes: 1 << 20,
            gateway_bytes: 0,
            tuning: self.config.tuning,
        };
        let refused = |error| format!("the node does not start: {error}");
        let node = match Node::start_with(setup, Progress::default()).await {
            Err(error) if state_ails(&error.message) => return Ok(None),
            started => started.map_err(refused)?,
        };
        if new {
            self.create_pool(&node).await?;
            if self.config.tenancy {
                let set = node.set_tenant(DEFAULT_TENANT, every_feature(&self.dice)).await;
                set.map_err(|error| format!("the tenant cannot be given its features: {error}"))?;
            }
            self.stage.set(Stage::Serving);
        }
        self.say("ready");
        let clients = crate::clients(&node).await.map_err(refused)?;
        Ok(Some(Life { world: self, node, clients, settled: Cell::new(self.surely_writable()) }))
    }

    async fn create_pool(&self, node: &Node) -> Check {
        match node.create_pool(self.pool_spec()).await {
            Err(error) if error.kind != ErrorKind::Conflict => {
                Err(format!("the pool cannot be made: {error}"))
            }
            _ => Ok(()),
        }
    }

    /// Does as the errors say: leaves out the drives that they name, and adds `--force`.
    async fn recover(&self) -> Check {
        self.doing.set("crashes in a recovery");
        let (mut paths, mut force) = (self.machine.plugged(), false);
        loop {
            self.say(&format!("recover from {paths:?}, force {force}"));
            let state = Arc::new(Memory::default());
            let given: Vec<_> = paths.keys().cloned().collect();
            let recover = async {
                Salvage::read(&self.machine, &given, force).await?.restore(&Records(state.clone())).await
            };
            let Err(error) = recover.await else {
                self.state.replace(state);
                self.stage.set(Stage::Serving);
                self.count("recoveries");
                return Ok(());
            };
            self.say(&format!("refused: {error}"));
            let (before, tainted) = (paths.len(), self.harm.borrow().tainted.clone());
            if error.message.contains("--force") && !force && !tainted.is_empty() {
                force = true;
                continue;
            }
            paths.retain(|path, _| !error.message.starts_with(&format!("{} ", path.display())));
            if paths.len() == before {
                paths.retain(|_, disk| !tainted.contains(disk));
            }
            ensure!(paths.len() < before, "the recovery fails: {error}");
            // Stalled I/O holds its disk open.
            while paths.values().any(|disk| self.machine.is_held(*disk)) {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        }
    }
}
