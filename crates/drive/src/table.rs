//! What a drive holds, and the edits that change it. No I/O.

use crate::free::Run;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use varve_cluster::{Epoch, StoreId};

/// One drive's copy of a segment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize)]
pub struct PieceId {
    #[prost(uint32, tag = "1")]
    pub store: u32,
    /// The epoch in which this piece was made, which may be later than its segment's.
    #[prost(uint32, tag = "2")]
    pub epoch: u32,
    /// The segment's number.
    #[prost(uint64, tag = "3")]
    pub number: u64,
    /// Zero for the segment's first pieces. A rebuilt piece has a serial of its own, so one that
    /// is half built is never mistaken for the piece that it replaces.
    #[prost(uint32, tag = "4")]
    pub serial: u32,
}

/// A copy of a record of the cluster state. The drive keeps the newest for each subject.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Note {
    /// A store's id, or zero for the map.
    #[prost(uint32, tag = "1")]
    pub subject: u32,
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    #[prost(uint64, tag = "3")]
    pub version: u64,
    #[prost(bytes = "vec", tag = "4")]
    pub body: Vec<u8>,
}

impl Note {
    pub fn age(&self) -> (u64, u64) {
        (self.generation, self.version)
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Extents {
    #[prost(message, required, tag = "1")]
    pub piece: PieceId,
    #[prost(message, repeated, tag = "2")]
    pub runs: Vec<Run>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Fence {
    #[prost(uint32, tag = "1")]
    pub store: u32,
    #[prost(uint32, tag = "2")]
    pub epoch: u32,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Edit {
    /// The piece exists, and has exactly these extents.
    #[prost(message, tag = "1")]
    Set(Extents),
    #[prost(message, tag = "2")]
    Delete(PieceId),
    #[prost(message, tag = "3")]
    Fence(Fence),
    #[prost(message, tag = "4")]
    Note(Note),
    #[prost(uint32, tag = "5")]
    DropNote(u32),
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Entry {
    #[prost(oneof = "Edit", tags = "1, 2, 3, 4, 5")]
    pub edit: Option<Edit>,
}

/// The body of a log record.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Edits {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct Piece {
    pub runs: SmallVec<[Run; 2]>,
    /// The edit that must be durable before an append to these extents is.
    pub ticket: u64,
}

impl Piece {
    pub fn extents(&self) -> u32 {
        self.runs.iter().map(|run| run.count).sum()
    }
}

#[derive(Default)]
pub struct Table {
    pub pieces: BTreeMap<PieceId, Piece>,
    pub fences: BTreeMap<StoreId, Epoch>,
    pub notes: BTreeMap<u32, Note>,
    runs: usize,
}

impl Table {
    pub fn apply(&mut self, edit: &Edit, ticket: u64) {
        let mut replaced = None;
        match edit {
            Edit::Set(Extents { piece, runs }) => {
                self.runs += runs.len();
                replaced = self.pieces.insert(*piece, Piece { runs: SmallVec::from_slice(runs), ticket });
            }
            Edit::Delete(piece) => replaced = self.pieces.remove(piece),
            Edit::Fence(fence) => drop(self.fences.insert(StoreId(fence.store), Epoch(fence.epoch))),
            Edit::Note(note) => drop(self.notes.insert(note.subject, note.clone())),
            Edit::DropNote(subject) => drop(self.notes.remove(subject)),
        }
        self.runs -= replaced.map_or(0, |piece| piece.runs.len());
    }

    /// The encoded edits that build this table from nothing.
    pub fn snapshot(&self) -> Vec<u8> {
        let pieces = self
            .pieces
            .iter()
            .map(|(id, piece)| Edit::Set(Extents { piece: *id, runs: piece.runs.to_vec() }));
        let fences =
            self.fences.iter().map(|(store, epoch)| Edit::Fence(Fence { store: store.0, epoch: epoch.0 }));
        let mut body = Vec::new();
        for edit in pieces.chain(fences).chain(self.notes.values().cloned().map(Edit::Note)) {
            encode(edit, &mut body);
        }
        body
    }

    /// No snapshot is longer than this.
    pub fn snapshot_bound_bytes(&self) -> u64 {
        let notes: usize = self.notes.values().map(|note| note.body.len() + 48).sum();
        (self.pieces.len() * 40 + self.runs * 14 + self.fences.len() * 16 + notes) as u64
    }

    pub fn pieces_of(&self, store: StoreId) -> impl Iterator<Item = PieceId> + '_ {
        let from = PieceId { store: store.0, ..PieceId::default() };
        self.pieces.range(from..).map(|(id, _)| *id).take_while(move |id| id.store == store.0)
    }
}

/// Appends `edit` to an encoded [`Edits`].
pub fn encode(edit: Edit, body: &mut Vec<u8>) {
    prost::Message::encode(&Edits { entries: vec![Entry { edit: Some(edit) }] }, body)
        .expect("a vector grows");
}
