//! A running node: its cores, its drives, the stores that it opens, and their supervision.
//! Knows nothing of what keys mean.
//!
//! Control runs on core 0, one change at a time. Clients' reads and writes never pass through it.

mod api;
mod control;
mod drives;
mod intake;
mod observe;
mod platform;
mod pools;
mod recover;
mod report;
mod scrub;
mod start;
mod stores;
mod supervise;

pub use api::Node;
pub use platform::{DriveSpec, Opened, Platform};
pub use pools::PoolSpec;
pub use recover::{Recovered, Salvage};
pub use report::*;
pub use start::{Config, MIN_MEMORY_BYTES, Setup};
pub use varve_client::Cores;
pub use varve_cluster::{DriveClass, FailureDomain};
pub use varve_io::{Error, ErrorKind, Progress};
pub use varve_volume::{SnapshotInfo, VolumeInfo};
