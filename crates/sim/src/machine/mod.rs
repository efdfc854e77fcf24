//! A simulated machine: disks at paths, a clock, and a process that can die at any I/O.
//!
//! Invariant: only the disks outlive a process. A crash drops the process with all its tasks.

mod device;
mod objects;
mod platform;
mod platter;
mod secret;

pub use device::{Ailment, Damage};
pub use objects::OUTAGE;
pub use platform::clients;

use crate::trace::{Trace, Verbosity};
use crate::{Dice, lock};
use device::{Device, Spell};
use platter::Platter;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::Instant;

/// Names a disk wherever it is plugged in, and whatever it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskId(usize);

impl fmt::Display for DiskId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "disk {}", self.0)
    }
}

/// What becomes of the writes that a process leaves unfinished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// They may be readable, and are not durable until a flush.
    Kill,
    /// Each of their sectors is old, new or garbage.
    PowerCut,
}

struct Hardware {
    dice: Dice,
    trace: Trace,
    devices: Vec<Device>,
    paths: BTreeMap<PathBuf, DiskId>,
    /// The others are flash.
    spinning: Vec<DiskId>,
    yard: objects::Yard,
    /// How long earlier processes ran, and when this one started.
    clock: (Duration, Option<Instant>),
    /// What its wall clock is off by.
    skew_seconds: i64,
    secrets: varve_node::Secrets,
    ios: u64,
    fatal_io: Option<u64>,
    crashed: bool,
    crash: Arc<Notify>,
}

impl Hardware {
    fn now(&self) -> Duration {
        self.clock.0 + self.clock.1.map_or(Duration::ZERO, |started| started.elapsed())
    }

    fn count_io(&mut self) {
        self.ios += 1;
        if self.fatal_io == Some(self.ios) {
            self.crash();
        }
    }

    fn crash(&mut self) {
        self.crashed = true;
        self.crash.notify_one();
    }
}

#[derive(Clone)]
pub struct Machine(Arc<Mutex<Hardware>>);

impl Machine {
    pub fn new(seed: u64, verbosity: Verbosity) -> Self {
        Self::with(Dice::new(seed, 1), Trace::new(verbosity), None)
    }

    /// A machine of a cluster counts its time from when that `began`.
    pub(crate) fn with(dice: Dice, trace: Trace, began: Option<Instant>) -> Self {
        Self(Arc::new(Mutex::new(Hardware {
            dice,
            trace,
            devices: Vec::new(),
            paths: BTreeMap::new(),
            spinning: Vec::new(),
            yard: objects::Yard::default(),
            clock: (Duration::ZERO, began),
            skew_seconds: 0,
            secrets: Default::default(),
            ios: 0,
            fatal_io: None,
            crashed: false,
            crash: Arc::default(),
        })))
    }

