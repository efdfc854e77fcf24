//! All that a node asks of its machine. The simulator gives it another.

use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use varve_cluster::DriveClass;
use varve_io::{Disk, FileDisk, LocalFuture, Main, ModelledDisk, Progress, Result, error, fail};
use varve_pool::Backends;

pub const DEFAULT_DRIVE_BYTES: u64 = 4 << 30;
/// A variable for benchmarks. The drives that it lists are slowed to the pace of a disk.
const MODELLED_DISKS: &str = "VARVE_MODELLED_DISKS";
/// A variable for tests, which cannot wait days for a bucket's lifecycle rules.
const LIFECYCLE_DAY: &str = "VARVE_LIFECYCLE_DAY_SECONDS";
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DriveSpec {
    pub path: PathBuf,
    /// For a file that does not exist yet. 4 GiB if not given.
    pub size_bytes: Option<u64>,
    /// If not given, the kernel is asked.
    pub class: Option<DriveClass>,
    /// Take it although it holds something else. A drive in service is never wiped.
    pub wipe: bool,
    /// For a file: do not allocate it ahead, and give freed space back to its file system.
    pub sparse: bool,
}

type Prepare = Box<dyn FnOnce(Progress) -> LocalFuture<'static, Result<()>>>;

pub struct Opened {
    /// Locked against a second opening for as long as this is held.
    pub disk: Arc<dyn Disk>,
    pub class: DriveClass,
    /// Readies it to be a new drive. This may take minutes, and may destroy what it holds.
    pub prepare: Prepare,
}

pub trait Platform: Send + Sync {
    /// Runs `main` on a new core.
    fn start_core(&self, index: usize, main: Main) -> Result<()>;

    /// Fails with `NotFound` if nothing is at the path and `create` is not set, and with `Conflict`
    /// if the disk is open already.
    fn open_disk(&self, spec: DriveSpec, create: bool) -> LocalFuture<'static, Result<Opened>>;

    fn least_drive_bytes(&self) -> u64;

    fn backends(&self) -> Arc<dyn Backends>;

    fn random(&self) -> u64;

    /// It decides when data changes tiers, and when objects expire. No safety rule rests on it.
    fn unix_seconds(&self) -> u64;

    /// For the times of objects.
    fn unix_ms(&self) -> u64 {
        self.unix_seconds().saturating_mul(1000)
    }

    /// How long a day of a bucket's lifecycle rules is.
    fn lifecycle_day(&self) -> Duration {
        DAY
    }
}

pub fn lifecycle_day() -> Result<Duration> {
    let Some(text) = std::env::var_os(LIFECYCLE_DAY).filter(|text| !text.is_empty()) else { return Ok(DAY) };
    let day = text.to_str().and_then(|text| text.parse().ok()).map(Duration::from_secs);
    day.filter(|day| !day.is_zero() && *day <= DAY)
        .ok_or_else(|| error!(Invalid, "{LIFECYCLE_DAY} must be a whole number from 1 to {}", DAY.as_secs()))
}

pub struct Machine;

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| error!(Unavailable, "the node is stopping"))?
}

impl Platform for Machine {
    fn start_core(&self, index: usize, main: Main) -> Result<()> {
        let started = varve_io::start_core(format!("core-{index}"), main);
        started.map(drop).map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))
    }

    fn open_disk(&self, spec: DriveSpec, create: bool) -> LocalFuture<'static, Result<Opened>> {
        Box::pin(async move {
            let DriveSpec { path, size_bytes, sparse, .. } = spec;
            let at = path.clone();
            let open = move || {
                if create && at.starts_with("/dev") && !at.starts_with("/dev/shm") {
                    fail!(NotFound, "{}: no such device", at.display());
                }
                if create {
                    FileDisk::create(&at, size_bytes.unwrap_or(DEFAULT_DRIVE_BYTES))?;
                }
                let disk = FileDisk::open(&at, sparse)?;
                let class = if disk.rotational() { DriveClass::Hdd } else { DriveClass::Ssd };
                Ok((Arc::new(disk), class))
            };
            let (disk, class) = blocking(open).await?;
            let file = disk.clone();
            let modelled = std::env::var_os(MODELLED_DISKS).unwrap_or_default();
            let disk: Arc<dyn Disk> = match std::env::split_paths(&modelled).any(|listed| listed == path) {
                true => Arc::new(ModelledDisk::new(disk)),
                false => disk,
            };
            let zero = move |progress| {
                // A file that was made for this and cannot be used is not left behind.
                file.zero_ahead(&path, &progress)
                    .inspect_err(|_| drop(create.then(|| std::fs::remove_file(&path))))
            };
            Ok(Opened {
                disk,
                class,
                prepare: Box::new(move |progress| Box::pin(blocking(move || zero(progress)))),
            })
        })
    }

    fn least_drive_bytes(&self) -> u64 {
        64 << 20
    }

    fn backends(&self) -> Arc<dyn Backends> {
        Arc::new(varve_outside::Outside)
    }

    fn random(&self) -> u64 {
        varve_io::entropy()
    }

    fn unix_seconds(&self) -> u64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
    }

    fn unix_ms(&self) -> u64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
    }

    fn lifecycle_day(&self) -> Duration {
        lifecycle_day().unwrap_or(DAY)
    }
}
