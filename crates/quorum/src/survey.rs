//! Asks the members of the cluster's own etcd how they are.

use crate::plan;
use crate::relay::node_of;
use crate::shared::Shared;
use crate::view::Role;
use crate::voters::machines;
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use varve_etcd::{Member, Status};
use varve_node::{QuorumReport, VoterReport};

pub const REPORT_TIME: Duration = Duration::from_secs(2);
const MEMBER_PAUSE: Duration = Duration::from_secs(1);
/// Other nodes ask less often, as there may be a thousand of them.
const OUTSIDER_PAUSE: Duration = Duration::from_secs(5);
/// While there is no quorum, or a member is being added, all ask this many times as often.
const HASTE: u32 = 5;

#[derive(Default)]
pub struct Survey {
    /// Of the members that answered, by node id.
    pub statuses: BTreeMap<u32, Status>,
    /// From a voter that has a leader, and that is not behind what this node has seen.
    pub members: Option<Vec<Member>>,
    /// Exactly those members were asked, so one without a status is down.
    pub complete: bool,
}

impl Survey {
    /// The node whose member leads.
    pub fn leader(&self) -> Option<u32> {
        let leaders = self.statuses.iter().filter(|(_, status)| status.leads());
        leaders.max_by_key(|(_, status)| status.applied_index).map(|(node, _)| *node)
    }

    /// Whether the member answers, and is in touch with the others.
    pub fn follows(&self, node: u32) -> bool {
        self.statuses.get(&node).is_some_and(|status| status.leader != 0)
    }
}

impl Shared {
    /// Also brings the view's members up to date.
    pub async fn take_survey(&self) -> Arc<Survey> {
        let asked = self.charter().view.members.clone();
        let ask = async |&node: &u32| Some((node, self.server(node)?.status().await.ok()?));
        let statuses: BTreeMap<_, _> = join_all(asked.keys().map(ask)).await.into_iter().flatten().collect();

        let informed = statuses.iter().filter(|(_, status)| status.leader != 0 && !status.learner);
        let best = informed.map(|(node, status)| (status.applied_index, *node)).max();
        let mut survey = Survey { statuses, members: None, complete: false };
        if let Some((index, node)) = best
            && let Some(server) = self.server(node)
            && let Ok(members) = server.members().await
        {
            let role = |member: &Member| if member.learner { Role::Learner } else { Role::Voter };
            let roles = members.iter().filter_map(|member| Some((node_of(member)?, role(member)))).collect();
            self.update(|view| {
                if view.founding == self.founding && index >= view.members_index {
                    (survey.members, survey.complete) = (Some(members), roles == asked);
                    if view.members != roles {
                        (view.members, view.members_index) = (roles, index);
                    }
                }
            });
        }
        let survey = Arc::new(survey);
        self.survey.send_replace(survey.clone());
        survey
    }

    /// Lists the last known voters while none answers.
    pub async fn own_report(&self) -> QuorumReport {
        let survey = self.take_survey().await;
        let led = survey.members.is_some();
        let (roster, members) = (self.roster(), self.charter().view.members.clone());
        // A node leaves once it is not listed, so one whose promotion may be under way must be.
        let draining = |node: u32| {
            roster
                .iter()
                .flat_map(|roster| &roster.nodes)
                .any(|(record, _)| record.id == node && record.draining)
        };
        let listed = members.into_iter().filter(|(node, role)| *role == Role::Voter || draining(*node));
        let voter = |node: u32| VoterReport {
            node: Some(node),
            url: self.server(node).map(|server| server.url()).unwrap_or_default(),
            up: if led { survey.follows(node) } else { survey.statuses.contains_key(&node) },
            leader: survey.leader() == Some(node),
        };
        let voters: Vec<_> = listed.map(|(node, _)| voter(node)).collect();
        let alarms: BTreeSet<_> = survey.statuses.values().flat_map(Status::alarms).collect();
        let wanted = roster.as_ref().map(|roster| plan::wanted(&machines(roster)));
        let votes: Vec<_> = self.charter().view.voters().map(|node| survey.follows(node)).collect();
        QuorumReport {
            external: false,
            held: led && votes.iter().filter(|up| **up).count() > votes.len() / 2,
            voters_wanted: wanted.unwrap_or(voters.len()),
            voters,
            alarms: alarms.into_iter().map(str::to_owned).collect(),
            size_bytes: survey.statuses.values().map(|status| status.size_bytes).max().unwrap_or(0),
        }
    }
}

pub async fn keep_surveying(shared: Arc<Shared>) {
    let mut changed = shared.changed.subscribe();
    loop {
        let survey = shared.take_survey().await;
        let members = shared.charter().view.members.clone();
        let pause = if members.contains_key(&shared.node.0) { MEMBER_PAUSE } else { OUTSIDER_PAUSE };
        let calm = survey.complete && members.values().all(|role| *role == Role::Voter);
        tokio::select! {
            _ = changed.changed() => {}
            () = tokio::time::sleep(if calm { pause } else { pause / HASTE }) => {}
        }
    }
}
