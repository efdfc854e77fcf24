//! Creates and deletes pools.

use crate::calls::Retire;
use crate::control::Control;
use varve_client::Client;
use varve_cluster::{DriveRecord, FailureDomain, Map, NameRecord, PoolRecord, StoreId};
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
    /// By default the host once there are hosts enough, and the drive until then.
    pub failure_domain: Option<FailureDomain>,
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
        failure_domain: spec.failure_domain.unwrap_or(FailureDomain::Drive).into(),
        spreads: spec.failure_domain.is_none(),
        groups: varve_placement::GROUPS,
        automatic,
    });
}

pub fn add_default(map: &mut Map) {
    add(map, PoolSpec { name: DEFAULT_POOL.to_owned(), copies: 1, min: None, failure_domain: None }, true);
}

/// An automatic pool gains copies as working drives arrive. It loses one only when the user takes a
/// drive away, and never because a drive has failed. Pools that spread take the host as their
/// failure domain as working hosts arrive.
pub fn fit_automatic(map: &mut Map, is_up: impl Fn(&DriveRecord) -> bool) {
    let hosts = map.domains(FailureDomain::Host, |drive| !drive.draining);
    let hosts_up = map.domains(FailureDomain::Host, |drive| !drive.draining && is_up(drive));
    for at in 0..map.pools.len() {
        let pool = &mut map.pools[at];
        if pool.spreads && hosts_up >= if pool.automatic { 2 } else { pool.copies.max(2) } {
            pool.set_failure_domain(FailureDomain::Host);
        } else if pool.automatic && hosts < 2 {
            pool.set_failure_domain(FailureDomain::Drive);
        }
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
        let (PoolSpec { name, copies, .. }, inventory) = (spec.clone(), self.shelf.inventory());
        let level = spec.failure_domain.unwrap_or(FailureDomain::Drive);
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
            add(map, spec.clone(), false);
            fit_automatic(map, |drive| inventory.is_up(drive));
            Ok(())
        })
        .await
    }

    pub async fn delete_pool(&self, client: &Client, name: &str) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.refresh_map().await?;
        let pool = named(&self.map(), name)?.clone();
        if pool.automatic {
            fail!(Invalid, "the pool {name} cannot be deleted");
        }
        let stores = self.observe_stores().await?.into_iter().filter(|store| store.pool.0 == pool.id);
        let Some(stores) = stores.map(|store| Some((store.id, store.node?))).collect::<Option<Vec<_>>>()
        else {
            fail!(
                Unavailable,
                "part of the pool {name} is offline, and may hold volumes; see `varve status`"
            );
        };
        if let Some(volume) = varve_volume::list(client).await?.iter().find(|volume| volume.pool == name) {
            fail!(
                Conflict,
                "the pool {name} is not empty; delete its volumes first, such as {}",
                volume.name
            );
        }
        for (store, node) in stores {
            self.ask(node, Retire(store)).await??;
        }
        // A store is made together with a change to the map, so none can slip in after this look.
        self.refresh_map().await?;
        let last_store = self.map().last_store;
        let is_used = self.postings().await?.stores.iter().any(|(_, of)| of.0 == pool.id);
        self.change_map(|map| {
            if is_used || map.last_store != last_store {
                fail!(Conflict, "a volume is being created just now; try again");
            }
            map.pools.retain(|other| other.id != pool.id);
            Ok(())
        })
        .await?;
        self.purge_retired().await
    }

    /// Removes what is left of deleted stores from this node's drives, and their names.
    pub async fn purge_retired(&self) -> Result<()> {
        let (inventory, mut purged) = (self.shelf.inventory(), false);
        for store in inventory.map.retired_stores.iter().map(|store| StoreId(*store)) {
            for drive in inventory.up_drives().filter(|drive| drive.fence_of(store).0 != u32::MAX) {
                // A drive that fails here is tried again when it is back.
                purged |= drive.purge(store).await.is_ok();
            }
            self.seen().offline.remove(&store);
        }
        for name in if purged { self.records().list::<NameRecord>().await? } else { vec![] } {
            if inventory.map.retired_stores.contains(&name.record.store) {
                // Another node may be doing the same, and the next taker would clear it too.
                let _ = self.records().swap::<NameRecord>(&name.name, name.revision, None).await;
            }
        }
        Ok(())
    }
}
