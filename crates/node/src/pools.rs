//! Creates, changes and deletes pools.

use crate::calls::Retire;
use crate::control::Control;
use crate::drives::has_room;
use varve_client::Client;
use varve_cluster::{
    CephRecord, ColdRecord, DriveClass, DriveRecord, FailureDomain, Map, NameRecord, PoolRecord, Protection,
    StoreId,
};
use varve_io::{Result, error, fail};
use varve_pool::Tier;

pub const DEFAULT_POOL: &str = "default";
const AUTOMATIC_COPIES: u32 = 3;
const MOST_POOLS: usize = 128;
const USUAL_COLD_SECONDS: u64 = 30 * 86_400;

#[derive(Clone, Debug, Default)]
pub struct PoolSpec {
    pub name: String,
    /// By default the pool uses flash and disks, and no protected drive.
    pub class: Option<DriveClass>,
    pub ceph: Option<CephRecord>,
    /// A pool on drives needs a protection, and one on Ceph takes none of this.
    pub terms: PoolChange,
}

/// What is `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolChange {
    pub protection: Option<Protection>,
    /// In copies or shards. A new protection brings its own: one fewer than the copies but at least
    /// one, or one more than the data shards.
    pub min: Option<u32>,
    /// In a new pool, the host once there are hosts enough, and the drive until then.
    pub failure_domain: Option<FailureDomain>,
    pub cold: Option<ColdRecord>,
    /// `Some(None)` calls the cold data back.
    pub cold_after_seconds: Option<Option<u64>>,
}

impl PoolSpec {
    pub fn new(name: &str, protection: Protection, failure_domain: Option<FailureDomain>) -> Self {
        let terms = PoolChange { protection: Some(protection), failure_domain, ..PoolChange::default() };
        Self { name: name.to_owned(), terms, ..Self::default() }
    }
}

fn usual_min(copies: u32) -> u32 {
    copies.saturating_sub(1).max(1)
}

/// Returns its place in the map's list.
fn add(map: &mut Map, name: &str) -> usize {
    map.last_pool += 1;
    let (id, name, groups) = (map.last_pool, name.to_owned(), varve_placement::GROUPS);
    map.pools.push(PoolRecord {
        id,
        name,
        copies: 1,
        min: 1,
        groups,
        spreads: true,
        ..PoolRecord::default()
    });
    map.pools.len() - 1
}

pub fn add_default(map: &mut Map) {
    let at = add(map, DEFAULT_POOL);
    map.pools[at].automatic = true;
}

/// How many failure domains the pool may use, among the drives that pass `counts`.
pub fn domains(
    map: &Map,
    pool: &PoolRecord,
    level: FailureDomain,
    counts: impl Fn(&DriveRecord) -> bool,
) -> u32 {
    map.domains(level, |drive| !drive.draining && drive.is_of(pool.only_class()) && counts(drive))
}

fn apply(map: &mut Map, at: usize, change: &PoolChange) -> Result<()> {
    let pool = &mut map.pools[at];
    if pool.ceph.is_some() && *change != PoolChange::default() {
        fail!(Invalid, "Ceph protects and places the data of a pool on it; set that on the Ceph pool");
    }
    if let Some(protection) = change.protection {
        protection.check()?;
        (pool.data_shards, pool.copies) = (protection.data_shards, protection.as_copies());
        pool.min = if protection.is_coded() { 2 } else { usual_min(pool.copies) };
    }
    let protection @ Protection { data_shards, width } = pool.protection();
    let pieces = protection.piece_noun();
    if let Some(min) = change.min {
        if !(data_shards..=width).contains(&min) {
            fail!(Invalid, "the minimum must be from {data_shards} to the pool's {width} {pieces}");
        }
        pool.min = min + 1 - data_shards;
    }
    if let Some(level) = change.failure_domain {
        (pool.failure_domain, pool.spreads) = (level.into(), false);
    }
    if let Some(cold) = &change.cold
        && pool.cold.replace(cold.clone()).is_none()
    {
        pool.cold_after_seconds = Some(USUAL_COLD_SECONDS);
    }
    if let Some(after) = change.cold_after_seconds {
        if pool.cold.is_none() {
            fail!(Invalid, "the pool {} has no cold tier; give it one with --cold", pool.name);
        }
        pool.cold_after_seconds = after;
    }
    if change.protection.is_none() && change.min.is_none() && change.failure_domain.is_none() {
        return Ok(());
    }
    pool.automatic = false;
    let (pool, level) = (&map.pools[at], map.pools[at].failure_domain());
    let (found, class) = (domains(map, pool, level, |_| true), pool.only_class());
    if found < width {
        let of_class = class.map(|class| format!(" with class {class}")).unwrap_or_default();
        fail!(
            Invalid,
            "{width} {pieces} need {width} {level}s{of_class}, and there are {found}; add more, or keep fewer {pieces}"
        );
    }
    Ok(())
}

/// An automatic pool gains copies as working drives arrive. It loses one only when the user takes a
/// drive away, and never because a drive has failed. Pools that spread take the host as their
/// failure domain as working hosts arrive.
pub fn fit_automatic(map: &mut Map, is_up: impl Fn(&DriveRecord) -> bool) {
    let hosts = map.domains(FailureDomain::Host, |drive| !drive.draining && drive.is_of(None));
    for at in 0..map.pools.len() {
        let hosts_up = domains(map, &map.pools[at], FailureDomain::Host, &is_up);
        let pool = &mut map.pools[at];
        if pool.spreads && hosts_up >= if pool.automatic { 2 } else { pool.protection().width.max(2) } {
            pool.set_failure_domain(FailureDomain::Host);
        } else if pool.automatic && hosts < 2 {
            pool.set_failure_domain(FailureDomain::Drive);
        }
        let (pool, level) = (&map.pools[at], map.pools[at].failure_domain());
        if pool.automatic {
            let working = domains(map, pool, level, &is_up);
            let copies =
                pool.copies.max(working).min(domains(map, pool, level, |_| true)).clamp(1, AUTOMATIC_COPIES);
            (map.pools[at].copies, map.pools[at].min) = (copies, usual_min(copies));
        }
    }
}

