//! The cache of hot blocks from disks and from the cold tier: in memory, and on flash.
//!
//! Blocks are cached by address. So they never go stale, clones share them, and each is checked when
//! it is read back. Nothing depends on the cache: a block that fails is read from its segment.
//!
//! Once the flash is full, a block gets in only on its second miss within a short time. A scan reads
//! each block once, and so displaces nothing.

mod keeper;

pub use keeper::{is_cache_segment, keep};

use crate::cache::Item;
use crate::cell::{self, BATCH_CELLS, CELL_BYTES, Wanted};
use crate::key::Address;
use crate::media::Media;
use crate::resources::Resources;
use bytes::Bytes;
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use tokio::sync::Notify;
use varve_io::{Payload, Result, mix};
use varve_pool::Layout;

/// A disk serves a longer read well enough.
pub const HOT_BLOCKS: usize = 32;
const MOST_PENDING: usize = 2 * BATCH_CELLS;

/// Reads are counted in blocks, since the store was opened.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct HotUse {
    pub memory_hits: u64,
    pub flash_hits: u64,
    pub misses: u64,
    pub flash_bytes: u64,
    pub flash_blocks: u64,
}

/// Where a block is on flash.
#[derive(Clone, Copy)]
struct Entry {
    shelf: u32,
    slot: u16,
    /// It has been read since it was put there.
    hit: bool,
}

/// One segment of the cache.
struct Shelf {
    layout: Rc<Layout>,
    addresses: Vec<Address>,
    length_bytes: u64,
}

pub struct Hot {
    resources: Rc<Resources>,
    opening: u64,
    pub enabled: Cell<bool>,
    /// The flash has room without evicting anything.
    roomy: Cell<bool>,
    entries: RefCell<FxHashMap<Address, Entry>>,
    /// Oldest first.
    shelves: RefCell<BTreeMap<u32, Shelf>>,
    /// Waiting to be written to flash.
    pending: RefCell<BTreeMap<Address, Bytes>>,
    /// Fingerprints of blocks that have missed lately.
    ghosts: RefCell<Vec<u16>>,
    /// The cache's segments that the last sweep saw.
    found: RefCell<Vec<Layout>>,
    wake: Notify,
    reads: Cell<HotUse>,
}

impl Hot {
    pub fn new(resources: Rc<Resources>, opening: u64) -> Self {
        let (enabled, roomy, entries, shelves, pending, ghosts, found, wake, reads) = Default::default();
        Self { resources, opening, enabled, roomy, entries, shelves, pending, ghosts, found, wake, reads }
    }

    pub fn usage(&self) -> HotUse {
        HotUse {
            flash_bytes: self.shelves.borrow().values().map(|shelf| shelf.length_bytes).sum(),
            flash_blocks: self.entries.borrow().len() as u64,
            ..self.reads.get()
        }
    }

    /// Takes over what a sweep has found, which is how the cache is warm after a restart.
    pub fn inherit(&self, layouts: Vec<Layout>) {
        self.found.replace(layouts);
        self.wake.notify_one();
    }

    pub fn set_enabled(&self, enabled: bool) {
        if self.enabled.replace(enabled) != enabled {
            self.wake.notify_one();
        }
    }

    /// A compressed group is cached in memory under the address of its first cell, apart from that cell.
    pub fn unpacked(&self, first: Address) -> Option<Bytes> {
        let Item::Block(text) = self.resources.blocks.get((!self.opening, first))? else { return None };
        Some(text)
    }

    pub fn keep_unpacked(&self, first: Address, text: Bytes) {
        self.resources.blocks.put((!self.opening, first), Item::Block(text));
    }

    fn count(&self, change: impl FnOnce(&mut HotUse)) {
        let mut reads = self.reads.get();
        change(&mut reads);
        self.reads.set(reads);
    }

    pub async fn read(&self, media: &Media, layout: &Layout, wanted: &[Wanted]) -> Result<Payload> {
        let is_known = |Wanted { address, .. }: &Wanted| {
            self.resources.blocks.contains((self.opening, *address))
                || self.entries.borrow().contains_key(address)
                || self.pending.borrow().contains_key(address)
        };
        // One block that is missing costs the same seek as all of them.
        if wanted.iter().all(is_known)
            && let Some(found) = join_all(wanted.iter().map(|wanted| self.get(media, wanted.address)))
                .await
                .into_iter()
                .collect::<Option<Vec<_>>>()
        {
            let flash_hits = found.iter().filter(|(_, on_flash)| *on_flash).count() as u64;
            self.count(|reads| reads.flash_hits += flash_hits);
            self.count(|reads| reads.memory_hits += found.len() as u64 - flash_hits);
            return Ok(found.into_iter().map(|(block, _)| block).collect());
        }
        self.count(|reads| reads.misses += wanted.len() as u64);
        let blocks = media.blocks(layout, media.salt, wanted).await?;
        wanted.iter().zip(&blocks).for_each(|(wanted, block)| self.admit(wanted.address, block));
        Ok(blocks)
    }

    /// Also says whether the block came from flash.
    async fn get(&self, media: &Media, address: Address) -> Option<(Bytes, bool)> {
        self.entries.borrow_mut().entry(address).and_modify(|entry| entry.hit = true);
        if let Some(Item::Block(block)) = self.resources.blocks.get((self.opening, address)) {
            return Some((block, false));
        }
        if let Some(block) = self.pending.borrow().get(&address) {
            return Some((block.clone(), false));
        }
        let block = self.read_flash(media, address).await?;
        self.resources.blocks.put((self.opening, address), Item::Block(block.clone()));
        Some((block, true))
    }

    async fn read_flash(&self, media: &Media, address: Address) -> Option<Bytes> {
        let entry = *self.entries.borrow().get(&address)?;
        let layout = self.shelves.borrow().get(&entry.shelf)?.layout.clone();
        let cell =
            media.pool.read(&layout, layout.places[0], cell::offset_of(entry.slot.into()), CELL_BYTES).await;
        let (coder, wanted) =
            (media.coder(&layout, media.salt).ok()?, Wanted { slot: entry.slot.into(), address });
        let cell = cell.ok().and_then(|cell| coder.open(&cell, 0, wanted).ok());
        if cell.is_none() {
            self.forget(address, entry.shelf);
        }
        Some(Bytes::copy_from_slice(&cell?[cell::HEADER_BYTES..]))
    }

    fn forget(&self, address: Address, shelf: u32) {
        let mut entries = self.entries.borrow_mut();
        if entries.get(&address).is_some_and(|entry| entry.shelf == shelf) {
            entries.remove(&address);
        }
    }

    fn admit(&self, address: Address, block: &[u8]) {
        let (mut ghosts, hash) = (self.ghosts.borrow_mut(), mix(address.0, 0));
        let Some(at) = (hash as usize).checked_rem(ghosts.len()) else { return };
        let fingerprint = (hash >> 48) as u16 | 1;
        let again = std::mem::replace(&mut ghosts[at], fingerprint) == fingerprint;
        if !again && !self.roomy.get() {
            return;
        }
        let (block, mut pending) = (Bytes::copy_from_slice(block), self.pending.borrow_mut());
        if again {
            self.resources.blocks.put((self.opening, address), Item::Block(block.clone()));
        }
        if pending.len() < MOST_PENDING && !self.entries.borrow().contains_key(&address) {
            pending.insert(address, block);
            if pending.len() == BATCH_CELLS / 2 {
                self.wake.notify_one();
            }
        }
    }
}
