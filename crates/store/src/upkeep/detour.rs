//! What merging leaves alone for a time, because some of it cannot be read. No I/O.
//!
//! Newer runs are still merged among themselves. Otherwise they would pile up and stop all writes.

use std::time::Duration;
use tokio::time::Instant;
use varve_io::{Error, ErrorKind};

/// Each detour lasts twice as long as the one before, from this up to about 17 minutes.
const FIRST: Duration = Duration::from_millis(250);
const DOUBLINGS: u32 = 12;
/// Writers who wait for space are not refused during this many.
const HOPEFUL: u32 = 5;

#[derive(Default)]
pub struct Detour {
    runs: usize,
    dropped: bool,
    until: Option<Instant>,
    /// How many there have been since a full merge last got to its end.
    count: u32,
}

impl Detour {
    fn lasts(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() < until)
    }

    fn begin(&mut self) {
        if !self.lasts() {
            let until = Some(Instant::now() + FIRST * (1 << self.count.min(DOUBLINGS)));
            *self = Self { runs: 0, dropped: false, until, count: self.count + 1 };
        }
    }

    /// How many of the oldest runs are left alone.
    pub fn runs(&self) -> usize {
        if self.lasts() { self.runs } else { 0 }
    }

    /// Whether the lists of dropped blocks are left alone.
    pub fn dropped(&self) -> bool {
        self.lasts() && self.dropped
    }

    pub fn may_end_soon(&self) -> bool {
        self.lasts() && self.count <= HOPEFUL
    }

    pub fn avoid_runs(&mut self, runs: usize) {
        self.begin();
        self.runs = runs;
    }

    pub fn avoid_dropped(&mut self, error: &Error) {
        if matches!(error.kind, ErrorKind::Damaged | ErrorKind::Unavailable) {
            self.begin();
            self.dropped = true;
        }
    }

    pub fn all_was_read(&mut self) {
        self.count = if self.dropped { self.count } else { 0 };
    }
}
