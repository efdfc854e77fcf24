//! Finds volumes by name, wherever their stores are.

use crate::attributes::{Attributes, VolumeInfo};
use crate::moving::{by_name, check_not_departed, is_arriving};
use crate::rules::check_name;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::time::Duration;
use varve_client::{Client, Operation};
use varve_cluster::{Map, NameRecord, NodeId, PoolId, StoreId, StoreRecord};
use varve_io::{Error, Result, error};
use varve_store::{Dataset, DatasetId, Moment, Snapshot, Store};

const STORES_AT_ONCE: usize = 64;

/// A volume or a snapshot that a gateway may attach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub size_bytes: u64,
    pub read_only: bool,
    pub allow: Vec<String>,
    /// The core of this node that serves it fastest.
    pub core: usize,
    pub(crate) store: StoreId,
    pub(crate) dataset: DatasetId,
    pub(crate) moment: Moment,
    pub(crate) last_rollback: Option<u64>,
}

fn no_volume(name: &str) -> Error {
    error!(NotFound, "there is no volume named {name}; see `varve volume list`")
}

pub(crate) fn named(store: &Store, name: &str) -> Result<Rc<Dataset>> {
    store.check()?;
    let dataset = store.catalog().named(name).cloned().ok_or_else(|| no_volume(name))?;
    check_not_departed(&dataset).map(|()| dataset)
}

pub(crate) fn snapshot_of<'a>(dataset: &'a Dataset, name: &str) -> Result<&'a Snapshot> {
    check_name("snapshot", name)?;
    let volume = &dataset.name;
    dataset
        .snapshot(name)
        .ok_or_else(|| error!(NotFound, "there is no snapshot {volume}@{name}; see `varve snapshot list`"))
}

pub async fn store_of(client: &Client, name: &str) -> Result<StoreId> {
    check_name("volume", name)?;
    client.look_up(name).await?.ok_or_else(|| no_volume(name))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Find {
    volume: String,
    snapshot: Option<String>,
    core: usize,
}

impl Operation for Find {
    const METHOD: u16 = 406;
    const REPEATABLE: bool = true;
    type Reply = Target;

    async fn run(self, store: &Store) -> Result<Target> {
        let dataset = named(store, &self.volume)?;
        let Attributes { mut size_bytes, allow, .. } = Attributes::read(&dataset.attributes)?;
        let mut moment = Moment::NOW;
        if let Some(name) = &self.snapshot {
            let snapshot = snapshot_of(&dataset, name)?;
            (moment, size_bytes) =
                (Moment(snapshot.generation), Attributes::read(&snapshot.attributes)?.size_bytes);
        }
        let read_only = moment != Moment::NOW;
        Ok(Target {
            size_bytes,
            read_only,
            allow,
            core: self.core,
            store: store.id(),
            dataset: dataset.id(),
            moment,
            last_rollback: dataset.last_rollback(),
        })
    }
}

/// `name` is `VOLUME` or `VOLUME@SNAPSHOT`.
pub async fn find(client: &Client, name: &str) -> Result<Target> {
    let (volume, snapshot) =
        name.split_once('@').map_or((name, None), |(volume, snapshot)| (volume, Some(snapshot)));
    let find = async |store: StoreId| {
        let core = client.cores().owner(store).unwrap_or(store.0 as usize % client.cores().count());
        client
            .call(store, Find { volume: volume.to_owned(), snapshot: snapshot.map(str::to_owned), core })
            .await
    };
    by_name(client, volume, find).await
}

/// One volume of a store, or all of them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Describe(Option<String>);

impl Operation for Describe {
    const METHOD: u16 = 407;
    const REPEATABLE: bool = true;
    /// Enough for a planned move. A listing does not wait for a takeover.
    const PATIENCE: Duration = Duration::from_secs(1);
    type Reply = Vec<VolumeInfo>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        store.check()?;
        let asked = |dataset: &&Rc<Dataset>| self.0.as_ref().is_none_or(|name| *name == dataset.name);
        store
            .catalog()
            .all()
            .filter(asked)
            .filter(|dataset| !is_arriving(dataset))
            .map(|dataset| VolumeInfo::of(store, dataset))
            .collect()
    }
}

async fn volumes_of(
    client: &Client,
    map: &Map,
    store: &StoreRecord,
    only: Option<&str>,
) -> Result<Vec<VolumeInfo>> {
    let mut volumes = match client.call(StoreId(store.id), Describe(only.map(str::to_owned))).await {
        Ok(volumes) => volumes,
        Err(_) => {
            let names = client.records().list::<NameRecord>().await?.into_iter();
            let names = names
                .filter(|name| name.record.store == store.id && only.is_none_or(|only| only == name.name));
            names.map(|name| VolumeInfo { name: name.name, ..VolumeInfo::default() }).collect()
        }
    };
    for volume in &mut volumes {
        volume.pool = map.pool(PoolId(store.pool)).map(|pool| pool.name.clone()).unwrap_or_default();
        volume.flash = store.flash();
        volume.tenant.clone_from(&store.tenant);
        let node = store.holder.filter(|_| volume.online).and_then(|holder| map.node(NodeId(holder.node)));
        volume.node = node.map(|node| node.name.clone());
    }
    Ok(volumes)
}

async fn map(client: &Client) -> Result<Map> {
    Ok(client.records().get::<Map>("").await?.map(|map| map.record).unwrap_or_default())
}

/// In order of name.
pub async fn list(client: &Client) -> Result<Vec<VolumeInfo>> {
    let (map, stores) = (map(client).await?, client.records().list::<StoreRecord>().await?);
    let mut volumes = Vec::new();
    for some in stores.chunks(STORES_AT_ONCE) {
        for found in join_all(some.iter().map(|store| volumes_of(client, &map, &store.record, None))).await {
            volumes.extend(found?);
        }
    }
    volumes.sort_by(|a, b| (&a.name, !a.online).cmp(&(&b.name, !b.online)));
    // For a moment, a volume that has moved is listed by its old store too.
    volumes.dedup_by(|later, first| later.name == first.name && !later.online);
    Ok(volumes)
}

pub async fn describe(client: &Client, name: &str) -> Result<VolumeInfo> {
    let describe = async |id: StoreId| {
        let store =
            client.records().get::<StoreRecord>(&id.0.to_string()).await?.ok_or_else(|| no_volume(name))?;
        volumes_of(client, &map(client).await?, &store.record, Some(name))
            .await?
            .pop()
            .ok_or_else(|| no_volume(name))
    };
    by_name(client, name, describe).await
}
