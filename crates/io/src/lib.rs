//! Disks, cores and checksums, real or simulated. Knows nothing of storage.
//!
//! The layers above reach hardware only through [`Disk`], and time only through `tokio::time`, so
//! that the simulator can run them unchanged.

mod buffer;
mod checksum;
mod core;
mod disk;
mod error;
mod file;
mod model;
mod random;
mod ring;
pub mod sabotage;
mod slots;
mod transfer;
mod vigil;

pub use buffer::{Buffer, Payload, SECTOR_BYTES, zeros};
pub use checksum::{Crc32c, crc32c, crc32c_salted};
pub use core::{LocalFuture, Main, breathe, start_core};
pub use disk::{Disk, Span, Spans};
pub use error::{Error, ErrorKind, Result};
pub use file::{FileDisk, Progress};
pub use model::ModelledDisk;
pub use random::{entropy, mix};
pub use ring::engine_name;
