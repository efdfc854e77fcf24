//! What the operator does: founds the cluster, gives commands, and reads everything at the end.

use super::Trial;
use super::clients::Promise;
use crate::model::Tick;
use crate::model::grain::{self, GRAINS_PER_BLOCK, Stamp, length_of, offset_of};
use crate::tenancy::{Retuning, every_feature};
use crate::{Check, Ending, Host, ensure};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use tokio::task::spawn_local;
use varve_cluster::NodeId;
use varve_io::{Error, ErrorKind, Result};
use varve_node::{FIRST_NODE, FailureDomain, Node, PoolSpec, Progress};

/// The number of the client that the operator reads and writes as.
const OPERATOR: usize = 0;

#[derive(Clone, Debug)]
pub enum Command {
    Snapshot { volume: usize, name: String },
    MoveToNode { volume: usize, node: NodeId },
    MoveToPool { volume: usize, pool: &'static str },
    Maintenance { node: NodeId, on: bool },
    Grace { seconds: u64 },
    Drain { node: NodeId },
    CancelDrain { node: NodeId },
    DrainDrive { drive: u32 },
    Retune(Retuning),
}

#[derive(Clone)]
pub struct Snapshot {
    volume: usize,
    name: String,
    /// One that was not acknowledged may be taken at any later time, or never.
    during: Range<Tick>,
    seen: Option<Vec<Stamp>>,
}

impl Command {
    async fn send(self, to: Node) -> Result<()> {
        let (named, id) = (|volume| format!("v{volume}"), |node: NodeId| node.0.to_string());
        match self {
            Self::Snapshot { volume, name } => to.create_snapshot(&named(volume), &name).await.map(drop),
            Self::MoveToNode { volume, node } => {
                to.move_volume_to_node(&named(volume), &id(node)).await.map(drop)
            }
            Self::MoveToPool { volume, pool } => {
                to.move_volume_to_pool(&named(volume), pool, Progress::default()).await.map(drop)
            }
            Self::Maintenance { node, on } => to.set_maintenance(&id(node), on).await,
            Self::Grace { seconds } => to.set_grace(seconds).await,
            Self::Drain { node } => to.drain_node(&id(node)).await,
            Self::CancelDrain { node } => to.cancel_node_drain(&id(node)).await,
            Self::DrainDrive { drive } => to.drain_drive(drive).await,
            Self::Retune(retuning) => retuning.send(&to).await,
        }
    }
}

impl Trial {
    fn all_grains(&self) -> Range<usize> {
        0..self.config.blocks * GRAINS_PER_BLOCK
    }

    async fn create_volume(&self, host: &Host, volume: usize) -> Check {
        let (size_bytes, pool) = (length_of(&self.all_grains()), self.config.pools()[0]);
        let create = async move |node: Node| {
            node.create_volume(&format!("v{volume}"), size_bytes, Some(pool), None).await
        };
        host.call(create).await.map_err(|error| format!("v{volume} cannot be made: {error}"))?;
        let session = self.attach(host, OPERATOR, volume).await?.ok_or("a new volume cannot be attached")?;
        let half = 0..self.config.blocks / 2 * GRAINS_PER_BLOCK;
        ensure!(self.write(&session, half, Stamp(self.next_number())).await?, "a new volume takes no write");
        Ok(())
    }

    pub(super) async fn found(self: &Rc<Self>) -> Check {
        let (cluster, config) = (&self.cluster, &self.config);
        let refused = |error: Error| format!("the cluster cannot be formed: {error}");
        if config.began_alone {
            let first = cluster.host(FIRST_NODE);
            cluster.start_as(&first, false);
            cluster.await_ready(&first).await.map_err(refused)?;
            self.create_volume(&first, 0).await?;
            cluster.stop(&first).await;
            self.count("single machines that became clusters");
        }
        cluster.form(config.nodes).await.map_err(refused)?;
        self.settle().await?;
        for name in config.pools().into_iter().filter(|name| *name != "default") {
            let spec = PoolSpec::new(name, config.protection(), Some(FailureDomain::Host));
            self.any_member().call(async move |node| node.create_pool(spec).await).await.map_err(refused)?;
        }
        if config.tenancy {
            self.command(Command::Retune(Retuning::Change(every_feature(&self.dice))))
                .await
                .map_err(refused)?;
        }
        for volume in usize::from(config.began_alone)..config.volumes {
            self.create_volume(&self.any_member(), volume).await?;
        }
        Ok(())
    }

    /// Gives the command through any node that serves.
    pub(super) async fn command(&self, command: Command) -> Result<()> {
        let host = self.any_serving().ok_or(Error::new(ErrorKind::Unavailable, "no node serves"))?;
        self.say(&format!("{} is asked for {command:?}", host.id));
        let at = self.snapshots.borrow().len();
        if let Command::Snapshot { volume, name } = command.clone() {
            let during = self.history.borrow_mut().tick()..Tick::MAX;
            self.snapshots.borrow_mut().push(Snapshot { volume, name, during, seen: None });
        }
        let sent = command.clone();
        let outcome = host.call(async move |node| sent.send(node).await).await;
        self.say(&format!("{command:?}: {outcome:?}"));
        outcome?;
        match command {
            Command::Snapshot { .. } => {
                self.snapshots.borrow_mut()[at].during.end = self.history.borrow_mut().tick();
                self.count("snapshots");
            }
            Command::Retune(_) => self.count("changes to the tenant"),
            Command::MoveToNode { .. } => self.count("moves to a node"),
            Command::MoveToPool { .. } => self.count("moves to a pool"),
            Command::Maintenance { on: true, .. } => self.count("nodes put in maintenance"),
            _ => {}
        }
        Ok(())
    }

