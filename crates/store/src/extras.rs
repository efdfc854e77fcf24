//! How many entries beyond the first name each slot of one birth segment. No I/O.
//!
//! Copies cover runs of slots, so only the slots at which the count changes are kept. A segment of
//! which nothing was copied has none.

use std::collections::BTreeMap;
use std::ops::Range;

/// The count from each of these slots on. Invariant: neighbours differ, the first is not zero, and
/// the last is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras(BTreeMap<u32, u64>);

impl Extras {
    fn before(&self, slot: u32) -> u64 {
        self.0.range(..slot).next_back().map_or(0, |(_, count)| *count)
    }

    /// The count of the first of `slots`, and the end of those that have the same.
    pub fn first_run(&self, slots: Range<u32>) -> (u64, u32) {
        let end = self.0.range(slots.start + 1..slots.end).next().map_or(slots.end, |(slot, _)| *slot);
        (self.before(slots.start + 1), end)
    }

    pub fn add(&mut self, slots: Range<u32>, change: i64) {
        for edge in [slots.start, slots.end] {
            self.0.insert(edge, self.before(edge + 1));
        }
        for (_, count) in self.0.range_mut(slots.clone()) {
            *count = count.checked_add_signed(change).expect("counts agree");
        }
        for edge in [slots.start, slots.end] {
            if self.0.get(&edge) == Some(&self.before(edge)) {
                self.0.remove(&edge);
            }
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.len().next_multiple_of(8) * 24
    }

    /// Pairs of a slot, less the slot before, and the count from there on.
    pub fn encode(&self) -> Vec<u64> {
        let mut last = 0;
        let pair =
            |(&slot, &count): (&u32, &u64)| [u64::from(slot - std::mem::replace(&mut last, slot)), count];
        self.0.iter().flat_map(pair).collect()
    }

    pub fn decode(numbers: &[u64]) -> Option<Self> {
        let (pairs, []) = numbers.as_chunks() else { return None };
        let mut slot = 0u32;
        let step = |&[distance, count]: &[u64; 2]| {
            slot = slot.checked_add(distance.try_into().ok()?)?;
            Some((slot, count))
        };
        pairs.iter().map(step).collect::<Option<_>>().map(Self)
    }
}
