//! The fingerprints of blocks that were written lately, for deduplication as frames are made. No I/O.
//!
//! Invariant: at the end of the frames made so far, each entry's key names its block. So a reference
//! to it comes while it can still be read, as [`crate::references`] requires. An entry goes with the
//! first effect that could change that, and all of them go when a frame fails.

use crate::catalog::{Action, Catalog};
use crate::key::{Address, DatasetId, Key};
use crate::transaction::Kind;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use varve_io::sabotage::{Fault, broken};

/// What an entry costs in all three tables.
pub const ENTRY_BYTES: u64 = 160;

/// BLAKE3, in full. Two blocks with the same are taken to be equal.
pub type Print = [u8; 32];

#[derive(Clone, Copy)]
pub enum Target {
    Known(Address),
    /// A block of the frame that is being made.
    New(usize),
}

struct Entry {
    print: Print,
    key: Key,
    target: Target,
}

#[derive(Default)]
pub struct Prints {
    /// The oldest gives way.
    ring: Vec<Option<Entry>>,
    next: usize,
    capacity: usize,
    by_print: FxHashMap<u64, u32>,
    by_key: BTreeMap<Key, u32>,
    /// The entries of the frame that is being made.
    unnamed: Vec<u32>,
    /// What is written to any other dataset may never come alive.
    catalog: Rc<Catalog>,
    doomed: Vec<DatasetId>,
}

fn short(print: &Print) -> u64 {
    u64::from_le_bytes(*print.first_chunk().expect("a print is longer"))
}

impl Prints {
    pub fn begin_frame(&mut self, catalog: Rc<Catalog>, capacity: usize) {
        if capacity < self.ring.len() {
            self.clear();
        }
        self.doomed.retain(|id| catalog.get(*id).is_some() || *id >= catalog.next_id());
        (self.catalog, self.capacity) = (catalog, capacity);
    }

    pub fn clear(&mut self) {
        *self = Self { doomed: std::mem::take(&mut self.doomed), ..Self::default() };
    }

    fn remove(&mut self, at: u32) {
        if let Some(entry) = self.ring[at as usize].take() {
            self.by_print.remove(&short(&entry.print));
            self.by_key.remove(&entry.key);
        }
    }

    pub fn forget(&mut self, keys: Range<Key>) {
        while let Some((_, &at)) =
            self.by_key.range(keys.clone()).next().filter(|_| !broken(Fault::KeepStalePrints))
        {
            self.remove(at);
        }
    }

    /// Is shown every effect but a write, in order.
    pub fn follow(&mut self, kind: &Kind) {
        if let Some(stretch) = kind.stretch() {
            return self.forget(stretch.key()..stretch.key().plus(stretch.blocks));
        }
        let Kind::Catalog(change) = kind else { return };
        let id = DatasetId(change.dataset);
        if matches!(change.action, Some(Action::Delete(()) | Action::RollBack(_))) {
            self.forget(Key::all_of(id));
        }
        self.doomed.extend(matches!(change.action, Some(Action::Delete(()))).then_some(id));
    }

    /// Finds a block like the one that `key` gets. If there is none, it is the frame's new block `index`.
    pub fn write(&mut self, key: Key, print: Print, index: usize) -> Option<Target> {
        let rival = self.by_print.get(&short(&print)).and_then(|at| self.ring[*at as usize].as_ref());
        let found = rival.filter(|entry| entry.print == print).map(|entry| (entry.key, entry.target));
        let is_taken = rival.is_some();
        if found.is_none_or(|(witness, _)| witness != key) {
            self.forget(key..key.plus(1));
        }
        let dataset = key.dataset();
        if !is_taken && self.catalog.get(dataset).is_some() && !self.doomed.contains(&dataset) {
            self.insert(Entry { print, key, target: Target::New(index) });
        }
        found.map(|(_, target)| target)
    }

    fn insert(&mut self, entry: Entry) {
        let at = if self.next < self.capacity { self.next } else { 0 };
        if at == self.ring.len() {
            self.ring.push(None);
        }
        self.remove(at as u32);
        self.by_print.insert(short(&entry.print), at as u32);
        self.by_key.insert(entry.key, at as u32);
        self.unnamed.push(at as u32);
        (self.ring[at], self.next) = (Some(entry), at + 1);
    }

    /// Ends the frame, whose new blocks now have their addresses.
    pub fn name(&mut self, address: impl Fn(usize) -> Address) {
        for at in self.unnamed.drain(..) {
            if let Some(Entry { target, .. }) = &mut self.ring[at as usize]
                && let Target::New(index) = *target
            {
                *target = Target::Known(address(index));
            }
        }
    }
}
