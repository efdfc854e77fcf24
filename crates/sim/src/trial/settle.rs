//! Once faults stop, the cluster must become whole: every node up, and all data protected.

use super::operator::Command;
use super::{Trial, verdict};
use crate::{Check, Host, ensure};
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use varve_cluster::NodeId;
use varve_node::{DriveState, Node, Report};

/// Longer than a node ever waits before it tries a drive or a store again.
const PATIENCE: Duration = Duration::from_secs(700);
/// A call that a fault has swallowed takes up to this long to fail.
const AFTERMATH: Duration = Duration::from_secs(3);

/// What keeps the cluster from being whole.
fn flaw(report: &Report) -> Option<String> {
    let node = report.nodes.iter().find(|node| !node.up || node.maintenance || node.draining);
    let drive = report.drives.iter().find(|drive| drive.state != DriveState::Up || drive.given_up);
    let pool = report.pools.iter().find(|pool| !pool.offline.is_empty());
    let controlled = report.nodes.iter().any(|node| node.controller);
    (node.map(|node| format!("{node:?}")))
        .or_else(|| drive.map(|drive| format!("{drive:?}")))
        .or_else(|| pool.map(|pool| format!("{pool:?}")))
        .or_else(|| report.state_trouble.clone())
        .or_else(|| (!controlled).then(|| "there is no controller".to_owned()))
        .or_else(|| (!report.protected).then(|| format!("it is not protected: {:?}", report.pools)))
}

impl Trial {
    pub(super) async fn report(&self, host: &Host) -> Option<Report> {
        host.call(async |node: Node| Ok(node.report().await)).await.ok()
    }

    /// Asks at growing intervals, until `flaw` finds none.
    pub(super) async fn until(&self, what: &str, flaw: impl AsyncFn() -> Check<Option<String>>) -> Check {
        let began = Instant::now();
        loop {
            let found = timeout(PATIENCE, flaw()).await.map_err(|_| format!("{what}: a call never ends"))?;
            let Some(flaw) = found? else { return Ok(()) };
            ensure!(began.elapsed() < PATIENCE, "{what}: {flaw}");
            sleep(Duration::from_millis(150) + began.elapsed() / 6).await;
        }
    }

    pub(super) fn mend(&self) {
        self.cluster.network.mend(self.lag());
        self.cluster.state.mend();
        for host in self.members() {
            host.pause(false);
            host.machine.call_off_crash();
            // In a storm, a pool at its minimum may have put its only copy on the sectors that failed.
            let garbled = !self.ailing.get();
            host.machine.plugged().into_values().for_each(|disk| host.machine.cure(disk, garbled));
        }
    }

    /// Starts the nodes that are down, and says what the first that is not content finds wrong.
    async fn tend(&self) -> Check<Option<String>> {
        let members = self.members();
        for host in &members {
            ensure!(host.exit().is_none(), "{} exits, and is in the map: {:?}", host.id, host.exit());
            self.restart(host);
        }
        for host in members {
            let Some(report) = self.report(&host).await else {
                return Ok(Some(format!("{} is not ready", host.id)));
            };
            let leased = host.node().is_some_and(|node| node.cores().lease().holds());
            let Some(flaw) = flaw(&report).or((!leased).then(|| "it has no lease".to_owned())) else {
                continue;
            };
            // These are tried again if they fail.
            for node in report.nodes.iter().filter(|node| node.maintenance) {
                drop(self.command(Command::Maintenance { node: NodeId(node.id), on: false }).await);
            }
            return Ok(Some(format!("{} says {flaw}", host.id)));
        }
        Ok(None)
    }

    pub(super) async fn settle(&self) -> Check {
        if self.calm_since.get().is_some() {
            return Ok(());
        }
        self.say("the faults stop");
        self.mend();
        self.members().iter().for_each(|host| self.restart(host));
        for command in self.commands.take() {
            timeout(PATIENCE, verdict(command)).await.map_err(|_| "a command never ends")??;
        }
        sleep_until(self.cluster.network.clear_at().max(self.cluster.state.clear_at())).await;
        sleep(AFTERMATH).await;
        self.until("the cluster does not become whole", async || self.tend().await).await?;
        self.say("the cluster is whole");
        self.count("times the cluster became whole");
        self.ailing.set(false);
        self.calm_since.set(Some(Instant::now()));
        Ok(())
    }

    /// Scrubs until that finds nothing that it cannot repair.
    pub(super) async fn scrub(&self) -> Check {
        let scrub = async || {
            let host = self.any_member();
            let started = host.call(async |node: Node| Ok(node.start_scrub().await)).await;
            let run = started.map_err(|error| error.message)?;
            let scrub = loop {
                sleep(Duration::from_millis(300)).await;
                let scrub = self.report(&host).await.ok_or("the node has stopped")?.scrub;
                if scrub.run >= run && !scrub.running {
                    break scrub;
                }
            };
            self.say(&format!("{scrub:?}"));
            ensure!(scrub.lost_blocks == 0, "a scrub finds blocks lost: {scrub:?}");
            self.cluster.scribe.trace.count("damaged copies found by a scrub", scrub.damaged);
            Ok((scrub.unrepaired + scrub.skipped_stores > 0).then(|| format!("{scrub:?}")))
        };
        self.until("no scrub ends clean", scrub).await
    }
}
