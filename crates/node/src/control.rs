//! What a node's control tasks share, and the one way in which the map changes.
//!
//! Invariant: a change to the map is in the cluster state before any node acts on it, and on the
//! drives before it is acknowledged.

use crate::audit::AuditLog;
use crate::calls::Learn;
use crate::keychain::Keychain;
use crate::ledger::{Ledger, Totals};
use crate::member::Membership;
use crate::peers::Status;
use crate::platform::Platform;
use crate::report::Stray;
use crate::scrub::Scrubber;
use futures_util::future::{join, join_all};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use varve_client::Cores;
use varve_cluster::{Change, DriveId, DriveRecord, Epoch, Map, NodeId, Records, StoreId};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Error, Result, error, fail};
use varve_pool::{Note, Shelf};

/// The subject of the map's note. Stores' ids start at 1.
pub const MAP_NOTE: u32 = 0;

pub struct Control {
    pub platform: Arc<dyn Platform>,
    pub cores: Cores,
    pub shelf: Arc<Shelf>,
    /// A single machine has none.
    pub membership: Option<Membership>,
    /// Keeps this node's changes from getting in each other's way. Safety rests on compare-and-swap.
    pub turn: tokio::sync::Mutex<()>,
    /// One store opens at a time on each core, which bounds the memory that replay takes.
    pub openings: Vec<tokio::sync::Mutex<()>>,
    pub scrubber: Scrubber,
    pub keychain: Keychain,
    /// Random. It goes into each cipher that this process writes with.
    pub key_salt: u64,
    pub ledger: Mutex<Ledger>,
    pub audit: AuditLog,
    pub images: Arc<varve_image::Images>,
    pub controls: AtomicBool,
    pub stopping: AtomicBool,
    pub seen: Mutex<Seen>,
}

/// What a node has found out.
#[derive(Default)]
pub struct Seen {
    pub strays: Vec<Stray>,
    /// Why each store that this node has tried to open is not open.
    pub offline: BTreeMap<StoreId, String>,
    /// Stores that are being opened or closed here, and on which core.
    pub changing: BTreeMap<StoreId, usize>,
    /// The last word of each node that answers.
    pub statuses: BTreeMap<NodeId, Status>,
    /// Why the others do not.
    pub silences: BTreeMap<NodeId, String>,
    /// When the last probe left that was answered.
    pub in_touch: Option<tokio::time::Instant>,
    pub doubting: BTreeSet<NodeId>,
    pub state_trouble: Option<String>,
    /// The ledger's last word.
    pub totals: Totals,
    /// This node's floating addresses.
    pub holding: Option<crate::Holding>,
    pub informant: Option<crate::Informant>,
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
        body: varve_cluster::encode_record(&crate::vault::without_secrets(map)),
    }
}

fn lost_state() -> Error {
    error!(
        Conflict,
        "the cluster state is lost, or older than the drives; stop all nodes and run `varve recover`"
    )
}

/// Fails unless `stored` is the map that a node knows, or has grown from it.
fn check_descent(known: &Map, stored: &Map) -> Result<()> {
    if stored.cluster == known.cluster && stored.generation > known.generation {
        fail!(Conflict, "the cluster has been recovered since this node started; start it again");
    }
    if stored.cluster != known.cluster || (stored.age() < known.age() && !broken(Fault::TrustStaleState)) {
        return Err(lost_state());
    }
    Ok(())
}

impl Control {
    pub fn this(&self) -> NodeId {
        self.shelf.this
    }

    pub fn records(&self) -> &Records {
        self.cores.records()
    }

    pub fn map(&self) -> Arc<Map> {
        self.shelf.inventory().map.clone()
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        lock(&self.seen)
    }

    pub fn controls(&self) -> bool {
        self.controls.load(Relaxed) && self.cores.lease().holds()
    }

    pub async fn change_map<T>(&self, mut change: impl FnMut(&mut Map) -> Result<T>) -> Result<T> {
        self.change_map_and(|map| Ok((change(map)?, vec![]))).await
    }

    /// `change` may run several times. The other records change with the map, or not at all.
    pub async fn change_map_and<T>(
        &self,
        change: impl FnMut(&mut Map) -> Result<(T, Vec<Change>)>,
    ) -> Result<T> {
        let (value, noted) = self.record_change(change).await?;
        if !noted && !self.shelf.inventory().drives.is_empty() {
            fail!(Unavailable, "no drive could record the change; see `varve status`");
        }
        Ok(value)
    }

    /// Also says whether any drive has the new map.
    pub async fn record_change<T>(
        &self,
        mut change: impl FnMut(&mut Map) -> Result<(T, Vec<Change>)>,
    ) -> Result<(T, bool)> {
        let known = self.map();
        let absent = || if known.version == 0 { Ok(Map::clone(&known)) } else { Err(lost_state()) };
        let checked = |map: &mut Map| check_descent(&known, map).and_then(|()| change(map));
        let (map, value) = self.records().change_map(self.platform.random(), absent, checked).await?;
        let learn = Learn { version: map.version, from: None };
        self.adopt(map);
        let told = async {
            learn.version == known.version && !self.shelf.inventory().remotes.is_empty()
                || self.ask_others(learn).await.into_iter().any(|(_, noted)| noted)
        };
        let (here, elsewhere) = join(self.note_map(), told).await;
        Ok((value, here || elsewhere))
    }

    /// Reads the map, which other nodes may have changed.
    pub async fn refresh_map(&self) -> Result<()> {
        let known = self.map();
        if self.membership.is_some() && known.version > 0 {
            let stored = self.records().get::<Map>("").await?.ok_or_else(lost_state)?.record;
            check_descent(&known, &stored)?;
            self.adopt(stored);
        }
        Ok(())
    }

    fn adopt(&self, map: Map) {
        if map.version <= self.map().version {
            return;
        }
        let known = self.map();
        let gone = || known.drives_of(self.this()).filter(|drive| map.drive(DriveId(drive.id)).is_none());
        self.seen().strays.retain(|stray| gone().all(|drive| path_of(drive) != stray.path));
        self.shelf.update(|inventory| {
            let (old, host) = (inventory.map.clone(), |map: &Map, id: DriveId| Some(map.drive(id)?.host));
            let stays =
                |id| host(&map, id).is_some_and(|new| new == self.this().0 || Some(new) == host(&old, id));
            inventory.drives.retain(|id, _| stays(*id));
            inventory.remotes.retain(|id, remote| host(&map, *id) == Some(remote.node.0));
            inventory.reached.retain(|node| map.node(*node).is_some());
            inventory.map = Arc::new(map);
        });
    }

    /// Puts the map on each of this node's working drives that lacks it. Returns whether any has it.
    pub async fn note_map(&self) -> bool {
        let inventory = self.shelf.inventory();
        let note = map_note(&inventory.map);
        join_all(inventory.up_drives().map(|drive| drive.note(Epoch(0), note.clone())))
            .await
            .iter()
            .any(Result::is_ok)
    }
}
