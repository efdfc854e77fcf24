//! The things that befall a cluster, one episode each.
//!
//! Invariant: what a drive holds is destroyed only in a whole cluster, and with fewer hosts impaired
//! than the pools have copies, until a scrub has ended clean.

use super::Trial;
use super::clients::Promise;
use super::operator::Command;
use super::storm::Fault;
use crate::{Ailment, Check, Damage, Ending, Host, ensure};
use futures_util::future::join;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_cluster::NodeId;
use varve_node::{DriveReport, DriveSpec, DriveState, Progress};

const MOST_NODES: usize = 5;
const LONG_GRACE_SECONDS: u64 = 60;
const SHORT_GRACE_SECONDS: u64 = 5;
/// By then a dead node's stores have been taken over.
const TAKEOVER_TIME: Duration = Duration::from_secs(7);

#[derive(Clone, Copy, Debug)]
enum Plot {
    Storm,
    Death,
    Move,
    Maintenance,
    CrashInTakeover,
    CrashInRepair,
    Join,
    Drain,
    Recovery,
    Decay,
}

impl Trial {
    pub(super) async fn episode(self: &Rc<Self>) -> Check {
        let nodes = self.members().len();
        let plot = self.dice.weighted(&[
            (40, Plot::Storm),
            (10, Plot::Death),
            (8, Plot::Move),
            (5, Plot::Maintenance),
            (12, Plot::CrashInTakeover),
            (6, Plot::CrashInRepair),
            (if nodes < MOST_NODES { 4 } else { 0 }, Plot::Join),
            (if nodes > 3 { 9 } else { 0 }, Plot::Drain),
            (4, Plot::Recovery),
            (7, Plot::Decay),
        ]);
        if !matches!(plot, Plot::Storm | Plot::CrashInTakeover | Plot::Recovery) || self.dice.percent(40) {
            self.settle().await?;
            if self.dice.percent(40) {
                self.under(Promise::in_calm(), self.read_all(&self.any_member())).await?;
            }
        }
        self.say(&format!("episode: {plot:?}"));
        match plot {
            Plot::Storm => self.storm().await,
            Plot::Death => self.death().await,
            Plot::Move => self.moves().await,
            Plot::Maintenance => self.maintenance().await,
            Plot::CrashInTakeover => self.crash_in_takeover().await,
            Plot::CrashInRepair => self.crash_in_repair().await,
            Plot::Join => self.join().await,
            Plot::Drain => self.drain().await,
            Plot::Recovery => self.recovery().await,
            Plot::Decay => self.decay().await,
        }
    }

    fn is_out(&self, node: NodeId) -> bool {
        self.cluster.state.map().drives_of(node).any(|drive| drive.out)
    }

    /// One node dies, in any way, and is back before or after the grace time.
    async fn death(&self) -> Check {
        let (cluster, dice, victim) = (&self.cluster, &self.dice, self.victim());
        let (witness, outstays) = (
            self.other_than(&victim),
            self.members().len() > self.config.protection().width as usize && dice.percent(40),
        );
        let seconds = if outstays { SHORT_GRACE_SECONDS } else { LONG_GRACE_SECONDS };
        self.order(Command::Grace { seconds }).await?;
        let absence = async {
            let way = dice.below(6);
            match way {
                0 => {
                    self.say(&format!("{} is paused", victim.id));
                    victim.pause(true);
                }
                1 => {
                    self.say(&format!("{} is cut off from all", victim.id));
                    cluster.isolate(victim.id);
                    cluster.state.sever(victim.id);
                }
                2 => {
                    self.say(&format!("{} is cut off from the cluster state", victim.id));
                    cluster.state.cut(victim.id);
                }
                _ => cluster.crash(&victim, self.ending()),
            }
            // Its drives still serve, so nothing is rebuilt.
            let answers = way == 2;
            if !answers && dice.percent(33) {
                self.say("it led the cluster state");
                cluster.state.go_down(dice.millis(500..=2000));
            }
            self.count("deaths under a promise");
            self.stir().await;
            sleep(TAKEOVER_TIME).await;
            if answers {
                sleep(Duration::from_secs(4)).await;
            } else if outstays {
                let unprotected = async || {
                    let report = self.report(&witness).await.ok_or("a bystander has stopped")?;
                    Ok(report
                        .pools
                        .iter()
                        .find(|pool| pool.degraded_bytes > 0)
                        .map(|pool| format!("{pool:?}")))
                };
                self.until("a dead node's data is not rebuilt", unprotected).await?;
                self.count("dead nodes rebuilt");
            } else {
                ensure!(!self.is_out(victim.id), "{} is marked out within the grace time", victim.id);
            }
            self.say(&format!("{} comes back", victim.id));
            self.mend();
            self.restart(&victim);
            sleep(Duration::from_secs(1)).await;
            Ok(())
        };
        self.under(Promise::on_death(victim.id), absence).await?;
        self.calm_since.set(None);
        Ok(())
    }

