//! Lays the blocks that the mover copies into a new segment, in order, and compresses them if asked.

use super::filler::Filler;
use crate::cell::{self, CELL_BYTES, Wanted};
use crate::compress::{Recipe, decompress, looks_random};
use crate::groups::{Group, Groups};
use crate::key::{Address, BLOCK_BYTES};
use crate::media::Miss;
use bytes::Bytes;
use varve_cluster::Compression;
use varve_io::{Result, breathe};
use varve_pool::Layout;

/// A group's cells are named by their slots, so they must lie where an address can reach.
const LAST_GROUP_SLOT: u32 = 65_000;

pub struct Packer<'a> {
    filler: Filler<'a>,
    recipe: Option<Recipe>,
    /// The blocks of the next group.
    pending: Vec<(Address, Bytes)>,
    groups: Groups,
    place: u32,
    slot: u32,
}

impl<'a> Packer<'a> {
    pub fn new(filler: Filler<'a>, recipe: Option<Recipe>) -> Self {
        Self { filler, recipe, pending: vec![], groups: Groups::default(), place: 0, slot: 0 }
    }

    fn note(&mut self, blocks: u32, cells: u32, codec: Compression) {
        self.groups.push(Group { place: self.place, blocks, slot: self.slot, cells, codec: codec.into() });
        (self.place, self.slot) = (self.place + blocks, self.slot + cells);
    }

    /// Takes a block that had a cell of its own. If it `has_been_tried`, it keeps one.
    pub async fn add_cell(
        &mut self,
        address: Address,
        cell: Result<Bytes, Miss>,
        from: &Layout,
        has_been_tried: bool,
    ) -> Result<()> {
        if let Ok(cell) = &cell
            && self.recipe.is_some()
            && !has_been_tried
        {
            return self.add_block(address, cell::block_of(cell.clone())).await;
        }
        self.end_group().await?;
        self.filler.add(Wanted { slot: self.slot, address }, cell, from).await?;
        self.note(1, 1, Compression::Off);
        Ok(())
    }

    /// Takes the `living` blocks of a compressed group, given by their places.
    pub async fn add_group(
        &mut self,
        group: Group,
        living: &[Wanted],
        cells: Result<Vec<Bytes>, Miss>,
        from: &Layout,
        has_been_tried: bool,
    ) -> Result<()> {
        let packed = cells.map(|cells| cells.into_iter().map(cell::block_of).collect::<Vec<_>>().concat());
        if let Ok(packed) = &packed
            && has_been_tried
            && living.len() == group.blocks as usize
            && self.slot < LAST_GROUP_SLOT
        {
            self.end_group().await?;
            return self.put_group(group.blocks, packed, group.codec()).await;
        }
        // Its cells have been checked, so it is not given up if this release cannot unpack it.
        let text = packed
            .and_then(|packed| decompress(group.codec(), &packed, group.blocks).ok_or(Miss::Unreadable));
        for block in living {
            let at = (block.slot - group.place) as usize * BLOCK_BYTES;
            match &text {
                Ok(text) => self.add_block(block.address, text.slice(at..at + BLOCK_BYTES)).await?,
                Err(miss) => self.add_cell(block.address, Err(*miss), from, true).await?,
            }
        }
        Ok(())
    }

    async fn add_block(&mut self, address: Address, block: Bytes) -> Result<()> {
        self.pending.push((address, block));
        match self.recipe.is_none_or(|recipe| self.pending.len() == recipe.group_blocks()) {
            true => self.end_group().await,
            false => Ok(()),
        }
    }

    async fn end_group(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let (addresses, blocks): (Vec<_>, Vec<_>) = self.pending.drain(..).unzip();
        let is_hopeful = self.slot < LAST_GROUP_SLOT && !blocks.iter().all(|block| looks_random(block));
        if let Some(recipe) = self.recipe.filter(|_| is_hopeful) {
            let packed = recipe.compress(&blocks);
            breathe().await;
            if let Some(packed) = packed {
                return self.put_group(blocks.len() as u32, &packed, recipe.codec).await;
            }
        }
        for (address, block) in addresses.into_iter().zip(blocks) {
            self.filler.put(Wanted { slot: self.slot, address }, &block).await?;
            self.note(1, 1, Compression::Off);
        }
        Ok(())
    }

    async fn put_group(&mut self, blocks: u32, packed: &[u8], codec: Compression) -> Result<()> {
        for (block, slot) in packed.chunks(BLOCK_BYTES).zip(self.slot..) {
            self.filler.put(Wanted::at(self.filler.segment(), slot), block).await?;
        }
        self.note(blocks, packed.len().div_ceil(BLOCK_BYTES) as u32, codec);
        Ok(())
    }

    /// Returns the segment's length.
    pub async fn finish(mut self) -> Result<(u64, Groups)> {
        self.end_group().await?;
        let length_bytes = self.filler.finish().await?;
        assert_eq!(length_bytes / CELL_BYTES as u64, u64::from(self.slot));
        Ok((length_bytes, self.groups))
    }
}
