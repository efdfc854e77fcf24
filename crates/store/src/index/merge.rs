//! Merges layers or runs into one run, and drops the versions that nothing can see. No I/O.
//!
//! Invariant: every block of an entry that comes in goes out, or is reported dropped, exactly once.

use super::run::{RunBuilder, Unwritten};
use super::{Entry, Sieve};
use crate::catalog::Catalog;
use crate::key::Key;
use std::collections::VecDeque;
use std::rc::Rc;

/// The next entries of one layer or run.
#[derive(Default)]
pub struct Source {
    entries: VecDeque<Entry>,
    pub ended: bool,
}

impl Source {
    /// Takes the part of `entry` that is not below `floor`.
    #[inline]
    pub fn feed(&mut self, entry: Entry, floor: Key) {
        if entry.end() > floor {
            self.entries.push_back(entry.clip(floor, Key::END));
        }
    }

    /// Whether the first stack may go on in entries that have not been fed yet.
    #[inline]
    pub fn is_hungry(&self) -> bool {
        !self.ended
            && self.entries.front().map(|entry| entry.key) == self.entries.back().map(|entry| entry.key)
    }
}

/// What a merge has made of its input so far.
#[derive(Default)]
pub struct Output {
    pub sections: Vec<Unwritten>,
    /// The entries of data that were kept, for a flush, or else those that were dropped.
    pub data: Vec<Entry>,
}

pub struct Merge {
    /// Newest first.
    pub sources: Vec<Source>,
    /// All below this key is merged.
    pub position: Key,
    sieve: Sieve,
    report_kept: bool,
    stack: Vec<Entry>,
    kept: Vec<Entry>,
    /// The stack before `kept`, held back in case the two join up.
    previous: Vec<Entry>,
    builder: RunBuilder,
    data: Vec<Entry>,
}

impl Merge {
    pub fn new(
        sources: usize,
        catalog: Rc<Catalog>,
        bottom: bool,
        report_kept: bool,
        shape: (usize, usize),
    ) -> Self {
        Self {
            sources: (0..sources).map(|_| Source::default()).collect(),
            position: Key::default(),
            sieve: Sieve::new(catalog, bottom),
            report_kept,
            stack: vec![],
            kept: vec![],
            previous: vec![],
            builder: RunBuilder::new(shape.0, shape.1),
            data: vec![],
        }
    }

    pub fn is_done(&self) -> bool {
        self.position == Key::END
    }

    /// Merges whole stacks until it has looked at this many entries, and returns how many it has.
    /// Stops early when a source is hungry or all have ended.
    pub fn advance(&mut self, entries: usize) -> usize {
        let mut merged = 0;
        while merged < entries {
            let (mut start, mut end) = (Key::END, Key::END);
            for source in &self.sources {
                if source.is_hungry() {
                    return merged;
                }
                match source.entries.front() {
                    Some(first) if first.key < start => (start, end) = (first.key, first.end().min(start)),
                    Some(first) => end = end.min(if first.key == start { first.end() } else { first.key }),
                    None => {}
                }
            }
            self.position = end;
            if start == Key::END {
                return merged;
            }
            self.gather(start, end);
            merged += self.sieve.sift(&self.stack, &mut self.kept);
            for (entry, seen) in self.stack.iter().zip(&self.sieve.seen) {
                if *seen == self.report_kept && !entry.address.is_hole() {
                    self.data.push(*entry);
                }
            }
            self.emit();
        }
        merged
    }

    /// Takes from every source the versions of `start..end`.
    fn gather(&mut self, start: Key, end: Key) {
        self.stack.clear();
        for Source { entries, .. } in &mut self.sources {
            let mut left = 0;
            while let Some(entry) = entries.get_mut(left).filter(|entry| entry.key == start) {
                self.stack.push(Entry { blocks: end.since(start), ..*entry });
                if entry.end() == end {
                    entries.pop_front();
                } else {
                    *entry = entry.clip(end, Key::END);
                    left += 1;
                }
            }
        }
    }

    fn emit(&mut self) {
        let joins = |(a, b): (&Entry, &Entry)| {
            a.end() == b.key && a.generation == b.generation && a.address.plus(a.blocks) == b.address
        };
        if self.previous.len() == self.kept.len() && self.previous.iter().zip(&self.kept).all(joins) {
            self.previous.iter_mut().zip(&self.kept).for_each(|(a, b)| a.blocks += b.blocks);
        } else {
            self.previous.drain(..).for_each(|entry| self.builder.push(entry));
            std::mem::swap(&mut self.previous, &mut self.kept);
        }
    }

