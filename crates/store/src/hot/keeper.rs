//! Writes the flash cache, evicts from it, and reads back what an earlier owner has left.
//!
//! Its segments have one copy and are in no manifest: the sweep finds them by their numbers. Each is a
//! run of batches, and a batch is one plain cell that names the key and lists addresses, then their cells. The oldest
//! segment goes first, and its blocks that have been hit get a second chance.

use super::{Entry, Hot, Shelf};
use crate::cell::{self, BATCH_CELLS, CELL_BYTES, Coder, Wanted};
use crate::key::{Address, BLOCK_BYTES};
use crate::owner::Owner;
use bytes::Bytes;
use futures_util::future::join_all;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_io::{Buffer, mix};
use varve_pool::{KeyName, Layout, PoolError, Reserve, Tier};

const FIRST_NUMBER: u64 = 1 << 47;
const TICK: Duration = Duration::from_secs(1);
const LEAST_GHOSTS: usize = 1024;
/// The cache grows while this share of the flash is free, and gives way to the log below the next. The
/// lower pair applies to a store that has no more than its part of half the flash.
const FREE_SHARES: (f64, f64) = (0.35, 0.30);
const FAIR_FREE_SHARES: (f64, f64) = (0.20, 0.12);

pub fn is_cache_segment(number: u64) -> bool {
    number >= FIRST_NUMBER
}

#[derive(PartialEq)]
enum Room {
    Roomy,
    Full,
    Over,
}

struct Keeper<'a> {
    owner: &'a Owner,
    hot: &'a Hot,
    /// After a recovery, an address may come to name another block.
    generation: u64,
    last_shelf: u32,
    open: Option<u32>,
    /// It counts among the stores that share the core's memory for entries.
    counted: bool,
}

impl Drop for Keeper<'_> {
    fn drop(&mut self) {
        self.count_in(false);
    }
}

pub async fn keep(owner: Rc<Owner>, generation: u64) {
    let hot = owner.hot();
    let mut keeper = Keeper { owner: &owner, hot, generation, last_shelf: 0, open: None, counted: false };
    loop {
        if hot.enabled.get() {
            let _ = timeout(TICK, hot.wake.notified()).await;
        } else {
            hot.wake.notified().await;
        }
        keeper.count_in(hot.enabled.get());
        keeper.take_over().await;
        keeper.follow_key().await;
        while keeper.room() == Room::Over && keeper.evict().await {}
        hot.roomy.set(keeper.room() == Room::Roomy);
        if keeper.write_pending().await.is_err() {
            keeper.open = None;
            hot.pending.take();
            sleep(TICK).await;
        }
    }
}

