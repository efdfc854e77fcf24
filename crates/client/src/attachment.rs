//! A gateway's side of a session: one client's requests, carried from owner to owner.
//!
//! Invariants:
//! - After any request has ended in doubt, nothing is sent until the session has been resumed. That
//!   fences all that was sent before and settles what it did, so a repeat takes effect once.
//! - An attachment ends with its node's lease. A node that has lost its lease has been away, and
//!   what its clients sent before that may be older than what they have since written elsewhere.

use crate::bulk::Lots;
use crate::route::Backoff;
use crate::{Client, Operation, Pacer, offline};
use serde::{Deserialize, Serialize};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;
use tokio::sync::{Mutex, Notify};
use varve_cluster::{Lease, NodeId, StoreId};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Error, ErrorKind, LocalFuture, Result, error, fail};
use varve_store::{
    DatasetId, Moment, REQUEST_WINDOW, RequestId, STALLED_AFTER, SessionId, Store, interrupted,
};

/// How long a request waits for a cluster that cannot serve it.
const PATIENCE: Duration = Duration::from_secs(180);
const ATTACH_PATIENCE: Duration = Duration::from_secs(15);

/// What a dataset's operation needs to begin or resume a session, once it has checked that it may.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Attach {
    session: SessionId,
    gateway: NodeId,
    since: Option<u64>,
}

impl Attach {
    pub fn is_first(&self) -> bool {
        self.since.is_none()
    }

    pub fn session(&self) -> SessionId {
        self.session
    }

    /// The caller holds the catalog, and replies with the result.
    pub async fn run(self, store: &Store, dataset: DatasetId, moment: Moment) -> Result<u64> {
        let remote = store.node().is_some_and(|node| node != self.gateway);
        store.begin_session(self.session, (dataset, moment), remote, self.since).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Touch(pub SessionId);

impl Operation for Touch {
    const METHOD: u16 = 200;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        store.sessions().get(self.0).map(drop)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Detach(u64);

impl Operation for Detach {
    const METHOD: u16 = 201;
    const REPEATABLE: bool = true;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        store.end_session(self.0);
        Ok(())
    }
}

/// Dropping it ends the session.
pub struct Attachment(pub(crate) Rc<Shared>);

pub(crate) struct Shared {
    pub client: Client,
    /// It changes if the dataset moves.
    pub store: Cell<StoreId>,
    pub lots: Lots,
    pacer: Rc<Pacer>,
    attach: Box<dyn Fn(StoreId, Attach) -> LocalFuture<'static, Result<u64>>>,
    follow: Box<dyn Fn() -> LocalFuture<'static, Result<Option<StoreId>>>>,
    lease: Lease,
    session: Cell<SessionId>,
    /// The store's clock at a time before any request that is still unanswered.
    since: Cell<Option<u64>>,
    interrupted: Cell<bool>,
    resuming: Mutex<()>,
    fenced: Cell<bool>,
    refused: OnceCell<Error>,
    /// For each change from `floor` on, whether it has been answered.
    answered: RefCell<VecDeque<bool>>,
    floor: Cell<u64>,
    window_moved: Notify,
}

/// A change's number, for as long as it may be sent.
pub(crate) struct Ticket<'a>(&'a Shared, u64);

impl Ticket<'_> {
    pub fn id(&self) -> RequestId {
        RequestId { number: self.1, floor: self.0.floor.get() }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let Self(shared, number) = *self;
        let mut answered = shared.answered.borrow_mut();
        let was_full = answered.len() as u64 >= REQUEST_WINDOW;
        answered[(number - shared.floor.get()) as usize] = true;
        while answered.pop_front_if(|answered| *answered).is_some() {
            shared.floor.update(|floor| floor + 1);
        }
        if was_full {
            shared.window_moved.notify_waiters();
        }
    }
}

