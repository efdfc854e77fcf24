//! Streams cells out of one segment and into another.

use crate::cell::{BATCH_CELLS, CELL_BYTES, Coder, HEADER_BYTES, Wanted};
use crate::media::{Miss, neighbours};
use crate::owner::Owner;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use std::collections::VecDeque;
use varve_io::{Buffer, Result};
use varve_pool::{Layout, Outcome};

const READS_AT_ONCE: usize = 4;
/// A disk that has to wait for the next append loses a turn of its platter.
const DISK_APPENDS: usize = 4;

/// Appends to a segment, with appends under way while the next is prepared.
pub struct Filler<'a> {
    owner: &'a Owner,
    layout: &'a Layout,
    coder: Coder,
    batch_bytes: usize,
    pub buffer: Buffer,
    pub length_bytes: u64,
    under_way: VecDeque<Outcome<'static, ()>>,
    most_under_way: usize,
}

impl<'a> Filler<'a> {
    pub fn new(owner: &'a Owner, layout: &'a Layout, salt: u64) -> Result<Self> {
        let batch_bytes =
            layout.stripes.map_or(BATCH_CELLS * CELL_BYTES, |stripes| stripes.stripe_bytes() as usize);
        let most_under_way = match owner.pool().is_slow(layout) && !layout.is_outside() {
            true => (DISK_APPENDS * BATCH_CELLS * CELL_BYTES / batch_bytes).clamp(1, DISK_APPENDS),
            false => 1,
        };
        Ok(Self {
            owner,
            layout,
            coder: owner.media.coder(layout, salt)?,
            batch_bytes,
            buffer: Buffer::with_capacity(batch_bytes),
            length_bytes: 0,
            under_way: VecDeque::new(),
            most_under_way,
        })
    }

    pub fn segment(&self) -> u64 {
        self.layout.number
    }

    pub async fn send(&mut self) -> Result<()> {
        if self.under_way.len() == self.most_under_way {
            self.under_way.pop_front().expect("there is at least one").await?;
        }
        if !self.buffer.is_empty() {
            let mut full = std::mem::replace(&mut self.buffer, Buffer::with_capacity(self.batch_bytes));
            if self.layout.stripes.is_none() {
                full.pad_to_sector();
            }
            let offset_bytes = self.length_bytes;
            self.length_bytes += full.len() as u64;
            self.under_way.push_back(self.owner.pool().append(self.layout, offset_bytes, full.freeze()));
        }
        Ok(())
    }

    /// Adds a cell that was read. One that is wrong on every copy is recorded as lost, but one that
    /// some drive may still have stops the move.
    pub async fn add(&mut self, wanted: Wanted, cell: Result<Bytes, Miss>, from: &Layout) -> Result<()> {
        match cell {
            // A plain cell keeps the checksum that it was born with.
            Ok(cell) if from.key.is_none() && self.layout.key.is_none() => self.buffer.push(&cell),
            Ok(cell) => self.coder.push(&mut self.buffer, wanted, &cell[HEADER_BYTES..]),
            Err(Miss::Lost) => {
                self.coder.push_lost(&mut self.buffer, wanted.address);
                self.owner.totals.lost_blocks.set(self.owner.totals.lost_blocks.get().max(1));
            }
            Err(miss) => {
                self.owner.desk.skip(from.number);
                return Err(miss.into());
            }
        }
        self.send_if_full().await
    }

    pub async fn put(&mut self, wanted: Wanted, block: &[u8]) -> Result<()> {
        self.coder.push(&mut self.buffer, wanted, block);
        self.send_if_full().await
    }

    async fn send_if_full(&mut self) -> Result<()> {
        if self.buffer.len() == self.batch_bytes { self.send().await } else { Ok(()) }
    }

    pub async fn finish(mut self) -> Result<u64> {
        self.send().await?;
        for append in self.under_way {
            append.await?;
        }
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
        // A seek or a request for an object costs far more than the dead cells between the living.
        let groups: Vec<_> = match self.pool().is_slow(layout) || layout.is_outside() {
            true => wanted
                .chunk_by(|a, b| {
                    a.slot < b.slot && a.slot as usize / BATCH_CELLS == b.slot as usize / BATCH_CELLS
                })
                .collect(),
            false => neighbours(wanted).collect(),
        };
        stream::iter(groups).map(read).buffered(READS_AT_ONCE).flat_map(stream::iter)
    }
}
