//! A node for scripts: one core, one volume named `v`, and blocks that are each one byte repeated.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use varve_cluster::{Memory, Records};
use varve_io::sabotage::{self, Fault};
use varve_node::{
    DEFAULT_TENANT, DriveSpec, Error, FailureDomain, Node, PoolSpec, Progress, Protection, Report, Salvage,
    Setup,
};
use varve_sim::{
    Ailment, Dice, DiskId, Ending, Machine, Verbosity, Violation, catch_panics, clients, ensure,
    every_feature, print_log,
};
use varve_store::Tuning;
use varve_volume::Volume;

pub const BLOCK: usize = 4096;
pub const CACHE_BYTES: u64 = 64 << 10;
pub const FOR_EVER: Duration = Duration::from_secs(1 << 20);

pub use varve_sim::Check;

pub fn text(error: Error) -> Violation {
    error.message
}

/// The script must pass on each of a few seeds, and must fail on one of them with the rule broken.
pub fn guards(fault: Fault, script: impl Fn(u64) -> Check) {
    holds(&script);
    sabotage::set(Some(fault));
    let violation = (0..SEEDS).find_map(|seed| script(seed).err());
    sabotage::set(None);
    println!("{fault:?}: {}", violation.expect("breaking the rule goes unnoticed"));
}

const SEEDS: u64 = 12;

pub fn holds(script: impl Fn(u64) -> Check) {
    for seed in 0..SEEDS {
        assert_eq!(script(seed), Ok(()), "seed {seed}");
    }
}

