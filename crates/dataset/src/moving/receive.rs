//! The new store's side of a move. Each step may be repeated, also long after the move has ended.

use super::Attempt;
use super::send::{Fate, Inquire};
use crate::attributes::Attributes;
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::time::Duration;
use varve_client::{Client, Operation};
use varve_cluster::StoreId;
use varve_io::{Result, error};
use varve_store::{Action, Dataset, DatasetId, RequestRecords, Snapshot, Store, Transaction};

/// How often the new store asks whether the move is still under way.
const INQUIRE_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    /// Replies with its generation.
    Snapshot {
        name: String,
        attributes: Vec<u8>,
    },
    Requests(RequestRecords),
    /// Shows the copy. Replies with 1 if it has the name now, which it may since have lost.
    Arrive {
        dataset: DatasetId,
        name: String,
        attributes: Vec<u8>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Receive(pub Attempt, pub Step);

/// No dataset can have such a name.
fn hidden_name(attempt: Attempt) -> String {
    format!("/{:016x}", attempt.stamp)
}

fn copy_of(store: &Store, attempt: Attempt) -> Option<Rc<Dataset>> {
    store.catalog().named(&hidden_name(attempt)).cloned()
}

/// Makes the empty copy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Prepare(pub Attempt);

impl Operation for Prepare {
    const METHOD: u16 = 423;
    const REPEATABLE: bool = true;
    type Reply = (Attempt, DatasetId);

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let (Self(attempt), _catalog) = (self, store.lock_catalog().await);
        store.check()?;
        if let Some(copy) = copy_of(store, attempt) {
            return Ok((attempt, copy.id()));
        }
        let (id, attributes) =
            (store.catalog().next_id(), Attributes { arriving: Some(attempt), ..Attributes::default() });
        let create = Action::Create(Dataset::new(id, hidden_name(attempt), attributes.bytes(), None));
        store
            .commit(Transaction::default().change(id, create).beyond_quota(), None)
            .await
            .map(|()| (attempt, id))
    }

    fn follow_up((attempt, _): &Self::Reply, client: &Client, store: &Store) {
        tokio::task::spawn_local(mind(client.clone(), store.clone(), *attempt));
    }
}

impl Operation for Receive {
    const METHOD: u16 = 420;
    const REPEATABLE: bool = true;
    type Reply = u64;

    async fn run(self, store: &Store) -> Result<u64> {
        let Self(attempt, step) = self;
        if let Step::Requests(records) = step {
            return store.import_requests(records).await.map(|()| 0);
        }
        let _catalog = store.lock_catalog().await;
        store.check()?;
        let copy = || copy_of(store, attempt).ok_or_else(|| error!(Conflict, "its copy has been deleted"));
        let act = |dataset, action| Transaction::default().change(dataset, action).beyond_quota();
        match (step, copy()) {
            (Step::Snapshot { name, attributes }, Ok(before)) => {
                if before.snapshot(&name).is_none() {
                    let snapshot = Snapshot { name: name.clone(), generation: 0, attributes };
                    store.commit(act(before.id(), Action::Snapshot(snapshot)), None).await?;
                }
                Ok(copy()?.snapshot(&name).expect("it has just been taken").generation)
            }
            (Step::Arrive { dataset, name, attributes }, copy) => {
                if copy.is_ok_and(|copy| copy.id() == dataset) {
                    let show = act(dataset, Action::Rename(name.clone()))
                        .change(dataset, Action::SetAttributes(attributes));
                    // The dataset is nowhere else, so a full pool must not keep it hidden.
                    store.commit(show.freeing_space(), None).await?;
                }
                Ok(store.catalog().get(dataset).is_some_and(|found| found.name == name).into())
            }
            (_, copy) => copy.map(|_| 0),
        }
    }
}

/// Deletes the copy if the attempt ends without it.
pub async fn mind(client: Client, store: Store, attempt: Attempt) {
    while store.check_open().is_ok() && copy_of(&store, attempt).is_some() {
        let retired = client.reach().shelf.inventory().map.retired_stores.contains(&attempt.store);
        if retired
            || matches!(client.call(StoreId(attempt.store), Inquire(attempt)).await, Ok(Fate::Ended(_)))
        {
            // A stub goes only after the copy has been shown, so one that is still hidden is not needed.
            let _catalog = store.lock_catalog().await;
            if let Some(copy) = copy_of(&store, attempt) {
                let delete = Transaction::default().change(copy.id(), Action::Delete(()));
                let _ = store.commit(delete.freeing_space(), None).await;
            }
        }
        tokio::time::sleep(INQUIRE_EVERY).await;
    }
}
