//! Starts scrubs when they are due.
//!
//! The time of the last finished scrub is kept by the node, so restarts neither skip nor repeat one.
//! A scrub covers the whole cluster, so only the controller starts one.

use std::time::Duration;
use varve_node::{Node, ScrubReport};

/// Timers do not follow the wall clock or count a suspend, so the date is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
/// How often a node looks whether it has become the controller.
const STANDBY_SLEEP: Duration = Duration::from_secs(5);

/// Scrubs whenever the last scrub finished `every` ago. Never returns.
pub async fn scrub_on_schedule(node: Node, every: Duration) {
    loop {
        if !node.roster().controls {
            tokio::time::sleep(STANDBY_SLEEP).await;
            continue;
        }
        let wait = match time_until_due(&node.report().await.scrub, every, crate::watch::now_unix()) {
            Duration::ZERO => {
                let run = node.start_scrub().await;
                tracing::info!(run, "started a scheduled scrub");
                every
            }
            wait => wait,
        };
        tokio::time::sleep(wait.min(LONGEST_SLEEP)).await;
    }
}

fn time_until_due(scrub: &ScrubReport, every: Duration, now_unix: u64) -> Duration {
    if scrub.running {
        return every;
    }
    // A date in the future came from a wrong clock, and must not put scrubs off until then.
    every.saturating_sub(Duration::from_secs(now_unix.abs_diff(scrub.last_finished_unix)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due_in(running: bool, now_unix: u64) -> u64 {
        let scrub = ScrubReport { running, last_finished_unix: 1000, ..ScrubReport::default() };
        time_until_due(&scrub, Duration::from_secs(100), now_unix).as_secs()
    }

    #[test]
    fn a_scrub_is_due_one_interval_after_the_last() {
        assert_eq!([1000, 1040, 1100, 9000].map(|now| due_in(false, now)), [100, 60, 0, 0]);
    }

    #[test]
    fn a_running_scrub_is_left_alone() {
        assert_eq!(due_in(true, 9000), 100);
    }

    #[test]
    fn a_clock_set_far_back_does_not_stop_scrubs() {
        assert_eq!(due_in(false, 5), 0);
    }
}
