//! The task that drops holders which have lapsed, and frees the orphans that nobody has open.
//!
//! It works through a session, as a gateway does, so a rollback fences it too.

use super::live::Lives;
use super::place::Place;
use crate::call::{Caller, Request};
use crate::fault::Outcome;
use crate::file::{FileId, ShareId, Time};
use crate::rows;
use futures_util::future::join_all;
use std::time::Duration;
use tokio::time::sleep;
use varve_dataset::{Attributes, Kind};
use varve_io::breathe;
use varve_store::{Dataset, DatasetId, Moment, SessionId, Store};

const TICK: Duration = Duration::from_secs(5);
const BATCH_ROWS: usize = 128;
/// Gateways' callers are random, and the tenders of buckets have the two below.
const SESSION: SessionId = SessionId { caller: 2, attempt: 1 };

/// Tends the store's shares for as long as it is open.
pub fn tend(store: &Store) {
    tokio::task::spawn_local(patrol(store.clone()));
}

fn share_of(dataset: &Dataset) -> Option<(DatasetId, ShareId)> {
    let found = Attributes::read(&dataset.attributes).ok()?;
    (found.kind() == Kind::Share && found.is_tended()).then(|| (dataset.id(), ShareId(found.incarnation())))
}

async fn patrol(store: Store) {
    loop {
        sleep(TICK).await;
        if store.check_open().is_err() {
            return;
        }
        store.companion::<Lives>().age(&store);
        let shares: Vec<_> = store.catalog().all().filter_map(|dataset| share_of(dataset)).collect();
        for (dataset, share) in shares {
            if let Err(error) = Box::pin(visit(&store, dataset, share)).await {
                tracing::debug!("{} cannot tend a share, and will try again: {error}", store.id());
            }
            store.end_session(SESSION.caller);
            breathe().await;
        }
    }
}

async fn visit(store: &Store, dataset: DatasetId, share: ShareId) -> Outcome<()> {
    let (start, end) = (rows::key(0, rows::HOLDERS, &[]), rows::key(0, rows::ORPHANS + 1, &[]));
    let any = store.scan(dataset, &start[..]..&end, Moment::NOW, 1).await?;
    if any.rows.is_empty() && any.next.is_none() {
        return Ok(());
    }
    let catalog = store.lock_catalog().await;
    store.begin_session(SESSION, (dataset, Moment::NOW), false, Some(u64::MAX)).await?;
    drop(catalog);
    let request =
        Request { caller: Caller::administrator(), file: FileId::root(share), now: Time::default() };
    let at = Place::new(store, SESSION, request).await?;
    for holder in at.lapsed() {
        at.leave(holder, true).await?;
    }
    let mut next = Some(rows::key(0, rows::ORPHANS, &[]));
    while let Some(from) = next {
        let scanned = store.scan(dataset, &from[..]..&end, Moment::NOW, BATCH_ROWS).await?;
        let frees = scanned.rows.iter().map(|(key, _)| at.free_orphan(rows::number_of(key)));
        join_all(frees).await.into_iter().collect::<Outcome<()>>()?;
        next = scanned.next;
        breathe().await;
    }
    Ok(())
}
