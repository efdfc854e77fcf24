//! Holders, their open files and their locks.
//!
//! Invariants: every lock's holder is on record. A holder that has lapsed keeps all it has until it is
//! dropped, in one transaction with its locks, and its next renewal then begins another term.

use super::draft::Draft;
use super::live::Holding;
use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::file::{Attr, FileId};
use crate::locks::{HolderId, Lock, LockMode, Renewal, Standing};
use crate::rows::{self, Holder, Locks};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};
use varve_io::mix;
use varve_store::Transaction;

const MOST_HOLDERS: usize = 4096;
const MOST_OPEN_FILES: usize = 1 << 20;
/// Each holder may have this many, whatever the others have.
const FEW_OPEN_FILES: usize = 256;
/// In the share. Dropping a holder rewrites all that it had a part in, in one transaction.
const MOST_LOCKS: usize = 16_384;
const MOST_FILE_LOCKS: usize = 2048;
const LONGEST_LEASE_SECONDS: u32 = 300;
const LOCK_WAIT: Duration = Duration::from_millis(500);

impl Draft<'_> {
    fn set_locks(&mut self, inode: u64, all: Vec<Lock>) {
        let (key, decided) = (rows::numbered(0, rows::LOCKS, inode), &mut *self.at.live.decided.borrow_mut());
        decided.lock_count += all.len();
        decided.lock_count -= decided.locks.remove(&inode).map_or(0, |old| old.len());
        if all.is_empty() {
            self.delete(key);
        } else {
            decided.locks.insert(inode, all.clone());
            self.put(key, &Locks { all });
        }
        self.at.live.unlocked.notify_waiters();
    }

    fn drop_holder(&mut self, id: u64) {
        let mut decided = self.at.live.decided.borrow_mut();
        let Some(holding) = decided.holders.remove(&id) else { return };
        decided.open_count -= holding.open.len();
        let theirs = decided.locks.iter().filter(|(_, locks)| locks.iter().any(|lock| lock.holder == id));
        let others = |locks: &[Lock]| locks.iter().filter(|lock| lock.holder != id).copied().collect();
        let left: Vec<_> = theirs.map(|(inode, locks)| (*inode, others(locks))).collect();
        drop(decided);
        left.into_iter().for_each(|(inode, locks)| self.set_locks(inode, locks));
        self.delete(rows::numbered(0, rows::HOLDERS, id));
    }

    fn begin_term(&mut self, renewal: &Renewal) -> Outcome<bool> {
        let (at, id) = (self.at, renewal.holder.0);
        if at.is_current(renewal) {
            return Ok(false);
        }
        let decided = at.live.decided.borrow();
        if decided.holders.len() >= MOST_HOLDERS && !decided.holders.contains_key(&id) {
            return Err(Fault::TooManyLocks);
        }
        let term = mix(
            mix(at.store.id().0.into(), at.store.epoch().0.into()),
            mix(at.live.failures ^ at.file.share.0, decided.serial),
        );
        drop(decided);
        self.drop_holder(id);
        let lease_seconds = renewal.lease_seconds.clamp(1, LONGEST_LEASE_SECONDS);
        let row = Holder { share: at.file.share.0, life: renewal.life, term, lease_seconds };
        self.put(rows::numbered(0, rows::HOLDERS, id), &row);
        let holding = Holding { row, renewed: Instant::now(), open: Default::default(), is_listed: false };
        at.live.decided.borrow_mut().holders.insert(id, holding);
        Ok(true)
    }

    async fn lock(&mut self, lock: Lock) -> Outcome<Option<Lock>> {
        let (at, inode) = (self.at, self.at.file.inode);
        if lock.mode() != LockMode::Unlock {
            self.open(inode).await?;
        }
        self.check()?;
        let decided = at.live.decided.borrow();
        at.check_holder(HolderId(lock.holder))?;
        let held = decided.locks.get(&inode).map_or(&[][..], Vec::as_slice);
        if let Some(other) = held.iter().find(|other| lock.conflicts(other)) {
            return Ok(Some(*other));
        }
        let locks = lock.applied_to(held);
        if locks.len() > held.len() && (locks.len() > MOST_FILE_LOCKS || decided.lock_count >= MOST_LOCKS) {
            return Err(Fault::TooManyLocks);
        }
        let is_change = locks != held;
        drop(decided);
        if is_change {
            self.set_locks(inode, locks);
        }
        Ok(None)
    }
}

