//! Makes stores, opens them on the node's cores, and lets go of them.
//!
//! Invariant: a node has at most one opening of a store, and its record stops naming the node only
//! after that opening has stopped.

use crate::assign::{Posting, assign};
use crate::calls::Open;
use crate::control::Control;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use varve_client::Client;
use varve_cluster::{
    Flash, Map, NameRecord, NodeId, PoolId, PoolRecord, Revision, StoreId, StoreRecord, Versioned, change,
};
use varve_io::{ErrorKind, Result, error, fail};
use varve_pool::{Reserve, Tier};
use varve_store::{Opening, Store, Terms};

/// Each store keeps a few segments open, so a small pool has few stores.
const SEGMENTS_PER_STORE: u64 = 32;
/// How long a store that is being handed over may take for a last checkpoint, while it still serves.
const CHECKPOINT_TIME: Duration = Duration::from_secs(3);

/// Where a store goes next.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Passing {
    pub node: NodeId,
    pub pin: bool,
    pub pool: Option<PoolId>,
    pub flash: Option<Flash>,
}

impl Passing {
    pub fn to(node: NodeId) -> Self {
        Self { node, pin: false, pool: None, flash: None }
    }
}

/// The sole right to open or close one store on this node.
struct Changing<'a> {
    control: &'a Control,
    store: StoreId,
    core: usize,
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        self.control.seen().changing.remove(&self.store);
    }
}

impl Control {
    pub fn cores_of_stores(&self) -> BTreeMap<StoreId, usize> {
        let mut cores = self.seen().changing.clone();
        cores.extend(self.cores.routes());
        cores
    }

