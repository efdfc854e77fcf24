//! A volume that is in service while it is still being copied from a source elsewhere.
//!
//! A block *waits* for the source if it is a hole, lies beyond the copy's cursor, and has not been *marked*
//! as zeroed by a client. Reads of such blocks fall through to the source, which is never written.
//!
//! Invariant: a block that has ceased to wait never waits again. So it is marked before it becomes a hole,
//! and its mark is removed only once the cursor has passed it.

mod copier;
mod waiting;

pub use waiting::Importing;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use varve_client::{Client, Operation};
use varve_cluster::StoreId;
use varve_dataset::copies::Import;
use varve_dataset::moving::by_name;
use varve_dataset::{Attributes, Kind, named};
use varve_io::{LocalFuture, Result, fail};
use varve_store::{Action, DatasetId, Store, Transaction};

/// How an owner reaches the sources of its volumes.
pub trait Sources {
    /// The range lies within the source.
    fn read(&self, import: &Import, bytes: Range<u64>) -> LocalFuture<'static, Result<Bytes>>;

    /// An offset from `offset_bytes` on before which the source holds only zeros.
    fn seek_data(&self, import: &Import, offset_bytes: u64) -> LocalFuture<'static, Result<u64>>;

    /// Closes it, until it is next read.
    fn release(&self, import: &Import) -> LocalFuture<'static, ()>;
}

#[derive(Default)]
struct Imports {
    sources: RefCell<Option<Rc<dyn Sources>>>,
    /// Those that have a copier.
    running: RefCell<BTreeSet<DatasetId>>,
}

fn sources(store: &Store) -> Rc<dyn Sources> {
    store.companion::<Imports>().sources.borrow().clone().expect("a store is equipped before it serves")
}

/// Equips a store that has just been opened, and takes up its imports.
pub fn resume(store: &Store, sources: Rc<dyn Sources>) {
    store.companion::<Imports>().sources.replace(Some(sources));
    for dataset in store.catalog().all() {
        if Attributes::read(&dataset.attributes).is_ok_and(|found| found.import.is_some()) {
            start_copier(store, dataset.id());
        }
    }
}

/// Unless one runs.
fn start_copier(store: &Store, id: DatasetId) {
    if store.companion::<Imports>().running.borrow_mut().insert(id) {
        let store = store.clone();
        tokio::task::spawn_local(async move {
            copier::run(&store, id).await;
            store.companion::<Imports>().running.borrow_mut().remove(&id);
        });
    }
}

/// Makes the volume, which is in service at once. Its size is the source's, rounded up to whole sectors.
pub async fn begin(client: &Client, store: StoreId, name: &str, import: Import, now_unix: u64) -> Result<()> {
    let size_bytes = import.size_bytes.next_multiple_of(512);
    crate::check_new(name, size_bytes)?;
    let attributes =
        Attributes { import: Some(import.into()), ..crate::new_attributes(size_bytes, now_unix) };
    varve_dataset::manage::create(client, store, name, attributes).await?;
    amend(client, name, None, None).await
}

/// Changes the rate, or the place at which the same source is found. In any case it has the copier run.
pub async fn amend(
    client: &Client,
    name: &str,
    source: Option<Import>,
    bytes_per_second: Option<u64>,
) -> Result<()> {
    let amend = Amend { name: name.to_owned(), source, bytes_per_second };
    by_name(client, Some(Kind::Volume), name, async |store| client.call(store, amend.clone()).await).await
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Amend {
    name: String,
    source: Option<Import>,
    bytes_per_second: Option<u64>,
}

impl Operation for Amend {
    const METHOD: u16 = 446;
    const REPEATABLE: bool = true;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let (Self { name, source, bytes_per_second }, _catalog) = (self, store.lock_catalog().await);
        let dataset = named(store, Some(Kind::Volume), &name)?;
        start_copier(store, dataset.id());
        if source.is_none() && bytes_per_second.is_none() {
            return Ok(());
        }
        let mut attributes = Attributes::read(&dataset.attributes)?;
        let Some(import) = attributes.import.as_deref_mut() else {
            fail!(NotFound, "{name} is not being imported; see `varve import list`")
        };
        if let Some(Import { source, node, size_bytes, digest, modified, .. }) = source {
            if (size_bytes, digest) != (import.size_bytes, import.digest) {
                fail!(
                    Conflict,
                    "that is not the image that {name} is being imported from: its size or its contents differ"
                );
            }
            (import.source, import.node, import.modified) = (source, node, modified);
        }
        import.bytes_per_second = bytes_per_second.unwrap_or(import.bytes_per_second);
        let change = Transaction::default().change(dataset.id(), Action::SetAttributes(attributes.bytes()));
        store.commit(change.freeing_space(), None).await
    }
}
