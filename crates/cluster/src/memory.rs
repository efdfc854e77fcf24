//! The engine for tests and the simulator: state in memory, with latency and failures to order.

use crate::{Change, Entry, Revision, State};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use varve_io::{LocalFuture, Result, fail};

const LATENCY: Duration = Duration::from_millis(1);

/// How a commit fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    RequestLost,
    /// The commit is made, but its caller gets an error.
    ReplyLost,
}

#[derive(Default)]
pub struct Memory(Mutex<Contents>);

#[derive(Clone, Default)]
struct Contents {
    entries: BTreeMap<String, Entry>,
    revision: u64,
    mishaps: VecDeque<Mishap>,
}

impl Memory {
    pub fn backup(&self) -> Self {
        Self(Mutex::new(self.contents().clone()))
    }

    /// Makes one more of the coming commits fail.
    pub fn plan(&self, mishap: Mishap) {
        self.contents().mishaps.push_back(mishap);
    }

    /// This and the next two take no time, and never fail.
    pub fn entry(&self, key: &str) -> Option<Entry> {
        self.contents().entries.get(key).cloned()
    }

    pub fn entries(&self, prefix: &str) -> Vec<Entry> {
        let contents = self.contents();
        let from = contents.entries.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(|(key, _)| key.starts_with(prefix)).map(|(_, entry)| entry.clone()).collect()
    }

    pub fn apply(&self, changes: Vec<Change>) -> Option<Revision> {
        self.contents().apply(changes)
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl Contents {
    fn apply(&mut self, changes: Vec<Change>) -> Option<Revision> {
        let revision_of = |key| self.entries.get(key).map_or(Revision(0), |entry: &Entry| entry.revision);
        if changes.iter().any(|change| revision_of(&change.key) != change.expected) {
            return None;
        }
        self.revision += 1;
        let revision = Revision(self.revision);
        for Change { key, value, .. } in changes {
            match value {
                Some(value) => self.entries.insert(key.clone(), Entry { key, value, revision }),
                None => self.entries.remove(&key),
            };
        }
        Some(revision)
    }
}

impl State for Memory {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>> {
        Box::pin(async move { Ok(self.entry(key)) })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>> {
        Box::pin(async move { Ok(self.entries(prefix)) })
    }

    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>> {
        Box::pin(async move {
            tokio::time::sleep(LATENCY).await;
            let mishap = self.contents().mishaps.pop_front();
            let outcome = if mishap == Some(Mishap::RequestLost) { None } else { self.apply(changes) };
            tokio::time::sleep(LATENCY).await;
            if mishap.is_some() {
                fail!(Unavailable, "the cluster state did not answer");
            }
            Ok(outcome)
        })
    }
}
