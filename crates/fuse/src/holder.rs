//! The mount as a holder of open files and locks, in each share that it has opened a file of.
//!
//! Invariant: I/O on a locked file starts only while the lease is known to hold. Once a term has
//! ended, nothing more is sent that was written under its locks, and the owner refuses what was sent.

use crate::Mount;
use crate::nodes::Node;
use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use varve_share::{Caller, Fault, FileId, Outcome, Renewal, ShareId};

/// A new owner frees no unlinked file until it has heard from every holder.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Of a start or a stop, which can do without an answer.
const PATIENCE: Duration = Duration::from_secs(5);
const MOST_TRIES: usize = 3;

/// Unlike an `Instant`, it also counts while the machine is suspended.
fn uptime() -> Duration {
    // SAFETY: zeros are a valid `timespec`, which the call only fills in.
    let time = unsafe {
        let mut time = std::mem::zeroed::<libc::timespec>();
        assert_eq!(libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time), 0);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[derive(Default)]
pub struct Holding {
    term: Cell<Option<u64>>,
    /// By [`uptime`].
    sure_until: Cell<Option<Duration>>,
    renewing: Mutex<()>,
}

impl Holding {
    fn is_sure(&self) -> bool {
        self.sure_until.get() > Some(uptime())
    }
}

impl Mount {
    fn lease(&self) -> Duration {
        Duration::from_secs(self.options.lease_seconds.into())
    }

    fn holding(self: &Rc<Self>, share: ShareId) -> Rc<Holding> {
        let start = || {
            let holding = Rc::<Holding>::default();
            tokio::task::spawn_local(self.clone().keep(share, holding.clone()));
            holding
        };
        self.holdings.borrow_mut().entry(share).or_insert_with(start).clone()
    }

    /// Returns the term, once it is known to hold.
    pub async fn hold(self: &Rc<Self>, share: ShareId) -> Outcome<Option<u64>> {
        let holding = self.holding(share);
        if !holding.is_sure() {
            let _turn = holding.renewing.lock().await;
            while !holding.is_sure() {
                Box::pin(self.renew(share, &holding)).await?;
            }
        }
        Ok(holding.term.get())
    }

    /// Makes the mount known, so that the share counts as in use. If that fails, later renewals try again.
    pub async fn announce(self: &Rc<Self>, share: ShareId) {
        if !matches!(tokio::time::timeout(PATIENCE, self.hold(share)).await, Ok(Ok(_))) {
            tracing::warn!("the share has not recorded this mount yet");
        }
    }

    /// The caller for a change to a file's contents.
    pub async fn changer(self: &Rc<Self>, node: &Node, uid: u32) -> Outcome<Caller> {
        let is_locked = node.in_use().is_some_and(|file| !file.lockers.borrow().is_empty());
        let term = if is_locked { self.hold(node.id.share).await? } else { None };
        Ok(Caller { under: term.map(|term| (self.holder, term)), ..self.caller_as(uid, 0) })
    }

    /// Makes a request that names the holder, within one term.
    pub async fn as_holder<T>(
        self: &Rc<Self>,
        share: ShareId,
        request: impl AsyncFn() -> Outcome<T>,
    ) -> Outcome<T> {
        for _ in 0..MOST_TRIES {
            self.hold(share).await?;
            match request().await {
                Err(Fault::NoHolder) => self.holding(share).sure_until.set(None),
                outcome => return outcome,
            }
        }
        Err(Fault::NoHolder)
    }

    async fn renew(self: &Rc<Self>, share: ShareId, holding: &Holding) -> Outcome<()> {
        let (holder, lease_seconds) = (self.holder, self.options.lease_seconds);
        let files = || self.open_files().into_iter().filter(move |(node, _)| node.id.share == share);
        let mut lists = holding.term.get().is_none();
        for _ in 0..MOST_TRIES {
            let present = |id: FileId| (id.view == FileId::PRESENT).then_some(id.inode);
            let open = lists.then(|| files().filter_map(|(node, _)| present(node.id)).collect::<Vec<_>>());
            let (listed, asked) = (open.clone().unwrap_or_default(), uptime());
            let standing = self
                .files
                .renew(&self.caller, share, Renewal { holder, life: 0, lease_seconds, open })
                .await?;
            if holding.term.replace(Some(standing.term)).is_some_and(|old| old != standing.term) {
                tracing::warn!(
                    "the lease on a share has run out; files that were locked fail until they are closed"
                );
                files().for_each(|(node, file)| self.lose_locks(&node, &file));
            }
            holding.sure_until.set(Some(asked + self.lease() * 9 / 10));
            self.close_again(share, listed);
            lists = standing.wants_open;
            if !lists {
                break;
            }
        }
        Ok(())
    }

    async fn keep(self: Rc<Self>, share: ShareId, holding: Rc<Holding>) {
        loop {
            tokio::time::sleep(LONGEST_PAUSE.min(self.lease() / 4)).await;
            let _turn = holding.renewing.lock().await;
            if self.holdings.borrow().is_empty() {
                return;
            }
            match self.renew(share, &holding).await {
                Ok(()) => {}
                Err(Fault::Stale) => {
                    tracing::warn!("a share has been deleted or rolled back; mount it again");
                    return drop(self.holdings.borrow_mut().remove(&share));
                }
                Err(fault) => tracing::warn!("cannot renew the lease on a share: {fault}"),
            }
        }
    }

    pub async fn leave(&self) {
        let leave = async |(share, holding): (ShareId, Rc<Holding>)| {
            let _turn = holding.renewing.lock().await;
            self.files.leave(&self.caller, share, self.holder).await
        };
        let all = futures_util::future::join_all(self.holdings.take().into_iter().map(leave));
        if tokio::time::timeout(PATIENCE, all).await.is_err() {
            tracing::warn!("a share does not answer; it drops this mount's locks when the lease runs out");
        }
    }
}
