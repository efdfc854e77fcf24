//! Byte-range locks and `flock`. The owner decides them all.
//!
//! Invariant: what was written under a lock is durable before the lock is given up or weakened, and a
//! lock is reported only once the caches agree with the owner.

use crate::Mount;
use crate::nodes::{Node, Use};
use crate::opens::Handle;
use crate::reply::{Answer, Errno, Reply};
use crate::request::Range;
use std::rc::Rc;
use varve_share::{Fault, FileId, Lock, LockMode, Outcome};

/// The kernel's "to the end of the file".
const KERNEL_END: u64 = i64::MAX as u64;

impl Mount {
    fn lock_of(&self, Range { owner, first, last, kind, pid, is_flock, .. }: Range) -> Answer<Lock> {
        let mode = match kind {
            libc::F_RDLCK => LockMode::Read,
            libc::F_WRLCK => LockMode::Write,
            libc::F_UNLCK => LockMode::Unlock,
            _ => return Err(Errno(libc::EINVAL)),
        };
        let last = if last >= KERNEL_END { u64::MAX } else { last };
        Ok(Lock { holder: self.holder.0, owner, mode: mode.into(), first, last, is_flock, pid })
    }

    pub async fn test_lock(&self, node: &Node, range: Range) -> Answer {
        let Some(other) = self.files.test_lock(&self.caller, node.id, self.lock_of(range)?).await? else {
            return Ok(Reply::default().u64s(&[0, 0]).u32s(&[libc::F_UNLCK as u32, 0]));
        };
        let kind = if other.mode() == LockMode::Write { libc::F_WRLCK } else { libc::F_RDLCK };
        // Another machine's process has no number here.
        let pid = if other.holder == self.holder.0 { other.pid } else { 0 };
        Ok(Reply::default()
            .u64s(&[other.first, other.last].map(|at| at.min(KERNEL_END)))
            .u32s(&[kind as u32, pid]))
    }

    pub async fn lock(self: &Rc<Self>, unique: u64, range: Range, wait: bool) -> Answer {
        let (handle, lock) = (self.handle(range.handle)?, self.lock_of(range)?);
        if lock.mode() == LockMode::Unlock {
            let _turn = handle.file.unlocking.lock().await;
            self.unlock(&handle, lock).await?;
        } else {
            self.waiting.borrow_mut().insert(unique, false);
            let outcome = self.acquire(unique, (range.handle, &handle), lock, wait).await;
            self.waiting.borrow_mut().remove(&unique);
            outcome?;
        }
        Ok(Reply::default())
    }

    async fn acquire(
        self: &Rc<Self>,
        unique: u64,
        (number, handle): (u64, &Handle),
        lock: Lock,
        wait: bool,
    ) -> Answer<()> {
        let Handle { node, file, .. } = handle;
        let (locker, share) = ((lock.owner, lock.is_flock), node.id.share);
        drop(file.unlocking.lock().await);
        self.settle(node, file).await;
        if node.id.view != FileId::PRESENT {
            return Ok(self.files.lock(&self.caller, node.id, lock, false).await.map(drop)?);
        }
        // A request is never abandoned, so that it is always known whether the lock is held.
        loop {
            let converts = lock.is_flock && file.lockers.borrow().contains_key(&locker);
            let term = self.hold(share).await?;
            handle.check_locks()?;
            let request = async || self.files.lock(&self.caller, node.id, lock, wait && !converts).await;
            let outcome = self.as_holder(share, request).await;
            let is_same_term = self.hold(share).await == Ok(term);
            if outcome.as_ref().map_or_else(Fault::may_pass, Option::is_none) {
                file.lockers.borrow_mut().insert(locker, number);
            }
            match outcome? {
                None if is_same_term => break,
                None => continue,
                // As on a local disk, or two readers that both want to write would wait for ever.
                Some(_) if converts => self.unlock(handle, self.whole(locker)).await?,
                Some(_) => {}
            }
            if !wait {
                return Err(Errno(libc::EAGAIN));
            }
            if self.is_stopping.get() || self.waiting.borrow()[&unique] {
                return Err(Errno(libc::EINTR));
            }
        }
        self.settle(node, file).await;
        self.ask(node).await?;
        node.judge();
        self.drop_old_pages(node, file).await;
        if file.end_has_moved.get() && file.appending_handles.get() > 0 {
            self.tell_end(node, file).await?;
        }
        Ok(())
    }

    /// The kernel asks for no size before it appends, and would cache the data at the old end.
    async fn tell_end(&self, node: &Node, file: &Use) -> Outcome<()> {
        let Some(last) = node.size_bytes().checked_sub(1) else { return Ok(()) };
        let _turn = file.dropping_pages.lock().await;
        let data = self.files.read(&self.caller, node.id, last, 1).await?;
        if !node.is_dirty() && data.file.version >= node.attr.get().version && data.file.size_bytes > last {
            self.device.store(node.number, last, &data.bytes.concat()).await;
        }
        Ok(())
    }

    fn whole(&self, (owner, is_flock): (u64, bool)) -> Lock {
        Lock { holder: self.holder.0, owner, is_flock, last: u64::MAX, ..Lock::default() }
    }

    async fn unlock(self: &Rc<Self>, Handle { node, file, .. }: &Handle, lock: Lock) -> Outcome<()> {
        let locker = (lock.owner, lock.is_flock);
        if !file.lockers.borrow().contains_key(&locker) {
            return Ok(());
        }
        self.settle(node, file).await;
        self.as_holder(node.id.share, async || self.files.lock(&self.caller, node.id, lock, false).await)
            .await?;
        if (lock.first, lock.last) == (0, u64::MAX) {
            file.lockers.borrow_mut().remove(&locker);
        }
        Ok(())
    }

    /// Drops the locks that a close ends. `ends` is given each locker, and the handle that it used.
    /// It keeps trying, since nobody would ask again.
    pub async fn unlock_all(self: &Rc<Self>, handle: &Handle, ends: &dyn Fn((u64, bool), u64) -> bool) {
        let lockers = &handle.file.lockers;
        let next =
            || lockers.borrow().iter().find(|(key, through)| ends(**key, **through)).map(|found| *found.0);
        if next().is_none() {
            return;
        }
        let _turn = handle.file.unlocking.lock().await;
        while let Some(locker) = next() {
            match self.unlock(handle, self.whole(locker)).await {
                Ok(()) => {}
                Err(fault) if fault.may_pass() => tokio::time::sleep(crate::CACHE_LIFE).await,
                Err(fault) => {
                    tracing::warn!("cannot unlock inode {}: {fault}", handle.node.id.inode);
                    lockers.borrow_mut().remove(&locker);
                }
            }
        }
    }

    /// The term has ended. If the file was locked, its handles fail from now on.
    pub fn lose_locks(self: &Rc<Self>, node: &Rc<Node>, file: &Rc<Use>) {
        if !file.lockers.take().is_empty() {
            file.losses.set((file.losses.get().0 + 1, self.send_all(node, file)));
            node.distrust();
            self.drop_old_pages_soon(node, file);
        }
    }
}
