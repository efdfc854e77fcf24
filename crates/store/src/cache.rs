//! A cache that a core's stores share: one of index pages, rows and table chunks, and one of hot blocks.
//!
//! Stored pages never change, so nothing here is ever stale. Eviction is by second chance.

use crate::groups::{Group, Groups};
use crate::index::Page;
use crate::key::{Address, BLOCK_BYTES};
use crate::rows::Leaf;
use crate::table::Chunk;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use varve_io::sabotage::{Fault, broken};

/// What the map, the queue and the allocator spend on each item.
const OVERHEAD_BYTES: usize = 256;

/// One opening of a store, and an address in it.
type Name = (u64, Address);

#[derive(Clone)]
pub enum Item {
    Page(Rc<Page>),
    Leaf(Rc<Leaf>),
    Chunk(Rc<Chunk>),
    Groups(Rc<Groups>),
    /// One block, or all those of a compressed group.
    Block(bytes::Bytes),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CacheUsage {
    pub bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

struct Slot {
    item: Item,
    bytes: u32,
    used: bool,
}

#[derive(Default)]
struct Contents {
    slots: FxHashMap<Name, Slot>,
    /// Oldest first. May name items that are gone.
    queue: VecDeque<Name>,
    usage: CacheUsage,
}

pub struct Cache {
    pub capacity_bytes: u64,
    contents: RefCell<Contents>,
}

impl Cache {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes, contents: RefCell::default() }
    }

    pub fn usage(&self) -> CacheUsage {
        self.contents.borrow().usage
    }

    pub fn contains(&self, name: Name) -> bool {
        self.contents.borrow().slots.contains_key(&name)
    }

    pub fn get(&self, name: Name) -> Option<Item> {
        let Contents { slots, usage, .. } = &mut *self.contents.borrow_mut();
        let Some(slot) = slots.get_mut(&name) else {
            usage.misses += 1;
            return None;
        };
        usage.hits += 1;
        slot.used = true;
        Some(slot.item.clone())
    }

    pub fn put(&self, name: Name, item: Item) {
        let Contents { slots, queue, usage } = &mut *self.contents.borrow_mut();
        if slots.contains_key(&name) {
            return;
        }
        let bytes = match &item {
            Item::Page(_) => BLOCK_BYTES + OVERHEAD_BYTES,
            Item::Block(bytes) => bytes.len() + OVERHEAD_BYTES,
            Item::Groups(list) => list.groups.capacity() * size_of::<Group>() + OVERHEAD_BYTES,
            Item::Leaf(leaf) => leaf.memory_bytes() + OVERHEAD_BYTES,
            Item::Chunk(chunk) => chunk.memory_bytes() + OVERHEAD_BYTES,
        };
        slots.insert(name, Slot { item, bytes: bytes as u32, used: false });
        queue.push_back(name);
        usage.bytes += bytes as u64;
        while usage.bytes > self.capacity_bytes && !broken(Fault::UnboundedCache) {
            let oldest = queue.pop_front().expect("every item is queued");
            if slots.get_mut(&oldest).is_some_and(|slot| std::mem::take(&mut slot.used)) {
                queue.push_back(oldest);
            } else {
                usage.bytes -= slots.remove(&oldest).map_or(0, |slot| u64::from(slot.bytes));
            }
        }
        if queue.len() > 2 * slots.len() + 1024 {
            queue.retain(|name| slots.contains_key(name));
        }
    }

    pub fn take(&self, name: Name) -> Option<Item> {
        let Contents { slots, usage, .. } = &mut *self.contents.borrow_mut();
        let slot = slots.remove(&name)?;
        usage.bytes -= u64::from(slot.bytes);
        Some(slot.item)
    }
}
