//! Runs this node's etcd member for as long as etcd lists one here.
//!
//! Invariant: a member that has ever voted never starts without its data, because it would have
//! forgotten its votes and the writes that it acknowledged. It resigns, and is added anew.

use crate::process::{Beginning, Process, Program, has_data, member_name};
use crate::relay::{Relay, node_of};
use crate::shared::{Shared, lock};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::Instant;
use varve_cluster::NodeId;
use varve_etcd::Member;
use varve_io::{Result, error, fail};

const TICK: Duration = Duration::from_millis(100);
/// A run that is shorter than this, and ends in an error, is a failure to start.
const STEADY_TIME: Duration = Duration::from_secs(30);
/// After this many in a row, the member's data is taken to be damaged.
const MAX_FAILURES: u32 = 3;
/// Grows with each failure, up to ten times this.
const RESTART_PAUSE: Duration = Duration::from_millis(500);

struct Seat {
    shared: Arc<Shared>,
    program: Program,
    relay: Relay,
    running: Option<Process>,
    failures: u32,
    rest_until: Instant,
    /// Not twice in a row: if a new member fails too, the data was not the cause.
    may_resign_for_damage: bool,
}

pub async fn keep_seat(shared: Arc<Shared>, program: Program, mut stop: oneshot::Receiver<()>) {
    let mut seat = Seat {
        shared,
        program,
        relay: Relay::default(),
        running: None,
        failures: 0,
        rest_until: Instant::now(),
        may_resign_for_damage: true,
    };
    loop {
        if let Err(error) = seat.tend().await {
            seat.rest_until = Instant::now() + RESTART_PAUSE * seat.failures.clamp(1, 10);
            if lock(&seat.shared.seat_trouble).replace(error.message.clone()).as_ref() != Some(&error.message)
            {
                tracing::warn!("{error}");
            }
        }
        tokio::select! {
            _ = &mut stop => return seat.leave().await,
            () = tokio::time::sleep(TICK) => {}
        }
    }
}

impl Seat {
    async fn tend(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        if shared.is_superseded() {
            return Ok(());
        }
        let survey = shared.survey.borrow().clone();
        if let Some(members) = &survey.members {
            let own = members.iter().find(|member| node_of(member) == Some(shared.node.0));
            self.take(own.map(|member| member.id)).await;
        }
        let Some(id) = shared.charter().seat else { return Ok(()) };
        self.relay.follow(&shared)?;
        if let Some(process) = &mut self.running {
            process.trim_log().await;
            self.may_resign_for_damage |= process.began.elapsed() >= STEADY_TIME;
            let Some(status) = process.ended() else { return Ok(()) };
            let failed = process.began.elapsed() < STEADY_TIME && status.code().is_some_and(|code| code != 0);
            self.failures = if failed { self.failures + 1 } else { 0 };
            let error =
                error!(Unavailable, "this node's etcd ended ({status}); see {}", process.log.display());
            self.running = None;
            return Err(error);
        }
        if Instant::now() >= self.rest_until {
            self.start(id, survey.members.as_deref()).await?;
        }
        Ok(())
    }

    /// The data of a seat that is given up stays where it is.
    async fn take(&mut self, seat: Option<u64>) {
        if std::mem::replace(&mut self.shared.charter().seat, seat) != seat {
            if let Some(process) = self.running.take() {
                process.stop().await;
            }
            (self.relay, self.failures, self.rest_until) = (Relay::default(), 0, Instant::now());
            lock(&self.shared.seat_trouble).take();
            self.shared.changed.send_replace(());
        }
    }

    async fn start(&mut self, id: u64, members: Option<&[Member]>) -> Result<()> {
        let shared = self.shared.clone();
        let data_dir = shared.site.data_dir(shared.founding, id);
        let is_new = |member: &Member| member.id == id && member.learner && member.name.is_empty();
        if !has_data(&data_dir) && !members.unwrap_or_default().iter().any(is_new) {
            self.resign(id).await;
            fail!(Unavailable, "this node's etcd data is gone from {}", data_dir.display());
        }
        shared.site.check_etcd_ports().await?;
        if self.failures >= MAX_FAILURES && self.may_resign_for_damage && self.resign(id).await {
            self.may_resign_for_damage = false;
            fail!(Unavailable, "etcd cannot start on {}, so this node begins afresh", data_dir.display());
        }
        // After a power cut the seat must be known without a quorum, which may need this very member.
        shared.save().await?;
        let entry = |member: &Member| {
            let name = node_of(member).map_or(member.name.clone(), |node| member_name(NodeId(node)));
            member.peer_urls.iter().map(|url| format!("{name}={url}")).collect::<Vec<_>>()
        };
        let beginning = Beginning::Among(members.unwrap_or_default().iter().flat_map(entry).collect());
        self.running =
            Some(self.program.start(&shared.site, (shared.node, shared.founding), &data_dir, &beginning)?);
        lock(&shared.seat_trouble).take();
        Ok(())
    }

    /// Needs a quorum of the others. Without this dead member, that quorum is no harder to keep.
    async fn resign(&self, id: u64) -> bool {
        let leader = self.shared.survey.borrow().leader().and_then(|node| self.shared.server(node));
        let Some(leader) = leader else { return false };
        let resigned = leader.remove(id).await.is_ok();
        self.shared.take_survey().await;
        resigned
    }

    /// A leader names a successor, which spares the others an election.
    async fn leave(mut self) {
        let Some(process) = self.running.take() else { return };
        let (shared, this) = (&self.shared, self.shared.node.0);
        let hand_over = async {
            let own = shared.server(this)?;
            own.status().await.ok().filter(|status| status.leads())?;
            let survey = shared.take_survey().await;
            let mut others =
                survey.statuses.iter().filter(|(node, _)| **node != this && survey.follows(**node));
            own.move_leader(others.find(|(_, status)| !status.learner)?.1.member()).await.ok()
        };
        tokio::time::timeout(crate::survey::REPORT_TIME, hand_over).await.ok();
        process.stop().await;
    }
}