impl Attachment {
    /// `make` gives the operation that begins the session, and resumes it at each later owner. When
    /// that fails, `follow` says which store the dataset has moved to, if it has.
    pub async fn begin<O: Operation<Reply = u64>>(
        client: &Client,
        store: StoreId,
        pacer: Rc<Pacer>,
        make: impl Fn(Attach) -> O + 'static,
        follow: impl Fn() -> LocalFuture<'static, Result<Option<StoreId>>> + 'static,
    ) -> Result<Self> {
        let (sender, mut backoff) = (client.clone(), Backoff::new());
        let attach = move |store, attach| -> LocalFuture<'static, _> {
            let (client, operation) = (sender.clone(), make(attach));
            Box::pin(async move { client.send(store, operation).await? })
        };
        // A lease that has lapsed may turn out to have ended, and would take the attachment with it.
        while !client.cores().lease().holds() {
            backoff.wait(ATTACH_PATIENCE, no_lease()).await?;
        }
        let attachment = Self(Rc::new(Shared {
            client: client.clone(),
            store: Cell::new(store),
            lots: Lots::default(),
            pacer,
            attach: Box::new(attach),
            follow: Box::new(follow),
            lease: client.cores().lease(),
            session: Cell::new(SessionId { caller: client.cores().random(), attempt: 0 }),
            since: Cell::new(None),
            interrupted: Cell::new(true),
            resuming: Mutex::new(()),
            fenced: Cell::new(false),
            refused: OnceCell::new(),
            answered: RefCell::default(),
            floor: Cell::new(1),
            window_moved: Notify::new(),
        }));
        attachment.0.resume(&mut backoff, ATTACH_PATIENCE).await?;
        if client.cores().is_clustered() {
            tokio::task::spawn_local(keep(Rc::downgrade(&attachment.0)));
        }
        Ok(attachment)
    }

    /// The dataset says which of its operations count.
    pub fn pacer(&self) -> &Pacer {
        &self.0.pacer
    }

    /// Runs an operation that changes nothing.
    pub async fn ask<O: Operation>(&self, make: impl Fn(SessionId) -> O) -> Result<O::Reply> {
        self.0.perform(make).await
    }

    /// Runs an operation whose transactions each go [`varve_store::Transaction::once`]. Its future
    /// must not be dropped.
    pub async fn change<O: Operation>(&self, make: impl Fn(SessionId, RequestId) -> O) -> Result<O::Reply> {
        let ticket = self.0.ticket().await;
        self.0.perform(|session| make(session, ticket.id())).await
    }

    /// No request will succeed again, but those of a new attachment might.
    pub fn has_ended(&self) -> bool {
        self.0.lease.has_ended() || self.0.refused.get().is_some()
    }

    /// The connection is gone. Writes that have not yet entered the journal fail from now on.
    pub fn fence(&self) {
        if !self.0.fenced.replace(true) {
            self.0.detach();
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.fence();
    }
}

fn no_lease() -> Error {
    error!(Unavailable, "this node is cut off from the cluster; see `varve status`")
}

impl Client {
    /// Runs `operation` without waiting for it. This is safe in a destructor.
    pub(crate) fn post(&self, store: StoreId, operation: impl Operation) {
        let core = self.cores().owner(store).unwrap_or(self.core());
        self.cores().spawn(core, move |client| async move { drop(client.call(store, operation).await) });
    }
}

impl Shared {
    fn check(&self) -> Result<()> {
        if self.lease.has_ended() && !broken(Fault::ResumeStalled) {
            fail!(Conflict, "this node was cut off from the cluster; connect again");
        }
        if self.fenced.get() {
            fail!(Conflict, "this connection has been ended");
        }
        self.refused.get().cloned().map_or(Ok(()), Err)
    }

