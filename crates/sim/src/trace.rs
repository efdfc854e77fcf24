//! What happened in a run: as a hash, as counts, and if asked as text.
//!
//! Invariant: the hash does not depend on what is printed.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;
use varve_io::{crc32c, mix};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    Quiet,
    /// Starts, crashes, faults and the operator's commands.
    Events,
    /// Also each client request.
    Requests,
    /// Also each disk I/O.
    Io,
}

/// How often each path of interest was taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage(BTreeMap<&'static str, u64>);

impl Coverage {
    pub fn add(&mut self, path: &'static str, count: u64) {
        *self.0.entry(path).or_default() += count;
    }

    pub fn get(&self, path: &str) -> u64 {
        self.0.get(path).copied().unwrap_or(0)
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(path, count)| self.add(path, *count));
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(path, count)| writeln!(out, "{count:>14}  {path}"))
    }
}

pub struct Trace {
    pub verbosity: Verbosity,
    pub hash: u64,
    pub coverage: Coverage,
}

impl Trace {
    pub fn say(&mut self, now: Duration, level: Verbosity, text: &str) {
        self.hash = mix(mix(self.hash, now.as_millis() as u64), crc32c(text.as_bytes()).into());
        if self.verbosity >= level {
            println!("{:>9.3} {text}", now.as_secs_f64());
        }
    }

    pub fn io(&mut self, now: Duration, what: &str, disk: usize, offset_bytes: u64, length_bytes: usize) {
        let facts =
            [now.as_millis() as u64, what.len() as u64, disk as u64, offset_bytes, length_bytes as u64];
        self.hash = facts.into_iter().fold(self.hash, mix);
        if self.verbosity >= Verbosity::Io {
            println!("{:>9.3}     disk {disk}: {what} {length_bytes} at {offset_bytes}", now.as_secs_f64());
        }
    }
}
