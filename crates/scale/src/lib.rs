//! Figures for clusters that are too large to build, from the code that would run them.
//!
//! Invariant: every figure but the timings is the same in every run.

mod cluster;
mod commits;
mod etcd;
mod fill;
mod moves;
mod stores;

pub use cluster::{Build, CHANGES, Change, Cluster};
pub use commits::{Commits, Load, count_commits};
pub use etcd::{Demand, MOST_BYTES, MOST_REQUEST_BYTES, MOST_REQUESTS};
pub use fill::{Repair, Scheme, fill, repair};
pub use moves::{Moved, Sample, View};
pub use stores::{Spread, spread};
