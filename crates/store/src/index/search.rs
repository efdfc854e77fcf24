//! Finds the addresses of a range of keys: in the layers, then the runs, then a clone's parent.

use super::{Entry, Run};
use crate::catalog::{Dataset, Moment};
use crate::key::{Address, Key};
use crate::view::Reader;
use smallvec::{SmallVec, smallvec};
use std::ops::Range;
use varve_io::Result;

/// Consecutive blocks of a range that was asked for.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// In blocks from the range's start.
    pub offset: u64,
    pub blocks: u64,
    pub address: Address,
    pub generation: u64,
}

type Gaps = SmallVec<[Range<u64>; 2]>;

struct Search {
    /// The range's start, in the dataset that is being searched.
    base: Key,
    found: SmallVec<[Piece; 2]>,
    /// What the present layer or run has left for older ones.
    gaps: Gaps,
    /// What is left of the gap that is being searched.
    rest: Range<Key>,
}

impl Search {
    fn enter(&mut self, gap: Range<u64>) {
        self.rest = self.base.plus(gap.start)..self.base.plus(gap.end);
    }

    fn skip_to(&mut self, key: Key) {
        let key = key.min(self.rest.end);
        if key > self.rest.start {
            self.gaps.push(self.rest.start.since(self.base)..key.since(self.base));
            self.rest.start = key;
        }
    }

    /// Returns whether any of the gap is left.
    fn take(&mut self, entry: Entry) -> bool {
        let entry = entry.clip(self.rest.start, self.rest.end);
        self.skip_to(entry.key);
        self.found.push(Piece {
            offset: entry.key.since(self.base),
            blocks: entry.blocks,
            address: entry.address,
            generation: entry.generation,
        });
        self.rest.start = entry.end();
        !self.rest.is_empty()
    }
}

impl Reader<'_> {
    /// The pieces that tile the range, in order, or `None` if there are more than `most`.
    ///
    /// The view must be the present one when this is first polled: its newest layer is read at
    /// once, as later writes to it may lie in segments that the view does not know.
    pub async fn search(
        &self,
        key: Key,
        blocks: u64,
        moment: Moment,
        most: usize,
    ) -> Result<Option<SmallVec<[Piece; 2]>>> {
        let mut search = Search { base: key, found: smallvec![], gaps: smallvec![0..blocks], rest: key..key };
        for (dataset, moment) in self.view.catalog.lineage(key.dataset(), moment) {
            search.base = key.within(dataset.id());
            for layer in self.view.layers.iter().rev().filter(|layer| dataset.sees(moment, layer.generation))
            {
                for gap in std::mem::take(&mut search.gaps) {
                    search.enter(gap);
                    layer.scan(search.rest.clone(), |entry| search.take(entry));
                    search.skip_to(Key::END);
                }
            }
            for run in self.view.tree.runs.iter().rev() {
                for gap in std::mem::take(&mut search.gaps) {
                    search.enter(gap);
                    search.skip_to(run.floor);
                    self.search_run(run, dataset, moment, &mut search, most).await?;
                    search.skip_to(Key::END);
                }
            }
            if search.found.len() > most {
                return Ok(None);
            }
        }
        let hole = |gap: Range<u64>| Piece {
            offset: gap.start,
            blocks: gap.end - gap.start,
            address: Address::HOLE,
            generation: 0,
        };
        search.found.extend(search.gaps.into_iter().map(hole));
        search.found.sort_unstable_by_key(|piece| piece.offset);
        Ok(Some(search.found))
    }

    async fn search_run(
        &self,
        run: &Run,
        dataset: &Dataset,
        moment: Moment,
        search: &mut Search,
        most: usize,
    ) -> Result<()> {
        for section in run.from(search.rest.start) {
            if search.rest.is_empty() || section.start >= search.rest.end {
                break;
            }
            let directory = self.page(section.blob, section.directory()).await?;
            for leaf in directory.seek(search.rest.start)..directory.len() {
                if search.found.len() > most {
                    return Ok(());
                }
                let page = self.page(section.blob, leaf as u32).await?;
                for entry in (page.seek(search.rest.start)..page.len()).map(|row| page.get(row)) {
                    let visible = entry.end() > search.rest.start && dataset.sees(moment, entry.generation);
                    if entry.key >= search.rest.end || (visible && !search.take(entry)) {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }
}
