//! The map and the drives that a node can reach, shared by all its cores.
//!
//! What it says of other nodes' drives is hearsay, and may be seconds old. It steers placement and
//! reads. No safety rule rests on it.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use varve_cluster::{DriveId, DriveRecord, Map, NodeId, StoreId};
use varve_drive::{Drive, Health};
use varve_rpc::Lives;

/// A drive is slow if its I/O takes this long, and `SLOW_TIMES` as long as that of its fastest peers.
const SLOW_MICROS: u64 = 200_000;
const SLOW_TIMES: u64 = 10;

/// What a node tells others of one of its drives.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Vitals {
    pub drive: DriveId,
    pub up: bool,
    pub free_bytes: u64,
    pub extent_bytes: u64,
    pub latency_micros: u64,
}

/// A working drive of another node.
pub struct Remote {
    pub node: NodeId,
    pub(crate) free_bytes: AtomicU64,
    pub(crate) extent_bytes: u64,
    latency_micros: AtomicU64,
}

#[derive(Clone, Default)]
pub struct Inventory {
    pub map: Arc<Map>,
    /// This node's drives that were found.
    pub drives: BTreeMap<DriveId, Arc<Drive>>,
    pub remotes: BTreeMap<DriveId, Arc<Remote>>,
    /// The other nodes that answer.
    pub reached: BTreeSet<NodeId>,
    pub slow: BTreeSet<DriveId>,
    pub(crate) derived: crate::prospect::Derived,
    version: u64,
}

impl Inventory {
    /// One of this node's drives, if it works.
    pub fn up(&self, id: DriveId) -> Option<&Arc<Drive>> {
        self.drives.get(&id).filter(|drive| drive.health() == Health::Up)
    }

    /// Whether a drive of any node works.
    pub fn works(&self, id: DriveId) -> bool {
        self.up(id).is_some() || self.remotes.contains_key(&id)
    }

    pub fn is_up(&self, record: &DriveRecord) -> bool {
        self.works(DriveId(record.id))
    }

    /// This node's working drives.
    pub fn up_drives(&self) -> impl Iterator<Item = &Arc<Drive>> {
        self.drives.values().filter(|drive| drive.health() == Health::Up)
    }

    pub fn free_bytes(&self, drive: &DriveRecord) -> u64 {
        let (id, remote) = (DriveId(drive.id), |remote: &Arc<Remote>| remote.free_bytes.load(Relaxed));
        self.drives
            .get(&id)
            .map(|drive| drive.free_bytes())
            .or_else(|| self.remotes.get(&id).map(remote))
            .unwrap_or(0)
    }

    /// How much rather a reader on the node `from` would not use the drive: it is there, in the same
    /// rack, elsewhere, slow, or down.
    pub(crate) fn distance(&self, id: DriveId, from: NodeId) -> u8 {
        let rack = |node| self.map.node(node).map(|node| node.rack);
        let distance = match self.remotes.get(&id) {
            _ if self.up(id).is_some() => 0,
            Some(remote) => 1 + u8::from(rack(remote.node) != rack(from)),
            None => return 4,
        };
        if self.slow.contains(&id) { 3 } else { distance }
    }

    /// Rises whenever the map or a drive's health changes.
    pub fn version(&self) -> u64 {
        self.version + self.drives.values().map(|drive| drive.health_changes()).sum::<u64>()
    }

    pub fn vitals(&self) -> Vec<Vitals> {
        let of = |(&id, drive): (&DriveId, &Arc<Drive>)| Vitals {
            drive: id,
            up: drive.health() == Health::Up,
            free_bytes: drive.free_bytes(),
            extent_bytes: drive.label().extent_bytes,
            latency_micros: drive.latency_micros(),
        };
        self.drives.iter().map(of).collect()
    }

    fn find_slow(&self) -> BTreeSet<DriveId> {
        let here = self.up_drives().map(|drive| (drive.label().id(), drive.latency_micros()));
        let there = self.remotes.iter().map(|(id, remote)| (*id, remote.latency_micros.load(Relaxed)));
        let mut by_class = BTreeMap::<_, Vec<_>>::new();
        for (id, micros) in here.chain(there) {
            by_class.entry(self.map.drive(id).map(|drive| drive.class)).or_default().push((micros, id));
        }
        let mut slow = BTreeSet::new();
        for mut drives in by_class.into_values() {
            drives.sort_unstable();
            let limit = SLOW_MICROS.max(SLOW_TIMES * drives[(drives.len() - 1) / 2].0);
            // Half the limit to be cleared, so that a drive near it does not come and go.
            let limit = |id| if self.slow.contains(id) { limit / 2 } else { limit };
            slow.extend(drives.iter().filter(|(micros, id)| *micros > limit(id)).map(|(_, id)| *id));
        }
        slow
    }
}

/// Stores share drives, so one's garbage is another's room, and one's repair is another's delay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outlook {
    /// A client waits for space.
    pub starved: bool,
    /// Some space may yet be freed.
    pub hopeful: bool,
    /// Clients are reading or writing.
    pub busy: bool,
    /// How many stores are repairing or balancing.
    pub moving: u32,
}

