//! Makes a frame's writes smaller: zeros and known blocks take no cell, and the rest is compressed. No I/O.
//!
//! It leaves the transactions as they are, so a frame that fails is simply made again.

use super::frame::Outline;
use super::prints::{Prints, Target};
use crate::compress::{Recipe, looks_random};
use crate::groups::{Group, Groups};
use crate::key::{Address, BLOCK_BYTES, Key};
use crate::references::Referral;
use crate::transaction::{Effect, Kind, Stretch, Transaction};
use bytes::Bytes;

/// What a frame holds in place of its transactions.
pub struct Reduced {
    pub effects: Vec<Effect>,
    pub cells: Vec<Bytes>,
}

/// What becomes of one written block.
#[derive(Clone, Copy)]
enum Fate {
    /// It is the frame's new block with this index.
    New(usize),
    Same(Target),
}

/// Where a new block goes.
#[derive(Clone, Copy)]
enum Seat {
    /// Counted from the frame's first cell.
    Cell(u32),
    Place(u32),
}

pub struct Reducer<'a> {
    pub recipe: Option<Recipe>,
    pub prints: Option<&'a mut Prints>,
    pub segment: u64,
    pub offset_bytes: u64,
    pub tag_bytes: usize,
    /// Of the segment's next compressed block.
    pub next_place: &'a mut u32,
}

fn is_zero(block: &[u8]) -> bool {
    block.chunks(64).all(|line| line.iter().fold(0, |bits, byte| bits | byte) == 0)
}

impl Reducer<'_> {
    pub fn reduce<'t>(mut self, transactions: impl Iterator<Item = &'t Transaction> + Clone) -> Reduced {
        let (fates, new) = self.sort_out(transactions.clone());
        let (seats, cells, groups) = self.seat(&new);
        let kinds = || transactions.clone().flat_map(Transaction::kinds);
        let plan = Plan { segment: self.segment, fates, seats, groups };
        // An address takes the same room whatever it is, so a first draft shows where the cells start.
        let draft = plan.effects(kinds(), 0);
        let first_slot = Outline::new(
            self.offset_bytes,
            self.tag_bytes + draft.iter().map(Effect::bytes).sum::<usize>(),
            0,
        )
        .first_slot;
        if let Some(prints) = self.prints {
            prints.name(|index| plan.address(index, first_slot));
        }
        let is_final = plan.fates.iter().all(|fate| !matches!(fate, Fate::Same(Target::New(_))));
        Reduced { effects: if is_final { draft } else { plan.effects(kinds(), first_slot) }, cells }
    }

    fn sort_out<'t>(
        &mut self,
        transactions: impl Iterator<Item = &'t Transaction>,
    ) -> (Vec<Fate>, Vec<Bytes>) {
        let (mut fates, mut new) = (Vec::new(), Vec::new());
        for transaction in transactions {
            let mut data = transaction.data.iter();
            for kind in transaction.kinds() {
                let Kind::Write(stretch) = kind else {
                    self.prints.iter_mut().for_each(|prints| prints.follow(kind));
                    continue;
                };
                let data = data.next().expect("each write has its data");
                for (block, at) in data.chunks(BLOCK_BYTES).zip(0..) {
                    let same = self.recognise(stretch.key().plus(at), block, new.len());
                    fates.push(same.map_or(Fate::New(new.len()), Fate::Same));
                    new.extend(same.is_none().then(|| data.slice_ref(block)));
                }
            }
        }
        (fates, new)
    }

    fn recognise(&mut self, key: Key, block: &[u8], index: usize) -> Option<Target> {
        if is_zero(block) {
            self.prints.iter_mut().for_each(|prints| prints.forget(key..key.plus(1)));
            return Some(Target::Known(Address::zeros(key)));
        }
        self.prints.as_mut()?.write(key, blake3::hash(block).into(), index)
    }

    /// Plain cells come first, in the order of their writes, and then those of the groups.
    fn seat(&mut self, new: &[Bytes]) -> (Vec<Seat>, Vec<Bytes>, Vec<Group>) {
        let (mut places, mut packed, mut groups) = (vec![None; new.len()], Vec::new(), Vec::new());
        if let Some(recipe) = self.recipe {
            let hopeful: Vec<_> = (0..new.len()).filter(|index| !looks_random(&new[*index])).collect();
            for members in hopeful.chunks(recipe.group_blocks()) {
                let blocks: Vec<_> = members.iter().map(|index| new[*index].clone()).collect();
                let Some(bytes) = recipe.compress(&blocks) else { continue };
                let (place, cells) = (*self.next_place, bytes.len().div_ceil(BLOCK_BYTES) as u32);
                groups.push(Group {
                    place,
                    blocks: members.len() as u32,
                    slot: 0,
                    cells,
                    codec: recipe.codec.into(),
                });
                packed.extend(bytes.chunks(BLOCK_BYTES).map(|cell| bytes.slice_ref(cell)));
                members.iter().zip(place..).for_each(|(index, place)| places[*index] = Some(place));
                *self.next_place += members.len() as u32;
            }
        }
        let mut cells = Vec::with_capacity(new.len());
        let seat = |(place, block): (Option<u32>, &Bytes)| {
            place.map(Seat::Place).unwrap_or_else(|| {
                cells.push(block.clone());
                Seat::Cell(cells.len() as u32 - 1)
            })
        };
        let seats = places.into_iter().zip(new).map(seat).collect();
        cells.extend(packed);
        (seats, cells, groups)
    }
}

