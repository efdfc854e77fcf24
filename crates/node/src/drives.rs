//! Adds, drains and replaces drives while the node serves.
//!
//! Invariant: a drive leaves the map only when no store keeps anything on it.

use crate::control::{Control, path_of};
use crate::intake::{Found, seen_at};
use crate::platform::DriveSpec;
use crate::pools::fit_automatic;
use varve_cluster::{DriveId, DriveRecord, Map};
use varve_drive::Health;
use varve_io::{Progress, Result, error, fail};

fn member(map: &Map, id: DriveId) -> Result<&DriveRecord> {
    map.drive(id).ok_or_else(|| error!(NotFound, "there is no {id}; see `varve drive list`"))
}

impl Control {
    /// Takes a new drive, or takes back a member that was missing or had failed.
    pub async fn add_drive(
        &self,
        spec: DriveSpec,
        replacing: Option<DriveId>,
        progress: Progress,
    ) -> Result<DriveId> {
        let inventory = self.shelf.inventory();
        replacing.map(|old| member(&inventory.map, old)).transpose()?;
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
            Found::Unusable(error) => Err(error),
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
                self.change_map(|map| Ok((seen_at(map, id, &spec), id).1)).await
            }
            Found::Free(opened) => {
                drop(turn);
                let prepared = self.prepare(spec, opened, progress).await?;
                let _turn = self.turn.lock().await;
                self.enlist(prepared, replacing).await
            }
        }
    }

    pub async fn set_draining(&self, id: DriveId, draining: bool) -> Result<()> {
        let _turn = self.turn.lock().await;
        let stores = self.observe_stores().await?;
        let inventory = self.shelf.inventory();
        let change = |map: &mut Map| {
            member(map, id)?;
            map.drive_mut(id).expect("it is a member").draining = draining;
            fit_automatic(map, |drive| inventory.is_up(drive));
            if !draining {
                return Ok(());
            }
            for pool in &map.pools {
                let (level, name, copies) = (pool.failure_domain(), &pool.name, pool.copies);
                let left = map.domains(level, |drive| !drive.draining);
                if left < copies {
                    fail!(
                        Conflict,
                        "the pool {name} keeps {copies} copies, and only {left} {level}(s) would be left; replace {id} instead"
                    );
                }
            }
            let copies = |pool| map.pool(pool).map_or(0, |pool| u64::from(pool.copies));
            let needed_bytes: u64 = stores
                .iter()
                .filter_map(|store| Some(store.health.as_ref()?.stored_bytes * copies(store.pool)))
                .sum();
            let left_bytes: u64 =
                map.drives.iter().filter(|drive| !drive.draining).map(|drive| drive.size_bytes).sum();
            if needed_bytes > left_bytes / 10 * 9 {
                fail!(
                    NoSpace,
                    "the other drives have too little room for the data; add a drive, or replace {id} instead"
                );
            }
            Ok(())
        };
        self.change_map(change).await
    }

    /// The caller holds the turn.
    pub async fn remove_drained(&self) -> Result<()> {
        if !self.map().drives.iter().any(|drive| drive.draining) {
            return Ok(());
        }
        // What an offline store keeps is not known, so it keeps every drive.
        let stores = self.observe_stores().await?;
        let holds = |id| {
            stores.iter().any(|store| {
                store
                    .health
                    .as_ref()
                    .is_none_or(|health| !health.noted || health.held_bytes.contains_key(&id))
            })
        };
        let map = self.map();
        let empty: Vec<_> =
            map.drives.iter().filter(|drive| drive.draining && !holds(DriveId(drive.id))).collect();
        if empty.is_empty() {
            return Ok(());
        }
        empty.iter().for_each(|drive| tracing::info!("drive {} is empty, and leaves the cluster", drive.id));
        let paths: Vec<_> = empty.iter().map(|drive| path_of(drive)).collect();
        crate::control::lock(&self.strays).retain(|stray| !paths.contains(&stray.path));
        let remove = |map: &mut Map| {
            map.drives.retain(|drive| empty.iter().all(|gone| gone.id != drive.id));
            Ok(())
        };
        self.change_map(remove).await
    }
}
