//! One request's view of its bucket: its rows, its locks and its numbers.

use super::live::{Live, Lives, Stated};
use crate::fault::{Fault, Outcome};
use crate::object::{Object, VersionId};
use crate::rows::{self, Number};
use bytes::Bytes;
use futures_util::future::{OptionFuture, join};
use prost::Message;
use std::rc::Rc;
use varve_cluster::{decode, encode};
use varve_io::{Result, crc32c};
use varve_store::{
    Access, Key, MAX_BLOCKS, RangeGuard, RequestId, Session, SessionId, Store, Transaction, interrupted,
};

/// How many numbers go on record at a time.
const ID_BATCH: u64 = 1 << 16;
const SCAN_ROWS: usize = 512;

pub struct Place<'a> {
    pub store: &'a Store,
    pub session: Rc<Session>,
    pub live: Rc<Live>,
    pub now_ms: u64,
    request: Option<RequestId>,
}

pub type Locks<'a> = (Option<RangeGuard<'a>>, RangeGuard<'a>);

impl<'a> Place<'a> {
    pub fn new(
        store: &'a Store,
        session: SessionId,
        request: Option<RequestId>,
        now_ms: u64,
    ) -> Result<Self> {
        let session = store.sessions().get(session)?;
        let live =
            store.companion::<Lives>().of(store.catalog().get(session.dataset).ok_or_else(interrupted)?)?;
        Ok(Self { store, session, live, now_ms, request })
    }

    pub fn stated(&self) -> Result<Rc<Stated>> {
        self.store.check()?;
        self.live.stated(self.store.catalog().get(self.session.dataset).ok_or_else(interrupted)?)
    }

    pub fn key(&self, blob: u64, block: u64) -> Key {
        Key::new(self.session.dataset, blob, block)
    }

    /// Names are locked as blocks of blob zero, after the first.
    pub async fn lock_name(&self, name: &str) -> RangeGuard<'a> {
        let key = self.key(0, 1 + u64::from(crc32c(name.as_bytes())));
        self.store.lock(key..key.plus(1), Access::Alone).await
    }

    pub async fn lock_blob(&self, blob: u64, access: Access) -> RangeGuard<'a> {
        self.store
            .lock(self.key(blob, 0)..self.key(blob, if blob == 0 { 1 } else { MAX_BLOCKS }), access)
            .await
    }

    pub async fn lock(&self, name: &str, blob: Option<u64>) -> Locks<'a> {
        join(OptionFuture::from(blob.map(|blob| self.lock_blob(blob, Access::Alone))), self.lock_name(name))
            .await
    }

    /// A rollback ends the session before it takes effect, so what an open session has read is from before.
    pub async fn get<T: Message + Default>(&self, key: &[u8]) -> Result<Option<T>> {
        let value = self.store.get(self.session.dataset, key, self.session.moment).await?;
        self.session.check()?;
        value.map(|value| decode(&value)).transpose()
    }

    /// Up to `most` rows that start with `prefix`, from the key `from` on.
    pub async fn rows(&self, prefix: &[u8], from: &[u8], most: usize) -> Result<Vec<(Bytes, Bytes)>> {
        let (mut rows, mut next, end) = (Vec::new(), Some(from.max(prefix).to_vec()), rows::beyond(prefix));
        while let Some(from) = next.filter(|_| rows.len() < most) {
            let scanned = self.scan(&from, &end, SCAN_ROWS.min(most - rows.len())).await?;
            rows.extend(scanned.rows);
            next = scanned.next;
        }
        Ok(rows)
    }

    pub async fn scan(&self, from: &[u8], end: &[u8], most: usize) -> Result<varve_store::Scanned> {
        let scanned = self.store.scan(self.session.dataset, from..end, self.session.moment, most).await?;
        self.session.check().map(|()| scanned)
    }

    pub async fn newest(&self, name: &str) -> Result<Option<Object>> {
        self.get(&rows::newest(name)).await
    }

    /// A version beneath `newest`.
    pub async fn older(&self, name: &str, newest: &Object, version: VersionId) -> Result<Option<Object>> {
        let sequence = match version {
            VersionId::Null => newest.null_sequence,
            VersionId::Number(sequence) => Some(sequence),
        };
        let Some(sequence) = sequence else { return Ok(None) };
        Ok(self.get::<Object>(&rows::older(name, sequence)).await?.filter(|older| older.version() == version))
    }

    /// A version that has data, or else the current one. Without the name's lock, a version that
    /// becomes the newest meanwhile is missed.
    pub async fn find(&self, name: &str, version: Option<VersionId>) -> Outcome<Object> {
        let found = match (self.newest(name).await?, version) {
            (Some(newest), None) if newest.is_marker || newest.shows(self.now_ms) => newest,
            (_, None) => return Err(Fault::NoObject),
            (Some(newest), Some(version)) if newest.version() == version => newest,
            (Some(newest), Some(version)) => {
                self.older(name, &newest, version).await?.ok_or(Fault::NoVersion)?
            }
            (None, Some(_)) => return Err(Fault::NoVersion),
        };
        if found.is_marker {
            return Err(Fault::Marker { version: found.version(), modified_ms: found.modified_ms });
        }
        Ok(found)
    }

    /// A number above all that the bucket has used. The caller holds a lock.
    pub async fn next_id(&self) -> Result<u64> {
        let mut ids = self.live.ids.lock().await;
        if ids.is_empty() {
            let last = self.get::<Number>(rows::LAST_ID).await?.map_or(1, |last| last.value);
            // The clock only makes it unlikely that a bucket made anew gives out its forerunner's versions.
            let first = last.max(self.store.unix_seconds().min(1 << 34) << 12);
            let value = encode(&Number { value: first + ID_BATCH }).into();
            let record = Transaction::default().row(self.session.dataset, rows::LAST_ID, Some(value));
            Box::pin(self.store.commit(record.freeing_space(), Some(&self.session))).await?;
            *ids = first..first + ID_BATCH;
        }
        Ok(ids.next().expect("there are some"))
    }

    /// Whether this request is a repeat of one that has taken effect.
    pub fn is_repeat(&self) -> Result<bool> {
        self.request.map_or(Ok(false), |request| self.store.has_done(&self.session, request))
    }

    /// The transaction must not start with blocks.
    pub async fn commit_once(&self, transaction: Transaction) -> Result<()> {
        self.store
            .commit(self.request.into_iter().fold(transaction, Transaction::once), Some(&self.session))
            .await
    }
}
