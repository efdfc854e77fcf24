//! Makes stores, and opens them on the node's cores. Callers hold the turn.

use crate::control::{Control, lock};
use futures_util::future::join_all;
use std::rc::Rc;
use varve_client::Client;
use varve_cluster::{NameRecord, PoolId, PoolRecord, Revision, StoreId, StoreRecord};
use varve_io::{Result, error, fail};
use varve_pool::{Copies, Reserve};
use varve_store::{Opening, Store};

pub const DEFAULT_TENANT: &str = "default";
/// Each store keeps a few segments open, so a small pool has few stores.
const SEGMENTS_PER_STORE: u64 = 32;

impl Control {
    /// Opens every store that is not open. One that fails is listed as offline.
    pub async fn open_stores(&self) -> Result<()> {
        let mut load = vec![0; self.cores.count()];
        self.cores.routes().into_values().for_each(|core| load[core] += 1);
        let mut by_core = vec![Vec::new(); load.len()];
        let map = self.map();
        for store in self.records().list::<StoreRecord>().await? {
            let id = StoreId(store.record.id);
            if let Some(pool) = map.pool(PoolId(store.record.pool)).filter(|_| self.cores.owner(id).is_none())
            {
                let core = (0..load.len()).min_by_key(|core| load[*core]).expect("there is a core");
                load[core] += 1;
                by_core[core].push((id, pool.clone()));
            }
        }
        // One at a time on each core, which bounds the memory that replay takes.
        let open_all = async |(core, stores): (usize, Vec<(StoreId, PoolRecord)>)| {
            for (store, pool) in stores {
                match self.open_store(core, store, pool).await {
                    Ok(()) => drop(lock(&self.offline).remove(&store)),
                    Err(error) => self.set_offline(store, error.message),
                }
            }
        };
        join_all(by_core.into_iter().enumerate().map(open_all)).await;
        Ok(())
    }

    pub fn set_offline(&self, store: StoreId, reason: String) {
        if lock(&self.offline).insert(store, reason.clone()).as_ref() != Some(&reason) {
            tracing::warn!("{reason}");
        }
    }

    async fn open_store(&self, core: usize, id: StoreId, pool: PoolRecord) -> Result<()> {
        let shelf = self.shelf.clone();
        let open = move |client: Client| async move {
            let (records, resources) = (client.records().clone(), client.resources().clone());
            let lease = records.0.lease().await?;
            let store = Store::open(Opening {
                records,
                pool: Rc::new(Copies::new(shelf, pool, id)),
                lease,
                resources,
            })
            .await?;
            if let Err(error) = client.restore_names(&store).await {
                store.close().await;
                return Err(error);
            }
            client.own(store);
            Ok(())
        };
        self.cores.run(core, open).await
    }

    pub async fn close_store(&self, store: StoreId) {
        let Some(core) = self.cores.owner(store) else { return };
        let close = move |client: Client| async move {
            if let Some(store) = client.disown(store) {
                store.close().await;
            }
            Ok(())
        };
        // A core that has stopped has nothing left to close.
        let _ = self.cores.run(core, close).await;
    }

    /// The store for a new dataset: a new one while there are cores without one, else the emptiest.
    pub async fn store_for(&self, pool: &PoolRecord) -> Result<StoreId> {
        let inventory = self.shelf.inventory();
        if inventory.domains_up(pool) < pool.min {
            fail!(
                Unavailable,
                "too few drives of the pool {} work to take writes; see `varve status`",
                pool.name
            );
        }
        let (stores, names) = (self.stores_of(pool.id).await?, self.records().list::<NameRecord>().await?);
        let datasets = |store: &StoreId| names.iter().filter(|name| name.record.store == store.0).count();
        let emptiest =
            stores.iter().copied().filter(|store| self.cores.owner(*store).is_some()).min_by_key(datasets);
        let needed_bytes =
            (stores.len() as u64 + 1) * SEGMENTS_PER_STORE * inventory.shape(pool).segment_bytes;
        let may_add =
            stores.len() < self.cores.count() && inventory.room_bytes(pool, Reserve::Write) >= needed_bytes;
        if let Some(store) = emptiest.filter(|store| datasets(store) == 0 || !may_add) {
            return Ok(store);
        }
        if inventory.room_bytes(pool, Reserve::Write) == 0 {
            fail!(NoSpace, "the pool {} is full; delete or trim some data, or add a drive", pool.name);
        }
        let next_id = |map: &mut varve_cluster::Map| {
            map.last_store += 1;
            Ok((map.last_store, map.generation))
        };
        let (id, generation) = self.change_map(next_id).await?;
        let (tenant, salt) = (DEFAULT_TENANT.to_owned(), self.platform.random());
        let record = StoreRecord { id, pool: pool.id, tenant, salt, generation, ..StoreRecord::default() };
        self.records().swap(&id.to_string(), Revision::default(), Some(&record)).await?;
        self.open_stores().await?;
        let failure = lock(&self.offline).get(&StoreId(id)).map(|reason| error!(Unavailable, "{reason}"));
        failure.map_or(Ok(StoreId(id)), Err)
    }
}
