//! Starts a node: its cores, then its drives, then its stores.
//!
//! Invariant: every disk is identified before any is written, so a start that is refused has
//! changed nothing.

use crate::api::Node;
use crate::control::{Control, lock, path_of};
use crate::intake::{Found, remembered, seen_at};
use crate::platform::{DriveSpec, Machine, Platform, blocking};
use crate::report::Stray;
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use varve_client::Cores;
use varve_cluster::{Embedded, Map, Records, State};
use varve_io::{Progress, Result, fail};
use varve_store::{Resources, Tuning};

pub const MIN_MEMORY_BYTES: u64 = 128 << 20;
/// A core's journal frames and upkeep buffers need some memory whatever its caches get.
const CORE_BYTES: u64 = 128 << 20;
/// Room for one request of the largest size, and some beside it.
const LEAST_GATEWAY_BYTES: u64 = 48 << 20;

#[derive(Clone, Debug)]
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
}

/// A node's parts, real or simulated.
pub struct Setup {
    pub platform: Arc<dyn Platform>,
    pub state: Arc<dyn State>,
    pub drives: Vec<DriveSpec>,
    /// Made if the node would otherwise have no drive.
    pub fallback_drive: PathBuf,
    pub cores: usize,
    /// These three are for the whole node.
    pub cache_bytes: u64,
    pub layer_bytes: u64,
    pub gateway_bytes: u64,
    pub tuning: Tuning,
}

impl Node {
    /// Returns once each store is open or known to be offline.
    pub async fn start(config: Config, progress: Progress) -> Result<Self> {
        let Config { dir, drives, memory_bytes, .. } = config;
        if memory_bytes < MIN_MEMORY_BYTES {
            fail!(Invalid, "a node needs at least {} MiB of memory", MIN_MEMORY_BYTES >> 20);
        }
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
        let fallback_drive = dir.join("drive0.img");
        let setup = Setup {
            platform: Arc::new(Machine),
            state: Arc::new(blocking(move || Embedded::open(&dir)).await?),
            drives,
            fallback_drive,
            cores,
            cache_bytes,
            layer_bytes: memory_bytes / 8,
            gateway_bytes: (memory_bytes / 4).max(LEAST_GATEWAY_BYTES),
            tuning: Tuning::default(),
        };
        Self::start_with(setup, progress).await
    }

    pub async fn start_with(setup: Setup, progress: Progress) -> Result<Self> {
        let Setup { platform, drives, fallback_drive, tuning, .. } = setup;
        let (cores, mailboxes) = Cores::new(setup.cores, Records(setup.state));
        let (cache_bytes, layer_bytes) =
            (setup.cache_bytes / setup.cores as u64, setup.layer_bytes / setup.cores as u64);
        for (index, mailbox) in mailboxes.into_iter().enumerate() {
            let main = move || Box::pin(mailbox.serve(Resources::new(cache_bytes, layer_bytes, tuning))) as _;
            platform.start_core(index, Box::new(main)).inspect_err(|_| cores.stop())?;
        }
        let control = Control {
            platform,
            cores,
            shelf: Arc::default(),
            turn: Default::default(),
            strays: Default::default(),
            offline: Default::default(),
            scrubber: Default::default(),
        };
        let node = Self { control: Arc::new(control), gateway_bytes: setup.gateway_bytes };
        match node.run(move |control, _| boot(control, drives, fallback_drive, progress)).await {
            Ok(()) => Ok(node),
            Err(error) => {
                node.stop().await;
                Err(error)
            }
        }
    }
}

async fn boot(
    control: Arc<Control>,
    mut given: Vec<DriveSpec>,
    fallback: PathBuf,
    progress: Progress,
) -> Result<()> {
    let turn = control.turn.lock().await;
    let new_map = || {
        let mut map = Map { cluster: control.platform.random(), generation: 1, ..Map::default() };
        crate::pools::add_default(&mut map);
        map
    };
    let map = control.records().get::<Map>("").await?.map_or_else(new_map, |stored| stored.record);
    if map.drives.is_empty() && given.is_empty() {
        given.push(DriveSpec { path: fallback, ..DriveSpec::default() });
    }
    control.shelf.update(|inventory| inventory.map = map);
    take_drives(&control, given, progress).await?;
    control.scrubber.load(&control).await?;
    control.open_stores().await?;
    drop(turn);
    tokio::task::spawn_local(crate::supervise::supervise(control.clone()));
    tokio::task::spawn_local(crate::scrub::scrub_on_request(control));
    Ok(())
}

