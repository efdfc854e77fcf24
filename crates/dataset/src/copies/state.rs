//! What is kept about a dataset that is received, mirrored or imported, and what that forbids.

use crate::attributes::{Attributes, Kind};
use crate::manage::Change;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeMap;
use varve_io::{Error, Result, crc32c, error, fail, mix};
use varve_store::{Dataset, DatasetId, Snapshot, Store};

/// Marks a dataset that only streams may change.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Held {
    /// The stamp of the snapshot that clients see instead. The present equals it unless there is a `partial`.
    #[prost(fixed64, optional, tag = "1")]
    pub shown: Option<u64>,
    #[prost(message, optional, tag = "2")]
    pub partial: Option<Partial>,
    /// It was made to receive streams, and nothing of it has been in use.
    #[prost(bool, tag = "3")]
    pub is_new: bool,
    /// Set if `shown` was taken just to undo the stream. Says whether it stays once the stream has arrived.
    #[prost(bool, optional, tag = "4")]
    pub keeps_undo: Option<bool>,
    /// Names the command that has last begun or resumed the stream.
    #[prost(fixed64, tag = "5")]
    pub attempt: u64,
}

/// A stream that has begun to arrive.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Partial {
    #[prost(fixed64, tag = "1")]
    pub stream: u64,
    /// All before it is durable.
    #[prost(string, tag = "2")]
    pub position: String,
    #[prost(uint64, tag = "3")]
    pub data_bytes: u64,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Primary = 0,
    Replica = 1,
    /// It has taken its last write, and the other side is yet to take over.
    Yielding = 2,
}

/// One end of a mirror.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Mirror {
    /// Random, and the same at both ends.
    #[prost(fixed64, tag = "1")]
    pub link: u64,
    #[prost(enumeration = "Role", tag = "2")]
    pub role: i32,
    #[prost(string, tag = "3")]
    pub peer: String,
    /// These three say where the other end is made if it is not there.
    #[prost(string, tag = "4")]
    pub far_name: String,
    #[prost(string, optional, tag = "5")]
    pub far_pool: Option<String>,
    #[prost(string, tag = "6")]
    pub far_tenant: String,
    #[prost(uint64, tag = "7")]
    pub every_seconds: u64,
    /// The stamp of the last snapshot that both ends are known to have.
    #[prost(fixed64, optional, tag = "8")]
    pub common: Option<u64>,
    /// Snapshots that only this end had when it became the replica. The mirror never deletes them.
    #[prost(fixed64, repeated, tag = "9")]
    pub kept: Vec<u64>,
    /// The snapshot that is on its way. It must outlast its schedule, or a long copy would never end.
    #[prost(fixed64, optional, tag = "10")]
    pub sending: Option<u64>,
}

impl Mirror {
    /// What the names of the mirror's own snapshots start with.
    pub fn prefix(&self) -> String {
        format!("mirror-{:08x}-", self.link as u32)
    }
}

/// Marks a volume that still needs its source.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Import {
    /// A path or a URL, as `node` reaches it.
    #[prost(string, tag = "1")]
    pub source: String,
    #[prost(uint32, tag = "2")]
    pub node: u32,
    #[prost(uint64, tag = "3")]
    pub size_bytes: u64,
    /// These two tell the source from another, and from itself after a change.
    #[prost(fixed64, tag = "4")]
    pub digest: u64,
    #[prost(fixed64, tag = "5")]
    pub modified: u64,
    /// Zero for no limit.
    #[prost(uint64, tag = "6")]
    pub bytes_per_second: u64,
    /// No block before this one needs the source.
    #[prost(uint64, tag = "7")]
    pub next_block: u64,
}

/// What the owner knows of the last attempt to copy. It is not stored, so an idle mirror writes nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct News {
    /// The replica has all that was written before then.
    pub current_unix: Option<u64>,
    /// What the last round that had something to send has sent.
    pub sent_bytes: u64,
    pub trouble: Option<String>,
    /// Both ends take writes.
    pub is_split: bool,
    /// How often a round has been asked for, and how many of those times were before the last round began.
    pub asked: u64,
    pub answered: u64,
}

#[derive(Default)]
struct Notes(RefCell<BTreeMap<DatasetId, News>>);

