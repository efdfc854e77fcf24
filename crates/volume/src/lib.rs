//! Block volumes. A volume is one object of a dataset, and its keys are block numbers.
//!
//! Knows nothing of sockets or drives. [`Volume`] is what a gateway serves; [`manage`] is what an
//! administrator asks for.

mod attributes;
mod bytes_io;
mod directory;
pub mod manage;
mod rules;
mod volume;

pub use attributes::{SnapshotInfo, VolumeInfo};
pub use bytes_io::Extent;
pub use directory::{Target, describe, find, list};
pub use rules::{MAX_SIZE_BYTES, allows, check_name};
pub use varve_io::{Error, ErrorKind, Payload};
pub use volume::{MAX_TRANSFER_BYTES, Volume};