    fn hardware(&self) -> MutexGuard<'_, Hardware> {
        lock(&self.0)
    }

    fn device<T>(&self, disk: DiskId, act: impl FnOnce(&mut Device, Duration, &Dice) -> T) -> T {
        let hardware = &mut *self.hardware();
        let now = hardware.now();
        act(&mut hardware.devices[disk.0], now, &hardware.dice)
    }

    /// Runs one process, in a runtime of its own, until `main` returns, or to `None` if it crashes first.
    pub fn run<T>(&self, ending: Ending, main: impl Future<Output = T>) -> Option<T> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true);
        let runtime = builder.build_local(Default::default()).expect("it needs nothing of the system");
        let outcome = runtime.block_on(async {
            let crash = self.begin_process();
            self.hardware().clock.1 = Some(Instant::now());
            let outcome = tokio::select! {
                biased;
                value = main => Some(value),
                () = crash.notified() => None,
            };
            let hardware = &mut *self.hardware();
            hardware.clock = (hardware.now(), None);
            outcome
        });
        drop(runtime);
        self.end_process(ending);
        outcome
    }

    /// Returns the signal of its crash.
    pub(crate) fn begin_process(&self) -> Arc<Notify> {
        let crash = Arc::new(Notify::new());
        self.hardware().crash = crash.clone();
        crash
    }

    /// Its tasks have been dropped.
    pub(crate) fn end_process(&self, ending: Ending) {
        let hardware = &mut *self.hardware();
        (hardware.crashed, hardware.fatal_io) = (false, None);
        for device in &mut hardware.devices {
            device.holder = Weak::new();
            hardware.trace.count("writes cut off", device.platter.unfinished.len() as u64);
            match ending {
                Ending::Kill => device.platter.kill(&hardware.dice),
                Ending::PowerCut => device.platter.cut_power(&hardware.dice),
            }
        }
    }

    /// The process dies as it begins the last of this many I/Os.
    pub fn crash_after(&self, ios: u64) {
        let mut hardware = self.hardware();
        hardware.fatal_io = Some(hardware.ios + ios);
    }

    pub fn call_off_crash(&self) {
        self.hardware().fatal_io = None;
    }

    pub async fn crash<T>(&self) -> T {
        self.hardware().crash();
        std::future::pending().await
    }

    pub fn now(&self) -> Duration {
        self.hardware().now()
    }

    pub fn skew_wall_clock(&self, seconds: i64) {
        self.hardware().skew_seconds = seconds;
    }

    pub fn ios(&self) -> u64 {
        self.hardware().ios
    }

    /// A blank disk that is not plugged in.
    pub fn new_disk(&self, size_bytes: u64, read_alignment: usize) -> DiskId {
        let hardware = &mut *self.hardware();
        hardware.devices.push(Device {
            platter: Platter::new(size_bytes),
            read_alignment,
            spells: Vec::new(),
            holder: Weak::new(),
            latency_ms: hardware.dice.one_of(&[1, 1, 2, 6]),
        });
        DiskId(hardware.devices.len() - 1)
    }

    /// Takes the place of whatever was at `path`.
    pub fn plug(&self, path: &Path, disk: DiskId) {
        self.hardware().paths.insert(path.to_owned(), disk);
    }

    pub fn unplug(&self, path: &Path) -> Option<DiskId> {
        self.hardware().paths.remove(path)
    }

    pub fn at(&self, path: &Path) -> Option<DiskId> {
        self.hardware().paths.get(path).copied()
    }

    pub fn plugged(&self) -> BTreeMap<PathBuf, DiskId> {
        self.hardware().paths.clone()
    }

    pub fn is_held(&self, disk: DiskId) -> bool {
        self.device(disk, |device, _, _| device.holder.strong_count() > 0)
    }

    /// Gives it the class `hdd`. It is no slower for that.
    pub fn set_spinning(&self, disk: DiskId) {
        self.hardware().spinning.push(disk);
    }

    /// The ailment strikes `percent` of the I/O that it applies to.
    pub fn afflict(&self, disk: DiskId, ailment: Ailment, percent: usize, lasting: Duration) {
        self.device(disk, |device, now, _| {
            device.spells.push(Spell { ailment, percent, until: now + lasting })
        });
    }

    /// Ends the disk's ailments, but not the stalls under way. Its unreadable sectors come back as
    /// they were, or `garbled`.
    pub fn cure(&self, disk: DiskId, garbled: bool) {
        self.device(disk, |device, _, dice| {
            device.spells.clear();
            for sector in std::mem::take(&mut device.platter.unreadable).into_iter().filter(|_| garbled) {
                device.damage(Damage::Garbage, sector, dice);
            }
        });
    }

    /// Harms up to `count` of the sectors that hold something, or of the `recent` ones.
    pub fn damage(&self, disk: DiskId, damage: Damage, count: usize, recent: bool) {
        self.device(disk, |device, _, dice| {
            let sectors = if recent { device.platter.recent() } else { device.platter.written() };
            for _ in 0..count.min(2 * sectors.len()) {
                device.damage(damage, dice.one_of(&sectors), dice);
            }
        });
    }

    /// Changes each sector that holds `needle`, given where in it that lies. Returns how many did.
    pub fn edit(&self, disk: DiskId, needle: &[u8], change: impl Fn(&mut [u8], usize)) -> usize {
        self.device(disk, |Device { platter, .. }, _, _| {
            let find = |sector| {
                Some((sector, platter.get(sector)?.windows(needle.len()).position(|part| part == needle)?))
            };
            let found: Vec<_> = platter.written().into_iter().filter_map(find).collect();
            found.iter().for_each(|&(sector, at)| platter.edit(sector, |bytes| change(bytes, at)));
            found.len()
        })
    }

    pub(crate) fn say(&self, level: Verbosity, text: &str) {
        let hardware = self.hardware();
        hardware.trace.say(hardware.now(), level, text);
    }

    pub(crate) fn count(&self, path: &'static str, count: u64) {
        self.hardware().trace.count(path, count);
    }

    pub(crate) fn trace(&self) -> Trace {
        self.hardware().trace.clone()
    }
}
