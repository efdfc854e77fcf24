//! Finds rows: in the layers, then the runs, then a clone's parent.
//!
//! Invariant: the layers are read before anything is awaited, so an answer is exact for one moment.

use super::{DATASET_BYTES, Leaf, Row, Run, Section, full_key, just_after};
use crate::cache::Item;
use crate::catalog::{Dataset, Moment};
use crate::key::{BLOCK_BYTES, DatasetId};
use crate::store::Store;
use crate::tree::Blob;
use crate::view::Reader;
use bytes::Bytes;
use std::ops::Range;
use std::rc::Rc;
use varve_io::Result;

/// A scan stops once it has found this much, or has passed over this many versions.
const SCAN_BYTES: usize = 1 << 20;
const SCAN_VERSIONS: usize = 8192;

/// The first rows of a range.
#[derive(Debug, Default)]
pub struct Scanned {
    /// Keys and values.
    pub rows: Vec<(Bytes, Bytes)>,
    /// Where to go on, unless the range is done.
    pub next: Option<Vec<u8>>,
}

/// A place in one run.
struct Cursor<'a> {
    /// The first is the one that it is in.
    sections: &'a [Section],
    directory: Rc<Leaf>,
    leaf: Rc<Leaf>,
    at_leaf: usize,
    at_row: usize,
}

impl Reader<'_> {
    pub(super) async fn leaf(&self, section: Blob, pages: Range<u32>) -> Result<Rc<Leaf>> {
        let name = (self.opening, section.address(pages.start));
        if let Some(Item::Leaf(leaf)) = self.cache.get(name) {
            return Ok(leaf);
        }
        let bytes = (pages.len() * BLOCK_BYTES) as u32;
        let blob = Blob { slot: section.slot + pages.start, bytes, ..section };
        let leaf = Rc::new(Leaf::parse(Box::pin(self.blob(blob)).await?.into())?);
        self.cache.put(name, Item::Leaf(leaf.clone()));
        Ok(leaf)
    }

    pub(super) async fn listed_leaf(
        &self,
        section: &Section,
        directory: &Leaf,
        at: usize,
    ) -> Result<Rc<Leaf>> {
        let end = |at: usize| directory.get(at).generation as u32;
        self.leaf(section.blob, at.checked_sub(1).map_or(0, end)..end(at)).await
    }

    /// At the first row that is not below `key`, which the first section must reach.
    async fn enter<'a>(&self, sections: &'a [Section], key: &[u8]) -> Result<Option<Cursor<'a>>> {
        let Some(section) = sections.first() else { return Ok(None) };
        let directory = self.leaf(section.blob, section.directory..section.blob.pages()).await?;
        let at_leaf = directory.seek(key);
        let leaf = self.listed_leaf(section, &directory, at_leaf).await?;
        Ok(Some(Cursor { sections, directory, at_leaf, at_row: leaf.seek(key), leaf }))
    }

    async fn seek<'a>(&self, run: &'a Run, key: &[u8]) -> Result<Option<Cursor<'a>>> {
        let key = key.max(&run.floor);
        self.enter(run.from(key), key).await
    }

    async fn next_row(&self, place: &mut Option<Cursor<'_>>) -> Result<Option<Row>> {
        while let Some(cursor) = place {
            if cursor.at_row < cursor.leaf.len() {
                cursor.at_row += 1;
                return Ok(Some(cursor.leaf.get(cursor.at_row - 1)));
            }
            (cursor.at_leaf, cursor.at_row) = (cursor.at_leaf + 1, 0);
            if cursor.at_leaf < cursor.directory.len() {
                cursor.leaf =
                    self.listed_leaf(&cursor.sections[0], &cursor.directory, cursor.at_leaf).await?;
            } else {
                *place = self.enter(&cursor.sections[1..], &[]).await?;
            }
        }
        Ok(None)
    }

    /// Only a dataset's own layers can change, and its ancestors are read at moments that are past.
    async fn get(&self, dataset: DatasetId, key: &[u8], moment: Moment) -> Result<Option<Bytes>> {
        for (dataset, moment) in self.view.catalog.lineage(dataset, moment) {
            let key = full_key(dataset.id(), key);
            let mut layers =
                self.view.layers.iter().rev().filter(|layer| dataset.sees(moment, layer.generation));
            if let Some(value) = layers.find_map(|layer| layer.row(&key)) {
                return Ok(value);
            }
            for run in self.view.tree.rows.iter().rev().filter(|run| run.floor <= key) {
                let mut cursor = self.seek(run, &key).await?;
                while let Some(row) = self.next_row(&mut cursor).await?.filter(|row| row.key == key) {
                    if dataset.sees(moment, row.generation) {
                        return Ok(row.value);
                    }
                }
            }
        }
        Ok(None)
    }

    /// Every layer and run that may hold the rows, the newest first.
    async fn sources(
        &self,
        dataset: DatasetId,
        from: &[u8],
        moment: Moment,
        most: usize,
    ) -> Result<Vec<Source<'_>>> {
        let mut sources = Vec::new();
        for (dataset, moment) in self.view.catalog.lineage(dataset, moment) {
            let from = full_key(dataset.id(), from);
            let source = |feed| Source { dataset, moment, head: None, feed };
            for layer in self.view.layers.iter().rev().filter(|layer| dataset.sees(moment, layer.generation))
            {
                let rows = layer.rows_from(&from, most);
                sources.push(source(Feed::Layer { is_cut: rows.len() == most, rows: rows.into_iter() }));
            }
            for run in self.view.tree.rows.iter().rev() {
                sources.push(source(Feed::Run(self.seek(run, &from).await?)));
            }
        }
        for source in &mut sources {
            source.advance(self).await?;
        }
        Ok(sources)
    }

    async fn scan(
        &self,
        dataset: DatasetId,
        keys: Range<&[u8]>,
        moment: Moment,
        most: usize,
    ) -> Result<Scanned> {
        let mut sources = self.sources(dataset, keys.start, moment, most.max(1)).await?;
        let (mut rows, mut bytes, mut versions) = (Vec::new(), 0, 0);
        loop {
            let least = sources.iter().filter_map(|source| Some(&source.head.as_ref()?.key)).min();
            let Some(key) = least.filter(|key| **key < keys.end).cloned() else {
                return Ok(Scanned { rows, next: None });
            };
            let (mut newest, mut is_cut) = (None, false);
            for source in &mut sources {
                while let Some(row) = source.head.take_if(|row| row.key == key) {
                    if newest.is_none() && source.dataset.sees(source.moment, row.generation) {
                        newest = Some(row.value);
                    }
                    is_cut |= source.advance(self).await?;
                    versions += 1;
                }
            }
            if let Some(value) = newest.flatten() {
                bytes += key.len() + value.len();
                rows.push((key.clone(), value));
            }
            if is_cut || rows.len() >= most || bytes >= SCAN_BYTES || versions >= SCAN_VERSIONS {
                return Ok(Scanned { rows, next: Some(just_after(&key)) });
            }
        }
    }
}

