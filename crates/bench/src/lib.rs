//! What `varve bench` measures with. It reaches a cluster as any client does, through the gateways.
//!
//! | Layer | Its job |
//! |---|---|
//! | `workload` `pace` `noise` `histogram` `job` | What is asked, when, with which bytes, and what came of it. No I/O |
//! | `load` | Threads that run a [`Job`] against one protocol each |
//! | `nodes` `drive` | Where the load runs: in a child process of each node, or on a blank drive |
//! | `report` | Figures, as JSON and as a page. No I/O |

mod drive;
mod histogram;
mod job;
mod load;
mod machine;
pub mod nodes;
mod noise;
mod pace;
pub mod report;
mod workload;

pub use drive::BlankDrive;
pub use job::{Job, Length, MOST_CLIENTS, MOST_DEPTH, Outcome, Run, Subject};
pub use machine::Machine;
pub use workload::Workload;

/// The unit of data: every request is a whole number of these.
pub const BLOCK_BYTES: u32 = 4096;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
