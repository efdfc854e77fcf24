//! The old store's side of a move.

use super::copier::{Copier, Source};
use super::receive::{Prepare, Receive, Step};
use super::{Attempt, Forward, PAUSE, forward_name, stub_of};
use crate::attributes::Attributes;
use crate::directory::{Target, named};
use crate::rules::MAX_SIZE_BYTES;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use std::marker::PhantomData;
use std::rc::Rc;
use varve_client::{Client, Operation};
use varve_cluster::{NameRecord, Revision, StoreId};
use varve_io::{Error, Result, error, fail};
use varve_store::{Action, Dataset, DatasetId, Moment, Store, Transaction, Transfer};

/// Starts a move.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Send<C> {
    name: String,
    to: StoreId,
    stamp: u64,
    copier: PhantomData<fn() -> C>,
}

impl<C> Send<C> {
    pub fn new(name: &str, to: StoreId, stamp: u64) -> Self {
        Self { name: name.to_owned(), to, stamp, copier: PhantomData }
    }
}

impl<C> Clone for Send<C> {
    fn clone(&self) -> Self {
        Self::new(&self.name, self.to, self.stamp)
    }
}

impl<C: Copier> Operation for Send<C> {
    const METHOD: u16 = C::METHOD;
    type Reply = Attempt;

    async fn run(self, store: &Store) -> Result<Attempt> {
        let _catalog = store.lock_catalog().await;
        let dataset = named(store, Some(C::KIND), &self.name)?;
        if self.to == store.id()
            || store.transfers().get(dataset.id()).is_some_and(|other| other.is_running())
        {
            fail!(Conflict, "{} is already being moved", self.name);
        }
        let Attributes { import, held, .. } = Attributes::read(&dataset.attributes)?;
        // Such a one is emptied by a rollback to the first generation, in which its copy could have data.
        if held.is_some_and(|held| held.is_new) {
            fail!(
                Conflict,
                "{} is still receiving its first stream; move it when that has arrived",
                self.name
            );
        } else if import.is_some() {
            fail!(Conflict, "{} is still being imported; run `varve import wait {0}` first", self.name);
        }
        // The snapshots must be settled: a change that failed could otherwise still take effect.
        store.barrier().await?;
        store.transfers().begin(dataset.id(), self.stamp);
        Ok(Attempt { store: store.id().0, dataset: dataset.id, stamp: self.stamp, to: self.to.0 })
    }

