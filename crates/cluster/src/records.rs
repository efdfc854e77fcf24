//! The typed records in the cluster state. Each value is a format version byte, then protobuf.

use crate::{Change, Entry, Holder, Map, NEWEST_FORMAT, Revision, State};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use varve_io::{ErrorKind, Result, error, fail};

pub const FORMAT: u8 = 1;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Long enough for etcd to elect a leader.
const RETRY_FOR: Duration = Duration::from_secs(4);
/// How often a change to the map starts again because another came first.
const MAP_ATTEMPTS: u64 = 50;
const KEPT_STAMPS: usize = 32;

/// Who owns a store, and where its state lies.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StoreRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub pool: u32,
    #[prost(string, tag = "3")]
    pub tenant: String,
    /// A random number that goes into each of the store's checksums.
    #[prost(fixed64, tag = "4")]
    pub salt: u64,
    #[prost(uint32, tag = "5")]
    pub epoch: u32,
    /// With `version`, orders this record against the copies of it on the drives.
    #[prost(uint64, tag = "6")]
    pub generation: u64,
    #[prost(uint64, tag = "7")]
    pub version: u64,
    /// The root and the journal's segments. Only the store reads these two.
    #[prost(bytes = "vec", tag = "8")]
    pub root: Vec<u8>,
    #[prost(bytes = "vec", repeated, tag = "9")]
    pub journal: Vec<Vec<u8>>,
    /// The segments that gateways may write to, which also only the store reads.
    #[prost(bytes = "vec", repeated, tag = "10")]
    pub grants: Vec<Vec<u8>>,
    /// The owner of this epoch, unless it has let go.
    #[prost(message, optional, tag = "11")]
    pub holder: Option<Holder>,
    #[prost(uint32, tag = "12")]
    pub core: u32,
    /// The node that should own it next, or zero for any.
    #[prost(uint32, tag = "13")]
    pub home: u32,
    /// An administrator chose its home, so it goes back there whenever it can.
    #[prost(bool, tag = "14")]
    pub pinned: bool,
    #[prost(enumeration = "crate::Flash", tag = "15")]
    pub flash: i32,
    /// Its tenant's, if that has one. The tenant's name is then left out of the notes on the drives.
    #[prost(fixed64, tag = "16")]
    pub vault: u64,
}

/// Names the elected controller. The office is free once that lease is gone.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ControllerRecord {
    #[prost(message, required, tag = "1")]
    pub holder: Holder,
}

/// Reserves a dataset's name, and says which store to ask. The store has the last word: the
/// reservation is made first and released last, so it may outlast its dataset.
#[derive(Clone, PartialEq, prost::Message)]
pub struct NameRecord {
    #[prost(uint32, tag = "1")]
    pub store: u32,
    /// Random. Only a request that bears it may give the store this name.
    #[prost(fixed64, tag = "2")]
    pub stamp: u64,
    /// The dataset's kind, so that it is known while the store is offline.
    #[prost(int32, tag = "3")]
    pub kind: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ScrubRecord {
    #[prost(uint64, tag = "1")]
    pub last_finished_unix: u64,
}

/// A record type. Its keys are its prefix and then a name, which is empty if there is only one.
pub trait Record: prost::Message + Default + Clone {
    const PREFIX: &'static str;

    /// Its version byte.
    fn least_format(&self) -> u8 {
        FORMAT
    }
}

impl Record for Map {
    const PREFIX: &'static str = "map/";

