//! Keeps a node's lease, and has it stand for controller.
//!
//! Invariant: a node serves stores only under the lease with which it opened them.
//!
//! A node that reaches the cluster state but not most of the other leased nodes gives its lease up.
//! Otherwise it would keep stores that it cannot write and that few can reach.
//!
//! So does a node that has been out of touch with all the others. Its clients may have gone on through
//! another node, and an owner that has since been replaced cannot say so.

use crate::control::Control;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{ControllerRecord, LeaseRecord, NodeId};
use varve_io::{ErrorKind, Result, fail};

const RENEW_PAUSE: Duration = Duration::from_millis(500);
const ELECTION_TICK: Duration = Duration::from_millis(250);
/// A controller that answers is checked on this often.
const ELECTION_PAUSE: Duration = Duration::from_secs(2);
/// Long enough for nodes that are dead to lose their leases first.
const CUT_OFF_AFTER: Duration = Duration::from_secs(10);
/// Less than it takes for an owner to count a gateway as stalled.
const OUT_OF_TOUCH_AFTER: Duration = varve_store::STALLED_AFTER.saturating_sub(Duration::from_millis(500));

pub async fn keep_lease(control: Arc<Control>) {
    while !control.stopping.load(Relaxed) || !control.cores.lease().has_ended() {
        control.resign_if_out_of_touch();
        let lease = control.cores.lease();
        let outcome = if lease.has_ended() {
            control.acquire_lease().await
        } else if control.map().node(control.this()).is_none() {
            control.records().surrender(&lease).await
        } else {
            control.records().renew(&lease).await
        };
        let trouble = outcome.err().map(|error| error.message);
        let was_well = std::mem::replace(&mut control.seen().state_trouble, trouble.clone()).is_none();
        match trouble {
            Some(trouble) if was_well => tracing::warn!("{trouble}"),
            Some(_) => {}
            None if lease.has_ended() => continue,
            None => sleep(RENEW_PAUSE / 2).await,
        }
        sleep(RENEW_PAUSE / 2).await;
    }
}

impl Control {
    /// In a cluster of two, this would end the survivor's connections whenever the other node dies.
    pub fn resign_if_out_of_touch(&self) {
        let lapsed = self.seen().in_touch.take_if(|since| since.elapsed() >= OUT_OF_TOUCH_AFTER).is_some();
        if lapsed && self.map().nodes.len() > 2 {
            tracing::warn!("this node has been out of touch with all others, and gives up its lease");
            let (lease, records) = (self.cores.lease(), self.records().clone());
            lease.end();
            tokio::task::spawn_local(async move { drop(records.surrender(&lease).await) });
        }
    }

    async fn acquire_lease(&self) -> Result<()> {
        self.controls.store(false, Relaxed);
        for store in self.cores.routes().into_keys() {
            self.keep_if_open(store).await;
        }
        self.refresh_map().await?;
        if self.map().node(self.this()).is_none() {
            return Err(crate::member::removed(self.this()));
        }
        if self.is_cut_off().await? {
            fail!(Unavailable, "this node reaches too few of the others to serve");
        }
        while !self.stopping.load(Relaxed) {
            match self.records().acquire(self.this(), self.platform.random()).await {
                // Nothing proves that the process which took the old lease is dead.
                Err(error) if error.kind == ErrorKind::Conflict => {
                    if !self.records().doubt(self.this()).await? {
                        fail!(Conflict, "another process runs as {}; stop one of the two", self.this());
                    }
                }
                outcome => return outcome.map(|lease| self.cores.set_lease(lease)),
            }
        }
        Ok(())
    }

    async fn is_cut_off(&self) -> Result<bool> {
        let (map, reached) = (self.map(), self.shelf.inventory().reached.clone());
        if reached.len() + 1 >= map.nodes.len() {
            return Ok(false);
        }
        let leases = self.records().list::<LeaseRecord>().await?;
        let leased = leases.iter().map(|lease| NodeId(lease.record.holder.node));
        let (with, against): (Vec<_>, Vec<_>) = leased
            .filter(|node| *node != self.this() && map.node(*node).is_some())
            .chain([self.this()])
            .partition(|node| *node == self.this() || reached.contains(node));
        // Of two equal sides, the one with the oldest node stays.
        Ok((with.len(), against.iter().min()) < (against.len(), with.iter().min()))
    }

    /// Returns the controller's node.
    async fn elect(self: &Arc<Self>) -> Result<Option<NodeId>> {
        let Some(holder) = self.cores.lease().holder().filter(|_| self.cores.lease().holds()) else {
            return Ok(None);
        };
        let found = self.records().get::<ControllerRecord>("").await?;
        let mut sitting = found.as_ref().map(|found| found.record.holder);
        let vacant = match sitting {
            Some(sitting) => sitting != holder && !self.records().is_leased(sitting).await?,
            None => true,
        };
        sitting
            .into_iter()
            .filter(|_| !vacant)
            .for_each(|sitting| self.doubt_if_removed(NodeId(sitting.node)));
        if vacant {
            let revision = found.map(|found| found.revision).unwrap_or_default();
            self.records().swap("", revision, Some(&ControllerRecord { holder })).await?;
            tracing::info!("this node is the controller");
            sitting = Some(holder);
        }
        self.controls.store(sitting == Some(holder) && self.cores.lease().holder() == sitting, Relaxed);
        Ok(sitting.map(|holder| NodeId(holder.node)))
    }
}

pub async fn stand_for_controller(control: Arc<Control>) {
    let (mut controller, mut checked, mut cut_off_since) = (None, Instant::now(), None::<Instant>);
    while !control.stopping.load(Relaxed) {
        let inventory = control.shelf.inventory();
        let answers = controller.is_some_and(|node| control.controls() || inventory.reached.contains(&node));
        if !answers || checked.elapsed() >= ELECTION_PAUSE {
            (controller, checked) = (control.elect().await.unwrap_or(None), Instant::now());
        }
        // Reaching most of all the nodes is enough, and costs no read.
        let cut_off = 2 * (inventory.reached.len() + 1) <= inventory.map.nodes.len()
            && control.is_cut_off().await.unwrap_or(false);
        drop(inventory);
        cut_off_since = cut_off.then(|| cut_off_since.unwrap_or_else(Instant::now));
        if cut_off_since.is_some_and(|since| since.elapsed() >= CUT_OFF_AFTER) {
            // It ends here even if the state does not hear of it. Then the others' doubts succeed.
            let _ = control.records().surrender(&control.cores.lease()).await;
        }
        sleep(ELECTION_TICK).await;
    }
}
