//! A run of rows is a sorted list of sections. A section is some leaves and then a directory: a leaf
//! with a row for the last key of each, whose generation is the page at which that leaf ends, and
//! whose value is that leaf's [`Newest`]. No I/O.

use super::Row;
use super::leaf::{Leaf, LeafBuilder};
use crate::changes::Newest;
use crate::key::BLOCK_BYTES;
use crate::tree::Blob;
use bytes::Bytes;
use varve_io::Result;

const LEAF_BYTES: usize = 2 * BLOCK_BYTES;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Section {
    #[prost(message, required, tag = "1")]
    pub blob: Blob,
    /// The page at which the directory starts.
    #[prost(uint32, tag = "2")]
    pub directory: u32,
    #[prost(bytes = "bytes", tag = "3")]
    pub last_key: Bytes,
    #[prost(uint32, tag = "4")]
    pub rows: u32,
    /// How many of them only hide older ones.
    #[prost(uint32, tag = "5")]
    pub removals: u32,
}

impl Section {
    /// All the rows, from the section's `bytes`.
    pub fn unpack(&self, bytes: Bytes) -> Result<Vec<Row>> {
        let (mut rows, mut at) = (Vec::with_capacity(self.rows as usize), 0);
        while at < self.directory as usize * BLOCK_BYTES {
            let leaf = Leaf::parse(bytes.slice(at..))?;
            rows.extend((0..leaf.len()).map(|row| leaf.get(row)));
            at += leaf.length_bytes();
        }
        Ok(rows)
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Run {
    #[prost(message, repeated, tag = "1")]
    pub sections: Vec<Section>,
    /// What lies below this key has been merged into another run, and no longer counts here.
    #[prost(bytes = "bytes", tag = "2")]
    pub floor: Bytes,
}

impl Run {
    pub fn sum(&self, of: impl Fn(&Section) -> u32) -> u64 {
        self.sections.iter().map(|section| u64::from(of(section))).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.sum(|section| section.blob.bytes)
    }

    /// The sections that reach `key`.
    pub fn from(&self, key: &[u8]) -> &[Section] {
        &self.sections[self.sections.partition_point(|section| section.last_key < key)..]
    }
}

/// A section whose blob is yet to be written.
pub struct Unwritten {
    pub section: Section,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct RunBuilder {
    leaf: LeafBuilder,
    directory: LeafBuilder,
    section: Section,
    bytes: Vec<u8>,
    leaf_rows: usize,
    section_pages: usize,
    /// The highest generation in the leaf.
    newest: u64,
    pub done: Vec<Unwritten>,
}

impl RunBuilder {
    pub fn new((leaf_rows, section_pages): (usize, usize)) -> Self {
        Self { leaf_rows, section_pages, ..Self::default() }
    }

    pub fn push(&mut self, row: Row) {
        if self.leaf.count >= self.leaf_rows || !self.leaf.fits(&row, LEAF_BYTES) {
            self.end_leaf();
            if self.bytes.len() >= self.section_pages * BLOCK_BYTES {
                self.end_section();
            }
        }
        self.leaf.push(&row);
        self.newest = self.newest.max(row.generation);
        self.section.rows += 1;
        self.section.removals += u32::from(row.value.is_none());
        self.section.last_key = row.key;
    }

    fn end_leaf(&mut self) {
        if self.leaf.count > 0 {
            self.leaf.finish(&mut self.bytes);
            self.section.directory = (self.bytes.len() / BLOCK_BYTES) as u32;
            let (key, generation) = (self.section.last_key.clone(), self.section.directory.into());
            let newest = Newest::of(std::mem::take(&mut self.newest)).0.to_le_bytes();
            self.directory.push(&Row { key, generation, value: Some(Bytes::copy_from_slice(&newest)) });
        }
    }

    pub fn end_section(&mut self) {
        self.end_leaf();
        if self.directory.count > 0 {
            self.directory.finish(&mut self.bytes);
            let mut section = std::mem::take(&mut self.section);
            // The key may be a slice that holds on to a whole section of the input.
            section.last_key = Bytes::copy_from_slice(&section.last_key);
            self.done.push(Unwritten { section, bytes: std::mem::take(&mut self.bytes) });
        }
    }
}
