//! The deterministic simulator: a real node on a simulated [`Machine`], checked against a model.
//!
//! Invariant: a run depends on its seed alone. It has one thread, a clock that moves only when every
//! task waits, ordered maps, and no randomness but [`Dice`].

mod config;
mod dice;
mod log;
mod machine;
mod model;
mod run;
mod trace;

pub use config::Config;
pub use dice::Dice;
pub use log::print_log;
pub use machine::{Ailment, Damage, DiskId, Ending, Machine, clients};
pub use run::{Outcome, simulate};
pub use trace::{Coverage, Verbosity};

/// A promise that the node broke, in words.
pub type Violation = String;

/// Returns early with a [`Violation`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
