//! The mover: copies what is alive out of some segments into a new one. It never touches the index.
//!
//! That one step is cleaning, re-encoding, every move between tiers, and bringing old data into line
//! with the store's terms.

use super::Upkeep;
use super::filler::Filler;
use super::packer::Packer;
use crate::cache::Item;
use crate::cell::Wanted;
use crate::compress::{Effort, Recipe};
use crate::groups::{Groups, Holder};
use crate::key::BLOCK_BYTES;
use crate::owner::{Owner, add};
use crate::sizing;
use crate::table::{Slots, chunk_of};
use crate::tree::{Role, Segment, Tree};
use crate::view::Reader;
use futures_util::StreamExt;
use prost::Message;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_cluster::Compression;
use varve_io::Result;
use varve_pool::Tier;

/// Segments to be emptied into one of this tier.
pub struct Move {
    pub victims: Vec<u64>,
    pub to: Tier,
}

/// A new segment that is durable, and that nothing names yet.
pub struct Packed {
    segment: Segment,
    groups: Groups,
    victims: Vec<u64>,
    /// By chunk: each birth segment, the slot of its first survivor, and which were copied.
    births: BTreeMap<u64, Vec<(u64, u32, Slots)>>,
}

pub async fn pack(owner: &Owner, Move { victims, to }: Move, number: u64) -> Result<Packed> {
    let reader = owner.reader();
    let sources = || victims.iter().filter_map(|number| reader.view.tree.segments.get(number));
    let unit_bytes =
        sizing::unit_bytes(&owner.shape.get(), to, sources().map(|victim| victim.stored_cells()).sum());
    let layout = owner.create(number, to, unit_bytes).await?;
    let mut segment = Segment::new(layout.clone(), Role::Packed);
    segment.written_unix = sources().map(|victim| victim.written_unix).max().unwrap_or(0);
    // What is compressed stays so even if that is no longer asked for, as it may not fit otherwise.
    let fallback =
        Recipe::quick(Compression::Zstd).filter(|_| sources().any(|victim| victim.grouped_cells > 0));
    let recipe = owner.recipe(segment.written_unix, to).or(fallback);
    segment.set_effort(recipe.map_or(Effort::None, |recipe| recipe.effort));
    let mut packer = Packer::new(Filler::new(owner, &layout, owner.media.salt)?, recipe);
    let mut births = BTreeMap::<u64, Vec<_>>::new();
    for victim in sources() {
        let living =
            reader.living_blocks(victim).await.inspect_err(|_| owner.desk.skip(victim.layout.number))?;
        for cells in living.chunk_by(|a, b| a.address.segment() == b.address.segment()) {
            let (birth, mut slots) = (cells[0].address.segment(), Slots::default());
            cells.iter().for_each(|cell| _ = slots.set(cell.address.slot(), true));
            births.entry(chunk_of(birth)).or_default().push((birth, segment.live_cells, slots));
            segment.births.push(birth);
            segment.live_cells += cells.len() as u32;
        }
        empty(owner, &reader, victim, &living, &mut packer, recipe).await?;
    }
    let (length_bytes, groups) = packer.finish().await?;
    segment.length_bytes = length_bytes;
    Ok(Packed { segment, groups, victims, births })
}

async fn empty(
    owner: &Owner,
    reader: &Reader<'_>,
    victim: &Segment,
    living: &[Wanted],
    packer: &mut Packer<'_>,
    recipe: Option<Recipe>,
) -> Result<()> {
    let from = &victim.layout;
    let groups = reader.groups(from.number).await.inspect_err(|_| owner.desk.skip(from.number))?;
    let wanted = groups.cells(from.number, living);
    let mut cells = std::pin::pin!(owner.stream(from, owner.media.salt, &wanted).map(|(_, cell)| cell));
    // A segment that is only moved keeps its size, so that it is not moved again for its padding.
    let was_tried = recipe.is_none_or(|recipe| victim.effort() >= recipe.effort);
    let stays = was_tried && victim.is_intact();
    for (holder, blocks) in groups.holders(living) {
        match holder {
            Holder::Cell(wanted) => {
                let cell = cells.next().await.expect("each cell is read");
                packer.add_cell(wanted.address, cell, from, stays).await?
            }
            Holder::Group(group) => {
                let read: Vec<_> = cells.by_ref().take(group.cells as usize).collect().await;
                let read = read.into_iter().collect();
                let is_full = recipe.is_none_or(|recipe| group.blocks as usize >= recipe.group_blocks());
                packer.add_group(group, blocks, read, from, stays || (was_tried && is_full)).await?
            }
        }
    }
    Ok(())
}

impl Upkeep {
    pub(super) async fn clean(&mut self, order: Move) -> Result<()> {
        let packed = pack(&self.owner, order, self.owner.next_number()).await?;
        self.adopt(packed).await
    }

    /// Makes the new segment the home of those of its blocks that are still alive.
    pub(super) async fn adopt(
        &mut self,
        Packed { mut segment, groups, victims, births }: Packed,
    ) -> Result<()> {
        let (mut draft, home) = (self.draft(), segment.layout.number);
        let moved_bytes = u64::from(std::mem::take(&mut segment.live_cells)) * BLOCK_BYTES as u64;
        for (number, births) in births {
            let mut chunk = self.chunk_to_change(number).await?;
            for (birth, first, slots) in births {
                let Some(birth) = chunk.0.get_mut(&birth) else { continue };
                assert!(victims.contains(&birth.home), "a block is in one move at a time");
                draft.segment_mut(birth.home).live_cells -= birth.alive.count();
                segment.live_cells += birth.alive.count();
                birth.move_to(home, first, slots);
            }
            self.put_chunk(&mut draft, number, chunk).await?;
        }
        let length_bytes = segment.length_bytes;
        draft.segments.insert(home, Rc::new(segment));
        self.put_groups(&mut draft, home, groups).await?;
        self.install(draft, length_bytes, 0).await?;
        add(&self.owner.totals.cleaned_bytes, moved_bytes);
        Ok(())
    }

    /// Replaces a segment's list.
    pub(super) async fn put_groups(&mut self, draft: &mut Tree, number: u64, groups: Groups) -> Result<()> {
        if groups.groups.is_empty() {
            return Ok(());
        }
        let blob = self.meta.put_bytes(draft, &groups.encode_to_vec()).await?;
        let segment = draft.segment_mut(number);
        (segment.grouped_blocks, segment.grouped_cells) = groups.totals();
        draft.groups.insert(number, blob).into_iter().for_each(|old| self.meta.uncache(old));
        self.meta.cache(blob, 0, Item::Groups(Rc::new(groups)));
        Ok(())
    }

    /// Copies the blobs out of metadata segments.
    pub(super) async fn compact(&mut self, victims: &[u64]) -> Result<()> {
        let owner = self.owner.clone();
        let (reader, mut draft) = (owner.reader(), self.draft());
        let mut moved = BTreeMap::new();
        for old in reader.view.tree.blobs().filter(|blob| victims.contains(&blob.segment)) {
            let bytes = reader.blob(old).await.inspect_err(|_| owner.desk.skip(old.segment))?;
            let new = self.meta.put_bytes(&mut draft, &bytes).await?;
            self.meta.recache(old, new);
            moved.insert(old.address(0), new);
        }
        for blob in draft.blobs_mut() {
            *blob = moved.get(&blob.address(0)).copied().unwrap_or(*blob);
        }
        self.install(draft, moved.values().map(|blob| u64::from(blob.bytes)).sum(), 0).await
    }
}
