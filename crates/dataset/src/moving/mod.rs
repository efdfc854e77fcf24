//! Moves a dataset with its snapshots to another store, while it is in use.
//!
//! 1. The old store's owner copies it to a hidden dataset of the new store, as any gateway would.
//! 2. It holds the writers back, and copies the rest, and the record of which requests are done.
//! 3. One transaction of the old store deletes the dataset and leaves a *stub* under its name.
//! 4. Whoever owns the old store then shows the copy, leaves a forwarding record for gateways, points
//!    the name at the new store, and deletes the stub. Each of these may be repeated.
//!
//! Invariant: step 3 alone decides. Until then the dataset is whole where it was, and the new store
//! deletes its copy once the old one says that the attempt has ended. So a recovery from the drives
//! comes to the same answer.

mod batch;
mod copier;
mod everything;
mod receive;
mod send;

pub use batch::{is_much, take_batch};
pub use copier::{Copier, Source};
pub(crate) use everything::{Commit, Load};
pub use everything::{Everything, WithRows};
pub(crate) use receive::{Prepare, Receive};
pub(crate) use send::Inquire;

use crate::attributes::{Attributes, Kind};
use crate::directory::{STANDS_IN, Target, store_of};
use send::{Fate, Send};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_client::{Client, Operation};
use varve_cluster::{Record, StoreId};
use varve_io::{Error, ErrorKind, Progress, Result, error};
use varve_store::{Dataset, DatasetId, Moment, Store};

const PAUSE: Duration = Duration::from_millis(100);
/// How often a move starts again because the old store has changed owners.
const ATTEMPTS: u32 = 4;
/// How long a request by name waits for the last steps of a move.
const PATIENCE: Duration = Duration::from_secs(15);

/// One attempt to move one dataset.
#[derive(Clone, Copy, PartialEq, prost::Message, serde::Serialize, serde::Deserialize)]
pub struct Attempt {
    /// Where the dataset was.
    #[prost(uint32, tag = "1")]
    store: u32,
    #[prost(uint32, tag = "2")]
    dataset: u32,
    /// Random.
    #[prost(fixed64, tag = "3")]
    stamp: u64,
    /// The new store.
    #[prost(uint32, tag = "4")]
    to: u32,
}

/// Where a dataset has gone. In the cluster state it is named by the store and dataset that it left.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Forward {
    #[prost(message, required, tag = "1")]
    attempt: Attempt,
    /// In the new store.
    #[prost(uint32, tag = "2")]
    dataset: u32,
    /// The dataset's last rollback when it left.
    #[prost(uint64, optional, tag = "3")]
    last_rollback: Option<u64>,
    /// The generations of its snapshots, before and after.
    #[prost(uint64, repeated, tag = "4")]
    old_generations: Vec<u64>,
    #[prost(uint64, repeated, tag = "5")]
    new_generations: Vec<u64>,
}

impl Record for Forward {
    const PREFIX: &'static str = "moved/";
}

fn forward_name(store: u32, dataset: u32) -> String {
    format!("{store}/{dataset}")
}

pub(crate) fn is_arriving(dataset: &Dataset) -> bool {
    Attributes::read(&dataset.attributes).is_ok_and(|found| found.arriving.is_some())
}

fn just_moved(name: &str) -> Error {
    error!(Conflict, "{name} is arriving in another pool; try again, or see `varve status`")
}

/// Fails for a stub, with an error that [`by_name`] waits out.
pub(crate) fn check_not_departed(dataset: &Dataset) -> Result<()> {
    Attributes::read(&dataset.attributes)?.departed.map_or(Ok(()), |_| Err(just_moved(&dataset.name)))
}

fn stub_of(store: &Store, dataset: DatasetId) -> Option<(DatasetId, Forward)> {
    let departed = |stub: &Dataset| Some((stub.id(), Attributes::read(&stub.attributes).ok()?.departed?));
    store
        .catalog()
        .all()
        .filter_map(|stub| departed(stub))
        .find(|(_, forward)| forward.attempt.dataset == dataset.0)
}