    async fn begin_change(&self, store: StoreId) -> Changing<'_> {
        while self.seen().changing.contains_key(&store) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let cores = self.cores_of_stores();
        let load = |core: &usize| cores.values().filter(|other| *other == core).count();
        let core =
            cores.get(&store).copied().or((0..self.cores.count()).min_by_key(load)).expect("there is a core");
        self.seen().changing.insert(store, core);
        Changing { control: self, store, core }
    }

    pub async fn record_of(&self, store: StoreId) -> Result<Versioned<StoreRecord>> {
        let found = self.records().get::<StoreRecord>(&store.0.to_string()).await?;
        found.ok_or_else(|| error!(NotFound, "{store} is not in the cluster state"))
    }

    pub fn set_offline(&self, store: StoreId, reason: String) {
        if self.seen().offline.insert(store, reason.clone()).as_ref() != Some(&reason) {
            tracing::warn!("{reason}");
        }
    }

    /// Does nothing if it is open here. With `again`, also nothing unless its record names this node.
    pub async fn open_store(&self, store: StoreId, again: bool) -> Result<()> {
        let changing = self.begin_change(store).await;
        if self.keep_if_open(store).await {
            return Ok(());
        }
        let record = self.record_of(store).await?.record;
        if again && record.holder != self.cores.lease().holder() {
            return Ok(());
        }
        let (tenant, terms) = match self.terms_to_open(&record).await {
            Ok(found) => found,
            Err(error) => {
                // A node that has the secret may then take it.
                let _ = self.let_go(&changing, |_| ()).await;
                self.set_offline(store, error.message.clone());
                return Err(error);
            }
        };
        let map = self.map();
        let pool = map.pool(PoolId(record.pool)).unwrap_or(&map.pools[0]).clone();
        if pool.id != record.pool || tenant != record.tenant {
            // Its pool was deleted while it was on its way there, which the first pool never is. Or it
            // has been recovered from a note that leaves its tenant out.
            let mut found = self.record_of(store).await?;
            if (found.record.pool, &found.record.tenant) == (record.pool, &record.tenant) {
                (found.record.pool, found.record.version) = (pool.id, found.record.version + 1);
                found.record.tenant = tenant;
                self.records().swap(&found.name, found.revision, Some(&found.record)).await?;
            }
        }
        let _one = self.openings[changing.core].lock().await;
        if !self.status().able {
            fail!(Unavailable, "{} takes no stores just now", self.this());
        }
        let (flash, day, images) = (record.flash(), self.platform.lifecycle_day(), self.images.clone());
        let outcome = self
            .cores
            .run(changing.core, move |client| open_here(client, store, (pool, flash), terms, day, images))
            .await;
        match &outcome {
            Ok(()) => drop(self.seen().offline.remove(&store)),
            Err(error) => match self.let_go(&changing, |_| ()).await {
                // Most likely another node came first.
                Ok(None) => drop(self.seen().offline.insert(store, error.message.clone())),
                // If the record still names this node, the controller has it try again.
                _ => self.set_offline(store, error.message.clone()),
            },
        }
        outcome
    }

    /// Whether the store is open here. One that has halted or lost its lease is closed.
    pub async fn keep_if_open(&self, store: StoreId) -> bool {
        let Some(core) = self.cores.owner(store) else { return false };
        let check = move |client: Client| async move {
            let opening = client.owned(store)?;
            let outcome = opening.check_open();
            if outcome.is_err() {
                client.disown(store);
                opening.close();
            }
            Ok(outcome)
        };
        let Ok(outcome) = self.cores.run(core, check).await else { return false };
        outcome.map_err(|error| self.set_offline(store, error.message)).is_ok()
    }

    /// Stops the store. It serves on while it takes a checkpoint for up to `patience`.
    pub async fn close_store(&self, store: StoreId, patience: Duration) {
        let Some(core) = self.cores.owner(store) else { return };
        let close = move |client: Client| async move {
            let opening = client.owned(store)?;
            opening.checkpoint(patience).await;
            // The checkpoint took time, in which this opening may have given way to another.
            if client.owned(store)?.epoch() == opening.epoch() {
                client.disown(store);
            }
            opening.drain(patience / 16).await;
            opening.close();
            Ok(())
        };
        // A core that has stopped has nothing left to close.
        let _ = self.cores.run(core, close).await;
    }

    /// Takes this node's name off the record of a store that has stopped, and returns the record.
    async fn let_go(
        &self,
        changing: &Changing<'_>,
        edit: impl Fn(&mut StoreRecord),
    ) -> Result<Option<Versioned<StoreRecord>>> {
        loop {
            let mut found = self.record_of(changing.store).await?;
            if found.record.holder.is_some_and(|holder| Some(holder) != self.cores.lease().holder()) {
                return Ok(None);
            }
            let before = found.record.clone();
            found.record.holder = None;
            edit(&mut found.record);
            if found.record == before {
                return Ok(Some(found));
            }
            found.record.version += 1;
            match self.records().swap(&found.name, found.revision, Some(&found.record)).await {
                // A publication of the opening that has stopped may have landed late.
                Err(error) if error.kind == ErrorKind::Conflict => {}
                outcome => return outcome.map(|revision| Some(Versioned { revision, ..found })),
            }
        }
    }

    /// Closes a store that this node owns, and has it opened as `passing` says.
    pub async fn hand_over(&self, store: StoreId, passing: Passing) -> Result<()> {
        let changing = self.begin_change(store).await;
        let moved = || error!(Unavailable, "{store} has just changed owners; try again");
        if self.cores.owner(store).is_none() {
            return Err(moved());
        }
        self.close_store(store, CHECKPOINT_TIME).await;
        let edit = |record: &mut StoreRecord| {
            record.home = if passing.pin || !record.pinned { passing.node.0 } else { record.home };
            record.pinned |= passing.pin;
            record.pool = passing.pool.map_or(record.pool, |pool| pool.0);
            record.flash = passing.flash.map_or(record.flash, i32::from);
        };
        self.let_go(&changing, edit).await?.ok_or_else(moved)?;
        drop(changing);
        let outcome = self.ask(passing.node, Open { store, again: false }).await.and_then(|opened| opened);
        if outcome.is_err() && passing.node != self.this() {
            // That node may have just stopped. Clients must not wait until the controller tries again.
            let _ = self.open_store(store, false).await;
        }
        outcome
    }

    /// Deletes one of this node's stores, if it is empty.
    pub async fn retire(&self, store: StoreId) -> Result<()> {
        let changing = self.begin_change(store).await;
        let close = move |client: Client| async move {
            let opening = client.owned(store)?;
            let _catalog = opening.lock_catalog().await;
            opening.barrier().await?;
            if let Some(dataset) = opening.catalog().all().next() {
                fail!(Conflict, "{} has just been created or moved there; delete it first", dataset.name);
            }
            client.disown(store);
            opening.close();
            Ok(opening.epoch())
        };
        let epoch = self.cores.run(changing.core, close).await?;
        let found = self.record_of(store).await?;
        if found.record.epoch != epoch.0 {
            fail!(Unavailable, "{store} has just changed owners; try again");
        }
        let retire = |map: &mut Map| {
            if !map.retired_stores.contains(&store.0) {
                map.retired_stores.push(store.0);
            }
            Ok(((), vec![change::<StoreRecord>(&found.name, found.revision, None)]))
        };
        self.change_map_and(retire).await
    }

    /// The store for a new dataset: a new one while the tenant has fewer than there are cores, else its
    /// emptiest.
    pub async fn store_for(&self, pool: &PoolRecord, tenant: &str, flash: Flash) -> Result<StoreId> {
        let shape = self.shelf.shape(pool, flash);
        if let Some(trouble) =
            pool.ceph.as_ref().and_then(|record| self.shelf.ceph(record).standing().trouble)
        {
            fail!(Unavailable, "{trouble}");
        }
        if !shape.form(Tier::Log).open {
            fail!(
                Unavailable,
                "too few drives of the pool {} work to take writes; see `varve status`",
                pool.name
            );
        }
        let (postings, names) = (self.postings().await?, self.records().list::<NameRecord>().await?);
        let is_alike =
            |(posting, of): &&(Posting, PoolId)| of.0 == pool.id && postings.flash[&posting.store] == flash;
        let alike = || postings.stores.iter().filter(is_alike).map(|(posting, _)| posting);
        let stores = || alike().filter(|posting| postings.tenants[&posting.store] == tenant);
        let datasets = |store: &StoreId| names.iter().filter(|name| name.record.store == store.0).count();
        let serves = |posting: &&Posting| postings.seats.iter().any(|seat| Some(seat.node) == posting.owner);
        let served = || stores().filter(serves).map(|posting| posting.store);
        // Only the datasets of one store can share blocks.
        if self.map().tenant(tenant).is_some_and(|tenant| tenant.dedupe)
            && let Some(fullest) = served().max_by_key(datasets)
        {
            return Ok(fullest);
        }
        let emptiest = served().min_by_key(datasets);
        let cores: u32 = postings.seats.iter().map(|seat| seat.cores).sum();
        let needed_bytes = (alike().count() as u64 + 1) * SEGMENTS_PER_STORE * shape.segment_bytes;
        let may_add = stores().count() < cores as usize
            && self.shelf.room_bytes(pool, flash, Tier::Log, Reserve::Write) >= needed_bytes;
        match emptiest.filter(|store| datasets(store) == 0 || !may_add) {
            Some(store) => Ok(store),
            None => self.create_store(pool, tenant, flash).await,
        }
    }

    /// Makes an empty store, and has it opened on the node with the most cores to spare.
    pub async fn create_store(&self, pool: &PoolRecord, tenant: &str, flash: Flash) -> Result<StoreId> {
        if self.shelf.room_bytes(pool, flash, Tier::Log, Reserve::Write) == 0 {
            fail!(NoSpace, "the pool {} is full; delete or trim some data, or add a drive", pool.name);
        }
        let (postings, unborn) = (self.postings().await?, StoreId(0));
        let all = [postings.all(), vec![Posting { store: unborn, owner: None, home: None, pinned: false }]]
            .concat();
        let home = assign(&postings.seats, &all, 0).into_iter().find(|(store, _)| *store == unborn);
        let (_, home) =
            home.ok_or_else(|| error!(Unavailable, "no node can take a store; see `varve status`"))?;
        let create = |map: &mut Map| {
            crate::pools::named(map, &pool.name)
                .ok()
                .filter(|found| found.id == pool.id)
                .ok_or_else(|| error!(NotFound, "the pool {} has just been deleted", pool.name))?;
            crate::tenants::check_exists(map, tenant)?;
            map.last_store += 1;
            let record = StoreRecord {
                id: map.last_store,
                pool: pool.id,
                tenant: tenant.to_owned(),
                vault: map.tenant(tenant).map_or(0, |tenant| tenant.vault),
                salt: self.platform.random(),
                generation: map.generation,
                home: home.0,
                flash: flash.into(),
                ..StoreRecord::default()
            };
            Ok((StoreId(record.id), vec![change(&record.id.to_string(), Revision::default(), Some(&record))]))
        };
        let store = self.change_map_and(create).await?;
        match self.post(store, None, home).await {
            // The controller was quicker.
            Err(error) if error.kind == ErrorKind::Conflict && self.membership.is_some() => Ok(store),
            outcome => outcome.map(|()| store).map_err(|error| error!(Unavailable, "{error}")),
        }
    }
}

async fn open_here(
    client: Client,
    id: StoreId,
    (pool, flash): (PoolRecord, Flash),
    terms: Terms,
    day: Duration,
    images: std::sync::Arc<varve_image::Images>,
) -> Result<()> {
    let store = Store::open(Opening {
        records: client.records().clone(),
        pool: varve_pool::open(client.reach().clone(), pool, id, flash),
        lease: client.cores().lease(),
        core: client.core() as u32,
        resources: client.resources().clone(),
        terms,
    })
    .await?;
    let map = client.reach().shelf.inventory().map.clone();
    store.set_allowance(crate::tally::first_allowance(&map, store.tenant()), 0);
    varve_dataset::restore_names(&client, &store).await.inspect_err(|_| store.close())?;
    varve_dataset::moving::resume(&client, &store);
    crate::imports::resume(&client, &store, images);
    varve_bucket::tend(&store, day);
    varve_share::tend(&store);
    client.own(store);
    Ok(())
}