    /// The cluster is whole, so the command must work.
    pub(super) async fn order(&self, command: Command) -> Check {
        self.command(command.clone()).await.map_err(|error| format!("{command:?} fails: {error}"))
    }

    pub(super) fn draw_snapshot(&self) -> Command {
        Command::Snapshot {
            volume: self.dice.below(self.config.volumes),
            name: format!("s{}", self.next_number()),
        }
    }

    pub(super) fn any_command(self: &Rc<Self>) {
        let (volume, node) = (self.dice.below(self.config.volumes), self.any_member().id);
        let command = match self.dice.below(if self.config.tenancy { 15 } else { 10 }) {
            10.. => Command::Retune(Retuning::draw(&self.dice)),
            ..4 => self.draw_snapshot(),
            4..7 => Command::MoveToNode { volume, node },
            7 => Command::MoveToPool { volume, pool: self.dice.one_of(&self.config.pools()) },
            _ => Command::Maintenance { node, on: true },
        };
        self.start_command(command);
    }

    /// Starts a command that faults may make fail.
    pub(super) fn start_command(self: &Rc<Self>, command: Command) {
        let trial = self.clone();
        self.commands.borrow_mut().push(spawn_local(async move {
            let Err(error) = trial.command(command.clone()).await else { return Ok(()) };
            let allowed = match error.kind {
                ErrorKind::Unavailable | ErrorKind::Conflict => true,
                ErrorKind::NotFound => matches!(command,
                    Command::MoveToNode { node, .. } | Command::Maintenance { node, .. }
                        if trial.leaving.borrow().contains(&node)),
                ErrorKind::Damaged => trial.ailing.get(),
                _ => false,
            };
            ensure!(allowed, "{command:?} fails with {:?}: {error}", error.kind);
            Ok(())
        }));
    }

    /// Reads every volume and snapshot through the host, which must answer.
    pub(super) async fn read_all(&self, host: &Host) -> Check {
        for volume in 0..self.config.volumes {
            let session = self.attach(host, OPERATOR, volume).await?;
            let answered = match session {
                Some(session) => self.read(&session, self.all_grains()).await?,
                None => false,
            };
            ensure!(answered, "v{volume} cannot be read through {}", host.id);
        }
        let snapshots = self.snapshots.borrow().len();
        for at in 0..snapshots {
            self.read_snapshot(host, at).await?;
        }
        Ok(())
    }

    /// A snapshot is a read of the whole volume, whose answer is fetched later.
    async fn read_snapshot(&self, host: &Host, at: usize) -> Check {
        let (Snapshot { volume, name, during, seen }, grains) =
            (self.snapshots.borrow()[at].clone(), self.all_grains());
        let name = format!("v{volume}@{name}");
        let read =
            async { self.cluster.connect(host, &name).await?.read(0, offset_of(grains.end) as u32).await };
        let bytes = match read.await {
            Err(error) if error.kind == ErrorKind::NotFound && during.end == Tick::MAX && seen.is_none() => {
                return Ok(());
            }
            outcome => outcome.map_err(|error| format!("{name} cannot be read: {error}"))?,
        };
        let stamps = grain::decode(&bytes, grains).map_err(|wrong| format!("{name} is wrong: {wrong}"))?;
        if let Some(seen) = seen {
            ensure!(seen == stamps, "{name} has changed from {seen:?} to {stamps:?}");
            return Ok(());
        }
        let mut history = self.history.borrow_mut();
        let end = during.end.min(history.tick());
        history.saw(volume, 0, stamps.clone(), during.start..end);
        self.snapshots.borrow_mut()[at].seen = Some(stamps);
        Ok(())
    }

    /// The clients have stopped, and the cluster is whole. It must take writes, and be as safe as it says.
    pub(super) async fn finale(self: &Rc<Self>) -> Check {
        self.say("finale");
        let check = async |host: &Host| {
            self.read_all(host).await?;
            let session = self.attach(host, OPERATOR, self.dice.below(self.config.volumes)).await?;
            let session = session.ok_or("a volume cannot be attached")?;
            ensure!(self.write(&session, 0..3, Stamp(self.next_number())).await?, "a volume takes no write");
            Ok(())
        };
        let host = self.any_member();
        self.under(Promise::in_calm(), check(&host)).await?;
        match self.dice.below(10) {
            ..2 => {
                self.members().iter().for_each(|host| self.cluster.crash(host, Ending::PowerCut));
                self.calm_since.set(None);
                self.settle().await?;
                self.under(Promise::in_calm(), check(&host)).await
            }
            2..4 => {
                let victim = self.other_than(&host);
                self.cluster.crash(&victim, Ending::PowerCut);
                self.under(Promise::on_death(victim.id), check(&host)).await
            }
            _ => Ok(()),
        }
    }
}

impl Promise {
    pub fn in_calm() -> Self {
        let (occasion, limit) = ("in a whole cluster".to_owned(), Duration::from_secs(1));
        Self { occasion, victim: None, limit, long_wait: "waits over 0.5 s in a whole cluster" }
    }

    pub fn on_move(occasion: String, victim: Option<NodeId>) -> Self {
        Self { occasion, victim, limit: Duration::from_millis(999), long_wait: "waits over 0.5 s in a move" }
    }

    pub fn on_death(victim: NodeId) -> Self {
        let (occasion, limit) = (format!("with only {victim} lost"), Duration::from_secs(10));
        Self { occasion, victim: Some(victim), limit, long_wait: "waits over 5 s after a death" }
    }
}
