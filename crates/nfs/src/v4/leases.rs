//! Keeps each client known to the shares that it uses, for as long as its lease lasts.
//!
//! Invariants: no stateid is honoured unless its share has lately confirmed the client's term. A
//! client takes no new lock in a share until those that it did not reclaim there are gone. The share
//! is told what the client has open only once it has reclaimed all, or unlinked files could be freed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::Instant;
use varve_share::{Caller, Fault, FileId, HolderId, Lock, LockMode, Outcome, Renewal, ShareId};

use super::V4;
use super::clients::Client;
use super::ranges::Ranges;
use super::status::{Done, Status};

/// What clients are told.
pub const LEASE: Duration = Duration::from_secs(60);
/// For a renewal that is on its way.
const LENIENCE: Duration = Duration::from_secs(5);
/// How long a share waits for a gateway. It covers a client's lease, and then its time to reclaim.
const HOLDER_LEASE_SECONDS: u32 = 150;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_secs(1);
const MAX_CLIENT_SHARES: usize = 256;

/// A client's standing in one share.
#[derive(Default)]
pub struct Tenancy {
    term: Cell<Option<u64>>,
    /// When the last renewal that succeeded was sent.
    renewed: Cell<Option<Instant>>,
    is_renewing: Cell<bool>,
    wants_open: Cell<bool>,
    /// The locks that the client had before this gateway knew it, until its reclaim is settled.
    /// `None` if the share had forgotten the client.
    inherited: RefCell<Option<Vec<(FileId, Lock)>>>,
    has_reclaimed: Cell<bool>,
}

impl Tenancy {
    fn is_due(&self, client: &Client, age: Duration) -> bool {
        let is_unsettled = self.wants_open.get() || self.inherited.borrow().is_some();
        self.renewed.get().is_none_or(|at| at.elapsed() > age)
            || (is_unsettled && !client.is_reclaiming.get())
    }

    pub fn term(&self) -> Option<u64> {
        self.term.get()
    }

    /// Has it renewed before its next use.
    pub fn doubt(&self) {
        self.renewed.set(None);
    }

    pub fn reclaim_open(&self) -> Done {
        Status::RECLAIM_BAD.unless(self.inherited.borrow().is_some())?;
        self.has_reclaimed.set(true);
        Ok(())
    }

    /// Whether the share has kept all those bytes for that owner. If so, nobody else has had them.
    pub fn has_kept(&self, file: FileId, lock: &Lock) -> bool {
        let mut missing = Ranges::of(lock.first, lock.last);
        for (kept_file, kept) in self.inherited.borrow().iter().flatten() {
            if (*kept_file, kept.owner) == (file, lock.owner) {
                missing.remove(kept.first, kept.last);
            }
        }
        // Nothing writes a snapshot, so its locks are not recorded.
        missing.is_empty() || file.view != FileId::PRESENT
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    /// The client has said that it is done, or has restarted.
    Asked,
    /// It may have moved to another node.
    Silent,
    /// It has been at another node, and is about to reclaim here.
    Returning,
}

impl V4 {
    /// The client's standing in the share, confirmed recently enough to outlast its lease.
    pub(super) async fn tenancy(&self, client: &Client, share: ShareId) -> Done<Rc<Tenancy>> {
        let tenancy = {
            let mut tenancies = client.tenancies.borrow_mut();
            Status::NOSPC.unless(tenancies.len() < MAX_CLIENT_SHARES || tenancies.contains_key(&share))?;
            tenancies.entry(share).or_default().clone()
        };
        self.refresh(client, share, &tenancy, LEASE).await?;
        Ok(tenancy)
    }

