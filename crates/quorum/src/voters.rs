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
/// How long a node whose member was lost is given no other.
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
    /// Nodes that were up while their members were lost: something keeps etcd from running there.
    shunned_since: BTreeMap<u32, Instant>,
}

pub async fn keep_voters(shared: Arc<Shared>) {
    let mut memory = Memory::default();
    loop {
        let mut busy = false;
        match shared.roster().filter(|roster| roster.controls) {
            None => memory = Memory::default(),
            Some(roster) => {
                // The last survey shows whether there is work, and a new one what it is.
                let mut survey = shared.survey.borrow().clone();
                busy = memory.choose(&survey, &roster).is_some();
                if busy {
                    survey = shared.take_survey().await;
                }
                if let Some(step) = memory.choose(&survey, &roster)
                    && let Err(error) = carry_out(&shared, &survey, step).await
                {
                    tracing::debug!("etcd's members are not changed yet ({step:?}): {error}");
                }
            }
        }
        tokio::time::sleep(if busy { BUSY_PAUSE } else { CALM_PAUSE }).await;
    }
}

impl Memory {
    fn choose(&mut self, survey: &Survey, roster: &Roster) -> Option<Step> {
        let members = survey.members.as_ref().filter(|_| survey.complete)?;
        let mut machines = machines(roster);
        let mut seats = Vec::new();
        let old = std::mem::take(&mut self.down_since);
        for member in members {
            // With a member that someone added by hand, the majority is not ours to reckon.
            let node = node_of(member)?;
            let mut health = if survey.leader() == Some(node) { Health::Leads } else { Health::Up };
            if !survey.follows(node) {
                let since = *old.get(&member.id).unwrap_or(&Instant::now());
                self.down_since.insert(member.id, since);
                let excused = roster.nodes.iter().any(|(record, _)| record.id == node && record.maintenance);
                health = if since.elapsed() >= LOST_AFTER && !excused { Health::Lost } else { Health::Down };
            }
            if health == Health::Lost
                && machines.iter().any(|machine| machine.node == node && machine.available)
            {
                self.shunned_since.insert(node, Instant::now());
            }
            seats.push(Seat { node, learner: member.learner, health });
        }
        self.shunned_since.retain(|_, since| since.elapsed() < SHUN_TIME);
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
