//! Moves a bucket to another store.

use varve_client::Client;
use varve_cluster::StoreId;
use varve_dataset::Kind;
use varve_dataset::moving::{self, Everything, WithRows};
use varve_io::{Progress, Result};
use varve_rpc::Server;

struct Buckets;

impl WithRows for Buckets {
    const KIND: Kind = Kind::Bucket;
    const METHOD: u16 = 590;
}

/// Returns when the bucket is served from `to`. The move goes on if the future is dropped.
pub async fn move_to_store(client: &Client, name: &str, to: StoreId, progress: &Progress) -> Result<()> {
    moving::move_to_store::<Everything<Buckets>>(client, name, to, progress).await
}

/// Lets other nodes move buckets from the stores of the client's core.
pub fn serve_moves(server: &mut Server, client: &Client) {
    moving::serve::<Everything<Buckets>>(server, client);
}
