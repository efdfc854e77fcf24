//! Where a dataset's space goes, and what each way of saving space has saved.

use crate::attributes::{Attributes, Kind};
use crate::directory::{named, snapshot_of};
use crate::moving::{by_name, is_arriving};
use serde::{Deserialize, Serialize};
use varve_client::{Client, Operation};
use varve_cluster::StoreId;
use varve_io::Result;
use varve_store::{Space, Store};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Usage {
    /// The data that it and its snapshots hold, without what a clone reads from its origin.
    pub logical_bytes: u64,
    /// One copy of that, deduplicated and compressed.
    pub physical_bytes: u64,
    /// With copies or parity.
    pub raw_bytes: u64,
    pub saved: Savings,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Savings {
    /// What of a volume has never been written, or has been trimmed.
    pub thin_bytes: u64,
    pub clones_bytes: u64,
    /// Blocks of zeros and copies by reference count here too.
    pub dedupe_bytes: u64,
    pub compression_bytes: u64,
}

impl From<Space> for Usage {
    fn from(space: Space) -> Self {
        let saved = Savings {
            dedupe_bytes: space.logical_bytes.saturating_sub(space.deduplicated_bytes),
            compression_bytes: space.deduplicated_bytes.saturating_sub(space.compressed_bytes),
            ..Savings::default()
        };
        let Space { logical_bytes, compressed_bytes, raw_bytes, .. } = space;
        Self { logical_bytes, physical_bytes: compressed_bytes, raw_bytes, saved }
    }
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            logical_bytes: a.logical_bytes + b.logical_bytes,
            physical_bytes: a.physical_bytes + b.physical_bytes,
            raw_bytes: a.raw_bytes + b.raw_bytes,
            saved: Savings {
                thin_bytes: a.saved.thin_bytes.saturating_add(b.saved.thin_bytes),
                clones_bytes: a.saved.clones_bytes + b.saved.clones_bytes,
                dedupe_bytes: a.saved.dedupe_bytes + b.saved.dedupe_bytes,
                compression_bytes: a.saved.compression_bytes + b.saved.compression_bytes,
            },
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Measure {
    Dataset(String),
    Snapshot(String, String),
    LeftForClones,
}

impl Operation for Measure {
    const METHOD: u16 = 411;
    const REPEATABLE: bool = true;
    type Reply = Usage;

    async fn run(self, store: &Store) -> Result<Usage> {
        match self {
            Self::Dataset(name) => {
                let dataset = named(store, None, &name)?;
                let (found, size_bytes) =
                    (store.usage(dataset.id()).await?, Attributes::read(&dataset.attributes)?.size_bytes);
                let mut usage = Usage::from(found.own);
                usage.saved.thin_bytes = size_bytes.saturating_sub(found.present_bytes);
                usage.saved.clones_bytes = found.inherited_bytes;
                Ok(usage)
            }
            Self::Snapshot(name, snapshot) => {
                let dataset = named(store, None, &name)?;
                Ok(store
                    .freed_with_snapshot(dataset.id(), snapshot_of(&dataset, &snapshot)?.generation)
                    .await?
                    .into())
            }
            Self::LeftForClones => Ok(store.left_for_clones().await?.into()),
        }
    }
}

/// It reads the dataset's part of the index.
pub async fn of_dataset(client: &Client, name: &str) -> Result<Usage> {
    by_name(client, None, name, async |store| client.call(store, Measure::Dataset(name.to_owned())).await)
        .await
}

/// What deleting it would free.
pub async fn of_snapshot(client: &Client, name: &str, snapshot: &str) -> Result<Usage> {
    let measure = || Measure::Snapshot(name.to_owned(), snapshot.to_owned());
    by_name(client, None, name, async |store| client.call(store, measure()).await).await
}

/// What deleted datasets still hold for their clones.
pub async fn left_for_clones(client: &Client, store: StoreId) -> Result<Usage> {
    client.call(store, Measure::LeftForClones).await
}

/// What the store's volumes could still be filled with.
pub fn promised_bytes(store: &Store) -> u64 {
    let unfilled = |dataset: &varve_store::Dataset| {
        let volume =
            Attributes::read(&dataset.attributes).ok().filter(|found| found.kind() == Kind::Volume)?;
        Some(volume.size_bytes.saturating_sub(store.stored_bytes(dataset.id())))
    };
    store.catalog().all().filter_map(|dataset| unfilled(dataset)).fold(0, u64::saturating_add)
}

/// What moves have copied to the store so far. Their datasets still count where they come from.
pub fn arriving_bytes(store: &Store) -> u64 {
    store
        .catalog()
        .all()
        .filter(|dataset| is_arriving(dataset))
        .map(|dataset| store.stored_bytes(dataset.id()))
        .sum()
}
