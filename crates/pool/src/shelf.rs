//! The map and the drives that a node can reach, shared by all its cores.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, RwLock};
use varve_cluster::{DriveId, DriveRecord, Map, StoreId};
use varve_drive::{Drive, Health};

#[derive(Clone, Default)]
pub struct Inventory {
    pub map: Map,
    /// The map's drives that were found.
    pub drives: BTreeMap<DriveId, Arc<Drive>>,
    version: u64,
}

impl Inventory {
    pub fn up(&self, id: DriveId) -> Option<&Arc<Drive>> {
        self.drives.get(&id).filter(|drive| drive.health() == Health::Up)
    }

    pub fn is_up(&self, record: &DriveRecord) -> bool {
        self.up(DriveId(record.id)).is_some()
    }

    pub fn up_drives(&self) -> impl Iterator<Item = &Arc<Drive>> {
        self.drives.values().filter(|drive| drive.health() == Health::Up)
    }

    /// Rises whenever the map or a drive's health changes.
    pub fn version(&self) -> u64 {
        self.version + self.drives.values().map(|drive| drive.health_changes()).sum::<u64>()
    }
}

/// Stores share drives, so one's garbage is another's room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    /// A client waits for space.
    pub starved: bool,
    /// Some space may yet be freed.
    pub hopeful: bool,
}

#[derive(Default)]
pub struct Shelf {
    inventory: RwLock<Arc<Inventory>>,
    outlooks: Mutex<BTreeMap<StoreId, Outlook>>,
}

impl Shelf {
    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.read().expect("a panic ends the process").clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Inventory)) {
        let mut slot = self.inventory.write().expect("a panic ends the process");
        let mut next = Inventory::clone(&slot);
        change(&mut next);
        next.version = slot.version() + 1;
        *slot = Arc::new(next);
    }

    pub(crate) fn confer(&self, store: StoreId, outlook: Outlook) -> Outlook {
        let mut outlooks = self.outlooks.lock().expect("a panic ends the process");
        outlooks.remove(&store);
        let others = Outlook {
            starved: outlooks.values().any(|other| other.starved),
            hopeful: outlooks.values().any(|other| other.hopeful),
        };
        outlooks.extend((outlook != Outlook::default()).then_some((store, outlook)));
        others
    }
}
