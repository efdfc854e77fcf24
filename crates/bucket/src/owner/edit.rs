//! Builds the transaction of one change, and keeps the versions of a name in order.
//!
//! Invariants: a name has at most one null version. It has older versions only if it has a newest.
//! The bucket's count is of the newest versions that are not markers.

use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::object::{Condition, Object, Stored, VersionId};
use crate::rows::{self, Number};
use crate::settings::Versioning;
use bytes::Bytes;
use prost::Message;
use varve_cluster::{decode, encode};
use varve_io::Result;
use varve_store::{Count, Transaction};

/// A repeated request looks for what it made among this many of the newest versions.
const RECENT_VERSIONS: usize = 1000;

pub struct Edit<'a> {
    at: &'a Place<'a>,
    transaction: Transaction,
}

impl<'a> Edit<'a> {
    /// The first effect must be a row's.
    pub fn new(at: &'a Place<'a>) -> Self {
        Self { at, transaction: Transaction::default() }
    }

    fn with(&mut self, effect: impl FnOnce(Transaction) -> Transaction) {
        self.transaction = effect(std::mem::take(&mut self.transaction));
    }

    pub fn set(&mut self, key: &[u8], value: &impl Message) {
        let dataset = self.at.session.dataset;
        self.with(|transaction| transaction.row(dataset, key, Some(encode(value).into())));
    }

    pub fn remove(&mut self, key: &[u8]) {
        let dataset = self.at.session.dataset;
        self.with(|transaction| transaction.row(dataset, key, None));
    }

    pub fn write(&mut self, blob: u64, block: u64, data: Bytes) {
        let key = self.at.key(blob, block);
        self.with(|transaction| if data.is_empty() { transaction } else { transaction.write(key, data) });
    }

    pub fn zero(&mut self, blob: u64, block: u64, blocks: u64) {
        let key = self.at.key(blob, block);
        self.with(|transaction| if blocks == 0 { transaction } else { transaction.zero(key, blocks) });
    }

    /// Frees a version's data, now or when its readers are done.
    fn free(&mut self, object: &Object, condition: &Condition) -> Outcome<()> {
        if object.is_locked(self.at.now_ms, condition.bypass_governance) {
            return Err(Fault::Locked);
        }
        if object.parts > 0 {
            self.remove(&rows::part_list(object.blob));
        }
        match self.at.live.is_pinned(object.blob) {
            true => self.set(&rows::trash(object.blob), &Number { value: object.blocks }),
            false => self.zero(object.blob, 0, object.blocks),
        }
        Ok(())
    }

    pub fn set_newest(&mut self, name: &str, old: Option<&Object>, new: Option<&Object>) {
        match new {
            Some(new) => self.set(&rows::newest(name), new),
            None => self.remove(&rows::newest(name)),
        }
        let due = |object: Option<&Object>| Some(rows::expiry(object?.description.delete_at_unix?, name));
        due(old).inspect(|key| self.remove(key));
        due(new).inspect(|key| self.set(key, &()));
        let size = |object: Option<&Object>| {
            object.filter(|one| !one.is_marker).map_or((0, 0), |one| (1, one.size_bytes as i64))
        };
        let (dataset, (before, after)) = (self.at.session.dataset, (size(old), size(new)));
        if before != after {
            self.with(|transaction| {
                transaction.count(dataset, Count { items: after.0 - before.0, bytes: after.1 - before.1 })
            });
        }
    }

    /// Makes `new`, which has its sequence, the newest version in place of `old`.
    pub async fn push(
        &mut self,
        name: &str,
        old: Option<Object>,
        mut new: Object,
        condition: &Condition,
    ) -> Outcome<Stored> {
        let (at, stated) = (self.at, self.at.stated()?);
        (new.is_null, new.modified_ms) = (stated.settings.versioning() != Versioning::Enabled, at.now_ms);
        if let Some(default) = stated.settings.default_retention.filter(|_| !new.is_marker) {
            new.description.retention.get_or_insert(default.starting(at.now_ms));
        }
        new.description.check_lockable()?;
        let mut replaced = None;
        if let Some(old) = old.as_ref().filter(|old| !(old.is_null && new.is_null)) {
            self.set(&rows::older(name, old.sequence), &Object { null_sequence: None, ..old.clone() });
            match new.is_null {
                true => replaced = at.older(name, old, VersionId::Null).await?,
                false => new.null_sequence = old.is_null.then_some(old.sequence).or(old.null_sequence),
            }
        }
        self.set_newest(name, old.as_ref(), Some(&new));
        if let Some(older) = replaced {
            self.free_older(name, &older, condition)?;
        } else if let Some(old) = old.filter(|old| old.is_null && new.is_null) {
            self.free(&old, condition)?;
        }
        Ok(Stored { version: new.version(), modified_ms: new.modified_ms })
    }

    fn free_older(&mut self, name: &str, older: &Object, condition: &Condition) -> Outcome<()> {
        self.remove(&rows::older(name, older.sequence));
        self.free(older, condition)
    }

    /// Deletes for good `newest` or a version beneath it.
    pub async fn delete(
        &mut self,
        name: &str,
        newest: &Object,
        doomed: &Object,
        condition: &Condition,
    ) -> Outcome<()> {
        if doomed.sequence != newest.sequence {
            if doomed.is_null {
                self.set(&rows::newest(name), &Object { null_sequence: None, ..newest.clone() });
            }
            return self.free_older(name, doomed, condition);
        }
        let mut next = None;
        if self.at.stated()?.settings.versioning() != Versioning::Off
            && let Some((key, value)) =
                self.at.rows(&rows::newest(name), &rows::older(name, u64::MAX), 1).await?.pop()
        {
            let older: Object = decode(&value)?;
            self.remove(&key);
            next = Some(Object { null_sequence: newest.null_sequence.filter(|_| !older.is_null), ..older });
        }
        self.set_newest(name, Some(newest), next.as_ref());
        self.free(newest, condition)
    }

    pub async fn commit(self) -> Result<()> {
        self.at.commit_once(self.transaction).await
    }

    /// Even a full pool takes it.
    pub async fn commit_freeing(self) -> Result<()> {
        self.at.commit_once(self.transaction.freeing_space()).await
    }

    /// A marker frees nothing, so it must leave room for the deletes that do.
    pub async fn commit_marking(self) -> Result<()> {
        self.at.commit_once(self.transaction.trimming()).await
    }

    /// For a change that does no harm twice, and whose reply could not be found again.
    pub async fn commit_anew(self) -> Result<()> {
        self.at.store.commit(self.transaction, Some(&self.at.session)).await
    }
}

impl Place<'_> {
    /// The newest version, if a new one may take its place.
    pub async fn replaceable(&self, name: &str, condition: &Condition) -> Outcome<Option<Object>> {
        let newest = self.newest(name).await?;
        match newest.as_ref().filter(|newest| newest.shows(self.now_ms)) {
            None if condition.if_match.is_some() => Err(Fault::NoObject),
            Some(current) if !condition.holds(current) => Err(Fault::Precondition),
            _ => Ok(newest),
        }
    }

    /// What a repeated request has stored. If that is gone already, it counts as the null version.
    pub async fn stored_by(&self, name: &str, stamp: u64) -> Result<Stored> {
        for (_, value) in self.rows(&rows::newest(name), &[], RECENT_VERSIONS).await? {
            let object: Object = decode(&value)?;
            if object.stamp == stamp {
                return Ok(Stored { version: object.version(), modified_ms: object.modified_ms });
            }
        }
        Ok(Stored { version: VersionId::Null, modified_ms: self.now_ms })
    }
}
