//! Decides what upkeep does next. No I/O.
//!
//! The cleaner is lazy, because the longer a segment waits, the less of it is left to copy. It runs
//! when room is short, and takes fuller segments as it gets shorter. An overwritten block is known
//! to be dead only once a merge meets both versions, so merges are also scheduled by what they
//! could free. Work that neither space nor safety calls for yields to clients.

use super::clean::Move;
use super::pressure::Pressure;
use super::{Upkeep, merge};
use crate::index::Run;
use crate::key::BLOCK_BYTES;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::Compression;
use varve_pool::{Outlook, Tier};

/// While clients are active, optional work rests this many times as long as it ran.
pub const REST_FACTOR: u32 = 3;
/// Moving segments costs clients the network and other nodes' time too, so it rests longer, and
/// longer again for each store that does it, up to `MOST_MOVERS`.
const MOVE_REST_FACTOR: u32 = 4;
const MOST_MOVERS: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(10);
/// With no write for this long, the store takes a checkpoint and merges what is worth it.
const QUIET: Duration = Duration::from_secs(2);
/// With no client for this long, it also cleans what is worth it.
const IDLE: Duration = Duration::from_secs(30);
/// When no segment was due to change tiers, the next look is this much later.
const SHIFT_PAUSE: Duration = Duration::from_secs(2);
/// The cold tier is cleaned only where half is dead, as that means fetching the rest.
const COLD_DEAD: f64 = 0.5;
/// Metadata is packed when this share is dead, or the next while a merge uses up the last room.
const META_DEAD: f64 = 0.6;
const SCARCE_DEAD: f64 = 0.25;
const SWEEP_EVERY: Duration = Duration::from_secs(600);
/// How long writers wait on the chance that another store frees some space.
const OTHERS_GRACE: Duration = Duration::from_secs(10);

pub enum Job {
    Settle,
    Survey,
    Checkpoint {
        seal: bool,
    },
    Publish,
    Delete,
    Sweep,
    /// Of these runs, or the next step of a merge that is under way.
    Merge(Option<Range<usize>>),
    MergeRows(Option<Range<usize>>),
    /// Frees blocks that a merge has dropped.
    Bury,
    Clean(Move),
    /// A move that gives data its tier and its form.
    Shift(Move),
    /// The same for segments of metadata.
    ShiftMeta(Vec<u64>),
    FinishErrand,
    Compact(Vec<u64>),
    Repair(u64),
    Balance(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Checkpoint,
    Survey,
    Sweep,
    Merge,
    MergeRows,
    Clean,
    Shift,
    Errand,
    Compact,
    Repair,
    Balance,
}

impl Job {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Settle | Self::Checkpoint { .. } | Self::Publish => Kind::Checkpoint,
            Self::Survey => Kind::Survey,
            Self::Delete | Self::Sweep => Kind::Sweep,
            Self::Merge(_) | Self::Bury => Kind::Merge,
            Self::MergeRows(_) => Kind::MergeRows,
            Self::Clean(_) => Kind::Clean,
            Self::Shift(_) | Self::ShiftMeta(_) => Kind::Shift,
            Self::FinishErrand => Kind::Errand,
            Self::Compact(_) => Kind::Compact,
            Self::Repair(_) => Kind::Repair,
            Self::Balance(_) => Kind::Balance,
        }
    }
}

pub struct Schedule {
    /// For kinds that have failed: how often in a row, and when to try again.
    failures: BTreeMap<Kind, (u32, Instant)>,
    move_after: Instant,
    shift_after: Instant,
    errand_after: Instant,
    /// Of the other stores on the same drives.
    others: Outlook,
    activity: (u64, u64),
    last_write: Instant,
    last_client: Instant,
    last_sweep: Instant,
    last_survey: Instant,
    starved_since: Option<Instant>,
    /// The view in which there was last found nothing to do while idle.
    tidy_serial: u64,
    turn: usize,
}

