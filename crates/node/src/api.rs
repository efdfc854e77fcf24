//! The handle on a running node. Any thread may use it, and each call runs to its end on core 0
//! even if its future is dropped.

use crate::control::Control;
use crate::platform::DriveSpec;
use crate::pools::{self, DEFAULT_POOL, PoolSpec};
use crate::report::Report;
use crate::stores::DEFAULT_TENANT;
use std::sync::Arc;
use varve_client::{Client, Cores};
use varve_cluster::DriveId;
use varve_io::{Progress, Result, fail};
use varve_volume::VolumeInfo;
use varve_volume::manage::{self, Change};

#[derive(Clone)]
pub struct Node {
    pub(crate) control: Arc<Control>,
    pub(crate) gateway_bytes: u64,
}

impl Node {
    pub(crate) async fn run<T, F>(
        &self,
        job: impl FnOnce(Arc<Control>, Client) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + 'static,
    {
        let control = self.control.clone();
        self.control.cores.run(0, move |client| job(control, client)).await
    }

    pub fn cores(&self) -> Cores {
        self.control.cores.clone()
    }

    /// The gateways' share of the memory, for request buffers.
    pub fn gateway_memory_bytes(&self) -> u64 {
        self.gateway_bytes
    }

    /// Takes a checkpoint of each store, and ends the cores.
    pub async fn stop(&self) {
        let stop = async |control: Arc<Control>, _| {
            // A change that is stuck on a drive is not waited for: any moment is safe to stop in.
            let _turn = tokio::time::timeout(varve_drive::STALL_AFTER, control.turn.lock()).await;
            futures_util::future::join_all(
                control.cores.routes().into_keys().map(|store| control.close_store(store)),
            )
            .await;
            control.shelf.update(|inventory| inventory.drives.clear());
            control.cores.stop();
            Ok(())
        };
        // It fails only if the node has stopped already.
        let _ = self.run(stop).await;
    }

    pub async fn report(&self) -> Report {
        let report = self.run(async |control, _| Ok(control.report().await)).await;
        report.unwrap_or_default()
    }

    pub async fn create_pool(&self, spec: PoolSpec) -> Result<()> {
        self.run(async move |control, _| control.create_pool(spec).await).await
    }

    /// It must be empty.
    pub async fn delete_pool(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.run(async move |control, client| control.delete_pool(&client, &name).await).await
    }

    /// Also takes back a member that was missing or had failed.
    pub async fn add_drive(&self, spec: DriveSpec, progress: Progress) -> Result<u32> {
        self.run(async move |control, _| Ok(control.add_drive(spec, None, progress).await?.0)).await
    }

    /// Adds a drive, and starts to drain the old one.
    pub async fn replace_drive(&self, id: u32, with: DriveSpec, progress: Progress) -> Result<u32> {
        self.run(async move |control, _| Ok(control.add_drive(with, Some(DriveId(id)), progress).await?.0))
            .await
    }

    /// Starts to empty a drive, working or not. It leaves the cluster when nothing is kept on it.
    pub async fn drain_drive(&self, id: u32) -> Result<()> {
        self.run(async move |control, _| control.set_draining(DriveId(id), true).await).await
    }

    pub async fn cancel_drain(&self, id: u32) -> Result<()> {
        self.run(async move |control, _| control.set_draining(DriveId(id), false).await).await
    }

    /// Returns the `run` of a scrub that begins no earlier than this call.
    pub async fn start_scrub(&self) -> u64 {
        self.control.scrubber.request()
    }

    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        self.run(async |_, client| varve_volume::list(&client).await).await
    }

    pub async fn volume(&self, name: &str) -> Result<VolumeInfo> {
        let name = name.to_owned();
        self.run(async move |_, client| varve_volume::describe(&client, &name).await).await
    }

    pub async fn create_volume(
        &self,
        name: &str,
        size_bytes: u64,
        pool: Option<&str>,
        tenant: Option<&str>,
    ) -> Result<VolumeInfo> {
        manage::check_new(name, size_bytes)?;
        if let Some(tenant) = tenant.filter(|tenant| *tenant != DEFAULT_TENANT) {
            varve_volume::check_name("tenant", tenant)?;
            fail!(NotFound, "there is no tenant named {tenant}; this release has only `{DEFAULT_TENANT}`");
        }
        let (owned, pool) = (name.to_owned(), pool.unwrap_or(DEFAULT_POOL).to_owned());
        let create = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            let store = control.store_for(pools::named(&control.map(), &pool)?).await?;
            manage::create(&client, store, &owned, size_bytes, control.platform.unix_seconds()).await
        };
        self.run(create).await?;
        self.volume(name).await
    }

    async fn change(&self, volume: &str, change: Change) -> Result<()> {
        let volume = volume.to_owned();
        let change = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            manage::change(&client, &volume, change).await
        };
        self.run(change).await
    }

    async fn change_and_show(&self, volume: &str, change: Change, shown: &str) -> Result<VolumeInfo> {
        self.change(volume, change).await?;
        self.volume(shown).await
    }

    pub async fn grow_volume(&self, name: &str, size_bytes: u64) -> Result<VolumeInfo> {
        self.change_and_show(name, Change::Grow { size_bytes }, name).await
    }

    pub async fn rename_volume(&self, name: &str, to: &str) -> Result<VolumeInfo> {
        self.change_and_show(name, Change::Rename { to: to.to_owned() }, to).await
    }

    /// Refuses while clients are connected, unless `force`. Its clones live on.
    pub async fn delete_volume(&self, name: &str, with_snapshots: bool, force: bool) -> Result<()> {
        self.change(name, Change::Delete { with_snapshots, force }).await
    }

    /// Replaces the list of networks whose clients may connect.
    pub async fn set_allow(&self, name: &str, networks: &[String]) -> Result<VolumeInfo> {
        self.change_and_show(name, Change::Allow { networks: networks.to_vec() }, name).await
    }

    pub async fn create_snapshot(&self, volume: &str, snapshot: &str) -> Result<VolumeInfo> {
        let now_unix = self.control.platform.unix_seconds();
        self.change_and_show(volume, Change::Snapshot { name: snapshot.to_owned(), now_unix }, volume).await
    }

    /// Its readers are disconnected. Its clones live on.
    pub async fn delete_snapshot(&self, volume: &str, snapshot: &str) -> Result<VolumeInfo> {
        self.change_and_show(volume, Change::DeleteSnapshot { name: snapshot.to_owned() }, volume).await
    }

    /// Later snapshots are kept. Refuses while clients are connected, unless `force`.
    pub async fn rollback(&self, volume: &str, snapshot: &str, force: bool) -> Result<VolumeInfo> {
        self.change_and_show(volume, Change::RollBack { snapshot: snapshot.to_owned(), force }, volume).await
    }

    pub async fn clone_snapshot(&self, volume: &str, snapshot: &str, name: &str) -> Result<VolumeInfo> {
        let now_unix = self.control.platform.unix_seconds();
        let clone = Change::Clone { snapshot: snapshot.to_owned(), name: name.to_owned(), now_unix };
        self.change_and_show(volume, clone, name).await
    }
}