    /// Closes the last section. The next merge can take over at [`Self::position`].
    pub fn finish(&mut self) {
        self.previous.drain(..).for_each(|entry| self.builder.push(entry));
        self.builder.end_section();
    }

    pub fn take_output(&mut self) -> Output {
        Output { sections: std::mem::take(&mut self.builder.done), data: std::mem::take(&mut self.data) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Action, Change, Dataset, Snapshot};
    use crate::key::{Address, DatasetId};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const ID: DatasetId = DatasetId(1);

    /// A dataset, and the versions of its first blocks, oldest first.
    struct History {
        catalog: Catalog,
        versions: Vec<Entry>,
    }

    impl History {
        fn new() -> Self {
            let mut history = Self { catalog: Catalog::default(), versions: vec![] };
            history.apply(Action::Create(Dataset::new(ID, "d".to_owned(), vec![], None)));
            history
        }

        fn apply(&mut self, action: Action) {
            self.catalog.apply(&Change { dataset: ID.0, action: Some(action) });
        }

        fn put(&mut self, hole: bool) {
            let address = if hole { Address::HOLE } else { Address::new(self.versions.len() as u64 + 1, 0) };
            let generation = self.catalog.generation;
            self.versions.push(Entry { key: Key::new(ID, 0, 0), blocks: 1, generation, address });
        }

        fn snapshot(&mut self) {
            self.apply(Action::Snapshot(Snapshot::default()));
        }

        /// A merge of `stacks` blocks that each have these versions.
        fn merge(&self, stacks: u64, bottom: bool) -> Merge {
            let mut merge = Merge::new(1, Rc::new(self.catalog.clone()), bottom, false, (usize::MAX, 64));
            for block in 0..stacks {
                for entry in self.versions.iter().rev() {
                    merge.sources[0].feed(Entry { key: entry.key.plus(2 * block), ..*entry }, Key::default());
                }
            }
            merge.sources[0].ended = true;
            merge
        }

        /// The versions that are kept, and those that are reported dead.
        fn merged(&self, bottom: bool) -> (Vec<Entry>, Vec<Entry>) {
            let mut merge = self.merge(1, bottom);
            merge.advance(usize::MAX);
            let kept = merge.previous.clone();
            (kept, merge.take_output().data)
        }
    }

    #[test]
    fn deep_stacks_count_by_their_entries() {
        let mut history = History::new();
        for _ in 0..1000 {
            history.put(false);
            history.snapshot();
        }
        let mut merge = history.merge(50, true);
        assert_eq!((merge.advance(1024), merge.position), (2000, Key::new(ID, 0, 3)));
    }

    #[test]
    fn repeated_trims_leave_one_hole() {
        let mut history = History::new();
        history.put(false);
        for _ in 0..100 {
            history.snapshot();
            history.put(true);
        }
        for bottom in [false, true] {
            assert_eq!(history.merged(bottom), (vec![history.versions[1], history.versions[0]], vec![]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_moment_sees_what_it_saw(steps in prop::collection::vec((0..8, 0..64usize), 1..60), bottom: bool) {
            let mut history = History::new();
            for (step, which) in steps {
                let snapshots = &history.catalog.datasets[&ID].snapshots;
                match (step, snapshots.get(which % snapshots.len().max(1)).map(|snapshot| snapshot.generation)) {
                    (0, Some(generation)) => history.apply(Action::RollBack(generation)),
                    (1, Some(generation)) => history.apply(Action::DropSnapshot(generation)),
                    (2..=4, _) => history.snapshot(),
                    _ => history.put(step > 5),
                }
            }
            let (kept, dead) = history.merged(bottom);
            let (dataset, all) = (&history.catalog.datasets[&ID], history.versions.iter().rev().copied().collect::<Vec<_>>());
            let mut needed = vec![];
            for moment in history.catalog.moments(dataset) {
                let read = |stack: &[Entry]| {
                    let found = stack.iter().find(|entry| dataset.sees(moment, entry.generation));
                    found.map(|entry| entry.address).or(bottom.then_some(Address::HOLE))
                };
                prop_assert_eq!(read(&kept), read(&all));
                needed.extend(read(&all));
            }
            for entry in all.iter().filter(|entry| !entry.address.is_hole()) {
                let needed = needed.contains(&entry.address);
                prop_assert_eq!((kept.contains(entry), dead.contains(entry)), (needed, !needed));
            }
        }
    }
}
