//! The only source of randomness in a run.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::time::Duration;
use varve_io::mix;

pub struct Dice {
    seed: u64,
    throws: Cell<u64>,
}

impl Dice {
    /// Dice of different `stream`s are independent.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self { seed: mix(seed, stream), throws: Cell::new(0) }
    }

    pub fn throw(&self) -> u64 {
        mix(self.seed, self.throws.replace(self.throws.get() + 1))
    }

    pub fn below(&self, bound: usize) -> usize {
        (self.throw() % bound as u64) as usize
    }

    pub fn within(&self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    /// From 1 to `most`, with each order of magnitude about as likely as another.
    pub fn scaled(&self, most: usize) -> usize {
        let bits = self.within(0..=most.ilog2() as usize + 1);
        self.within(1..=most.min(1 << bits))
    }

    pub fn millis(&self, range: RangeInclusive<usize>) -> Duration {
        Duration::from_millis(self.within(range) as u64)
    }

    pub fn percent(&self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn one_of<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn pick<T>(&self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        let mut choices: Vec<_> = choices.into_iter().collect();
        (!choices.is_empty()).then(|| choices.swap_remove(self.below(choices.len())))
    }

    /// The weights must not all be zero.
    pub fn weighted<T: Copy>(&self, choices: &[(usize, T)]) -> T {
        let mut left = self.below(choices.iter().map(|(weight, _)| weight).sum());
        for (weight, choice) in choices {
            match left.checked_sub(*weight) {
                Some(rest) => left = rest,
                None => return *choice,
            }
        }
        unreachable!("the throw is below the sum of the weights")
    }
}
