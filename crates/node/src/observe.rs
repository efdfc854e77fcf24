//! Gathers a [`Report`]. It takes no turn, so it answers while a change is stuck.

use crate::control::{Control, lock, path_of};
use crate::report::{Counters, DriveReport, DriveState, PoolReport, Report};
use std::sync::atomic::Ordering::Relaxed;
use varve_client::Client;
use varve_cluster::{DriveId, DriveRecord, PoolId, PoolRecord, StoreId, StoreRecord};
use varve_drive::Health as DriveHealth;
use varve_io::Result;
use varve_pool::{Inventory, Reserve};
use varve_store::Health;

pub struct Observed {
    pub id: StoreId,
    pub pool: PoolId,
    /// `None` if it is not open.
    pub health: Option<Health>,
}

fn healths<'a>(stores: impl IntoIterator<Item = &'a Observed>) -> impl Iterator<Item = &'a Health> {
    stores.into_iter().filter_map(|store| store.health.as_ref())
}

impl Control {
    pub async fn observe_stores(&self) -> Result<Vec<Observed>> {
        let mut observed = Vec::new();
        for store in self.records().list::<StoreRecord>().await? {
            let (id, pool) = (StoreId(store.record.id), PoolId(store.record.pool));
            let look = move |client: Client| async move {
                let store = client.owned(id)?;
                store.check()?;
                Ok(store.health().await)
            };
            let health = self.cores.run(self.cores.owner(id).unwrap_or_default(), look).await.ok();
            observed.extend(self.shelf.inventory().map.pool(pool).map(|_| Observed { id, pool, health }));
        }
        Ok(observed)
    }

    pub async fn report(&self) -> Report {
        let observed = self.observe_stores().await;
        let (stores, inventory) = (observed.as_deref().unwrap_or_default(), self.shelf.inventory());
        let mut pools: Vec<_> =
            inventory.map.pools.iter().map(|pool| self.pool_report(&inventory, pool, stores)).collect();
        for pool in &mut pools {
            pool.offline.extend(observed.as_ref().err().map(|error| error.message.clone()));
        }
        let sound =
            |pool: &PoolReport| pool.degraded_bytes == 0 && pool.lost_blocks == 0 && pool.offline.is_empty();
        let raw_total_bytes = inventory.up_drives().map(|drive| drive.label().capacity_bytes()).sum();
        Report {
            cluster_id: format!("{:016x}", inventory.map.cluster),
            generation: inventory.map.generation,
            protected: pools.iter().all(sound) && inventory.up_drives().next().is_some(),
            raw_total_bytes,
            raw_used_bytes: inventory
                .up_drives()
                .map(|drive| drive.label().capacity_bytes() - drive.free_bytes())
                .sum(),
            io_engine: varve_io::engine_name().to_owned(),
            cores: self.cores.count(),
            drives: inventory
                .map
                .drives
                .iter()
                .map(|drive| drive_report(&inventory, drive, stores))
                .collect(),
            strays: { lock(&self.strays).clone() },
            pools,
            scrub: self.scrubber.report(),
            counters: self.counters(&inventory, stores).await,
        }
    }

    fn pool_report(&self, inventory: &Inventory, pool: &PoolRecord, stores: &[Observed]) -> PoolReport {
        let own = || stores.iter().filter(|store| store.pool.0 == pool.id);
        let sum = |figure: fn(&Health) -> u64| healths(own()).map(figure).sum::<u64>();
        let (shape, domains_up) = (inventory.shape(pool), inventory.domains_up(pool));
        let fewest = healths(own()).filter_map(|health| health.fewest_copies).fold(shape.width, u32::min);
        let room_bytes = inventory.room_bytes(pool, Reserve::Write);
        // Pools share drives, so the dead space of any of them can become room in this one.
        let raw_dead = |store: &Observed| {
            Some(store.health.as_ref()?.dead_bytes * u64::from(inventory.map.pool(store.pool)?.copies))
        };
        let dead_bytes = stores.iter().filter_map(raw_dead).sum::<u64>() / u64::from(pool.copies);
        let spent = dead_bytes < shape.segment_bytes || healths(own()).any(|health| health.refusing);
        let full = domains_up > 0 && room_bytes < shape.segment_bytes && spent;
        let reason = |store: &Observed| {
            lock(&self.offline).get(&store.id).cloned().unwrap_or(format!("{} is opening", store.id))
        };
        PoolReport {
            name: pool.name.clone(),
            protect: format!("copies:{}", pool.copies),
            copies: pool.copies,
            min: pool.min,
            failure_domain: pool.failure_domain(),
            domains_up,
            failures_survived: fewest.saturating_sub(1),
            nominal_bytes: shape.nominal_bytes,
            stored_bytes: sum(|health| health.stored_bytes),
            available_bytes: if full { 0 } else { room_bytes + dead_bytes },
            full,
            degraded_bytes: sum(|health| health.degraded_bytes),
            stuck_bytes: sum(|health| health.stuck_bytes),
            misplaced_bytes: sum(|health| health.misplaced_bytes),
            unreachable_bytes: sum(|health| health.unreachable_bytes),
            lost_blocks: sum(|health| health.lost_blocks),
            offline: own().filter(|store| store.health.is_none()).map(reason).collect(),
        }
    }

    async fn counters(&self, inventory: &Inventory, stores: &[Observed]) -> Counters {
        let sum = |figure: fn(&Health) -> u64| healths(stores).map(figure).sum();
        let mut counters = Counters {
            client_written_bytes: sum(|health| health.written_bytes),
            client_read_bytes: sum(|health| health.read_bytes),
            drive_written_bytes: inventory
                .drives
                .values()
                .map(|drive| drive.usage.written_bytes.load(Relaxed))
                .sum(),
            drive_read_bytes: inventory
                .drives
                .values()
                .map(|drive| drive.usage.read_bytes.load(Relaxed))
                .sum(),
            cleaned_bytes: sum(|health| health.cleaned_bytes),
            rebuilt_bytes: sum(|health| health.rebuilt_bytes),
            index_bytes: sum(|health| health.index_bytes),
            ..Counters::default()
        };
        for core in 0..self.cores.count() {
            let usage = self
                .cores
                .run(core, |client| async move { Ok(client.resources().cache_usage()) })
                .await
                .unwrap_or_default();
            counters.index_cache_bytes += usage.bytes;
            counters.index_cache_hits += usage.hits;
            counters.index_cache_misses += usage.misses;
        }
        counters
    }
}

fn drive_report(inventory: &Inventory, record: &DriveRecord, stores: &[Observed]) -> DriveReport {
    let id = DriveId(record.id);
    let drive = inventory.drives.get(&id);
    DriveReport {
        id: record.id,
        path: path_of(record),
        class: record.class(),
        state: match drive.map(|drive| drive.health()) {
            None => DriveState::Missing,
            Some(DriveHealth::Failed) => DriveState::Failed,
            Some(DriveHealth::Stalled) => DriveState::Stalled,
            Some(DriveHealth::Up) if record.draining => DriveState::Draining,
            Some(DriveHealth::Up) => DriveState::Up,
        },
        trouble: drive.map_or_else(|| Some("it was not found".to_owned()), |drive| drive.trouble()),
        given_up: inventory.up(id).is_none() && !record.wanted(),
        size_bytes: record.size_bytes,
        used_bytes: drive.map_or(0, |drive| record.size_bytes - drive.free_bytes()),
        held_bytes: healths(stores).filter_map(|health| health.held_bytes.get(&id)).sum(),
        bad_reads: drive.map_or(0, |drive| drive.usage.bad_reads.load(Relaxed)),
    }
}
