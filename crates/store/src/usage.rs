//! Works out where a dataset's space goes, and what deleting a snapshot would free. It reads the
//! dataset's part of the index, and changes nothing.

use crate::catalog::{Action, Catalog, Change, Moment};
use crate::index::{Entry, Merge};
use crate::key::{BLOCK_BYTES, DatasetId, Key};
use crate::store::Store;
use crate::table::{Birth, chunk_of};
use crate::tree::Segment;
use crate::upkeep::Cursor;
use crate::view::Reader;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::collections::btree_map;
use std::rc::Rc;
use std::time::Duration;
use varve_io::{Result, breathe};

const STEP_ENTRIES: usize = 1024;
const CHECKPOINT_TIME: Duration = Duration::from_secs(5);

/// Each of these is what is left of the one before it. A shared block is divided among its users.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub logical_bytes: u64,
    pub deduplicated_bytes: u64,
    pub compressed_bytes: u64,
    /// With copies or parity.
    pub raw_bytes: u64,
}

impl std::ops::AddAssign for Space {
    fn add_assign(&mut self, other: Self) {
        self.logical_bytes += other.logical_bytes;
        self.deduplicated_bytes += other.deduplicated_bytes;
        self.compressed_bytes += other.compressed_bytes;
        self.raw_bytes += other.raw_bytes;
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// The data that it shows now, and how much of that is its origin's.
    pub present_bytes: u64,
    pub inherited_bytes: u64,
    /// What it holds itself, with its snapshots.
    pub own: Space,
}

/// The three last fields of [`Space`], in blocks.
#[derive(Default)]
struct Shares([f64; 3]);

impl Shares {
    fn add(&mut self, blocks: f64, home: &Segment) {
        let (cells, layout) = (blocks * home.cells_per_block(), &home.layout);
        let width = layout.places.len() as f64 / f64::from(layout.code().map_or(1, |code| code.data_shards));
        self.0 = [self.0[0] + blocks, self.0[1] + cells, self.0[2] + cells * width];
    }

    fn space(self, logical_blocks: u64) -> Space {
        let [deduplicated_bytes, compressed_bytes, raw_bytes] =
            self.0.map(|blocks| (blocks * BLOCK_BYTES as f64).round() as u64);
        Space {
            logical_bytes: logical_blocks * BLOCK_BYTES as u64,
            deduplicated_bytes,
            compressed_bytes,
            raw_bytes,
        }
    }
}

impl Reader<'_> {
    /// Shows `visit` the dataset's entries of data that a full merge under `catalog` would keep, or else drop.
    async fn rehearse(
        &self,
        dataset: DatasetId,
        catalog: Rc<Catalog>,
        kept: bool,
        mut visit: impl AsyncFnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let keys = Key::all_of(dataset);
        let mut cursors: Vec<_> =
            self.view.tree.runs.iter().rev().map(|run| Cursor::at(run, keys.start)).collect();
        let mut merge = Merge::new(cursors.len(), catalog, true, kept, (usize::MAX, 1));
        while merge.position < keys.end {
            for (cursor, source) in cursors.iter_mut().zip(&mut merge.sources) {
                while source.is_hungry() {
                    cursor.feed(self, source).await?;
                }
            }
            merge.advance(STEP_ENTRIES);
            for entry in merge.take_output().data.into_iter().filter(|entry| entry.key < keys.end) {
                visit(entry).await?;
            }
            breathe().await;
        }
        Ok(())
    }

    async fn held_by(&self, dataset: DatasetId) -> Result<Space> {
        let (mut shares, mut blocks) = (Shares::default(), 0);
        let weigh = async |entry: Entry| {
            let (born, slot) = (entry.address.segment(), entry.address.slot());
            blocks += entry.blocks;
            if let Some(birth) = self.chunk(chunk_of(born)).await?.0.get(&born) {
                shares.add(
                    birth.share(slot..slot + entry.blocks as u32),
                    &self.view.tree.segments[&birth.home],
                );
            }
            Ok(())
        };
        self.rehearse(dataset, self.view.catalog.clone(), true, weigh).await?;
        Ok(shares.space(blocks))
    }

