//! Adds up what all nodes report of their tenants, and divides each limit among them. No I/O.
//!
//! One node keeps the ledger. It stores nothing: whoever takes over has it whole after one round.

use crate::fairness::{Fairness, Load};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;
use varve_client::{MeterId, Reading};
use varve_cluster::{Map, NodeId, StoreId};

/// A node that has not reported for this long uses nothing.
const FRESH: Duration = Duration::from_millis(600);
/// One that has not had to wait keeps this much more than it has used.
const HEADROOM: f64 = 1.1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Figures {
    /// Of the stores whose tenant has a quota or a reservation.
    pub stores: Vec<(StoreId, String, u64)>,
    pub readings: Vec<(MeterId, Reading)>,
    /// The time that the readings cover.
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Holding {
    pub used_bytes: u64,
    pub stores: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    pub tenants: BTreeMap<String, Holding>,
    /// For each of the node's readings: its parts of the two limits, and its window.
    pub grants: Vec<([f64; 2], Option<u64>)>,
}

#[derive(Default)]
pub struct Ledger {
    /// A store that is offline keeps its last figure.
    stores: BTreeMap<StoreId, (String, u64)>,
    readings: BTreeMap<NodeId, (Instant, f64, BTreeMap<MeterId, Reading>)>,
    fairness: Fairness,
}

/// The level at which `limit` is used up, if each of `wants` gets that or what it wants, and one more gets it all.
fn level(limit: f64, mut wants: Vec<f64>) -> f64 {
    wants.sort_by(f64::total_cmp);
    let (mut left, mut takers) = (limit, wants.len() + 1);
    for want in wants {
        if want < left / takers as f64 {
            (left, takers) = (left - want, takers - 1);
        }
    }
    left / takers as f64
}

impl Ledger {
    pub fn enter(&mut self, map: &Map, node: NodeId, figures: Figures) -> Totals {
        let now = Instant::now();
        self.stores.extend(figures.stores.into_iter().map(|(store, tenant, bytes)| (store, (tenant, bytes))));
        self.stores.retain(|store, (tenant, _)| {
            map.tenant(tenant).is_some_and(|tenant| tenant.is_counted())
                && !map.retired_stores.contains(&store.0)
        });
        self.readings.retain(|_, (at, ..)| now - *at < FRESH);
        self.readings
            .insert(node, (now, figures.seconds.max(1e-3), figures.readings.iter().cloned().collect()));
        if self.fairness.is_due(now) {
            self.fairness.judge(now, &self.loads());
        }
        let mut tenants = BTreeMap::<_, Holding>::new();
        for (tenant, bytes) in self.stores.values() {
            let holding = tenants.entry(tenant.clone()).or_default();
            *holding = Holding { used_bytes: holding.used_bytes + bytes, stores: holding.stores + 1 };
        }
        let grant = |(id, reading): &(MeterId, Reading)| (self.parts(node, id, reading), self.window(id));
        Totals { tenants, grants: figures.readings.iter().map(grant).collect() }
    }

    fn readings_of<'a>(&'a self, id: &'a MeterId) -> impl Iterator<Item = (NodeId, f64, &'a Reading)> {
        self.readings
            .iter()
            .filter_map(move |(node, (_, seconds, all))| Some((*node, *seconds, all.get(id)?)))
    }

    /// What the node would get if it wanted all, which lets it speed up at once.
    fn parts(&self, node: NodeId, id: &MeterId, own: &Reading) -> [f64; 2] {
        let limits = [own.rate.iops, own.rate.bytes_per_second];
        [0, 1].map(|at| {
            let limit = limits[at].unwrap_or(1) as f64;
            let want = |(_, seconds, other): (NodeId, f64, &Reading)| match other.is_short[at] {
                true => f64::INFINITY,
                false => other.used[at] as f64 / seconds * HEADROOM,
            };
            level(limit, self.readings_of(id).filter(|(other, ..)| *other != node).map(want).collect())
                / limit
        })
    }

    fn window(&self, id: &MeterId) -> Option<u64> {
        let MeterId::Tenant(tenant) = id else { return None };
        let nodes = self.readings_of(id).filter(|(.., reading)| reading.weight > 0).count().max(1);
        self.fairness.window(tenant).map(|window| window.div_ceil(nodes as u64))
    }

    fn loads(&self) -> BTreeMap<String, Load> {
        let mut loads = BTreeMap::<_, Load>::new();
        for (_, seconds, readings) in self.readings.values() {
            for (id, reading) in readings.iter().filter(|(_, reading)| reading.weight > 0) {
                if let MeterId::Tenant(tenant) = id {
                    let load = loads.entry(tenant.clone()).or_default();
                    load.depth += reading.busy_micros as f64 / 1e6 / seconds;
                    load.per_second += reading.weight as f64 / seconds;
                }
            }
        }
        loads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_goes_to_those_who_want_it_in_equal_parts() {
        assert_eq!(level(90.0, vec![]), 90.0);
        assert_eq!(level(90.0, vec![0.0, 10.0]), 80.0);
        assert_eq!(level(90.0, vec![f64::INFINITY, 10.0]), 40.0);
        assert_eq!(level(90.0, vec![f64::INFINITY, 35.0]), 30.0);
    }
}
