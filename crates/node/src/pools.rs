//! Creates and deletes pools.

use crate::control::{Control, lock};
use varve_client::Client;
use varve_cluster::{DriveRecord, FailureDomain, Map, PoolRecord, StoreId, StoreRecord};
use varve_io::{Result, error, fail};

pub const DEFAULT_POOL: &str = "default";
const MOST_COPIES: u32 = 5;
const AUTOMATIC_COPIES: u32 = 3;
const MOST_POOLS: usize = 128;

#[derive(Clone, Debug)]
pub struct PoolSpec {
    pub name: String,
    pub copies: u32,
    /// By default one fewer than the copies, but at least one.
    pub min: Option<u32>,
    pub failure_domain: FailureDomain,
}

fn usual_min(copies: u32) -> u32 {
    copies.saturating_sub(1).max(1)
}

fn add(map: &mut Map, spec: PoolSpec, automatic: bool) {
    map.last_pool += 1;
    map.pools.push(PoolRecord {
        id: map.last_pool,
        name: spec.name,
        copies: spec.copies,
        min: spec.min.unwrap_or(usual_min(spec.copies)),
        failure_domain: spec.failure_domain.into(),
        groups: varve_placement::GROUPS,
        automatic,
    });
}

pub fn add_default(map: &mut Map) {
    add(
        map,
        PoolSpec {
            name: DEFAULT_POOL.to_owned(),
            copies: 1,
            min: None,
            failure_domain: FailureDomain::Drive,
        },
        true,
    );
}

/// An automatic pool gains copies as working drives arrive. It loses one only when the user takes a
/// drive away, and never because a drive has failed.
pub fn fit_automatic(map: &mut Map, is_up: impl Fn(&DriveRecord) -> bool) {
    for at in 0..map.pools.len() {
        let (pool, level) = (&map.pools[at], map.pools[at].failure_domain());
        if pool.automatic {
            let working = map.domains(level, |drive| !drive.draining && is_up(drive));
            let copies = pool
                .copies
                .max(working)
                .min(map.domains(level, |drive| !drive.draining))
                .clamp(1, AUTOMATIC_COPIES);
            (map.pools[at].copies, map.pools[at].min) = (copies, usual_min(copies));
        }
    }
}

pub fn named<'a>(map: &'a Map, name: &str) -> Result<&'a PoolRecord> {
    varve_volume::check_name("pool", name)?;
    map.pool_named(name)
        .ok_or_else(|| error!(NotFound, "there is no pool named {name}; see `varve pool list`"))
}

impl Control {
    pub async fn create_pool(&self, spec: PoolSpec) -> Result<()> {
        let PoolSpec { name, copies, failure_domain: level, .. } = spec.clone();
        varve_volume::check_name("pool", &name)?;
        if !(1..=MOST_COPIES).contains(&copies) {
            fail!(Invalid, "a pool keeps 1 to {MOST_COPIES} copies, not {copies}");
        }
        if spec.min.is_some_and(|min| !(1..=copies).contains(&min)) {
            fail!(Invalid, "the minimum must be from 1 to the pool's {copies} copies");
        }
        let _turn = self.turn.lock().await;
        self.change_map(|map| {
            if map.pool_named(&name).is_some() {
                fail!(Conflict, "the pool {name} already exists");
            }
            if map.pools.len() >= MOST_POOLS {
                fail!(Conflict, "there are {MOST_POOLS} pools, which is the limit");
            }
            let domains = map.domains(level, |drive| !drive.draining);
            if domains < copies {
                fail!(Invalid, "{copies} copies need {copies} {level}s, and there are {domains}; add more, or keep fewer copies");
            }
            add(map, spec, false);
            Ok(())
        })
        .await
    }

    pub async fn delete_pool(&self, client: &Client, name: &str) -> Result<()> {
        let _turn = self.turn.lock().await;
        let pool = named(&self.map(), name)?.clone();
        if pool.automatic {
            fail!(Invalid, "the pool {name} cannot be deleted");
        }
        let stores = self.stores_of(pool.id).await?;
        if stores.iter().any(|store| self.cores.owner(*store).is_none()) {
            fail!(
                Unavailable,
                "part of the pool {name} is offline, and may hold volumes; see `varve status`"
            );
        }
        if let Some(volume) = varve_volume::list(client).await?.iter().find(|volume| volume.pool == name) {
            fail!(
                Conflict,
                "the pool {name} is not empty; delete its volumes first, such as {}",
                volume.name
            );
        }
        for store in &stores {
            self.close_store(*store).await;
        }
        self.change_map(|map| {
            map.pools.retain(|other| other.id != pool.id);
            map.retired_stores.extend(stores.iter().map(|store| store.0));
            Ok(())
        })
        .await?;
        self.purge_retired().await
    }

    pub async fn stores_of(&self, pool: u32) -> Result<Vec<StoreId>> {
        let stores = self.records().list::<StoreRecord>().await?;
        Ok(stores
            .iter()
            .filter(|store| store.record.pool == pool)
            .map(|store| StoreId(store.record.id))
            .collect())
    }

    /// Removes what is left of deleted pools' stores. The caller holds the turn.
    pub async fn purge_retired(&self) -> Result<()> {
        let inventory = self.shelf.inventory();
        for store in inventory.map.retired_stores.iter().map(|store| StoreId(*store)) {
            for drive in inventory.up_drives().filter(|drive| drive.fence_of(store).0 != u32::MAX) {
                // A drive that fails here is tried again when it is back.
                let _ = drive.purge(store).await;
            }
            if let Some(record) = self.records().get::<StoreRecord>(&store.0.to_string()).await? {
                for name in self
                    .records()
                    .list::<varve_cluster::NameRecord>()
                    .await?
                    .iter()
                    .filter(|name| name.record.store == store.0)
                {
                    self.records().swap::<varve_cluster::NameRecord>(&name.name, name.revision, None).await?;
                }
                self.records().swap::<StoreRecord>(&record.name, record.revision, None).await?;
            }
            lock(&self.offline).remove(&store);
        }
        Ok(())
    }
}
