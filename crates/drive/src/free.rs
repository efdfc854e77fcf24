//! The free extents of one drive.

use std::collections::BTreeMap;

/// Consecutive extents.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Run {
    #[prost(uint32, tag = "1")]
    pub first: u32,
    #[prost(uint32, tag = "2")]
    pub count: u32,
}

impl Run {
    pub fn end(self) -> u32 {
        self.first + self.count
    }
}

/// Invariant: the runs neither touch nor overlap.
#[derive(Default)]
pub struct FreeSpace {
    runs: BTreeMap<u32, u32>,
    extents: u32,
}

/// How many runs a search for an unbroken one looks at.
const SEARCH_RUNS: usize = 256;

impl FreeSpace {
    /// All of `extents` that `used` leaves over. `None` if the runs overlap or lie outside.
    pub fn around(mut used: Vec<Run>, extents: u32) -> Option<Self> {
        used.sort_by_key(|run| run.first);
        used.push(Run { first: extents, count: 0 });
        let (mut free, mut at) = (Self::default(), 0);
        for run in used {
            free.give(Run { first: at, count: run.first.checked_sub(at)? });
            at = run.first.checked_add(run.count)?;
        }
        Some(free)
    }

    pub fn extents(&self) -> u32 {
        self.extents
    }

    /// Takes up to `count` extents: at `after` if they are free, so that a piece stays in one run.
    pub fn take(&mut self, after: Option<u32>, count: u32) -> Option<Run> {
        let unbroken = || self.runs.iter().take(SEARCH_RUNS).find(|(_, length)| **length >= count);
        let longest = || self.runs.iter().take(SEARCH_RUNS).max_by_key(|(_, length)| **length);
        let (&first, &length) =
            after.and_then(|at| self.runs.get_key_value(&at)).or_else(unbroken).or_else(longest)?;
        let run = Run { first, count: count.min(length) };
        self.runs.remove(&first);
        if run.count < length {
            self.runs.insert(run.end(), length - run.count);
        }
        self.extents -= run.count;
        Some(run)
    }

    pub fn give(&mut self, mut run: Run) {
        if run.count == 0 {
            return;
        }
        self.extents += run.count;
        if let Some((&first, &count)) = self.runs.range(..run.end()).next_back() {
            assert!(first + count <= run.first, "an extent was freed twice");
            if first + count == run.first {
                run = Run { first, count: count + run.count };
            }
        }
        run.count += self.runs.remove(&run.end()).unwrap_or(0);
        self.runs.insert(run.first, run.count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(first: u32, count: u32) -> Run {
        Run { first, count }
    }

    #[test]
    fn freed_neighbours_join() {
        let mut free = FreeSpace::around(vec![run(2, 3), run(7, 1)], 10).unwrap();
        assert_eq!(free.extents(), 6);
        free.give(run(7, 1));
        free.give(run(2, 3));
        assert_eq!(free.take(None, 99), Some(run(0, 10)));
        assert_eq!(free.take(None, 1), None);
    }

    #[test]
    fn a_piece_grows_in_place() {
        let mut free = FreeSpace::around(vec![run(4, 2)], 10).unwrap();
        assert_eq!(free.take(Some(6), 2), Some(run(6, 2)));
        assert_eq!(free.take(Some(4), 3), Some(run(0, 3)));
    }

    #[test]
    fn overlaps_are_refused() {
        assert!(FreeSpace::around(vec![run(2, 3), run(4, 1)], 10).is_none());
        assert!(FreeSpace::around(vec![run(9, 2)], 10).is_none());
    }
}
