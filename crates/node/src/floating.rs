//! Which node holds which floating address.
//!
//! Invariant: an address is taken from a node that does not answer only once that node's lease is gone.
//! A node holds addresses only while its lease does, so by then it has let go.

use crate::Node;
use crate::control::Control;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{AddressRecord, LeaseRecord, Map, NodeId};
use varve_io::Result;

const TICK: Duration = Duration::from_millis(200);
/// A move breaks connections, so one is made for balance only when nothing has changed for this long.
const CALM: Duration = Duration::from_secs(5);

/// What a node says of the addresses, by their ids.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holding {
    pub held: BTreeSet<u32>,
    /// For each that it has looked at, why it cannot hold it, if so.
    pub obstacles: BTreeMap<u32, Option<String>>,
}

#[derive(Clone)]
pub struct Assignment {
    pub id: u32,
    pub network: IpNet,
    pub interface: String,
    pub node: Option<NodeId>,
}

/// For each address, the nodes that could hold it.
type Candidates = BTreeMap<u32, Vec<u32>>;

/// `silent` nodes keep what they have.
fn spread(
    addresses: &mut [AddressRecord],
    candidates: &Candidates,
    silent: &BTreeSet<u32>,
    mut balances: bool,
) {
    for at in 0..addresses.len() {
        let AddressRecord { id, node, home, .. } = addresses[at];
        let Some(able) = candidates.get(&id).filter(|_| !silent.contains(&node)) else { continue };
        let load = |node: u32| addresses.iter().filter(|other| other.node == node).count();
        let best = if able.contains(&home) {
            home
        } else {
            able.iter().copied().min_by_key(|&node| load(node)).unwrap_or(0)
        };
        let is_better = best != node && (best == home || load(best) + 1 < load(node));
        if !able.contains(&node) || is_better && std::mem::take(&mut balances) {
            addresses[at].node = best;
        }
    }
}

impl Control {
    /// The last word of each node that has its gateways up.
    pub fn holdings(&self) -> BTreeMap<u32, Holding> {
        let (own, seen) = (self.status(), self.seen());
        let all = seen.statuses.iter().map(|(node, status)| (*node, status)).chain([(self.this(), &own)]);
        all.filter_map(|(node, status)| Some((node.0, status.holding.clone()?))).collect()
    }

    pub fn candidates(&self) -> Candidates {
        let (holdings, seats) = (self.holdings(), self.seats());
        let able = |id: u32| {
            let can = |node: &u32| {
                holdings.get(node).is_some_and(|holding| holding.obstacles.get(&id) == Some(&None))
            };
            (id, seats.iter().filter(|seat| seat.willing).map(|seat| seat.node.0).filter(can).collect())
        };
        self.map().addresses.iter().map(|address| able(address.id)).collect()
    }

    pub async fn spread_addresses(&self, balances: bool) -> Result<()> {
        let (map, candidates) = (self.map(), self.candidates());
        let heard: BTreeSet<_> = self.seats().iter().map(|seat| seat.node.0).chain([0]).collect();
        let mut silent: BTreeSet<_> =
            map.addresses.iter().map(|at| at.node).filter(|node| !heard.contains(node)).collect();
        if !silent.is_empty() {
            let leases = self.records().list::<LeaseRecord>().await?;
            silent.retain(|node| leases.iter().any(|lease| lease.record.holder.node == *node));
        }
        let mut spread_out = map.addresses.clone();
        spread(&mut spread_out, &candidates, &silent, balances);
        if spread_out != map.addresses {
            let change = |now: &mut Map| {
                // Otherwise the next round sees what somebody else has done.
                if now.addresses == map.addresses {
                    now.addresses.clone_from(&spread_out);
                }
                Ok(())
            };
            self.change_map(change).await?;
            self.tell_holders(map.addresses.iter().chain(&spread_out).map(|address| address.node)).await;
        }
        Ok(())
    }

    /// A probe tells a node that the map has changed.
    pub async fn tell_holders(&self, nodes: impl Iterator<Item = u32>) {
        let nodes: BTreeSet<_> =
            nodes.map(NodeId).filter(|node| self.seen().statuses.contains_key(node)).collect();
        let probes = futures_util::future::join_all(nodes.into_iter().map(|node| self.probe(node)));
        let _ = tokio::time::timeout(TICK, probes).await;
    }
}

pub async fn spread_addresses(control: Arc<Control>) {
    let (mut basis, mut changed) = (None, Instant::now());
    loop {
        sleep(TICK).await;
        if !control.controls() || control.map().addresses.is_empty() {
            continue;
        }
        let latest = Some((control.candidates(), control.map().addresses.clone()));
        if latest != basis {
            (basis, changed) = (latest, Instant::now());
        }
        if let Err(error) = control.spread_addresses(changed.elapsed() >= CALM).await {
            tracing::debug!("the floating addresses cannot be spread: {error}");
        }
    }
}

impl Node {
    /// It costs no I/O.
    pub fn assignments(&self) -> Vec<Assignment> {
        let assignment = |address: &AddressRecord| {
            let (node, interface) =
                ((address.node > 0).then_some(NodeId(address.node)), address.interface.clone());
            Some(Assignment { id: address.id, network: address.network.parse().ok()?, interface, node })
        };
        self.control.map().addresses.iter().filter_map(assignment).collect()
    }

    pub fn may_hold_addresses(&self) -> bool {
        self.control.cores.lease().holds()
    }

    pub fn report_holding(&self, holding: Holding) {
        self.control.seen().holding = Some(holding);
    }

    /// Gives this node's addresses to others, before it stops.
    pub async fn hand_over_addresses(&self) -> Result<()> {
        self.control.seen().holding = None;
        self.run(async |control, _| control.spread_addresses(false).await).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(nodes: &[(u32, u32)], able: &[u32], silent: &[u32], balances: bool) -> Vec<u32> {
        let record = |(id, &(node, home))| AddressRecord { id, node, home, ..AddressRecord::default() };
        let mut addresses: Vec<_> = (1..).zip(nodes).map(record).collect();
        let candidates = addresses.iter().map(|address| (address.id, able.to_vec())).collect();
        spread(&mut addresses, &candidates, &silent.iter().copied().collect(), balances);
        addresses.iter().map(|address| address.node).collect()
    }

    #[test]
    fn a_dead_nodes_addresses_are_shared_out_once_its_lease_is_gone() {
        let held = [(1, 0), (1, 1), (2, 0), (3, 0)];
        assert_eq!(after(&held, &[2, 3], &[1], true), [1, 1, 2, 3]);
        assert_eq!(after(&held, &[2, 3], &[], false), [2, 3, 2, 3]);
        assert_eq!(after(&held, &[], &[], false), [0; 4]);
    }

    #[test]
    fn balance_moves_one_at_a_time_and_leaves_an_address_at_its_home() {
        assert_eq!(after(&[(1, 1), (1, 0), (1, 0)], &[1, 2, 3], &[], true), [1, 2, 1]);
        assert_eq!(after(&[(1, 0), (1, 0), (2, 0)], &[1, 2], &[], true), [1, 1, 2]);
        assert_eq!(after(&[(1, 2), (2, 0)], &[1, 2], &[], true), [2, 2]);
    }
}
