//! Corrects weights for the rule that copies lie in different failure domains.
//!
//! A large domain is passed over more often than a small one, because it more often has a copy
//! already. Left alone, that fills small domains first.
//!
//! Invariant: a small change of sizes makes a small change of factors, or else data would move.

/// While no domain is due a copy of more than this part of all segments, the first guess is right
/// to a part in a thousand.
const GUESS_HOLDS: f64 = 0.05;
const ROUNDS: usize = 16;
/// A domain that is due a copy of everything may miss this much of the smallest domain's share.
const LEEWAY: f64 = 0.01;
/// Integrals run over the logarithm of time, in steps of this size.
const STEP: f64 = 0.4;
const NEGLIGIBLE: f64 = 1e-9;

/// The part of all segments that each domain should have a copy of, so that all fill alike. A
/// domain that is too large for that gets one of each.
pub fn shares(sizes: &[f64], copies: usize) -> Vec<f64> {
    let mut sorted = sizes.to_vec();
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    let scale = |full: usize| (copies - full) as f64 / sorted[full..].iter().sum::<f64>();
    let scale = (0..copies.min(sizes.len())).map(scale).fold(0.0, f64::max);
    sizes.iter().map(|size| (size * scale).min(1.0)).collect()
}

/// What to multiply each domain's size by, so that it gets its share. The least factor is 1.
pub fn domain_factors(sizes: &[f64], copies: usize) -> Vec<f64> {
    if copies < 2 || sizes.len() <= copies || sizes.iter().all(|size| *size == sizes[0]) {
        return vec![1.0; sizes.len()];
    }
    let shares = shares(sizes, copies);
    let most = 1.0 - (LEEWAY * shares.iter().copied().fold(1.0, f64::min)).max(1e-6);
    let hazard = |chance: f64| -libm::log1p(-chance);
    let others = (copies - 1) as f64 / copies as f64;
    let mut weights: Vec<_> = shares.iter().map(|share| hazard(others * share)).collect();
    if shares.iter().any(|share| *share > GUESS_HOLDS) {
        for _ in 0..ROUNDS {
            let chances = chances(&weights, copies);
            for ((weight, share), chance) in weights.iter_mut().zip(&shares).zip(chances) {
                *weight *= hazard(share.min(most)) / hazard(chance.min(1.0 - NEGLIGIBLE));
            }
        }
    }
    let factors = || weights.iter().zip(sizes).map(|(weight, size)| weight / size);
    let least = factors().fold(f64::INFINITY, f64::min);
    factors().map(|factor| factor / least).collect()
}

/// How likely each domain is to be among the first `copies`, when each arrives after an
/// exponential time whose rate is its weight. There must be more domains than copies.
fn chances(weights: &[f64], copies: usize) -> Vec<f64> {
    let mut chances = vec![0.0; weights.len()];
    let mut time = NEGLIGIBLE / weights.iter().sum::<f64>();
    // Row `d` has the chances that 0, 1, 2 and so on of the domains before `d` have arrived.
    let mut before = vec![0.0; weights.len() * copies];
    let (mut counts, mut absent) = (vec![0.0; copies], vec![0.0; weights.len()]);
    let include = |counts: &mut [f64], absent: f64| {
        for count in (0..copies).rev() {
            let fewer = count.checked_sub(1).map_or(0.0, |fewer| counts[fewer]);
            counts[count] = counts[count] * absent + fewer * (1.0 - absent);
        }
    };
    loop {
        counts.fill(0.0);
        counts[0] = 1.0;
        for ((row, weight), absent) in before.chunks_mut(copies).zip(weights).zip(&mut absent) {
            row.copy_from_slice(&counts);
            *absent = libm::exp(-weight * time);
            include(&mut counts, *absent);
        }
        if counts.iter().sum::<f64>() < NEGLIGIBLE * NEGLIGIBLE {
            return chances;
        }
        // From here on it has the chances that at most so many of the later domains have arrived.
        counts.fill(1.0);
        for (domain, row) in before.chunks(copies).enumerate().rev() {
            let room: f64 = row.iter().zip(counts.iter().rev()).map(|(a, b)| a * b).sum();
            chances[domain] += STEP * time * weights[domain] * absent[domain] * room;
            include(&mut counts, absent[domain]);
        }
        time *= libm::exp(STEP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// The same chances, by going through every order of arrival.
    fn enumerate(weights: &[f64], copies: usize, taken: &mut Vec<usize>, chance: f64, found: &mut [f64]) {
        let left: Vec<_> = (0..weights.len()).filter(|at| !taken.contains(at)).collect();
        let total: f64 = left.iter().map(|at| weights[*at]).sum();
        for at in left.into_iter().filter(|_| copies > 0) {
            found[at] += chance * weights[at] / total;
            taken.push(at);
            enumerate(weights, copies - 1, taken, chance * weights[at] / total, found);
            taken.pop();
        }
    }

    fn worst_excess(sizes: &[f64], copies: usize) -> f64 {
        let weights: Vec<_> = domain_factors(sizes, copies).iter().zip(sizes).map(|(a, b)| a * b).collect();
        let mut found = vec![0.0; sizes.len()];
        enumerate(&weights, copies, &mut vec![], 1.0, &mut found);
        found.iter().zip(shares(sizes, copies)).map(|(found, share)| found / share - 1.0).fold(0.0, f64::max)
    }

    #[test]
    fn a_domain_that_is_too_large_gets_one_copy_of_each() {
        assert_eq!(shares(&[100.0, 1.0, 1.0, 2.0], 3), [1.0, 0.5, 0.5, 1.0]);
        assert_eq!(shares(&[1.0, 4.0], 3), [1.0, 1.0]);
    }

    #[test]
    fn the_first_guess_serves_many_domains() {
        let sizes: Vec<_> = (0..90).map(|at| f64::from(1 + at % 3)).collect();
        assert!(shares(&sizes, 2).iter().all(|share| *share < GUESS_HOLDS));
        assert!(worst_excess(&sizes, 2) < 0.001);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_domain_gets_more_than_its_share(
            sizes in prop::collection::vec(prop_oneof![4 => 1.0..10.0, 1 => 1e-4..1e-3, 1 => 1e2..1e5], 2..8),
            copies in 1..6usize,
        ) {
            let excess = worst_excess(&sizes, copies);
            prop_assert!(excess < 0.03, "{}", excess);
        }
    }
}
