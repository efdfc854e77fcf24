//! Finds out which other nodes answer, and doubts the leases of those that do not or that cannot
//! renew them.
//!
//! Each node probes a few others in turn, so the cost does not grow with the cluster. A node that
//! holds data for this one is missed sooner, by the first call that it leaves unanswered.

use crate::calls::Probe;
use crate::control::Control;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};
use varve_cluster::{NodeId, StoreId};
use varve_pool::{Outlook, Vitals};

const TICK: Duration = Duration::from_millis(250);
const PROBE_PAUSE: Duration = Duration::from_millis(500);
/// At most this many probes leave in a tick.
const PROBES: usize = 16;
const MOST_DOUBTS: usize = 16;
/// A node whose lease is gone, or that has shown itself alive, is doubted again after this long.
const DOUBT_PAUSE: Duration = Duration::from_secs(2);

/// What a node says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub map_version: u64,
    pub vitals: Vec<Vitals>,
    pub outlook: Outlook,
    /// It has a lease, and is not stopping.
    pub able: bool,
    /// It has a lease that it cannot renew.
    pub lapsed: bool,
    /// Open, or being opened or closed.
    pub stores: Vec<StoreId>,
    /// `None` unless its gateways are up.
    pub holding: Option<crate::Holding>,
}

impl Control {
    pub fn status(&self) -> Status {
        let (inventory, holding) = (self.shelf.inventory(), self.seen().holding.clone());
        Status {
            holding,
            map_version: inventory.map.version,
            vitals: inventory.vitals(),
            outlook: self.shelf.outlook(),
            able: !self.cores.lease().has_ended() && !self.stopping.load(Relaxed),
            lapsed: !self.cores.lease().has_ended() && !self.cores.lease().holds(),
            stores: self.cores_of_stores().into_keys().collect(),
        }
    }

    pub async fn probe(&self, node: NodeId) {
        let asked = Instant::now();
        let Ok(status) = self.ask(node, Probe { map_version: self.map().version }).await else {
            if self.seen().statuses.remove(&node).is_some() {
                tracing::warn!("{node} does not answer");
            }
            return;
        };
        if status.map_version > self.map().version {
            self.shelf.wondering.notify_one();
        }
        self.shelf.hear(node, &status.vitals, status.outlook);
        self.resign_if_out_of_touch();
        let mut seen = self.seen();
        // An answer that has waited out a pause of this node shows nothing about the present.
        if asked.elapsed() < 4 * PROBE_PAUSE {
            seen.in_touch = seen.in_touch.max(Some(asked));
        }
        if seen.silences.remove(&node).is_some() {
            tracing::info!("{node} answers");
        }
        seen.statuses.insert(node, status);
    }

    pub async fn probe_all(&self) {
        stream::iter(self.others()).for_each_concurrent(8 * PROBES, |node| self.probe(node)).await;
    }

    fn others(&self) -> Vec<NodeId> {
        self.map().nodes.iter().map(|node| NodeId(node.id)).filter(|node| *node != self.this()).collect()
    }

    /// Returns whether it has begun to, which it does not for a node twice or for many at once.
    fn doubt(self: &Arc<Self>, node: NodeId) -> bool {
        let (control, mut seen) = (self.clone(), self.seen());
        let begins = seen.doubting.len() < MOST_DOUBTS && seen.doubting.insert(node);
        if begins {
            spawn_local(async move {
                sleep(if control.records().doubt(node).await.is_ok() { DOUBT_PAUSE } else { TICK }).await;
                control.seen().doubting.remove(&node);
            });
        }
        begins
    }

    /// Nobody probes a node that has left the map, yet its lease may still keep an office or a store.
    pub fn doubt_if_removed(self: &Arc<Self>, node: NodeId) {
        let map = self.map();
        if node.0 <= map.last_node && map.node(node).is_none() {
            self.doubt(node);
        }
    }
}

pub async fn watch_peers(control: Arc<Control>) {
    let mut probes = BTreeMap::<NodeId, (Instant, JoinHandle<()>)>::new();
    let mut doubts = BTreeMap::<NodeId, Instant>::new();
    loop {
        control.resign_if_out_of_touch();
        let (others, reached) = (control.others(), control.shelf.inventory().reached.clone());
        probes.retain(|node, _| others.binary_search(node).is_ok());
        let is_due = |node: &&NodeId| {
            probes
                .get(node)
                .is_none_or(|(began, probe)| probe.is_finished() && began.elapsed() >= PROBE_PAUSE)
        };
        let mut due: Vec<_> = others.iter().filter(is_due).copied().collect();
        due.sort_by_key(|node| probes.get(node).map(|(began, _)| *began));
        for node in due.into_iter().take(PROBES) {
            let control = control.clone();
            probes.insert(node, (Instant::now(), spawn_local(async move { control.probe(node).await })));
        }
        let has_lapsed =
            |node: &NodeId| control.seen().statuses.get(node).is_some_and(|status| status.lapsed);
        // Those that have been doubted least lately go first, in case there are many.
        let mut silent: Vec<_> =
            others.iter().copied().filter(|node| !reached.contains(node) || has_lapsed(node)).collect();
        doubts.retain(|node, _| silent.binary_search(node).is_ok());
        silent.sort_by_key(|node| doubts.get(node).copied());
        for node in silent {
            if control.doubt(node) {
                doubts.insert(node, Instant::now());
            }
        }
        sleep(TICK).await;
    }
}

/// Reads the map when another node has a newer one, and now and then while none answers.
pub async fn follow_map(control: Arc<Control>) {
    loop {
        let rung = timeout(Duration::from_secs(2), control.shelf.wondering.notified()).await.is_ok();
        if rung || control.shelf.inventory().reached.is_empty() {
            // The lease's keeper reports trouble with the state.
            let _ = control.refresh_map().await;
            sleep(Duration::from_millis(50)).await;
        }
    }
}
