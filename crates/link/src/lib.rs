//! The protocol between a mount and the nodes. Knows nothing of FUSE, or of what a call means.
//!
//! A mount holds a [`Token`], and [`connect`] gives it a route to its share. Each node answers on its
//! mount port, through [`Listeners`]. Any node serves any request, so all that a mount learns about
//! who owns a share or holds a block is only a hint.

mod connection;
mod frame;
mod handshake;
mod hints;
mod line;
mod lines;
mod message;
mod mount;
mod scope;
mod server;
mod service;
mod token;

pub use mount::{Connected, connect};
pub use server::{Config, Listeners, Peers, Server};
pub use service::serve;
pub use token::Token;

use std::time::Duration;

/// How often both ends of a connection look for signs of life.
const TICK: Duration = Duration::from_millis(500);
/// A mount gives up a connection that has calls under way and is silent for this many ticks.
const SILENT_TICKS: u32 = 8;
/// A mount closes a connection that it has not used for this many ticks.
const IDLE_TICKS: u32 = 120;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
