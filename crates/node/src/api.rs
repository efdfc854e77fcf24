//! The handle on a running node. Any thread may use it, and each call runs to its end on core 0
//! even if its future is dropped.

use crate::control::Control;
use crate::member::Roster;
use crate::platform::DriveSpec;
use crate::pools::{PoolChange, PoolSpec};
use crate::report::Report;
use futures_util::future::join_all;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::timeout;
use varve_client::{Client, Cores};
use varve_cluster::{DriveId, Flash, Map, NodeId};
use varve_dataset::manage::Change;
use varve_dataset::{DatasetInfo, Kind};
use varve_io::{Progress, Result, fail};

const HAND_OVER_TIME: Duration = Duration::from_secs(6);
const MOST_GRACE_SECONDS: u64 = 30 * 86_400;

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

    /// Hands its stores to other nodes or takes a checkpoint of each, and ends the cores.
    pub async fn stop(&self) {
        let stop = async |control: Arc<Control>, _| {
            // Nothing that is stuck is waited for: any moment is safe to stop in.
            control.stopping.store(true, Relaxed);
            let (lease, mut patience) = (control.cores.lease(), Duration::from_secs(10));
            let _turn = if control.membership.is_none() {
                timeout(varve_drive::STALL_AFTER, control.turn.lock()).await.ok()
            } else {
                if lease.holds() {
                    let _ = timeout(HAND_OVER_TIME, control.evacuate(control.this())).await;
                }
                patience /= 10;
                None
            };
            join_all(control.cores.routes().into_keys().map(|store| control.close_store(store, patience)))
                .await;
            let _ = timeout(patience, control.records().surrender(&lease)).await;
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

    pub fn roster(&self) -> Roster {
        let (this, inventory) = (self.control.this(), self.control.shelf.inventory());
        let answers = |id| id == this || inventory.reached.contains(&id);
        let nodes = inventory.map.nodes.iter().map(|node| (node.clone(), answers(NodeId(node.id)))).collect();
        Roster { this, controls: self.control.controls(), nodes, last_node: inventory.map.last_node }
    }

    /// Ends once this node has left the cluster.
    pub async fn removed(&self) {
        while self.control.membership.is_none() || self.control.map().node(self.control.this()).is_some() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Starts to empty a node, working or not. It leaves once it has no data, no store and no vote.
    pub async fn drain_node(&self, node: &str) -> Result<()> {
        let node = node.to_owned();
        self.run(async move |control, _| control.set_node_draining(&node, true).await).await
    }

    pub async fn cancel_node_drain(&self, node: &str) -> Result<()> {
        let node = node.to_owned();
        self.run(async move |control, _| control.set_node_draining(&node, false).await).await
    }

    /// Returns once the node has handed over its stores. Refuses if stopping it would endanger data
    /// or the quorum.
    pub async fn set_maintenance(&self, node: &str, on: bool) -> Result<()> {
        let node = node.to_owned();
        self.run(async move |control, _| control.set_maintenance(&node, on).await).await
    }

    /// How long a node may be down before its data is rebuilt elsewhere.
    pub async fn set_grace(&self, seconds: u64) -> Result<()> {
        if !(1..=MOST_GRACE_SECONDS).contains(&seconds) {
            fail!(Invalid, "the grace time must be from 1 second to 30 days");
        }
        let set = move |map: &mut Map| {
            map.grace_seconds = Some(seconds);
            Ok(())
        };
        self.run(async move |control, _| control.change_map(set).await).await
    }

    pub async fn move_volume_to_node(&self, volume: &str, node: &str) -> Result<DatasetInfo> {
        self.move_to_node(Kind::Volume, volume, node).await
    }

    pub async fn move_volume_to_pool(
        &self,
        volume: &str,
        pool: &str,
        progress: Progress,
    ) -> Result<DatasetInfo> {
        self.move_to_pool(Kind::Volume, volume, pool, progress).await
    }

    /// Pins a volume to the flash of its pool, keeps it off, or leaves that to the pool.
    pub async fn set_flash(&self, volume: &str, flash: Flash, progress: Progress) -> Result<DatasetInfo> {
        let name = volume.to_owned();
        self.run(async move |control, client| {
            control.move_to_pool(&client, (Kind::Volume, &name), (None, Some(flash)), progress).await
        })
        .await?;
        self.volume(volume).await
    }

    /// Returns at once. The data then takes its new form and place while it is in use.
    pub async fn change_pool(&self, name: &str, change: PoolChange) -> Result<()> {
        let name = name.to_owned();
        self.run(async move |control, _| control.change_pool(&name, change).await).await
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

    pub async fn volumes(&self) -> Result<Vec<DatasetInfo>> {
        self.datasets(Some(Kind::Volume), None).await
    }

    pub async fn volume(&self, name: &str) -> Result<DatasetInfo> {
        self.dataset(Some(Kind::Volume), name).await
    }

    pub async fn create_volume(
        &self,
        name: &str,
        size_bytes: u64,
        pool: Option<&str>,
        tenant: Option<&str>,
    ) -> Result<DatasetInfo> {
        self.create_volume_with(name, size_bytes, pool, tenant, Flash::Auto).await
    }

    pub async fn create_volume_with(
        &self,
        name: &str,
        size_bytes: u64,
        pool: Option<&str>,
        tenant: Option<&str>,
        flash: Flash,
    ) -> Result<DatasetInfo> {
        varve_volume::check_new(name, size_bytes)?;
        let (owned, pool, tenant) = (name.to_owned(), pool.map(str::to_owned), tenant.map(str::to_owned));
        let create = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            let store = control.place(pool.as_deref(), tenant.as_deref(), flash).await?;
            varve_volume::create(&client, store, &owned, size_bytes, control.platform.unix_seconds()).await
        };
        self.run(create).await?;
        self.volume(name).await
    }

    async fn change_and_show(&self, volume: &str, change: Change, shown: &str) -> Result<DatasetInfo> {
        self.change(Some(Kind::Volume), volume, change).await?;
        self.volume(shown).await
    }

    pub async fn grow_volume(&self, name: &str, size_bytes: u64) -> Result<DatasetInfo> {
        self.change_and_show(name, Change::Grow { size_bytes }, name).await
    }

    pub async fn rename_volume(&self, name: &str, to: &str) -> Result<DatasetInfo> {
        self.change_and_show(name, Change::Rename { to: to.to_owned() }, to).await
    }

    /// Refuses while clients are connected, unless `force`. Its clones live on.
    pub async fn delete_volume(&self, name: &str, with_snapshots: bool, force: bool) -> Result<()> {
        self.change(Some(Kind::Volume), name, Change::Delete { with_snapshots, force }).await
    }

    /// Replaces the list of networks whose clients may connect.
    pub async fn set_allow(&self, name: &str, networks: &[String]) -> Result<DatasetInfo> {
        self.change_and_show(name, Change::Allow { networks: networks.to_vec() }, name).await
    }

    pub async fn edit_allow(&self, name: &str, add: &[String], remove: &[String]) -> Result<DatasetInfo> {
        self.change_and_show(name, Change::EditAllow { add: add.to_vec(), remove: remove.to_vec() }, name)
            .await
    }
}
