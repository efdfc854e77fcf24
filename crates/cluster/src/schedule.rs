//! Snapshot schedules, and which snapshots or backups are kept. No I/O.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// 1970 began on a Thursday, and weeks begin on Mondays.
const WEEK_OFFSET: u64 = 3 * DAY;

/// How many to keep: of the newest, and of the latest hours, days and weeks, in UTC, that have one.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    #[prost(uint32, tag = "1")]
    pub last: u32,
    #[prost(uint32, tag = "2")]
    pub hourly: u32,
    #[prost(uint32, tag = "3")]
    pub daily: u32,
    #[prost(uint32, tag = "4")]
    pub weekly: u32,
}

impl Retention {
    fn periods(self) -> [(u32, u64); 3] {
        [(self.hourly, HOUR), (self.daily, DAY), (self.weekly, 7 * DAY)]
    }

    pub fn total(self) -> u64 {
        [self.last, self.hourly, self.daily, self.weekly].map(u64::from).iter().sum()
    }

    /// The shortest period of which some are kept.
    pub fn shortest_seconds(self) -> Option<u64> {
        self.periods().into_iter().find(|(count, _)| *count > 0).map(|(_, seconds)| seconds)
    }

    /// Which of `times` stay, by their places. They are oldest first. A period is represented by its
    /// first, and the newest always stays. The clock plays no part, so a wrong one deletes nothing.
    pub fn keeps(self, times: &[u64]) -> BTreeSet<usize> {
        let mut kept: BTreeSet<_> = (0..times.len()).rev().take(self.last.max(1) as usize).collect();
        for (count, seconds) in self.periods() {
            let is_first =
                |at: &usize| *at == 0 || period(times[*at], seconds) != period(times[at - 1], seconds);
            kept.extend((0..times.len()).rev().filter(is_first).take(count as usize));
        }
        kept
    }
}

/// The start of the period of so many seconds that a time lies in.
pub fn period(unix: u64, seconds: u64) -> u64 {
    unix.saturating_sub(unix.saturating_add(WEEK_OFFSET) % seconds)
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ScheduleRecord {
    #[prost(string, tag = "1")]
    pub name: String,
    /// They are snapshotted at one instant.
    #[prost(string, repeated, tag = "2")]
    pub datasets: Vec<String>,
    #[prost(uint64, tag = "3")]
    pub every_seconds: u64,
    #[prost(message, required, tag = "4")]
    pub keep: Retention,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Monday 5 January 2026.
    const MONDAY: u64 = 1_767_571_200;

    #[test]
    fn pruning_after_each_hour_leaves_what_pruning_once_would() {
        let keep = Retention { last: 0, hourly: 3, daily: 2, weekly: 2 };
        let (all, mut left) =
            (Vec::from_iter((0..=24 * 17 + 5).map(|hour| MONDAY + hour * HOUR)), Vec::new());
        let prune = |times: &[u64]| Vec::from_iter(keep.keeps(times).into_iter().map(|at| times[at]));
        for time in &all {
            left.push(*time);
            left = prune(&left);
        }
        assert_eq!(left, prune(&all));
        let hours = Vec::from_iter(left.iter().map(|time| (time - MONDAY) / HOUR));
        assert_eq!(hours, [24 * 7, 24 * 14, 24 * 16, 24 * 17, 24 * 17 + 3, 24 * 17 + 4, 24 * 17 + 5]);
    }

    #[test]
    fn a_long_pause_costs_only_one_of_each() {
        let times = [MONDAY, MONDAY + DAY, MONDAY + 2 * DAY, MONDAY + 900 * DAY];
        assert_eq!(Retention { daily: 3, ..Retention::default() }.keeps(&times), [1, 2, 3].into());
        assert_eq!(Retention::default().keeps(&times), [3].into());
    }
}