struct Plan {
    segment: u64,
    fates: Vec<Fate>,
    seats: Vec<Seat>,
    groups: Vec<Group>,
}

impl Plan {
    fn address(&self, index: usize, first_slot: u32) -> Address {
        match self.seats[index] {
            Seat::Cell(cell) => Address::new(self.segment, first_slot + cell),
            Seat::Place(place) => Address::new(self.segment, place),
        }
    }

    /// `None` for a block that takes the frame's next cell.
    fn reference(&self, fate: Fate, first_slot: u32) -> Option<Address> {
        match fate {
            Fate::New(index) if matches!(self.seats[index], Seat::Cell(_)) => None,
            Fate::New(index) | Fate::Same(Target::New(index)) => Some(self.address(index, first_slot)),
            Fate::Same(Target::Known(address)) => Some(address),
        }
    }

    fn effects<'t>(&self, kinds: impl Iterator<Item = &'t Kind>, first_slot: u32) -> Vec<Effect> {
        let (mut effects, mut fates) = (Vec::new(), &self.fates[..]);
        // Whether two addresses join up must not depend on the first slot.
        let is_old = |fate: &Fate| matches!(fate, Fate::Same(Target::Known(_)));
        let is_plain = |fate: &Fate| self.reference(*fate, 0).is_none();
        let joins = |a: &Fate, b: &Fate| {
            is_old(a) == is_old(b) && self.reference(*a, 0).map(|a| a.plus(1)) == self.reference(*b, 0)
        };
        for kind in kinds {
            let Kind::Write(stretch) = kind else {
                effects.push(Effect::of(kind.clone()));
                continue;
            };
            let mut key = stretch.key();
            let written = fates.split_off(..stretch.blocks as usize).expect("each block has a fate");
            for alike in written.chunk_by(|a, b| is_plain(a) == is_plain(b)) {
                let piece = |run: &[Fate]| Some((self.reference(run[0], first_slot)?, run.len() as u64));
                effects.push(Effect::of(match is_plain(&alike[0]) {
                    true => Kind::Write(Stretch::new(key, alike.len() as u64)),
                    false => Referral::effect(key, alike.chunk_by(joins).filter_map(piece)),
                }));
                key = key.plus(alike.len() as u64);
            }
        }
        if !self.groups.is_empty() {
            effects.push(Effect::of(Kind::Groups(Groups { groups: self.groups.clone() })));
        }
        effects
    }
}
