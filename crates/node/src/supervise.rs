//! Watches drives and stores. The controller changes the map to match, and the stores do the
//! repairs themselves.

use crate::control::Control;
use crate::intake::{Found, remembered};
use crate::pools::fit_automatic;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::{DriveId, DriveRecord, Flash, Map, NodeId};
use varve_io::Result;
use varve_pool::Rule;

const TICK: Duration = Duration::from_millis(500);
/// A drive that is down for this long is marked out, and its data is rebuilt elsewhere.
const GRACE: Duration = Duration::from_secs(10);
/// The same for all the drives of a node that does not answer, unless the map says otherwise.
const NODE_GRACE_SECONDS: u64 = 60;
/// A drive that keeps failing is tried less and less often, down to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Missing drives are looked for this often.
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
    next_check: Instant,
}

pub fn node_grace(map: &Map) -> Duration {
    Duration::from_secs(map.grace_seconds.unwrap_or(NODE_GRACE_SECONDS))
}

pub async fn supervise(control: Arc<Control>) {
    let mut supervisor =
        Supervisor { control, watches: BTreeMap::new(), version: None, next_check: Instant::now() };
    // Drives are probed apart from the rest: a change that waits for a drive may hold the turn.
    let mut tending: Option<tokio::task::JoinHandle<bool>> = None;
    loop {
        supervisor.watch_drives();
        if Instant::now() >= supervisor.next_check {
            supervisor.next_check = Instant::now() + 2 * TICK;
            supervisor.control.shelf.compare_drives();
            for store in supervisor.control.cores.routes().into_keys() {
                supervisor.control.keep_if_open(store).await;
            }
        }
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
        let logs = inventory.map.pools.iter().map(|pool| inventory.tiers(pool, Flash::Auto).log);
        let starving: Vec<_> = logs.filter(|log| inventory.domains_up(log) < log.min).collect();
        self.watches.retain(|id, _| inventory.map.drive(*id).is_some());
        for record in &inventory.map.drives {
            let id = DriveId(record.id);
            let new = || Watch { down_since: None, last_down: now, next_try: now, pause: TICK, bad_reads: 0 };
            let watch = self.watches.entry(id).or_insert_with(new);
            if record.host != self.control.this().0 {
                watch.down_since = watch.down_since.or(Some(now)).filter(|_| !inventory.works(id));
                continue;
            }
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
            // A drive that keeps failing is hurried back only if this node's drives would let some pool take writes.
            let would_save = |log: &Rule| {
                let hoped = |drive: &DriveRecord| {
                    log.admits(drive)
                        && (inventory.is_up(drive) || inventory.drives.contains_key(&DriveId(drive.id)))
                };
                log.admits(record) && inventory.map.domains(log.level, hoped) >= log.min
            };
            if now < watch.next_try
                && !(inventory.drives.contains_key(&id) && starving.iter().any(would_save))
            {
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
                    && control
                        .map()
                        .drive(drive.label().id())
                        .is_some_and(|member| member.host == control.this().0)
                    && let Ok(id) = control.readmit(&spec, drive)
                {
                    tracing::info!("{id} is back");
                }
            });
        }
    }

    /// The changes that need the turn. The future says whether they all went well.
    fn plan(&mut self) -> impl Future<Output = bool> + use<> {
        let (control, inventory) = (self.control.clone(), self.control.shelf.inventory());
        let overdue = |(id, watch): &(&DriveId, &Watch)| {
            let host = NodeId(inventory.map.drive(**id).map_or(0, |drive| drive.host));
            let answers = host == control.this() || inventory.reached.contains(&host);
            let spared = !answers && inventory.map.node(host).is_some_and(|node| node.maintenance);
            let grace = if answers { GRACE } else { node_grace(&inventory.map) };
            !spared && watch.down_since.is_some_and(|since| since.elapsed() >= grace)
        };
        let out: Vec<_> = self.watches.iter().filter(overdue).map(|(id, _)| *id).collect();
        let changed = self.version.replace(inventory.version()) != Some(inventory.version());
        async move {
            let quietly = control.seen().state_trouble.is_some();
            let warn = |error: &varve_io::Error| {
                if !quietly {
                    tracing::warn!("{error}")
                }
            };
            control.tend(&out, changed).await.inspect_err(warn).is_ok()
        }
    }
}

impl Control {
    async fn tend(&self, out: &[DriveId], changed: bool) -> Result<()> {
        let _turn = self.turn.lock().await;
        if changed {
            self.note_map().await;
            self.purge_retired().await?;
        }
        if !self.controls() {
            return Ok(());
        }
        let inventory = self.shelf.inventory();
        let mark = |map: &mut Map| {
            for drive in &mut map.drives {
                let overdue = out.binary_search(&DriveId(drive.id)).is_ok();
                drive.out = !inventory.is_up(drive) && (drive.out || overdue);
            }
            fit_automatic(map, |drive| inventory.is_up(drive));
            Ok(())
        };
        let mut marked = Map::clone(&inventory.map);
        mark(&mut marked)?;
        if (changed || marked != *inventory.map) && marked.drives.iter().any(|drive| inventory.is_up(drive)) {
            self.change_map(mark).await?;
        }
        self.remove_drained().await?;
        self.remove_drained_nodes().await
    }
}
