//! Forecasts in words, and the problems that lie ahead. No I/O.

use super::history::{self, History};
use super::{Smart, Standing};
use crate::health::{Problem, Severity};
use crate::wire::{Forecast, Subject};
use varve_forecast::forecast;

/// Latency rises steeply beyond this share of a node's cores.
const MOST_LOAD: f64 = 0.85;
const WARNING_DAYS: f64 = 14.0;
/// Less of a history than this raises no alert: filling a new cluster is no trend.
const LEAST_DAYS: f64 = 4.0;
const WORN_PERCENT: u64 = 90;

fn roughly(days: f64) -> String {
    match days {
        ..1.5 => crate::words::count((days * 24.0).ceil() as u64, "hour"),
        ..100.0 => format!("{days:.0} days"),
        ..730.0 => format!("{:.0} months", days / 30.4),
        _ => format!("{:.0} years", days / 365.0),
    }
}

/// The limit lies somewhere between `limits`.
fn make(subject: Subject, name: String, used: f64, peaks: &[(u64, f64)], limits: [f64; 2]) -> Forecast {
    let [low, middle, high] =
        [limits[0], limits[0].midpoint(limits[1]), limits[1]].map(|limit| forecast(peaks, limit));
    let (days, soonest_days) =
        (middle.and_then(|found| found.days), low.and_then(|found| found.soonest_days));
    let latest_days = high.and_then(|found| found.latest_days);
    let what = match subject {
        Subject::Pool => format!("Pool {name} fills"),
        Subject::Load => "Peak load reaches what the busiest node's cores can give".to_owned(),
        Subject::Wear => format!("The SSD of {name} wears out"),
    };
    let message = match (days, soonest_days, latest_days) {
        _ if low.is_none() => format!(
            "It takes six hours of history to say if and when {}{}.",
            what[..1].to_lowercase(),
            &what[1..]
        ),
        (Some(0.0), ..) => format!("{what} now."),
        (Some(days), Some(soonest), Some(latest)) => {
            format!(
                "{what} in about {}, probably between {} and {}.",
                roughly(days),
                roughly(soonest),
                roughly(latest)
            )
        }
        (Some(days), Some(soonest), None) => {
            format!("{what} in about {}, but perhaps in {}, or much later.", roughly(days), roughly(soonest))
        }
        (_, Some(soonest), _) => {
            format!("{what} at no date in sight, and probably not within {}.", roughly(soonest))
        }
        _ => format!("{what} at no date in sight."),
    };
    let observed_days =
        peaks.first().zip(peaks.last()).map_or(0, |(first, last)| last.0 - first.0) as f64 / 86_400.0;
    Forecast { subject, name, used: used.min(1.0), days, soonest_days, latest_days, observed_days, message }
}

/// A drive counts its wear in whole percent, which leaves its endurance in that much doubt.
fn wear(drive: &Smart, history: &History) -> Option<Forecast> {
    let (percent, written) = (drive.worn_percent? as f64, drive.written_bytes? as f64);
    let limits = [percent + 1.0, percent].map(|percent| written.max(1.0) * 100.0 / percent);
    Some(make(
        Subject::Wear,
        format!("drive {}", drive.id),
        percent / 100.0,
        history.level(&history::written_key(drive.id)),
        limits,
    ))
}

fn pools(standing: &Standing, history: &History) -> impl Iterator<Item = Forecast> {
    let pool = |(name, &used): (&String, &f64)| {
        make(Subject::Pool, name.clone(), used, history.level(&history::pool_key(name)), [1.0; 2])
    };
    standing.pools.iter().map(pool)
}

pub fn all(standing: &Standing, history: &History) -> Vec<Forecast> {
    let peaks = history.level(history::LOAD);
    let used = peaks.iter().rev().take(24).map(|(_, peak)| peak / MOST_LOAD).fold(0.0, f64::max);
    let load = make(Subject::Load, "cluster".to_owned(), used, peaks, [MOST_LOAD; 2]);
    pools(standing, history)
        .chain([load])
        .chain(standing.drives.iter().filter_map(|drive| wear(drive, history)))
        .collect()
}

pub fn problems(standing: &Standing, history: &History) -> Vec<Problem> {
    let warning = |code: &str, message, advice| Problem {
        code: code.to_owned(),
        severity: Severity::Warning,
        message,
        advice,
    };
    let is_near = |found: &Forecast| {
        found.observed_days >= LEAST_DAYS && found.days.is_some_and(|days| days < WARNING_DAYS)
    };
    let filling = |found: Forecast| {
        warning(
            "pool_filling",
            found.message,
            "Add a drive with `varve drive add PATH`, or delete data.".to_owned(),
        )
    };
    let mut problems: Vec<_> = pools(standing, history).filter(is_near).map(filling).collect();
    for Smart { id, failing, worn_percent, .. } in &standing.drives {
        let advice = format!(
            "Replace it with `varve drive replace {id} PATH`, or empty it with `varve drive drain {id}`."
        );
        if let Some(why) = failing {
            problems.push(warning(
                "drive_failing",
                format!("Drive {id} still works, but is failing: {why}."),
                advice,
            ));
        } else if let Some(percent @ WORN_PERCENT..) = worn_percent {
            problems.push(warning(
                "drive_worn",
                format!("Drive {id} has used {percent}% of its rated writes."),
                advice,
            ));
        }
    }
    problems
}
