//! Dataset names, which are unique over all stores.
//!
//! Invariant: a store takes a name only while the cluster state reserves it for that very request.
//! A reservation is cleared by first changing its stamp, and then asking the store. So any node may
//! change names, and one that has stalled does no harm.

use crate::route::Backoff;
use crate::{Client, Operation};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use varve_cluster::{NameRecord, Revision, StoreId, StoreRecord, Versioned};
use varve_io::{ErrorKind, Result, error, fail};
use varve_store::{Dataset, Store};

/// How long another node's reservation is left alone, in case it is about to be used.
const COURTESY: Duration = Duration::from_secs(1);
/// How long the cluster state may take to elect a new leader.
const ELECTION: Duration = Duration::from_secs(3);

/// Whether the store has the name. If not, no request that has passed its check can still give it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Holds(String);

impl Operation for Holds {
    const METHOD: u16 = 205;
    const REPEATABLE: bool = true;
    type Reply = bool;

    async fn run(self, store: &Store) -> Result<bool> {
        let _catalog = store.lock_catalog().await;
        store.check()?;
        if store.catalog().named(&self.0).is_some() {
            return Ok(true);
        }
        store.barrier().await.map(|()| false)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Reservation {
    name: String,
    stamp: u64,
}

impl Reservation {
    /// The caller holds the catalog from here until the name is committed.
    pub async fn check(&self, store: &Store) -> Result<()> {
        let found = store.records().get::<NameRecord>(&self.name).await?;
        if found.is_none_or(|found| (found.record.store, found.record.stamp) != (store.id().0, self.stamp)) {
            fail!(Conflict, "someone else is taking the name {} just now", self.name);
        }
        Ok(())
    }
}

impl Client {
    /// The store to ask about `name`.
    pub async fn look_up(&self, name: &str) -> Result<Option<StoreId>> {
        let patience = if self.cores().is_clustered() { ELECTION } else { Duration::ZERO };
        let mut backoff = Backoff::new();
        loop {
            match self.records().get::<NameRecord>(name).await {
                Err(error) if error.kind == ErrorKind::Unavailable => backoff.wait(patience, error).await?,
                found => return Ok(found?.map(|found| StoreId(found.record.store))),
            }
        }
    }

    pub async fn reserve_name(&self, name: &str, store: StoreId, kind: i32) -> Result<Reservation> {
        let taken = || error!(Conflict, "{name} already exists; choose another name");
        if let Some(old) = self.records().get::<NameRecord>(name).await? {
            let clear = async {
                if self.records().get::<StoreRecord>(&old.record.store.to_string()).await?.is_none() {
                    return self.records().swap::<NameRecord>(name, old.revision, None).await.map(|_| true);
                }
                if self.call(StoreId(old.record.store), Holds(name.to_owned())).await? {
                    return Ok(false);
                }
                if self.cores().is_clustered() {
                    tokio::time::sleep(COURTESY).await;
                }
                self.clear_name(old).await
            };
            if !clear.await.map_err(|cause| error!(Conflict, "the name {name} may be taken: {cause}"))? {
                return Err(taken());
            }
        }
        let record = NameRecord { store: store.0, stamp: self.cores().random(), kind };
        match self.records().swap(name, Revision::default(), Some(&record)).await {
            Err(error) if error.kind == ErrorKind::Conflict => Err(taken()),
            outcome => outcome.map(|_| Reservation { name: name.to_owned(), stamp: record.stamp }),
        }
    }

    /// Returns whether the name is free now.
    async fn clear_name(&self, old: Versioned<NameRecord>) -> Result<bool> {
        let restamped = NameRecord { stamp: self.cores().random(), ..old.record };
        let revision = self.records().swap(&old.name, old.revision, Some(&restamped)).await?;
        if self.call(StoreId(restamped.store), Holds(old.name.clone())).await? {
            return Ok(false);
        }
        self.records().swap::<NameRecord>(&old.name, revision, None).await.map(|_| true)
    }

    /// A reservation that this fails to release does no harm: the next taker clears it.
    pub async fn release_name(&self, name: &str, store: StoreId) {
        if let Ok(Some(old)) = self.records().get::<NameRecord>(name).await
            && old.record.store == store.0
        {
            let _ = self.clear_name(old).await;
        }
    }

    /// Reserves the names of a store's datasets, where a recovery has lost the reservations.
    pub async fn restore_names(&self, store: &Store, kind_of: impl Fn(&Dataset) -> i32) -> Result<()> {
        let reserved = self.records().list::<NameRecord>().await?;
        // A name that starts with a slash hides a dataset, and needs no reservation.
        for dataset in store.catalog().all().filter(|dataset| !dataset.name.starts_with('/')) {
            match reserved.binary_search_by(|found| found.name.cmp(&dataset.name)) {
                Ok(at) if reserved[at].record.store == store.id().0 => {}
                Ok(_) => tracing::warn!(
                    "{} is the name of two datasets; rename the one that is listed",
                    dataset.name
                ),
                Err(_) => {
                    let record = NameRecord { store: store.id().0, stamp: 0, kind: kind_of(dataset) };
                    self.records().swap(&dataset.name, Revision::default(), Some(&record)).await?;
                }
            }
        }
        Ok(())
    }
}
