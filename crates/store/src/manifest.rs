//! A checkpoint as it is stored: a small root in the cluster state, which points to a manifest.

use crate::catalog::{Catalog, Dataset};
use crate::counts::Counted;
use crate::index::{Run, Section};
use crate::journal::Position;
use crate::key::{DatasetId, Key};
use crate::media::Media;
use crate::owner::Owner;
use crate::requests::StoredRequests;
use crate::rows;
use crate::tree::{Blob, Role, Segment, Tree};
use prost::Message;
use std::rc::Rc;
use varve_io::{Result, error, fail};
use varve_pool::Layout;

/// Covers the manifest and all that it leads to.
pub const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Root {
    #[prost(uint32, tag = "1")]
    pub format: u32,
    /// The segment that holds the manifest, which the manifest cannot describe in full.
    #[prost(message, required, tag = "2")]
    pub layout: Layout,
    #[prost(uint64, tag = "3")]
    pub length_bytes: u64,
    #[prost(message, required, tag = "4")]
    pub manifest: Blob,
}

/// The moment of the journal that a tree is exact for.
#[derive(Clone, Default)]
pub struct Cut {
    pub position: Position,
    pub catalog: Rc<Catalog>,
    pub requests: StoredRequests,
    pub counts: Vec<Counted>,
}

