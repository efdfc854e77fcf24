//! Writes blobs to metadata segments, many to an append.

use crate::cache::Item;
use crate::cell::{self, CELL_BYTES};
use crate::key::BLOCK_BYTES;
use crate::owner::Owner;
use crate::tree::{Blob, Role, Tree};
use std::rc::Rc;
use varve_io::{Buffer, Result};
use varve_pool::{Layout, Tier};

const BATCH_CELLS: u32 = 128;

struct Batch {
    buffer: Buffer,
    next_slot: u32,
    end_slot: u32,
}

struct Open {
    layout: Layout,
    length_bytes: u64,
    batch: Option<Batch>,
}

pub struct MetaWriter {
    owner: Rc<Owner>,
    open: Option<Open>,
}

impl MetaWriter {
    pub fn new(owner: Rc<Owner>) -> Self {
        Self { owner, open: None }
    }

    /// The segment in use and its durable length.
    pub fn open(&self) -> Option<(&Layout, u64)> {
        self.open.as_ref().map(|open| (&open.layout, open.length_bytes))
    }

    pub fn is_writing(&self, number: u64) -> bool {
        self.open().is_some_and(|(layout, _)| layout.number == number)
    }

    /// The next blob starts a new segment. Blobs that were not synced are lost.
    pub fn close(&mut self) {
        if let Some(open) = self.open.take() {
            tokio::task::spawn_local(self.owner.pool().seal(
                self.owner.epoch,
                &open.layout,
                open.length_bytes,
            ));
        }
    }

    pub async fn put_bytes(&mut self, draft: &mut Tree, bytes: &[u8]) -> Result<Blob> {
        self.put(draft, bytes.len(), bytes.chunks(BLOCK_BYTES)).await
    }

    /// The blob is durable after the next [`Self::sync`].
    pub async fn put(
        &mut self,
        draft: &mut Tree,
        bytes: usize,
        blocks: impl Iterator<Item = &[u8]>,
    ) -> Result<Blob> {
        let pages = bytes.div_ceil(BLOCK_BYTES) as u32;
        if self
            .open
            .as_ref()
            .and_then(|open| open.batch.as_ref())
            .is_some_and(|batch| batch.next_slot + pages > batch.end_slot)
        {
            self.sync(draft).await?;
        }
        let full_bytes = self.owner.shape.get().segment_bytes / 2;
        if self.open.as_ref().is_some_and(|open| {
            open.batch.is_none() && (open.length_bytes >= full_bytes || !self.owner.has_key(&open.layout))
        }) {
            self.close();
        }
        if self.open.is_none() {
            let layout = self.owner.create(self.owner.next_number(), Tier::Log, 0).await?;
            self.open = Some(Open { layout, length_bytes: 0, batch: None });
        }
        let open = self.open.as_mut().expect("it has just been made");
        let batch = open.batch.get_or_insert_with(|| {
            let next_slot = cell::slot_from(open.length_bytes);
            let end_slot = next_slot + pages.max(BATCH_CELLS.min((full_bytes / CELL_BYTES as u64) as u32));
            let mut buffer = Buffer::with_capacity((cell::length_to(end_slot) - open.length_bytes) as usize);
            buffer.pad_to((cell::offset_of(next_slot) - open.length_bytes) as usize);
            Batch { buffer, next_slot, end_slot }
        });
        let blob = Blob { segment: open.layout.number, slot: batch.next_slot, bytes: bytes as u32 };
        let coder = self.owner.media.coder(&open.layout, self.owner.media.segment_salt(&open.layout))?;
        for (block, page) in blocks.zip(0..pages) {
            coder.push(&mut batch.buffer, blob.cell(page), block);
        }
        batch.next_slot += pages;
        Ok(blob)
    }

    pub async fn sync(&mut self, draft: &mut Tree) -> Result<()> {
        let Some(open) = &mut self.open else { return Ok(()) };
        let Some(Batch { mut buffer, .. }) = open.batch.take() else { return Ok(()) };
        buffer.pad_to_sector();
        let bytes = buffer.len() as u64;
        self.owner.pool().append(&open.layout, open.length_bytes, buffer.freeze()).await?;
        open.length_bytes += bytes;
        draft.extend_segment(&open.layout, Role::Meta, open.length_bytes);
        Ok(())
    }

    pub fn cache(&self, blob: Blob, page: u32, item: Item) {
        self.owner.resources.cache.put((self.owner.opening, blob.address(page)), item);
    }

    /// What was cached of a blob stays cached when the blob moves.
    pub fn recache(&self, old: Blob, new: Blob) {
        for page in 0..old.pages() {
            if let Some(item) = self.owner.resources.cache.take((self.owner.opening, old.address(page))) {
                self.cache(new, page, item);
            }
        }
    }

    /// Makes room in the cache for what replaces `blob`.
    pub fn uncache(&self, blob: Blob) {
        (0..blob.pages())
            .for_each(|page| drop(self.owner.resources.cache.take((self.owner.opening, blob.address(page)))));
    }
}
