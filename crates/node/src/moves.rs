//! Moves a volume to another node or pool while it is in use.

use crate::calls::HandOver;
use crate::control::Control;
use crate::stores::Passing;
use std::time::Duration;
use varve_client::Client;
use varve_cluster::{NameRecord, NodeId, PoolId, StoreId};
use varve_io::{ErrorKind, Progress, Result, error, fail};
use varve_pool::Reserve;

const PAUSE: Duration = Duration::from_millis(250);
/// Enough to outlast a move that the controller makes at the same time.
const ATTEMPTS: u32 = 8;

impl Control {
    /// `passing` is given the store's owner.
    async fn pass(&self, store: StoreId, passing: impl Fn(NodeId) -> Passing) -> Result<()> {
        let mut attempts = 1..ATTEMPTS;
        loop {
            let attempt = async {
                let owner = self.postings().await?.owner(store);
                let owner =
                    owner.ok_or_else(|| error!(Unavailable, "{store} is offline; see `varve status`"))?;
                self.ask(owner, HandOver(store, passing(owner))).await?
            };
            match attempt.await {
                Err(error)
                    if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Conflict)
                        && attempts.next().is_some() =>
                {
                    tokio::time::sleep(PAUSE).await
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn move_to_node(&self, client: &Client, volume: &str, name: &str) -> Result<()> {
        let (store, node) = (varve_volume::store_of(client, volume).await?, self.node_named(name).await?);
        if node != self.this() {
            self.probe(node).await;
        }
        if !self.seats().iter().any(|seat| seat.node == node && seat.willing) {
            fail!(Conflict, "{name} is down, draining or in maintenance; see `varve node list`");
        }
        self.pass(store, |_| Passing { node, pin: true, pool: None }).await
    }

    /// If the volume is alone in its store, that changes pool, and its upkeep then brings each segment
    /// to the new protection. Otherwise the volume is copied to a store of the pool.
    pub async fn move_to_pool(
        &self,
        client: &Client,
        volume: &str,
        name: &str,
        progress: Progress,
    ) -> Result<()> {
        self.refresh_map().await?;
        let pool = crate::pools::named(&self.map(), name)?.clone();
        let (store, info) =
            (varve_volume::store_of(client, volume).await?, varve_volume::describe(client, volume).await?);
        if info.pool != name {
            let names = self.records().list::<NameRecord>().await?;
            if names.iter().any(|other| other.record.store == store.0 && other.name != volume) {
                if self.shelf.inventory().room_bytes(&pool, Reserve::Write) < info.stored_bytes {
                    fail!(NoSpace, "the pool {name} has too little room for a copy of {volume}");
                }
                let turn = self.turn.lock().await;
                let to = self.store_for(&pool).await?;
                drop(turn);
                return varve_volume::move_to_store(client, volume, to, &progress).await;
            }
            let copies = self.map().pool_named(&info.pool).map_or(0, |old| old.copies);
            let more_bytes =
                info.stored_bytes / u64::from(pool.copies) * u64::from(pool.copies.saturating_sub(copies));
            if self.shelf.inventory().room_bytes(&pool, Reserve::Write) < more_bytes {
                fail!(NoSpace, "the pool {name} has too little room for {volume}");
            }
            self.pass(store, |owner| Passing { pool: Some(PoolId(pool.id)), ..Passing::to(owner) }).await?;
        }
        let mut total_bytes = 0;
        loop {
            let stores = self.observe_stores().await?;
            let found = stores.into_iter().find(|found| found.id == store && found.pool.0 == pool.id);
            let Some(found) = found else { fail!(Conflict, "{volume} has been moved or deleted meanwhile") };
            if let Some(health) = found.health.filter(|health| health.noted) {
                let left_bytes = health.degraded_bytes - health.stuck_bytes;
                total_bytes = left_bytes.max(total_bytes);
                progress.set(total_bytes - left_bytes, total_bytes);
                if left_bytes == 0 {
                    return Ok(());
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}
