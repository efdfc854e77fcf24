//! One change, from its decision to its place in the journal.
//!
//! Changes are decided one at a time, each from the rows of those queued before it, and then wait
//! for the drives together. So many creations in one directory share a frame.
//!
//! Invariants:
//! - Readers see only what is durable, and no answer leaves before all that it rests on is durable.
//! - What a change alters in memory it alters after [`Draft::check`], with nothing awaited until it is queued.

use super::place::Place;
use super::receipts::VOID;
use crate::fault::{Fault, Outcome};
use crate::file::{Attr, Changed, Time};
use crate::locks::HolderId;
use crate::rows::{self, Inode, Receipt};
use bytes::Bytes;
use prost::Message;
use tokio::sync::{MutexGuard, Semaphore, SemaphorePermit};
use varve_cluster::{decode, encode};
use varve_io::{Result, error};
use varve_store::{Access, Action, Admitted, BLOCK_BYTES, Count, RangeGuard, Transaction, interrupted};

/// An NFS client that has restarted may send the same bytes for a new request.
const NFS_MEMORY_SECONDS: i64 = 300;

pub struct Draft<'a> {
    pub at: &'a Place<'a>,
    turn: MutexGuard<'a, ()>,
    place: Option<SemaphorePermit<'a>>,
    admitted: Admitted,
    transaction: Transaction,
    rows: Vec<(Vec<u8>, Option<Bytes>)>,
    count: Count,
    /// For a part of a write, its offset and length.
    part: (u64, u64),
    /// What a repeat of the request has to know.
    pub result: u64,
}

impl<'a> Place<'a> {
    /// A change that locks no blocks holds this instead, so that a move can hold it back.
    pub async fn hold_moves(&self) -> RangeGuard<'a> {
        self.store.lock(self.key(0, 0)..self.key(0, 1), Access::Shared).await
    }

    /// `transaction` has the change's blocks and its reserve.
    pub async fn draft(&'a self, transaction: Transaction, part: (u64, u64)) -> Outcome<Draft<'a>> {
        let admitted = Box::pin(self.store.admit(&transaction)).await?;
        let turn = self.live.turn.lock().await;
        if let Some((HolderId(id), term)) = self.under
            && self.live.decided.borrow().holders.get(&id).is_none_or(|holding| holding.row.term != term)
            && self.earlier(part)?.is_none()
        {
            return Err(Fault::NoHolder);
        }
        let (rows, count) = Default::default();
        let draft =
            Draft { at: self, turn, place: None, admitted, transaction, rows, count, part, result: part.1 };
        draft.check()?;
        Ok(draft)
    }

    /// For a change whose rows may be large. They are not known when it is admitted, so only a few
    /// such changes are under way at once.
    pub async fn heavy_draft(
        &'a self,
        transaction: Transaction,
        places: &'a Semaphore,
    ) -> Outcome<Draft<'a>> {
        let place = places.acquire().await.ok();
        Ok(Draft { place, ..self.draft(transaction, (0, 0)).await? })
    }

    /// The request's result, if it has been queued before. That may not be durable yet.
    pub fn earlier(&self, part: (u64, u64)) -> Outcome<Option<u64>> {
        let (Some(once), receipts) = (self.once, &self.live.decided.borrow().receipts) else {
            return Ok(None);
        };
        // The time for which the share was down does not count.
        let forgets = self.is_nfs && self.live.began.elapsed().as_secs() > NFS_MEMORY_SECONDS as u64;
        let not_before = if forgets { self.now.seconds.saturating_sub(NFS_MEMORY_SECONDS) } else { i64::MIN };
        match receipts.find(once, part, not_before) {
            None if receipts.is_in_doubt(once, self.source) || receipts.is_overtaken(once) => {
                Err(error!(Conflict, "the request is too old to be repeated").into())
            }
            found => Ok(found),
        }
    }

    /// The lease is left out: it can lapse between any two lines, and the fence keeps writes safe.
    fn check_decisions(&self) -> Result<()> {
        self.store.check_open().and(self.session.check())?;
        (self.live.failures == self.store.failures()).then_some(()).ok_or_else(interrupted)
    }

    /// Waits until all that has been decided is durable.
    pub async fn settle(&self) -> Result<()> {
        if !self.live.decided.borrow().pending.is_empty() {
            Box::pin(self.store.settle()).await?;
        }
        self.store.check().and(self.check_decisions())
    }

    /// For the answer to a repeat. The file may have been deleted since.
    pub async fn attr_or_ghost(&self, inode: u64) -> Outcome<Attr> {
        let file = self.file.with_inode(inode);
        Ok(self.find(file).await?.unwrap_or_default().attr(file))
    }

    pub async fn unchanged(&self, inode: u64) -> Outcome<Changed> {
        Ok(Changed { before: None, after: self.attr_or_ghost(inode).await? })
    }
}

/// An inode that a change has read.
pub struct Opened {
    pub number: u64,
    pub inode: Inode,
    pub before: Attr,
}

