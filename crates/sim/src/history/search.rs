//! Looks for an order of one block's reads and writes that explains every read.
//!
//! The search is exhaustive, and quick because most stamps are unique: a value that has been overwritten
//! returns only if a write that is still waiting has it too, as for zeros and duplicates.

use crate::model::Tick;
use crate::model::grain::{GRAINS_PER_BLOCK, Stamp};
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

pub const NEVER: Tick = Tick::MAX;

type Value = [Stamp; GRAINS_PER_BLOCK];

/// A read or a write of one block.
#[derive(Clone)]
pub struct Step {
    pub during: Range<Tick>,
    /// What it wrote or saw, in the grains that it covers.
    pub grains: [Option<Stamp>; GRAINS_PER_BLOCK],
    /// The client, if it is a write.
    pub writer: Option<usize>,
    /// It is known to have taken effect.
    pub certain: bool,
    /// It comes before each write that its client began after this.
    pub fenced: Tick,
}

impl Step {
    pub fn during(during: Range<Tick>, certain: bool) -> Self {
        Self { during, grains: [None; GRAINS_PER_BLOCK], writer: None, certain, fenced: NEVER }
    }

    pub fn is_barred_by(&self, other: &Self) -> bool {
        other.writer == self.writer && other.during.start > self.fenced
    }

    fn sees(&self, grain: usize, stamp: Stamp) -> bool {
        self.writer.is_none() && self.grains[grain] == Some(stamp)
    }

    fn applied_to(&self, value: Value) -> Value {
        std::array::from_fn(|grain| self.grains[grain].unwrap_or(value[grain]))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grains = self.grains.map(|stamp| stamp.map_or("-".to_owned(), |stamp| stamp.0.to_string()));
        let end = if self.during.end == NEVER { String::new() } else { self.during.end.to_string() };
        let what = self.writer.map_or("a read sees".to_owned(), |client| format!("client {client} writes"));
        let doubt = match (self.certain, self.fenced) {
            (true, _) => String::new(),
            (false, NEVER) => ", in doubt".to_owned(),
            (false, fenced) => format!(", in doubt, fenced at {fenced}"),
        };
        write!(out, "#{}..{end} {what} {}{doubt}", self.during.start, grains.join(" "))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Waiting,
    Placed,
    /// A write in doubt that never lands.
    Dropped,
}

struct Search<'a> {
    steps: &'a [Step],
    tried: BTreeSet<(Vec<Fate>, Value)>,
    /// The latest step that was due and could not be placed.
    stuck: usize,
}

/// `steps` are in the order in which they began. Fails with the one that no order gets past.
pub fn linearize(steps: &[Step]) -> Result<(), usize> {
    let mut search = Search { steps, tried: BTreeSet::new(), stuck: 0 };
    let found = search.extend(vec![Fate::Waiting; steps.len()], [Stamp::ZERO; GRAINS_PER_BLOCK]);
    if found { Ok(()) } else { Err(search.stuck) }
}

