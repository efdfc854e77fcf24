//! The mover: copies what is alive out of some segments into a new one. It never touches the index.
//!
//! That one step is cleaning, re-encoding, and every move between tiers.

use super::Upkeep;
use super::filler::Filler;
use crate::key::BLOCK_BYTES;
use crate::owner::{Owner, add};
use crate::sizing;
use crate::table::{Slots, chunk_of};
use crate::tree::{Role, Segment};
use futures_util::StreamExt;
use std::collections::BTreeMap;
use std::rc::Rc;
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
    victims: Vec<u64>,
    /// By chunk: each birth segment, the slot of its first survivor, and which were copied.
    births: BTreeMap<u64, Vec<(u64, u32, Slots)>>,
}

pub async fn pack(owner: &Owner, Move { victims, to }: Move, number: u64) -> Result<Packed> {
    let reader = owner.reader();
    let sources = || victims.iter().filter_map(|number| reader.view.tree.segments.get(number));
    let unit_bytes = sizing::unit_bytes(
        &owner.shape.get(),
        to,
        sources().map(|victim| u64::from(victim.live_cells)).sum(),
    );
    let mut segment =
        Segment::new(owner.pool().create(owner.epoch, number, to, unit_bytes).await?, Role::Packed);
    let (mut filler, mut births) = (Filler::new(owner, &segment.layout), BTreeMap::<u64, Vec<_>>::new());
    for victim in sources() {
        let from = victim.layout.number;
        let living = reader.living(victim).await.inspect_err(|_| owner.desk.skip(from))?;
        for cells in living.chunk_by(|a, b| a.address.segment() == b.address.segment()) {
            let (birth, mut slots) = (cells[0].address.segment(), Slots::default());
            cells.iter().for_each(|cell| _ = slots.set(cell.address.slot(), true));
            births.entry(chunk_of(birth)).or_default().push((birth, segment.live_cells, slots));
            segment.births.push(birth);
            segment.live_cells += cells.len() as u32;
        }
        let mut cells = std::pin::pin!(owner.stream(&victim.layout, owner.media.salt, &living));
        while let Some((wanted, cell)) = cells.next().await {
            filler.add(owner.media.salt, wanted, cell, from).await?;
        }
        segment.written_unix = segment.written_unix.max(victim.written_unix);
    }
    segment.length_bytes = filler.finish().await?;
    Ok(Packed { segment, victims, births })
}

impl Upkeep {
    pub(super) async fn clean(&mut self, order: Move) -> Result<()> {
        let packed = pack(&self.owner, order, self.owner.next_number()).await?;
        self.adopt(packed).await
    }

    /// Makes the new segment the home of those of its blocks that are still alive.
    pub(super) async fn adopt(&mut self, Packed { mut segment, victims, births }: Packed) -> Result<()> {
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
        self.install(draft, length_bytes, 0).await?;
        add(&self.owner.totals.cleaned_bytes, moved_bytes);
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