impl std::iter::Sum for Outlook {
    fn sum<I: Iterator<Item = Self>>(outlooks: I) -> Self {
        outlooks.fold(Self::default(), |sum, one| Self {
            starved: sum.starved || one.starved,
            hopeful: sum.hopeful || one.hopeful,
            busy: sum.busy || one.busy,
            moving: sum.moving.saturating_add(one.moving),
        })
    }
}

#[derive(Default)]
struct Outlooks {
    stores: BTreeMap<StoreId, Outlook>,
    nodes: BTreeMap<NodeId, Outlook>,
}

pub struct Shelf {
    pub this: NodeId,
    /// Rung when there is reason to think that the map is out of date.
    pub wondering: tokio::sync::Notify,
    inventory: RwLock<Arc<Inventory>>,
    departures: AtomicU64,
    outlooks: Mutex<Outlooks>,
    pub(crate) lives: Lives,
    pub(crate) clients: crate::objects::Clients,
}

impl Shelf {
    pub fn new(this: NodeId) -> Self {
        let (wondering, inventory, departures, outlooks, lives, clients) = Default::default();
        Self { this, wondering, inventory, departures, outlooks, lives, clients }
    }

    /// `life` tells this process from the node's earlier ones.
    pub fn with_life(self, life: u64) -> Self {
        Self { lives: Lives::new(life), ..self }
    }

    /// Rises whenever a node stops being reached. It takes no lock.
    pub fn departures(&self) -> u64 {
        self.departures.load(Relaxed)
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.read().expect("a panic ends the process").clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Inventory)) {
        let mut slot = self.inventory.write().expect("a panic ends the process");
        let mut next = Inventory::clone(&slot);
        change(&mut next);
        next.version = slot.version() + 1;
        self.clients.follow(&next.map);
        self.departures.fetch_add(u64::from(!slot.reached.is_subset(&next.reached)), Relaxed);
        *slot = Arc::new(next);
    }

    /// Takes in what another node says of itself.
    pub fn hear(&self, node: NodeId, vitals: &[Vitals], outlook: Outlook) {
        self.outlooks().nodes.insert(node, outlook);
        let inventory = self.inventory();
        let belongs =
            |vitals: &&Vitals| inventory.map.drive(vitals.drive).is_some_and(|drive| drive.host == node.0);
        let working = || vitals.iter().filter(|vitals| vitals.up).filter(belongs);
        let known = inventory.remotes.iter().filter(|(_, remote)| remote.node == node).map(|(id, _)| *id);
        if inventory.reached.contains(&node) && known.eq(working().map(|vitals| vitals.drive)) {
            for vitals in working() {
                let remote = &inventory.remotes[&vitals.drive];
                remote.free_bytes.store(vitals.free_bytes, Relaxed);
                remote.latency_micros.store(vitals.latency_micros, Relaxed);
            }
            return;
        }
        self.update(|next| {
            next.reached.insert(node);
            next.remotes.retain(|_, remote| remote.node != node);
            for &Vitals { drive, free_bytes, extent_bytes, latency_micros, .. } in working() {
                let (free_bytes, latency_micros) = (free_bytes.into(), latency_micros.into());
                next.remotes
                    .insert(drive, Arc::new(Remote { node, free_bytes, extent_bytes, latency_micros }));
            }
        });
    }

    /// The node does not answer. It counts as down until it is heard again.
    pub fn lose(&self, node: NodeId) {
        self.outlooks().nodes.remove(&node);
        if self.inventory().reached.contains(&node) {
            self.update(|next| {
                next.reached.remove(&node);
                next.remotes.retain(|_, remote| remote.node != node);
            });
        }
    }

    pub(crate) fn lose_drive(&self, drive: DriveId) {
        if self.inventory().remotes.contains_key(&drive) {
            self.update(|next| drop(next.remotes.remove(&drive)));
        }
    }

    /// Decides anew which drives are slow.
    pub fn compare_drives(&self) {
        let inventory = self.inventory();
        let slow = inventory.find_slow();
        if slow != inventory.slow {
            slow.difference(&inventory.slow)
                .for_each(|id| tracing::warn!("{id} is slow, and is passed over"));
            self.update(|next| next.slow = slow);
        }
    }

    fn outlooks(&self) -> MutexGuard<'_, Outlooks> {
        self.outlooks.lock().expect("a panic ends the process")
    }

    /// Of this node's stores together.
    pub fn outlook(&self) -> Outlook {
        self.outlooks().stores.values().copied().sum()
    }

    pub(crate) fn confer(&self, store: StoreId, outlook: Outlook) -> Outlook {
        let mut outlooks = self.outlooks();
        outlooks.stores.remove(&store);
        let others = outlooks.stores.values().chain(outlooks.nodes.values()).copied().sum();
        outlooks.stores.extend((outlook != Outlook::default()).then_some((store, outlook)));
        others
    }
}