impl Schedule {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            failures: BTreeMap::new(),
            move_after: now,
            shift_after: now,
            errand_after: now,
            others: Outlook::default(),
            activity: (0, 0),
            last_write: now,
            last_client: now,
            last_sweep: now,
            last_survey: now,
            starved_since: None,
            tidy_serial: 0,
            turn: 0,
        }
    }

    fn is_busy(&self) -> bool {
        self.last_client.elapsed() < QUIET
    }

    /// No client has written for a moment.
    fn is_quiet(&self) -> bool {
        self.last_write.elapsed() >= QUIET
    }

    /// No client has come for a while.
    fn is_idle(&self) -> bool {
        self.last_client.elapsed() >= IDLE
    }

    fn cannot_publish(&self) -> bool {
        self.failures.contains_key(&Kind::Checkpoint)
    }

    fn allows(&self, kind: Kind) -> bool {
        self.failures.get(&kind).is_none_or(|(_, again)| Instant::now() >= *again)
    }

    pub fn finished(&mut self, kind: Kind, began: Instant, succeeded: bool) {
        let (now, failures) = (Instant::now(), self.failures.remove(&kind).map_or(0, |(count, _)| count));
        if !succeeded {
            self.failures.insert(kind, (failures + 1, now + Duration::from_millis(20 << failures.min(8))));
        }
        if matches!(kind, Kind::Repair | Kind::Balance | Kind::Shift)
            && succeeded
            && (self.is_busy() || self.others.busy)
        {
            let factor = MOVE_REST_FACTOR * self.others.moving.saturating_add(1).min(MOST_MOVERS);
            self.move_after = now + ((now - began) * factor).min(LONGEST_REST);
        }
    }

    pub fn next_wake(&self, tick: Duration) -> Duration {
        let now = Instant::now();
        let times = self.failures.values().map(|(_, again)| *again).chain([self.move_after]);
        times.filter(|time| *time > now).map(|time| time - now).fold(tick, Duration::min)
    }
}

impl Upkeep {
    pub(super) fn choose(&mut self) -> Option<Job> {
        let owner = self.owner.clone();
        let (now, activity) = (Instant::now(), owner.activity());
        if activity != self.schedule.activity {
            self.schedule.last_client = now;
            self.schedule.last_write =
                if activity.0 == self.schedule.activity.0 { self.schedule.last_write } else { now };
            self.schedule.activity = activity;
        }
        let unwritable = &owner.admission.unwritable_since;
        if !owner.pool().writable() {
            unwritable.set(unwritable.get().or(Some(now)));
            owner.pool().confer(Outlook::default());
            owner.progress.notify_waiters();
            return None;
        }
        unwritable.set(None);
        owner.shape.set(owner.pool().shape());
        owner.hot().set_enabled(owner.shape.get().caches);
        if !owner.desk.settled.get() {
            return self.schedule.allows(Kind::Checkpoint).then_some(Job::Settle);
        }

        let starved = owner.admission.starved.get() > 0;
        let moving = u32::from(!self.survey.urgent.is_empty() || !self.survey.misplaced.is_empty());
        let outlook = Outlook { starved, hopeful: true, busy: self.schedule.is_busy(), moving };
        let others = owner.pool().confer(outlook);
        self.schedule.others = others;
        let desperate = starved || others.starved;
        self.schedule.starved_since = starved.then(|| self.schedule.starved_since.unwrap_or(now));
        self.tend_errands(desperate);
        let may_recount = self.schedule.allows(Kind::Checkpoint) && self.schedule.allows(Kind::Merge);
        let job = self
            .duty()
            .or_else(|| may_recount.then(|| self.recount_due()).flatten())
            .or_else(|| self.work(desperate))
            .or_else(|| self.leftover(desperate));
        let retrying = self.schedule.failures.values().any(|(count, again)| *again > now && *count < 8)
            || self.detour.may_end_soon();
        if desperate && job.is_none() && self.condemned.is_empty() && !retrying {
            let others = owner.pool().confer(Outlook { hopeful: false, ..outlook });
            if self
                .schedule
                .starved_since
                .is_some_and(|since| !others.hopeful || since.elapsed() >= OTHERS_GRACE)
            {
                owner.declare_exhausted();
            }
        }
        job
    }

