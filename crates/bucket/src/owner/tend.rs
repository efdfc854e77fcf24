//! The task that frees what nobody will come back for: abandoned drafts, the blobs of readers that
//! are gone, and objects that have expired.
//!
//! It works through a session and the same tasks as a gateway, so a rollback fences it too, and it
//! deletes a version only in the state in which it found it due.

use super::drafts::Discard;
use super::live::Lives;
use super::objects::Delete;
use super::place::Place;
use super::uploads::{Abort, Upload};
use super::{Fault, Outcome, Task};
use crate::object::{Condition, Object};
use crate::rows::{self, DRAFTS, Draft, DraftRow, EXPIRIES, TRASH, UPLOADS, VERSIONS};
use bytes::Bytes;
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::decode;
use varve_dataset::{Attributes, Kind};
use varve_io::{Result, breathe};
use varve_store::{Dataset, DatasetId, Moment, SessionId, Store, just_after};

const TICK: Duration = Duration::from_secs(5);
/// A draft that is not written for this long is freed if its gateway is gone, and after the next in any case.
const ORPHANED: Duration = Duration::from_secs(20);
const ABANDONED: Duration = Duration::from_secs(3600);
const BATCH_ROWS: usize = 128;
const LIFECYCLES_A_DAY: u32 = 8;

/// Tends the store's buckets for as long as it is open. Lifecycle rules count in days of this length.
pub fn tend(store: &Store, day: Duration) {
    let rest = day / LIFECYCLES_A_DAY;
    // A long pass over one bucket's objects must not keep the others' drafts waiting.
    tokio::task::spawn_local(patrol(store.clone(), Duty::Leftovers, TICK));
    tokio::task::spawn_local(patrol(store.clone(), Duty::Lifecycle { day, rest }, rest.min(12 * TICK)));
}

#[derive(Clone, Copy)]
enum Duty {
    Leftovers,
    Lifecycle { day: Duration, rest: Duration },
}

fn is_bucket(dataset: &Dataset) -> bool {
    Attributes::read(&dataset.attributes).is_ok_and(|found| found.kind() == Kind::Bucket && found.is_tended())
}

async fn patrol(store: Store, duty: Duty, tick: Duration) {
    // Gateways' callers are random.
    let session = SessionId { caller: u64::from(matches!(duty, Duty::Leftovers)), attempt: 1 };
    loop {
        sleep(tick).await;
        if store.check_open().is_err() {
            return;
        }
        store.companion::<Lives>().forget_deleted(&store.catalog());
        let buckets: Vec<_> =
            store.catalog().all().filter(|one| is_bucket(one)).map(|one| one.id()).collect();
        for bucket in buckets {
            if let Err(error) = visit(&store, session, bucket, duty).await {
                tracing::debug!("{} cannot tend a bucket, and will try again: {error}", store.id());
            }
            store.end_session(session.caller);
            breathe().await;
        }
    }
}

async fn visit(store: &Store, session: SessionId, bucket: DatasetId, duty: Duty) -> Outcome<()> {
    let catalog = store.lock_catalog().await;
    if !store.catalog().get(bucket).is_some_and(|found| is_bucket(found)) {
        return Ok(());
    }
    store.begin_session(session, (bucket, Moment::NOW), false, Some(u64::MAX)).await?;
    drop(catalog);
    let at = Place::new(store, session, None, store.unix_seconds().saturating_mul(1000))?;
    match duty {
        Duty::Leftovers => at.free_leftovers().await,
        Duty::Lifecycle { day, rest }
            if at.live.last_lifecycle.get().is_none_or(|last| last.elapsed() >= rest) =>
        {
            let began = Instant::now();
            at.apply_lifecycle(day).await.inspect(|()| at.live.last_lifecycle.set(Some(began)))
        }
        Duty::Lifecycle { .. } => Ok(()),
    }
}

/// Goes through one table, a batch at a time.
struct Walk(u8, Vec<u8>);

impl Walk {
    async fn next(&mut self, at: &Place<'_>) -> Result<Option<Vec<(Bytes, Bytes)>>> {
        let rows = at.rows(&[self.0], &self.1, BATCH_ROWS).await?;
        let Some((last, _)) = rows.last() else { return Ok(None) };
        self.1 = just_after(last);
        breathe().await;
        Ok(Some(rows))
    }
}

/// Deletes a version for good, or else its name.
fn expiry(name: &str, object: &Object, is_newest: bool) -> Delete {
    Delete {
        name: name.to_owned(),
        version: (object.is_marker || !is_newest).then(|| object.version()),
        owner: object.description.owner.clone(),
        condition: Condition::default(),
        stamp: 0,
        state: Some((object.state(), is_newest)),
    }
}

