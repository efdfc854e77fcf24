//! Finds out what a store really holds, when its quota calls for that: a checkpoint, then a full merge.

use super::Upkeep;
use super::schedule::Job;
use crate::quota::Counted;

/// Each stage has the journal's sequence number that the count is exact for.
#[derive(Clone, Copy, Default)]
pub enum Recount {
    #[default]
    Idle,
    Flush(u64),
    MergeRows(u64),
    End(u64),
}

impl Upkeep {
    /// Merges that are under way go on as ever.
    pub(super) fn recount_due(&mut self) -> Option<Job> {
        let (owner, cut) = (self.owner.clone(), self.cut.position.sequence);
        let (tree, quota) = (&owner.view().tree, &owner.quota);
        loop {
            match self.recount {
                Recount::Idle if !quota.recount_wanted.get() => return None,
                Recount::Idle => self.recount = Recount::Flush(owner.fresh.borrow().position.sequence),
                Recount::Flush(sequence) if cut < sequence => return Some(Job::Checkpoint { seal: false }),
                _ if !self.merges.is_empty() || self.row_merges.is_busy() => return None,
                Recount::Flush(_) => {
                    self.recount = Recount::MergeRows(cut);
                    if tree.debt_blocks() > 0 && self.detour.runs() == 0 {
                        return Some(Job::Merge(Some(0..tree.runs.len())));
                    }
                }
                Recount::MergeRows(sequence) => {
                    self.recount = Recount::End(sequence);
                    if let Some(runs) = self.row_merges.due(tree, true) {
                        return Some(Job::MergeRows(runs));
                    }
                }
                Recount::End(sequence) => {
                    self.recount = Recount::Idle;
                    quota.counted.set(Some(Counted { sequence, bytes: quota.tree_bytes.get() }));
                    quota.recount_wanted.set(false);
                    owner.progress.notify_waiters();
                }
            }
        }
    }
}
