//! What is wrong with the nodes of a cluster, and with the etcd that keeps its state.

use super::{Findings, Severity};
use crate::words::{bytes, count, interval, list};
use varve_node::{NodeReport, QuorumReport, Report, VoterReport};

/// etcd takes writes, and has all the voters that it should.
pub(super) fn is_whole(quorum: &QuorumReport) -> bool {
    quorum.held && quorum.alarms.is_empty() && voters_up(quorum) >= voters_due(quorum)
}

pub(super) fn is_lost(report: &Report) -> bool {
    report.quorum.as_ref().is_some_and(|quorum| !quorum.held)
}

fn voters_up(quorum: &QuorumReport) -> usize {
    quorum.voters.iter().filter(|voter| voter.up).count()
}

fn voters_due(quorum: &QuorumReport) -> usize {
    quorum.voters_wanted.max(quorum.voters.len())
}

fn node_name(nodes: &[NodeReport], id: u32) -> String {
    nodes.iter().find(|node| node.id == id).map_or_else(|| format!("node {id}"), |node| node.name.clone())
}

/// `etcd: 2 of 3 voters up.`
pub fn voters_line(quorum: &QuorumReport) -> String {
    let (up, due) = (voters_up(quorum), count(voters_due(quorum) as u64, "voter"));
    let verdict = if quorum.held { "" } else { "; the quorum is lost" };
    format!("etcd: {up} of {due} up{verdict}.")
}

impl Findings<'_> {
    pub(super) fn node(&self, id: u32) -> Option<&NodeReport> {
        self.report.nodes.iter().find(|node| node.id == id)
    }

    pub(super) fn has_node_down(&self) -> bool {
        self.report.nodes.iter().any(|node| !node.up)
    }

    /// ` on NAME`, or nothing where there is only one node.
    pub(super) fn on_node(&self, id: u32) -> String {
        let nodes = &self.report.nodes;
        if nodes.len() > 1 { format!(" on {}", node_name(nodes, id)) } else { String::new() }
    }

    pub(super) fn check_state(&mut self) {
        let report = self.report;
        if let Some(quorum) = &report.quorum {
            self.check_voters(quorum);
            quorum.alarms.iter().for_each(|alarm| self.check_alarm(quorum, alarm));
        }
        if let Some(trouble) = report.state_trouble.as_ref().filter(|_| !is_lost(report)) {
            let message = format!("This node cannot use the cluster state: {trouble}.");
            let advice = match report.quorum {
                Some(_) => {
                    "Check the network to the nodes that run etcd and the disks under it, and read the log."
                }
                None => "Check the disk and the free space under the node's directory, and read the log.",
            };
            self.add(Severity::Critical, "state_unavailable", message, advice);
        }
    }

    fn check_voters(&mut self, quorum: &QuorumReport) {
        let nodes = &self.report.nodes;
        let place = |voter: &VoterReport| voter.node.map_or(voter.url.clone(), |id| node_name(nodes, id));
        let silent: Vec<_> = quorum.voters.iter().filter(|voter| !voter.up).map(place).collect();
        let who =
            if silent.is_empty() { String::new() } else { format!(" No answer from {}.", list(&silent)) };
        let (up, due) = (voters_up(quorum), count(voters_due(quorum) as u64, "voter"));
        let restart = if quorum.external {
            "Start the etcd members that are down, or mend the network to them."
        } else {
            "Start the nodes that are down, or mend the network to them."
        };
        if !quorum.held {
            let message = format!(
                "The quorum is lost, or this node is cut off from it: it reaches {up} of etcd's {due}.{who} \
                 Reads and writes wait until a majority is back."
            );
            let advice = format!(
                "{restart} Service then resumes by itself. If most voters are gone for good, \
                 `varve recover` rebuilds the state from the drives."
            );
            self.add(Severity::Critical, "quorum_lost", message, advice);
        } else if up < voters_due(quorum) {
            let message = format!("etcd should have {due}, and has {up} up.{who}");
            let advice = match (silent.is_empty(), quorum.external) {
                (true, _) => {
                    "Wait: voters are added one at a time. If this lasts, read the nodes' logs.".to_owned()
                }
                (false, true) => restart.to_owned(),
                (false, false) => {
                    format!("{restart} `varve node remove NAME` gives up one that is gone for good.")
                }
            };
            self.add(Severity::Warning, "voters_missing", message, advice);
        }
    }

    fn check_alarm(&mut self, quorum: &QuorumReport, alarm: &str) {
        if alarm != "NOSPACE" {
            let message = format!("etcd has raised the alarm {alarm}.");
            let advice =
                "Read etcd's log. If its data is damaged, `varve recover` rebuilds it from the drives.";
            return self.add(Severity::Critical, "etcd_alarm", message, advice);
        }
        let size = bytes(quorum.size_bytes);
        let message = format!("etcd has reached its quota at {size} (alarm NOSPACE), so writes soon wait.");
        let advice = if quorum.external {
            "Delete what else is kept in it, then run `etcdctl compact REVISION`, `etcdctl defrag --cluster` \
             and `etcdctl alarm disarm`. Service then resumes by itself."
        } else {
            "Varve compacts it and clears the alarm. If this lasts, delete what others have put in it, \
             and check the free space under the voters' directories."
        };
        self.add(Severity::Critical, "etcd_full", message, advice);
    }

    pub(super) fn check_member(&mut self, node: &NodeReport) {
        let name = &node.name;
        if !node.up && !node.maintenance {
            self.add_node_down(node);
        }
        if node.maintenance {
            let (severity, state) =
                if node.up { (Severity::Notice, "may be stopped") } else { (Severity::Warning, "is down") };
            let message = format!(
                "Node {name} is in maintenance, and {state}. Its data is not rebuilt, however long it is away."
            );
            let advice = format!("Once it is back, run `varve node maintenance {name} --off`.");
            self.add(severity, "node_maintenance", message, advice);
        }
        if node.draining {
            let message =
                format!("Node {name} is leaving the cluster, with {} to go.", bytes(node.held_bytes));
            let wait = if node.up { "Leave it running" } else { "Keep the other nodes running" };
            let advice = format!("{wait} until it has left. `varve node drain {name} --cancel` keeps it.");
            self.add(Severity::Notice, "node_draining", message, advice);
        }
    }

    fn add_node_down(&mut self, node: &NodeReport) {
        let name = &node.name;
        let drives: Vec<_> = self.report.drives.iter().filter(|drive| drive.node == node.id).collect();
        let mut message = match &*node.address {
            "" => format!("Node {name} has been admitted, but has never started."),
            address => format!("Node {name} ({address}) does not answer."),
        };
        if !drives.is_empty() {
            let (noun, verb) = if drives.len() == 1 { ("drive", "is") } else { ("drives", "are") };
            message +=
                &format!(" Its {noun} {} {verb} unreachable.", list(drives.iter().map(|drive| drive.id)));
        }
        // Without a quorum nothing is rebuilt, and what the stores hold is not known.
        if node.held_bytes > 0 && !is_lost(self.report) {
            let (held, grace) = (bytes(node.held_bytes), interval(self.report.grace_seconds));
            message += &match drives.iter().all(|drive| drive.given_up) {
                true => format!(" {held} that it held is still to be rebuilt."),
                false => {
                    format!(" The {held} on it will be rebuilt elsewhere once it has been down for {grace}.")
                }
            };
        }
        let advice = format!(
            "Start it with `varve up`, or mend the network to it. If it is gone for good, run `varve node remove {name}`."
        );
        self.add(Severity::Warning, "node_down", message, advice);
    }
}
