//! Merges layers or runs into one run, and drops the versions that nothing can see. No I/O.
//!
//! Invariant: every block that comes in goes out, or is reported dead, exactly once.

use super::Entry;
use super::run::{RunBuilder, Unwritten};
use crate::catalog::{Catalog, Dataset, Moment};
use crate::key::{DatasetId, Key};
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
    catalog: Rc<Catalog>,
    /// No older run lies beneath, so a hole hides nothing unless the dataset is a clone.
    bottom: bool,
    report_kept: bool,
    readers: (Option<DatasetId>, Option<Rc<Dataset>>, Vec<Moment>),
    stack: Vec<Entry>,
    seen: Vec<bool>,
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
            catalog,
            bottom,
            report_kept,
            readers: (None, None, vec![]),
            stack: vec![],
            seen: vec![],
            kept: vec![],
            previous: vec![],
            builder: RunBuilder::new(shape.0, shape.1),
            data: vec![],
        }
    }

    pub fn is_done(&self) -> bool {
        self.position == Key::END
    }

    /// Merges up to `stacks` stacks. Stops early when a source is hungry or all have ended.
    pub fn advance(&mut self, stacks: usize) -> usize {
        for merged in 0..stacks {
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
            self.sift();
            self.emit();
        }
        stacks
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

    /// Keeps, for each moment at which the dataset can be read, the newest version that it sees.
    fn sift(&mut self) {
        let id = self.stack[0].key.dataset();
        if self.readers.0 != Some(id) {
            let dataset = self.catalog.datasets.get(&id).cloned();
            let moments = dataset.as_ref().map_or(vec![], |dataset| self.catalog.moments(dataset));
            self.readers = (Some(id), dataset, moments);
        }
        self.seen.clear();
        self.seen.resize(self.stack.len(), false);
        if let (_, Some(dataset), moments) = &self.readers {
            // Moments that see the same version are passed over, so many snapshots cost little.
            let mut moments = &moments[..];
            while let Some((moment, rest)) = moments.split_first() {
                let found = self.stack.iter().position(|entry| dataset.sees(*moment, entry.generation));
                moments = rest;
                let Some(found) = found else { continue };
                self.seen[found] = true;
                if dataset.rollbacks.is_empty() {
                    moments =
                        &rest[rest.partition_point(|moment| moment.0 >= self.stack[found].generation)..];
                }
            }
        }
        self.kept.clear();
        for (entry, seen) in self.stack.iter().zip(&self.seen) {
            if *seen {
                self.kept.push(*entry);
            }
            if *seen == self.report_kept && !entry.address.is_hole() {
                self.data.push(*entry);
            }
        }
        if self.bottom && self.readers.1.as_ref().is_none_or(|dataset| dataset.parent.is_none()) {
            while self.kept.pop_if(|entry| entry.address.is_hole()).is_some() {}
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
