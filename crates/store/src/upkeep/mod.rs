//! The one task that changes a store's tree: checkpoints, merges, cleaning and repair.
//!
//! Each step works on a copy of the tree, and either installs it whole or drops it. Nothing that a
//! step does is journalled: it takes effect for good with the next published root, and only then
//! are the segments that it emptied deleted.

mod checkpoint;
mod clean;
mod detour;
mod errand;
mod filler;
mod liveness;
mod merge;
mod meta;
mod packer;
mod pressure;
mod recount;
mod repair;
mod rows;
mod schedule;
mod sweep;
mod victims;

pub use merge::Cursor;
pub use schedule::REST_FACTOR;

use crate::manifest::Cut;
use crate::owner::Owner;
use crate::tree::Tree;
use schedule::{Job, Schedule};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::{Instant, timeout};
use varve_io::{ErrorKind, Result, breathe};
use varve_pool::Layout;

const TICK: Duration = Duration::from_millis(250);
/// The tick while deletions wait for readers, or writers for space.
const SHORT_TICK: Duration = Duration::from_millis(5);

/// What upkeep shares with the rest of the store.
#[derive(Default)]
pub struct Desk {
    pub wake: Notify,
    /// This epoch has published a root, so the takeover is complete.
    pub settled: Cell<bool>,
    pub sweep_wanted: Cell<bool>,
    /// The last checkpoint needed metadata that is damaged on every copy.
    crippled: Cell<bool>,
    /// Ceph or the cold tier may hold objects that nothing names.
    litter: Cell<bool>,
    /// An errand is under way, or what one did is not published and tidied up yet.
    pub unsettled_cold: Cell<bool>,
    /// The pool's version when the record was last noted on the drives.
    pub noted_version: Cell<Option<u64>>,
    /// The published layouts of segments that have been repaired since.
    pub superseded: RefCell<Vec<Layout>>,
    /// Segments that could not be read. They are left alone for a while.
    pub skipped: RefCell<BTreeSet<u64>>,
    /// Requests for a checkpoint are numbered. These are the last made, the last that a checkpoint
    /// has met, and the last after which no urgent repair was left.
    asked: Cell<u64>,
    checkpointed: Cell<u64>,
    repaired: Cell<u64>,
}

impl Desk {
    fn skip(&self, segment: u64) {
        self.skipped.borrow_mut().insert(segment);
    }
}

impl Owner {
    /// Has all that was committed put in a published checkpoint, and waits for `repairs` if asked.
    /// Returns early if the pool cannot be written, or damage rules a checkpoint out.
    pub async fn ask_upkeep(&self, repairs: bool) -> Result<()> {
        let (desk, request) = (&self.desk, self.desk.asked.get() + 1);
        desk.asked.set(request);
        desk.wake.notify_one();
        let met = if repairs { &desk.repaired } else { &desk.checkpointed };
        self.wait_until(|| met.get() >= request || !self.pool().writable() || desk.crippled.get()).await
    }

    /// Changes whenever a survey could find something new.
    fn basis(&self) -> (u64, u64) {
        (self.pool().version() + self.terms_version.get(), self.media.marks())
    }

    fn awaits_checkpoint(&self) -> bool {
        self.backlog_reaches(1) || self.desk.asked.get() > self.desk.checkpointed.get()
    }

    /// Changes whenever a client reads or writes.
    pub fn activity(&self) -> (u64, u64) {
        (self.fresh.borrow().position.sequence, self.totals.read_bytes.get())
    }
}

pub struct Upkeep {
    owner: Rc<Owner>,
    /// What the installed tree is exact for.
    cut: Cut,
    meta: meta::MetaWriter,
    /// Journal segments that the cut has passed. They leave the record with the next root.
    retiring: BTreeSet<u64>,
    /// Bytes of work done since the last root, or `None` if the tree is published.
    unpublished: Option<u64>,
    /// What published roots have condemned, each with the first view that does not name it.
    condemned: VecDeque<(u64, Vec<Layout>)>,
    /// Merges under way, from the oldest runs to the newest.
    merges: Vec<merge::Merging>,
    row_merges: rows::RowMerges,
    recount: recount::Recount,
    detour: detour::Detour,
    errands: errand::Errands,
    survey: repair::Survey,
    last_serial: u32,
    schedule: Schedule,
    /// The right to hold a step's buffers.
    turn: Option<OwnedSemaphorePermit>,
}