/// Runs the first `count` seeds, or those that `VARVE_SIM_SEEDS=FIRST..END` names, and reports all that fail.
/// A single seed prints its log.
pub fn soaks(count: u64, script: impl Fn(u64) -> Check) {
    let parse = |text: String| {
        let (first, end) = text.split_once("..")?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    let seeds = std::env::var("VARVE_SIM_SEEDS").map_or(Some(0..count), parse);
    let seeds = seeds.expect("VARVE_SIM_SEEDS is like 0..1000");
    let fails = |seed: &u64| {
        let run = || catch_panics(|| script(*seed));
        let outcome = if seeds.end == seeds.start + 1 { print_log(run) } else { run() };
        outcome.inspect_err(|violation| println!("seed {seed}: {violation}")).is_err()
    };
    let failed: Vec<_> = seeds.clone().filter(fails).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

pub struct Site {
    pub machine: Machine,
    pub state: RefCell<Arc<Memory>>,
    pub disks: Vec<DiskId>,
    /// Few, so that runs are many and a stream has many steps.
    pub layer_entries: usize,
}

pub struct Served {
    pub node: Node,
    pub volume: Volume,
}

pub fn path(drive: usize) -> PathBuf {
    format!("/dev/sim{drive}").into()
}

pub fn spec(drive: usize) -> DriveSpec {
    DriveSpec { path: path(drive), ..DriveSpec::default() }
}

impl Site {
    /// Makes the drives and the volume, which is in the default pool if that has as many copies.
    pub fn new(seed: u64, drives: usize, copies: u32) -> Self {
        let own = PoolSpec::new("own", Protection::copies(copies), Some(FailureDomain::Drive));
        Self::with(seed, drives, 0, (copies as usize != drives.min(3)).then_some(own))
    }

    /// The last `disks` drives have the class `hdd`.
    pub fn with(seed: u64, drives: usize, disks: usize, own: Option<PoolSpec>) -> Self {
        let (machine, flashes) = (Machine::new(seed, Verbosity::Quiet), drives - disks);
        let disks: Vec<_> = (0..drives).map(|_| machine.new_disk(8 << 20, 512)).collect();
        disks.iter().enumerate().for_each(|(drive, disk)| machine.plug(&path(drive), *disk));
        disks[flashes..].iter().for_each(|disk| machine.set_spinning(*disk));
        let site = Self { machine, state: RefCell::default(), disks, layer_entries: 64 };
        let make = async {
            let node = site.start((0..drives).map(spec).collect()).await?;
            let pool = own.is_some().then_some("own");
            if let Some(own) = own {
                node.create_pool(own).await?;
            }
            node.create_volume("v", 1 << 30, pool, None).await?;
            node.stop().await;
            Ok::<_, Error>(())
        };
        site.machine.run(Ending::Kill, make).unwrap().unwrap();
        site
    }

    /// Has the tenant compress, deduplicate and encrypt.
    pub fn with_every_feature(self, seed: u64) -> Self {
        let change = every_feature(&Dice::new(seed, 90));
        self.serve(async |served| {
            served.node.set_tenant(DEFAULT_TENANT, change).await.map(drop).map_err(text)
        })
        .unwrap();
        self
    }

    /// Five drives and two copies. Every other seed has every feature of a tenant.
    pub fn varied(seed: u64) -> Self {
        let site = Self::new(seed, 5, 2);
        if seed % 2 == 1 { site.with_every_feature(seed) } else { site }
    }

    pub async fn start(&self, drives: Vec<DriveSpec>) -> Result<Node, Error> {
        let setup = Setup {
            platform: Arc::new(self.machine.clone()),
            state: self.state.borrow().clone(),
            membership: None,
            drives,
            fallback_drive: "/fallback".into(),
            secret: self.machine.secret_file(),
            audit: Default::default(),
            cores: 1,
            cache_bytes: CACHE_BYTES,
            layer_bytes: 1 << 20,
            gateway_bytes: 0,
            tuning: Tuning {
                layer_entries: self.layer_entries,
                page_rows: 16,
                section_leaves: 4,
                merge_stacks: 256,
                cold_seconds: 100,
            },
        };
        Node::start_with(setup, Progress::default()).await
    }

    /// One process, which loses power when the script ends, if not before.
    pub fn serve(&self, script: impl AsyncFnOnce(&Served) -> Check) -> Check {
        let main = async {
            let node = self.start(vec![]).await.map_err(text)?;
            let served = Served { volume: attach(&node, "v").await?, node };
            let ended = tokio::time::timeout(Duration::from_secs(3600), script(&served)).await;
            ended.map_err(|_| "the script never ends".to_owned())?
        };
        self.machine.run(Ending::PowerCut, main).unwrap_or(Ok(()))
    }

    pub fn afflict(&self, drive: usize, ailment: Ailment, lasting: Duration) {
        self.machine.afflict(self.disks[drive], ailment, 100, lasting);
    }

    pub fn cure(&self) {
        self.disks.iter().for_each(|disk| self.machine.cure(*disk, false));
    }

    /// Flips a bit in the drive's copies of the blocks of `byte`.
    pub fn decay(&self, drive: usize, byte: u8) {
        let sectors = self.machine.edit(self.disks[drive], &[byte; 2048], |sector, at| sector[at + 100] ^= 1);
        assert!(sectors > 0, "the drive has no such block");
    }

    /// Replaces the cluster state with what these drives know.
    pub fn recover(&self, drives: &[usize], force: bool) -> Check {
        let (paths, state) =
            (drives.iter().copied().map(path).collect::<Vec<_>>(), Arc::new(Memory::default()));
        self.state.replace(state.clone());
        let recover =
            async { Salvage::read(&self.machine, &paths, force).await?.restore(&Records(state)).await };
        self.machine.run(Ending::PowerCut, recover).expect("no crash is planned").map(drop).map_err(text)
    }
}

pub async fn attach(node: &Node, name: &str) -> Check<Volume> {
    let client = clients(node).await.map_err(text)?.remove(0);
    Volume::attach(&client, &varve_volume::find(&client, name).await.map_err(text)?).await.map_err(text)
}

impl Served {
    pub async fn fill(&self, blocks: std::ops::Range<usize>, byte: u8) -> Result<(), Error> {
        self.volume.write((blocks.start * BLOCK) as u64, vec![byte; blocks.len() * BLOCK].into()).await
    }

    pub async fn write(&self, block: usize, byte: u8) -> Check {
        self.fill(block..block + 1, byte).await.map_err(text)
    }

    pub async fn read(&self, block: usize) -> Result<Vec<u8>, Error> {
        Ok(self.volume.read((block * BLOCK) as u64, BLOCK as u32).await?.concat())
    }

    pub async fn expect(&self, blocks: std::ops::Range<usize>, byte: u8) -> Check {
        for block in blocks {
            ensure!(
                self.read(block).await.map_err(text)? == [byte; BLOCK],
                "block {block} is not all {byte}"
            );
        }
        Ok(())
    }

    /// The first report that is `wanted`.
    pub async fn wait_for(&self, wanted: impl Fn(&Report) -> bool) -> Report {
        loop {
            let report = self.node.report().await;
            if wanted(&report) {
                return report;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