    fn follow_up(&attempt: &Attempt, client: &Client, store: &Store) {
        let id = DatasetId(attempt.dataset);
        if let Some((dataset, transfer)) = store.catalog().get(id).cloned().zip(store.transfers().get(id)) {
            let sender = Sender { client: client.clone(), store: store.clone(), attempt, dataset, transfer };
            tokio::task::spawn_local(sender.run::<C>());
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Fate {
    Copying {
        done_bytes: u64,
        total_bytes: u64,
    },
    Departed,
    /// For good: it has failed, or its owner has changed, or all its steps are done.
    Ended(Option<Error>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Inquire(pub Attempt);

impl Operation for Inquire {
    const METHOD: u16 = 422;
    const REPEATABLE: bool = true;
    type Reply = Fate;

    async fn run(self, store: &Store) -> Result<Fate> {
        let (Self(attempt), dataset) = (&self, DatasetId(self.0.dataset));
        store.check()?;
        let transfer = store.transfers().get(dataset).filter(|transfer| transfer.stamp == attempt.stamp);
        if let Some(transfer) = transfer.as_ref().filter(|transfer| transfer.is_running()) {
            let done_bytes = transfer.copied_bytes.get();
            return Ok(Fate::Copying {
                done_bytes,
                total_bytes: store.stored_bytes(dataset).max(done_bytes),
            });
        }
        if stub_of(store, dataset).is_some_and(|(_, forward)| forward.attempt == *attempt) {
            return Ok(Fate::Departed);
        }
        store.barrier().await?;
        Ok(Fate::Ended(transfer.and_then(|transfer| transfer.failure.borrow().clone())))
    }
}

struct Sender {
    client: Client,
    store: Store,
    attempt: Attempt,
    /// As it was at the start. Its snapshots cannot change during the move.
    dataset: Rc<Dataset>,
    transfer: Rc<Transfer>,
}

impl Sender {
    async fn run<C: Copier>(self) {
        let (id, outcome) = (self.dataset.id(), self.send::<C>().await);
        match outcome {
            Err(error) if self.store.catalog().get(id).is_some() => self.transfer.fail(error),
            _ => self.store.transfers().forget(id),
        }
        conclude(self.client, self.store, id).await;
    }

    async fn tell(&self, step: Step) -> Result<u64> {
        self.client.call(StoreId(self.attempt.to), Receive(self.attempt, step)).await
    }

    async fn send<C: Copier>(&self) -> Result<()> {
        let to = StoreId(self.attempt.to);
        let (_, copy) = self.client.call(to, Prepare(self.attempt)).await?;
        let target = Target {
            kind: C::KIND,
            size_bytes: MAX_SIZE_BYTES,
            read_only: false,
            allow: vec![],
            core: 0,
            store: to,
            dataset: copy,
            moment: Moment::NOW,
            client: None,
            last_rollback: None,
            payer: None,
            rate: Default::default(),
        };
        let copier = C::begin(&self.client, &target).await?;
        let source =
            Source { store: self.store.clone(), dataset: self.dataset.id(), transfer: self.transfer.clone() };
        let mut forward = Forward {
            attempt: self.attempt,
            dataset: copy.0,
            last_rollback: self.dataset.last_rollback(),
            ..Forward::default()
        };
        let mut last = None;
        for snapshot in &self.dataset.snapshots {
            let moment = Moment(snapshot.generation);
            copier.copy_moment(&source, last.replace(moment), moment).await?;
            let step =
                Step::Snapshot { name: snapshot.name.clone(), attributes: snapshot.attributes.clone() };
            forward.new_generations.push(self.tell(step).await?);
            forward.old_generations.push(snapshot.generation);
        }
        copier.copy_moment(&source, last, Moment::NOW).await?;
        let requests = async || {
            let parts = self.store.export_requests().into_iter();
            try_join_all(parts.map(|part| self.tell(Step::Requests(part)))).await.map(drop)
        };
        let _writers = source.finish(&copier, requests).await?;
        self.depart(forward).await
    }

    /// The caller holds the writers back, and the copy is complete.
    async fn depart(&self, forward: Forward) -> Result<()> {
        let (store, id) = (&self.store, self.dataset.id());
        let _catalog = store.lock_catalog().await;
        let dataset =
            store.catalog().get(id).cloned().ok_or_else(|| error!(NotFound, "it has been deleted"))?;
        let attributes = Attributes { departed: Some(forward), ..Attributes::read(&dataset.attributes)? };
        let stub = Dataset::new(store.catalog().next_id(), dataset.name.clone(), attributes.bytes(), None);
        store.sessions().suspend(id);
        let depart =
            Transaction::default().change(id, Action::Delete(())).change(stub.id(), Action::Create(stub));
        store.commit(depart.freeing_space(), None).await
    }
}

/// Takes the last steps for a dataset that has departed, for as long as that takes.
pub async fn conclude(client: Client, store: Store, dataset: DatasetId) {
    while store.check_open().is_ok()
        && let Some((stub, forward)) = stub_of(&store, dataset)
    {
        if let Err(error) = hand_over(&client, &store, stub, forward).await {
            tracing::debug!("{} cannot finish a move, and will try again: {error}", store.id());
            tokio::time::sleep(PAUSE).await;
        }
    }
}

async fn hand_over(client: &Client, store: &Store, stub: DatasetId, forward: Forward) -> Result<()> {
    store.check()?;
    // Only then is the stub one that every later owner will find.
    store.barrier().await?;
    let Some(found) = store.catalog().get(stub).cloned() else { return Ok(()) };
    let (name, records) = (&found.name, client.records());
    let attributes = Attributes { departed: None, ..Attributes::read(&found.attributes)? }.bytes();
    // Read before the new store is asked: if it has the name then, this is not a later dataset's record.
    let reserved = records.get::<NameRecord>(name).await?.filter(|old| old.record.store == store.id().0);
    let arrive = Step::Arrive { dataset: DatasetId(forward.dataset), name: name.clone(), attributes };
    let has_name = client.call(StoreId(forward.attempt.to), Receive(forward.attempt, arrive)).await? == 1;
    let forward_name = forward_name(forward.attempt.store, forward.attempt.dataset);
    records.swap(&forward_name, Revision::default(), Some(&forward)).await?;
    if let Some(old) = reserved.filter(|_| has_name) {
        let record = NameRecord { store: forward.attempt.to, stamp: forward.attempt.stamp, ..old.record };
        records.swap(name, old.revision, Some(&record)).await?;
    }
    let _catalog = store.lock_catalog().await;
    store.commit(Transaction::default().change(stub, Action::Delete(())).freeing_space(), None).await
}
