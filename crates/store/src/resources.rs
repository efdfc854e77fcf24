//! What the stores of one core share, so that together they stay within its memory.

use crate::cache::{Cache, CacheUsage};
use std::cell::Cell;
use std::sync::Arc;
use tokio::sync::Semaphore;
use varve_vault::Keyring;

/// What an entry of a layer costs, with its share of a half-empty tree node.
pub const LAYER_ENTRY_BYTES: u64 = 80;
/// What it costs to know where a block is cached on flash.
const HOT_ENTRY_BYTES: u64 = 48;
/// Each step of upkeep holds some megabytes of buffers.
const STEPS_AT_ONCE: usize = 2;

/// Sizes that the simulator shrinks, so that a little data makes a deep index.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The most entries in a store's layers before they are flushed.
    pub layer_entries: usize,
    pub page_rows: usize,
    pub section_leaves: usize,
    /// How many entries one step of a merge takes.
    pub merge_stacks: usize,
    /// Data that has not been written for this long is compressed harder.
    pub cold_seconds: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            layer_entries: 1 << 16,
            page_rows: usize::MAX,
            section_leaves: 64,
            merge_stacks: 1 << 19,
            cold_seconds: 86_400,
        }
    }
}

pub struct Resources {
    /// A store whose manifest has this size takes no more writes. It must stay one blob, which a
    /// segment has slots for up to 240 MiB.
    pub manifest_bytes: u32,
    /// The wall clock. It decides when data changes tiers or expires, and never an order of events.
    pub unix_seconds: Box<dyn Fn() -> u64>,
    /// The node's.
    pub keyring: Arc<Keyring>,
    pub(crate) tuning: Tuning,
    pub(crate) cache: Cache,
    /// Hot blocks of slow tiers.
    pub(crate) blocks: Cache,
    pub(crate) steps: Arc<Semaphore>,
    /// Moves to and from the cold tier wait apart, as they may take long.
    pub(crate) errands: Semaphore,
    pub(crate) stores: Cell<u64>,
    /// Those that cache on flash.
    pub(crate) hot_stores: Cell<u64>,
    /// Those that keep fingerprints.
    pub(crate) deduping_stores: Cell<u64>,
    openings: Cell<u64>,
    layer_bytes: u64,
}

impl Resources {
    pub fn new(cache_bytes: u64, layer_bytes: u64, tuning: Tuning) -> Self {
        let (cache, steps) = (Cache::new(cache_bytes), Arc::new(Semaphore::new(STEPS_AT_ONCE)));
        Self {
            manifest_bytes: 128 << 20,
            unix_seconds: Box::new(|| 0),
            keyring: Arc::default(),
            deduping_stores: Cell::new(0),
            blocks: Cache::new(layer_bytes / 2),
            errands: Semaphore::new(1),
            tuning,
            cache,
            steps,
            stores: Cell::new(0),
            hot_stores: Cell::new(0),
            openings: Cell::new(0),
            layer_bytes,
        }
    }

    pub fn cache_usage(&self) -> CacheUsage {
        self.cache.usage()
    }

    pub(crate) fn next_opening(&self) -> u64 {
        self.openings.replace(self.openings.get() + 1)
    }

    /// How many blocks a store may cache on flash.
    pub(crate) fn hot_entries(&self) -> usize {
        (self.layer_bytes / (2 * HOT_ENTRY_BYTES * self.hot_stores.get().max(1))) as usize
    }

    /// How many fingerprints a store may keep.
    pub(crate) fn print_entries(&self) -> usize {
        (self.layer_bytes / (2 * crate::journal::PRINT_BYTES * self.deduping_stores.get().max(1))).max(64)
            as usize
    }

    /// A store flushes at this many entries, and holds writes back at twice as many.
    pub(crate) fn layer_entries(&self) -> usize {
        let share = self.layer_bytes / (2 * LAYER_ENTRY_BYTES * self.stores.get().max(1));
        (share as usize).max(256).min(self.tuning.layer_entries)
    }
}
