//! The cleaner: copies what is alive out of mostly dead segments. It never touches the index.

use super::Upkeep;
use crate::cell::{self, BATCH_CELLS, CELL_BYTES};
use crate::key::BLOCK_BYTES;
use crate::media::{Miss, Wanted, neighbours};
use crate::owner::{Owner, add};
use crate::table::chunk_of;
use crate::tree::{Role, Segment};
use crate::view::View;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_io::{Buffer, Result};
use varve_pool::{Layout, Outcome, Reserve, Tier};

const READS_AT_ONCE: usize = 4;
const MOST_VICTIMS: usize = 64;

/// Appends to a segment, with one append under way while the next is prepared.
pub struct Filler<'a> {
    owner: &'a Owner,
    layout: &'a Layout,
    pub buffer: Buffer,
    pub length_bytes: u64,
    under_way: Option<Outcome<'static, ()>>,
}

impl<'a> Filler<'a> {
    pub fn new(owner: &'a Owner, layout: &'a Layout) -> Self {
        Self {
            owner,
            layout,
            buffer: Buffer::with_capacity(BATCH_CELLS * CELL_BYTES),
            length_bytes: 0,
            under_way: None,
        }
    }

    pub async fn send(&mut self) -> Result<()> {
        if let Some(append) = self.under_way.take() {
            append.await?;
        }
        if !self.buffer.is_empty() {
            let mut full =
                std::mem::replace(&mut self.buffer, Buffer::with_capacity(BATCH_CELLS * CELL_BYTES));
            full.pad_to_sector();
            let offset_bytes = self.length_bytes;
            self.length_bytes += full.len() as u64;
            self.under_way = Some(self.owner.pool().append(self.layout, offset_bytes, full.freeze()));
        }
        Ok(())
    }

    /// Adds a cell that was read. One that is wrong on every copy is recorded as lost, but one that
    /// some drive may still have stops the move.
    pub async fn add(
        &mut self,
        salt: u64,
        wanted: Wanted,
        cell: Result<Bytes, Miss>,
        from: u64,
    ) -> Result<()> {
        match cell {
            Ok(cell) => self.buffer.push(&cell),
            Err(Miss::Lost) => {
                cell::push_lost(&mut self.buffer, salt, wanted.address);
                self.owner.totals.lost_blocks.set(self.owner.totals.lost_blocks.get().max(1));
            }
            Err(miss) => {
                self.owner.desk.skip(from);
                return Err(miss.into());
            }
        }
        if self.buffer.len() == BATCH_CELLS * CELL_BYTES { self.send().await } else { Ok(()) }
    }

    pub async fn finish(mut self) -> Result<u64> {
        self.send().await?;
        self.send().await?;
        self.owner.pool().seal(self.owner.epoch, self.layout, self.length_bytes).await;
        Ok(self.length_bytes)
    }
}

impl Owner {
    /// Reads many cells of one segment, in order, a few groups ahead.
    pub fn stream<'a>(
        &'a self,
        layout: &'a Layout,
        salt: u64,
        wanted: &'a [Wanted],
    ) -> impl futures_util::Stream<Item = (Wanted, Result<Bytes, Miss>)> + 'a {
        let read = move |group: &'a [Wanted]| async move {
            group.iter().copied().zip(self.media.read(layout, salt, group).await)
        };
        stream::iter(neighbours(wanted)).map(read).buffered(READS_AT_ONCE).flat_map(stream::iter)
    }
}