    pub async fn ticket(&self) -> Ticket<'_> {
        while self.answered.borrow().len() as u64 >= REQUEST_WINDOW {
            self.window_moved.notified().await;
        }
        let mut answered = self.answered.borrow_mut();
        answered.push_back(false);
        Ticket(self, self.floor.get() + answered.len() as u64 - 1)
    }

    /// A single machine has no other owner to wait for, but the dataset may have moved.
    fn calls_for_resuming(&self, error: &Error) -> bool {
        self.may_pass(error) || *error == offline(self.store.get())
    }

    fn may_pass(&self, error: &Error) -> bool {
        error.kind == ErrorKind::Unavailable
            && (self.client.cores().is_clustered() || *error == interrupted())
    }

    /// One try. Fails with `Unavailable` if the session has to be resumed first.
    pub async fn attempt<O: Operation>(&self, make: impl FnOnce(SessionId) -> O) -> Result<O::Reply> {
        self.check()?;
        if self.interrupted.get() {
            return Err(interrupted());
        }
        let session = self.session.get();
        let outcome = self.client.send(self.store.get(), make(session)).await.and_then(|outcome| outcome);
        if outcome.as_ref().is_err_and(|error| self.calls_for_resuming(error))
            && self.session.get() == session
        {
            self.interrupted.set(true);
        }
        outcome
    }

    pub async fn perform<O: Operation>(&self, make: impl Fn(SessionId) -> O) -> Result<O::Reply> {
        let mut backoff = None;
        loop {
            match self.attempt(&make).await {
                Err(error) if self.calls_for_resuming(&error) => {
                    let backoff = backoff.get_or_insert_with(Backoff::new);
                    let recover = async {
                        backoff.wait(PATIENCE, error).await?;
                        self.resume(backoff, PATIENCE).await
                    };
                    Box::pin(recover).await?;
                }
                outcome => return outcome,
            }
        }
    }

    fn detach(&self) {
        let caller = self.session.get().caller;
        match self.client.owned(self.store.get()) {
            Ok(store) => store.end_session(caller),
            Err(_) => self.client.post(self.store.get(), Detach(caller)),
        }
    }

    async fn resume(&self, backoff: &mut Backoff, patience: Duration) -> Result<()> {
        let _turn = self.resuming.lock().await;
        while self.interrupted.get() {
            self.check()?;
            let session = SessionId { attempt: self.session.get().attempt + 1, ..self.session.get() };
            self.session.set(session);
            let in_doubt = !self.answered.borrow().is_empty();
            let since = self.since.get().map(|since| if in_doubt { since } else { u64::MAX });
            let gateway = self.client.reach().shelf.this;
            let mut outcome = (self.attach)(self.store.get(), Attach { session, gateway, since }).await;
            if self.fenced.get() {
                // The owner may have heard of the fence before it began this session.
                self.detach();
                self.check()?;
            }
            if outcome.is_err() {
                match (self.follow)().await {
                    Ok(Some(store)) => {
                        self.store.set(store);
                        continue;
                    }
                    Ok(None) => {}
                    Err(error) => outcome = Err(error),
                }
            }
            match outcome {
                // Looked at only now, when the owner knows the session and a reconnection would suspend it.
                Ok(_) if !self.lease.holds() && !broken(Fault::ResumeStalled) => {
                    backoff.wait(patience, no_lease()).await?
                }
                Ok(clock) => {
                    self.since.set(self.since.get().filter(|_| in_doubt).or(Some(clock)));
                    self.interrupted.set(false);
                }
                Err(error) if self.may_pass(&error) => backoff.wait(patience, error).await?,
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                // A later owner would not know that this one has refused.
                Err(error) => return Err(self.refused.get_or_init(|| error).clone()),
            }
        }
        Ok(())
    }
}

/// Shows the owner that the gateway is there, and has each new owner learn that the dataset is in use.
async fn keep(shared: Weak<Shared>) {
    loop {
        tokio::time::sleep(STALLED_AFTER / 5).await;
        let Some(shared) = shared.upgrade() else { return };
        let outcome = match shared.attempt(Touch).await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                shared.resume(&mut Backoff::new(), Duration::ZERO).await
            }
            outcome => outcome,
        };
        if outcome.is_err_and(|error| error.kind != ErrorKind::Unavailable) {
            return;
        }
    }
}
