//! Decides when a transaction may join the journal's queue.
//!
//! Invariants: what is queued, unflushed or unmerged stays bounded. A transaction gets a no-space
//! error only after upkeep has found, since it arrived, that nothing more can be freed.

use crate::media::PATIENCE;
use crate::owner::{Owner, add};
use crate::quota::Verdict;
use crate::transaction::Transaction;
use std::cell::Cell;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use varve_io::{Result, SECTOR_BYTES, fail};
use varve_pool::{Reserve, Tier};

const QUEUE_BYTES: u64 = 8 << 20;
/// Only merges that keep failing let this many runs pile up.
const RUNS: usize = 64;
/// How long a transaction waits while upkeep still has work that might let it in.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// With fewer segments of room than this, writes are slowed so that what is left would last for
/// `PACE`. They then keep step with the cleaner, instead of stopping dead for each of its steps.
const PACED_SEGMENTS: u64 = 3;
const PACE: Duration = Duration::from_millis(300);
const LONGEST_PACE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Admission {
    /// Bytes that may be let in before the pool is asked again.
    credit_bytes: Cell<u64>,
    next_credit: Cell<Option<Instant>>,
    /// Deletes, trims and writes queue apart, so that a full pool never holds up a delete.
    lanes: [Mutex<()>; 4],
    waiting: Cell<usize>,
    /// How many transactions wait for space.
    pub starved: Cell<usize>,
    /// How often upkeep has run out of things to free.
    pub exhaustions: Cell<u64>,
    pub refusing: Cell<bool>,
    pub unwritable_since: Cell<Option<Instant>>,
}

impl Admission {
    /// A transaction has grown since it was admitted.
    pub fn charge(&self, bytes: u64) {
        self.credit_bytes.update(|credit| credit.saturating_sub(bytes));
    }
}

enum Obstacle {
    Backlog,
    Drives,
    Space,
    Pace(Instant),
    Size,
    /// Whether that is certain.
    Quota(bool),
}

struct Counted<'a>(&'a Cell<usize>);

