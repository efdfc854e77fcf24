//! Protected segments. Knows nothing of what their bytes mean.
//!
//! A segment is an append-only run of bytes with one writer. [`Pool`] is what every engine offers;
//! [`Copies`] is the engine that keeps whole copies on the drives that a core can [`Reach`]. A pool keeps no
//! record of its segments: their writer keeps each [`Layout`], and checks what it reads.

mod copies;
mod layout;
mod orders;
mod plan;
mod prospect;
mod reach;
mod shelf;
mod space;

pub use copies::Copies;
pub use layout::{Layout, Place};
pub use orders::serve;
pub use plan::{Assessment, Plan};
pub use reach::Reach;
pub use shelf::{Inventory, Outlook, Shelf, Vitals};
pub use space::{Reserve, Shape};
pub use varve_drive::Note;

use bytes::Bytes;
use smallvec::SmallVec;
use varve_cluster::{DriveId, Epoch, PoolId, StoreId};
use varve_io::{Error, ErrorKind, LocalFuture};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum PoolError {
    #[error("the store has a newer owner")]
    Fenced,
    #[error("the pool is full")]
    NoSpace,
    /// It may come back, and may hold good bytes.
    #[error("a drive is down")]
    Down,
    /// As `Down`, but the drive may only be slow.
    #[error("a drive does not answer")]
    Stalled,
    /// The drive works, but this piece is gone or cannot be read.
    #[error("a copy is missing or unreadable")]
    BadPiece,
}

impl From<PoolError> for Error {
    fn from(error: PoolError) -> Self {
        let kind = match error {
            PoolError::Fenced => ErrorKind::Conflict,
            PoolError::NoSpace => ErrorKind::NoSpace,
            PoolError::Down | PoolError::Stalled => ErrorKind::Unavailable,
            PoolError::BadPiece => ErrorKind::Damaged,
        };
        Self::new(kind, error.to_string())
    }
}

pub type Outcome<'a, T> = LocalFuture<'a, Result<T, PoolError>>;

/// Where a segment goes. On a pool of one class of drive the tiers are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Takes small appends: the journal and the index.
    Log,
    /// Takes data in large appends.
    Capacity,
}

/// One store's handle on its pool.
pub trait Pool {
    fn shape(&self) -> Shape;

    /// Rises whenever an answer of [`Self::assess`] may change for a reason other than space.
    fn version(&self) -> u64;

    /// The version of the map by which segments are placed now.
    fn map_version(&self) -> u64;

    /// Whether enough failure domains are up to make segments.
    fn writable(&self) -> bool;

    /// How many bytes fit before `reserve` is touched.
    fn room_bytes(&self, reserve: Reserve) -> u64;

    /// Gives this store's outlook, and returns that of the others on the same drives.
    fn confer(&self, outlook: Outlook) -> Outlook;

    /// Durably makes an empty segment. It is narrower than the pool asks if domains are down.
    fn create(&self, epoch: Epoch, number: u64, tier: Tier) -> Outcome<'_, Layout>;

    /// Starts at once to write whole sectors, and succeeds when all places have them durably.
    /// Several appends may be under way. After a failure, the segment takes no more.
    fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()>;

    /// Gives back, where it can, the space held beyond the segment's final length.
    fn seal(&self, epoch: Epoch, layout: &Layout, length_bytes: u64) -> LocalFuture<'static, ()>;

    /// The independent ways to read this part of the segment, best first.
    fn sources(&self, layout: &Layout, offset_bytes: u64) -> SmallVec<[Place; 5]>;

    /// Whether this node can read the segment without the network.
    fn is_near(&self, layout: &Layout) -> bool;

    /// Reads any range from one source, unchecked. The result is short if the source ends sooner.
    fn read<'a>(
        &'a self,
        layout: &'a Layout,
        source: Place,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'a, Bytes>;

    /// Counts a bad read against the source's drive.
    fn blame(&self, source: Place);

    /// Shuts out earlier epochs. Returns the drives on which that is durable.
    fn fence(&self, epoch: Epoch) -> Outcome<'_, Vec<DriveId>>;

    /// Deletes what it can reach. The sweep finds the rest by [`Self::list`].
    fn delete(&self, epoch: Epoch, layouts: Vec<Layout>) -> LocalFuture<'_, ()>;

    /// Every reachable piece of the store, as a segment number and a place.
    fn list(&self) -> LocalFuture<'_, Vec<(u64, Place)>>;

    /// How safe the segment is, given that the places in `bad` are damaged, and what to do about it.
    fn assess(&self, layout: &Layout, length_bytes: u64, bad: &[Place]) -> Assessment;

    /// Makes empty pieces of an existing segment. The caller appends the segment's bytes to the
    /// layout that this returns, and only then adds its places to the segment's own.
    fn rebuild<'a>(
        &'a self,
        layout: &'a Layout,
        drives: &'a [DriveId],
        epoch: Epoch,
        serial: u32,
    ) -> Outcome<'a, Layout>;

    /// Puts a copy of the store's record where a recovery will find it, as safely as a segment.
    fn note(&self, epoch: Epoch, note: Note) -> Outcome<'_, ()>;

    fn newest_note(&self) -> LocalFuture<'_, Option<Note>>;

    fn id(&self) -> PoolId;

    fn store(&self) -> StoreId;
}
