//! Makes and deletes buckets, for administrators and for the gateways.

use crate::api::Node;
use crate::control::Control;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use varve_bucket::{Buckets, Fault, Outcome, Query, Registry, Scope, Settings, check_s3_name};
use varve_client::Client;
use varve_cluster::{DEFAULT_TENANT, Flash, NameRecord};
use varve_dataset::manage::Change;
use varve_dataset::{DatasetInfo, Kind};
use varve_io::{LocalFuture, Result, error, fail};

/// For each tenant. Any key may make buckets, and each takes room in the cluster state.
const MAX_BUCKETS: usize = 10_000;

impl Control {
    async fn check_bucket_count(&self, tenant: &str) -> Result<()> {
        let stores: BTreeSet<_> = self.stores_of_tenant(tenant).await?.iter().map(|store| store.id).collect();
        let is_theirs =
            |name: &NameRecord| name.kind == i32::from(Kind::Bucket) && stores.contains(&name.store);
        let names = self.records().list::<NameRecord>().await?;
        if names.iter().filter(|name| is_theirs(&name.record)).count() >= MAX_BUCKETS {
            fail!(Invalid, "the tenant {tenant} has {MAX_BUCKETS} buckets, which is the limit; delete some");
        }
        Ok(())
    }
}

impl Node {
    pub fn lifecycle_day(&self) -> Duration {
        self.control.platform.lifecycle_day()
    }

    async fn make_bucket(
        &self,
        name: String,
        pool: Option<String>,
        tenant: String,
        settings: Settings,
    ) -> Result<()> {
        let create = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            control.check_bucket_count(&tenant).await?;
            let store = control.place(pool.as_deref(), Some(&tenant), Flash::Auto).await?;
            varve_bucket::create(&client, store, &name, &settings, control.platform.unix_seconds()).await
        };
        self.run(create).await
    }

    pub async fn create_bucket(
        &self,
        name: &str,
        pool: Option<&str>,
        tenant: Option<&str>,
    ) -> Result<DatasetInfo> {
        check_s3_name(name)?;
        let (pool, tenant) = (pool.map(str::to_owned), tenant.unwrap_or(DEFAULT_TENANT).to_owned());
        self.make_bucket(name.to_owned(), pool, tenant, Settings::default()).await?;
        self.dataset(Some(Kind::Bucket), name).await
    }

    /// It must be empty, unless `force`, which heeds no object lock. Its clones live on.
    pub async fn delete_bucket(&self, name: &str, with_snapshots: bool, force: bool) -> Result<()> {
        if force {
            return self.change(Some(Kind::Bucket), name, Change::Delete { with_snapshots, force }).await;
        }
        let snapshots = self.dataset(Some(Kind::Bucket), name).await?.snapshots;
        if !with_snapshots && !snapshots.is_empty() {
            fail!(
                Conflict,
                "{name} has {} snapshot(s); delete them first, or add --with-snapshots",
                snapshots.len()
            );
        }
        let (name, node) = (name.to_owned(), self.clone());
        let delete = async move |_, client: Client| {
            let delete = async {
                // The snapshots of a bucket that is going to be refused must stay.
                if !snapshots.is_empty() && !node.is_empty(&client, &name).await? {
                    return Err(Fault::NotEmpty);
                }
                for snapshot in snapshots {
                    node.change(Some(Kind::Bucket), &name, Change::DeleteSnapshot { name: snapshot.name })
                        .await?;
                }
                varve_bucket::delete_if_empty(&client, &name).await
            };
            delete.await.map_err(|fault| match fault {
                Fault::Storage(error) => error,
                Fault::NoBucket => {
                    error!(NotFound, "there is no bucket named {name}; see `varve bucket list`")
                }
                _ => error!(
                    Conflict,
                    "{name} is not empty; delete its objects and their versions, or add --force"
                ),
            })
        };
        self.run(delete).await
    }

    async fn is_empty(&self, client: &Client, name: &str) -> Outcome<bool> {
        let bucket = Buckets::new(client.clone(), Arc::new(self.clone()), 0).get(name).await?;
        let query = Query { scope: Scope::Versions { after: None }, limit: 1, ..Query::default() };
        Ok(bucket.list(query).await?.entries.is_empty())
    }
}

impl Registry for Node {
    fn create_bucket(
        &self,
        name: String,
        tenant: String,
        settings: Settings,
    ) -> LocalFuture<'static, Result<()>> {
        let node = self.clone();
        Box::pin(async move { node.make_bucket(name, None, tenant, settings).await })
    }

    fn edit_tenant(
        &self,
        tenant: String,
        items: BTreeMap<String, Vec<u8>>,
    ) -> LocalFuture<'static, Result<()>> {
        let node = self.clone();
        Box::pin(async move { node.edit_metadata(tenant, items).await })
    }

    fn unix_ms(&self) -> u64 {
        self.control.platform.unix_ms()
    }
}
