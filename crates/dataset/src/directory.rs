//! Finds datasets by name, wherever their stores are.
//!
//! Where a function takes an optional kind, it refuses datasets of any other.

use crate::attributes::{Attributes, DatasetInfo, Kind};
use crate::copies::stand_in;
use crate::moving::{by_name, check_not_departed, is_arriving};
use crate::rules::check_name;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::time::Duration;
use varve_client::{Client, Operation};
use varve_cluster::{Map, NameRecord, NodeId, PoolId, Rate, StoreId, StoreRecord, Versioned};
use varve_io::{Error, ErrorKind, Result, error};
use varve_store::{Dataset, DatasetId, Identity, Moment, Snapshot, Store};

pub(crate) const STORES_AT_ONCE: usize = 64;
/// In place of a target's last rollback: its snapshot was not asked for, but stands in for the present.
pub(crate) const STANDS_IN: Option<u64> = Some(u64::MAX);

/// A dataset or a snapshot that a gateway may attach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub kind: Kind,
    /// A volume's.
    pub size_bytes: u64,
    pub read_only: bool,
    pub allow: Vec<String>,
    /// The core of this node that serves it fastest.
    pub core: usize,
    pub store: StoreId,
    pub dataset: DatasetId,
    pub moment: Moment,
    /// The gateway fills it in.
    pub client: Option<Identity>,
    pub(crate) last_rollback: Option<u64>,
    /// The tenant and the identity whose limits its requests count against.
    pub(crate) payer: Option<(String, u64)>,
    pub(crate) rate: Rate,
}

pub fn no_dataset(kind: Option<Kind>, name: &str) -> Error {
    match kind {
        Some(kind) => error!(NotFound, "there is no {kind} named {name}; see `varve {kind} list`"),
        None => error!(
            NotFound,
            "there is no volume, share or bucket named {name}; see the `list` command of each"
        ),
    }
}

fn check_kind(wanted: Option<Kind>, name: &str, found: Kind) -> Result<()> {
    match wanted.filter(|wanted| *wanted != found) {
        Some(wanted) => {
            Err(error!(NotFound, "{name} is a {found}, not a {wanted}; see `varve {found} list`"))
        }
        None => Ok(()),
    }
}

pub fn named(store: &Store, kind: Option<Kind>, name: &str) -> Result<Rc<Dataset>> {
    store.check()?;
    let dataset = store.catalog().named(name).cloned().ok_or_else(|| no_dataset(kind, name))?;
    check_kind(kind, name, Attributes::read(&dataset.attributes)?.kind())?;
    check_not_departed(&dataset).map(|()| dataset)
}

pub(crate) fn snapshot_of<'a>(dataset: &'a Dataset, name: &str) -> Result<&'a Snapshot> {
    check_name("snapshot", name)?;
    let owner = &dataset.name;
    dataset
        .snapshot(name)
        .ok_or_else(|| error!(NotFound, "there is no snapshot {owner}@{name}; see `varve snapshot list`"))
}

/// The store to ask. Only that store knows whether the dataset exists, and its kind.
pub async fn store_of(client: &Client, kind: Option<Kind>, name: &str) -> Result<StoreId> {
    check_name(kind.map_or("dataset", Kind::word), name)?;
    client.look_up(name).await?.ok_or_else(|| no_dataset(kind, name))
}

