//! What some drives know of the cluster state, and the state that several such shares add up to.
//! No I/O.
//!
//! The newest note of a store names a root whose segments all exist and every journal segment that
//! was written, so opening the store from it loses nothing. The new state starts a new generation,
//! which marks every copy of the old state as stale.

use crate::control::{MAP_NOTE, path_of};
use std::collections::{BTreeMap, BTreeSet};
use varve_cluster::{DriveId, DriveRecord, Map, PoolId, Record, StoreRecord, decode};
use varve_drive::Drive;
use varve_io::{Result, error, fail};
use varve_pool::Note;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Share {
    /// The newest for each subject.
    #[prost(btree_map = "uint32, message", tag = "1")]
    notes: BTreeMap<u32, Note>,
    /// The highest for each store.
    #[prost(btree_map = "uint32, uint32", tag = "2")]
    fences: BTreeMap<u32, u32>,
    /// Only their ids, serials, paths and hosts.
    #[prost(message, repeated, tag = "3")]
    pub drives: Vec<DriveRecord>,
}

impl Record for Share {
    const PREFIX: &'static str = "share/";
}

impl Share {
    pub fn of(drive: &Drive, path: Vec<u8>, host: u32) -> Self {
        let (id, serial) = (drive.label().drive, drive.label().serial);
        Self {
            notes: drive.notes().into_iter().map(|note| (note.subject, note)).collect(),
            fences: drive.fences().into_iter().map(|(store, epoch)| (store.0, epoch.0)).collect(),
            drives: vec![DriveRecord { id, serial, path, host, ..DriveRecord::default() }],
        }
    }

    pub fn add(&mut self, other: Self) {
        for (subject, note) in other.notes {
            if self.notes.get(&subject).is_none_or(|kept| kept.age() < note.age()) {
                self.notes.insert(subject, note);
            }
        }
        for (store, epoch) in other.fences {
            let kept = self.fences.entry(store).or_default();
            *kept = epoch.max(*kept);
        }
        self.drives.extend(other.drives);
    }

    /// The newest map, in a generation that no drive has seen.
    pub fn map(&self) -> Result<Map> {
        let generation = self.notes.values().map(|note| note.generation).max().unwrap_or_default() + 1;
        let note = self.notes.get(&MAP_NOTE);
        let note = note.ok_or_else(|| error!(Invalid, "none of these drives holds the cluster's map"))?;
        Ok(Map { generation, ..decode(&note.body)? })
    }

    /// Fails with `Conflict` if the newest writes could be on other drives, unless `force`.
    pub fn settle(&self, force: bool) -> Result<(Map, Vec<StoreRecord>)> {
        let (mut map, mut found) = (self.map()?, BTreeSet::new());
        for drive in &self.drives {
            if let Some(member) =
                map.drive_mut(DriveId(drive.id)).filter(|member| member.serial == drive.serial)
            {
                (member.path, member.host, member.out) = (drive.path.clone(), drive.host, false);
                found.insert(drive.id);
            }
        }
        // A pool takes writes on as few as `min` failure domains, and only those would know of them.
        // This map may not be the newest, so a drive that it has out may since have come back.
        let absent = |drive: &DriveRecord| !found.contains(&drive.id) && (!drive.out || map.nodes.len() > 1);
        if let Some(pool) = map.pools.iter().find(|pool| {
            !force && pool.ceph.is_none() && map.domains(pool.failure_domain(), absent) >= pool.min
        }) {
            let paths = map.drives.iter().filter(|drive| absent(drive));
            let paths: Vec<_> = paths.map(|drive| path_of(drive).display().to_string()).collect();
            fail!(
                Conflict,
                "the newest writes to the pool {} could be on drives that were not given, last seen at {}; \
                 give them too, or add --force if they are gone for good",
                pool.name,
                paths.join(", ")
            );
        }
        let mut stores = Vec::new();
        for note in self.notes.values().filter(|note| note.subject != MAP_NOTE) {
            let record: StoreRecord = decode(&note.body)?;
            map.last_store = map.last_store.max(record.id);
            if !map.retired_stores.contains(&record.id) {
                // It may have been on its way to another pool. The first pool is never deleted.
                let pool = map.pool(PoolId(record.pool)).or(map.pools.first()).map_or(0, |pool| pool.id);
                let epoch =
                    self.fences.get(&record.id).map_or(record.epoch, |fence| record.epoch.max(*fence));
                stores.push(StoreRecord { generation: map.generation, pool, epoch, holder: None, ..record });
            }
        }
        Ok((map, stores))
    }
}
