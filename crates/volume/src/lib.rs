//! Block volumes. A volume is one object of a dataset, and its keys are block numbers.
//!
//! Knows nothing of sockets or drives. [`Volume`] is what a gateway serves.

mod bytes_io;
mod exports;
pub mod import;
mod moving;
mod offload;
pub mod reservations;
mod settings;
mod volume;

use futures_util::{StreamExt, stream};
use varve_client::Client;
use varve_cluster::{StoreId, StoreRecord};
use varve_dataset::{Attributes, DatasetInfo, Kind, check_name, check_size, loopback_only};
use varve_io::{Progress, Result};

pub use bytes_io::Extent;
pub use exports::reserved;
pub use settings::{Credential, Edit, Export, ExportChange, MOST_NAME_BYTES, Profile, Protocol};
pub use varve_dataset::{Target, allows};
pub use varve_io::{Error, ErrorKind, Payload};
pub use varve_store::Identity;
pub use volume::{MAX_SWAP_BYTES, MAX_TRANSFER_BYTES, Volume};

const STORES_AT_ONCE: usize = 64;

/// Lets other nodes run a volume's operations on the client's core.
pub fn serve(server: &mut varve_rpc::Server, client: &Client) {
    client.answer::<bytes_io::Write>(server);
    client.answer::<bytes_io::Commit>(server);
    client.answer::<bytes_io::Zero>(server);
    client.answer::<bytes_io::Read>(server);
    client.answer::<bytes_io::Extents>(server);
    client.answer::<exports::Inspect>(server);
    client.answer::<exports::Reserve>(server);
    client.answer::<exports::Configure>(server);
    client.answer::<exports::Exported>(server);
    client.answer::<import::Amend>(server);
    client.answer::<offload::Swap>(server);
    client.answer::<offload::Copy>(server);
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
    varve_dataset::manage::create(client, store, name, new_attributes(size_bytes, now_unix)).await
}

fn new_attributes(size_bytes: u64, created_unix: u64) -> Attributes {
    Attributes { size_bytes, created_unix, allow: loopback_only(), ..Attributes::default() }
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

/// Its profile, after the edit if there is one.
pub async fn configure(client: &Client, name: &str, edit: Option<Edit>) -> Result<Profile> {
    let ask = async |store| client.call(store, exports::Configure(name.to_owned(), edit.clone())).await;
    varve_dataset::moving::by_name(client, Some(Kind::Volume), name, ask).await
}

/// Those that are online and exported over iSCSI or NVMe/TCP, in order of name.
pub async fn exported(client: &Client) -> Result<Vec<Profile>> {
    let stores =
        client.records().list::<StoreRecord>().await?.into_iter().map(|store| StoreId(store.record.id));
    let ask = async |store| client.call(store, exports::Exported).await.unwrap_or_default();
    let mut profiles = stream::iter(stores).map(ask).buffered(STORES_AT_ONCE).concat().await;
    profiles.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(profiles)
}

/// Returns when the volume is served from `to`. The move goes on if the future is dropped.
pub async fn move_to_store(client: &Client, name: &str, to: StoreId, progress: &Progress) -> Result<()> {
    varve_dataset::moving::move_to_store::<moving::BlockCopier>(client, name, to, progress).await
}