#[derive(Default)]
pub struct Checkpoint {
    pub tree: Tree,
    pub cut: Cut,
    /// The last segment number that had been given out.
    pub last_number: u64,
    pub lost_blocks: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Manifest {
    #[prost(message, required, tag = "1")]
    position: Position,
    #[prost(uint64, tag = "2")]
    last_number: u64,
    #[prost(message, repeated, tag = "3")]
    datasets: Vec<Dataset>,
    #[prost(uint64, tag = "4")]
    generation: u64,
    #[prost(uint32, tag = "5")]
    last_dataset: u32,
    #[prost(message, repeated, tag = "6")]
    runs: Vec<StoredRun>,
    #[prost(btree_map = "uint64, message", tag = "7")]
    chunks: std::collections::BTreeMap<u64, Blob>,
    #[prost(message, repeated, tag = "8")]
    segments: Vec<Segment>,
    #[prost(btree_map = "uint32, uint64", tag = "9")]
    blocks: std::collections::BTreeMap<u32, u64>,
    #[prost(uint64, tag = "10")]
    released_blocks: u64,
    #[prost(message, required, tag = "11")]
    requests: StoredRequests,
    #[prost(uint64, tag = "12")]
    lost_blocks: u64,
    #[prost(message, repeated, tag = "13")]
    dropped: Vec<Blob>,
    #[prost(message, repeated, tag = "14")]
    rows: Vec<rows::Run>,
    #[prost(bool, tag = "15")]
    released_rows: bool,
    #[prost(message, repeated, tag = "16")]
    counts: Vec<Counted>,
    #[prost(uint64, tag = "17")]
    extra_references: u64,
    #[prost(btree_map = "uint64, message", tag = "18")]
    groups: std::collections::BTreeMap<u64, Blob>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct StoredRun {
    #[prost(message, repeated, tag = "1")]
    sections: Vec<StoredSection>,
    #[prost(message, required, tag = "2")]
    floor: StoredKey,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
struct StoredSection {
    #[prost(message, required, tag = "1")]
    blob: Blob,
    #[prost(message, required, tag = "2")]
    start: StoredKey,
    #[prost(message, required, tag = "3")]
    end: StoredKey,
    #[prost(uint64, tag = "4")]
    covers: u64,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
struct StoredKey {
    #[prost(uint64, tag = "1")]
    high: u64,
    #[prost(uint64, tag = "2")]
    low: u64,
}

impl From<Key> for StoredKey {
    fn from(key: Key) -> Self {
        Self { high: (key.0 >> 64) as u64, low: key.0 as u64 }
    }
}

impl From<StoredKey> for Key {
    fn from(key: StoredKey) -> Self {
        Self(u128::from(key.high) << 64 | u128::from(key.low))
    }
}

pub fn encode(tree: &Tree, cut: &Cut, owner: &Owner) -> Vec<u8> {
    let section = |&Section { blob, start, end, covers }: &Section| StoredSection {
        blob,
        start: start.into(),
        end: end.into(),
        covers,
    };
    let run = |run: &Run| StoredRun {
        sections: run.sections.iter().map(section).collect(),
        floor: run.floor.into(),
    };
    let segment = |segment: &Rc<Segment>| Segment {
        damaged: owner.media.bad(segment.layout.number),
        ..Segment::clone(segment)
    };
    let manifest = Manifest {
        position: cut.position,
        last_number: owner.last_number.get(),
        datasets: cut.catalog.datasets.values().map(|dataset| Dataset::clone(dataset)).collect(),
        generation: cut.catalog.generation,
        last_dataset: cut.catalog.last_id,
        runs: tree.runs.iter().filter(|run| !run.sections.is_empty()).map(run).collect(),
        chunks: tree.chunks.clone(),
        groups: tree.groups.clone(),
        dropped: tree.dropped.clone(),
        rows: tree.rows.iter().filter(|run| !run.sections.is_empty()).cloned().collect(),
        released_rows: tree.released_rows,
        counts: cut.counts.clone(),
        segments: tree.segments.values().map(segment).collect(),
        blocks: tree.blocks.iter().map(|(id, blocks)| (id.0, *blocks)).collect(),
        extra_references: tree.extra_references,
        released_blocks: tree.released_blocks,
        requests: cut.requests.clone(),
        lost_blocks: owner.totals.lost_blocks.get(),
    };
    manifest.encode_to_vec()
}

/// Reads the checkpoint that `root` points to. A new store's root is empty.
pub async fn load(media: &Media, root: &[u8]) -> Result<Checkpoint> {
    if root.is_empty() {
        return Ok(Checkpoint::default());
    }
    let malformed = |cause| error!(Damaged, "its checkpoint is malformed: {cause}");
    let root = Root::decode(root).map_err(malformed)?;
    if root.format != FORMAT {
        fail!(
            Invalid,
            "it has format {}, and this release reads format {FORMAT}; upgrade Varve",
            root.format
        );
    }
    let bytes = crate::view::read_blob(media, &root.layout, root.manifest).await?;
    let manifest = Manifest::decode(&bytes[..]).map_err(malformed)?;

    if !manifest.segments.iter().all(|segment| segment.layout.is_known()) {
        fail!(Invalid, "it has segments in a form that this release does not know; upgrade Varve");
    }

    let section = |StoredSection { blob, start, end, covers }| Section {
        blob,
        start: start.into(),
        end: end.into(),
        covers,
    };
    let run = |run: StoredRun| Run {
        sections: run.sections.into_iter().map(section).collect(),
        floor: run.floor.into(),
    };
    let segment = |mut segment: Segment| {
        for place in std::mem::take(&mut segment.damaged) {
            media.mark(segment.layout.number, place);
        }
        (segment.layout.number, Rc::new(segment))
    };
    let mut tree = Tree {
        runs: manifest.runs.into_iter().map(run).collect(),
        chunks: manifest.chunks,
        groups: manifest.groups,
        dropped: manifest.dropped,
        rows: manifest.rows,
        released_rows: manifest.released_rows,
        segments: manifest.segments.into_iter().map(segment).collect(),
        blocks: manifest.blocks.into_iter().map(|(id, blocks)| (DatasetId(id), blocks)).collect(),
        extra_references: manifest.extra_references,
        released_blocks: manifest.released_blocks,
        manifest: root.manifest,
    };
    tree.extend_segment(&root.layout, Role::Meta, root.length_bytes);
    let mut catalog =
        Catalog { generation: manifest.generation, last_id: manifest.last_dataset, ..Catalog::default() };
    catalog.datasets.extend(manifest.datasets.into_iter().map(|dataset| (dataset.id(), Rc::new(dataset))));
    let cut = Cut {
        position: manifest.position,
        catalog: Rc::new(catalog),
        requests: manifest.requests,
        counts: manifest.counts,
    };
    let last_number = manifest.last_number.max(root.layout.number);
    Ok(Checkpoint { tree, cut, last_number, lost_blocks: manifest.lost_blocks })
}