pub fn note(store: &Store, dataset: DatasetId, change: impl FnOnce(&mut News)) {
    let (notes, catalog) = (store.companion::<Notes>(), store.catalog());
    change(notes.0.borrow_mut().entry(dataset).or_default());
    notes.0.borrow_mut().retain(|id, _| catalog.get(*id).is_some());
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stamped {
    pub name: String,
    pub stamp: u64,
    pub created_unix: u64,
}

impl Stamped {
    pub(super) fn of(dataset: &Attributes, snapshot: &Snapshot) -> Result<Self> {
        let Attributes { stamp, created_unix, .. } = Attributes::read(&snapshot.attributes)?;
        // No other snapshot of this name can be without a stamp, as only older releases make such.
        let derived = || mix(mix(dataset.identity, created_unix), crc32c(snapshot.name.as_bytes()).into());
        Ok(Self {
            name: snapshot.name.clone(),
            stamp: if stamp == 0 { derived() } else { stamp },
            created_unix,
        })
    }
}

pub(super) fn stamped<'a>(dataset: &'a Dataset, attributes: &Attributes, stamp: u64) -> Option<&'a Snapshot> {
    dataset
        .snapshots
        .iter()
        .rfind(|snapshot| Stamped::of(attributes, snapshot).is_ok_and(|found| found.stamp == stamp))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub name: String,
    pub kind: Kind,
    pub tenant: String,
    pub identity: u64,
    pub stored_bytes: u64,
    /// Oldest first.
    pub snapshots: Vec<Stamped>,
    pub held: Option<Held>,
    pub mirror: Option<Mirror>,
    /// The snapshot that the mirror has last carried across.
    pub mirrored: Option<Stamped>,
    pub import: Option<Import>,
    pub news: News,
}

impl Standing {
    pub(super) fn of(store: &Store, dataset: &Dataset, with_snapshots: bool) -> Result<Self> {
        let attributes = Attributes::read(&dataset.attributes)?;
        let stamp = |snapshot| Stamped::of(&attributes, snapshot);
        let common =
            attributes.mirror.as_ref().and_then(|mirror| stamped(dataset, &attributes, mirror.common?));
        Ok(Self {
            name: dataset.name.clone(),
            kind: attributes.kind(),
            tenant: store.tenant().to_owned(),
            identity: attributes.identity,
            stored_bytes: store.stored_bytes(dataset.id()),
            snapshots: dataset
                .snapshots
                .iter()
                .take_while(|_| with_snapshots)
                .map(stamp)
                .collect::<Result<_>>()?,
            mirrored: common.map(stamp).transpose()?,
            held: attributes.held.map(|held| *held),
            mirror: attributes.mirror.map(|mirror| *mirror),
            import: attributes.import.map(|import| *import),
            news: store.companion::<Notes>().0.borrow().get(&dataset.id()).cloned().unwrap_or_default(),
        })
    }

    pub fn stamp_of(&self, snapshot: &str) -> Result<u64> {
        let found = self.snapshots.iter().find(|found| found.name == snapshot).map(|found| found.stamp);
        crate::check_name("snapshot", snapshot)?;
        found.ok_or_else(|| {
            error!(NotFound, "there is no snapshot {}@{snapshot}; see `varve snapshot list`", self.name)
        })
    }

    pub fn partial(&self) -> Option<&Partial> {
        self.held.as_ref()?.partial.as_ref()
    }
}

/// Why a held dataset refuses something.
pub fn held_back(name: &str, attributes: &Attributes) -> Error {
    match attributes.mirror {
        Some(_) => error!(
            ReadOnly,
            "{name} is a mirror's replica; use a clone of a snapshot, or see `varve mirror show {name}`"
        ),
        None => error!(
            ReadOnly,
            "{name} is receiving a stream; finish that, or run `varve receive {name} --abort`"
        ),
    }
}

/// The snapshot that clients get for the present. A share has none: it refuses each request instead.
pub(crate) fn stand_in<'a>(dataset: &'a Dataset, attributes: &Attributes) -> Result<Option<&'a Snapshot>> {
    let Some(held) = attributes.held.as_ref().filter(|_| attributes.kind() != Kind::Share) else {
        return Ok(None);
    };
    let shown = held.shown.filter(|_| !held.is_new).and_then(|stamp| stamped(dataset, attributes, stamp));
    shown.map(Some).ok_or_else(|| held_back(&dataset.name, attributes))
}

pub(super) fn check_imported(name: &str, attributes: &Attributes) -> Result<()> {
    if attributes.import.is_some() {
        fail!(Conflict, "{name} is still being imported; run `varve import wait {name}` first");
    }
    Ok(())
}

pub(crate) fn check_change(dataset: &Dataset, attributes: &Attributes, change: &Change) -> Result<()> {
    let (this, Attributes { held, mirror, .. }) = (&dataset.name, attributes);
    match change {
        Change::Snapshot { .. } | Change::RollBack { .. } | Change::Grow { .. } | Change::Rename { .. }
            if held.is_some() =>
        {
            Err(held_back(this, attributes))
        }
        Change::Snapshot { .. } => check_imported(this, attributes),
        Change::Rename { .. } if mirror.is_some() => {
            fail!(Conflict, "{this} is mirrored under that name; run `varve mirror delete {this}` first")
        }
        Change::DeleteSnapshot { name } => {
            let stamp = dataset
                .snapshot(name)
                .map(|found| Stamped::of(attributes, found))
                .transpose()?
                .map(|found| found.stamp);
            let needed = [
                held.as_ref().and_then(|held| held.shown),
                mirror.as_ref().and_then(|mirror| mirror.common),
                mirror.as_ref().and_then(|mirror| mirror.sending),
            ];
            if stamp.is_some() && needed.contains(&stamp) {
                fail!(Conflict, "{this}@{name} is needed by a mirror or a stream; it cannot be deleted now");
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
