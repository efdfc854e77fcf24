//! Drains nodes, and puts them in maintenance.
//!
//! Invariant: a node leaves the map only when it has no drive, no store and no vote.

use crate::control::Control;
use crate::member::node_named;
use crate::observe::Observed;
use crate::report::QuorumReport;
use std::time::Duration;
use varve_cluster::{DriveId, FailureDomain, Map, NodeId};
use varve_io::{ErrorKind, Result, error, fail};
use varve_pool::Inventory;

const PAUSE: Duration = Duration::from_millis(250);
/// Enough to outlast a store's change of owners, during which it counts as offline.
const ATTEMPTS: u32 = 6;

impl Control {
    pub async fn node_named(&self, name: &str) -> Result<NodeId> {
        self.refresh_map().await?;
        node_named(&self.map(), name).map(|node| NodeId(node.id))
    }

    pub async fn quorum(&self) -> Option<QuorumReport> {
        Some(self.membership.as_ref()?.quorum.report().await)
    }

    pub async fn set_node_draining(&self, name: &str, draining: bool) -> Result<()> {
        let id = self.node_named(name).await?;
        let mark = |map: &mut Map| {
            map.node_mut(id).ok_or_else(|| error!(NotFound, "{name} has just left the cluster"))?.draining =
                draining;
            map.drives
                .iter_mut()
                .filter(|drive| drive.host == id.0)
                .for_each(|drive| drive.draining = draining);
            if map.nodes.iter().all(|node| node.draining) {
                fail!(Conflict, "{name} is the last node, and has nowhere to put its data");
            }
            Ok(())
        };
        self.drain(mark, draining.then_some("add a node first")).await
    }

    /// The caller holds the turn.
    pub async fn remove_drained_nodes(&self) -> Result<()> {
        let is_empty = |map: &Map, id: u32| {
            map.node(NodeId(id)).is_some_and(|node| node.draining)
                && map.drives_of(NodeId(id)).next().is_none()
        };
        let map = self.map();
        let mut leaving: Vec<_> = map.nodes.iter().filter(|node| node.draining).map(|node| node.id).collect();
        leaving.retain(|id| is_empty(&map, *id));
        if leaving.is_empty() {
            return Ok(());
        }
        let (quorum, postings) = (self.quorum().await.unwrap_or_default(), self.postings().await?);
        leaving.retain(|id| quorum.voters.iter().all(|voter| voter.node != Some(*id)));
        leaving.retain(|id| postings.all().iter().all(|posting| posting.owner != Some(NodeId(*id))));
        if leaving.is_empty() || (!quorum.held && self.membership.is_some()) {
            return Ok(());
        }
        let remove = |map: &mut Map| {
            leaving.retain(|id| is_empty(map, *id));
            map.nodes.retain(|node| !leaving.contains(&node.id));
            Ok(())
        };
        self.change_map(remove).await?;
        leaving.iter().for_each(|id| tracing::info!("node {id} is empty, and leaves the cluster"));
        Ok(())
    }

    pub async fn set_maintenance(&self, name: &str, on: bool) -> Result<()> {
        let (id, mut attempts) = (self.node_named(name).await?, 1..ATTEMPTS);
        while let Err(error) = self.mark_maintenance(name, id, on).await {
            if error.kind != ErrorKind::Conflict || attempts.next().is_none() {
                return Err(error);
            }
            tokio::time::sleep(PAUSE).await;
        }
        if on { self.evacuate(id).await } else { Ok(()) }
    }

    async fn mark_maintenance(&self, name: &str, id: NodeId, on: bool) -> Result<()> {
        let (stores, quorum) = tokio::join!(biased; self.observe_stores(), self.quorum());
        let (stores, inventory) = (stores?, self.shelf.inventory());
        let mark = |map: &mut Map| {
            let node =
                map.node_mut(id).ok_or_else(|| error!(NotFound, "{name} has just left the cluster"))?;
            // A node that is down takes nothing more away, and can be kept from being rebuilt.
            let leaves = on && !node.maintenance && (id == self.this() || inventory.reached.contains(&id));
            node.maintenance = on;
            match leaves.then(|| danger(map, &inventory, &stores, quorum.as_ref())).flatten() {
                Some(danger) => Err(error!(Conflict, "{name} cannot be spared now: {danger}")),
                None => Ok(()),
            }
        };
        self.change_map(mark).await
    }
}

/// What would go wrong if all the nodes that `map` has in maintenance were stopped.
fn danger(
    map: &Map,
    inventory: &Inventory,
    stores: &[Observed],
    quorum: Option<&QuorumReport>,
) -> Option<String> {
    let stays = |node: u32| map.node(NodeId(node)).is_some_and(|node| !node.maintenance);
    let Some(quorum) = quorum else { return Some("it is the only node".to_owned()) };
    let votes = quorum.voters.iter().filter(|voter| voter.up && voter.node.is_none_or(stays)).count();
    if !quorum.external && 2 * votes <= quorum.voters.len() {
        return Some(format!("only {votes} of etcd's {} voters would be left", quorum.voters.len()));
    }
    for store in stores {
        let (pool, Some(health)) = (map.pool(store.pool)?, &store.health) else {
            return Some(format!("{} is offline; see `varve status`", store.id));
        };
        // A store on Ceph needs only the drives that take its notes.
        let pool = if pool.ceph.is_some() { &map.pools[0] } else { pool };
        let (name, level, log) = (
            &pool.name,
            pool.failure_domain(),
            varve_pool::Tiers::of(map, pool, varve_cluster::Flash::Auto).log,
        );
        let left =
            map.domains(level, |drive| log.admits(drive) && inventory.is_up(drive) && stays(drive.host));
        if left < pool.min {
            return Some(format!(
                "the pool {name} needs {} working {level}(s) to take writes, and {left} would be left",
                pool.min
            ));
        }
        // Each failure domain that goes may hold a copy of the segment that has the fewest.
        let holds = |id| health.held_bytes.contains_key(&DriveId(id));
        let going =
            map.domains(level, |drive| inventory.is_up(drive) && !stays(drive.host) && holds(drive.id));
        if health.fewest_copies.is_some_and(|fewest| going > 0 && fewest <= going) {
            let advice = match level {
                _ if health.degraded_bytes > 0 => "wait for the repair to finish",
                FailureDomain::Drive if pool.copies > 1 => "its copies are not spread over hosts",
                _ => "it keeps too few copies",
            };
            return Some(format!("some data of the pool {name} might have no copy left; {advice}"));
        }
    }
    None
}