    async fn freed_under(&self, dataset: DatasetId, catalog: Rc<Catalog>) -> Result<Space> {
        let (mut births, mut shares, mut blocks) = (BTreeMap::<u64, Birth>::new(), Shares::default(), 0);
        let release = async |entry: Entry| {
            let (born, slot) = (entry.address.segment(), entry.address.slot());
            blocks += entry.blocks;
            let chunk = self.chunk(chunk_of(born)).await?;
            let Some(stored) = chunk.0.get(&born) else { return Ok(()) };
            let slots = slot..slot + entry.blocks as u32;
            let dead = match births.entry(born) {
                btree_map::Entry::Vacant(_) if !stored.has_extras() => slots.len() as u32,
                birth => birth.or_insert_with(|| stored.clone()).release(slots),
            };
            shares.add(dead.into(), &self.view.tree.segments[&stored.home]);
            Ok(())
        };
        self.rehearse(dataset, catalog, false, release).await?;
        Ok(shares.space(blocks))
    }
}

impl Store {
    async fn flushed(&self) -> Result<Reader<'_>> {
        if !self.0.view().layers.is_empty() {
            self.checkpoint(CHECKPOINT_TIME).await;
        }
        self.check().map(|()| self.0.reader())
    }

    pub async fn usage(&self, id: DatasetId) -> Result<Usage> {
        let mut usage = Usage { own: self.flushed().await?.held_by(id).await?, ..Usage::default() };
        let inherited = self.catalog().get(id).and_then(|dataset| Some(dataset.parent?.generation));
        let (keys, mut span) = (Key::all_of(id), u64::MAX);
        let mut key = keys.start;
        while let Some(start) = self.0.reader().first_entry(key).await? {
            let covered = (keys.end.0 - start.0).min(span.into()) as u64;
            let Some(pieces) = self.0.reader().search(start, covered, Moment::NOW, STEP_ENTRIES).await?
            else {
                span = (covered / 16).max(STEP_ENTRIES as u64);
                continue;
            };
            for piece in pieces.iter().filter(|piece| !piece.address.is_hole()) {
                let bytes = piece.blocks * BLOCK_BYTES as u64;
                usage.present_bytes += bytes;
                usage.inherited_bytes += if Some(piece.generation) <= inherited { bytes } else { 0 };
            }
            (key, span) = (start.plus(covered), covered.saturating_mul(2));
            breathe().await;
        }
        self.check().map(|()| usage)
    }

    /// What deleted datasets still hold for their clones.
    pub async fn left_for_clones(&self) -> Result<Space> {
        let (reader, mut space) = (self.flushed().await?, Space::default());
        for dataset in reader.view.catalog.datasets.values().filter(|dataset| dataset.deleted) {
            space += reader.held_by(dataset.id()).await?;
        }
        Ok(space)
    }

    /// What only the snapshot of this generation holds.
    pub async fn freed_with_snapshot(&self, dataset: DatasetId, generation: u64) -> Result<Space> {
        let reader = self.flushed().await?;
        let mut without = Catalog::clone(&reader.view.catalog);
        without.apply(&Change { dataset: dataset.0, action: Some(Action::DropSnapshot(generation)) });
        let anyway = reader.freed_under(dataset, reader.view.catalog.clone()).await?;
        let all = reader.freed_under(dataset, Rc::new(without)).await?;
        let less = |field: fn(&Space) -> u64| field(&all).saturating_sub(field(&anyway));
        Ok(Space {
            logical_bytes: less(|space| space.logical_bytes),
            deduplicated_bytes: less(|space| space.deduplicated_bytes),
            compressed_bytes: less(|space| space.compressed_bytes),
            raw_bytes: less(|space| space.raw_bytes),
        })
    }
}
