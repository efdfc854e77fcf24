//! Block volumes. A volume is one object of a dataset, and its keys are block numbers.
//!
//! Knows nothing of sockets or drives. [`Volume`] is what a gateway serves; [`manage`] is what an
//! administrator asks for.

mod attributes;
mod bytes_io;
mod directory;
pub mod manage;
mod moving;
mod rules;
mod volume;

pub use attributes::{SnapshotInfo, VolumeInfo};
pub use bytes_io::Extent;
pub use directory::{Target, describe, find, list, store_of};
pub use moving::{move_to_store, resume_moves};
pub use rules::{MAX_SIZE_BYTES, allows, check_name};
pub use varve_io::{Error, ErrorKind, Payload};
pub use volume::{MAX_TRANSFER_BYTES, Volume};

/// Lets other nodes run a volume's operations on the client's core.
pub fn serve(server: &mut varve_rpc::Server, client: &varve_client::Client) {
    client.answer::<volume::Open>(server);
    client.answer::<bytes_io::Write>(server);
    client.answer::<bytes_io::Commit>(server);
    client.answer::<bytes_io::Zero>(server);
    client.answer::<bytes_io::Read>(server);
    client.answer::<bytes_io::Extents>(server);
    client.answer::<directory::Find>(server);
    client.answer::<directory::Describe>(server);
    client.answer::<manage::Create>(server);
    client.answer::<manage::Apply>(server);
    client.answer::<moving::Send>(server);
    client.answer::<moving::Inquire>(server);
    client.answer::<moving::Prepare>(server);
    client.answer::<moving::Receive>(server);
}
