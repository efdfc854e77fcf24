//! Carries out the changes that `plan` chooses, one at a time, while this node is the controller.

use crate::plan::{self, Health, Machine, Seat, Step};
use crate::relay::{node_of, peer_url};
use crate::shared::Shared;
use crate::survey::Survey;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::NodeId;
use varve_io::{Result, error};
use varve_node::Roster;

const CALM_PAUSE: Duration = Duration::from_millis(500);
const BUSY_PAUSE: Duration = Duration::from_millis(100);
/// A member that is down for this long gives its seat to another node, unless it is in maintenance.
const LOST_AFTER: Duration = Duration::from_secs(60);
/// How long a node whose member stayed down while it was up is given no other.
const SHUN_TIME: Duration = Duration::from_secs(300);

pub fn machines(roster: &Roster) -> Vec<Machine> {
    let staying = roster.nodes.iter().filter(|(node, _)| !node.draining && !node.address.is_empty());
    staying
        .map(|(node, up)| Machine { node: node.id, rack: node.rack, available: *up && !node.maintenance })
        .collect()
}

#[derive(Default)]
struct Memory {
    /// By member id.
    down_since: BTreeMap<u64, Instant>,
    /// The same, but only while the member's node is up.
    stuck_since: BTreeMap<u64, Instant>,
    /// Nodes on which something keeps etcd from running.
    shunned_since: BTreeMap<u32, Instant>,
}

pub async fn keep_voters(shared: Arc<Shared>) {
    let mut memory = Memory::default();
    let controlling = || shared.roster().filter(|roster| roster.controls);
    loop {
        // The last survey shows whether there is work, and a new one what it is.
        let last = shared.survey.borrow().clone();
        let busy = memory.choose(&last, controlling()).is_some();
        if busy {
            let survey = shared.take_survey().await;
            if let Some(step) = memory.choose(&survey, controlling())
                && let Err(error) = carry_out(&shared, &survey, step).await
            {
                tracing::debug!("etcd's members are not changed yet ({step:?}): {error}");
            }
        }
        tokio::time::sleep(if busy { BUSY_PAUSE } else { CALM_PAUSE }).await;
    }
}

/// Notes whether something is so of a member, and returns whether it has been for [`LOST_AFTER`].
fn for_long(since: &mut BTreeMap<u64, Instant>, member: u64, is_so: bool) -> bool {
    if !is_so {
        since.remove(&member);
    }
    is_so && since.entry(member).or_insert_with(Instant::now).elapsed() >= LOST_AFTER
}

impl Memory {
    fn choose(&mut self, survey: &Survey, roster: Option<Roster>) -> Option<Step> {
        // Time without a quorum counts against no member.
        let (Some(roster), Some(members)) = (roster, &survey.members) else {
            self.down_since.clear();
            self.stuck_since.clear();
            return None;
        };
        for since in [&mut self.down_since, &mut self.stuck_since] {
            since.retain(|id, _| members.iter().any(|member| member.id == *id));
        }
        self.shunned_since.retain(|_, since| since.elapsed() < SHUN_TIME);
        if !survey.complete {
            return None;
        }
        let mut seats = Vec::new();
        for member in members {
            // With a member that someone added by hand, the majority is not ours to reckon.
            let node = node_of(member)?;
            let listed = roster.nodes.iter().find(|(record, _)| record.id == node);
            let (excused, node_up) = listed.map_or((false, false), |(record, up)| (record.maintenance, *up));
            let down = !survey.follows(node);
            if for_long(&mut self.stuck_since, member.id, down && node_up) {
                self.shunned_since.insert(node, Instant::now());
            }
            let health = match for_long(&mut self.down_since, member.id, down && !excused) {
                true => Health::Lost,
                false if down => Health::Down,
                false if survey.leader() == Some(node) => Health::Leads,
                false => Health::Up,
            };
            seats.push(Seat { node, learner: member.learner, health });
        }
        let mut machines = machines(&roster);
        for machine in &mut machines {
            machine.available &= !self.shunned_since.contains_key(&machine.node);
        }
        plan::next_step(&seats, &machines)
    }
}

async fn carry_out(shared: &Arc<Shared>, survey: &Survey, step: Step) -> Result<()> {
    let leader = survey.leader().and_then(|node| shared.server(node));
    let leader = leader.ok_or_else(|| error!(Unavailable, "the leader does not answer"))?;
    let id_of = |node| {
        let mut members = survey.members.iter().flatten();
        members.find(|member| node_of(member) == Some(node)).expect("the step was chosen from this survey").id
    };
    let mut told: Vec<_> = survey.statuses.keys().copied().collect();
    match step {
        Step::AddLearner(node) => {
            // Only the node itself can tell its etcd's ports.
            shared.talk_to(node).await?;
            leader.add_learner(peer_url(NodeId(node), shared.founding)).await?;
            told.push(node);
        }
        Step::Promote(node) => {
            leader.promote(id_of(node)).await?;
            tracing::info!("{} is now one of etcd's voters", NodeId(node));
        }
        Step::MoveLeaderTo(node) => leader.move_leader(id_of(node)).await?,
        Step::Remove(node) => {
            leader.remove(id_of(node)).await?;
            tracing::info!("{} no longer runs an etcd member", NodeId(node));
        }
    }
    shared.take_survey().await;
    shared.talk_to_all(told).await;
    Ok(())
}