impl Keeper<'_> {
    fn count_in(&mut self, counted: bool) {
        let stores = &self.owner.resources.hot_stores;
        stores.set(
            stores.get() + u64::from(counted) - u64::from(std::mem::replace(&mut self.counted, counted)),
        );
        // As many as the cache has blocks, so that a scan of more is forgotten before it comes again.
        let flash_blocks = self.owner.shape.get().form(Tier::Cache).nominal_bytes as usize / 2 / BLOCK_BYTES;
        let ghosts =
            flash_blocks.min(self.owner.resources.hot_entries()).max(LEAST_GHOSTS).next_power_of_two();
        self.hot.ghosts.borrow_mut().resize(if counted { ghosts } else { 0 }, 0);
    }

    fn segment_cells(&self) -> u32 {
        (self.owner.shape.get().segment_bytes / 2 / CELL_BYTES as u64) as u32
    }

    fn batch_blocks(&self) -> usize {
        (self.segment_cells() as usize / 4).min(BATCH_CELLS - 1)
    }

    fn room(&self) -> Room {
        let (shape, entries) = (self.owner.shape.get(), self.hot.entries.borrow().len());
        let (flash, most) = (shape.form(Tier::Cache), self.owner.resources.hot_entries());
        let free =
            self.owner.pool().room_bytes(Tier::Cache, Reserve::Write) as f64 / flash.nominal_bytes as f64;
        let is_fair = self.hot.usage().flash_bytes <= flash.nominal_bytes / 2 / shape.stores.max(1);
        let (grow, shrink) = if is_fair { FAIR_FREE_SHARES } else { FREE_SHARES };
        // Most of what it holds must then have been deleted.
        let is_stale = entries as u64 > 2 * self.owner.view().tree.live_blocks();
        if !shape.caches || !flash.open || free < shrink || entries > most || is_stale {
            Room::Over
        } else if free < grow || entries + self.segment_cells() as usize > most {
            Room::Full
        } else {
            Room::Roomy
        }
    }

    fn salt(&self, layout: &Layout) -> u64 {
        mix(self.owner.media.segment_salt(layout), self.generation)
    }

    fn shelve(&mut self, layout: Layout) -> u32 {
        self.last_shelf += 1;
        let shelf = Shelf { layout: Rc::new(layout), addresses: Vec::new(), length_bytes: 0 };
        self.hot.shelves.borrow_mut().insert(self.last_shelf, shelf);
        self.last_shelf
    }

    /// Notes a batch whose list is in `slot`.
    fn enter(&self, shelf: u32, slot: u32, addresses: &[Address]) {
        let (mut entries, mut shelves) = (self.hot.entries.borrow_mut(), self.hot.shelves.borrow_mut());
        for (address, slot) in addresses.iter().zip(slot + 1..) {
            entries.insert(*address, Entry { shelf, slot: slot as u16, hit: false });
        }
        let shelf = shelves.get_mut(&shelf).expect("only this task evicts");
        shelf.addresses.extend(addresses);
        shelf.length_bytes = cell::length_to(slot + 1 + addresses.len() as u32);
    }

    async fn take_over(&mut self) {
        let mut found = self.hot.found.take();
        found.sort_by_key(|layout| (layout.epoch, layout.number));
        for layout in found {
            if self
                .hot
                .shelves
                .borrow()
                .values()
                .any(|shelf| Layout { key: None, ..Layout::clone(&shelf.layout) } == layout)
            {
                continue;
            }
            let key = self.read_list(&layout, 0).await.and_then(|(key, _)| key);
            let (shelf, mut slot) = (self.shelve(Layout { key, ..layout.clone() }), 0);
            while self.room() != Room::Over
                && let Some((_, addresses)) = self.read_list(&layout, slot).await
            {
                self.enter(shelf, slot, &addresses);
                slot = cell::slot_from(cell::length_to(slot + 1 + addresses.len() as u32));
            }
            if slot == 0 {
                self.remove(shelf).await;
            }
        }
    }

    async fn read_list(&self, layout: &Layout, slot: u32) -> Option<(Option<KeyName>, Vec<Address>)> {
        let cell =
            self.owner.pool().read(layout, layout.places[0], cell::offset_of(slot), CELL_BYTES).await.ok()?;
        let list = Coder::plain(self.salt(layout)).open(&cell, 0, Wanted::at(layout.number, slot)).ok()?;
        let mut words = list[cell::HEADER_BYTES..].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let key = Some(KeyName { id: words.next()?, salt: words.next()? }).filter(|key| key.id != 0);
        Some((key, words.map(Address).take_while(|address| !address.is_hole()).collect()))
    }

    /// Once a tenant is encrypted, no plain copy of its blocks may stay.
    async fn follow_key(&mut self) {
        let is_plain = |(number, shelf): (&u32, &Shelf)| shelf.layout.key.is_none().then_some(*number);
        let plain: Vec<_> = self.hot.shelves.borrow().iter().filter_map(is_plain).collect();
        for number in plain.into_iter().filter(|_| self.owner.terms.get().key.is_some()) {
            self.remove(number).await;
        }
        self.open.take_if(|open| !self.owner.has_key(&self.hot.shelves.borrow()[open].layout));
    }

    async fn remove(&mut self, number: u32) {
        let Some(shelf) = self.hot.shelves.borrow_mut().remove(&number) else { return };
        shelf.addresses.iter().for_each(|address| self.hot.forget(*address, number));
        self.open.take_if(|open| *open == number);
        // The sweep brings back one that is left.
        let _ = self.owner.pool().delete(self.owner.epoch, vec![Layout::clone(&shelf.layout)]).await;
    }

    fn oldest(&self) -> Option<u32> {
        self.hot.shelves.borrow().keys().next().copied()
    }

    async fn evict(&mut self) -> bool {
        let Some(oldest) = self.oldest() else { return false };
        self.remove(oldest).await;
        true
    }

    async fn write_pending(&mut self) -> Result<(), PoolError> {
        while !self.hot.pending.borrow().is_empty() {
            let copy = |(address, block): (&Address, &Bytes)| (*address, block.clone());
            let batch: Vec<_> =
                self.hot.pending.borrow().iter().take(self.batch_blocks()).map(copy).collect();
            if !self.fits(batch.len()) {
                self.begin_segment().await?;
            }
            self.append(&batch).await?;
            batch.iter().for_each(|(address, _)| drop(self.hot.pending.borrow_mut().remove(address)));
            if batch.len() < self.batch_blocks() {
                break;
            }
        }
        Ok(())
    }

    fn fits(&self, blocks: usize) -> bool {
        let length_bytes = |open| self.hot.shelves.borrow()[&open].length_bytes;
        self.open
            .is_some_and(|open| cell::slot_from(length_bytes(open)) + blocks as u32 <= self.segment_cells())
    }

    async fn begin_segment(&mut self) -> Result<(), PoolError> {
        let (owner, hot) = (self.owner, self.hot);
        if let Some(open) = self.open.take() {
            let seal = |shelf: &Shelf| owner.pool().seal(owner.epoch, &shelf.layout, shelf.length_bytes);
            let sealed = seal(&hot.shelves.borrow()[&open]);
            sealed.await;
        }
        let room = self.room();
        hot.roomy.set(room == Room::Roomy);
        let victim = match room {
            Room::Roomy => None,
            Room::Full => Some(self.oldest().ok_or(PoolError::NoSpace)?),
            Room::Over => return Err(PoolError::NoSpace),
        };
        // The number is spent even if the segment is not made.
        self.last_shelf += 1;
        let layout = owner.create(FIRST_NUMBER + u64::from(self.last_shelf), Tier::Cache, 0).await?;
        self.open = Some(self.shelve(layout));
        let Some(victim) = victim else { return Ok(()) };

        let mut spared = hot.shelves.borrow()[&victim].addresses.clone();
        spared.retain(|address| {
            hot.entries.borrow().get(address).is_some_and(|entry| entry.shelf == victim && entry.hit)
        });
        for addresses in spared.chunks(self.batch_blocks()) {
            if self.fits(addresses.len()) {
                let read =
                    async |address: &Address| Some((*address, hot.read_flash(&owner.media, *address).await?));
                self.append(
                    &join_all(addresses.iter().map(read)).await.into_iter().flatten().collect::<Vec<_>>(),
                )
                .await?;
            }
        }
        self.remove(victim).await;
        Ok(())
    }

    /// The open segment may end a batch past its usual length.
    async fn append(&mut self, batch: &[(Address, Bytes)]) -> Result<(), PoolError> {
        let open = self.open.expect("a segment has been begun");
        let (layout, start_bytes) = {
            let shelf = &self.hot.shelves.borrow()[&open];
            (shelf.layout.clone(), shelf.length_bytes)
        };
        let (slot, addresses): (_, Vec<_>) =
            (cell::slot_from(start_bytes), batch.iter().map(|(address, _)| *address).collect());
        let mut buffer =
            Buffer::with_capacity((cell::length_to(slot + 1 + batch.len() as u32) - start_bytes) as usize);
        buffer.pad_to((cell::offset_of(slot) - start_bytes) as usize);
        let (key, media) = (layout.key.unwrap_or_default(), &self.owner.media);
        let words = [key.id, key.salt].into_iter().chain(addresses.iter().map(|address| address.0));
        let list: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        Coder::plain(self.salt(&layout)).push(&mut buffer, Wanted::at(layout.number, slot), &list);
        let coder = media.coder(&layout, media.salt).map_err(|_| PoolError::Down)?;
        for ((address, block), slot) in batch.iter().zip(slot + 1..) {
            coder.push(&mut buffer, Wanted { slot, address: *address }, block);
        }
        buffer.pad_to_sector();
        self.owner.pool().append(&layout, start_bytes, buffer.freeze()).await?;
        self.enter(open, slot, &addresses);
        Ok(())
    }
}