impl<'a> Place<'a> {
    /// Holders and locks may use the reserve: readers need them too.
    async fn holders_draft(&'a self) -> Outcome<Draft<'a>> {
        self.heavy_draft(Transaction::default().freeing_space(), &self.live.lock_changes).await
    }

    fn is_current(&self, renewal: &Renewal) -> bool {
        let holders = &self.live.decided.borrow().holders;
        holders
            .get(&renewal.holder.0)
            .is_some_and(|known| (known.row.share, known.row.life) == (self.file.share.0, renewal.life))
    }

    fn check_holder(&self, holder: HolderId) -> Outcome<()> {
        let holders = &self.live.decided.borrow().holders;
        holders
            .get(&holder.0)
            .filter(|known| known.row.share == self.file.share.0)
            .map(drop)
            .ok_or(Fault::NoHolder)
    }

    pub async fn renew(&self, renewal: Renewal) -> Outcome<Standing> {
        let mut is_new = false;
        if !self.is_current(&renewal) {
            let _moves = self.hold_moves().await;
            let mut draft = self.holders_draft().await?;
            let outcome = draft.begin_term(&renewal);
            is_new = draft.finish(outcome).await?;
        }
        let (standing, is_queued) = {
            let decided = &mut *self.live.decided.borrow_mut();
            let holding = decided.holders.get_mut(&renewal.holder.0).ok_or(Fault::NoHolder)?;
            holding.renewed = Instant::now();
            if let Some(open) = renewal.open {
                if decided.open_count + open.len() > 2 * MOST_OPEN_FILES
                    && holding.open.len() + open.len() > FEW_OPEN_FILES
                {
                    return Err(Fault::TooManyLocks);
                }
                decided.open_count += open.into_iter().filter(|inode| holding.open.insert(*inode)).count();
                holding.is_listed = true;
            }
            let is_queued = decided.pending.contains_key(&rows::numbered(0, rows::HOLDERS, renewal.holder.0));
            (Standing { term: holding.row.term, is_new, wants_open: !holding.is_listed }, is_queued)
        };
        if is_queued {
            self.settle().await?;
        }
        Ok(standing)
    }

    /// Drops the holder at its own word, or else only if it has lapsed.
    pub async fn leave(&self, HolderId(id): HolderId, only_if_lapsed: bool) -> Outcome<()> {
        let _moves = self.hold_moves().await;
        let mut draft = self.holders_draft().await?;
        if !only_if_lapsed || self.lapsed().contains(&HolderId(id)) {
            draft.drop_holder(id);
        }
        draft.finish(Ok(())).await
    }

    pub fn lapsed(&self) -> Vec<HolderId> {
        let holders = &self.live.decided.borrow().holders;
        holders
            .iter()
            .filter(|(_, holding)| holding.has_lapsed(self.file.share))
            .map(|(id, _)| HolderId(*id))
            .collect()
    }

    pub fn check_may_open(&self, holder: HolderId) -> Outcome<()> {
        self.check_holder(holder)?;
        let decided = self.live.decided.borrow();
        let has_few = || decided.holders[&holder.0].open.len() < FEW_OPEN_FILES;
        (decided.open_count < MOST_OPEN_FILES || has_few()).then_some(()).ok_or(Fault::TooManyLocks)
    }

    pub fn note_open(&self, holder: HolderId, inode: u64) -> Outcome<()> {
        self.check_may_open(holder)?;
        let decided = &mut *self.live.decided.borrow_mut();
        decided.open_count +=
            usize::from(decided.holders.get_mut(&holder.0).is_some_and(|known| known.open.insert(inode)));
        Ok(())
    }

    fn note_closed(&self, holder: HolderId) {
        let decided = &mut *self.live.decided.borrow_mut();
        decided.open_count -= usize::from(
            decided.holders.get_mut(&holder.0).is_some_and(|known| known.open.remove(&self.file.inode)),
        );
    }

    /// It is noted first, so an unlink either sees it, or is already queued.
    pub async fn open(&self, holder: HolderId) -> Outcome<Attr> {
        if self.file.view == FileId::PRESENT {
            self.note_open(holder, self.file.inode)?;
            let is_freed = self
                .live
                .decided
                .borrow()
                .pending
                .get(&rows::inode(self.file.inode))
                .is_some_and(|(_, row)| row.is_none());
            if is_freed {
                self.settle().await?;
            }
        }
        let found = self.inode(self.file).await;
        if found == Err(Fault::Stale) && self.file.view == FileId::PRESENT {
            self.note_closed(holder);
        }
        Ok(found?.attr(self.file))
    }

    pub async fn close(&self, holder: HolderId) -> Outcome<()> {
        if self.file.view != FileId::PRESENT {
            return Ok(());
        }
        self.note_closed(holder);
        match self.find(self.file).await? {
            Some(inode) if inode.links == 0 => Box::pin(self.free_orphan(self.file.inode)).await,
            _ => Ok(()),
        }
    }

    pub async fn free_orphan(&self, inode: u64) -> Outcome<()> {
        if self.live.decided.borrow().may_be_open(inode) {
            return Ok(());
        }
        let _moves = self.hold_moves().await;
        let mut draft = self.holders_draft().await?;
        match draft.open(inode).await {
            Ok(file) if !self.live.decided.borrow().may_be_open(inode) => {
                draft.free(inode, &file.inode);
                draft.delete(rows::numbered(0, rows::ORPHANS, inode));
            }
            Ok(_) | Err(Fault::Stale) => {}
            Err(fault) => return Err(fault),
        }
        draft.finish(Ok(())).await
    }

    fn check_lock(&self, lock: &Lock) -> Outcome<()> {
        if lock.first > lock.last || LockMode::try_from(lock.mode).is_err() {
            return Err(Fault::Invalid);
        }
        if lock.mode() == LockMode::Write { self.check_writable() } else { Ok(()) }
    }

    /// Nothing writes a snapshot, so its read locks need no record.
    pub async fn lock(&mut self, lock: Lock, wait: bool) -> Outcome<Option<Lock>> {
        self.check_lock(&lock)?;
        if self.file.view != FileId::PRESENT {
            return Ok(None);
        }
        let (live, deadline) = (self.live.clone(), Instant::now() + LOCK_WAIT);
        loop {
            let unlocked = live.unlocked.notified();
            let Some(other) = self.try_lock(lock).await? else { return Ok(None) };
            if self.lapsed().contains(&HolderId(other.holder)) {
                // That is not what the request's receipt is for.
                let once = self.once.take();
                self.leave(HolderId(other.holder), true).await?;
                self.once = once;
            } else if !wait || timeout_at(deadline, unlocked).await.is_err() || Instant::now() >= deadline {
                return Ok(Some(other));
            }
        }
    }

    async fn try_lock(&self, lock: Lock) -> Outcome<Option<Lock>> {
        let _moves = self.hold_moves().await;
        let mut draft = self.holders_draft().await?;
        let outcome = if self.earlier((0, 0))?.is_some() { Ok(None) } else { draft.lock(lock).await };
        draft.finish(outcome).await
    }

    pub async fn test_lock(&self, lock: Lock) -> Outcome<Option<Lock>> {
        let lapsed = self.lapsed();
        let is_in_the_way =
            |other: &&Lock| lock.conflicts(other) && !lapsed.contains(&HolderId(other.holder));
        let other = match self.file.view {
            FileId::PRESENT => self
                .live
                .decided
                .borrow()
                .locks
                .get(&self.file.inode)
                .and_then(|held| held.iter().find(is_in_the_way).copied()),
            _ => None,
        };
        Ok(self.settle().await.map(|()| other)?)
    }

    pub async fn locks(&self, holder: HolderId) -> Outcome<Vec<(FileId, Lock)>> {
        self.check_holder(holder)?;
        let mut all = Vec::new();
        for (inode, locks) in &self.live.decided.borrow().locks {
            let theirs = locks.iter().filter(|lock| lock.holder == holder.0);
            all.extend(theirs.map(|lock| (self.file.with_inode(*inode), *lock)));
        }
        Ok(self.settle().await.map(|()| all)?)
    }
}
