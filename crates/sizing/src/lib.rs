//! The hardware that some workloads need, and what given hardware does with them. No I/O.
//!
//! Each request takes some time of each resource, and whichever resource fills first is the
//! bottleneck. `docs/sizing.md` has the file, the model's assumptions, and where it is wrong.

mod demand;
mod file;
mod outlook;
mod plan;
mod spec;
#[cfg(test)]
mod tests;
mod varve;

pub use file::{MOST_FILE_BYTES, Mistake, read};
pub use outlook::{Outlook, Resource, Served, Use};
pub use plan::{Drives, MOST_NODES, Plan, plan};
pub use spec::{Software, Spec};
pub use varve::{CACHE_PER_MEMORY, CACHE_SHARE};

/// A file to start from.
pub const EXAMPLE: &str = include_str!("../examples/start.toml");