/// Reserves the names of a store's datasets, where a recovery has lost the reservations.
pub async fn restore_names(client: &Client, store: &Store) -> Result<()> {
    client
        .restore_names(store, |dataset| Attributes::read(&dataset.attributes).map_or(0, |found| found.kind))
        .await
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Find {
    kind: Option<Kind>,
    name: String,
    snapshot: Option<String>,
    core: usize,
}

impl Operation for Find {
    const METHOD: u16 = 406;
    const REPEATABLE: bool = true;
    type Reply = Target;

    async fn run(self, store: &Store) -> Result<Target> {
        let dataset = named(store, self.kind, &self.name).map_err(|error| match error.kind {
            ErrorKind::NotFound => no_dataset(self.kind, &self.name),
            _ => error,
        })?;
        let attributes = Attributes::read(&dataset.attributes)?;
        let (mut moment, mut last_rollback) = (Moment::NOW, dataset.last_rollback());
        let snapshot = match &self.snapshot {
            Some(name) => Some(snapshot_of(&dataset, name)?),
            None => stand_in(&dataset, &attributes)?.inspect(|_| last_rollback = STANDS_IN),
        };
        let (kind, Attributes { mut size_bytes, allow, identity, rate, .. }) =
            (attributes.kind(), attributes);
        if let Some(snapshot) = snapshot {
            (moment, size_bytes) =
                (Moment(snapshot.generation), Attributes::read(&snapshot.attributes)?.size_bytes);
        }
        let read_only = moment != Moment::NOW;
        Ok(Target {
            kind,
            size_bytes,
            read_only,
            allow,
            core: self.core,
            store: store.id(),
            dataset: dataset.id(),
            moment,
            client: None,
            last_rollback,
            payer: Some((store.tenant().to_owned(), identity)),
            rate,
        })
    }
}

/// `name` is `DATASET` or `DATASET@SNAPSHOT`.
pub async fn find(client: &Client, name: &str) -> Result<Target> {
    find_as(client, None, name).await
}

/// A dataset of another kind is simply not there: the asker may be anyone.
pub async fn find_as(client: &Client, kind: Option<Kind>, name: &str) -> Result<Target> {
    let (name, snapshot) =
        name.split_once('@').map_or((name, None), |(name, snapshot)| (name, Some(snapshot)));
    let find = async |store: StoreId| {
        let core = client.cores().owner(store).unwrap_or(store.0 as usize % client.cores().count());
        client
            .call(store, Find { kind, name: name.to_owned(), snapshot: snapshot.map(str::to_owned), core })
            .await
    };
    by_name(client, kind, name, find).await
}

/// One dataset of a store, or all of them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Describe(Option<String>);

impl Operation for Describe {
    const METHOD: u16 = 407;
    const REPEATABLE: bool = true;
    /// Enough for a planned move. A listing does not wait for a takeover.
    const PATIENCE: Duration = Duration::from_secs(1);
    type Reply = Vec<DatasetInfo>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        store.check()?;
        let asked = |dataset: &&Rc<Dataset>| self.0.as_ref().is_none_or(|name| *name == dataset.name);
        store
            .catalog()
            .all()
            .filter(asked)
            .filter(|dataset| !is_arriving(dataset))
            .map(|dataset| DatasetInfo::of(store, dataset))
            .collect()
    }
}

async fn datasets_of(
    client: &Client,
    map: &Map,
    store: &StoreRecord,
    only: Option<&str>,
) -> Result<Vec<DatasetInfo>> {
    let mut datasets = match client.call(StoreId(store.id), Describe(only.map(str::to_owned))).await {
        Ok(datasets) => datasets,
        Err(_) => {
            let names = client.records().list::<NameRecord>().await?.into_iter();
            let names = names
                .filter(|name| name.record.store == store.id && only.is_none_or(|only| only == name.name));
            let offline = |name: Versioned<NameRecord>| {
                let kind = Kind::try_from(name.record.kind).ok()?;
                Some(DatasetInfo { name: name.name, kind, ..DatasetInfo::default() })
            };
            names.filter_map(offline).collect()
        }
    };
    for dataset in &mut datasets {
        dataset.pool = map.pool(PoolId(store.pool)).map(|pool| pool.name.clone()).unwrap_or_default();
        dataset.flash = store.flash();
        dataset.tenant.clone_from(&store.tenant);
        let node = store.holder.filter(|_| dataset.online).and_then(|holder| map.node(NodeId(holder.node)));
        dataset.node = node.map(|node| node.name.clone());
    }
    Ok(datasets)
}

async fn map(client: &Client) -> Result<Map> {
    Ok(client.records().get::<Map>("").await?.map(|map| map.record).unwrap_or_default())
}

/// In order of name.
pub async fn list(client: &Client, tenant: Option<&str>) -> Result<Vec<DatasetInfo>> {
    let (map, mut stores) = (map(client).await?, client.records().list::<StoreRecord>().await?);
    stores.retain(|store| tenant.is_none_or(|tenant| tenant == store.record.tenant));
    let mut datasets = Vec::new();
    for some in stores.chunks(STORES_AT_ONCE) {
        for found in join_all(some.iter().map(|store| datasets_of(client, &map, &store.record, None))).await {
            datasets.extend(found?);
        }
    }
    datasets.sort_by(|a, b| (&a.name, !a.online).cmp(&(&b.name, !b.online)));
    // For a moment, a dataset that has moved is listed by its old store too.
    datasets.dedup_by(|later, first| later.name == first.name && !later.online);
    Ok(datasets)
}

pub async fn describe(client: &Client, kind: Option<Kind>, name: &str) -> Result<DatasetInfo> {
    let describe = async |id: StoreId| {
        let store = client
            .records()
            .get::<StoreRecord>(&id.0.to_string())
            .await?
            .ok_or_else(|| no_dataset(kind, name))?;
        datasets_of(client, &map(client).await?, &store.record, Some(name))
            .await?
            .pop()
            .ok_or_else(|| no_dataset(kind, name))
    };
    let found = by_name(client, kind, name, describe).await?;
    check_kind(kind, name, found.kind).map(|()| found)
}