pub fn named<'a>(map: &'a Map, name: &str) -> Result<&'a PoolRecord> {
    varve_dataset::check_name("pool", name)?;
    map.pool_named(name)
        .ok_or_else(|| error!(NotFound, "there is no pool named {name}; see `varve pool list`"))
}

impl Control {
    pub async fn create_pool(&self, PoolSpec { name, class, ceph, terms }: PoolSpec) -> Result<()> {
        varve_dataset::check_name("pool", &name)?;
        match (&ceph, terms.protection, class) {
            (None, None, _) => fail!(Invalid, "a pool needs a protection, such as copies:2 or ec:4+2"),
            (Some(_), _, Some(_)) => fail!(Invalid, "a pool on Ceph uses no class of drive"),
            _ => {}
        }
        let create = |map: &mut Map| {
            if map.pool_named(&name).is_some() {
                fail!(Conflict, "the pool {name} already exists");
            }
            if map.pools.len() >= MOST_POOLS {
                fail!(Conflict, "there are {MOST_POOLS} pools, which is the limit");
            }
            let at = add(map, &name);
            let pool = &mut map.pools[at];
            (pool.class, pool.ceph, pool.spreads) = (class.map(i32::from), ceph.clone(), ceph.is_none());
            apply(map, at, &terms)
        };
        if let Some(record) = &ceph {
            // A rehearsal, so that a slip shows before Ceph is waited for.
            create(&mut Map::clone(&self.map()))?;
            self.try_ceph(record).await?;
        }
        self.change_pools(&terms, create).await
    }

    /// The stores then bring their data into line.
    pub async fn change_pool(&self, name: &str, change: PoolChange) -> Result<()> {
        if change == PoolChange::default() {
            fail!(Invalid, "nothing was given to change");
        }
        let stores = self.observe_stores().await?;
        let edit = |map: &mut Map| {
            let (old, was_roomy) = (named(map, name)?.clone(), has_room(map, &stores));
            let may_be_cold = |store: &crate::observe::Observed| {
                store.pool.0 == old.id
                    && store.health.as_ref().is_none_or(|health| {
                        health.tiers[Tier::Cold as usize].raw_bytes > 0
                            || health.unsettled_cold
                            || health.map_version < map.version
                    })
            };
            if old.cold.as_ref().zip(change.cold.as_ref()).is_some_and(|(old, new)| old.url != new.url)
                && (old.cold_after_seconds.is_some() || stores.iter().any(may_be_cold))
            {
                fail!(
                    Conflict,
                    "the pool {name} uses another bucket; call its data back with `--cold-after never`, and wait for that"
                );
            }
            apply(map, map.pools.iter().position(|pool| pool.id == old.id).expect("it was found"), &change)?;
            if was_roomy && !has_room(map, &stores) {
                fail!(
                    NoSpace,
                    "the drives have too little room for the data of {name} in that form; add a drive"
                );
            }
            Ok(())
        };
        self.change_pools(&change, edit).await
    }

    async fn change_pools(&self, terms: &PoolChange, edit: impl Fn(&mut Map) -> Result<()>) -> Result<()> {
        if let Some(record) = &terms.cold {
            self.try_bucket(record).await?;
        }
        let (_turn, inventory) = (self.turn.lock().await, self.shelf.inventory());
        self.change_map(|map| edit(map).map(|()| fit_automatic(map, |drive| inventory.is_up(drive)))).await
    }

    pub async fn delete_pool(&self, client: &Client, name: &str) -> Result<()> {
        let turn = self.turn.lock().await;
        self.refresh_map().await?;
        let pool = named(&self.map(), name)?.clone();
        if pool.id == self.map().pools[0].id {
            fail!(Invalid, "the pool {name} cannot be deleted");
        }
        let stores = self.observe_stores().await?.into_iter().filter(|store| store.pool.0 == pool.id);
        let Some(stores) = stores.map(|store| Some((store.id, store.node?))).collect::<Option<Vec<_>>>()
        else {
            fail!(Unavailable, "part of the pool {name} is offline, and may hold data; see `varve status`");
        };
        if let Some(dataset) =
            varve_dataset::list(client, None).await?.iter().find(|found| found.pool == name)
        {
            fail!(
                Conflict,
                "the pool {name} is not empty; delete its {}s first, such as {}",
                dataset.kind,
                dataset.name
            );
        }
        for &(store, node) in &stores {
            self.ask(node, Retire(store)).await??;
        }
        // This may take long. The pool stays on record meanwhile, so that a crash leaves nothing behind.
        drop(turn);
        self.refresh_map().await?;
        let cleared = crate::outside::clear_out(client, &pool, &self.map().retired_stores).await;
        let _turn = self.turn.lock().await;
        // A store is made together with a change to the map, so none can slip in after this look.
        self.refresh_map().await?;
        let last_store = self.map().last_store;
        let is_used = self.postings().await?.stores.iter().any(|(_, of)| of.0 == pool.id);
        self.change_map(|map| {
            if is_used || map.last_store != last_store {
                fail!(Conflict, "a volume, a share or a bucket is being created just now; try again");
            }
            map.pools.retain(|other| other.id != pool.id);
            Ok(())
        })
        .await?;
        self.purge_retired().await?;
        cleared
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