fn is_found(found: &[Found], id: u32) -> bool {
    found.iter().any(|found| matches!(found, Found::Member(drive) if drive.label().drive == id))
}

/// The paths at which the members that were not found should be, and those that differ from the map.
///
/// Device names change places between boots. A member whose path another has taken is presumed to
/// be the disk that does not work at a path which some member has left.
fn whereabouts(map: &Map, specs: &[DriveSpec], found: &[Found]) -> (Vec<PathBuf>, BTreeMap<u32, Vec<u8>>) {
    let at = |drive| specs.iter().position(|spec| spec.path == path_of(drive)).map(|at| &found[at]);
    let (present, absent): (Vec<_>, Vec<_>) = map.drives.iter().partition(|drive| is_found(found, drive.id));
    let mut left = present.into_iter().filter(|drive| matches!(at(drive), Some(Found::Unusable(_))));
    let (mut paths, mut followed) = (Vec::new(), BTreeMap::new());
    for drive in absent {
        let other = matches!(at(drive), Some(Found::Member(_))).then(|| left.next()).flatten();
        paths.push(path_of(other.unwrap_or(drive)));
        followed.extend(other.map(|other| (drive.id, other.path.clone())));
    }
    (paths, followed)
}

async fn take_drives(control: &Control, mut specs: Vec<DriveSpec>, progress: Progress) -> Result<()> {
    let (map, given) = (control.map(), specs.len());
    for (at, spec) in specs.iter().enumerate() {
        if specs[..at].iter().any(|earlier| earlier.path == spec.path) {
            fail!(Invalid, "{} is given twice", spec.path.display());
        }
    }
    for spec in &mut specs {
        spec.sparse |= map.drives.iter().any(|drive| drive.sparse && path_of(drive) == spec.path);
    }
    let mut found = join_all(specs.iter().map(|spec| control.identify(spec)))
        .await
        .into_iter()
        .collect::<Result<Vec<_>>>()?;

    // A member that was given may be the one at a remembered path, under another name.
    for drive in map.drives.iter().filter(|drive| !is_found(&found, drive.id)) {
        if specs.iter().all(|spec| spec.path != path_of(drive)) {
            specs.push(remembered(drive));
        }
    }
    for outcome in join_all(specs[given..].iter().map(|spec| control.identify(spec))).await {
        found.push(outcome?);
    }

    let (absent, followed) = whereabouts(&map, &specs, &found);
    let (mut members, mut fresh) = (Vec::new(), Vec::new());
    for (at, (spec, found)) in specs.into_iter().zip(found).enumerate() {
        let expected = absent.contains(&spec.path);
        match found {
            Found::Member(drive) => members.push((control.readmit(&spec, drive)?, spec)),
            Found::Free(opened) if at < given || (expected && opened.is_some()) => {
                match control.check_size(&spec, opened.as_ref()) {
                    Ok(()) => fresh.push((spec, opened, expected)),
                    Err(error) if expected => {
                        lock(&control.strays).push(Stray { path: spec.path, reason: error.message })
                    }
                    Err(error) => return Err(error),
                }
            }
            Found::Free(_) => {}
            Found::Unusable(error) if expected || at >= given => {
                lock(&control.strays).push(Stray { path: spec.path, reason: error.message })
            }
            Found::Unusable(error) => return Err(error),
        }
    }

    // Drives that fail now degrade their pools, and do not stop the node.
    let moved = |map: &mut Map| {
        members.iter().for_each(|(id, spec)| seen_at(map, *id, spec));
        for drive in &mut map.drives {
            drive.path = followed.get(&drive.id).unwrap_or(&drive.path).clone();
        }
        Ok(())
    };
    if let Err(error) = control.change_map(moved).await {
        tracing::warn!("the map could not be brought up to date: {error}");
    }
    let mut prepared = Vec::new();
    for (spec, opened, expected) in fresh {
        prepared.push((spec.path.clone(), expected, control.prepare(spec, opened, progress.clone()).await));
        if let Some((_, false, Err(error))) = prepared.last() {
            return Err(error.clone());
        }
    }
    for (path, expected, prepared) in prepared {
        match async { control.enlist(prepared?, None).await }.await {
            Err(error) if expected => lock(&control.strays).push(Stray { path, reason: error.message }),
            outcome => drop(outcome?),
        }
    }
    Ok(())
}
