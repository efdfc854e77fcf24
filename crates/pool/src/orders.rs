//! What one node may ask of another's drives. A node's own drives take the same orders by a call.

use crate::{Inventory, Note, Place, PoolError, Shelf};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use varve_cluster::{DriveId, Epoch, StoreId};
use varve_drive::{Drive, DriveError, Health, PieceId};
use varve_io::{Buffer, LocalFuture, SECTOR_BYTES};
use varve_rpc::{Attached, Lane, Request, Server};

/// More than any reader asks for at once.
const MOST_READ_BYTES: usize = 32 << 20;

impl From<DriveError> for PoolError {
    fn from(error: DriveError) -> Self {
        match error {
            DriveError::Fenced => Self::Fenced,
            DriveError::NoSpace => Self::NoSpace,
            DriveError::NoPiece | DriveError::Unreadable(_) => Self::BadPiece,
            DriveError::Down => Self::Down,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Edit {
    Create(PieceId),
    Append { piece: PieceId, offset_bytes: u32, data: Attached },
    Seal { epoch: Epoch, piece: PieceId, length_bytes: u64 },
    Delete(Epoch, Vec<PieceId>),
    Note(Epoch, Note),
}

impl Edit {
    /// Starts at once.
    pub fn start(self, drive: &Arc<Drive>) -> LocalFuture<'static, Result<(), DriveError>> {
        match self {
            Self::Create(piece) => Box::pin(drive.create(piece)),
            Self::Append { piece, offset_bytes, data } => {
                let data = data.into_bytes();
                if !(offset_bytes as usize | data.len()).is_multiple_of(SECTOR_BYTES) {
                    return Box::pin(async { Err(DriveError::NoPiece) });
                }
                Box::pin(drive.append(piece, offset_bytes.into(), Buffer::aligned(data)))
            }
            Self::Seal { epoch, piece, length_bytes } => Box::pin(drive.seal(epoch, piece, length_bytes)),
            Self::Delete(epoch, pieces) => Box::pin(drive.delete(epoch, pieces)),
            Self::Note(epoch, note) => Box::pin(drive.note(epoch, note)),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Change(pub DriveId, pub Edit);

impl Request for Change {
    const METHOD: u16 = 100;
    const LANE: Lane = Lane::Drive;
    /// The drive's free bytes afterwards.
    type Reply = Result<u64, PoolError>;
}

#[derive(Serialize, Deserialize)]
pub struct Read {
    pub drive: DriveId,
    pub piece: PieceId,
    pub offset_bytes: u64,
    pub length_bytes: usize,
}

impl Request for Read {
    const METHOD: u16 = 101;
    const LANE: Lane = Lane::Drive;
    type Reply = Result<Attached, PoolError>;

    fn reply_bytes(&self) -> usize {
        self.length_bytes
    }
}

impl Read {
    pub async fn from(&self, drive: &Drive) -> Result<bytes::Bytes, PoolError> {
        match drive.read(self.piece, self.offset_bytes, self.length_bytes.min(MOST_READ_BYTES)).await {
            Err(_) if drive.health() == Health::Stalled => Err(PoolError::Stalled),
            Err(_) if drive.health() == Health::Failed => Err(PoolError::Down),
            outcome => Ok(outcome?),
        }
    }
}

/// A request that is put to every node, about all its drives.
pub trait Poll: Request {
    fn run(&self, inventory: &Inventory) -> impl Future<Output = Self::Reply> + use<Self>;
}

#[derive(Serialize, Deserialize)]
pub struct Fence(pub StoreId, pub Epoch);

impl Request for Fence {
    const METHOD: u16 = 102;
    const LANE: Lane = Lane::Drive;
    type Reply = Result<Vec<DriveId>, PoolError>;
}

impl Poll for Fence {
    fn run(&self, inventory: &Inventory) -> impl Future<Output = Self::Reply> + use<> {
        let fence = |drive: &Arc<Drive>| (drive.label().id(), drive.fence(self.0, self.1));
        let (ids, fences): (Vec<_>, Vec<_>) = inventory.up_drives().map(fence).unzip();
        async move {
            let outcomes = join_all(fences).await;
            if outcomes.contains(&Err(DriveError::Fenced)) {
                return Err(PoolError::Fenced);
            }
            Ok(ids.into_iter().zip(outcomes).filter_map(|(id, outcome)| outcome.ok().map(|()| id)).collect())
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct List(pub StoreId);

impl Request for List {
    const METHOD: u16 = 103;
    const LANE: Lane = Lane::Drive;
    type Reply = Vec<(u64, Place)>;
}

impl Poll for List {
    fn run(&self, inventory: &Inventory) -> impl Future<Output = Self::Reply> + use<> {
        let mut found = Vec::new();
        for drive in inventory.up_drives() {
            let place = |piece: PieceId| Place {
                serial: piece.serial,
                ..Place::new(drive.label().id(), piece.epoch)
            };
            found.extend(drive.list(self.0).into_iter().map(|piece| (piece.number, place(piece))));
        }
        std::future::ready(found)
    }
}

#[derive(Serialize, Deserialize)]
pub struct NewestNote(pub StoreId);

impl Request for NewestNote {
    const METHOD: u16 = 104;
    const LANE: Lane = Lane::Drive;
    type Reply = Option<Note>;
}

impl Poll for NewestNote {
    fn run(&self, inventory: &Inventory) -> impl Future<Output = Self::Reply> + use<> {
        let notes = inventory.drives.values().filter_map(|drive| drive.note_on(self.0.0));
        std::future::ready(notes.max_by_key(Note::age))
    }
}

/// Counts a bad read against a drive.
#[derive(Serialize, Deserialize)]
pub struct Blame(pub DriveId);

impl Request for Blame {
    const METHOD: u16 = 105;
    const LANE: Lane = Lane::Drive;
    type Reply = ();
}

impl Blame {
    pub fn run(&self, inventory: &Inventory) {
        if let Some(drive) = inventory.drives.get(&self.0) {
            drive.usage.bad_reads.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
    }
}

fn answer_poll<P: Poll>(server: &mut Server, shelf: Arc<Shelf>) {
    server.answer(move |poll: P| poll.run(&shelf.inventory()));
}

/// Lets other nodes use the drives on this shelf.
pub fn serve(server: &mut Server, shelf: &Arc<Shelf>) {
    let find = |shelf: Arc<Shelf>| {
        move |id: DriveId| shelf.inventory().drives.get(&id).cloned().ok_or(PoolError::Down)
    };
    let drive = find(shelf.clone());
    server.answer(move |Change(id, edit)| {
        let started = drive(id).map(|drive| (edit.start(&drive), drive));
        async move {
            let (edit, drive) = started?;
            edit.await?;
            Ok(drive.free_bytes())
        }
    });
    let drive = find(shelf.clone());
    server.answer(move |read: Read| {
        let drive = drive(read.drive);
        async move { Ok(read.from(&*drive?).await?.into()) }
    });
    answer_poll::<Fence>(server, shelf.clone());
    answer_poll::<List>(server, shelf.clone());
    answer_poll::<NewestNote>(server, shelf.clone());
    let shelf = shelf.clone();
    server.answer(move |blame: Blame| {
        blame.run(&shelf.inventory());
        async {}
    });
}
