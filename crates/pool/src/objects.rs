//! What a pool needs of storage that others run: a Ceph pool, or an S3 bucket.
//!
//! A store's objects lie in a *space* of their own. Requests start at once, and each has a time limit.

use crate::{Layout, Medium, Outcome, Shelf};
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};
use varve_cluster::{CephRecord, ColdRecord, Epoch, Map, StoreId};

#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// Why requests fail just now. It clears by itself when they would work again.
    pub trouble: Option<String>,
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
}

pub trait Objects: Send + Sync {
    fn standing(&self) -> Standing;

    /// The result is short if the object ends sooner. Fails with `BadPiece` if there is none.
    fn read(
        &self,
        space: &str,
        name: &str,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'static, Bytes>;

    /// Succeeds if there is none.
    fn remove(&self, space: &str, name: &str) -> Outcome<'static, ()>;

    fn list(&self, space: &str, prefix: &str) -> Outcome<'static, Vec<String>>;
}

pub trait Bucket: Objects {
    fn put(&self, space: &str, name: &str, data: Bytes) -> Outcome<'static, ()>;
}

/// Each object bears an epoch.
pub trait Rados: Objects {
    fn create(&self, space: &str, name: &str, epoch: Epoch) -> Outcome<'static, ()>;

    /// In one step with the write, checks that the object exists and that it bears `epoch`.
    fn write(
        &self,
        space: &str,
        name: &str,
        epoch: Epoch,
        offset_bytes: u64,
        data: Bytes,
    ) -> Outcome<'static, ()>;

    /// Gives an object that exists another epoch.
    fn stamp(&self, space: &str, name: &str, epoch: Epoch) -> Outcome<'static, ()>;
}

/// Makes clients. That never fails or waits: what is wrong shows in their standing.
pub trait Backends: Send + Sync {
    fn ceph(&self, record: &CephRecord) -> Arc<dyn Rados>;

    fn bucket(&self, record: &ColdRecord) -> Arc<dyn Bucket>;
}

/// The clients that a node's cores share.
#[derive(Default)]
pub(crate) struct Clients {
    backends: OnceLock<Arc<dyn Backends>>,
    cephs: Mutex<BTreeMap<CephRecord, Arc<dyn Rados>>>,
    buckets: Mutex<BTreeMap<ColdRecord, Arc<dyn Bucket>>>,
}

fn shared<R: Ord + Clone, C: Clone>(
    clients: &Mutex<BTreeMap<R, C>>,
    record: &R,
    make: impl FnOnce() -> C,
) -> C {
    let mut clients = clients.lock().expect("a panic ends the process");
    clients.get(record).cloned().unwrap_or_else(|| clients.entry(record.clone()).or_insert_with(make).clone())
}

impl Clients {
    /// Lets go of those that no pool uses.
    pub fn follow(&self, map: &Map) {
        let mut cephs = self.cephs.lock().expect("a panic ends the process");
        cephs.retain(|record, _| map.pools.iter().any(|pool| pool.ceph.as_ref() == Some(record)));
        let mut buckets = self.buckets.lock().expect("a panic ends the process");
        buckets.retain(|record, _| map.pools.iter().any(|pool| pool.cold.as_ref() == Some(record)));
    }
}

impl Shelf {
    /// Needed before a pool has a cold tier or lies on Ceph.
    pub fn with_backends(self, backends: Arc<dyn Backends>) -> Self {
        self.clients.backends.get_or_init(|| backends);
        self
    }

    pub fn backends(&self) -> &dyn Backends {
        &**self.clients.backends.get().expect("a node has backends")
    }

    pub fn ceph(&self, record: &CephRecord) -> Arc<dyn Rados> {
        shared(&self.clients.cephs, record, || self.backends().ceph(record))
    }

    pub fn bucket(&self, record: &ColdRecord) -> Arc<dyn Bucket> {
        shared(&self.clients.buckets, record, || self.backends().bucket(record))
    }
}

pub(crate) fn space_of(map: &Map, store: StoreId) -> String {
    format!("varve-{:016x}-{}", map.cluster, store.0)
}

/// The name of a segment's object, or the start of the names of all its objects.
pub(crate) fn name_of(layout: &Layout) -> String {
    format!("{:012x}-{:08x}", layout.number, layout.epoch)
}

/// The segments that have an object in `space`. Names that Varve would not give are left alone.
pub(crate) fn segments_in(
    objects: &dyn Objects,
    space: &str,
    medium: Medium,
) -> Outcome<'static, Vec<Layout>> {
    let parse = |name: &String| {
        let (number, epoch) = name.get(..21)?.split_once('-')?;
        Some((u64::from_str_radix(number, 16).ok()?, u32::from_str_radix(epoch, 16).ok()?))
    };
    let names = objects.list(space, "");
    Box::pin(async move {
        let segments: BTreeSet<_> = names.await?.iter().filter_map(parse).collect();
        Ok(segments.into_iter().map(|(number, epoch)| Layout::outside(medium, epoch, number)).collect())
    })
}
