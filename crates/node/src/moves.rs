//! Moves a dataset to another node or pool, or onto or off the flash, while it is in use.

use crate::calls::HandOver;
use crate::control::Control;
use crate::stores::Passing;
use std::time::Duration;
use varve_client::Client;
use varve_cluster::{Flash, NameRecord, NodeId, PoolId, PoolRecord, StoreId};
use varve_dataset::{Kind, describe, store_of};
use varve_io::{ErrorKind, Progress, Result, error, fail};
use varve_pool::{Reserve, Tier};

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

    pub async fn move_to_node(
        &self,
        client: &Client,
        (kind, dataset): (Kind, &str),
        name: &str,
    ) -> Result<()> {
        describe(client, Some(kind), dataset).await?;
        let (store, node) = (store_of(client, Some(kind), dataset).await?, self.node_named(name).await?);
        if node != self.this() {
            self.probe(node).await;
        }
        if !self.seats().iter().any(|seat| seat.node == node && seat.willing) {
            fail!(Conflict, "{name} is down, draining or in maintenance; see `varve node list`");
        }
        self.pass(store, |_| Passing { pin: true, ..Passing::to(node) }).await
    }

    /// Refuses to pin a volume where there is no flash to pin it to.
    pub fn check_flash(&self, pool: &PoolRecord, flash: Flash) -> Result<()> {
        let tiers = self.shelf.inventory().tiers(pool, Flash::Auto);
        let has_effect = match flash {
            Flash::Auto => return Ok(()),
            Flash::Always => tiers.is_split(),
            Flash::Never => tiers.fronts_disks(),
        };
        if !has_effect || pool.ceph.is_some() {
            fail!(
                Invalid,
                "the pool {} is not hybrid, so --flash has no effect there; see `varve pool show {0}`",
                pool.name
            );
        }
        Ok(())
    }

    /// If the dataset is alone in its store, the store takes the new terms, and its upkeep then brings
    /// each segment into line. Otherwise the dataset is copied to another store, as it is when only its
    /// old pool knows where some of its data lies. It is also copied to and from protected drives, or a single
    /// copy on an ordinary drive could meanwhile pass for enough.
    pub async fn move_to_pool(
        &self,
        client: &Client,
        (kind, dataset): (Kind, &str),
        (name, flash): (Option<&str>, Option<Flash>),
        progress: Progress,
    ) -> Result<()> {
        self.refresh_map().await?;
        let (store, info) =
            (store_of(client, Some(kind), dataset).await?, describe(client, Some(kind), dataset).await?);
        let (map, name) = (self.map(), name.unwrap_or(&info.pool));
        let (old, pool) = (crate::pools::named(&map, &info.pool)?, crate::pools::named(&map, name)?);
        flash.map(|flash| self.check_flash(pool, flash)).transpose()?;
        let flash = flash.unwrap_or(info.flash);
        if (old.id, info.flash) != (pool.id, flash) {
            let inventory = self.shelf.inventory();
            let (from, to) =
                (inventory.tiers(old, info.flash).capacity, inventory.tiers(pool, flash).capacity);
            let names = self.records().list::<NameRecord>().await?;
            let is_copied = names.iter().any(|other| other.record.store == store.0 && other.name != dataset)
                || old.is_on_arrays() != pool.is_on_arrays()
                || (old.id != pool.id && (old.ceph.is_some() || old.cold.is_some() || pool.ceph.is_some()));
            let freed_bytes = match is_copied || from.class != to.class {
                true => 0,
                false => to.protection.data_bytes(from.protection.raw_bytes(info.stored_bytes)),
            };
            if self.shelf.room_bytes(pool, flash, Tier::Capacity, Reserve::Write) + freed_bytes
                < info.stored_bytes
            {
                let part = if flash == Flash::Always { "the flash of " } else { "" };
                fail!(
                    NoSpace,
                    "{part}the pool {name} has too little room for {}{dataset}",
                    if is_copied { "a copy of " } else { "" }
                );
            }
            if is_copied {
                let turn = self.turn.lock().await;
                let to = self.store_for(pool, &info.tenant, flash).await?;
                drop(turn);
                return match kind {
                    Kind::Volume => varve_volume::move_to_store(client, dataset, to, &progress).await,
                    Kind::Share => varve_share::manage::move_to_store(client, dataset, to, &progress).await,
                    Kind::Bucket => varve_bucket::move_to_store(client, dataset, to, &progress).await,
                };
            }
            self.pass(store, |owner| Passing {
                pool: Some(PoolId(pool.id)),
                flash: Some(flash),
                ..Passing::to(owner)
            })
            .await?;
        }
        let mut total_bytes = 0;
        loop {
            let stores = self.observe_stores().await?;
            let found = stores.into_iter().find(|found| found.id == store && found.pool.0 == pool.id);
            let Some(found) = found else { fail!(Conflict, "{dataset} has been moved or deleted meanwhile") };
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
