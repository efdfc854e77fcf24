//! Fills a share from a directory, and a bucket from another S3 server, in passes. It runs in the
//! command's process, and is a client like any other: it knows nothing of stores or nodes.
//!
//! Invariants: the source is only read. A pass keeps nothing outside the copy, so it may be killed at
//! any moment. Nothing is removed from the copy unless the source has said that it is gone.

pub mod bucket;
mod pass;
pub mod tree;

pub use pass::{Finding, Pass, Report, Terms, Trouble};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