    async fn moves(&self) -> Check {
        let (dice, volume) = (&self.dice, self.dice.below(self.config.volumes));
        for _ in 0..dice.within(1..=3) {
            let command = match dice.below(10) {
                ..6 => Command::MoveToNode { volume, node: self.any_member().id },
                6..8 => Command::MoveToPool { volume, pool: dice.one_of(&self.config.pools()) },
                _ => self.draw_snapshot(),
            };
            self.under(Promise::on_move(format!("during {command:?}"), None), self.order(command)).await?;
        }
        Ok(())
    }

    /// A node is restarted, mostly in maintenance.
    async fn maintenance(&self) -> Check {
        let (victim, announced) = (self.victim(), self.dice.percent(70));
        let node = victim.id;
        if announced {
            self.order(Command::Grace { seconds: SHORT_GRACE_SECONDS }).await?;
            let command = Command::Maintenance { node, on: true };
            self.under(Promise::on_move(format!("during {command:?}"), None), self.order(command)).await?;
        }
        let restart = async {
            self.cluster.stop(&victim).await;
            self.count("clean stops");
            self.stir().await;
            sleep(self.dice.millis(0..=if announced { 9000 } else { 2000 })).await;
            ensure!(!self.is_out(node), "{node} is marked out in maintenance, or within the grace time");
            self.restart(&victim);
            self.cluster.await_ready(&victim).await.map_err(|error| format!("{node} does not start: {error}"))
        };
        self.under(Promise::on_move(format!("while {node} restarts"), Some(node)), restart).await?;
        self.calm_since.set(None);
        Ok(())
    }

    async fn crash_in_takeover(self: &Rc<Self>) -> Check {
        let dice = &self.dice;
        let faults = [Fault::Crash, Fault::Crash, Fault::Crash, Fault::Pause, Fault::Partition];
        self.calm_since.set(None);
        self.stir().await;
        let cause = async {
            let (volume, node) = (dice.below(self.config.volumes), self.any_member().id);
            if dice.percent(35) {
                if dice.percent(50) {
                    // Frames that are durable on only some copies are under way as the store closes.
                    let machine = &self.any_member().machine;
                    for disk in machine.plugged().into_values() {
                        machine.afflict(disk, Ailment::Hangs, 50, dice.millis(500..=6000));
                    }
                }
                self.start_command(Command::MoveToNode { volume, node });
            } else {
                self.inflict(dice.one_of(&faults), &self.victim()).await;
            }
        };
        let strike = async |after: Duration| {
            sleep(after).await;
            let Ok(taker) = timeout(TAKEOVER_TIME, self.cluster.state.next_takeover()).await else { return };
            sleep(dice.millis(0..=dice.one_of(&[3, 15, 60]))).await;
            let host = if dice.percent(70) { self.cluster.host(taker) } else { self.any_member() };
            self.count("faults in a takeover");
            self.inflict(dice.one_of(&faults), &host).await;
        };
        let again = async {
            if dice.percent(30) {
                strike(Duration::from_secs(6)).await;
            }
        };
        join(join(strike(Duration::ZERO), again), cause).await;
        Ok(())
    }

