//! Changes which blocks are alive, in the address table and in the counts that follow from it.
//!
//! Invariant: a block comes alive once, when a flush puts the first entry that names it in a run,
//! and dies once, when a merge drops the last. The table counts them, atomically with a root.
//!
//! A merge of blocks that were written at random may touch every chunk of the table. So what one
//! step cannot enter there is stored with the tree as lists, which later steps enter one by one.

use super::Upkeep;
use crate::cache::Item;
use crate::index::Entry;
use crate::key::{Address, DatasetId};
use crate::table::{Birth, Chunk, chunk_of};
use crate::tree::Tree;
use prost::Message;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_io::{Result, breathe, error};

/// Rewriting a chunk costs about as much as merging this many entries.
const CHUNK_ENTRIES: usize = 4096;
/// Copies can name the blocks of one chunk any number of times. This many are counted between breaths.
const BREATH_BLOCKS: u32 = 1 << 18;

/// Runs of addresses, by the chunk that they belong to.
type ByChunk = BTreeMap<u64, Vec<(Address, u32)>>;

/// A list of [`Tree::dropped`].
#[derive(Clone, PartialEq, prost::Message)]
struct Dropped {
    #[prost(uint64, repeated, tag = "1")]
    addresses: Vec<u64>,
    #[prost(uint32, repeated, tag = "2")]
    blocks: Vec<u32>,
}

fn file(by_chunk: &mut ByChunk, address: Address, blocks: u32) {
    by_chunk.entry(chunk_of(address.segment())).or_default().push((address, blocks));
}

fn step(count: u64, by: u64, alive: bool) -> u64 {
    if alive { count + by } else { count.checked_sub(by).expect("counts agree") }
}

#[derive(Default)]
pub struct Tally {
    by_chunk: ByChunk,
    by_dataset: BTreeMap<DatasetId, u64>,
}

impl Tally {
    pub fn extend(&mut self, entries: &[Entry]) {
        for entry in entries.iter().filter(|entry| entry.address.is_stored()) {
            file(&mut self.by_chunk, entry.address, entry.blocks as u32);
            *self.by_dataset.entry(entry.key.dataset()).or_default() += entry.blocks;
        }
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
        for (dataset, blocks) in tally.by_dataset {
            let count = step(draft.blocks.remove(&dataset).unwrap_or(0), blocks, alive);
            draft.blocks.extend((count > 0).then_some((dataset, count)));
        }
        let mut by_chunk = tally.by_chunk;
        let most = (self.owner.resources.tuning.merge_stacks / CHUNK_ENTRIES).max(1);
        while !alive && by_chunk.len() > most {
            let chunks = std::iter::from_fn(|| by_chunk.pop_last()).take(most);
            let runs = chunks.flat_map(|(_, runs)| runs).map(|(address, blocks)| (address.0, blocks));
            let (addresses, blocks) = runs.unzip();
            let list = self.meta.put_bytes(draft, &Dropped { addresses, blocks }.encode_to_vec()).await?;
            draft.dropped.push(list);
            breathe().await;
        }
        self.enter(draft, by_chunk, alive).await
    }

    /// Enters the last list of dropped blocks in the table.
    pub(super) async fn bury(&mut self) -> Result<()> {
        let mut draft = self.draft();
        let Some(list) = draft.dropped.pop() else { return Ok(()) };
        let Dropped { addresses, blocks } = Dropped::decode(&self.owner.reader().blob(list).await?[..])
            .map_err(|cause| error!(Damaged, "a list of dropped blocks is malformed: {cause}"))?;
        let mut by_chunk = ByChunk::new();
        for (address, blocks) in addresses.into_iter().zip(blocks) {
            file(&mut by_chunk, Address(address), blocks);
        }
        let chunks = by_chunk.keys().filter_map(|number| draft.chunks.get(number));
        let work_bytes = chunks.map(|blob| u64::from(blob.bytes)).sum();
        self.enter(&mut draft, by_chunk, false).await?;
        self.install(draft, work_bytes, 0).await
    }

    async fn enter(&mut self, draft: &mut Tree, by_chunk: ByChunk, alive: bool) -> Result<()> {
        let (view, mut unrested_blocks) = (self.owner.view(), 0);
        for (number, runs) in by_chunk {
            let mut chunk = self.chunk_to_change(number).await?;
            let mut by_home = BTreeMap::new();
            for some in runs.chunks(2048) {
                for &(address, blocks) in some {
                    let birth =
                        chunk.0.entry(address.segment()).or_insert_with(|| Birth::new(address.segment()));
                    let slots = address.slot()..address.slot() + blocks;
                    let changed = if alive { birth.hold(slots) } else { birth.release(slots) };
                    let may_be_new = || view.journal.contains_key(&address.segment());
                    assert!(!alive || changed == 0 || may_be_new(), "a dead block stays dead");
                    *by_home.entry(birth.home).or_insert(0) += u64::from(changed);
                    draft.extra_references = step(draft.extra_references, (blocks - changed).into(), alive);
                    unrested_blocks += blocks;
                    if unrested_blocks >= BREATH_BLOCKS {
                        unrested_blocks = 0;
                        breathe().await;
                    }
                }
                breathe().await;
            }
            for (home, blocks) in by_home {
                let segment = draft.segment_mut(home);
                segment.live_cells = step(segment.live_cells.into(), blocks, alive) as u32;
            }
            chunk.0.retain(|_, birth| birth.alive.count() > 0);
            self.put_chunk(draft, number, chunk).await?;
        }
        Ok(())
    }
}