impl Draft<'_> {
    /// After this, queueing the change cannot fail unless something is awaited first.
    pub fn check(&self) -> Result<()> {
        self.at.check_decisions()
    }

    pub async fn get<T: Message + Default>(&self, key: &[u8]) -> Outcome<Option<T>> {
        let queued = self.at.live.decided.borrow().pending.get(key).map(|(_, value)| value.clone());
        match queued {
            Some(value) => Ok(value.map(|value| decode(&value)).transpose()?),
            None => self.at.get(crate::FileId::root(self.at.file.share), key).await,
        }
    }

    pub async fn open(&self, number: u64) -> Outcome<Opened> {
        if number >= rows::INODES {
            return Err(Fault::Stale);
        }
        let inode: Inode = self.get(&rows::inode(number)).await?.ok_or(Fault::Stale)?;
        Ok(Opened { number, before: inode.attr(self.at.file.with_inode(number)), inode })
    }

    pub fn put(&mut self, key: Vec<u8>, value: &impl Message) {
        self.rows.push((key, Some(encode(value).into())));
    }

    pub fn delete(&mut self, key: Vec<u8>) {
        self.rows.push((key, None));
    }

    /// Stores the inode as changed just now.
    pub fn save(&mut self, Opened { number, mut inode, before }: Opened) -> Changed {
        // An NFS 3 client knows of a change by this time alone.
        let Time { seconds, nanos } = self.at.now;
        inode.changed = if inode.changed == self.at.now && inode.version > 0 {
            Time { seconds, nanos: nanos ^ 1 }
        } else {
            self.at.now
        };
        inode.version += 1;
        self.put(rows::inode(number), &inode);
        Changed { before: Some(before), after: inode.attr(before.id) }
    }

    /// The file has so many more blocks, or fewer.
    pub fn add_blocks(&mut self, inode: &mut Inode, blocks: i64) -> Outcome<()> {
        self.count.bytes += blocks * BLOCK_BYTES as i64;
        let total_bytes = self.at.live.decided.borrow().count.bytes + self.count.bytes;
        if blocks > 0 && self.at.stated.settings.limit_bytes.is_some_and(|limit| total_bytes as u64 > limit) {
            return Err(Fault::OverLimit);
        }
        inode.blocks = inode.blocks.saturating_add_signed(blocks);
        Ok(())
    }

    pub fn add_file(&mut self) {
        self.count.items += 1;
    }

    /// Deletes all of a file that has no name and is not open.
    pub fn free(&mut self, number: u64, inode: &Inode) {
        self.delete(rows::inode(number));
        if inode.has_xattrs {
            self.delete(rows::xattrs(number));
        }
        if inode.blocks > 0 {
            let (key, blocks) = (self.at.key(number, 0), inode.size_bytes.div_ceil(BLOCK_BYTES as u64));
            self.transaction = std::mem::take(&mut self.transaction).zero(key, blocks);
        }
        self.count.items -= 1;
        self.count.bytes -= (inode.blocks * BLOCK_BYTES as u64) as i64;
    }

    /// The caller holds the catalog.
    pub fn change_catalog(&mut self, action: Action) {
        self.transaction = std::mem::take(&mut self.transaction).change(self.at.session.dataset, action);
    }

    /// Commits the change if `outcome` is good, and returns that once it is durable.
    pub async fn finish<T>(self, outcome: Outcome<T>) -> Outcome<T> {
        match outcome {
            Ok(_) if !self.rows.is_empty() => Box::pin(self.commit()).await?,
            _ if self.at.once.is_some_and(|once| once.attempt > 0) => Box::pin(self.void()).await?,
            _ => self.abandon().await?,
        }
        outcome
    }

    /// A repeat has changed nothing. An earlier sending, held up somewhere, must then change nothing either.
    async fn void(self) -> Result<()> {
        let (at, attempt) = (self.at, self.at.once.map_or(0, |once| once.attempt));
        let (transaction, rows, count) = Default::default();
        Self { transaction, rows, count, part: (VOID, 0), result: attempt.into(), ..self }.commit().await?;
        at.settle().await
    }

    pub async fn abandon(self) -> Result<()> {
        let at = self.at;
        drop(self);
        at.settle().await
    }

    async fn commit(mut self) -> Result<()> {
        self.check()?;
        let (at, dataset) = (self.at, self.at.session.dataset);
        if let Some(once) = at.once {
            let (high, low, offset, result) =
                ((once.key >> 64) as u64, once.key as u64, self.part.0, self.result);
            let mut receipt =
                Receipt { high, low, offset, result, source: at.source, number: 0, seconds: at.now.seconds };
            let slot = at.live.decided.borrow_mut().receipts.add(&mut receipt);
            self.put(rows::numbered(0, rows::RECEIPTS, slot), &receipt);
        }
        let Self { turn, place: _place, admitted, mut transaction, rows, count, .. } = self;
        let serial = {
            let decided = &mut *at.live.decided.borrow_mut();
            decided.serial += 1;
            decided.count =
                Count { items: decided.count.items + count.items, bytes: decided.count.bytes + count.bytes };
            for (key, value) in &rows {
                transaction = transaction.row(dataset, key, value.clone());
                decided.pending.insert(key.clone(), (decided.serial, value.clone()));
            }
            decided.serial
        };
        if count != Count::default() {
            transaction = transaction.count(dataset, count);
        }
        let landed =
            at.store.submit(admitted, transaction, Some(&at.session)).expect("it has just been checked");
        drop(turn);
        landed.await?;
        let pending = &mut at.live.decided.borrow_mut().pending;
        for (key, _) in rows {
            if pending.get(&key).is_some_and(|(last, _)| *last == serial) {
                pending.remove(&key);
            }
        }
        Ok(())
    }
}