/// Whether the dataset has left, and gateways cannot yet be sure to find it.
pub(crate) fn is_leaving(store: &Store, dataset: DatasetId) -> bool {
    stub_of(store, dataset).is_some()
}

/// The same dataset or snapshot in the store that it has moved to, if it has.
pub(crate) async fn follow(client: &Client, target: &Target) -> Result<Option<Target>> {
    let found = client.records().get::<Forward>(&forward_name(target.store.0, target.dataset.0)).await?;
    let follow = |forward: Forward| {
        let moment = match target.moment {
            Moment::NOW => (forward.last_rollback == target.last_rollback).then_some(Moment::NOW)?,
            Moment(old) => {
                Moment(*forward.new_generations.get(forward.old_generations.binary_search(&old).ok()?)?)
            }
        };
        let (store, dataset) = (StoreId(forward.attempt.to), DatasetId(forward.dataset));
        let last_rollback = target.last_rollback.filter(|_| target.last_rollback == STANDS_IN);
        Some(Target { store, dataset, moment, last_rollback, ..target.clone() })
    };
    Ok(found.and_then(|found| follow(found.record)))
}

/// Asks the store that has the dataset, and asks again if the dataset has just left it.
pub async fn by_name<T>(
    client: &Client,
    kind: Option<Kind>,
    name: &str,
    ask: impl AsyncFn(StoreId) -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        let store = store_of(client, kind, name).await?;
        match ask(store).await {
            Err(error) if error == just_moved(name) && began.elapsed() < PATIENCE => sleep(PAUSE / 10).await,
            Err(error)
                if error.kind == ErrorKind::NotFound && store_of(client, kind, name).await? != store => {}
            outcome => return outcome,
        }
    }
}

/// Lets other nodes start moves of one kind of dataset on the client's core.
pub fn serve<C: Copier>(server: &mut varve_rpc::Server, client: &Client) {
    client.answer::<Send<C>>(server);
}

/// Takes up the moves that an earlier owner of the store has left unfinished.
pub fn resume(client: &Client, store: &Store) {
    for dataset in store.catalog().all() {
        let Ok(Attributes { arriving, departed, .. }) = Attributes::read(&dataset.attributes) else {
            continue;
        };
        let (client, store) = (client.clone(), store.clone());
        if let Some(forward) = departed {
            tokio::task::spawn_local(send::conclude(client, store, DatasetId(forward.attempt.dataset)));
        } else if let Some(attempt) = arriving {
            tokio::task::spawn_local(receive::mind(client, store, attempt));
        }
    }
}

/// Returns when the dataset is served from `to`. The move goes on if the future is dropped.
pub async fn move_to_store<C: Copier>(
    client: &Client,
    name: &str,
    to: StoreId,
    progress: &Progress,
) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let send = async |store| client.call(store, Send::<C>::new(name, to, client.cores().random())).await;
        let attempt = by_name(client, Some(C::KIND), name, send).await?;
        let mut heard = Instant::now();
        let failure = loop {
            match client.call(StoreId(attempt.store), Inquire(attempt)).await {
                Ok(Fate::Copying { done_bytes, total_bytes }) => {
                    heard = Instant::now();
                    progress.set(done_bytes, total_bytes);
                }
                Ok(Fate::Ended(failure)) => break failure,
                Ok(Fate::Departed) | Err(_) if heard.elapsed() < 4 * Inquire::PATIENCE => {}
                Ok(Fate::Departed) => return Err(just_moved(name)),
                Err(error) => return Err(error),
            }
            sleep(PAUSE).await;
        };
        let forward = client.records().get::<Forward>(&forward_name(attempt.store, attempt.dataset)).await?;
        if forward.is_some_and(|forward| forward.record.attempt == attempt) {
            let (_, total_bytes) = progress.get();
            progress.set(total_bytes, total_bytes);
            return Ok(());
        }
        if let Some(failure) = failure.filter(|failure| failure.kind != ErrorKind::Unavailable) {
            return Err(failure.about(format!("{name} stays where it was")));
        }
    }
    Err(error!(
        Unavailable,
        "{name} stays where it was, as its move keeps being cut short; see `varve status`"
    ))
}
