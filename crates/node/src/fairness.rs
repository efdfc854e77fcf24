//! Narrows the window of a tenant that has many requests under way, while that slows one that has few. No I/O.
//!
//! Whether it does is found out by trying. The heavy tenant is narrowed for a moment, which shows how
//! quick the light one's requests can be. Its window then grows until they take a quarter longer.
//! Tenants that share no core, drive or link therefore cost each other only those moments.

use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

const ROUND: Duration = Duration::from_millis(90);
/// A tenant with less than this under way on average is not held back by its latency.
const LEAST_DEPTH: f64 = 0.2;
/// A tenant is heavy beside one that has this many times less under way.
const HEAVIER: f64 = 2.0;
const TOLERATED: f64 = 1.25;
/// The quickest that a tenant has been is believed for this long.
const MEMORY: Duration = Duration::from_secs(20);
const TRIAL_ROUNDS: u32 = 3;

#[derive(Clone, Copy, Default)]
pub struct Load {
    /// The weight that it has had under way on average, and that has ended in a second.
    pub depth: f64,
    pub per_second: f64,
}

impl Load {
    fn seconds(self) -> f64 {
        self.depth / self.per_second
    }
}

struct Best {
    seconds: f64,
    at: Instant,
    /// Left of the trial that is finding it.
    trial: u32,
}

#[derive(Default)]
pub struct Fairness {
    judged: Option<Instant>,
    best: BTreeMap<String, Best>,
    windows: BTreeMap<String, f64>,
}

impl Fairness {
    pub fn is_due(&self, now: Instant) -> bool {
        self.judged.is_none_or(|at| now - at >= ROUND)
    }

    pub fn window(&self, tenant: &str) -> Option<u64> {
        self.windows.get(tenant).map(|window| *window as u64)
    }

    pub fn judge(&mut self, now: Instant, loads: &BTreeMap<String, Load>) {
        self.judged = Some(now);
        self.best.retain(|_, best| now - best.at < MEMORY);
        let mut narrowed = BTreeMap::<&String, f64>::new();
        for (tenant, light) in loads.iter().filter(|(_, load)| load.depth >= LEAST_DEPTH) {
            // One that is held back itself looks lighter than it is.
            if self.windows.contains_key(tenant) {
                continue;
            }
            let least = light.depth.round().max(1.0);
            let is_heavy = |(other, load): &(&String, &Load)| {
                load.depth > HEAVIER * least || self.windows.contains_key(*other)
            };
            let heavy: Vec<_> = loads.iter().filter(is_heavy).collect();
            let trial = if heavy.is_empty() { 0 } else { TRIAL_ROUNDS };
            let best =
                self.best.entry(tenant.clone()).or_insert(Best { seconds: f64::INFINITY, at: now, trial });
            // With nobody in the way, the present is as good as it gets.
            if heavy.is_empty() || light.seconds() < best.seconds {
                (best.seconds, best.at) = (light.seconds(), now);
            }
            for (other, load) in
                heavy.into_iter().filter(|_| best.trial > 0 || light.seconds() > TOLERATED * best.seconds)
            {
                let now = self.windows.get(other).map_or(load.depth, |window| window.min(load.depth));
                let window = if best.trial > 0 { least } else { (now / 2.0).max(least) };
                narrowed.entry(other).and_modify(|other| *other = other.min(window)).or_insert(window);
            }
            best.trial = best.trial.saturating_sub(1);
        }
        let is_contested = loads
            .iter()
            .any(|(tenant, load)| load.depth >= LEAST_DEPTH && !self.windows.contains_key(tenant));
        self.windows.retain(|tenant, window| {
            *window *= 1.25;
            is_contested && loads.get(tenant).is_some_and(|load| *window < 4.0 * load.depth + 4.0)
        });
        self.windows.extend(narrowed.into_iter().map(|(tenant, window)| (tenant.clone(), window)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean depth of a tenant that wants 64, beside one at depth 1 whose time is a function of that.
    fn settled(light_seconds: impl Fn(f64) -> f64) -> (Fairness, f64) {
        let (mut fairness, began, mut sum) = (Fairness::default(), Instant::now(), 0.0);
        for round in 0..1000 {
            let depth = fairness.window("heavy").map_or(64.0, |window| window.min(64) as f64);
            let light = Load { depth: 1.0, per_second: 1.0 / light_seconds(depth) };
            let loads = [("heavy".to_owned(), Load { depth, per_second: 1e4 }), ("light".to_owned(), light)];
            fairness.judge(began + ROUND * round, &loads.into());
            assert_eq!(fairness.window("light"), None);
            sum += depth;
        }
        (fairness, sum / 1000.0)
    }

    #[test]
    fn a_heavy_tenant_is_narrowed_only_as_far_as_it_slows_a_light_one() {
        // A quarter more than 21 is reached at a depth of 6.
        assert!((3.0..7.0).contains(&settled(|depth| 20.0 + depth).1));
        assert!(settled(|_| 20.0).1 > 56.0);
    }

    #[test]
    fn the_window_goes_with_the_light_tenant() {
        let (mut fairness, _) = settled(|depth| depth);
        assert!(fairness.window("heavy").is_some());
        fairness.judge(Instant::now(), &[("heavy".to_owned(), Load { depth: 1.0, per_second: 1e4 })].into());
        assert_eq!(fairness.window("heavy"), None);
    }
}
