//! What all kinds of dataset share: names, attributes, snapshots, clones, sessions and moves.
//!
//! Knows nothing of what a dataset's keys mean. [`find`] and [`attach`] are what a gateway needs;
//! [`manage`] is what an administrator asks for.

mod attributes;
pub mod copies;
mod directory;
pub mod manage;
pub mod moving;
mod pacing;
mod rules;
mod session;
pub mod together;
pub mod usage;

pub use attributes::{Attributes, DatasetInfo, Kind, SnapshotInfo};
pub use directory::{Target, describe, find, find_as, list, named, no_dataset, restore_names, store_of};
pub use rules::{MAX_SIZE_BYTES, allows, check_name, check_size, loopback_only, networks};
pub use session::attach;

/// Lets other nodes run these operations on the client's core.
pub fn serve(server: &mut varve_rpc::Server, client: &varve_client::Client) {
    client.answer::<session::Open>(server);
    client.answer::<directory::Find>(server);
    client.answer::<directory::Describe>(server);
    client.answer::<pacing::AskRate>(server);
    client.answer::<usage::Measure>(server);
    client.answer::<manage::Create>(server);
    client.answer::<manage::Apply>(server);
    client.answer::<together::Freeze>(server);
    client.answer::<together::Thaw>(server);
    client.answer::<copies::Alter>(server);
    client.answer::<copies::Export>(server);
    client.answer::<copies::Introduce>(server);
    client.answer::<copies::Load>(server);
    client.answer::<copies::Survey>(server);
    client.answer::<moving::Commit>(server);
    client.answer::<moving::Load>(server);
    client.answer::<moving::Inquire>(server);
    client.answer::<moving::Prepare>(server);
    client.answer::<moving::Receive>(server);
}
