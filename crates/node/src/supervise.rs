//! Watches drives and stores, and changes the map to match. The stores do the repairs themselves.

use crate::control::{Control, lock};
use crate::intake::{Found, remembered};
use crate::pools::fit_automatic;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::Instant;
use varve_client::Client;
use varve_cluster::{DriveId, Map};
use varve_io::Result;

const TICK: Duration = Duration::from_millis(500);
/// A drive that is down for this long is marked out, and its data is rebuilt elsewhere.
const GRACE: Duration = Duration::from_secs(10);
/// A drive that keeps failing is tried less and less often, down to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Missing drives and offline stores are looked for this often, at first.
const SEARCH_PAUSE: Duration = Duration::from_secs(5);
/// How often a working drive is checked. No less than a stall takes, so checks never pile up.
const PULSE: Duration = varve_drive::STALL_AFTER;
/// This many damaged pieces on one drive suggest more, and start a scrub.
const SUSPICIOUS_READS: u64 = 3;

struct Watch {
    down_since: Option<Instant>,
    last_down: Instant,
    /// When to try it again, and how long to wait after that.
    next_try: Instant,
    pause: Duration,
    bad_reads: u64,
}

struct Supervisor {
    control: Arc<Control>,
    watches: BTreeMap<DriveId, Watch>,
    /// The shelf's version when the map was last noted on all drives.
    version: Option<u64>,
    next_opening: Instant,
    opening_pause: Duration,
}

pub async fn supervise(control: Arc<Control>) {
    let next_opening = Instant::now() + SEARCH_PAUSE;
    let mut supervisor = Supervisor {
        control,
        watches: BTreeMap::new(),
        version: None,
        next_opening,
        opening_pause: SEARCH_PAUSE,
    };
    // Drives are probed apart from the rest: a change that waits for a drive may hold the turn.
    let mut tending: Option<tokio::task::JoinHandle<bool>> = None;
    loop {
        supervisor.watch_drives();
        match tending.take_if(|tending| tending.is_finished()) {
            Some(done) => {
                supervisor.version = supervisor
                    .version
                    .filter(|_| matches!(futures_util::FutureExt::now_or_never(done), Some(Ok(true))))
            }
            None if tending.is_none() => tending = Some(tokio::task::spawn_local(supervisor.plan())),
            None => {}
        }
        tokio::time::sleep(TICK / 2).await;
    }
}

impl Supervisor {
    fn watch_drives(&mut self) {
        let (inventory, now) = (self.control.shelf.inventory(), Instant::now());
        let starving = inventory.map.pools.iter().any(|pool| inventory.domains_up(pool) < pool.min);
        self.watches.retain(|id, _| inventory.map.drive(*id).is_some());
        for record in &inventory.map.drives {
            let id = DriveId(record.id);
            let new = || Watch { down_since: None, last_down: now, next_try: now, pause: TICK, bad_reads: 0 };
            let watch = self.watches.entry(id).or_insert_with(new);
            if let Some(drive) = inventory.up(id) {
                watch.down_since = None;
                watch.pause = if watch.last_down.elapsed() > LONGEST_PAUSE { TICK } else { watch.pause };
                if now >= watch.next_try {
                    watch.next_try = now + PULSE;
                    let drive = drive.clone();
                    tokio::task::spawn_local(async move { drive.feel_pulse().await });
                }
                if drive.take_suspicion() {
                    self.control.scrubber.request();
                }
                let bad_reads = drive.usage.bad_reads.load(Ordering::Relaxed);
                if self.control.scrubber.is_busy() {
                    watch.bad_reads = bad_reads;
                } else if bad_reads >= watch.bad_reads + SUSPICIOUS_READS {
                    self.control.scrubber.request();
                }
                continue;
            }
            watch.last_down = now;
            if watch.down_since.is_none() {
                (watch.down_since, watch.next_try) = (Some(now), now + watch.pause);
            }
            if now < watch.next_try && !(starving && inventory.drives.contains_key(&id)) {
                continue;
            }
            watch.pause = (watch.pause * 2).min(LONGEST_PAUSE);
            watch.next_try = now + watch.pause;
            let (control, drive, spec) =
                (self.control.clone(), inventory.drives.get(&id).cloned(), remembered(record));
            if let Some(drive) = drive {
                tokio::task::spawn_local(async move { drop(drive.refresh().await) });
                continue;
            }
            watch.next_try = now + SEARCH_PAUSE;
            if inventory
                .map
                .drives
                .iter()
                .any(|other| other.path == record.path && inventory.drives.contains_key(&DriveId(other.id)))
            {
                continue;
            }
            tokio::task::spawn_local(async move {
                if let Ok(Found::Member(drive)) = control.identify(&spec).await
                    && control.map().drive(drive.label().id()).is_some()
                    && let Ok(id) = control.readmit(&spec, drive)
                {
                    tracing::info!("{id} is back");
                }
            });
        }
    }

    /// The changes that need the turn. The future says whether they all went well.
    fn plan(&mut self) -> impl Future<Output = bool> + use<> {
        let (control, now) = (self.control.clone(), Instant::now());
        let overdue = |watch: &Watch| watch.down_since.is_some_and(|since| since.elapsed() >= GRACE);
        let out: Vec<_> =
            self.watches.iter().filter(|(_, watch)| overdue(watch)).map(|(id, _)| *id).collect();
        let version = control.shelf.inventory().version();
        let changed = self.version.replace(version) != Some(version);
        let reopen = changed || now >= self.next_opening;
        if reopen {
            let failing = !changed && !lock(&control.offline).is_empty();
            self.opening_pause =
                if failing { (self.opening_pause * 2).min(LONGEST_PAUSE) } else { SEARCH_PAUSE };
            self.next_opening = now + self.opening_pause;
        }
        async move {
            control.tend(&out, changed, reopen).await.inspect_err(|error| tracing::warn!("{error}")).is_ok()
        }
    }
}

impl Control {
    async fn tend(&self, out: &[DriveId], changed: bool, reopen: bool) -> Result<()> {
        let _turn = self.turn.lock().await;
        let inventory = self.shelf.inventory();
        let mark = |map: &mut Map| {
            for drive in &mut map.drives {
                drive.out = !inventory.is_up(drive) && (drive.out || out.contains(&DriveId(drive.id)));
            }
            fit_automatic(map, |drive| inventory.is_up(drive));
            Ok(())
        };
        let mut marked = inventory.map.clone();
        mark(&mut marked)?;
        if (changed || marked != inventory.map) && inventory.up_drives().next().is_some() {
            self.change_map(mark).await?;
            self.purge_retired().await?;
        }
        if reopen {
            for (store, core) in self.cores.routes() {
                if let Err(error) = self
                    .cores
                    .run(core, move |client: Client| async move { client.owned(store)?.check() })
                    .await
                {
                    self.close_store(store).await;
                    self.set_offline(store, error.message);
                }
            }
            self.open_stores().await?;
        }
        self.remove_drained().await
    }
}
