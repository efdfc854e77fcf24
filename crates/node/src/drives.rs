//! Adds, drains and replaces drives while the node serves.
//!
//! Invariant: a drive leaves the map only when no store keeps anything on it.

use crate::control::{Control, path_of};
use crate::intake::{Found, UNDECLARED, seen_at};
use crate::observe::Observed;
use crate::platform::{DEFAULT_DRIVE_BYTES, DriveSpec};
use crate::pools::fit_automatic;
use std::collections::BTreeMap;
use varve_cluster::{DriveClass, DriveId, DriveRecord, Flash, LeaseRecord, Map, NodeId};
use varve_drive::Health;
use varve_io::{Progress, Result, error, fail};
use varve_pool::{Tier, Tiers};

fn member(map: &Map, id: DriveId) -> Result<&DriveRecord> {
    map.drive(id).ok_or_else(|| error!(NotFound, "there is no {id}; see `varve drive list`"))
}

/// Whether the drives that are not draining could hold all the copies and shards, and a tenth more.
pub fn has_room(map: &Map, stores: &[Observed]) -> bool {
    has_room_on(map, stores, false) && has_room_on(map, stores, true)
}

/// The same for the protected drives, or for the others.
fn has_room_on(map: &Map, stores: &[Observed], arrays: bool) -> bool {
    let staying = || map.drives.iter().filter(|drive| !drive.draining && drive.is_of(None) != arrays);
    let mut needed_bytes = 0;
    for pool in map.pools.iter().filter(|pool| pool.ceph.is_none() && pool.is_on_arrays() == arrays) {
        let own =
            stores.iter().filter(|store| store.pool.0 == pool.id).filter_map(|store| store.health.as_ref());
        let cold_bytes = |health: &varve_store::Health| {
            pool.cold_after_seconds.map_or(0, |_| health.tiers[Tier::Cold as usize].stored_bytes)
        };
        let stored_bytes: u64 =
            own.map(|health| health.stored_bytes.saturating_sub(cold_bytes(health))).sum();
        let (rule, mut by_domain) = (Tiers::of(map, pool, Flash::Auto).capacity, BTreeMap::new());
        for drive in staying().filter(|drive| rule.admits(drive)) {
            *by_domain.entry(drive.domain(rule.level)).or_insert(0) += drive.size_bytes;
        }
        let width = rule.protection.width.min(by_domain.len() as u32);
        let piece_bytes = varve_placement::fit_bytes(&mut by_domain.into_values().collect::<Vec<_>>(), width);
        if stored_bytes / u64::from(rule.protection.data_shards) > piece_bytes / 10 * 9 {
            return false;
        }
        needed_bytes += rule.protection.raw_bytes(stored_bytes);
    }
    needed_bytes <= staying().map(|drive| drive.size_bytes).sum::<u64>() / 10 * 9
}

impl Control {
    /// Refuses a drive so small that the data would no longer fit, as when it would take the place of
    /// a larger one, or give the default pool another copy.
    async fn check_newcomer(
        &self,
        size_bytes: u64,
        class: DriveClass,
        replacing: Option<DriveId>,
    ) -> Result<()> {
        let (stores, inventory) = (self.observe_stores().await?, self.shelf.inventory());
        let (mut map, id) = (Map::clone(&inventory.map), inventory.map.last_drive + 1);
        let was_roomy = has_room(&map, &stores);
        map.drives.iter_mut().for_each(|drive| drive.draining |= replacing == Some(DriveId(drive.id)));
        map.drives.push(DriveRecord {
            id,
            size_bytes,
            class: class.into(),
            host: self.this().0,
            ..DriveRecord::default()
        });
        fit_automatic(&mut map, |drive| drive.id == id || inventory.is_up(drive));
        if was_roomy && !has_room(&map, &stores) {
            fail!(
                NoSpace,
                "a drive of {} MiB is too small for its share of the data; give a larger one",
                size_bytes >> 20
            );
        }
        Ok(())
    }

    async fn check_let_go(&self, id: DriveId, holder: NodeId) -> Result<()> {
        if self.records().get::<LeaseRecord>(&holder.0.to_string()).await?.is_some() {
            fail!(Conflict, "{holder} has {id}, and may still be writing it; stop that node, and try again");
        }
        Ok(())
    }

    /// Takes a protected member from another node. The caller holds the turn.
    async fn take_over(&self, spec: &DriveSpec, id: DriveId, holder: NodeId) -> Result<DriveId> {
        // Only a table that is read after this is sure to be the holder's last.
        self.check_let_go(id, holder).await?;
        let changed =
            || error!(Conflict, "{id} has changed meanwhile; see `varve drive list`, and try again");
        let drive = match self.identify_from(spec, holder).await? {
            Found::Member(drive) if drive.label().id() == id => drive,
            Found::Unusable(error) | Found::Busy(error) => return Err(error),
            _ => return Err(changed()),
        };
        self.check_let_go(id, holder).await?;
        let take = |map: &mut Map| match self.other_holder(map, id) {
            Some(other) if other != holder => Err(changed()),
            _ => {
                seen_at(map, id, spec, self.this());
                Ok(())
            }
        };
        // Nothing is written to it until the map says that it is this node's.
        self.change_map(take).await?;
        self.readmit(spec, drive)?;
        self.note_map().await;
        Ok(id)
    }

