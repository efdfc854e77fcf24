//! The typed records in the cluster state. Each value is a format version byte, then protobuf.

use crate::{Change, Entry, Map, Revision, State};
use std::sync::Arc;
use std::time::Duration;
use varve_io::{Result, error, fail};

pub const FORMAT: u8 = 1;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const ATTEMPTS: u32 = 20;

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
}

/// Reserves a dataset's name, and says which store to ask. The store has the last word: the
/// reservation is made first and released last, so it may outlast its dataset.
#[derive(Clone, PartialEq, prost::Message)]
pub struct NameRecord {
    #[prost(uint32, tag = "1")]
    pub store: u32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ScrubRecord {
    #[prost(uint64, tag = "1")]
    pub last_finished_unix: u64,
}

/// A record type. Its keys are its prefix and then a name, which is empty if there is only one.
pub trait Record: prost::Message + Default + Clone {
    const PREFIX: &'static str;
}

impl Record for Map {
    const PREFIX: &'static str = "map/";
}
impl Record for StoreRecord {
    const PREFIX: &'static str = "store/";
}
impl Record for NameRecord {
    const PREFIX: &'static str = "name/";
}
impl Record for ScrubRecord {
    const PREFIX: &'static str = "scrub/";
}

pub fn encode(record: &impl prost::Message) -> Vec<u8> {
    [&[FORMAT][..], &record.encode_to_vec()].concat()
}

pub fn decode<T: prost::Message + Default>(bytes: &[u8]) -> Result<T> {
    match bytes.split_first() {
        Some((&FORMAT, body)) => {
            T::decode(body).map_err(|error| error!(Damaged, "a record is damaged: {error}"))
        }
        Some((&newer, _)) if newer > FORMAT => {
            fail!(
                Invalid,
                "a record has format {newer}, and this release reads up to {FORMAT}; upgrade Varve"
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
        let change = Change { key: format!("{}{name}", T::PREFIX), expected, value: record.map(encode) };
        let mut attempts = 0;
        loop {
            match self.0.commit(vec![change.clone()]).await {
                Ok(Some(revision)) => return Ok(if record.is_some() { revision } else { Revision(0) }),
                Ok(None) => break,
                Err(error) if attempts == ATTEMPTS => return Err(error),
                Err(_) => attempts += 1,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        let found = self.0.get(&change.key).await?;
        if found.as_ref().map(|entry| &entry.value) != change.value.as_ref() {
            fail!(Conflict, "{} was changed by someone else", change.key);
        }
        Ok(found.map_or(Revision(0), |entry| entry.revision))
    }
}
