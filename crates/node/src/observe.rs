//! Gathers what each node knows of its own drives and stores. It takes no turn, so it answers while
//! a change is stuck.

use crate::calls::Observe;
use crate::control::Control;
use crate::report::{Counters, DriveState, Stray};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use varve_client::Client;
use varve_cluster::{DriveId, NodeId, PoolId, StoreId, StoreRecord};
use varve_drive::Health as DriveHealth;
use varve_io::Result;
use varve_store::Health;

/// One node's account of itself.
#[derive(Default, Serialize, Deserialize)]
pub struct Account {
    pub controls: bool,
    pub secret_trouble: Option<String>,
    pub drives: BTreeMap<DriveId, DriveAccount>,
    pub strays: Vec<Stray>,
    /// Those that it serves.
    pub stores: BTreeMap<StoreId, (PoolId, Health)>,
    pub offline: BTreeMap<StoreId, String>,
    /// Of its drives and caches. The stores have their own.
    pub counters: Counters,
}

#[derive(Serialize, Deserialize)]
pub struct DriveAccount {
    pub state: DriveState,
    pub trouble: Option<String>,
    pub free_bytes: u64,
    pub bad_reads: u64,
    pub written_bytes: u64,
}

pub struct Observed {
    pub id: StoreId,
    pub pool: PoolId,
    /// These two are `None` if no node serves it.
    pub node: Option<NodeId>,
    pub health: Option<Health>,
}

pub type Accounts = BTreeMap<NodeId, Account>;

impl Control {
    pub async fn account(&self) -> Account {
        let mut account = Account { controls: self.controls(), ..Account::default() };
        account.secret_trouble = self.keychain.trouble(&self.map());
        account.offline.clone_from(&self.seen().offline);
        // A path that is not UTF-8 has no encoding.
        let readable =
            |stray: &Stray| Stray { path: stray.path.to_string_lossy().as_ref().into(), ..stray.clone() };
        account.strays = self.seen().strays.iter().map(readable).collect();
        for (id, core) in self.cores.routes() {
            let look = move |client: Client| async move {
                let store = client.owned(id)?;
                store.check()?;
                let promised_bytes = varve_dataset::usage::promised_bytes(&store);
                Ok((store.pool(), Health { promised_bytes, ..store.health().await }))
            };
            match self.cores.run(core, look).await {
                Ok(found) => drop(account.stores.insert(id, found)),
                Err(error) => drop(account.offline.insert(id, error.message)),
            }
        }
        for (id, drive) in &self.shelf.inventory().drives {
            let state = match drive.health() {
                DriveHealth::Up => DriveState::Up,
                DriveHealth::Failed => DriveState::Failed,
                DriveHealth::Stalled => DriveState::Stalled,
            };
            let written_bytes = drive.usage.written_bytes.load(Relaxed);
            let (trouble, bad_reads) = (drive.trouble(), drive.usage.bad_reads.load(Relaxed));
            account.drives.insert(
                *id,
                DriveAccount { state, trouble, free_bytes: drive.free_bytes(), bad_reads, written_bytes },
            );
            account.counters.drive_written_bytes += written_bytes;
            account.counters.drive_read_bytes += drive.usage.read_bytes.load(Relaxed);
        }
        for core in 0..self.cores.count() {
            let look = |client: Client| async move { Ok(client.resources().cache_usage()) };
            let usage = self.cores.run(core, look).await.unwrap_or_default();
            account.counters.index_cache_bytes += usage.bytes;
            account.counters.index_cache_hits += usage.hits;
            account.counters.index_cache_misses += usage.misses;
        }
        account
    }

    pub async fn accounts(&self) -> Accounts {
        let (others, own) = tokio::join!(biased; self.ask_others(Observe), self.account());
        others.into_iter().chain([(self.this(), own)]).collect()
    }

    /// Every store that is on record.
    pub async fn observe_stores(&self) -> Result<Vec<Observed>> {
        let records = self.records().list::<StoreRecord>().await?;
        let listed = records.iter().map(|found| (StoreId(found.record.id), PoolId(found.record.pool)));
        Ok(observed(listed, &self.accounts().await))
    }
}

/// The `listed` stores, and any others that some node serves.
pub fn observed(listed: impl Iterator<Item = (StoreId, PoolId)>, accounts: &Accounts) -> Vec<Observed> {
    let mut stores: BTreeMap<_, _> =
        listed.map(|(id, pool)| (id, Observed { id, pool, node: None, health: None })).collect();
    for (node, account) in accounts {
        for (&id, (pool, health)) in &account.stores {
            stores.insert(id, Observed { id, pool: *pool, node: Some(*node), health: Some(health.clone()) });
        }
    }
    stores.into_values().collect()
}
