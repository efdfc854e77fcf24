//! Rebuilds the cluster state from the notes on the drives.
//!
//! The newest note of a store names a root whose segments all exist and every journal segment that
//! was written, so opening the store from it loses nothing. The new state starts a new generation,
//! which marks every copy of the old state as stale.

use crate::api::Node;
use crate::control::{MAP_NOTE, map_note, path_of};
use crate::intake::{newer_format, read_disk, seen_at};
use crate::platform::{DriveSpec, Machine, Platform, blocking};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use varve_cluster::{
    DriveId, DriveRecord, Embedded, Epoch, Map, PoolId, Records, Revision, StoreId, StoreRecord, decode,
};
use varve_drive::{Contents, Drive};
use varve_io::{Result, error, fail};
use varve_pool::Note;

#[derive(Clone, Debug, Serialize)]
pub struct Recovered {
    pub cluster_id: String,
    pub generation: u64,
    pub drives_found: usize,
    pub drives_missing: Vec<PathBuf>,
    pub pools: usize,
    pub stores: usize,
}

/// What the drives know, ready to be written to an empty cluster state.
pub struct Salvage {
    map: Map,
    stores: Vec<StoreRecord>,
    drives: BTreeMap<DriveId, Arc<Drive>>,
}

impl Node {
    /// An old state file in `dir` is set aside. `force` goes on although drives are absent that may
    /// hold newer writes.
    pub async fn recover(dir: &Path, drives: &[PathBuf], force: bool) -> Result<Recovered> {
        let (dir, drives, (reply, outcome)) =
            (dir.to_owned(), drives.to_vec(), tokio::sync::oneshot::channel());
        let recover = async move || {
            let salvage = Salvage::read(&Machine, &drives, force).await?;
            let state = blocking(move || Embedded::start_over(&dir)).await?;
            salvage.restore(&Records(Arc::new(state))).await
        };
        Machine
            .start_core(0, Box::new(move || Box::pin(async move { drop(reply.send(recover().await)) })))?;
        outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "the recovery was cut short")))
    }
}

async fn open(platform: &dyn Platform, spec: &DriveSpec) -> Result<Arc<Drive>> {
    let path = spec.path.display();
    match read_disk(platform, spec).await? {
        (_, Contents::NewerFormat { found, known }, _) => Err(newer_format(spec, found, known)),
        (_, _, Some(drive)) => {
            drive.map_err(|cause| error!(Damaged, "{path} cannot be opened, as {cause}; leave it out"))
        }
        _ => Err(error!(Invalid, "{path} is not a Varve drive; leave it out")),
    }
}

impl Salvage {
    /// Changes nothing.
    pub async fn read(platform: &dyn Platform, paths: &[PathBuf], force: bool) -> Result<Self> {
        let (mut found, mut notes) = (Vec::<(DriveSpec, Arc<Drive>)>::new(), BTreeMap::<u32, Note>::new());
        for path in paths {
            let spec = DriveSpec { path: path.clone(), ..DriveSpec::default() };
            let drive = open(platform, &spec).await?;
            for (earlier, other) in &found {
                let (this, that) = (path.display(), earlier.path.display());
                if other.label().cluster != drive.label().cluster {
                    fail!(Invalid, "{that} and {this} belong to different clusters; give the drives of one");
                }
                if other.label().drive == drive.label().drive {
                    fail!(Invalid, "{that} and {this} are copies of one drive; give only the newer");
                }
            }
            for note in drive.notes() {
                if notes.get(&note.subject).is_none_or(|kept| kept.age() < note.age()) {
                    notes.insert(note.subject, note);
                }
            }
            found.push((spec, drive));
        }
        let generation = notes.values().map(|note| note.generation).max().unwrap_or_default() + 1;
        let map_note = notes
            .remove(&MAP_NOTE)
            .ok_or_else(|| error!(Invalid, "none of these drives holds the cluster's map"))?;
        let mut map = Map { generation, ..decode(&map_note.body)? };
        found.retain(|(_, drive)| {
            map.drive(drive.label().id()).is_some_and(|member| member.serial == drive.label().serial)
        });
        found.iter().for_each(|(spec, drive)| seen_at(&mut map, drive.label().id(), spec));
        let drives: BTreeMap<_, _> =
            found.into_iter().map(|(_, drive)| (drive.label().id(), drive)).collect();

        // A pool takes writes on as few as `min` failure domains, and only those would know of them.
        let absent = |drive: &DriveRecord| !drive.out && !drives.contains_key(&DriveId(drive.id));
        if let Some(pool) =
            map.pools.iter().find(|pool| !force && map.domains(pool.failure_domain(), absent) >= pool.min)
        {
            let paths: Vec<_> = map
                .drives
                .iter()
                .filter(|drive| absent(drive))
                .map(|drive| path_of(drive).display().to_string())
                .collect();
            fail!(
                Conflict,
                "the newest writes to the pool {} could be on drives that were not given, last seen at {}; \
                 give them too, or add --force if they are gone for good",
                pool.name,
                paths.join(", ")
            );
        }
        let mut stores = Vec::new();
        for note in notes.values() {
            let record: StoreRecord = decode(&note.body)?;
            let fences = drives.values().map(|drive| drive.fence_of(StoreId(record.id)).0);
            map.last_store = map.last_store.max(record.id);
            if map.pool(PoolId(record.pool)).is_some() {
                stores.push(StoreRecord { generation, epoch: fences.fold(record.epoch, u32::max), ..record });
            }
        }
        Ok(Self { map, stores, drives })
    }

    /// The map goes last, so a recovery that is cut short leaves a state that no node will start on.
    pub async fn restore(self, records: &Records) -> Result<Recovered> {
        for drive in self.drives.values() {
            if let Err(cause) = drive.note(Epoch(0), map_note(&self.map)).await {
                fail!(Unavailable, "{} cannot be written ({cause}); leave it out", drive.label().id());
            }
        }
        for store in &self.stores {
            records.swap(&store.id.to_string(), Revision::default(), Some(store)).await?;
        }
        records.swap("", Revision::default(), Some(&self.map)).await?;
        let missing = self.map.drives.iter().filter(|drive| !self.drives.contains_key(&DriveId(drive.id)));
        Ok(Recovered {
            cluster_id: format!("{:016x}", self.map.cluster),
            generation: self.map.generation,
            drives_found: self.drives.len(),
            drives_missing: missing.map(path_of).collect(),
            pools: self.map.pools.len(),
            stores: self.stores.len(),
        })
    }
}
