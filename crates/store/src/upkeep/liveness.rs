//! Changes which blocks are alive, in the address table and in the counts that follow from it.
//!
//! Invariant: a block comes alive once, when a flush puts it in a run, and dies once, when a merge
//! drops it. Both are atomic with a root.

use super::Upkeep;
use crate::cache::Item;
use crate::index::Entry;
use crate::key::{Address, DatasetId};
use crate::table::{Birth, Chunk, chunk_of};
use crate::tree::Tree;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_io::{Result, breathe};

/// Runs of addresses, sorted into the chunks that they belong to.
#[derive(Default)]
pub struct Tally {
    by_chunk: BTreeMap<u64, Vec<(Address, u32)>>,
    by_dataset: BTreeMap<DatasetId, u64>,
    pub runs: usize,
}

impl Tally {
    pub fn extend(&mut self, entries: &[Entry]) {
        for entry in entries {
            self.by_chunk
                .entry(chunk_of(entry.address.segment()))
                .or_default()
                .push((entry.address, entry.blocks as u32));
            *self.by_dataset.entry(entry.key.dataset()).or_default() += entry.blocks;
        }
        self.runs += entries.len();
    }
}

impl Upkeep {
    /// Each step changes a chunk at most once, as this reads it from the installed tree.
    pub(super) async fn chunk_to_change(&self, number: u64) -> Result<Chunk> {
        Ok(Chunk::clone(&*self.owner.reader().chunk(number).await?))
    }

    pub(super) async fn put_chunk(&mut self, draft: &mut Tree, number: u64, chunk: Chunk) -> Result<()> {
        if let Some(old) = draft.chunks.remove(&number) {
            self.meta.uncache(old);
        }
        if !chunk.0.is_empty() {
            let blob = self.meta.put_bytes(draft, &chunk.encode()).await?;
            draft.chunks.insert(number, blob);
            self.meta.cache(blob, 0, Item::Chunk(Rc::new(chunk)));
        }
        breathe().await;
        Ok(())
    }

    pub(super) async fn set_alive(&mut self, draft: &mut Tree, tally: Tally, alive: bool) -> Result<()> {
        let step = |count: u64, by: u64| {
            if alive { count + by } else { count.checked_sub(by).expect("counts agree") }
        };
        for (dataset, blocks) in tally.by_dataset {
            let count = step(draft.blocks.remove(&dataset).unwrap_or(0), blocks);
            draft.blocks.extend((count > 0).then_some((dataset, count)));
        }
        for (number, runs) in tally.by_chunk {
            let mut chunk = self.chunk_to_change(number).await?;
            let mut by_home = BTreeMap::new();
            for some in runs.chunks(2048) {
                for &(address, blocks) in some {
                    let birth =
                        chunk.0.entry(address.segment()).or_insert_with(|| Birth::new(address.segment()));
                    for slot in address.slot()..address.slot() + blocks {
                        assert!(birth.alive.set(slot, alive), "a block is born once and dies once");
                    }
                    *by_home.entry(birth.home).or_insert(0) += u64::from(blocks);
                }
                breathe().await;
            }
            for (home, blocks) in by_home {
                let segment = draft.segment_mut(home);
                segment.live_cells = step(segment.live_cells.into(), blocks) as u32;
            }
            chunk.0.retain(|_, birth| birth.alive.count() > 0);
            self.put_chunk(draft, number, chunk).await?;
        }
        Ok(())
    }
}
