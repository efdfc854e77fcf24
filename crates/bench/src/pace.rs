//! When one client's operations start, and which of them count. Times are nanoseconds since its start.
//!
//! Invariant: at a fixed rate, an operation's latency runs from when it was due, however late it was
//! sent. Otherwise a stall would hold back the very operations that should show it.

use crate::job::Tally;
use std::ops::Range;

/// A backlog is recorded in at most this many samples.
const BACKLOG_SAMPLES: u64 = 10_000;

/// Evenly spaced starts. The clients of a job take turns.
#[derive(Clone, Copy)]
pub struct Schedule {
    first_nanos: f64,
    gap_nanos: f64,
}

impl Schedule {
    pub fn new(per_second: u64, client: u32, clients: u32) -> Self {
        let turn_nanos = 1e9 / per_second as f64;
        Self { first_nanos: turn_nanos * f64::from(client), gap_nanos: turn_nanos * f64::from(clients) }
    }

    fn due(self, number: u64) -> u64 {
        (self.first_nanos + self.gap_nanos * number as f64) as u64
    }

    fn count_before(self, nanos: u64) -> u64 {
        ((nanos as f64 - self.first_nanos) / self.gap_nanos).ceil() as u64
    }
}

#[derive(Debug, PartialEq)]
pub enum Turn {
    /// Start one, and measure its latency from then.
    Since(u64),
    WaitUntil(u64),
    Over,
}

pub struct Pace {
    /// What lies before it is the warm-up.
    window: Range<u64>,
    /// Without one, an operation starts whenever another ends.
    schedule: Option<Schedule>,
    started: u64,
    has_sampled: bool,
    tally: Tally,
}

impl Pace {
    pub fn new(window: Range<u64>, schedule: Option<Schedule>) -> Self {
        Self { window, schedule, started: 0, has_sampled: false, tally: Tally::default() }
    }

    /// To be asked only while there is room for another operation.
    pub fn turn(&mut self, now: u64) -> Turn {
        let due = self.schedule.map_or(now, |schedule| schedule.due(self.started));
        // However short the window, a client without a schedule has a latency to show.
        if due.max(now) >= self.window.end && (self.schedule.is_some() || self.has_sampled) {
            Turn::Over
        } else if due > now {
            Turn::WaitUntil(due)
        } else {
            self.started += 1;
            self.has_sampled |= now >= self.window.start;
            Turn::Since(due)
        }
    }

    /// One that ends after the window adds nothing to the rate, but its latency still shows.
    pub fn succeed(&mut self, during: Range<u64>, is_write: bool, bytes: u64) {
        let side = if is_write { &mut self.tally.writes } else { &mut self.tally.reads };
        if during.end >= self.window.start {
            side.latencies.record(during.end - during.start, 1);
        }
        if self.window.contains(&during.end) {
            side.operations += 1;
            side.bytes += bytes;
        }
    }

    /// Failures count in the warm-up too.
    pub fn fail(&mut self, operations: u64, why: String) {
        self.tally.failed += operations;
        self.tally.first_failure.get_or_insert(why);
    }

    /// What was due and never sent is recorded with the time that it had waited by the end.
    pub fn finish(mut self) -> Tally {
        let Some(schedule) = self.schedule else { return self.tally };
        let due = schedule.count_before(self.window.end);
        let stride = due.saturating_sub(self.started).div_ceil(BACKLOG_SAMPLES).max(1);
        for number in (self.started..due).step_by(stride as usize) {
            let waited_nanos = self.window.end.saturating_sub(schedule.due(number));
            self.tally.unsent.record(waited_nanos, stride.min(due - number));
        }
        self.tally
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: u64 = 1_000_000;

    /// One second of one operation at a time, against a server that takes a millisecond but for one stall.
    fn simulate(schedule: Option<Schedule>, stall: Range<u64>) -> Tally {
        let (mut pace, mut now) = (Pace::new(0..1000 * MILLI, schedule), 0);
        loop {
            match pace.turn(now) {
                Turn::Since(since) => {
                    now = MILLI + if stall.contains(&now) { stall.end } else { now };
                    pace.succeed(since..now, true, 4096);
                }
                Turn::WaitUntil(due) => now = due,
                Turn::Over => return pace.finish(),
            }
        }
    }

    #[test]
    fn a_stall_shows_in_all_that_was_due_during_it() {
        let stall = 200 * MILLI..700 * MILLI;
        let paced = simulate(Some(Schedule::new(100, 0, 1)), stall.clone());
        assert_eq!((paced.writes.operations, paced.unsent.count()), (100, 0));
        assert!(paced.writes.latencies.quantile_nanos(0.75) > 250 * MILLI);
        assert!(simulate(None, stall).writes.latencies.quantile_nanos(0.99) < 2 * MILLI);
    }

    #[test]
    fn a_stall_at_the_end_is_not_lost() {
        let tally = simulate(Some(Schedule::new(100, 0, 1)), 500 * MILLI..2000 * MILLI);
        assert_eq!((tally.writes.operations, tally.unsent.count()), (50, 49));
        assert_eq!(tally.writes.latencies.max_nanos(), 1501 * MILLI);
        assert_eq!(tally.unsent.max_nanos(), 490 * MILLI);
    }

    #[test]
    fn clients_share_a_rate_and_all_of_an_overload_is_accounted_for() {
        let sent = |client| simulate(Some(Schedule::new(100, client, 3)), 0..0).writes.operations;
        assert_eq!([0, 1, 2].map(sent), [34, 33, 33]);
        let tally = simulate(Some(Schedule::new(1_000_000, 0, 1)), 0..0);
        assert_eq!(tally.writes.latencies.count() + tally.unsent.count(), 1_000_000);
    }

    #[test]
    fn a_client_that_has_slept_through_the_window_sends_once() {
        let mut pace = Pace::new(10..20, None);
        assert_eq!([0, 30, 31].map(|now| pace.turn(now)), [Turn::Since(0), Turn::Since(30), Turn::Over]);
    }

    #[test]
    fn of_the_warm_up_only_failures_count() {
        let mut pace = Pace::new(10..20, None);
        pace.succeed(0..9, false, 1);
        pace.fail(1, "early".to_owned());
        pace.succeed(9..10, false, 1);
        let tally = pace.finish();
        assert_eq!((tally.reads.operations, tally.reads.latencies.count(), tally.failed), (1, 1, 1));
    }
}