impl Search<'_> {
    fn extend(&mut self, mut fates: Vec<Fate>, value: Value) -> bool {
        let steps = self.steps;
        // A read that may come next and fits is never better left for later.
        let (due, open) = loop {
            let waiting = (0..steps.len()).filter(|at| fates[*at] == Fate::Waiting);
            let due = waiting.min_by_key(|at| steps[*at].during.end);
            let Some(due) = due.filter(|due| steps[*due].during.end != NEVER) else { return true };
            let open = steps.partition_point(|step| step.during.start < steps[due].during.end);
            let fits = |at: &usize| {
                fates[*at] == Fate::Waiting
                    && steps[*at].writer.is_none()
                    && steps[*at].applied_to(value) == value
            };
            match (0..open).find(fits) {
                Some(read) => fates[read] = Fate::Placed,
                None => break (due, open),
            }
        };
        if !self.tried.insert((fates.clone(), value)) {
            return false;
        }
        self.stuck = self.stuck.max(due);
        let mut writes: Vec<_> = (0..open).filter(|at| self.may_write(&fates, value, *at)).collect();
        writes.sort_by_key(|at| steps[*at].during.end);
        let mut go_on = |at: usize, fate, value| {
            let mut fates = fates.clone();
            fates[at] = fate;
            self.extend(fates, value)
        };
        writes.into_iter().any(|write| go_on(write, Fate::Placed, steps[write].applied_to(value)))
            || (!steps[due].certain && go_on(due, Fate::Dropped, value))
    }

    fn may_write(&self, fates: &[Fate], value: Value, at: usize) -> bool {
        let write = &self.steps[at];
        if fates[at] != Fate::Waiting || write.writer.is_none() {
            return false;
        }
        let among =
            |fate| self.steps.iter().zip(fates).filter(move |(_, it)| **it == fate).map(|(step, _)| step);
        let awaited = |grain, stamp| among(Fate::Waiting).any(|step| step.sees(grain, stamp));
        let covered =
            || write.grains.iter().enumerate().filter_map(|(grain, stamp)| Some((grain, (*stamp)?)));
        let barred = || among(Fate::Placed).any(|step| write.is_barred_by(step));
        let returns = |grain: usize| {
            among(Fate::Waiting).any(|step| step.writer.is_some() && step.grains[grain] == Some(value[grain]))
        };
        // A write in doubt that nobody sees may as well never land.
        (write.certain || (covered().any(|(grain, stamp)| awaited(grain, stamp)) && !barred()))
            && covered().all(|(grain, _)| !awaited(grain, value[grain]) || returns(grain))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dice;

    /// Tries every order of every choice of the writes in doubt.
    fn by_brute_force(left: &[&Step], placed: &[&Step], value: Value) -> bool {
        left.iter().all(|step| !step.certain)
            || (0..left.len()).any(|at| {
                let (step, rest) = (left[at], [&left[..at], &left[at + 1..]].concat());
                placed
                    .iter()
                    .all(|earlier| earlier.during.start < step.during.end && !step.is_barred_by(earlier))
                    && (step.writer.is_some() || step.applied_to(value) == value)
                    && by_brute_force(&rest, &[placed, &[step]].concat(), step.applied_to(value))
            })
    }

    fn random_steps(dice: &Dice) -> Vec<Step> {
        let mut value = [Stamp::ZERO; GRAINS_PER_BLOCK];
        let step = |at: u32| {
            let (start, first) = (2 * Tick::from(at), dice.one_of(&[0, 0, 1, 2]));
            let mut step = Step::during(start..start + dice.one_of(&[1, 1, 3, 7]), true);
            let covered = first..dice.within(first + 1..=GRAINS_PER_BLOCK);
            if dice.percent(50) {
                let stale = dice.percent(30).then(|| Stamp(dice.below(at as usize + 2) as u32));
                covered.for_each(|grain| step.grains[grain] = stale.or(Some(value[grain])));
                return step;
            }
            step.grains[covered].fill(Some(Stamp(dice.one_of(&[0, at + 1, at + 1]))));
            (step.writer, step.certain) = (Some(dice.below(2)), dice.percent(60));
            if !step.certain {
                step.fenced = dice.one_of(&[NEVER, step.during.end]);
                step.during.end = dice.one_of(&[NEVER, step.during.end + 4]);
            }
            value = if dice.percent(80) { step.applied_to(value) } else { value };
            step
        };
        (0..7).map(step).collect()
    }

    #[test]
    fn the_search_agrees_with_brute_force() {
        let mut verdicts = [0; 2];
        for seed in 0..20_000 {
            let steps = random_steps(&Dice::new(seed, 0));
            let expected =
                by_brute_force(&steps.iter().collect::<Vec<_>>(), &[], [Stamp::ZERO; GRAINS_PER_BLOCK]);
            assert_eq!(linearize(&steps).is_ok(), expected, "seed {seed}");
            verdicts[usize::from(expected)] += 1;
        }
        assert!(verdicts.iter().all(|count| *count > 4000), "{verdicts:?}");
    }
}