    async fn refresh(&self, client: &Client, share: ShareId, tenancy: &Tenancy, age: Duration) -> Done {
        if !tenancy.is_due(client, age) {
            return Ok(());
        }
        let _turn = self.turns.of_share(client.holder, share).await;
        // Joining, settling, starting afresh and listing the open files may each take a renewal.
        for _ in 0..4 {
            Status::EXPIRED.unless(!client.is_gone.get())?;
            // An earlier turn may have ended it.
            let is_current =
                client.tenancies.borrow().get(&share).is_some_and(|now| std::ptr::eq(&**now, tenancy));
            Status::DELAY.unless(is_current)?;
            if !tenancy.is_due(client, age) {
                return Ok(());
            }
            // Only a request begins a new term. A silent client may have restarted and mounted through
            // another node, and its old life must not push out the new one.
            let under =
                tenancy.term.get().filter(|_| age == RENEWAL_INTERVAL).map(|term| (client.holder, term));
            if let Err(fault) = self.renew(client, share, tenancy, under).await {
                if matches!(fault, Fault::Stale | Fault::Refused | Fault::NoHolder) {
                    self.states.borrow_mut().revoke_locks(client, share);
                    client.tenancies.borrow_mut().remove(&share);
                }
                return Err(fault.into());
            }
        }
        Status::DELAY.unless(!tenancy.is_due(client, age))
    }

    async fn renew(
        &self,
        client: &Client,
        share: ShareId,
        tenancy: &Tenancy,
        under: Option<(HolderId, u64)>,
    ) -> Outcome<()> {
        let (caller, holder, sent) = (client.caller(), client.holder, Instant::now());
        let is_listing = tenancy.wants_open.get() && !client.is_reclaiming.get();
        let open = is_listing.then(|| self.states.borrow().open_inodes(client, share));
        let renewal = Renewal { holder, life: client.verifier, lease_seconds: HOLDER_LEASE_SECONDS, open };
        let standing = self.files.renew(&Caller { under, ..caller.clone() }, share, renewal).await?;
        let has_lapsed = tenancy.term.get().is_some_and(|term| term != standing.term);
        if has_lapsed {
            tracing::warn!(
                "the NFS client at {} has lost its lease on a share, and any locks in it",
                client.peer
            );
            self.states.borrow_mut().revoke_locks(client, share);
            tenancy.inherited.take();
        } else if tenancy.term.get().is_none() && !standing.is_new {
            let locks = self.files.locks(&caller, share, holder).await?;
            tenancy.inherited.replace(Some(locks));
        }
        tenancy.term.set(Some(standing.term));
        tenancy.renewed.set(Some(sent));
        tenancy.wants_open.set(standing.wants_open || has_lapsed);
        if !client.is_reclaiming.get() {
            self.settle(client, share, tenancy).await?;
        }
        Ok(())
    }

    /// A close must not overtake a list that says the file is open.
    pub(super) async fn wait_for_listing(&self, client: &Client, share: ShareId) {
        if client.tenancies.borrow().get(&share).is_some_and(|tenancy| tenancy.wants_open.get()) {
            self.turns.of_share(client.holder, share).await;
        }
    }

    /// Drops the inherited locks that were not reclaimed.
    async fn settle(&self, client: &Client, share: ShareId, tenancy: &Tenancy) -> Outcome<()> {
        let Some(inherited) = tenancy.inherited.borrow().clone() else { return Ok(()) };
        let caller = client.caller();
        if tenancy.has_reclaimed.get() {
            for (file, lock) in inherited {
                let mut left = Ranges::of(lock.first, lock.last);
                if let Some(state) = self.states.borrow().lock_state(client, file, lock.owner) {
                    state.held.runs().iter().for_each(|&(first, last)| left.remove(first, last));
                }
                for &(first, last) in left.runs() {
                    self.unlock(client, file, lock.owner, (first, last)).await?;
                }
            }
        } else if !inherited.is_empty() {
            // Should another gateway still serve them, the new term tells it of the loss.
            self.files.leave(&caller, share, client.holder).await?;
            tenancy.term.set(None);
            tenancy.doubt();
        }
        tenancy.inherited.take();
        tenancy.wants_open.set(true);
        Ok(())
    }

