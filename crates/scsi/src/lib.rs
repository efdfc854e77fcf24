//! A volume as a SCSI disk (SPC-4, SBC-3). Knows nothing of the transport that brings the commands.

mod attention;
mod blocks;
mod cdb;
mod copy;
mod disk;
mod inquiry;
mod mode;
mod opcodes;
mod provisioning;
mod reserve;
mod sense;

pub use disk::{Disk, Reply, Request};
pub use sense::{Failure, Sense};
