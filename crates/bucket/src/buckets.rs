//! One core's way to all buckets. It keeps a session with each one that is in use.

use crate::bucket::{Bucket, Known, Link};
use crate::budget::Budget;
use crate::fault::{Fault, Outcome};
use crate::settings::Settings;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::OnceCell;
use varve_client::Client;
use varve_cluster::{Map, StoreRecord};
use varve_dataset::{DatasetInfo, Kind};
use varve_io::{Error, ErrorKind, LocalFuture, Result};

/// A session that has not been used for about this long is ended.
const IDLE: Duration = Duration::from_secs(20);

/// What gateways ask of their node.
pub trait Registry: Send + Sync {
    /// In the default pool, by [`crate::create`]. Fails with `Conflict` if the name is taken.
    fn create_bucket(
        &self,
        name: String,
        tenant: String,
        settings: Settings,
    ) -> LocalFuture<'static, Result<()>>;

    /// Sets items of a tenant's metadata, and removes those whose value is empty.
    fn edit_tenant(
        &self,
        tenant: String,
        items: BTreeMap<String, Vec<u8>>,
    ) -> LocalFuture<'static, Result<()>>;

    fn unix_ms(&self) -> u64;
}

#[derive(Clone)]
pub struct Buckets(pub(crate) Rc<Shared>);

pub(crate) struct Shared {
    pub client: Client,
    pub reading: Budget,
    pub writing: Budget,
    registry: Arc<dyn Registry>,
    slots: RefCell<BTreeMap<String, Rc<Slot>>>,
}

#[derive(Default)]
struct Slot {
    link: OnceCell<Rc<Link>>,
    used: Cell<bool>,
}

fn missing(error: Error) -> Fault {
    if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid) {
        Fault::NoBucket
    } else {
        error.into()
    }
}

impl Buckets {
    /// `memory_bytes` bounds the data that this core's transfers hold.
    pub fn new(client: Client, registry: Arc<dyn Registry>, memory_bytes: u64) -> Self {
        let shared = Rc::new(Shared {
            client,
            reading: Budget::new(memory_bytes / 2),
            writing: Budget::new(memory_bytes / 2),
            registry,
            slots: RefCell::default(),
        });
        tokio::task::spawn_local(end_idle(Rc::downgrade(&shared)));
        Self(shared)
    }

    /// It has the tenants and their keys.
    pub fn map(&self) -> Arc<Map> {
        self.0.client.reach().shelf.inventory().map.clone()
    }

    pub fn now_ms(&self) -> u64 {
        self.0.registry.unix_ms()
    }

    /// `name` is `BUCKET` or `BUCKET@SNAPSHOT`. The bucket's settings are those of this moment.
    pub async fn get(&self, name: &str) -> Outcome<Bucket> {
        let known = self.0.slots.borrow().get(name).cloned();
        if let Some(slot) = known.filter(|slot| slot.link.initialized()) {
            match self.open(name, &slot).await {
                // It may have been deleted and made anew, or rolled back, or this node was cut off.
                Err(
                    Fault::NoBucket
                    | Fault::Storage(Error { kind: ErrorKind::Conflict | ErrorKind::NotFound, .. }),
                ) => {}
                outcome => return outcome,
            }
        }
        let slot = self.0.slots.borrow_mut().entry(name.to_owned()).or_default().clone();
        self.open(name, &slot).await
    }

    async fn open(&self, name: &str, slot: &Rc<Slot>) -> Outcome<Bucket> {
        slot.used.set(true);
        let outcome = match slot.link.get_or_try_init(|| Box::pin(self.attach(name))).await {
            Ok(link) => Bucket::open(self.clone(), link.clone()).await,
            Err(fault) => Err(fault),
        };
        let mut slots = self.0.slots.borrow_mut();
        if outcome.is_err() && slots.get(name).is_some_and(|kept| Rc::ptr_eq(kept, slot)) {
            slots.remove(name);
        }
        outcome
    }

    async fn attach(&self, name: &str) -> Outcome<Rc<Link>> {
        let client = &self.0.client;
        let target = varve_dataset::find(client, name).await.map_err(missing)?;
        let store = client.records().get::<StoreRecord>(&target.store.0.to_string()).await?;
        let store = store.filter(|_| target.kind == Kind::Bucket).ok_or(Fault::NoBucket)?;
        Ok(Rc::new(Link {
            attachment: varve_dataset::attach(client, &target).await?,
            name: name.split('@').next().unwrap_or(name).to_owned(),
            tenant: store.record.tenant,
            read_only: target.read_only,
            known: RefCell::new(Rc::new(Known::default())),
        }))
    }

    /// The caller has checked the name by its protocol's rules.
    pub async fn create(&self, name: &str, tenant: &str, settings: Settings) -> Outcome<()> {
        varve_dataset::check_name("bucket", name)?;
        match self.0.registry.create_bucket(name.to_owned(), tenant.to_owned(), settings).await {
            Err(error) if error.kind == ErrorKind::Conflict => Err(Fault::NameTaken),
            outcome => Ok(outcome?),
        }
    }

    /// In order of name. Of one that is not `online`, little more than the name is known.
    pub async fn list(&self, tenant: &str) -> Outcome<Vec<DatasetInfo>> {
        let mut datasets = varve_dataset::list(&self.0.client, Some(tenant)).await?;
        datasets.retain(|dataset| dataset.kind == Kind::Bucket);
        Ok(datasets)
    }

    /// See [`Registry::edit_tenant`].
    pub async fn edit_tenant(&self, tenant: &str, items: BTreeMap<String, Vec<u8>>) -> Outcome<()> {
        Ok(self.0.registry.edit_tenant(tenant.to_owned(), items).await?)
    }
}

async fn end_idle(shared: Weak<Shared>) {
    loop {
        tokio::time::sleep(IDLE).await;
        let Some(shared) = shared.upgrade() else { return };
        let is_busy = |slot: &Slot| slot.link.get().is_some_and(|link| Rc::strong_count(link) > 1);
        shared.slots.borrow_mut().retain(|_, slot| slot.used.take() || is_busy(slot));
    }
}
