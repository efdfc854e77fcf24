//! How long a repair will take, judged from the reports that were asked for anyway.
//!
//! Nothing is sampled in the background: a report asks every node, and an idle cluster should be idle.

use crate::wire::Repair;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use varve_node::Report;

/// Samples are at least this far apart, and no older than the window, which bounds their number.
const SPACING: Duration = Duration::from_secs(1);
const WINDOW: Duration = Duration::from_secs(300);

/// When, and how many bytes remained. Oldest first.
#[derive(Default)]
pub(crate) struct Pace(VecDeque<(Instant, u64)>);

/// What repair and rebalancing can work on now. Data whose drive may yet return is left alone.
pub(crate) fn remaining_bytes(report: &Report) -> u64 {
    let waits = report
        .drives
        .iter()
        .any(|drive| !crate::health::works(drive) && !drive.given_up && drive.held_bytes > 0);
    let degraded = |pool: &varve_node::PoolReport| pool.degraded_bytes.saturating_sub(pool.stuck_bytes);
    report.pools.iter().map(|pool| pool.misplaced_bytes + if waits { 0 } else { degraded(pool) }).sum()
}

impl Pace {
    /// `None` when nothing remains.
    pub fn observe(&mut self, now: Instant, remaining_bytes: u64) -> Option<Repair> {
        // What came before the work last grew past it says nothing of the pace.
        self.0
            .retain(|&(then, bytes)| remaining_bytes > 0 && now - then <= WINDOW && bytes >= remaining_bytes);
        if remaining_bytes == 0 {
            return None;
        }
        if self.0.back().is_none_or(|&(then, _)| now - then >= SPACING) {
            self.0.push_back((now, remaining_bytes));
        }
        let (began, first_bytes) = self.0[0];
        let (seconds, done_bytes) = ((now - began).as_secs_f64(), first_bytes - remaining_bytes);
        let rate = (seconds >= SPACING.as_secs_f64() && done_bytes > 0).then(|| done_bytes as f64 / seconds);
        Some(Repair {
            remaining_bytes,
            watched_seconds: seconds as u64,
            bytes_per_second: rate.map(|rate| rate as u64),
            seconds_left: rate.map(|rate| (remaining_bytes as f64 / rate).ceil() as u64),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after each of these reports: a second, and the bytes that remain.
    fn estimates<const N: usize>(reports: [(u64, u64); N]) -> [Option<u64>; N] {
        let (mut pace, start) = (Pace::default(), Instant::now());
        reports.map(|(second, bytes)| pace.observe(start + Duration::from_secs(second), bytes)?.seconds_left)
    }

    #[test]
    fn an_estimate_needs_progress() {
        assert_eq!(estimates([(0, 900), (2, 900), (10, 600), (20, 0)]), [None, None, Some(20), None]);
    }

    #[test]
    fn more_work_or_a_long_silence_starts_the_measure_anew() {
        assert_eq!(estimates([(0, 100), (5, 900), (6, 800)]), [None, None, Some(8)]);
        assert_eq!(estimates([(0, 900), (400, 800), (401, 400)]), [None, None, Some(1)]);
        assert_eq!(estimates([(0, 900), (5, 0), (9, 500)]), [None, None, None]);
    }

    #[test]
    fn frequent_reports_keep_few_samples() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        for tick in 0..10_000 {
            pace.observe(start + Duration::from_millis(100 * tick), 20_000 - tick);
        }
        assert_eq!(pace.0.len(), 300);
    }
}
