//! Block volumes. A volume is one object of a dataset, and its keys are block numbers.
//!
//! Knows nothing of sockets or drives. [`Volume`] is what a gateway serves.

mod bytes_io;
mod moving;
mod volume;

use varve_client::Client;
use varve_cluster::StoreId;
use varve_dataset::{Attributes, DatasetInfo, Kind, check_name, check_size, loopback_only};
use varve_io::{Progress, Result};

pub use bytes_io::Extent;
pub use varve_dataset::{Target, allows};
pub use varve_io::{Error, ErrorKind, Payload};
pub use volume::{MAX_TRANSFER_BYTES, Volume};

/// Lets other nodes run a volume's operations on the client's core.
pub fn serve(server: &mut varve_rpc::Server, client: &Client) {
    client.answer::<bytes_io::Write>(server);
    client.answer::<bytes_io::Commit>(server);
    client.answer::<bytes_io::Zero>(server);
    client.answer::<bytes_io::Read>(server);
    client.answer::<bytes_io::Extents>(server);
    varve_dataset::moving::serve::<moving::BlockCopier>(server, client);
}

pub fn check_new(name: &str, size_bytes: u64) -> Result<()> {
    check_name("volume", name)?;
    check_size(size_bytes)
}

pub async fn create(
    client: &Client,
    store: StoreId,
    name: &str,
    size_bytes: u64,
    now_unix: u64,
) -> Result<()> {
    check_new(name, size_bytes)?;
    let attributes =
        Attributes { size_bytes, created_unix: now_unix, allow: loopback_only(), ..Attributes::default() };
    varve_dataset::manage::create(client, store, name, attributes).await
}

/// `name` is `VOLUME` or `VOLUME@SNAPSHOT`. It finds no other kind of dataset.
pub async fn find(client: &Client, name: &str) -> Result<Target> {
    varve_dataset::find_as(client, Some(Kind::Volume), name).await
}

/// In order of name.
pub async fn list(client: &Client) -> Result<Vec<DatasetInfo>> {
    let mut datasets = varve_dataset::list(client, None).await?;
    datasets.retain(|dataset| dataset.kind == Kind::Volume);
    Ok(datasets)
}

/// Returns when the volume is served from `to`. The move goes on if the future is dropped.
pub async fn move_to_store(client: &Client, name: &str, to: StoreId, progress: &Progress) -> Result<()> {
    varve_dataset::moving::move_to_store::<moving::BlockCopier>(client, name, to, progress).await
}