    /// It also succeeds if the file or the holder is gone, as the lock has gone with it.
    pub(super) async fn unlock(
        &self,
        client: &Client,
        file: FileId,
        owner: u64,
        range: (u64, u64),
    ) -> Outcome<()> {
        let (mode, (first, last)) = (LockMode::Unlock.into(), range);
        let lock =
            Lock { holder: client.holder.0, owner, mode, first, last, is_flock: false, pid: client.mark() };
        match self.files.lock(&client.caller(), file, lock, false).await {
            Ok(_) | Err(Fault::Stale | Fault::NoHolder) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    /// Forgets a client. The tasks tell its shares.
    pub(super) fn dismiss(self: &Rc<Self>, client: &Rc<Client>, parting: Parting) -> Vec<JoinHandle<()>> {
        client.is_gone.set(true);
        self.clients.borrow_mut().remove(client);
        if client.items.get() > 0 {
            self.states.borrow_mut().remove_all(|state| state.is_of(client));
        }
        let leave = |share| {
            let (server, client) = (self.clone(), client.clone());
            spawn_local(async move {
                if let Err(fault) = server.leave(&client, share, parting).await {
                    tracing::debug!("the NFS client at {} is left to lapse: {fault}", client.peer);
                }
            })
        };
        let is_to_leave = |tenancy: &Tenancy| match parting {
            Parting::Asked => true,
            // If this node has been paused or cut off, the silence may be its own.
            Parting::Silent => {
                tenancy.renewed.get().is_some_and(|at| at.elapsed() < RENEWAL_INTERVAL + LENIENCE)
            }
            Parting::Returning => false,
        };
        let tenancies = client.tenancies.take().into_iter();
        tenancies.filter(|(_, tenancy)| is_to_leave(tenancy)).map(|(share, _)| leave(share)).collect()
    }

    /// The holder stays if another gateway may be serving the client. If none is, it lapses.
    async fn leave(&self, client: &Client, share: ShareId, parting: Parting) -> Outcome<()> {
        let _turn = self.turns.of_share(client.holder, share).await;
        let locks = self.files.locks(&client.caller(), share, client.holder).await?;
        let are_all_ours = locks.iter().all(|(_, lock)| lock.pid == client.mark());
        if are_all_ours && (parting == Parting::Asked || !locks.is_empty()) {
            self.files.leave(&client.caller(), share, client.holder).await?;
        }
        Ok(())
    }

    pub(super) fn start_tending(self: &Rc<Self>) {
        if self.is_tended.replace(true) {
            return;
        }
        let server = Rc::downgrade(self);
        spawn_local(async move {
            loop {
                tokio::time::sleep(TICK).await;
                let Some(server) = server.upgrade() else { return };
                server.tend();
            }
        });
    }

    fn tend(self: &Rc<Self>) {
        let clients: Vec<_> = self.clients.borrow().all().cloned().collect();
        if clients.iter().any(|client| client.revoked.get() > 0) {
            self.states.borrow_mut().forget_revoked();
        }
        for client in clients {
            if client.running.get() == 0 && client.heard.get().elapsed() > LEASE + LENIENCE {
                self.dismiss(&client, Parting::Silent);
                continue;
            }
            for (&share, tenancy) in client.tenancies.borrow().iter() {
                if tenancy.is_due(&client, RENEWAL_INTERVAL) && !tenancy.is_renewing.replace(true) {
                    let (server, client, tenancy) = (self.clone(), client.clone(), tenancy.clone());
                    spawn_local(async move {
                        // The next tick tries again.
                        _ = server.refresh(&client, share, &tenancy, RENEWAL_INTERVAL).await;
                        tenancy.is_renewing.set(false);
                    });
                }
            }
        }
    }
}

type TurnKey = (HolderId, ShareId, Option<FileId>);

/// Lets a holder do one thing at a time to a file, or to its standing in a share, in the order asked.
/// A file's turn is taken before a share's. There is an entry only while a request has or awaits it.
#[derive(Default)]
pub struct Turns(RefCell<BTreeMap<TurnKey, Arc<Mutex<()>>>>);

pub struct Turn<'a> {
    turns: &'a Turns,
    key: TurnKey,
    guard: OwnedMutexGuard<()>,
}

impl Turns {
    pub async fn of_file(&self, holder: HolderId, file: FileId) -> Turn<'_> {
        self.take((holder, file.share, Some(file))).await
    }

    async fn of_share(&self, holder: HolderId, share: ShareId) -> Turn<'_> {
        self.take((holder, share, None)).await
    }

    async fn take(&self, key: TurnKey) -> Turn<'_> {
        let mutex = self.0.borrow_mut().entry(key).or_default().clone();
        Turn { turns: self, key, guard: mutex.lock_owned().await }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // The table's and this one's.
        if Arc::strong_count(OwnedMutexGuard::mutex(&self.guard)) == 2 {
            self.turns.0.borrow_mut().remove(&self.key);
        }
    }
}
