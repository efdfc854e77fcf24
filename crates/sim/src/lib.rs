//! The deterministic simulator: real nodes, each on a simulated [`Machine`], alone or as a [`Cluster`].
//!
//! Invariant: a run depends on its seed alone. It has one thread, a clock that moves only when every
//! task waits, ordered maps, and no randomness but [`Dice`].

mod cluster;
mod config;
mod dice;
mod history;
mod log;
mod machine;
mod model;
mod panics;
mod run;
mod tenancy;
mod trace;
mod trial;

pub use cluster::{Cluster, Connection, Host, Noise, Shape};
pub use config::Config;
pub use dice::Dice;
pub use log::print_log;
pub use machine::{Ailment, Damage, DiskId, Ending, Machine, clients};
pub use panics::catch as catch_panics;
pub use run::simulate;
pub use tenancy::every_feature;
pub use trace::{Coverage, Outcome, Verbosity};
pub use trial::{simulate_cluster, simulate_tenant_cluster};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A promise that the node broke, in words.
pub type Violation = String;

pub type Check<T = ()> = Result<T, Violation>;

/// A run that has panicked still reports its trace.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns early with a [`Violation`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
