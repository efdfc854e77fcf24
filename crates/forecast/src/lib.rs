//! When a growing figure reaches its limit. No I/O.
//!
//! The history is cut into whole weeks, days or hours, so that a rhythm of that length cancels out. The
//! peaks of those periods are taken as a random walk with a drift. Its interval allows both for the walk's
//! own wandering and for the doubt about the drift.

#[cfg(test)]
mod backtest;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// Each length of period, with how many it takes.
const PERIODS: [(u64, u64); 3] = [(7 * DAY, 4), (DAY, 4), (HOUR, 6)];
const MOST_PERIODS: u64 = 26;
/// Nothing is said beyond this.
pub const HORIZON_DAYS: f64 = 3650.0;

/// Days from the last sample. `None` lies beyond the horizon. Four times in five, the truth should fall
/// between the soonest and the latest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forecast {
    pub days: Option<f64>,
    pub soonest_days: Option<f64>,
    pub latest_days: Option<f64>,
}

/// `samples` are Unix times and values, oldest first, with any gaps. `None` if they are too few.
pub fn forecast(samples: &[(u64, f64)], limit: f64) -> Option<Forecast> {
    let (&(first, _), &(last, latest)) = (samples.first()?, samples.last()?);
    let span = last.checked_sub(first)? + HOUR;
    let (period, peaks) = PERIODS.into_iter().find_map(|(period, least)| {
        let mut peaks = std::collections::BTreeMap::new();
        for &(unix, value) in samples {
            let age = last.saturating_sub(unix) / period;
            if age < (span / period).min(MOST_PERIODS) {
                peaks.entry(age).and_modify(|peak: &mut f64| *peak = peak.max(value)).or_insert(value);
            }
        }
        (peaks.len() as u64 >= least).then(|| (period, Vec::from_iter(peaks)))
    })?;
    let ((_, newest), (periods, oldest)) = (peaks[0], peaks[peaks.len() - 1]);
    let (periods, steps) = (periods as f64, peaks.len() as f64 - 1.0);
    let drift = (newest - oldest) / periods;
    let surprise = |pair: &[(u64, f64)]| {
        let length = (pair[1].0 - pair[0].0) as f64;
        (pair[0].1 - pair[1].1 - drift * length).powi(2) / length
    };
    // Student's t at 90%, closely enough.
    let spread =
        (peaks.windows(2).map(surprise).sum::<f64>() / (steps - 1.0)).sqrt() * (1.2816 + 1.1 / (steps - 1.0));
    let period_days = period as f64 / DAY as f64;
    let reaches = |side: f64, late_periods: f64| {
        if latest >= limit {
            return Some(0.0);
        }
        let level = |n: f64| newest + drift * n + side * spread * (n + n * n / periods).sqrt();
        let mut days = std::iter::successors(Some(0.01), |days| Some(days * 1.005))
            .take_while(|&days| days < HORIZON_DAYS);
        days.find(|days| level(days / period_days) >= limit)
            .map(|days| (days + late_periods * period_days).max(0.0))
    };
    // A period's peak may fall on any of its days.
    Some(Forecast {
        days: reaches(0.0, 0.0),
        soonest_days: reaches(1.0, -0.5),
        latest_days: reaches(-1.0, 0.5),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hourly(hours: u64, value: impl Fn(f64) -> f64) -> Vec<(u64, f64)> {
        (0..hours).map(|hour| (hour * HOUR, value(hour as f64 / 24.0))).collect()
    }

    #[test]
    fn a_line_is_followed_across_a_gap() {
        let mut samples = hourly(241, |day| day);
        samples.drain(50..130);
        assert_eq!(forecast(&samples, 30.0).unwrap().days.map(f64::round), Some(20.0));
        assert_eq!(forecast(&samples, 10.0).unwrap().latest_days, Some(0.0));
    }

    #[test]
    fn nothing_is_made_of_little_and_a_rhythm_is_no_growth() {
        assert_eq!(forecast(&hourly(5, |day| day), 1.0), None);
        let flat = hourly(24 * 10 + 9, |day| (day * std::f64::consts::TAU).sin());
        assert_eq!(
            forecast(&flat, 1.1),
            Some(Forecast { days: None, soonest_days: None, latest_days: None })
        );
    }
}
