//! Holds a store to its part of its tenant's quota. No I/O.
//!
//! An overwritten block counts until a merge meets both versions. Invariant: a write is refused only
//! after a recount that has covered all that was acknowledged when the write came.

use crate::catalog::Moment;
use crate::key::{BLOCK_BYTES, DatasetId};
use crate::owner::Owner;
use crate::store::Store;
use std::cell::Cell;
use std::time::Duration;
use tokio::time::Instant;

/// A store at its quota may go this part of it beyond, so that overwrites need not wait for a recount each.
const GRACE_PART: u64 = 64;
const LEAST_GRACE_BYTES: u64 = 256 << 10;
/// The tenant's other stores have this long to recount too.
const OTHERS_TIME: Duration = Duration::from_millis(1500);

/// What the node has last worked out from all of the tenant's stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// The quota, less what the other stores use.
    pub ceiling_bytes: u64,
    /// The store waits here until the next allowance, as the others may be writing too.
    pub step_bytes: u64,
    pub is_alone: bool,
}

#[derive(Clone, Copy)]
pub struct Counted {
    /// The journal's, up to which it is exact.
    pub sequence: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Quota {
    allowance: Cell<Option<Allowance>>,
    /// Raw bytes that other tenants have reserved and not used.
    pub kept_raw_bytes: Cell<u64>,
    /// What the installed tree holds.
    pub tree_bytes: Cell<u64>,
    pub counted: Cell<Option<Counted>>,
    pub recount_wanted: Cell<bool>,
    ceiling_changed: Cell<Option<Instant>>,
}

pub enum Verdict {
    Within,
    Wait,
    Exceeded,
}

impl Store {
    /// What counts against a quota: blocks before compression and deduplication, and rows.
    pub fn used_bytes(&self) -> u64 {
        self.0.used_bytes()
    }

    pub fn set_allowance(&self, allowance: Option<Allowance>, kept_raw_bytes: u64) {
        let (owner, quota) = (&self.0, &self.0.quota);
        quota.kept_raw_bytes.set(kept_raw_bytes);
        let old = quota.allowance.replace(allowance);
        let Some(new) = allowance else { return };
        if old.is_none_or(|old| old.ceiling_bytes != new.ceiling_bytes) {
            quota.ceiling_changed.set(Some(Instant::now()));
        }
        // Another store may be waiting for what this one would find.
        if !new.is_alone && owner.used_bytes() >= new.ceiling_bytes {
            owner.recount_since(owner.fresh.borrow().position.sequence);
        }
        if old != allowance {
            owner.progress.notify_waiters();
        }
    }
}

impl Owner {
    pub fn count_tree(&self) {
        let tree = &self.view().tree;
        let rows_bytes: u64 = tree.rows.iter().map(|run| run.bytes()).sum();
        let prints_bytes = self.counts.borrow().get(DatasetId::OWN, Moment::NOW).bytes as u64;
        let blocks: u64 = tree.blocks.values().sum();
        self.quota.tree_bytes.set(blocks * BLOCK_BYTES as u64 + rows_bytes.saturating_sub(prints_bytes));
    }

    fn used_bytes(&self) -> u64 {
        self.quota.tree_bytes.get() + self.fresh.borrow().charged_bytes + self.journal.queued_bytes.get()
    }

    pub fn quota_left_bytes(&self) -> u64 {
        self.quota
            .allowance
            .get()
            .map_or(u64::MAX, |allowance| allowance.ceiling_bytes.saturating_sub(self.used_bytes()))
    }

    /// The last recount if it is that recent. Otherwise one is asked for.
    fn recount_since(&self, sequence: u64) -> Option<Counted> {
        let counted = self.quota.counted.get().filter(|counted| counted.sequence >= sequence);
        if counted.is_none() && !self.quota.recount_wanted.replace(true) {
            self.desk.wake.notify_one();
        }
        counted
    }

    /// Of a write that came when the journal was at `sequence`.
    pub fn judge_quota(&self, sequence: u64) -> Verdict {
        let Some(Allowance { ceiling_bytes, step_bytes, is_alone }) = self.quota.allowance.get() else {
            return Verdict::Within;
        };
        let used_bytes = self.used_bytes();
        if used_bytes < ceiling_bytes {
            return if used_bytes < step_bytes { Verdict::Within } else { Verdict::Wait };
        }
        let grace_bytes = (ceiling_bytes / GRACE_PART).max(LEAST_GRACE_BYTES);
        let was_within = |counted: Counted| counted.bytes <= ceiling_bytes;
        if self.quota.counted.get().is_some_and(was_within) && used_bytes < ceiling_bytes + grace_bytes {
            return Verdict::Within;
        }
        let is_calm =
            is_alone || self.quota.ceiling_changed.get().is_none_or(|at| at.elapsed() >= OTHERS_TIME);
        match self.recount_since(sequence) {
            Some(counted) if !was_within(counted) && is_calm => Verdict::Exceeded,
            // Others have used up the grace since.
            Some(counted) if was_within(counted) => {
                self.recount_since(self.fresh.borrow().position.sequence);
                Verdict::Wait
            }
            _ => Verdict::Wait,
        }
    }
}
