//! The past, at four grains. No I/O.

use super::Standing;
use super::load::{Reading, rates};
use crate::wire::{self, Sample, Span};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use varve_node::traffic::Counts;

pub const SAVE_EVERY: Duration = Duration::from_secs(600);
/// For each span, its step and how many steps are kept.
const GRAINS: [(u64, u64); 4] = [(2, 300), (300, 288), (3600, 30 * 24), (86_400, 366)];
const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const LEVEL_DAYS: u64 = 182;
/// Older peaks are kept by the day.
const HOURLY_DAYS: u64 = 7;
pub const LOAD: &str = "load";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Grain {
    samples: VecDeque<Sample>,
    /// What the newest sample is made of.
    counts: Counts,
    seconds: f64,
    cpu_seconds: f64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    grains: [Grain; 4],
    /// The peaks of what is forecast.
    levels: BTreeMap<String, Vec<(u64, f64)>>,
}

pub fn pool_key(name: &str) -> String {
    format!("pool/{name}")
}

pub fn written_key(drive: u32) -> String {
    format!("written/{drive}")
}

impl History {
    pub fn add(&mut self, now: u64, reading: &Reading, standing: &Standing) {
        for (at, (step, kept)) in GRAINS.into_iter().enumerate() {
            let (grain, unix) = (&mut self.grains[at], now / step * step);
            // A clock that was ahead leaves nothing behind in the future.
            grain.samples.retain(|sample| sample.unix <= unix && sample.unix + step * kept > unix);
            let ended =
                grain.samples.back().filter(|last| last.unix < unix).map(|last| (last.unix, last.cpu));
            if grain.samples.pop_back_if(|last| last.unix == unix).is_none() {
                (grain.counts, grain.seconds, grain.cpu_seconds) = Default::default();
            }
            grain.counts.add(&reading.total);
            grain.seconds += reading.seconds;
            grain.cpu_seconds += reading.cpu * reading.seconds;
            let (load, cpu) =
                (rates(&grain.counts, grain.seconds), grain.cpu_seconds / grain.seconds.max(1e-3));
            let Standing { raw_used_bytes, raw_total_bytes, .. } = *standing;
            grain.samples.push_back(Sample {
                unix,
                load,
                raw_used_bytes,
                raw_total_bytes,
                cpu: (cpu * 1e3).round() / 1e3,
            });
            // Load counts only if it lasts five minutes.
            if let Some((unix, cpu)) = ended.filter(|_| at == Span::Day as usize) {
                self.note(LOAD.to_owned(), unix, cpu);
                self.levels
                    .retain(|_, peaks| peaks.last().is_some_and(|(last, _)| last + HOURLY_DAYS * DAY > now));
            }
        }
        standing.pools.iter().for_each(|(name, &used)| self.note(pool_key(name), now, used));
        for drive in &standing.drives {
            drive
                .written_bytes
                .into_iter()
                .for_each(|bytes| self.note(written_key(drive.id), now, bytes as f64));
        }
    }

    fn note(&mut self, key: String, now: u64, value: f64) {
        let (peaks, hour) = (self.levels.entry(key).or_default(), now / HOUR * HOUR);
        if let Some((_, peak)) = peaks.last_mut().filter(|(last, _)| *last == hour) {
            *peak = peak.max(value);
            return;
        }
        peaks.retain(|(unix, _)| *unix < hour && unix + LEVEL_DAYS * DAY > hour);
        peaks.dedup_by(|later, earlier| {
            let merges = later.0 / DAY == earlier.0 / DAY && later.0 + HOURLY_DAYS * DAY < hour;
            if merges && later.1 >= earlier.1 {
                *earlier = *later;
            }
            merges
        });
        peaks.push((hour, value));
    }

    pub fn level(&self, key: &str) -> &[(u64, f64)] {
        self.levels.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn show(&self, span: Span, now: u64) -> wire::History {
        let (step_seconds, kept) = GRAINS[span as usize];
        let samples = self.grains[span as usize]
            .samples
            .iter()
            .filter(|sample| sample.unix + step_seconds * kept > now);
        wire::History { step_seconds, samples: samples.cloned().collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coarser_samples_are_means_and_old_peaks_are_kept_by_the_day() {
        let (mut history, start) = (History::default(), 1000 * DAY);
        for hour in 0..10 * 24 {
            let total = Counts { requests: [0, 2 * (hour % 24), 0], ..Counts::default() };
            let standing = Standing { pools: [("p".to_owned(), hour as f64)].into(), ..Standing::default() };
            history.add(
                start + hour * HOUR,
                &Reading { seconds: 2.0, total, ..Reading::default() },
                &standing,
            );
        }
        let days = history.show(Span::Year, start + 10 * DAY).samples;
        assert_eq!(Vec::from_iter(days.iter().map(|day| day.load.write_iops)), [11.5; 10]);
        assert_eq!(history.level("pool/p")[..2], [(start + 23 * HOUR, 23.0), (start + 47 * HOUR, 47.0)]);
        assert_eq!(history.show(Span::Live, start + 11 * DAY).samples.len(), 0);
    }
}
