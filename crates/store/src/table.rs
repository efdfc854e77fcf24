//! The address table: which slots of each birth segment are alive, and where they lie now. No I/O.
//!
//! The mover keeps a birth segment's survivors together and in order, so a moved block's place is
//! its rank among them. The table is stored in chunks, which are cached as index pages are.

use crate::extras::Extras;
use prost::Message;
use std::collections::BTreeMap;
use std::ops::Range;
use varve_io::{Result, error};

const BIRTHS_PER_CHUNK: u64 = 32;

pub fn chunk_of(birth: u64) -> u64 {
    birth / BIRTHS_PER_CHUNK
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slots(Vec<u64>);

impl Slots {
    /// Returns whether that was a change.
    pub fn set(&mut self, slot: u32, present: bool) -> bool {
        let (word, bit) = (slot as usize / 64, 1 << (slot % 64));
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        let changed = (self.0[word] & bit != 0) != present;
        self.0[word] ^= if changed { bit } else { 0 };
        changed
    }

    pub fn contains(&self, slot: u32) -> bool {
        self.0.get(slot as usize / 64).is_some_and(|word| word >> (slot % 64) & 1 == 1)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// How many members come before `slot`, which must be one.
    fn rank(&self, slot: u32) -> u32 {
        let word = slot as usize / 64;
        let whole: u32 = self.0[..word].iter().map(|word| word.count_ones()).sum();
        whole + (self.0[word] & ((1 << (slot % 64)) - 1)).count_ones()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().enumerate().flat_map(|(at, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|rest| *rest != 0).map(move |rest| at as u32 * 64 + rest.trailing_zeros())
        })
    }

    /// A tag, then a bitmap or a list of 16-bit slots, whichever is shorter.
    fn encode(&self) -> Vec<u8> {
        if self.count() as usize * 2 < self.0.len() * 8 {
            [1].into_iter().chain(self.iter().flat_map(|slot| (slot as u16).to_le_bytes())).collect()
        } else {
            [0].into_iter().chain(self.0.iter().flat_map(|word| word.to_le_bytes())).collect()
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut slots = Self::default();
        match bytes.split_first()? {
            (0, bitmap) => slots.0.extend(bitmap.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))),
            (1, list) => {
                for slot in list.as_chunks().0.iter().rev() {
                    slots.set(u16::from_le_bytes(*slot).into(), true);
                }
            }
            _ => return None,
        }
        Some(slots)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Birth {
    pub alive: Slots,
    /// The segment that holds the blocks: the birth segment itself until they move.
    pub home: u64,
    /// Once they have moved: the slot in `home` of the first, and the slots that were alive then.
    first: u32,
    moved: Slots,
    extras: Extras,
}

impl Birth {
    pub fn new(number: u64) -> Self {
        Self {
            alive: Slots::default(),
            home: number,
            first: 0,
            moved: Slots::default(),
            extras: Extras::default(),
        }
    }

    /// Counts one more entry that names these slots. Returns how many of them come alive.
    pub fn hold(&mut self, slots: Range<u32>) -> u32 {
        let (mut born, mut living_from) = (0, slots.start);
        for slot in slots.start..=slots.end {
            if slot < slots.end && !self.alive.set(slot, true) {
                continue;
            }
            if living_from < slot {
                self.extras.add(living_from..slot, 1);
            }
            (born, living_from) = (born + u32::from(slot < slots.end), slot + 1);
        }
        born
    }

    /// Counts one entry less. Returns how many of the slots die.
    pub fn release(&mut self, mut slots: Range<u32>) -> u32 {
        let mut dead = 0;
        while !slots.is_empty() {
            let (extra, end) = self.extras.first_run(slots.clone());
            if extra > 0 {
                self.extras.add(slots.start..end, -1);
            } else {
                (slots.start..end).for_each(|slot| assert!(self.alive.set(slot, false), "a block dies once"));
                dead += end - slots.start;
            }
            slots.start = end;
        }
        dead
    }

    pub fn has_extras(&self) -> bool {
        self.extras != Extras::default()
    }

    /// How many blocks one entry that names these slots accounts for.
    pub fn share(&self, mut slots: Range<u32>) -> f64 {
        let mut blocks = 0.0;
        while !slots.is_empty() {
            let (extra, end) = self.extras.first_run(slots.clone());
            blocks += f64::from(end - slots.start) / (1 + extra) as f64;
            slots.start = end;
        }
        blocks
    }

    /// `moved` are the slots that were copied. Some may have died since.
    pub fn move_to(&mut self, home: u64, first: u32, moved: Slots) {
        (self.home, self.first, self.moved) = (home, first, moved);
    }

    /// The slot in `home` of a block that is alive and has moved.
    pub fn moved_to(&self, slot: u32) -> Option<u32> {
        (self.alive.contains(slot) && self.moved.contains(slot)).then(|| self.first + self.moved.rank(slot))
    }

    /// Each living block's slot at birth and in `home`.
    pub fn living(&self) -> Vec<(u32, u32)> {
        if self.moved.0.is_empty() {
            return self.alive.iter().map(|slot| (slot, slot)).collect();
        }
        self.moved.iter().zip(self.first..).filter(|(slot, _)| self.alive.contains(*slot)).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk(pub BTreeMap<u64, Birth>);

#[derive(Clone, PartialEq, prost::Message)]
struct StoredBirth {
    #[prost(uint64, tag = "1")]
    number: u64,
    #[prost(bytes = "vec", tag = "2")]
    alive: Vec<u8>,
    #[prost(uint64, tag = "3")]
    home: u64,
    #[prost(uint32, tag = "4")]
    first: u32,
    #[prost(bytes = "vec", tag = "5")]
    moved: Vec<u8>,
    #[prost(uint64, repeated, tag = "6")]
    extras: Vec<u64>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct StoredChunk {
    #[prost(message, repeated, tag = "1")]
    births: Vec<StoredBirth>,
}

impl Chunk {
    pub fn memory_bytes(&self) -> usize {
        let words = |birth: &Birth| birth.alive.0.capacity() + birth.moved.0.capacity();
        self.0.values().map(|birth| 160 + 8 * words(birth) + birth.extras.memory_bytes()).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        let store = |(&number, birth): (&u64, &Birth)| StoredBirth {
            number,
            alive: birth.alive.encode(),
            home: birth.home,
            first: birth.first,
            moved: birth.moved.encode(),
            extras: birth.extras.encode(),
        };
        StoredChunk { births: self.0.iter().map(store).collect() }.encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let load = |StoredBirth { number, alive, home, first, moved, extras }| {
            let (alive, moved) = (Slots::decode(&alive)?, Slots::decode(&moved)?);
            Some((number, Birth { alive, home, first, moved, extras: Extras::decode(&extras)? }))
        };
        let births =
            StoredChunk::decode(bytes).ok().and_then(|chunk| chunk.births.into_iter().map(load).collect());
        births.map(Self).ok_or_else(|| error!(Damaged, "a chunk of the address table is malformed"))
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
        fn a_slot_lives_while_an_entry_names_it(steps in prop::collection::vec((0..70u32, 1..30u32, any::<bool>()), 1..80)) {
            let (mut birth, mut model) = (Birth::new(5), [0; 100]);
            for (start, length, release) in steps {
                let counts = &mut model[start as usize..][..length as usize];
                let release = release && !counts.contains(&0);
                counts.iter_mut().for_each(|count| *count += if release { -1 } else { 1 });
                let expected = counts.iter().filter(|count| **count == i32::from(!release)).count() as u32;
                let changed = if release { birth.release(start..start + length) } else { birth.hold(start..start + length) };
                prop_assert_eq!(changed, expected);
                birth = Chunk::decode(&Chunk([(5, birth)].into()).encode()).unwrap().0.remove(&5).unwrap();
                prop_assert!((0..100).all(|slot| birth.alive.contains(slot) == (model[slot as usize] > 0)));
            }
            for (slot, count) in (0..).zip(model) {
                prop_assert_eq!((0..count).map(|_| birth.release(slot..slot + 1)).last(), (count > 0).then_some(1));
            }
            prop_assert_eq!((birth.alive.count(), birth.extras), (0, Extras::default()));
        }
    }

    #[test]
    fn survivors_are_found_by_rank_sparse_or_dense() {
        for step in [1, 3, 700] {
            let mut birth = Birth::new(5);
            (2..8000).step_by(step).for_each(|slot| assert!(birth.alive.set(slot, true)));
            birth.move_to(9, 100, birth.alive.clone());
            assert!(birth.alive.set(2, false));
            let birth = Chunk::decode(&Chunk([(5, birth)].into()).encode()).unwrap().0.remove(&5).unwrap();
            let expected: Vec<_> = (2..8000).step_by(step).zip(100..).skip(1).collect();
            assert_eq!(birth.living(), expected);
            assert!(expected.iter().all(|(slot, place)| birth.moved_to(*slot) == Some(*place)));
            assert_eq!(birth.moved_to(2), None);
        }
    }
}