    /// The repair rebuilds a dead node's data, or widens what was written without it.
    async fn crash_in_repair(&self) -> Check {
        let (dice, victim) = (&self.dice, self.victim());
        let witness = self.other_than(&victim);
        self.order(Command::Grace { seconds: SHORT_GRACE_SECONDS }).await?;
        self.calm_since.set(None);
        self.stir().await;
        self.cluster.crash(&victim, self.ending());
        if self.members().len() > self.config.protection().width as usize {
            let in_grace = async || Ok((!self.is_out(victim.id)).then(|| victim.id.to_string()));
            self.until("a dead node is not marked out", in_grace).await?;
        } else {
            sleep(TAKEOVER_TIME).await;
            self.stir().await;
            self.restart(&victim);
        }
        let mut before = u64::MAX;
        for _ in 0..60 {
            let report = self.report(&witness).await.ok_or("a bystander has stopped")?;
            if report.protected {
                break;
            }
            if report.counters.rebuilt_bytes > std::mem::replace(&mut before, report.counters.rebuilt_bytes) {
                self.count("faults in a repair");
                self.inflict(dice.one_of(&[Fault::Crash, Fault::Crash, Fault::Pause]), &self.victim()).await;
                break;
            }
            sleep(Duration::from_millis(30)).await;
        }
        Ok(())
    }

    async fn join(self: &Rc<Self>) -> Check {
        let host = self.cluster.admit().await.map_err(|error| format!("a node cannot join: {error}"))?;
        self.count("nodes added");
        self.cluster.start(&host);
        if self.dice.percent(40) {
            host.crash_after(self.dice.scaled(40) as u64, self.ending());
            self.storm().await?;
        } else {
            let arrival = async {
                self.cluster
                    .await_ready(&host)
                    .await
                    .map_err(|error| format!("a node cannot join: {error}"))?;
                self.stir().await;
                sleep(Duration::from_secs(1)).await;
                Ok(())
            };
            self.under(Promise::on_move(format!("while {} joins", host.id), Some(host.id)), arrival).await?;
        }
        self.calm_since.set(None);
        self.settle().await
    }

    async fn drain(self: &Rc<Self>) -> Check {
        let (dice, victim) = (&self.dice, self.victim());
        let (node, dead) = (victim.id, dice.percent(30));
        self.leaving.borrow_mut().insert(node);
        if dead {
            self.calm_since.set(None);
            self.lost.borrow_mut().insert(node);
            self.cluster.crash(&victim, Ending::PowerCut);
            sleep(TAKEOVER_TIME).await;
        }
        self.order(Command::Drain { node }).await?;
        if !dead && dice.percent(15) && self.command(Command::CancelDrain { node }).await.is_ok() {
            self.count("drains cancelled");
            self.leaving.borrow_mut().remove(&node);
        } else if dead || dice.percent(50) {
            self.storm().await?;
        } else {
            let stays = async || Ok(victim.is_running().then(|| node.to_string()));
            let departure = self.until("a drained node does not exit", stays);
            self.under(Promise::on_move(format!("while {node} drains"), Some(node)), departure).await?;
        }
        self.calm_since.set(None);
        self.settle().await?;
        if self.leaving.borrow().contains(&node) {
            self.count(if dead { "dead nodes removed" } else { "nodes drained" });
            let stays = async || Ok(victim.is_running().then(|| node.to_string()));
            self.until("a node that has left the map does not exit", stays).await?;
            self.lost.borrow_mut().insert(node);
        }
        Ok(())
    }

