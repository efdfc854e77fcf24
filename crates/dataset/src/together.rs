//! Snapshots of several datasets at one instant, wherever their stores are.
//!
//! Invariant: no snapshot is taken until the writers of all are held back, and each counts only if its
//! own were still held when it was durable. So a write is in the snapshots only if all that were
//! acknowledged before it began are in them too.

use crate::directory::named;
use crate::manage::{self, Change, decide};
use crate::moving::by_name;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::sync::oneshot;
use varve_client::{Client, Operation};
use varve_cluster::StoreId;
use varve_io::{Error, ErrorKind, Result, error, fail};
use varve_store::{Access, DatasetId, Key, Store};

pub const MOST_TOGETHER: usize = 256;
/// Writers go on after this time, whatever has become of the one who asked.
const LONGEST_HOLD: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 3;

/// Dropping a sender lets the writers go.
#[derive(Default)]
struct Holds(RefCell<BTreeMap<(DatasetId, u64), oneshot::Sender<()>>>);

fn too_slow() -> Error {
    error!(Unavailable, "the datasets could not all be held still at once; see `varve status`, and try again")
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Freeze {
    name: String,
    attempt: u64,
    snapshot: Change,
}

impl Operation for Freeze {
    const METHOD: u16 = 450;
    const PATIENCE: Duration = Duration::from_secs(1);
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let dataset = named(store, None, &self.name)?;
        decide(store, &dataset, self.snapshot)?;
        let ((held, is_held), (release, released)) = (oneshot::channel(), oneshot::channel());
        let (owner, id) = (store.clone(), dataset.id());
        tokio::task::spawn_local(tokio::time::timeout(LONGEST_HOLD, async move {
            let _writers = owner.lock(Key::all_of(id), Access::Alone).await;
            let _ = held.send(());
            let _ = released.await;
        }));
        is_held.await.map_err(|_| too_slow())?;
        let holds = store.companion::<Holds>();
        holds.0.borrow_mut().retain(|_, release| !release.is_closed());
        holds.0.borrow_mut().insert((id, self.attempt), release);
        Ok(())
    }
}

/// Takes the snapshot if told to, and lets the writers go.
#[derive(Clone, Serialize, Deserialize)]
pub struct Thaw(Freeze, bool);

impl Operation for Thaw {
    const METHOD: u16 = 451;
    const PATIENCE: Duration = Duration::from_secs(1);
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let Self(Freeze { name, attempt, snapshot }, takes) = self;
        let id = named(store, None, &name)?.id();
        let hold = store.companion::<Holds>().0.borrow_mut().remove(&(id, attempt)).ok_or_else(too_slow)?;
        if takes {
            let _catalog = store.lock_catalog().await;
            let dataset = store.catalog().get(id).cloned().ok_or_else(too_slow)?;
            store.commit(decide(store, &dataset, snapshot)?, None).await?;
        }
        if hold.is_closed() { Err(too_slow()) } else { Ok(()) }
    }
}

async fn attempt(client: &Client, names: &[String], snapshot: &str, now_unix: u64) -> Result<()> {
    let (attempt, change) =
        (client.cores().random(), Change::Snapshot { name: snapshot.to_owned(), now_unix });
    let freeze = |name: &String| Freeze { name: name.clone(), attempt, snapshot: change.clone() };
    let hold = async |name: &String| {
        by_name(client, None, name, async |store| client.call(store, freeze(name)).await.map(|()| store))
            .await
    };
    let frozen = join_all(names.iter().map(hold)).await;
    let takes = frozen.iter().all(Result::is_ok);
    let thaw = async |(name, store): (&String, Result<StoreId>)| {
        client.call(store?, Thaw(freeze(name), takes)).await
    };
    let outcomes = join_all(names.iter().zip(frozen).map(thaw)).await;
    let failures = outcomes.iter().filter_map(|outcome| outcome.clone().err());
    let Some(failure) = failures.min_by_key(|error| error.kind == ErrorKind::Unavailable) else {
        return Ok(());
    };
    for (name, outcome) in names.iter().zip(outcomes).filter(|_| takes) {
        if outcome.err().is_none_or(|error| error.kind == ErrorKind::Unavailable) {
            match manage::change(client, name, Change::DeleteSnapshot { name: snapshot.to_owned() }).await {
                Err(error) if error.kind != ErrorKind::NotFound => {
                    tracing::warn!(
                        "{name}@{snapshot} may be left from a set of snapshots that has failed: {error}"
                    )
                }
                _ => {}
            }
        }
    }
    Err(failure)
}

pub fn check_names(names: &[String]) -> Result<()> {
    if !(1..=MOST_TOGETHER).contains(&names.len()) || BTreeSet::from_iter(names).len() < names.len() {
        fail!(Invalid, "name from 1 to {MOST_TOGETHER} datasets, each once");
    }
    names.iter().try_for_each(|name| crate::check_name("dataset", name))
}

/// If it fails, it deletes those that it has taken.
pub async fn snapshot(client: &Client, names: &[String], snapshot: &str, now_unix: u64) -> Result<()> {
    check_names(names)?;
    if let [name] = names {
        return manage::change(client, name, Change::Snapshot { name: snapshot.to_owned(), now_unix }).await;
    }
    let mut attempts = 1..ATTEMPTS;
    loop {
        match attempt(client, names, snapshot, now_unix).await {
            Err(error) if error == too_slow() && attempts.next().is_some() => {}
            outcome => return outcome,
        }
    }
}
