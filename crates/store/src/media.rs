//! Reads cells from segments.
//!
//! Invariant: no cell leaves this module unchecked. A copy that gives a bad one is marked, which
//! gets it rebuilt, and another copy is read.

use crate::cell::{self, CELL_BYTES, Coder, Flaw, Wanted};
use crate::hot::Hot;
use crate::key::Address;
use bytes::Bytes;
use smallvec::{SmallVec, smallvec};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use varve_io::{Error, Result, error, mix};
use varve_pool::{Layout, Medium, Place, Pool, PoolError};
use varve_vault::{Keyring, Term};

/// How long a client waits for drives that may come back, before it gets an error.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// More than the frames that can be in flight have.
const HELD_CELLS: usize = 2048;

/// Why no copy gave a cell. The later the variant, the more hope there is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// Every copy was read, and is wrong.
    Lost,
    /// Some copy gave an I/O error, so its bytes are unknown.
    Unreadable,
    Down,
    Stalled,
    /// This node lacks the segment's key.
    Locked,
}

impl From<Miss> for Error {
    fn from(miss: Miss) -> Self {
        match miss {
            Miss::Lost => error!(Damaged, "a block is damaged on every copy"),
            Miss::Unreadable => error!(Damaged, "no copy of a block can be read"),
            Miss::Down | Miss::Stalled => error!(Unavailable, "a block has no good copy that can be reached"),
            Miss::Locked => error!(Unavailable, "a block is encrypted with a key that this node lacks"),
        }
    }
}

impl From<PoolError> for Miss {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::BadPiece => Self::Unreadable,
            PoolError::Stalled => Self::Stalled,
            PoolError::Down | PoolError::Fenced | PoolError::NoSpace => Self::Down,
        }
    }
}

/// Whole cells, with their blocks in the clear.
pub type Cells = SmallVec<[Result<Bytes, Miss>; 1]>;

pub struct Media {
    pub pool: Rc<dyn Pool>,
    /// For data cells, whose addresses are unique in the store.
    pub salt: u64,
    keyring: Arc<Keyring>,
    /// Only an owner caches.
    pub hot: Option<Hot>,
    /// Places known to be damaged, by segment number.
    bad: RefCell<BTreeMap<u64, Vec<Place>>>,
    marks: Cell<u64>,
    /// See [`Self::hold`].
    held: RefCell<BTreeMap<Address, Bytes>>,
    /// The reader pins nothing, so a bad cell need not be the drive's fault.
    borrowed: bool,
}

impl Media {
    pub fn new(pool: Rc<dyn Pool>, salt: u64, keyring: Arc<Keyring>) -> Self {
        let (bad, marks, held) = Default::default();
        Self { pool, salt, keyring, hot: None, bad, marks, held, borrowed: false }
    }

    /// For a reader that is not the owner. It neither blames drives nor waits for them.
    pub fn borrowed(pool: Rc<dyn Pool>, salt: u64, keyring: Arc<Keyring>) -> Self {
        Self { borrowed: true, ..Self::new(pool, salt, keyring) }
    }

    pub fn coder(&self, layout: &Layout, salt: u64) -> Result<Coder, Miss> {
        coder(&self.keyring, &*self.pool, layout, salt)
    }

    /// For frames and pages. An owner that never published may have used the same segment number.
    pub fn segment_salt(&self, layout: &Layout) -> u64 {
        mix(mix(self.salt, u64::from(layout.epoch)), layout.number)
    }

    /// Keeps a cell of the journal's tail that only one copy has. If that copy failed before the takeover
    /// had protected it, a write that nobody was told of would destroy the block that it replaces.
    pub fn hold(&self, address: Address, cell: &[u8]) {
        let mut held = self.held.borrow_mut();
        held.insert(address, Bytes::copy_from_slice(cell));
        if held.len() > HELD_CELLS {
            held.pop_first();
        }
    }

    pub fn release_held(&self) {
        self.held.take();
    }

    pub fn bad(&self, number: u64) -> Vec<Place> {
        self.bad.borrow().get(&number).cloned().unwrap_or_default()
    }

    /// Returns whether the mark is new. What others keep has no second copy here, and gets none.
    pub fn mark(&self, number: u64, place: Place) -> bool {
        if place.drive() == Place::OUTSIDE {
            return false;
        }
        let mut bad = self.bad.borrow_mut();
        let places = bad.entry(number).or_default();
        let new = !places.contains(&place);
        if new {
            places.push(place);
            self.marks.set(self.marks.get() + 1);
        }
        new
    }

    /// Marks a place that has just given a bad read.
    pub fn accuse(&self, number: u64, place: Place) {
        if self.mark(number, place) && !self.borrowed {
            self.pool.blame(place);
            tracing::warn!(
                "{} has a damaged copy of segment {number} of {}",
                place.drive(),
                self.pool.store()
            );
        }
    }

    /// Rises with each new mark.
    pub fn marks(&self) -> u64 {
        self.marks.get()
    }

    pub fn retain_marks(&self, keep: impl Fn(u64, &Place) -> bool) {
        self.bad.borrow_mut().retain(|number, places| {
            places.retain(|place| keep(*number, place));
            !places.is_empty()
        });
    }

