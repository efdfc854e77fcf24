//! The writes of one generation that are not yet in a run.

use super::Entry;
use crate::groups::Group;
use crate::key::{Address, Key};
use crate::resources::LAYER_ENTRY_BYTES;
use crate::rows::Row;
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Bound, Range};

/// Invariant: its entries do not overlap. An overwritten block simply drops out: it is only counted
/// as alive once a flush finds it still here.
pub struct Layer {
    pub generation: u64,
    entries: RefCell<BTreeMap<Key, (u64, Address)>>,
    rows: RefCell<BTreeMap<Bytes, Option<Bytes>>>,
    /// The memory that its rows take, in entries. Those that were overwritten still count.
    row_entries: Cell<usize>,
    /// The compressed groups that its frames have brought, by segment and first place.
    pub groups: RefCell<BTreeMap<(u64, u32), Group>>,
}

impl Layer {
    pub fn new(generation: u64) -> Self {
        let (entries, rows, row_entries, groups) = Default::default();
        Self { generation, entries, rows, row_entries, groups }
    }

    pub fn len(&self) -> usize {
        self.entries.borrow().len() + self.row_entries.get() + self.groups.borrow().len()
    }

    pub fn group(&self, segment: u64, place: u32) -> Option<Group> {
        let groups = self.groups.borrow();
        groups
            .range((segment, 0)..=(segment, place))
            .next_back()
            .map(|(_, group)| *group)
            .filter(|group| place < group.end())
    }

    pub fn put_row(&self, key: Bytes, value: Option<Bytes>) {
        let bytes = key.len() + value.as_ref().map_or(0, Bytes::len);
        self.row_entries.update(|entries| entries + 3 + bytes / LAYER_ENTRY_BYTES as usize);
        self.rows.borrow_mut().insert(key, value);
    }

    pub fn row(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.rows.borrow().get(key).cloned()
    }

    pub fn rows_from(&self, key: &[u8], most: usize) -> Vec<Row> {
        let row = |(key, value): (&Bytes, &Option<Bytes>)| Row {
            key: key.clone(),
            generation: self.generation,
            value: value.clone(),
        };
        self.rows
            .borrow()
            .range::<[u8], _>((Bound::Included(key), Bound::Unbounded))
            .take(most)
            .map(row)
            .collect()
    }

    fn entry(&self, (key, (blocks, address)): (&Key, &(u64, Address))) -> Entry {
        Entry { key: *key, blocks: *blocks, generation: self.generation, address: *address }
    }

    pub fn put(&self, key: Key, blocks: u64, address: Address) {
        let (mut entries, end) = (self.entries.borrow_mut(), key.plus(blocks));
        while let Some(old) =
            entries.range(..end).next_back().map(|old| self.entry(old)).filter(|old| old.end() > key)
        {
            if old.end() > end {
                let rest = old.clip(end, Key::END);
                entries.insert(rest.key, (rest.blocks, rest.address));
            }
            if old.key < key {
                entries.insert(old.key, (key.since(old.key), old.address));
            } else {
                entries.remove(&old.key);
            }
        }
        entries.insert(key, (blocks, address));
    }

    /// Visits in order the entries that overlap `keys`, until `visit` returns false.
    pub fn scan(&self, keys: Range<Key>, mut visit: impl FnMut(Entry) -> bool) {
        let entries = self.entries.borrow();
        let before = entries.range(..=keys.start).next_back().map(|entry| self.entry(entry));
        let before = before.filter(|entry| entry.end() > keys.start);
        let from = before.map_or(keys.start.plus(1), |entry| entry.end());
        if before.is_none_or(&mut visit) && from < keys.end {
            entries.range(from..keys.end).all(|entry| visit(self.entry(entry)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn agrees_with_an_array(puts in prop::collection::vec((0..60u64, 1..20u64), 1..40), from in 0..70u64) {
            let (layer, mut model, mut found) = (Layer::new(0), [0; 80], [0; 80]);
            for (n, (block, blocks)) in puts.into_iter().enumerate() {
                let address = Address::new(n as u64 + 1, 0);
                layer.put(Key(0).plus(block), blocks, address);
                (0..blocks).for_each(|at| model[(block + at) as usize] = address.plus(at).0);
            }
            layer.scan(Key(0).plus(from)..Key::END, |entry| {
                (0..entry.blocks).for_each(|at| found[(entry.key.block() + at) as usize] += entry.address.plus(at).0);
                true
            });
            prop_assert_eq!(&found[from as usize..], &model[from as usize..]);
        }
    }
}
