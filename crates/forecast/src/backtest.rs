//! Forecasts of simulated growth, against what then happens. docs/monitoring.md publishes the table.

use super::*;
use std::f64::consts::TAU;

const RUNS: u64 = 200;
const LIMIT: f64 = 1.0;

/// Hourly values from 0.3, which rise by 0.3% to 0.6% of the limit a day, until they reach it.
fn simulate(shape: &str, seed: u64) -> Vec<(u64, f64)> {
    let mut draws = (0..).map(|at| (varve_io::mix(seed, at) >> 11) as f64 / (1u64 << 53) as f64);
    let mut draw = || draws.next().expect("they never end");
    let (daily, phase) = (0.003 + 0.003 * draw(), draw());
    let (mut base, mut pace, mut samples) = (0.3, 1.0, vec![]);
    for hour in 0.. {
        let day = hour as f64 / 24.0;
        // Each day's growth is between none and twice the usual.
        pace = if hour % 24 == 0 { 2.0 * draw() } else { pace };
        base += match shape {
            // Four fifths of the growth comes in jumps, on average ten days apart.
            "stepped" => daily * (0.2 * pace / 24.0 + if draw() < 1.0 / 240.0 { 16.0 * draw() } else { 0.0 }),
            _ => daily * pace / 24.0,
        };
        // Backups that come and go daily and weekly.
        let rhythm = 0.02 * (TAU * day).sin() + 0.05 * (day / 7.0 + phase).fract();
        samples.push((hour * HOUR, base + if shape == "seasonal" { rhythm } else { 0.0 }));
        if samples[hour as usize].1 >= LIMIT {
            break;
        }
    }
    samples
}

/// The median and the 90th percentile of the relative error, and the share of intervals that hold the truth.
fn score(shape: &str, seen_days: usize, ahead_days: usize) -> [f64; 3] {
    let (mut errors, mut held) = (vec![], 0);
    for seed in 0..RUNS {
        let samples = simulate(shape, seed);
        let end = samples.len() - 24 * ahead_days;
        let found =
            forecast(&samples[end.saturating_sub(24 * seen_days)..end], LIMIT).expect("there is enough");
        let [days, soonest, latest] =
            [found.days, found.soonest_days, found.latest_days].map(|days| days.unwrap_or(HORIZON_DAYS));
        errors.push((days / ahead_days as f64 - 1.0).abs());
        held += u32::from((soonest..=latest).contains(&(ahead_days as f64)));
    }
    errors.sort_by(f64::total_cmp);
    [errors[errors.len() / 2], errors[errors.len() * 9 / 10], f64::from(held) / RUNS as f64]
}

#[test]
fn the_published_errors_are_what_the_backtest_gives() {
    let mut table = String::new();
    for shape in ["steady", "seasonal", "stepped"] {
        for seen_days in [14, 60] {
            let [median, worst, held] = score(shape, seen_days, 30).map(|share| (100.0 * share).round());
            table += &format!("| {shape} | {seen_days} | {median}% | {worst}% | {held}% |\n");
        }
    }
    assert!(include_str!("../../../docs/monitoring.md").contains(&table), "the backtest gives\n{table}");
}
