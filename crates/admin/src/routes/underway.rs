//! Long work that requests wait for, listed so that a second request can follow its progress.

use crate::error::ApiError;
use axum::http::StatusCode;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use varve_node::Progress;

#[derive(Default)]
pub struct Underway<K>(Mutex<BTreeMap<K, Progress>>);

impl<K: Ord + Clone> Underway<K> {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<K, Progress>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lists `key` until [`Self::end`]. If it is listed already, the error says `busy`.
    pub fn begin(&self, key: &K, busy: impl Display) -> Result<Progress, ApiError> {
        let mut running = self.lock();
        if running.contains_key(key) {
            return Err(ApiError::new(
                StatusCode::CONFLICT,
                "conflict",
                format!("{busy}; wait for that to end"),
            ));
        }
        Ok(running.entry(key.clone()).or_default().clone())
    }

    pub fn end(&self, key: &K) {
        self.lock().remove(key);
    }

    /// `describe` gets each key, with the bytes done and the bytes in all.
    pub fn list<T>(&self, describe: impl Fn(K, (u64, u64)) -> T) -> Vec<T> {
        self.lock().iter().map(|(key, progress)| describe(key.clone(), progress.get())).collect()
    }
}
