//! Tries Ceph or a bucket out before a pool relies on it, and clears a deleted pool out of it.

use crate::control::Control;
use bytes::Bytes;
use varve_client::Client;
use varve_cluster::{CephRecord, ColdRecord, Epoch, Flash, PoolRecord, StoreId};
use varve_io::{Result, fail};
use varve_pool::{Objects, PoolError};

const SPACE: &str = "varve-probe";
const SAMPLE: Bytes = Bytes::from_static(b"Varve checks that it can store data here.");
/// The map is on every drive, and is read by every node.
const MOST_TEXT_BYTES: usize = 1024;

fn check_texts<'a>(
    paths: impl IntoIterator<Item = &'a String>,
    others: impl IntoIterator<Item = &'a String>,
) -> Result<()> {
    let paths: Vec<_> = paths.into_iter().collect();
    let is_fit =
        |text: &String| (1..=MOST_TEXT_BYTES).contains(&text.len()) && !text.contains(char::is_control);
    if !paths.iter().copied().chain(others).all(is_fit) {
        fail!(Invalid, "names and paths must have 1 to {MOST_TEXT_BYTES} bytes, and no control characters");
    }
    match paths.iter().find(|path| !path.starts_with('/')) {
        Some(path) => fail!(Invalid, "{path} is not an absolute path"),
        None => Ok(()),
    }
}

/// Writes with `write`, and then reads and deletes. `write` says whether all was as it should be.
async fn try_out(
    objects: &dyn Objects,
    name: &str,
    write: impl Future<Output = Result<bool, PoolError>>,
) -> Result<()> {
    let trial = async {
        let behaves = write.await? && objects.read(SPACE, name, 6, 6).await? == SAMPLE[6..12];
        objects.remove(SPACE, name).await.map(|()| behaves)
    };
    match (trial.await, objects.standing().trouble) {
        (Ok(true), _) => Ok(()),
        (_, Some(trouble)) => fail!(Invalid, "{trouble}"),
        (Err(error), None) => fail!(Invalid, "a trial object cannot be stored there: {error}"),
        (Ok(false), None) => fail!(Invalid, "a trial object did not come back as it was written"),
    }
}

impl Control {
    pub async fn try_ceph(&self, record: &CephRecord) -> Result<()> {
        check_texts(
            [&record.conf].into_iter().chain(&record.keyring),
            [&record.pool].into_iter().chain(&record.user),
        )?;
        let (rados, name) = (self.shelf.backends().ceph(record), format!("{:x}", self.platform.random()));
        let write = async {
            rados.create(SPACE, &name, Epoch(1)).await?;
            rados.write(SPACE, &name, Epoch(1), 0, SAMPLE).await?;
            rados.stamp(SPACE, &name, Epoch(2)).await?;
            Ok(rados.write(SPACE, &name, Epoch(1), 1, SAMPLE).await == Err(PoolError::Fenced))
        };
        try_out(&*rados, &name, write).await
    }

    pub async fn try_bucket(&self, record: &ColdRecord) -> Result<()> {
        check_texts(&record.credentials, [&record.url].into_iter().chain(&record.region))?;
        let (bucket, name) = (self.shelf.backends().bucket(record), format!("{:x}", self.platform.random()));
        let write = async {
            bucket.put(SPACE, &name, SAMPLE).await?;
            Ok(bucket.list(SPACE, &name).await?.contains(&name))
        };
        try_out(&*bucket, &name, write).await
    }
}

/// The map does not say whose a retired store was, so each is looked for.
pub async fn clear_out(client: &Client, pool: &PoolRecord, retired: &[u32]) -> Result<()> {
    for store in retired.iter().map(|store| StoreId(*store)) {
        let engine = varve_pool::open(client.reach().clone(), pool.clone(), store, Flash::Auto);
        let Some(listing) = engine.list_outside() else { break };
        let clear = async { engine.delete(Epoch(u32::MAX), listing.await?).await };
        if let Err(cause) = clear.await {
            let cause = engine.trouble().unwrap_or(cause.to_string());
            fail!(
                Unavailable,
                "the deletion is done, but has left some objects of the pool {} behind: {cause}",
                pool.name
            );
        }
    }
    Ok(())
}