enum Feed<'a> {
    /// `is_cut` if the layer may have more than was copied.
    Layer {
        rows: std::vec::IntoIter<Row>,
        is_cut: bool,
    },
    Run(Option<Cursor<'a>>),
}

/// The rows of one dataset in one layer or run.
struct Source<'a> {
    dataset: &'a Dataset,
    moment: Moment,
    /// Its key is without the dataset's id.
    head: Option<Row>,
    feed: Feed<'a>,
}

impl Source<'_> {
    /// Returns whether it is unknown what comes next.
    async fn advance(&mut self, reader: &Reader<'_>) -> Result<bool> {
        let (next, is_cut) = match &mut self.feed {
            Feed::Layer { rows, is_cut } => (rows.next(), *is_cut),
            Feed::Run(cursor) => (reader.next_row(cursor).await?, false),
        };
        let is_unknown = is_cut && next.is_none();
        let next = next.filter(|row| row.key.starts_with(&self.dataset.id.to_be_bytes()));
        self.head = next.map(|mut row| Row { key: row.key.split_off(DATASET_BYTES), ..row });
        Ok(is_unknown)
    }
}

impl Store {
    pub async fn get(&self, dataset: DatasetId, key: &[u8], moment: Moment) -> Result<Option<Bytes>> {
        self.check()?;
        self.0.reader().get(dataset, key, moment).await.map_err(|error| self.explain(error))
    }

    /// Finds at most `most` rows. Its work is bounded, so it may stop with fewer, or with none.
    pub async fn scan(
        &self,
        dataset: DatasetId,
        keys: Range<&[u8]>,
        moment: Moment,
        most: usize,
    ) -> Result<Scanned> {
        self.check()?;
        Box::pin(self.0.reader().scan(dataset, keys, moment, most)).await.map_err(|error| self.explain(error))
    }
}