impl<'a> Counted<'a> {
    fn new(count: &'a Cell<usize>) -> Self {
        count.set(count.get() + 1);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

impl Owner {
    pub async fn admit(&self, transaction: &Transaction) -> Result<()> {
        self.check()?;
        let sequence = self.fresh.borrow().position.sequence;
        if self.admission.waiting.get() == 0 && self.try_admit(transaction, sequence).is_ok() {
            return Ok(());
        }
        Box::pin(self.wait_for_admission(transaction, sequence)).await
    }

    /// What the pool has for clients' writes, less what other tenants have reserved.
    pub fn unreserved_bytes(&self, tier: Tier) -> u64 {
        let kept_bytes = self.shape.get().form(tier).protection.data_bytes(self.quota.kept_raw_bytes.get());
        self.pool().room_bytes(tier, Reserve::Write).saturating_sub(kept_bytes)
    }

    /// The transaction came when the journal was at `sequence`.
    fn try_admit(&self, transaction: &Transaction, sequence: u64) -> Result<(), Obstacle> {
        let (queued_bytes, credit) = (self.journal.queued_bytes.get(), &self.admission.credit_bytes);
        if queued_bytes >= QUEUE_BYTES || self.backlog_reaches(2) {
            return Err(Obstacle::Backlog);
        }
        match if transaction.is_held_to_quota() { self.judge_quota(sequence) } else { Verdict::Within } {
            Verdict::Within => {}
            Verdict::Wait => return Err(Obstacle::Quota(false)),
            Verdict::Exceeded => return Err(Obstacle::Quota(true)),
        }
        let bytes = transaction.bytes() + SECTOR_BYTES as u64;
        if let Some(left) = credit.get().checked_sub(bytes) {
            credit.set(left);
            return Ok(());
        }
        if !self.pool().writable() || !self.desk.settled.get() {
            return Err(Obstacle::Drives);
        }
        if self.view().tree.runs.len().max(self.view().tree.rows.len()) >= RUNS {
            return Err(Obstacle::Backlog);
        }
        if !matches!(transaction.reserve(), Reserve::Trim | Reserve::Delete)
            && self.view().tree.manifest.bytes >= self.resources.manifest_bytes
        {
            return Err(Obstacle::Size);
        }
        let mut room_bytes = self.pool().room_bytes(Tier::Log, transaction.reserve());
        if transaction.reserve() == Reserve::Write && self.quota.kept_raw_bytes.get() > 0 {
            let tier = if self.shape.get().split { Tier::Capacity } else { Tier::Log };
            room_bytes = room_bytes.min(self.unreserved_bytes(tier));
        }
        let left = room_bytes.checked_sub(queued_bytes + bytes).ok_or(Obstacle::Space)?;
        if transaction.reserve() == Reserve::Write {
            let (now, segment_bytes) = (Instant::now(), self.shape.get().segment_bytes);
            if let Some(due) = self.admission.next_credit.get().filter(|due| now < *due) {
                return Err(Obstacle::Pace(due));
            }
            let paced = left < PACED_SEGMENTS * segment_bytes;
            credit.set(if paced { left / 64 } else { segment_bytes / 4 });
            let share = (bytes + credit.get()) as f64 / (bytes + left) as f64;
            self.admission.next_credit.set(paced.then(|| now + PACE.mul_f64(share).min(LONGEST_PACE)));
            self.admission.refusing.set(false);
        }
        Ok(())
    }

    async fn wait_for_admission(&self, transaction: &Transaction, sequence: u64) -> Result<()> {
        let admission = &self.admission;
        let (arrived, exhaustions) = (Instant::now(), admission.exhaustions.get());
        let _waiting = Counted::new(&admission.waiting);
        let lane = match transaction.reserve() {
            Reserve::Delete => 0,
            Reserve::Trim => 1,
            _ if transaction.is_held_to_quota() => 2,
            _ => 3,
        };
        let _turn = admission.lanes[lane].lock().await;
        let mut starved = None;
        loop {
            self.check()?;
            let Err(obstacle) = self.try_admit(transaction, sequence) else { return Ok(()) };
            let overdue = arrived.elapsed() >= LONGEST_WAIT;
            match obstacle {
                Obstacle::Pace(due) => {
                    sleep_until(due).await;
                    continue;
                }
                Obstacle::Size => fail!(
                    NoSpace,
                    "{} holds as much as one store can; delete or trim some of its datasets, or move one to another pool",
                    self.pool().store()
                ),
                Obstacle::Quota(false) if arrived.elapsed() >= PATIENCE => {
                    fail!(Unavailable, "the tenant's use of its quota is still being counted")
                }
                Obstacle::Quota(true) => {
                    fail!(
                        OverQuota,
                        "the tenant has used up its quota; delete or trim some data, or have it raised"
                    )
                }
                Obstacle::Space if overdue || admission.exhaustions.get() > exhaustions => {
                    admission.refusing.set(true);
                    fail!(NoSpace, "the pool is full; delete or trim some data, or add a drive")
                }
                Obstacle::Space if starved.is_none() => {
                    tracing::debug!("{}: a write waits for space", self.pool().store());
                    starved = Some(Counted::new(&admission.starved));
                    self.desk.wake.notify_one();
                }
                _ if admission.unwritable_since.get().is_some_and(|since| since.elapsed() >= PATIENCE)
                    && !self.pool().writable() =>
                {
                    fail!(Unavailable, "too few of the pool's drives work to take writes; see `varve status`")
                }
                _ if overdue => {
                    fail!(Unavailable, "the pool cannot take writes just now; see `varve status`")
                }
                _ => {}
            }
            let _ = timeout(Duration::from_millis(100), self.progress.notified()).await;
        }
    }

    /// Upkeep has nothing left to free: those who wait for space now get their error.
    pub fn declare_exhausted(&self) {
        add(&self.admission.exhaustions, 1);
        self.progress.notify_waiters();
    }
}