    /// Takes a new drive, or takes back a member that was missing or had failed.
    pub async fn add_drive(
        &self,
        spec: DriveSpec,
        replacing: Option<DriveId>,
        progress: Progress,
    ) -> Result<DriveId> {
        self.refresh_map().await?;
        let inventory = self.shelf.inventory();
        if inventory.map.node(self.this()).is_none_or(|node| node.draining) {
            fail!(Conflict, "this node is leaving the cluster; cancel its drain first");
        }
        if let Some(old) = replacing {
            crate::arrays::check_successor(member(&inventory.map, old)?, &spec)?;
        }
        let here = inventory
            .drives
            .iter()
            .find(|(id, _)| inventory.map.drive(**id).is_some_and(|drive| path_of(drive) == spec.path));
        if let Some((&id, drive)) = here {
            if drive.health() == Health::Up {
                fail!(Conflict, "{} is already in service as {id}", spec.path.display());
            }
            if replacing.is_none() && drive.refresh().await.is_ok() {
                return Ok(id);
            }
            // The path may lead to other hardware now. Letting go of the old frees its lock.
            self.shelf.update(|inventory| drop(inventory.drives.remove(&id)));
        }
        drop(inventory);
        let turn = self.turn.lock().await;
        match self.identify(&spec).await? {
            Found::Unusable(error) | Found::Busy(error) => Err(error),
            Found::Held(id, _) if replacing.is_some() => {
                fail!(Conflict, "{} is {id} already; `varve drive add` takes it back", spec.path.display())
            }
            Found::Held(id, holder) => self.take_over(&spec, id, holder).await,
            Found::Member(drive) if replacing.is_some() => {
                fail!(
                    Conflict,
                    "{} is {} already; `varve drive add` takes it back",
                    spec.path.display(),
                    drive.label().id()
                )
            }
            Found::Member(drive) => {
                let id = self.readmit(&spec, drive)?;
                self.change_map(|map| Ok((seen_at(map, id, &spec, self.this()), id).1)).await
            }
            Found::Free(opened) => {
                drop(turn);
                let was_here = |drive: &DriveRecord| !drive.is_of(None) && path_of(drive) == spec.path;
                if spec.class.is_none() && self.map().drives_of(self.this()).any(was_here) {
                    fail!(Conflict, "{}: {UNDECLARED}", spec.path.display());
                }
                self.check_size(&spec, opened.as_ref())?;
                let size_bytes = opened.as_ref().map(|opened| opened.disk.size_bytes()).or(spec.size_bytes);
                // A file that is yet to be made most likely has the class of the others.
                let usual = self
                    .map()
                    .drives_of(self.this())
                    .filter(|drive| drive.is_of(None))
                    .last()
                    .map(DriveRecord::class);
                let class =
                    spec.class.or(opened.as_ref().map(|opened| opened.class)).or(usual).unwrap_or_default();
                self.check_newcomer(size_bytes.unwrap_or(DEFAULT_DRIVE_BYTES), class, replacing).await?;
                let prepared = self.prepare(spec, opened, progress).await?;
                let _turn = self.turn.lock().await;
                self.enlist(prepared, replacing).await
            }
        }
    }

    pub async fn set_draining(&self, id: DriveId, draining: bool) -> Result<()> {
        let mark = |map: &mut Map| {
            let host = NodeId(member(map, id)?.host);
            if !draining && map.node(host).is_some_and(|node| node.draining) {
                fail!(Conflict, "the whole of {host} is draining; cancel that instead");
            }
            map.drive_mut(id).expect("it is a member").draining = draining;
            Ok(())
        };
        self.drain(mark, draining.then_some(&format!("add a drive, or replace {id} instead"))).await
    }

    /// Changes which drives drain. With `advice`, it refuses if those that stay would not be enough.
    pub async fn drain(&self, mark: impl Fn(&mut Map) -> Result<()>, advice: Option<&str>) -> Result<()> {
        let _turn = self.turn.lock().await;
        let (stores, inventory) = (self.observe_stores().await?, self.shelf.inventory());
        let change = |map: &mut Map| {
            mark(map)?;
            fit_automatic(map, |drive| inventory.is_up(drive));
            let Some(advice) = advice else { return Ok(()) };
            for pool in &map.pools {
                let (level, name, protection) = (pool.failure_domain(), &pool.name, pool.protection());
                let (left, width) = (crate::pools::domains(map, pool, level, |_| true), protection.width);
                if left == 0 && pool.is_on_arrays() {
                    fail!(
                        Conflict,
                        "the pool {name} would have no protected drive left; move its volumes, shares and buckets \
                         to another pool, and delete it"
                    );
                }
                if left < width {
                    let pieces = protection.piece_noun();
                    fail!(
                        Conflict,
                        "the pool {name} keeps {width} {pieces}, and only {left} {level}(s) would be left; {advice}"
                    );
                }
            }
            if !has_room(map, &stores) {
                fail!(NoSpace, "the other drives have too little room for the data; {advice}");
            }
            Ok(())
        };
        self.change_map(change).await
    }

    /// The caller holds the turn.
    pub async fn remove_drained(&self) -> Result<()> {
        let map = self.map();
        if !map.drives.iter().any(|drive| drive.draining) {
            return Ok(());
        }
        // What an offline store keeps is not known, nor where one with an older map is about to write.
        let stores = self.observe_stores().await?;
        let holds = |id| {
            stores.iter().any(|store| {
                store.health.as_ref().is_none_or(|health| {
                    !health.noted || health.map_version != map.version || health.held_bytes.contains_key(&id)
                })
            })
        };
        let empty: Vec<_> =
            map.drives.iter().filter(|drive| drive.draining && !holds(DriveId(drive.id))).collect();
        if empty.is_empty() {
            return Ok(());
        }
        let remove = |newest: &mut Map| {
            let unchanged = newest.version == map.version;
            newest.drives.retain(|drive| !unchanged || empty.iter().all(|gone| gone.id != drive.id));
            Ok(unchanged)
        };
        if self.change_map(remove).await? {
            empty
                .iter()
                .for_each(|drive| tracing::info!("drive {} is empty, and leaves the cluster", drive.id));
        }
        Ok(())
    }
}
