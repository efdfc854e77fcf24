//! Protected segments. Knows nothing of what their bytes mean.
//!
//! A segment is an append-only run of bytes with one writer. [`Pool`] is what every engine offers;
//! [`Native`] is the engine for the drives that a core can [`Reach`], and another keeps segments on Ceph.
//! A pool keeps no record of its segments: their writer keeps each [`Layout`], and checks what it reads.

mod ceph;
mod cold;
mod layout;
mod native;
mod objects;
mod orders;
mod plan;
mod prospect;
mod reach;
mod shape;
mod shelf;
mod space;
mod stripes;
mod tiers;

pub use layout::{KeyName, Layout, Medium, Place, Stripes};
pub use native::Native;
pub use objects::{Backends, Bucket, Objects, Rados, Standing};
pub use orders::serve;
pub use plan::{Assessment, Plan};
pub use reach::Reach;
pub use shape::{Form, Shape};
pub use shelf::{Inventory, Outlook, Shelf, Vitals};
pub use space::Reserve;
pub use stripes::{Reading, StripeReader};
pub use tiers::{Rule, Tier, Tiers};
pub use varve_drive::Note;

use bytes::Bytes;
use smallvec::SmallVec;
use std::rc::Rc;
use varve_cluster::{DriveId, Epoch, Flash, PoolId, PoolRecord, StoreId};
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

/// The engine that a pool's record calls for.
pub fn open(reach: Reach, pool: PoolRecord, store: StoreId, flash: Flash) -> Rc<dyn Pool> {
    match pool.ceph.clone() {
        Some(record) => Rc::new(ceph::Ceph::new(reach, pool, &record, store)),
        None => Rc::new(Native::new(reach, pool, store, flash)),
    }
}

/// One store's handle on its pool.
pub trait Pool {
    fn shape(&self) -> Shape;

    /// Rises whenever an answer of [`Self::assess`] may change for a reason other than space.
    fn version(&self) -> u64;

    /// The version of the map by which segments are placed now.
    fn map_version(&self) -> u64;

    /// Whether the log tier can make segments.
    fn writable(&self) -> bool;

    /// Why Ceph or the cold tier cannot be used just now.
    fn trouble(&self) -> Option<String>;

    /// How much data fits before `reserve` is touched.
    fn room_bytes(&self, tier: Tier, reserve: Reserve) -> u64;

    /// Gives this store's outlook, and returns that of the others on the same drives.
    fn confer(&self, outlook: Outlook) -> Outlook;

    /// Durably makes an empty segment. It is narrower than the pool asks if domains are down.
    /// `unit_bytes` matters only if the tier cuts it into [`Stripes`].
    fn create(&self, epoch: Epoch, number: u64, tier: Tier, unit_bytes: u32) -> Outcome<'_, Layout>;

    /// Starts at once to write whole sectors or one stripe, and succeeds when all places have that durably.
    /// Several appends may be under way. After a failure, the segment takes no more.
    fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()>;

    /// Gives back, where it can, the space held beyond the segment's final length.
    fn seal(&self, epoch: Epoch, layout: &Layout, length_bytes: u64) -> LocalFuture<'static, ()>;

    /// The segment's places, best first. Of a stripe, only one shard holds any given byte.
    fn sources(&self, layout: &Layout, offset_bytes: u64) -> SmallVec<[Place; 5]>;

    /// Whether this node can read the segment without the network.
    fn is_near(&self, layout: &Layout) -> bool;

    /// Whether what is read from it is worth caching.
    fn is_slow(&self, layout: &Layout) -> bool;

    /// Whose space the segment takes.
    fn holder(&self, layout: &Layout) -> Tier;

    /// Whether a segment of this tier would have the layout's form, and be on its class of drive.
    fn suits(&self, layout: &Layout, tier: Tier) -> bool;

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

    /// Shuts earlier epochs out of at least the `journal`. Returns the drives on which that is durable.
    fn fence<'a>(&'a self, epoch: Epoch, journal: &'a [Layout]) -> Outcome<'a, Vec<DriveId>>;

    /// Deletes what it can reach. The sweep finds the rest by [`Self::list`].
    fn delete(&self, epoch: Epoch, layouts: Vec<Layout>) -> Outcome<'static, ()>;

    /// Every reachable piece of the store on drives, as a segment number and a place.
    fn list(&self) -> LocalFuture<'_, Vec<(u64, Place)>>;

    /// The store's segments on Ceph or in the cold tier, if the pool has either. This may take long.
    fn list_outside(&self) -> Option<Outcome<'static, Vec<Layout>>>;

    /// How safe the segment is, given that the places in `bad` are damaged, and what to do about it.
    fn assess(&self, layout: &Layout, length_bytes: u64, bad: &[Place]) -> Assessment;

    /// Makes empty pieces of an existing segment. The caller appends the segment's bytes to the
    /// layout that this returns, and only then adds its places to the segment's own.
    fn rebuild<'a>(
        &'a self,
        layout: &'a Layout,
        plan: &'a Plan,
        epoch: Epoch,
        serial: u32,
    ) -> Outcome<'a, Layout>;

    /// Puts a copy of the store's record where a recovery will find it, as safely as a segment.
    fn note(&self, epoch: Epoch, note: Note) -> Outcome<'_, ()>;

    fn newest_note(&self) -> LocalFuture<'_, Option<Note>>;

    fn id(&self) -> PoolId;

    fn store(&self) -> StoreId;
}
