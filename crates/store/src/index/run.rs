//! A run is a sorted list of sections. A section is some leaf pages and then a directory page, with
//! one entry for the last key of each leaf, whose generation is that leaf's [`Newest`]. It names no
//! place, so it can be copied anywhere.

use super::page::PageBuilder;
use super::{Entry, Page};
use crate::changes::Newest;
use crate::key::{BLOCK_BYTES, Key};
use crate::tree::Blob;

#[derive(Clone, Copy)]
pub struct Section {
    pub blob: Blob,
    pub start: Key,
    pub end: Key,
    /// How many blocks its entries cover, holes included: the most that they can hide in older runs.
    pub covers: u64,
}

impl Section {
    pub fn directory(&self) -> u32 {
        self.blob.pages() - 1
    }
}

#[derive(Clone, Default)]
pub struct Run {
    pub sections: Vec<Section>,
    /// What lies below this key has been merged into another run, and no longer counts here.
    pub floor: Key,
}

impl Run {
    pub fn bytes(&self) -> u64 {
        self.sections.iter().map(|section| u64::from(section.blob.bytes)).sum()
    }

    pub fn covers(&self) -> u64 {
        self.sections.iter().fold(0, |sum, section| sum.saturating_add(section.covers))
    }

    /// The sections that reach beyond `key`.
    pub fn from(&self, key: Key) -> &[Section] {
        &self.sections[self.sections.partition_point(|section| section.end <= key)..]
    }
}

/// A section that is not yet written. Its blob has only a length.
pub struct Unwritten {
    pub section: Section,
    pub pages: Vec<Page>,
}

pub struct RunBuilder {
    leaf: PageBuilder,
    directory: PageBuilder,
    pages: Vec<Page>,
    most_leaves: usize,
    covers: u64,
    /// The highest generation in the leaf.
    newest: u64,
    pub done: Vec<Unwritten>,
}

impl RunBuilder {
    pub fn new(page_rows: usize, most_leaves: usize) -> Self {
        assert!(most_leaves <= 200, "a directory must fit in a page");
        let (leaf, directory) = (PageBuilder::new(page_rows), PageBuilder::new(most_leaves));
        Self { leaf, directory, pages: vec![], most_leaves, covers: 0, newest: 0, done: vec![] }
    }

    #[inline]
    pub fn push(&mut self, entry: Entry) {
        if !self.leaf.push(entry) {
            self.end_leaf();
            if self.pages.len() == self.most_leaves {
                self.end_section();
            }
            assert!(self.leaf.push(entry));
        }
        self.covers = self.covers.saturating_add(entry.blocks);
        self.newest = self.newest.max(entry.generation);
    }

    fn end_leaf(&mut self) {
        let Some(last) = self.leaf.last() else { return };
        let (key, generation) =
            (Key(last.end().0 - 1), Newest::of(std::mem::take(&mut self.newest)).0.into());
        assert!(self.directory.push(Entry { key, blocks: 1, generation, ..Entry::default() }));
        self.pages.push(self.leaf.finish());
    }

    pub fn end_section(&mut self) {
        self.end_leaf();
        let Some(end) = self.directory.last().map(Entry::end) else { return };
        let mut pages = std::mem::take(&mut self.pages);
        pages.push(self.directory.finish());
        let blob = Blob { bytes: (pages.len() * BLOCK_BYTES) as u32, ..Blob::default() };
        let section =
            Section { blob, start: pages[0].get(0).key, end, covers: std::mem::take(&mut self.covers) };
        self.done.push(Unwritten { section, pages });
    }
}
