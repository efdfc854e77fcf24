//! Starts a node: its cores, then its drives, then its stores.

use crate::api::Node;
use crate::audit::AuditLog;
use crate::calls::Learn;
use crate::control::Control;
use crate::keychain::Keychain;
use crate::member::{FIRST_NODE, Membership, add_node};
use crate::platform::{DriveSpec, Machine, Platform, blocking};
use crate::roll_call::take_drives;
use crate::secret::{SecretSource, SecretSpec};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use varve_client::{Client, Cores, Surroundings};
use varve_cluster::{Embedded, Map, NodeRecord, Records, State};
use varve_io::{ErrorKind, Progress, Result, fail};
use varve_pool::Shelf;
use varve_rpc::Server;
use varve_store::{Resources, Tuning};

pub const MIN_MEMORY_BYTES: u64 = 128 << 20;
/// A core's journal frames and upkeep buffers need some memory whatever its caches get.
const CORE_BYTES: u64 = 128 << 20;
/// Room for one request of the largest size, and some beside it.
const LEAST_GATEWAY_BYTES: u64 = 48 << 20;

const PAUSE: Duration = Duration::from_millis(100);
/// How often a member's start begins again because the cluster state failed it half way.
const ATTEMPTS: u32 = 20;
/// How long a member's start waits for its lease, and for all stores to have owners.
const SETTLE_TIME: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Config {
    /// Must exist. It holds the cluster state, and a drive file if the node is given no drive.
    pub dir: PathBuf,
    /// Absolute paths. The node also looks for the drives that it remembers.
    pub drives: Vec<DriveSpec>,
    pub memory_bytes: u64,
    /// By default all that the process may use, as far as the memory goes.
    pub cores: Option<usize>,
    /// By default three eighths of the memory.
    pub index_cache_bytes: Option<u64>,
    /// `None` for a single machine, which keeps its state in `dir`.
    pub cluster: Option<(Arc<dyn State>, Membership)>,
    pub secret: SecretSpec,
}

/// A node's parts, real or simulated.
pub struct Setup {
    pub platform: Arc<dyn Platform>,
    pub state: Arc<dyn State>,
    pub membership: Option<Membership>,
    pub drives: Vec<DriveSpec>,
    /// Made if the node would otherwise have no drive.
    pub fallback_drive: PathBuf,
    pub cores: usize,
    /// These three are for the whole node.
    pub cache_bytes: u64,
    pub layer_bytes: u64,
    pub gateway_bytes: u64,
    pub tuning: Tuning,
    pub secret: Arc<dyn SecretSource>,
    pub audit: AuditLog,
}

