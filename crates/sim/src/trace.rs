//! What happened in a run: as a hash, as counts, and if asked as text.
//!
//! Invariant: the hash does not depend on what is printed.

use crate::{Violation, lock};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use varve_cluster::NodeId;
use varve_io::{crc32c, mix};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    Quiet,
    /// Starts, crashes, faults and the operator's commands.
    Events,
    /// Also each client request.
    Requests,
    /// Also each disk I/O, and each write to the network.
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

/// The machines of a cluster share one.
#[derive(Clone)]
pub struct Trace {
    verbosity: Verbosity,
    totals: Arc<Mutex<(u64, Coverage)>>,
}

impl Trace {
    pub fn new(verbosity: Verbosity) -> Self {
        Self { verbosity, totals: Arc::default() }
    }

    fn hash(&self, facts: impl IntoIterator<Item = u64>) {
        let hash = &mut lock(&self.totals).0;
        *hash = facts.into_iter().fold(*hash, mix);
    }

    pub fn say(&self, now: Duration, level: Verbosity, text: &str) {
        self.hash([now.as_millis() as u64, crc32c(text.as_bytes()).into()]);
        if self.verbosity >= level {
            println!("{:>9.3} {text}", now.as_secs_f64());
        }
    }

    pub fn io(&self, now: Duration, what: &str, disk: usize, offset_bytes: u64, length_bytes: usize) {
        self.hash([
            now.as_millis() as u64,
            what.len() as u64,
            disk as u64,
            offset_bytes,
            length_bytes as u64,
        ]);
        if self.verbosity >= Verbosity::Io {
            let (now, speaker) = (now.as_secs_f64(), crate::log::speaker());
            println!("{now:>9.3}     {speaker}disk {disk}: {what} {length_bytes} at {offset_bytes}");
        }
    }

    pub fn sent(&self, now: Duration, from: NodeId, to: NodeId, length_bytes: usize) {
        self.hash([now.as_millis() as u64, from.0.into(), to.0.into(), length_bytes as u64]);
        if self.verbosity >= Verbosity::Io {
            println!("{:>9.3}     {from}: send {length_bytes} to {to}", now.as_secs_f64());
        }
    }

    pub fn count(&self, path: &'static str, count: u64) {
        lock(&self.totals).1.add(path, count);
    }

    pub fn outcome(&self, violation: Option<Violation>) -> Outcome {
        let (trace_hash, coverage) = lock(&self.totals).clone();
        Outcome { violation, trace_hash, coverage }
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub violation: Option<Violation>,
    /// Of every I/O, request and event, with its time.
    pub trace_hash: u64,
    pub coverage: Coverage,
}
