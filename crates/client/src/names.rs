//! Dataset names, which are unique over all stores.
//!
//! Invariant: a name is reserved in the cluster state before a store takes it, and released only
//! after the store has durably let it go. Callers make one change at a time.

use crate::{Client, Operation};
use varve_cluster::{NameRecord, Revision, StoreId};
use varve_io::{Result, error, fail};
use varve_store::Store;

/// Whether the store has the name. If not, no earlier request can still give it the name.
struct Holds(String);

impl Operation for Holds {
    type Reply = bool;

    async fn run(self, store: &Store) -> Result<bool> {
        let _catalog = store.lock_catalog().await;
        if store.catalog().named(&self.0).is_some() {
            return Ok(true);
        }
        store.barrier().await.map(|()| false)
    }
}

impl Client {
    /// The store to ask about `name`.
    pub async fn look_up(&self, name: &str) -> Result<Option<StoreId>> {
        Ok(self.records().get::<NameRecord>(name).await?.map(|found| StoreId(found.record.store)))
    }

    pub async fn reserve_name(&self, name: &str, store: StoreId) -> Result<()> {
        let mut revision = Revision::default();
        if let Some(old) = self.records().get::<NameRecord>(name).await? {
            let held = self.call(StoreId(old.record.store), Holds(name.to_owned())).await;
            if held.map_err(|cause| error!(Conflict, "the name {name} may be taken: {cause}"))? {
                fail!(Conflict, "{name} already exists; choose another name");
            }
            revision = old.revision;
        }
        self.records().swap(name, revision, Some(&NameRecord { store: store.0 })).await.map(drop)
    }

    /// A reservation that this fails to release does no harm: the next taker clears it.
    pub async fn release_name(&self, name: &str) {
        if let Ok(Some(old)) = self.records().get::<NameRecord>(name).await {
            let _ = self.records().swap::<NameRecord>(name, old.revision, None).await;
        }
    }

    /// Reserves the names of a store's datasets, where a recovery has lost the reservations.
    pub async fn restore_names(&self, store: &Store) -> Result<()> {
        let reserved = self.records().list::<NameRecord>().await?;
        for dataset in store.catalog().all() {
            match reserved.binary_search_by(|found| found.name.cmp(&dataset.name)) {
                Ok(at) if reserved[at].record.store == store.id().0 => {}
                Ok(_) => tracing::warn!(
                    "{} is the name of two datasets; rename the one that is listed",
                    dataset.name
                ),
                Err(_) => {
                    let record = NameRecord { store: store.id().0 };
                    self.records().swap(&dataset.name, Revision::default(), Some(&record)).await?;
                }
            }
        }
        Ok(())
    }
}