impl Upkeep {
    pub fn new(owner: Rc<Owner>, cut: Cut) -> Self {
        Self {
            meta: meta::MetaWriter::new(owner.clone()),
            owner,
            cut,
            retiring: BTreeSet::new(),
            unpublished: None,
            condemned: VecDeque::new(),
            merges: Vec::new(),
            row_merges: rows::RowMerges::default(),
            recount: recount::Recount::default(),
            detour: detour::Detour::default(),
            errands: errand::Errands::default(),
            survey: repair::Survey::default(),
            last_serial: 0,
            schedule: Schedule::new(),
            turn: None,
        }
    }

    pub async fn run(mut self) {
        let owner = self.owner.clone();
        while owner.check().is_ok() {
            let Some(job) = self.choose() else {
                let hurried = !self.condemned.is_empty() || owner.admission.starved.get() > 0;
                let tick = self.schedule.next_wake(if hurried { SHORT_TICK } else { TICK });
                let _ = timeout(tick, owner.desk.wake.notified()).await;
                continue;
            };
            if !matches!(job, Job::Settle | Job::Survey | Job::Delete | Job::Sweep) {
                self.take_turn().await;
            }
            let (kind, began) = (job.kind(), Instant::now());
            let flushes = matches!(job, Job::Settle | Job::Checkpoint { .. });
            let outcome = self.perform(job).await;
            self.turn = None;
            tracing::debug!("{}: {kind:?} took {:?}", owner.pool().store(), began.elapsed());
            self.schedule.finished(kind, began, outcome.is_ok());
            if flushes {
                owner
                    .desk
                    .crippled
                    .set(outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Damaged));
            }
            match outcome {
                Err(error) if error.kind == ErrorKind::Conflict => return owner.halt_fenced(),
                Err(error) => {
                    tracing::warn!(
                        "{}: {kind:?} failed, and will be tried again: {error}",
                        owner.pool().store()
                    );
                    self.meta.close();
                    owner.desk.sweep_wanted.set(true);
                    owner.desk.litter.update(|litter| litter || owner.shape.get().borrowed);
                }
                Ok(()) => {}
            }
            owner.progress.notify_waiters();
            breathe().await;
        }
    }

    async fn take_turn(&mut self) {
        self.turn = self.owner.resources.steps.clone().acquire_owned().await.ok();
    }

    async fn perform(&mut self, job: Job) -> Result<()> {
        match job {
            Job::Settle => self.settle().await,
            Job::Survey => self.survey().await,
            Job::Checkpoint { seal } => self.checkpoint(seal).await,
            Job::Publish => self.publish().await,
            Job::Delete => self.delete_condemned().await,
            Job::Sweep => self.sweep().await,
            Job::Merge(runs) => self.merge(runs).await,
            Job::MergeRows(runs) => self.merge_rows(runs).await,
            Job::Bury => self.bury().await.inspect_err(|error| self.detour.avoid_dropped(error)),
            Job::Clean(order) | Job::Shift(order) => self.clean(order).await,
            Job::FinishErrand => self.finish_errand().await,
            Job::Compact(victims) | Job::ShiftMeta(victims) => self.compact(&victims).await,
            Job::Repair(number) | Job::Balance(number) => self.repair(number).await,
        }
    }

    fn draft(&self) -> Tree {
        Tree::clone(&self.owner.view().tree)
    }

    /// Makes a step's blobs durable and its tree the present one. `flushed` layers are now in it.
    async fn install(&mut self, mut draft: Tree, work_bytes: u64, flushed: usize) -> Result<()> {
        self.meta.sync(&mut draft).await?;
        draft.count_blobs();
        self.owner.update(|view| {
            view.tree = Rc::new(draft);
            view.layers.drain(..flushed);
        });
        self.owner.count_tree();
        *self.unpublished.get_or_insert(0) += work_bytes;
        Ok(())
    }
}