impl Node {
    /// Returns once each store is open or known to be offline. A member of a cluster first waits for
    /// as long as it takes for the cluster state to answer. Dropping the future stops the node.
    pub async fn start(config: Config, progress: Progress) -> Result<Self> {
        let Config { dir, drives, memory_bytes, .. } = config;
        if memory_bytes < MIN_MEMORY_BYTES {
            fail!(Invalid, "a node needs at least {} MiB of memory", MIN_MEMORY_BYTES >> 20);
        }
        crate::platform::lifecycle_day()?;
        let most_cores = (memory_bytes / CORE_BYTES).min(1024) as usize;
        let cores = config
            .cores
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from).min(most_cores));
        if !(1..=most_cores).contains(&cores) {
            fail!(
                Invalid,
                "this much memory is enough for 1 to {most_cores} cores, at {} MiB each",
                CORE_BYTES >> 20
            );
        }
        let cache_bytes = config.index_cache_bytes.unwrap_or(memory_bytes / 8 * 3);
        if cache_bytes > memory_bytes / 2 {
            fail!(Invalid, "the index cache may take at most half of the memory");
        }
        let (fallback_drive, audit) = (dir.join("drive0.img"), AuditLog::in_dir(dir.clone()));
        let (state, membership): (Arc<dyn State>, _) = match config.cluster {
            Some((state, membership)) => (state, Some(membership)),
            None => (Arc::new(blocking(move || Embedded::open(&dir)).await?), None),
        };
        let setup = Setup {
            platform: Arc::new(Machine),
            state,
            membership,
            drives,
            fallback_drive,
            cores,
            cache_bytes,
            layer_bytes: memory_bytes / 8,
            gateway_bytes: (memory_bytes / 4).max(LEAST_GATEWAY_BYTES),
            tuning: Tuning::default(),
            secret: Arc::new(config.secret),
            audit,
        };
        Self::start_with(setup, progress).await
    }

    pub async fn start_with(setup: Setup, progress: Progress) -> Result<Self> {
        let Setup { platform, membership, drives, fallback_drive, tuning, .. } = setup;
        for (kind, name) in
            membership.iter().flat_map(|member| [("node", &member.name), ("rack", &member.rack)])
        {
            name.as_ref().map(|name| varve_dataset::check_name(kind, name)).transpose()?;
        }
        let (shelf, dice) = (
            Arc::new(
                Shelf::new(membership.as_ref().map_or(FIRST_NODE, |member| member.id))
                    .with_life(membership.as_ref().map_or(0, |_| platform.random()))
                    .with_backends(platform.backends()),
            ),
            platform.clone(),
        );
        let surroundings = Surroundings {
            records: Records(setup.state),
            shelf: shelf.clone(),
            network: membership.as_ref().map(|member| member.network.clone()),
            random: Box::new(move || dice.random()),
        };
        let (cores, mailboxes) = Cores::new(setup.cores, surroundings);
        let control = Arc::new(Control {
            keychain: Keychain::new(setup.secret),
            key_salt: platform.random(),
            ledger: Default::default(),
            audit: setup.audit,
            images: Arc::default(),
            platform,
            cores,
            shelf,
            controls: membership.is_none().into(),
            membership,
            turn: Default::default(),
            openings: (0..setup.cores).map(|_| Default::default()).collect(),
            scrubber: Default::default(),
            stopping: false.into(),
            seen: Default::default(),
        });
        let mut unfinished = Unfinished(Some(control.cores.clone()));
        let (cache_bytes, layer_bytes) =
            (setup.cache_bytes / setup.cores as u64, setup.layer_bytes / setup.cores as u64);
        for (index, mailbox) in mailboxes.into_iter().enumerate() {
            let shared = control.clone();
            let main = move || {
                let (mut resources, clock) =
                    (Resources::new(cache_bytes, layer_bytes, tuning), shared.platform.clone());
                resources.unix_seconds = Box::new(move || clock.unix_seconds());
                resources.keyring = shared.keychain.keyring.clone();
                let equip = move |server: &mut Server, client: &Client| {
                    varve_dataset::serve(server, client);
                    varve_volume::serve(server, client);
                    varve_bucket::serve(server, client);
                    varve_bucket::serve_moves(server, client);
                    varve_share::serve(server, client);
                    varve_link::serve(server, client);
                    crate::calls::serve(server, &shared);
                    crate::imports::serve(server, &shared.images);
                };
                mailbox.serve(resources, Box::new(equip))
            };
            control.platform.start_core(index, Box::new(main))?;
        }
        let node = Self { control, gateway_bytes: setup.gateway_bytes };
        let booted = node.run(move |control, _| boot(control, drives, fallback_drive, progress)).await;
        if booted.is_err() {
            node.stop().await;
        }
        unfinished.0 = None;
        booted.map(|()| node)
    }
}

/// Ends the cores of a start that is given up.
struct Unfinished(Option<Cores>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(Cores::stop);
    }
}

async fn boot(
    control: Arc<Control>,
    given: Vec<DriveSpec>,
    fallback: PathBuf,
    progress: Progress,
) -> Result<()> {
    let turn = control.turn.lock().await;
    let mut attempts = 1..if control.membership.is_some() { ATTEMPTS } else { 1 };
    while let Err(error) = control.take_place(given.clone(), &fallback, progress.clone()).await {
        if error.kind != ErrorKind::Unavailable || attempts.next().is_none() {
            return Err(error);
        }
        control.shelf.update(|inventory| inventory.drives.clear());
        control.seen().strays.clear();
        sleep(5 * PAUSE).await;
    }
    if control.membership.is_none() {
        control.open_stores().await?;
    } else {
        control.meet_peers().await;
        spawn_local(crate::peers::watch_peers(control.clone()));
        spawn_local(crate::peers::follow_map(control.clone()));
        spawn_local(crate::standing::keep_lease(control.clone()));
        spawn_local(crate::standing::stand_for_controller(control.clone()));
        spawn_local(crate::upgrade::declare_release(control.clone()));
    }
    drop(turn);
    spawn_local(crate::controller::assign_stores(control.clone()));
    spawn_local(crate::floating::spread_addresses(control.clone()));
    spawn_local(crate::terms::follow_terms(control.clone()));
    spawn_local(crate::tally::tally(control.clone()));
    spawn_local(crate::supervise::supervise(control.clone()));
    spawn_local(crate::scrub::scrub_on_request(control.clone()));
    if control.membership.is_some() {
        let _ = timeout(SETTLE_TIME, control.settle_in()).await;
    }
    Ok(())
}