    /// The whole cluster state is lost, and is gathered from the drives.
    async fn recovery(&self) -> Check {
        let (cluster, members) = (&self.cluster, self.members());
        self.calm_since.set(None);
        self.stir().await;
        members.iter().for_each(|host| cluster.crash(host, self.ending()));
        self.mend();
        self.say("the cluster state is lost");
        cluster.state.lose();
        sleep(cluster.state.clear_at() - tokio::time::Instant::now()).await;
        let first = self.any_member();
        cluster
            .begin_recovery(&first, false)
            .await
            .map_err(|error| format!("the recovery fails: {error}"))?;
        for host in &members {
            self.restart(host);
            sleep(self.dice.millis(0..=self.dice.one_of(&[0, 300, 3000]))).await;
        }
        if self.dice.percent(30) {
            self.count("faults in a recovery");
            self.inflict(Fault::Crash, &self.any_member()).await;
        }
        self.count("recoveries");
        self.settle().await
    }

    /// One host's drive loses or spoils what it holds.
    async fn decay(&self) -> Check {
        let (dice, victim) = (&self.dice, self.any_member());
        self.calm_since.set(None);
        self.stir().await;
        self.harm(&victim);
        for _ in 0..3 {
            self.stir().await;
            sleep(dice.millis(0..=500)).await;
        }
        if dice.percent(50) {
            let host = if self.config.copies > 2 { self.victim() } else { victim.clone() };
            self.inflict(Fault::Crash, &host).await;
        }
        self.mend();
        self.members().iter().for_each(|host| self.restart(host));
        self.cluster
            .await_ready(&victim)
            .await
            .map_err(|error| format!("{} does not start: {error}", victim.id))?;
        self.until("a lost drive cannot be replaced", async || self.replace_missing(&victim).await).await?;
        self.settle().await?;
        self.scrub().await?;
        self.calm_since.set(None);
        self.settle().await
    }

    /// Offers the node the disks that it does not hold, and drains the drives that are still missing.
    async fn replace_missing(&self, host: &Host) -> Check<Option<String>> {
        let report = self.report(host).await.ok_or("the node has stopped")?;
        let is_missing = |drive: &&DriveReport| drive.node == host.id.0 && drive.state == DriveState::Missing;
        let Some(missing) = report.drives.iter().find(is_missing) else { return Ok(None) };
        let free = host.machine.plugged().into_iter().find(|(_, disk)| !host.machine.is_held(*disk));
        let outcome = if let Some((path, _)) = free {
            self.say(&format!("{} is offered {}", host.id, path.display()));
            let spec = DriveSpec { path, wipe: true, ..DriveSpec::default() };
            host.call(async move |node| node.add_drive(spec, Progress::default()).await.map(drop)).await
        } else {
            self.command(Command::DrainDrive { drive: missing.id }).await
        };
        Ok(Some(format!("{outcome:?}, {missing:?}")))
    }

    fn harm(&self, victim: &Rc<Host>) {
        let (dice, machine) = (&self.dice, &victim.machine);
        let (path, disk) = dice.pick(machine.plugged()).expect("it has a disk");
        match dice.below(10) {
            ..4 => {
                let damage = dice.one_of(&[Damage::FlippedBit, Damage::Garbage, Damage::Unreadable]);
                self.say(&format!("{}, {disk}: {damage:?}", victim.id));
                self.count("faults: decay");
                machine.damage(disk, damage, dice.scaled(400), dice.percent(40));
            }
            4..8 => {
                let ailments = [
                    Ailment::FlippedReads,
                    Ailment::FlippedWrites,
                    Ailment::LostWrites,
                    Ailment::MisplacedWrites,
                ];
                let (ailment, percent) = (dice.one_of(&ailments), dice.one_of(&[10, 50, 100]));
                self.say(&format!("{}, {disk}: {ailment:?} in {percent}%", victim.id));
                self.count("faults: silent drive errors");
                machine.afflict(disk, ailment, percent, Duration::from_secs(60));
            }
            _ => {
                self.cluster.crash(victim, self.ending());
                self.say(&format!("{}, {disk}: swapped for a blank", victim.id));
                self.count("faults: swapped for a blank");
                victim.plug_new_disk(path, dice);
                self.restart(victim);
            }
        }
    }
}