impl Place<'_> {
    /// Those that are refused, as when a version is locked or has changed, wait for another time.
    async fn run_all<T: Task>(&self, tasks: Vec<T>) -> Outcome<()> {
        let outcomes = join_all(tasks.into_iter().map(|task| task.run(self))).await;
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(|fault| matches!(fault, Fault::Storage(_)))
            .map_or(Ok(()), Err)
    }

    async fn free_leftovers(&self) -> Outcome<()> {
        self.live.drop_lapsed_pins();
        let mut trash = Walk(TRASH, vec![]);
        while let Some(batch) = trash.next(self).await? {
            for (key, _) in batch {
                self.empty_trash(rows::number_of(&key).0).await?;
            }
        }
        self.discard_abandoned().await?;
        let mut expiries = Walk(EXPIRIES, vec![]);
        while let Some(batch) = expiries.next(self).await? {
            let (due, mut deletes) =
                (batch.partition_point(|(key, _)| rows::number_of(key).0 <= self.now_ms / 1000), vec![]);
            for (key, _) in &batch[..due] {
                let name = String::from_utf8_lossy(rows::number_of(key).1);
                let expired = self
                    .newest(&name)
                    .await?
                    .filter(|newest| !newest.is_marker && !newest.shows(self.now_ms));
                deletes.extend(expired.map(|newest| expiry(&name, &newest, true)));
            }
            self.run_all(deletes).await?;
            if due < batch.len() {
                break;
            }
        }
        Ok(())
    }

    async fn discard_abandoned(&self) -> Outcome<()> {
        let (mut drafts, mut listed) = (Walk(DRAFTS, vec![]), BTreeMap::new());
        while let Some(batch) = drafts.next(self).await? {
            for (key, value) in batch {
                listed.insert(Draft::of(&key), decode::<DraftRow>(&value)?.caller);
            }
        }
        let is_there = |caller| {
            let sessions = self.store.sessions().matching(|session| session.id.caller == caller);
            sessions.iter().any(|session| session.dataset == self.session.dataset && !session.is_silent())
        };
        self.live.drafts.borrow_mut().retain(|draft, _| listed.contains_key(draft));
        listed.retain(|draft, caller| {
            let idle = self.live.drafts.borrow_mut().entry(*draft).or_insert_with(Instant::now).elapsed();
            idle >= ABANDONED || (idle >= ORPHANED && !is_there(*caller))
        });
        self.run_all(listed.into_keys().map(Discard).collect()).await
    }

    /// It stops if the settings change, so that a rule that has been removed deletes no more.
    async fn apply_lifecycle(&self, day: Duration) -> Outcome<()> {
        let stated = self.stated()?;
        let rules = &stated.settings.lifecycle;
        if !rules.iter().any(|rule| rule.enabled) {
            return Ok(());
        }
        let is_due = |due: &dyn Fn(&crate::Rule) -> Option<u64>| {
            rules.iter().filter_map(due).any(|due| due <= self.now_ms)
        };
        let check = || if self.stated()?.revision == stated.revision { Ok(()) } else { Err(Fault::Changed) };
        let mut uploads = Walk(UPLOADS, vec![]);
        while let Some(batch) = uploads.next(self).await? {
            let mut aborts = Vec::new();
            for (key, value) in batch {
                let (name, upload) = (rows::name_of(&key).0, decode::<Object>(&value)?);
                if is_due(&|rule| rule.abort_ms(name, &upload, day)) {
                    aborts.push(Abort(Upload::new(name, upload.upload())?));
                }
            }
            check()?;
            self.run_all(aborts).await?;
        }
        // When the version above came, and how many noncurrent ones there are above.
        let (mut versions, mut above, mut last_sequence) = (Walk(VERSIONS, vec![]), (0, 0), 0);
        while let Some(batch) = versions.next(self).await? {
            let mut deletes = Vec::new();
            for (key, value) in batch {
                let ((name, is_newest), object) = (rows::name_of(&key), decode::<Object>(&value)?);
                // It has been replaced since the last batch, and is not as old as it would seem.
                if !is_newest && object.sequence >= last_sequence {
                    continue;
                }
                last_sequence = object.sequence;
                let expires = match is_newest {
                    true => {
                        is_due(&|rule| rule.expiry_ms(name, &object, day))
                            && (!object.is_marker || self.rows(&key, &just_after(&key), 1).await?.is_empty())
                    }
                    false => is_due(&|rule| rule.noncurrent_ms(name, &object, above, day)),
                };
                deletes.extend(expires.then(|| expiry(name, &object, is_newest)));
                above = (object.modified_ms, if is_newest { 0 } else { above.1 + 1 });
            }
            check()?;
            self.run_all(deletes).await?;
        }
        Ok(())
    }
}