    fn least_format(&self) -> u8 {
        self.format()
    }
}
impl Record for StoreRecord {
    const PREFIX: &'static str = "store/";
}
impl Record for NameRecord {
    const PREFIX: &'static str = "name/";
}
impl Record for ControllerRecord {
    const PREFIX: &'static str = "controller/";
}
impl Record for ScrubRecord {
    const PREFIX: &'static str = "scrub/";
}

pub fn encode(record: &impl prost::Message) -> Vec<u8> {
    [&[FORMAT][..], &record.encode_to_vec()].concat()
}

pub fn encode_record(record: &impl Record) -> Vec<u8> {
    [&[record.least_format()][..], &record.encode_to_vec()].concat()
}

pub fn decode<T: prost::Message + Default>(bytes: &[u8]) -> Result<T> {
    match bytes.split_first() {
        Some((FORMAT..=NEWEST_FORMAT, body)) => {
            T::decode(body).map_err(|error| error!(Damaged, "a record is damaged: {error}"))
        }
        Some((&newer, _)) if newer > NEWEST_FORMAT => {
            fail!(
                Invalid,
                "a record has format {newer}, and this release reads up to {NEWEST_FORMAT}; upgrade Varve"
            )
        }
        _ => fail!(Damaged, "a record has no format version"),
    }
}

#[derive(Clone, Debug)]
pub struct Versioned<T> {
    pub name: String,
    pub record: T,
    pub revision: Revision,
}

#[derive(Clone)]
pub struct Records(pub Arc<dyn State>);

/// Replaces or deletes a record that is still at `expected`.
pub fn change<T: Record>(name: &str, expected: Revision, record: Option<&T>) -> Change {
    Change { key: format!("{}{name}", T::PREFIX), expected, value: record.map(encode_record) }
}

fn typed<T: Record>(entry: Entry) -> Result<Versioned<T>> {
    let record =
        decode(&entry.value).map_err(|error| error.about(format!("cluster state, {}", entry.key)))?;
    Ok(Versioned { name: entry.key[T::PREFIX.len()..].to_owned(), record, revision: entry.revision })
}

impl Records {
    pub async fn get<T: Record>(&self, name: &str) -> Result<Option<Versioned<T>>> {
        self.0.get(&format!("{}{name}", T::PREFIX)).await?.map(typed).transpose()
    }

    pub async fn list<T: Record>(&self) -> Result<Vec<Versioned<T>>> {
        self.0.list(T::PREFIX).await?.into_iter().map(typed).collect()
    }

    /// Replaces or deletes a record that is still at `expected`, and returns its new revision.
    ///
    /// A lost reply is settled by reading back, so repeating a call is safe. Fails with `Conflict`
    /// if someone else changed the record. After any other error the outcome is unknown.
    pub async fn swap<T: Record>(
        &self,
        name: &str,
        expected: Revision,
        record: Option<&T>,
    ) -> Result<Revision> {
        self.commit(vec![change(name, expected, record)]).await
    }

    /// As [`Self::swap`] for the first change, with which the others stand or fall.
    async fn commit(&self, changes: Vec<Change>) -> Result<Revision> {
        let (first, began) = (&changes[0], Instant::now());
        loop {
            match self.0.commit(changes.clone()).await {
                Ok(Some(revision)) => return Ok(if first.value.is_some() { revision } else { Revision(0) }),
                Ok(None) => break,
                Err(error) if began.elapsed() >= RETRY_FOR => return Err(error),
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
        let found = self.0.get(&first.key).await?;
        if found.as_ref().map(|entry| &entry.value) != first.value.as_ref() {
            fail!(Conflict, "{} was changed by someone else", first.key);
        }
        Ok(found.map_or(Revision(0), |entry| entry.revision))
    }

    /// Changes the newest map, or the one from `absent`, together with the other records that
    /// `edit` names. Starts again if someone else comes first. `stamp` must be random.
    pub async fn change_map<T>(
        &self,
        stamp: u64,
        absent: impl Fn() -> Result<Map>,
        mut edit: impl FnMut(&mut Map) -> Result<(T, Vec<Change>)>,
    ) -> Result<(Map, T)> {
        let mut last_value = None;
        for attempt in 0..MAP_ATTEMPTS {
            let (mut map, revision) = match self.get::<Map>("").await? {
                Some(stored) => (stored.record, stored.revision),
                None => (absent()?, Revision::default()),
            };
            if let Some(value) = last_value.take().filter(|_| map.earlier_stamps.contains(&stamp)) {
                return Ok((map, value));
            }
            let before = map.clone();
            let (value, mut changes) = edit(&mut map)?;
            if map == before && revision != Revision::default() {
                return Ok((map, value));
            }
            map.earlier_stamps.insert(0, map.stamp);
            map.earlier_stamps.truncate(KEPT_STAMPS);
            (map.version, map.stamp) = (map.version + 1, stamp);
            changes.insert(0, change("", revision, Some(&map)));
            match self.commit(changes).await {
                Err(error) if error.kind == ErrorKind::Conflict => {
                    last_value = Some(value);
                    tokio::time::sleep(Duration::from_millis(varve_io::mix(stamp, attempt) % 50)).await;
                }
                outcome => return outcome.map(|_| (map, value)),
            }
        }
        fail!(Unavailable, "the cluster's map keeps changing; try again")
    }
}