    /// What comes before all else.
    fn duty(&mut self) -> Option<Job> {
        let (owner, desk) = (&self.owner, &self.owner.desk);
        let view = owner.view();
        if self.can_delete() {
            return Some(Job::Delete);
        }
        if self.errand_has_ended() == Some(true) {
            return Some(Job::FinishErrand);
        }
        if self.schedule.last_sweep.elapsed() >= SWEEP_EVERY {
            self.schedule.last_sweep = Instant::now();
            desk.sweep_wanted.set(true);
            desk.skipped.take();
            self.survey.basis = None;
        }
        // What failed steps leave behind may take the very room that a root needs.
        if desk.sweep_wanted.get() && (self.unpublished.is_none() || self.schedule.cannot_publish()) {
            return Some(Job::Sweep);
        }
        let changed = self.survey.basis != Some(owner.basis());
        let worked_off = self.survey.urgent.is_empty() && self.survey.misplaced.is_empty();
        let again = Duration::from_secs(if self.survey.unfinished { 1 } else { 60 });
        let due = self.schedule.last_survey.elapsed() >= again
            && (self.survey.unfinished || view.serial != self.survey.view_serial);
        let resting = self.survey.basis.is_some_and(|(version, _)| version == owner.basis().0)
            && self.survey.rests_until.is_some_and(|until| Instant::now() < until);
        if (changed || (worked_off && due)) && !resting {
            self.schedule.last_survey = Instant::now();
            return Some(Job::Survey);
        }
        if self.schedule.allows(Kind::Checkpoint) {
            let seal = self.survey.seal_wanted || desk.asked.get() > desk.checkpointed.get();
            if seal || owner.backlog_reaches(1) {
                return Some(Job::Checkpoint { seal });
            }
            // A root costs a manifest, so enough work must have been done to be worth one.
            let is_worthwhile = |bytes| bytes >= 16 * u64::from(view.tree.manifest.bytes) || self.is_scarce();
            if self.unpublished.is_some_and(is_worthwhile) {
                return Some(Job::Publish);
            }
        }
        if self.survey.urgent.is_empty()
            && !changed
            && self.unpublished.is_none()
            && desk.repaired.get() < desk.checkpointed.get()
        {
            desk.repaired.set(desk.checkpointed.get());
            owner.progress.notify_waiters();
        }
        None
    }

    fn tend_errands(&mut self, desperate: bool) {
        let shape = self.owner.shape.get();
        if (shape.borrowed || shape.form(Tier::Cold).open) && self.tend_listing() {
            self.owner.desk.sweep_wanted.set(true);
        }
        if desperate && !self.condemned.is_empty() && self.errand_has_ended() == Some(false) {
            self.drop_errand();
        }
        if self.errand_has_ended().is_none() && self.unpublished.is_none() && self.condemned.is_empty() {
            self.owner.desk.unsettled_cold.set(false);
        }
        let may_begin =
            self.errand_has_ended().is_none() && self.condemned.is_empty() && self.merges.is_empty();
        if may_begin
            && shape.form(Tier::Cold).open
            && self.schedule.allows(Kind::Errand)
            && Instant::now() >= self.schedule.errand_after
        {
            let shift = |to| self.to_shift(to, true, self.schedule.is_quiet(), self.schedule.is_idle());
            match shift(Tier::Capacity)
                .or_else(|| shift(Tier::Cold))
                .or_else(|| self.to_clean(Tier::Cold, Tier::Cold, COLD_DEAD))
            {
                Some(order) => self.begin_errand(order),
                None => self.schedule.errand_after = Instant::now() + self.shift_pause(),
            }
        }
    }

    /// A look at every segment takes a large store some time.
    fn shift_pause(&self) -> Duration {
        SHIFT_PAUSE + Duration::from_micros(100) * self.owner.view().tree.segments.len() as u32
    }

    fn shift_due(&mut self) -> Option<Job> {
        let compresses = self.owner.terms.get().compression != Compression::Off;
        let is_plain = !self.owner.shape.get().is_tiered() && !self.survey.astray && !compresses;
        // A merge may be about to show that the data is dead.
        if is_plain || !self.merges.is_empty() || Instant::now() < self.schedule.shift_after {
            return None;
        }
        let shift = |to| self.to_shift(to, false, self.schedule.is_quiet(), self.schedule.is_idle());
        let job = shift(Tier::Capacity)
            .map(Job::Shift)
            .or_else(|| shift(Tier::Log).map(|order| Job::ShiftMeta(order.victims)));
        if job.is_none() {
            self.schedule.shift_after = Instant::now() + self.shift_pause();
        }
        job
    }

