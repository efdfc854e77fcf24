//! What a node's control tasks share, and the one way in which the map changes.
//!
//! Invariant: a change to the map is in the cluster state before the node acts on it, and on the
//! drives before it is acknowledged.

use crate::platform::Platform;
use crate::report::Stray;
use crate::scrub::Scrubber;
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use varve_client::Cores;
use varve_cluster::{DriveRecord, Epoch, Map, Records, StoreId};
use varve_io::{Result, fail};
use varve_pool::{Note, Shelf};

/// The subject of the map's note. Stores' ids start at 1.
pub const MAP_NOTE: u32 = 0;

pub struct Control {
    pub platform: Arc<dyn Platform>,
    pub cores: Cores,
    pub shelf: Arc<Shelf>,
    /// Held for the whole of any change to the map, to names, or to which stores are open.
    pub turn: tokio::sync::Mutex<()>,
    pub strays: Mutex<Vec<Stray>>,
    /// Why each store that is not open is not.
    pub offline: Mutex<BTreeMap<StoreId, String>>,
    pub scrubber: Scrubber,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

pub fn path_of(drive: &DriveRecord) -> PathBuf {
    OsString::from_vec(drive.path.clone()).into()
}

pub fn map_note(map: &Map) -> Note {
    Note {
        subject: MAP_NOTE,
        generation: map.generation,
        version: map.version,
        body: varve_cluster::encode(map),
    }
}

impl Control {
    pub fn records(&self) -> &Records {
        self.cores.records()
    }

    pub fn map(&self) -> Map {
        self.shelf.inventory().map.clone()
    }

    /// The caller holds the turn.
    pub async fn change_map<T>(&self, change: impl FnOnce(&mut Map) -> Result<T>) -> Result<T> {
        // An earlier change may have been made although its reply was lost.
        let stored = self.records().get::<Map>("").await?;
        let (mut map, mut revision) =
            stored.map_or_else(|| (self.map(), Default::default()), |map| (map.record, map.revision));
        let before = map.clone();
        let value = change(&mut map)?;
        if map != before || map.version == 0 {
            map.version += 1;
            revision = self.records().swap("", revision, Some(&map)).await?;
        }
        tracing::debug!("the map is at version {}, {revision:?}", map.version);
        if map != self.map() {
            self.shelf.update(|inventory| {
                inventory.drives.retain(|id, _| map.drive(*id).is_some());
                inventory.map = map;
            });
        }
        self.note_map().await?;
        Ok(value)
    }

    /// Puts the map on every working drive that lacks it.
    pub async fn note_map(&self) -> Result<()> {
        let inventory = self.shelf.inventory();
        let note = map_note(&inventory.map);
        let outcomes = join_all(inventory.up_drives().map(|drive| drive.note(Epoch(0), note.clone()))).await;
        if !inventory.drives.is_empty() && outcomes.iter().all(Result::is_err) {
            fail!(Unavailable, "no drive could record the change; see `varve status`");
        }
        Ok(())
    }
}
