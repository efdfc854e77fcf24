//! The checks that compare nodes.

use super::finding;
use super::host::Examination;
use crate::health::{self, Problem, Severity};
use crate::wire::Finding;
use crate::words::{bytes, list};
use futures_util::{StreamExt, stream};
use std::collections::BTreeMap;
use std::time::SystemTime;
use varve_node::{DriveClass, FailureDomain, Node, NodeId, NodeReport, PoolReport, Report};

const MOST_SKEW_SECONDS: f64 = 1.0;
const NODES_AT_ONCE: usize = 64;
/// A domain may have this much more than it can use before that is worth a word.
const TOLERANCE: f64 = 1.2;

/// How far its clock is ahead at least, or behind if that is negative.
async fn skew_seconds(node: &Node, id: NodeId) -> Option<f64> {
    let since =
        |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let asked = since(SystemTime::now());
    let theirs = since(serde_json::from_str(&node.inquire(id, "clock").await?).ok()?);
    Some(theirs - theirs.min(since(SystemTime::now())).max(asked))
}

fn network(own: &NodeReport, report: &Report, all: &BTreeMap<u32, Examination>) -> Vec<Finding> {
    let others = || report.nodes.iter().filter(|other| other.id != own.id);
    let mtu = |from: u32, to: u32| all.get(&from)?.mtus.get(&to).copied();
    let smaller = others().find_map(|other| {
        Some((other, mtu(own.id, other.id)?, mtu(other.id, own.id)?))
            .filter(|(_, ours, theirs)| theirs < ours)
    });
    let unreached: Vec<_> = others().filter(|other| all[&own.id].unreached.contains(&other.id)).collect();
    let reach = match unreached.first() {
        None => finding("reachability", "It reaches every other node.", None),
        Some(first) => {
            let (host, port) = first.address.rsplit_once(':').unwrap_or_default();
            let fix = format!(
                "nc -vz {} {port}  # start that node, or open the port in its firewall",
                host.trim_matches(['[', ']'])
            );
            finding(
                "reachability",
                format!("It does not reach {}.", list(unreached.iter().map(|other| &other.name))),
                Some(fix),
            )
        }
    };
    let size = match smaller {
        None => finding("mtu", "Its packets are no larger than the other nodes take.", None),
        Some((other, ours, theirs)) => {
            let message = format!("Its MTU towards {} is {ours}, but that node's is {theirs}.", other.name);
            finding(
                "mtu",
                message,
                Some(format!(
                    "ip link set dev INTERFACE mtu {theirs}  # or raise it on every node and switch"
                )),
            )
        }
    };
    vec![reach, size]
}

/// A domain holds at most one piece of anything, so no more than `1 / width` of the pool.
fn balance(pool: &PoolReport, report: &Report) -> Option<Finding> {
    let (tier, mut sizes) = (
        pool.tiers.iter().find(|tier| tier.tier == "capacity").filter(|_| pool.ceph.is_none())?,
        BTreeMap::new(),
    );
    for drive in report
        .drives
        .iter()
        .filter(|drive| tier.class.map_or(drive.class != DriveClass::Protected, |class| class == drive.class))
    {
        let node = report.nodes.iter().find(|node| node.id == drive.node)?;
        let domain = match pool.failure_domain {
            FailureDomain::Drive => format!("drive {}", drive.id),
            FailureDomain::Host => format!("node {}", node.name),
            FailureDomain::Rack => format!("rack {}", node.rack.as_deref().unwrap_or("(none)")),
        };
        *sizes.entry(domain).or_insert(0) += drive.size_bytes;
    }
    let (domain, &largest) = sizes.iter().max_by_key(|(_, size)| **size)?;
    let usable = (sizes.values().sum::<u64>() - largest)
        .checked_div(u64::from(tier.width).saturating_sub(1))
        .unwrap_or(largest);
    Some(if sizes.len() >= tier.width as usize && largest as f64 > TOLERANCE * usable as f64 {
        let message = format!(
            "Pool {} is lopsided: it can use only {} of the {} of {domain}.",
            pool.name,
            bytes(usable),
            bytes(largest)
        );
        finding("failure-domains", message, Some(format!("varve drive add PATH  # outside {domain}")))
    } else {
        finding(
            "failure-domains",
            format!("Pool {} has no {} that is too large to use.", pool.name, pool.failure_domain),
            None,
        )
    })
}

pub async fn examine(node: &Node, ahead: Vec<Problem>) -> Vec<Finding> {
    let (report, mut findings) = (node.report().await, vec![]);
    let ask = |id| async move {
        let examination =
            serde_json::from_str::<Examination>(&node.inquire(NodeId(id), "host").await?).ok()?;
        Some(((id, examination), (id, skew_seconds(node, NodeId(id)).await)))
    };
    let ids: Vec<_> = report.nodes.iter().filter(|other| other.up).map(|other| other.id).collect();
    let answers: Vec<_> = stream::iter(ids).map(ask).buffered(NODES_AT_ONCE).collect().await;
    let (all, skews): (BTreeMap<_, _>, BTreeMap<_, _>) = answers.into_iter().flatten().unzip();
    for own in &report.nodes {
        let silent = || {
            vec![finding(
                "reachability",
                "It could not be examined.",
                Some("varve upgrade status  # or start it".to_owned()),
            )]
        };
        let mut found = all.get(&own.id).map_or_else(silent, |examination| examination.findings.clone());
        if let Some(Some(skew)) = skews.get(&own.id).filter(|_| report.nodes.len() > 1) {
            let fix =
                (skew.abs() > MOST_SKEW_SECONDS).then(|| "timedatectl set-ntp true  # on both".to_owned());
            found.push(finding(
                "clock",
                format!("Its clock differs from the answering node's by {skew:.1} s."),
                fix,
            ));
            found.extend(network(own, &report, &all));
        }
        findings.extend(found.into_iter().map(|finding| Finding { node: Some(own.name.clone()), ..finding }));
    }
    findings.extend(report.pools.iter().filter_map(|pool| balance(pool, &report)));
    if let Some(quorum) = report.quorum.as_ref().filter(|quorum| {
        quorum.held && quorum.alarms.is_empty() && quorum.voters.iter().all(|voter| voter.up)
    }) {
        findings.push(finding(
            "etcd",
            format!("etcd has all its voters and no alarm, and holds {}.", bytes(quorum.size_bytes)),
            None,
        ));
    }
    if let Ok(upgrade) = node.upgrade().await
        && upgrade.can_finish
    {
        findings.push(finding(
            "upgrade",
            "Every node has a newer release, which is not yet switched on.",
            Some("varve upgrade finish".to_owned()),
        ));
    }
    let problems = health::assess_with(&report, ahead)
        .problems
        .into_iter()
        .filter(|problem| problem.severity != Severity::Notice);
    findings.extend(problems.map(|problem| finding(&problem.code, problem.message, Some(problem.advice))));
    findings
}