    /// Merging, cleaning and repair take turns, so that none can starve another.
    fn work(&mut self, desperate: bool) -> Option<Job> {
        // Steps free nothing until a root is published, and would only use up the room for one.
        if self.schedule.cannot_publish() && self.unpublished.is_some() && !self.owner.desk.crippled.get() {
            return None;
        }
        let pressures = self.pressures(desperate);
        let rested = Instant::now() >= self.schedule.move_after;
        let width = self.owner.shape.get().form(Tier::Log).protection.width;
        let kinds = [
            Kind::Merge,
            Kind::MergeRows,
            Kind::Clean,
            Kind::Compact,
            Kind::Repair,
            Kind::Balance,
            Kind::Shift,
        ];
        for _ in kinds {
            self.schedule.turn = (self.schedule.turn + 1) % kinds.len();
            let job = match kinds[self.schedule.turn] {
                kind if !self.schedule.allows(kind) => None,
                Kind::Merge => self.merge_due(pressures.first()),
                Kind::MergeRows => self
                    .row_merges
                    .due(&self.owner.view().tree, desperate || self.schedule.is_quiet())
                    .map(Job::MergeRows),
                Kind::Clean => pressures.iter().find_map(|pressure| self.relief(pressure)).map(Job::Clean),
                Kind::Compact if self.owner.view().serial != self.schedule.tidy_serial => {
                    let is_pressed = !self.merges.is_empty() && self.is_scarce();
                    self.to_compact(if is_pressed { SCARCE_DEAD } else { META_DEAD }).map(Job::Compact)
                }
                Kind::Repair if rested || desperate || self.survey.is_dire(width) => {
                    self.survey.urgent.pop_front().map(Job::Repair)
                }
                Kind::Balance if rested && self.survey.urgent.is_empty() => {
                    self.survey.misplaced.pop_front().map(Job::Balance)
                }
                Kind::Shift if rested && self.survey.urgent.is_empty() => self.shift_due(),
                _ => None,
            };
            if job.is_some() {
                return job;
            }
        }
        None
    }

    fn merge_due(&self, pressure: Option<&Pressure>) -> Option<Job> {
        let tree = self.owner.view().tree.clone();
        if !tree.dropped.is_empty() && !self.detour.dropped() {
            return Some(Job::Bury);
        }
        let free = self.merges.last().map_or(0, |merging| merging.0.end).max(self.detour.runs());
        if free == 0 {
            // A full merge rewrites the index, so it must stand to free many times as much.
            let index_bytes = tree.index_bytes();
            let worth_bytes = match pressure {
                _ if self.schedule.is_quiet() => index_bytes / 16,
                Some(pressure) => (8 * index_bytes).max(pressure.slack_bytes / 16),
                None => 64 * index_bytes,
            };
            if tree.debt_blocks() * BLOCK_BYTES as u64 > worth_bytes {
                return Some(Job::Merge(Some(0..tree.runs.len())));
            }
        }
        let runs = merge::like_sized(&tree.runs, free, Run::bytes);
        (runs.is_some() || !self.merges.is_empty()).then_some(Job::Merge(runs))
    }

    /// What is done when there is nothing else, or when nothing else would free space.
    fn leftover(&mut self, desperate: bool) -> Option<Job> {
        let (owner, schedule) = (&self.owner, &self.schedule);
        let view = owner.view();
        let idle = schedule.is_idle();
        if schedule.allows(Kind::Checkpoint) {
            if self.unpublished.is_some() {
                return Some(Job::Publish);
            }
            let used = owner.journal.used.borrow();
            let long = used.values().any(|used| used.length_bytes >= owner.shape.get().segment_bytes / 8);
            let fresh = owner.fresh.borrow().journal_bytes > 0 || used.values().any(|used| used.sealed);
            let seal = long && (desperate || idle);
            if seal || (fresh && (desperate || schedule.is_quiet())) {
                return Some(Job::Checkpoint { seal });
            }
        }
        if desperate
            && self.merges.is_empty()
            && self.detour.runs() == 0
            && view.tree.debt_blocks() > 0
            && schedule.allows(Kind::Merge)
        {
            return Some(Job::Merge(Some(0..view.tree.runs.len())));
        }
        if idle && view.serial != schedule.tidy_serial && schedule.allows(Kind::Clean) {
            if let Some(order) = self.tidying() {
                return Some(Job::Clean(order));
            }
            self.schedule.tidy_serial = view.serial;
        }
        None
    }
}