impl Upkeep {
    /// Segments that upkeep may empty, each with the bytes that this would give back.
    fn candidates<'a>(&'a self, view: &'a View, meta: bool) -> impl Iterator<Item = (&'a Rc<Segment>, u64)> {
        let shape = self.owner.shape.get();
        let free = move |segment: &&Rc<Segment>| {
            let number = segment.layout.number;
            let busy = view.journal.contains_key(&number) || self.meta.is_writing(number);
            (segment.role() == Role::Meta) == meta
                && segment.live_cells > 0
                && !busy
                && !self.owner.desk.skipped.borrow().contains(&number)
        };
        view.tree.segments.values().filter(free).map(move |segment| {
            // Copies on drives that are down give nothing back.
            let copies = self.survey.copies(segment.layout.number).unwrap_or(shape.width).min(shape.width);
            (
                segment,
                segment.length_bytes.next_multiple_of(shape.extent_bytes) * u64::from(copies)
                    / u64::from(shape.width.max(1)),
            )
        })
    }

    pub(super) fn garbage_bytes(&self) -> u64 {
        self.candidates(&self.owner.view(), false)
            .map(|(segment, bytes)| bytes.saturating_sub(segment.live_bytes()))
            .sum()
    }

    /// The emptiest segments that have at least the `dead` share, as many as fill a new one.
    pub(super) fn victims(&self, dead: f64, meta: bool) -> Option<Vec<u64>> {
        let (view, shape) = (self.owner.view(), self.owner.shape.get());
        let share_alive = |(segment, bytes): (&Rc<Segment>, u64)| {
            (segment.live_bytes() as f64 / bytes as f64, segment.clone(), bytes)
        };
        let mut worthy: Vec<_> = self
            .candidates(&view, meta)
            .map(share_alive)
            .filter(|(alive, ..)| *alive <= 1.0 - dead)
            .collect();
        worthy.sort_by(|a, b| a.0.total_cmp(&b.0));
        let room_bytes = self.owner.pool().room_bytes(Reserve::Move);
        let (mut victims, mut live_bytes, mut freed_bytes) = (vec![], 0, 0);
        for (_, segment, bytes) in worthy.into_iter().take(MOST_VICTIMS) {
            let with_it = live_bytes + segment.live_bytes();
            if with_it > room_bytes || (live_bytes > 0 && with_it > shape.segment_bytes / 2 * 3) {
                break;
            }
            (live_bytes, freed_bytes) = (with_it, freed_bytes + bytes);
            victims.push(segment.layout.number);
            if live_bytes >= shape.segment_bytes / 4 * 3
                && freed_bytes > live_bytes.next_multiple_of(shape.extent_bytes)
            {
                break;
            }
        }
        (freed_bytes > live_bytes.next_multiple_of(shape.extent_bytes)).then_some(victims)
    }

    /// Packs the victims' living blocks into one new segment.
    pub(super) async fn clean(&mut self, victims: &[u64]) -> Result<()> {
        let owner = self.owner.clone();
        let (reader, mut draft) = (owner.reader(), self.draft());
        let mut packed = Segment::new(
            owner.pool().create(owner.epoch, owner.next_number(), Tier::Capacity).await?,
            Role::Packed,
        );
        let mut filler = Filler::new(&owner, &packed.layout);
        let mut firsts = BTreeMap::<u64, Vec<(u64, u32)>>::new();
        for &number in victims {
            let victim = &reader.view.tree.segments[&number];
            let living = reader.living(victim).await.inspect_err(|_| owner.desk.skip(number))?;
            let mut cells = std::pin::pin!(owner.stream(&victim.layout, owner.media.salt, &living));
            while let Some((wanted, cell)) = cells.next().await {
                let birth = wanted.address.segment();
                if packed.births.last() != Some(&birth) {
                    packed.births.push(birth);
                    firsts.entry(chunk_of(birth)).or_default().push((birth, packed.live_cells));
                }
                packed.live_cells += 1;
                filler.add(owner.media.salt, wanted, cell, number).await?;
            }
            draft.segment_mut(number).live_cells = 0;
        }
        packed.length_bytes = filler.finish().await?;
        for (number, births) in firsts {
            let mut chunk = self.chunk_to_change(number).await?;
            for (birth, first) in births {
                chunk.0.get_mut(&birth).expect("its blocks were alive").move_to(packed.layout.number, first);
            }
            self.put_chunk(&mut draft, number, chunk).await?;
        }
        let (moved_bytes, length_bytes) =
            (u64::from(packed.live_cells) * BLOCK_BYTES as u64, packed.length_bytes);
        draft.segments.insert(packed.layout.number, Rc::new(packed));
        self.install(draft, length_bytes, 0).await?;
        add(&owner.totals.cleaned_bytes, moved_bytes);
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