impl Control {
    async fn read_map(&self, given: &[DriveSpec]) -> Result<Option<Map>> {
        let mut said = false;
        loop {
            let read = async {
                let found = self.records().get::<Map>("").await?.map(|stored| stored.record);
                if let Some(stand_in) = found.as_ref().filter(|map| map.recovery.is_some()) {
                    self.take_part_in_recovery(stand_in, given).await?;
                }
                Ok::<_, varve_io::Error>(found)
            };
            match read.await {
                Ok(Some(map)) if map.recovery.is_some() => {}
                Err(error) if error.kind == ErrorKind::Unavailable && self.membership.is_some() => {
                    if !std::mem::replace(&mut said, true) {
                        tracing::warn!("waiting for the cluster state: {error}");
                    }
                    sleep(2 * PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Finds the map and the drives, and brings this node's record up to date.
    async fn take_place(
        &self,
        mut given: Vec<DriveSpec>,
        fallback: &std::path::Path,
        progress: Progress,
    ) -> Result<()> {
        let mut map = match self.read_map(&given).await? {
            Some(map) => map,
            None if self.this() == FIRST_NODE => {
                let (cluster, format) = (self.platform.random(), varve_cluster::NEWEST_FORMAT.into());
                let mut map = Map { cluster, generation: 1, format, ..Map::default() };
                add_node(&mut map);
                crate::pools::add_default(&mut map);
                map
            }
            None => fail!(Conflict, "the cluster state is empty; stop all nodes and run `varve recover`"),
        };
        // A node that has never run has no cores on record. One that has may have given its drives up.
        let is_new = map.node(self.this()).is_none_or(|node| node.cores == 0) || map.drives.is_empty();
        if is_new && map.drives_of(self.this()).next().is_none() && given.is_empty() {
            given.push(DriveSpec { path: fallback.to_owned(), ..DriveSpec::default() });
        }
        crate::arrays::check_founding(&map, &given)?;
        // A rehearsal, so that a node that is refused has touched no drive.
        let known = map.clone();
        self.describe(&mut map)?;
        self.shelf.update(|inventory| inventory.map = Arc::new(known));
        take_drives(self, given, progress).await?;
        match self.change_map(|map| self.describe(map)).await {
            Err(error) if self.membership.is_none() => {
                tracing::warn!("the map could not be brought up to date: {error}")
            }
            outcome => outcome?,
        }
        self.scrubber.load(self).await
    }

    fn describe(&self, map: &mut Map) -> Result<()> {
        match &self.membership {
            Some(membership) => membership.describe(map)?,
            // The drives of a cluster that has lost its first node can be recovered on one machine.
            None if map.node(FIRST_NODE).is_none() => map.nodes.insert(
                0,
                NodeRecord { id: FIRST_NODE.0, name: "node1".to_owned(), ..NodeRecord::default() },
            ),
            None => {}
        }
        map.node_mut(self.this()).expect("it has been described").cores = self.cores.count() as u32;
        Ok(())
    }

    /// Afterwards this node and those that answer know each other's drives, and the pools count them.
    async fn meet_peers(&self) {
        self.cores.listen();
        self.probe_all().await;
        self.ask_others(Learn { version: self.map().version, from: Some(self.this()) }).await;
        let inventory = self.shelf.inventory();
        let fit = |map: &mut Map| {
            crate::pools::fit_automatic(map, |drive| inventory.is_up(drive));
            Ok(())
        };
        // The controller does the same.
        let _ = self.change_map(fit).await;
    }

    async fn settle_in(&self) {
        while !self.cores.lease().holds() {
            sleep(PAUSE / 5).await;
        }
        self.ask_others(Learn { version: self.map().version, from: Some(self.this()) }).await;
        while !self
            .observe_stores()
            .await
            .is_ok_and(|stores| stores.iter().all(|store| store.health.is_some()))
        {
            sleep(2 * PAUSE).await;
        }
    }
}
