//! Which cells of a segment hold which of its blocks, where some are compressed. No I/O.
//!
//! A block's *place* in a segment is its slot at birth, or its rank there once it has moved. A place
//! that no group covers is simply that slot. In the journal, compressed blocks get places beyond
//! the last slot that a segment can have, so the others need no group.

use crate::cell::Wanted;
use crate::key::Address;
use prost::Message;
use serde::{Deserialize, Serialize};
use varve_cluster::Compression;
use varve_io::{Result, error};

/// The first place of a compressed block in a journal segment, which has at most 32 MiB.
pub const FIRST_BORN: u32 = 8704;

/// Consecutive places, and the consecutive cells that hold them.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Group {
    #[prost(uint32, tag = "1")]
    pub place: u32,
    #[prost(uint32, tag = "2")]
    pub blocks: u32,
    #[prost(uint32, tag = "3")]
    pub slot: u32,
    #[prost(uint32, tag = "4")]
    pub cells: u32,
    /// Without compression, each block has its own cell, under its own address.
    #[prost(enumeration = "Compression", tag = "5")]
    pub codec: i32,
}

impl Group {
    pub fn end(&self) -> u32 {
        self.place + self.blocks
    }

    pub fn is_compressed(&self) -> bool {
        self.codec != i32::from(Compression::Off)
    }

    /// Of a compressed group.
    pub fn wanted(self, segment: u64) -> impl Iterator<Item = Wanted> {
        (self.slot..self.slot + self.cells).map(move |slot| Wanted::at(segment, slot))
    }
}

/// What holds a block.
#[derive(Clone, Copy)]
pub enum Holder {
    Cell(Wanted),
    Group(Group),
}

/// In order of place.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Groups {
    #[prost(message, repeated, tag = "1")]
    pub groups: Vec<Group>,
}

impl Groups {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let is_known = |group: &Group| Compression::try_from(group.codec).is_ok();
        let groups = Self::decode(bytes).ok().filter(|found| found.groups.iter().all(is_known));
        groups.ok_or_else(|| {
            error!(Damaged, "a list of compressed groups is malformed, or is from a newer release")
        })
    }

    pub fn find(&self, place: u32) -> Option<Group> {
        let at = self.groups.partition_point(|group| group.end() <= place);
        self.groups.get(at).copied().filter(|group| group.place <= place)
    }

    pub fn holder(&self, place: u32, address: Address) -> Holder {
        match self.find(place) {
            Some(group) if group.is_compressed() => Holder::Group(group),
            Some(run) => Holder::Cell(Wanted { slot: run.slot + place - run.place, address }),
            None => Holder::Cell(Wanted { slot: place, address }),
        }
    }

    /// Splits blocks, each given by its place in order, by what holds them.
    pub fn holders<'a>(&'a self, mut blocks: &'a [Wanted]) -> impl Iterator<Item = (Holder, &'a [Wanted])> {
        std::iter::from_fn(move || {
            let holder = blocks.first().map(|first| self.holder(first.slot, first.address))?;
            let count = match holder {
                Holder::Cell(_) => 1,
                Holder::Group(group) => blocks.partition_point(|block| block.slot < group.end()),
            };
            Some((holder, blocks.split_off(..count)?))
        })
    }

    /// The cells that those blocks need, in the blocks' order.
    pub fn cells(&self, segment: u64, blocks: &[Wanted]) -> Vec<Wanted> {
        let mut cells = Vec::with_capacity(blocks.len());
        for (holder, _) in self.holders(blocks) {
            match holder {
                Holder::Cell(cell) => cells.push(cell),
                Holder::Group(group) => cells.extend(group.wanted(segment)),
            }
        }
        cells
    }

    /// Adds the next group of a segment that is being packed. Plain cells join up, or need none.
    pub fn push(&mut self, group: Group) {
        match self.groups.last_mut() {
            Some(run) if !run.is_compressed() && !group.is_compressed() => {
                (run.blocks, run.cells) = (run.blocks + group.blocks, run.cells + group.cells)
            }
            None if !group.is_compressed() => {}
            _ => self.groups.push(group),
        }
    }

    /// The blocks of its compressed groups, and their cells.
    pub fn totals(&self) -> (u32, u32) {
        let compressed = self.groups.iter().filter(|group| group.is_compressed());
        compressed.fold((0, 0), |(blocks, cells), group| (blocks + group.blocks, cells + group.cells))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn living_blocks_need_their_own_cells_and_all_of_their_groups() {
        let (mut groups, mut place, mut slot) = (Groups::default(), 0, 0);
        for (blocks, cells) in [(1, 1), (1, 1), (8, 2), (1, 1), (1, 1), (4, 3), (5, 1)] {
            let codec = if blocks == cells { Compression::Off } else { Compression::Lz4 }.into();
            groups.push(Group { place, blocks, slot, cells, codec });
            (place, slot) = (place + blocks, slot + cells);
        }
        let groups = Groups::parse(&groups.encode_to_vec()).unwrap();
        assert_eq!((groups.groups.len(), groups.totals()), (4, (17, 6)));
        let living = [1, 3, 9, 11, 20].map(|place| Wanted::at(5, place));
        let cells: Vec<_> = groups.cells(9, &living).iter().map(|cell| (cell.slot, cell.address)).collect();
        let expected = [(1, 5, 1), (2, 9, 2), (3, 9, 3), (5, 5, 11), (9, 9, 9)];
        assert_eq!(cells, expected.map(|(slot, segment, born)| (slot, Address::new(segment, born))));
    }
}
