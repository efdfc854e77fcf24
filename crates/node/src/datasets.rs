//! What the handle on a node does alike for volumes, shares and buckets.
//!
//! Where a method takes an optional kind, it refuses datasets of any other.

use crate::api::Node;
use crate::control::Control;
use crate::pools::{self, DEFAULT_POOL};
use crate::tenants::check_exists;
use std::sync::Arc;
use varve_client::Client;
use varve_cluster::{DEFAULT_TENANT, Flash, Map, Rate, StoreId};
use varve_dataset::manage::{self, Change};
use varve_dataset::usage::{self, Usage};
use varve_dataset::{DatasetInfo, Kind};
use varve_io::{Progress, Result};

impl Control {
    /// The store for a new dataset. The caller holds the turn.
    pub async fn place(&self, pool: Option<&str>, tenant: Option<&str>, flash: Flash) -> Result<StoreId> {
        self.refresh_map().await?;
        let (map, tenant) = (self.map(), tenant.unwrap_or(DEFAULT_TENANT));
        check_exists(&map, tenant)?;
        let pool = pools::named(&map, pool.unwrap_or(DEFAULT_POOL))?;
        self.check_flash(pool, flash)?;
        self.store_for(pool, tenant, flash).await
    }
}

impl Node {
    pub(crate) async fn newest_map(&self) -> Result<Arc<Map>> {
        self.run(async |control, _| control.refresh_map().await.map(|()| control.map())).await
    }

    /// In order of name.
    pub async fn datasets(&self, kind: Option<Kind>, tenant: Option<&str>) -> Result<Vec<DatasetInfo>> {
        if let Some(tenant) = tenant {
            check_exists(&*self.newest_map().await?, tenant)?;
        }
        let tenant = tenant.map(str::to_owned);
        let mut datasets =
            self.run(async move |_, client| varve_dataset::list(&client, tenant.as_deref()).await).await?;
        datasets.retain(|dataset| kind.is_none_or(|kind| kind == dataset.kind));
        Ok(datasets)
    }

    pub async fn dataset(&self, kind: Option<Kind>, name: &str) -> Result<DatasetInfo> {
        let name = name.to_owned();
        self.run(async move |_, client| varve_dataset::describe(&client, kind, &name).await).await
    }

    /// It answers while the dataset is offline, and does not look at its kind.
    pub async fn tenant_of(&self, kind: Option<Kind>, name: &str) -> Result<String> {
        let name = name.to_owned();
        let find = async move |control: Arc<Control>, client: Client| {
            Ok(control.record_of(varve_dataset::store_of(&client, kind, &name).await?).await?.record.tenant)
        };
        self.run(find).await
    }

    pub async fn usage(&self, name: &str) -> Result<Usage> {
        let name = name.to_owned();
        self.run(async move |_, client| usage::of_dataset(&client, &name).await).await
    }

    /// What deleting it would free.
    pub async fn snapshot_usage(&self, name: &str, snapshot: &str) -> Result<Usage> {
        let (name, snapshot) = (name.to_owned(), snapshot.to_owned());
        self.run(async move |_, client| usage::of_snapshot(&client, &name, &snapshot).await).await
    }

    /// What a tenant's deleted datasets still hold for their clones.
    pub async fn left_for_clones(&self, tenant: &str) -> Result<Usage> {
        let tenant = tenant.to_owned();
        let add_up = async move |control: Arc<Control>, client: Client| {
            let mut all = Vec::new();
            for store in control.stores_of_tenant(&tenant).await? {
                all.push(usage::left_for_clones(&client, StoreId(store.id)).await?);
            }
            Ok(all.into_iter().sum())
        };
        self.run(add_up).await
    }

    /// See [`Rate::with`]. Gateways follow within a second or two.
    pub async fn set_rate(&self, name: &str, change: Rate) -> Result<DatasetInfo> {
        self.change_any(name, Change::Limit(change), name).await
    }

    /// The datasets that share its store go with it. They stay on that node whenever it can take them.
    pub async fn move_to_node(&self, kind: Kind, name: &str, node: &str) -> Result<DatasetInfo> {
        let (owned, node) = (name.to_owned(), node.to_owned());
        self.run(async move |control, client| control.move_to_node(&client, (kind, &owned), &node).await)
            .await?;
        self.dataset(Some(kind), name).await
    }

    /// Returns once the dataset has the new pool's protection.
    pub async fn move_to_pool(
        &self,
        kind: Kind,
        name: &str,
        pool: &str,
        progress: Progress,
    ) -> Result<DatasetInfo> {
        let (owned, pool) = (name.to_owned(), pool.to_owned());
        self.run(async move |control, client| {
            control.move_to_pool(&client, (kind, &owned), (Some(&pool), None), progress).await
        })
        .await?;
        self.dataset(Some(kind), name).await
    }

    pub(crate) async fn change(&self, kind: Option<Kind>, name: &str, change: Change) -> Result<()> {
        let name = name.to_owned();
        let change = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            manage::change_as(&client, kind, &name, change).await
        };
        self.run(change).await
    }

    async fn change_any(&self, name: &str, change: Change, shown: &str) -> Result<DatasetInfo> {
        self.change(None, name, change).await?;
        self.dataset(None, shown).await
    }

    pub async fn create_snapshot(&self, dataset: &str, snapshot: &str) -> Result<DatasetInfo> {
        let now_unix = self.control.platform.unix_seconds();
        self.change_any(dataset, Change::Snapshot { name: snapshot.to_owned(), now_unix }, dataset).await
    }

    /// Its readers are disconnected. Its clones live on.
    pub async fn delete_snapshot(&self, dataset: &str, snapshot: &str) -> Result<DatasetInfo> {
        self.change_any(dataset, Change::DeleteSnapshot { name: snapshot.to_owned() }, dataset).await
    }

    /// Later snapshots are kept. Refuses while a volume or a share has clients, unless `force`.
    pub async fn rollback(&self, dataset: &str, snapshot: &str, force: bool) -> Result<DatasetInfo> {
        if self.dataset(None, dataset).await?.kind == Kind::Share {
            self.roll_share_back(dataset, snapshot, force).await?;
            return self.dataset(None, dataset).await;
        }
        self.change_any(dataset, Change::RollBack { snapshot: snapshot.to_owned(), force }, dataset).await
    }

    pub async fn clone_snapshot(&self, dataset: &str, snapshot: &str, name: &str) -> Result<DatasetInfo> {
        let (kind, now_unix) =
            (self.dataset(None, dataset).await?.kind, self.control.platform.unix_seconds());
        if kind == Kind::Bucket {
            varve_bucket::check_s3_name(name)?;
        }
        let clone = Change::Clone { snapshot: snapshot.to_owned(), name: name.to_owned(), now_unix };
        self.change(Some(kind), dataset, clone).await?;
        self.dataset(Some(kind), name).await
    }
}