    /// Reads cells that lie close together, in slot order, with one read if all is well.
    pub async fn read(&self, layout: &Layout, salt: u64, wanted: &[Wanted]) -> Cells {
        let mut cells = self.read_together(layout, salt, wanted).await;
        // One bad sector fails a whole read, and a fault in transfer may not come again.
        for (cell, wanted) in cells.iter_mut().zip(wanted) {
            if matches!(cell, Err(Miss::Lost | Miss::Unreadable)) {
                *cell = Box::pin(self.read_together(layout, salt, &[*wanted])).await.remove(0);
            }
            if cell.is_err()
                && let Some(held) = self.held.borrow().get(&wanted.address)
            {
                *cell = Ok(held.clone());
            }
        }
        cells
    }

    async fn read_together(&self, layout: &Layout, salt: u64, wanted: &[Wanted]) -> Cells {
        let Some(stripes) = layout.stripes else { return self.read_copies(layout, salt, wanted).await };
        let unit = |wanted: &Wanted| cell::offset_of(wanted.slot) / u64::from(stripes.unit_bytes);
        let read = async |wanted| match layout.code() {
            Some(code) => self.read_coded(layout, code, salt, wanted).await,
            None => self.read_copies(layout, salt, wanted).await,
        };
        let reads = wanted.chunk_by(|a, b| unit(a) == unit(b)).map(|wanted| Box::pin(read(wanted)));
        futures_util::future::join_all(reads).await.into_iter().flatten().collect()
    }

    async fn read_copies(&self, layout: &Layout, salt: u64, wanted: &[Wanted]) -> Cells {
        let mut cells: Cells = smallvec![Err(Miss::Lost); wanted.len()];
        let mut sources = self.pool.sources(layout, cell::offset_of(wanted[0].slot));
        if let Some(bad) = self.bad.borrow().get(&layout.number) {
            sources.sort_by_key(|place| bad.contains(place));
        }
        for source in sources {
            let Some(first) = cells.iter().position(Result::is_err) else { break };
            let last = cells.iter().rposition(Result::is_err).expect("there is a first");
            let found = self.read_from(layout, source, salt, &wanted[first..=last]).await;
            for (cell, found) in cells[first..].iter_mut().zip(found) {
                if let Err(miss) = *cell {
                    *cell = found.map_err(|other| other.max(miss));
                }
            }
        }
        cells
    }

    /// Reads from one source only.
    pub async fn read_from(&self, layout: &Layout, source: Place, salt: u64, wanted: &[Wanted]) -> Cells {
        let coder = match self.coder(layout, salt) {
            Ok(coder) => coder,
            Err(miss) => return smallvec![Err(miss); wanted.len()],
        };
        let first = wanted[0].slot;
        let length_bytes = (wanted[wanted.len() - 1].slot - first + 1) as usize * CELL_BYTES;
        let bytes = match self.pool.read(layout, source, cell::offset_of(first), length_bytes).await {
            Ok(bytes) => bytes,
            Err(error) => {
                if error == PoolError::BadPiece {
                    self.accuse(layout.number, source);
                }
                return smallvec![Err(error.into()); wanted.len()];
            }
        };
        let take = |wanted: &Wanted| {
            let at = (wanted.slot - first) as usize * CELL_BYTES;
            match coder.open(&bytes, at, *wanted) {
                Ok(cell) => return Ok(cell),
                // What answers in a bucket's name may not be the bucket, so the block is not given up.
                Err(Flaw::Bad) if layout.medium() == Medium::Cold => return Err(Miss::Unreadable),
                Err(Flaw::Bad) => self.accuse(layout.number, source),
                Err(Flaw::Lost) => {}
            }
            Err(Miss::Lost)
        };
        wanted.iter().map(take).collect()
    }

    /// The blocks of these cells, or an error. Waits a while for a drive that has stalled.
    pub async fn blocks(
        &self,
        layout: &Layout,
        salt: u64,
        wanted: &[Wanted],
    ) -> Result<SmallVec<[Bytes; 1]>> {
        let mut began = None;
        loop {
            let cells = self.read(layout, salt, wanted).await;
            match cells.into_iter().map(|cell| cell.map(cell::block_of)).collect() {
                Err(Miss::Stalled)
                    if !self.borrowed && began.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}

pub fn coder(keyring: &Keyring, pool: &dyn Pool, layout: &Layout, salt: u64) -> Result<Coder, Miss> {
    let Some(key) = layout.key else { return Ok(Coder::plain(salt)) };
    let term = Term { store: pool.store().0, epoch: layout.epoch, salt: key.salt };
    Ok(Coder {
        salt,
        segment: layout.number,
        cipher: Some(keyring.cipher(key.id, term).ok_or(Miss::Locked)?),
    })
}

/// Splits cells into groups that are each worth one read.
pub fn neighbours(wanted: &[Wanted]) -> impl Iterator<Item = &[Wanted]> {
    /// Reading this many dead cells costs about as much as one more read.
    const GAP_CELLS: u32 = 8;
    /// A read stays within one stretch of this many cells, so clients never wait long behind it.
    const STRETCH_CELLS: u32 = 64;
    wanted.chunk_by(|a, b| {
        (a.slot + 1..=a.slot + GAP_CELLS).contains(&b.slot)
            && a.slot / STRETCH_CELLS == b.slot / STRETCH_CELLS
    })
}
