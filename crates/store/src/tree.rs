//! The part of a store that a checkpoint holds: its runs, its address table and its segments.
//!
//! A tree never changes. Upkeep changes a copy, and then puts that in its place.

use crate::cell::{CELL_BYTES, Wanted};
use crate::compress::Effort;
use crate::index::Run;
use crate::key::{Address, BLOCK_BYTES, DatasetId, Key};
use crate::rows;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_pool::{Layout, Place};

/// Bytes kept in consecutive cells of a metadata segment.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Blob {
    #[prost(uint64, tag = "1")]
    pub segment: u64,
    #[prost(uint32, tag = "2")]
    pub slot: u32,
    #[prost(uint32, tag = "3")]
    pub bytes: u32,
}

impl Blob {
    pub fn pages(&self) -> u32 {
        self.bytes.div_ceil(BLOCK_BYTES as u32)
    }

    pub fn address(&self, page: u32) -> Address {
        Address::new(self.segment, self.slot + page)
    }

    pub fn cell(&self, page: u32) -> Wanted {
        Wanted { slot: self.slot + page, address: self.address(page) }
    }

    pub fn cells(self) -> impl Iterator<Item = Wanted> {
        (0..self.pages()).map(move |page| self.cell(page))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Role {
    /// Is or was part of the journal. Its blocks were born in it.
    Birth = 0,
    /// Holds the survivors of other segments.
    Packed = 1,
    /// Holds blobs.
    Meta = 2,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Segment {
    #[prost(message, required, tag = "1")]
    pub layout: Layout,
    #[prost(enumeration = "Role", tag = "2")]
    pub role: i32,
    #[prost(uint64, tag = "3")]
    pub length_bytes: u64,
    /// In blocks, whatever they are compressed to. For a metadata segment this is only brought up to date by [`Tree::count_blobs`].
    #[prost(uint32, tag = "4")]
    pub live_cells: u32,
    /// The birth segments whose survivors were packed here, in order.
    #[prost(uint64, repeated, tag = "5")]
    pub births: Vec<u64>,
    /// Only in a manifest: the places that were known to be damaged.
    #[prost(message, repeated, tag = "6")]
    pub damaged: Vec<Place>,
    /// When the newest of its blocks was written by a client.
    #[prost(uint64, tag = "7")]
    pub written_unix: u64,
    /// How hard its blocks have been tried for compression.
    #[prost(enumeration = "Effort", tag = "8")]
    pub effort: i32,
    /// The blocks of its compressed groups, dead or alive, and their cells.
    #[prost(uint32, tag = "9")]
    pub grouped_blocks: u32,
    #[prost(uint32, tag = "10")]
    pub grouped_cells: u32,
}

impl Segment {
    pub fn new(layout: Layout, role: Role) -> Self {
        Self { layout, role: role.into(), ..Self::default() }
    }

    /// How many cells it has, and how many blocks those stand for.
    fn extent(&self) -> (u64, u64) {
        let cells = (self.length_bytes / CELL_BYTES as u64).max(self.grouped_cells.into()).max(1);
        (cells, cells + u64::from(self.grouped_blocks - self.grouped_cells))
    }

    pub fn cells_per_block(&self) -> f64 {
        let (cells, blocks) = self.extent();
        cells as f64 / blocks as f64
    }

    /// Nothing in it has died since it was packed.
    pub fn is_intact(&self) -> bool {
        self.role() == Role::Packed && u64::from(self.live_cells) == self.extent().1
    }

    /// What its living blocks take, if they are as compressible as the dead.
    pub fn stored_cells(&self) -> u64 {
        let (cells, blocks) = self.extent();
        (u64::from(self.live_cells) * cells).div_ceil(blocks)
    }

    pub fn live_bytes(&self) -> u64 {
        self.stored_cells() * CELL_BYTES as u64
    }
}

#[derive(Clone, Default)]
pub struct Tree {
    /// Oldest first.
    pub runs: Vec<Run>,
    /// The runs of rows, oldest first.
    pub rows: Vec<rows::Run>,
    /// Deletions and rollbacks may have freed rows since their last full merge.
    pub released_rows: bool,
    pub chunks: BTreeMap<u64, Blob>,
    /// The list of groups of each segment that has compressed blocks.
    pub groups: BTreeMap<u64, Blob>,
    /// Lists of blocks that a merge has dropped, and that the address table still has as alive.
    pub dropped: Vec<Blob>,
    pub segments: BTreeMap<u64, Rc<Segment>>,
    /// The blocks that each dataset's entries name. One that was copied counts each time.
    pub blocks: BTreeMap<DatasetId, u64>,
    /// The sum of the address table's counts of extra references.
    pub extra_references: u64,
    /// The most blocks that deletions and rollbacks may have freed since the last full merge.
    pub released_blocks: u64,
    /// The manifest of the last published root. It keeps no segment alive: the next root replaces it.
    pub manifest: Blob,
}

impl Tree {
    pub fn segment_mut(&mut self, number: u64) -> &mut Segment {
        Rc::make_mut(self.segments.get_mut(&number).expect("living cells lie in listed segments"))
    }

    /// Lists a segment if it is new, and sets its length.
    pub fn extend_segment(&mut self, layout: &Layout, role: Role, length_bytes: u64) {
        self.segments.entry(layout.number).or_insert_with(|| Rc::new(Segment::new(layout.clone(), role)));
        self.segment_mut(layout.number).length_bytes = length_bytes;
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> + '_ {
        self.index_blobs().chain(self.rows.iter().flat_map(|run| &run.sections).map(|section| section.blob))
    }

    fn index_blobs(&self) -> impl Iterator<Item = Blob> + '_ {
        self.runs
            .iter()
            .flat_map(|run| &run.sections)
            .map(|section| section.blob)
            .chain(self.chunks.values().chain(self.groups.values()).chain(&self.dropped).copied())
    }

    pub fn blobs_mut(&mut self) -> impl Iterator<Item = &mut Blob> {
        let rows = self.rows.iter_mut().flat_map(|run| &mut run.sections).map(|section| &mut section.blob);
        let sections = self.runs.iter_mut().flat_map(|run| &mut run.sections);
        sections
            .map(|section| &mut section.blob)
            .chain(self.chunks.values_mut())
            .chain(self.groups.values_mut())
            .chain(&mut self.dropped)
            .chain(rows)
    }

    pub fn count_blobs(&mut self) {
        let mut cells = BTreeMap::new();
        self.blobs().for_each(|blob| *cells.entry(blob.segment).or_insert(0) += blob.pages());
        for (number, segment) in self.segments.iter_mut().filter(|(_, segment)| segment.role() == Role::Meta)
        {
            Rc::make_mut(segment).live_cells = cells.remove(number).unwrap_or(0);
        }
        assert!(cells.is_empty(), "blobs lie in listed segments");
    }

    pub fn index_bytes(&self) -> u64 {
        self.index_blobs().map(|blob| u64::from(blob.bytes)).sum()
    }

    /// Each counts once. Until the lists of dropped blocks are entered, this may be too low.
    pub fn live_blocks(&self) -> u64 {
        self.blocks.values().sum::<u64>().saturating_sub(self.extra_references)
    }

    /// The most blocks that merging all the runs could drop. Copies count, or their entries could stay for ever.
    pub fn debt_blocks(&self) -> u64 {
        // An oldest run with a floor is what a restart has left of a full merge.
        let settled = self.runs.first().is_some_and(|run| run.floor == Key::default());
        let owing = self.runs.iter().skip(usize::from(settled));
        let covered = owing.fold(self.released_blocks, |sum, run| sum.saturating_add(run.covers()));
        covered.min(self.blocks.values().sum())
    }
}
