//! The journal: a chain of segments, each a run of frames.
//!
//! Invariants:
//! - A transaction is applied and acknowledged only when its frame, and every frame before it, is
//!   durable on every copy.
//! - A segment is on record before it takes a frame, and segments are used in order of number.
//! - Every frame names the segment before its own and that one's sealed length. What lies beyond
//!   that length does not exist.

mod frame;
mod muster;
mod prints;
mod reduce;
mod replay;
mod spares;
mod writer;

pub use prints::ENTRY_BYTES as PRINT_BYTES;
pub use replay::replay;
pub use spares::keep_spares;
pub use writer::write;

use crate::owner::{Owner, add};
use crate::transaction::Transaction;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use tokio::sync::{Notify, oneshot};
use varve_io::Result;
use varve_pool::{Layout, Place, Tier};

/// The end of one frame, and the sequence number of the next. Segment zero is before the first.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Position {
    #[prost(uint64, tag = "1")]
    pub segment: u64,
    #[prost(uint64, tag = "2")]
    pub offset_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub sequence: u64,
}

/// How far a segment on record has been used.
#[derive(Clone, Copy)]
pub struct Use {
    pub length_bytes: u64,
    /// It takes no more frames, so it leaves the record with the next checkpoint.
    pub sealed: bool,
}

pub struct Waiting {
    transaction: Transaction,
    done: oneshot::Sender<Result<()>>,
}

#[derive(Default)]
pub struct Journal {
    pub queue: RefCell<VecDeque<Waiting>>,
    /// Queued, or in a frame that is not yet acknowledged.
    pub queued_bytes: Cell<u64>,
    /// How many transactions have been queued, and how many of those have had their answer.
    enqueued: Cell<u64>,
    answered: Cell<u64>,
    /// See [`crate::Store::failures`].
    pub failures: Cell<u64>,
    /// Of granted segments too.
    pub used: RefCell<BTreeMap<u64, Use>>,
    /// On record and still empty.
    spares: RefCell<VecDeque<Rc<Layout>>>,
    spare_taken: Notify,
    wake: Notify,
    seal_wanted: Cell<bool>,
}

impl Owner {
    /// Queues a transaction that has been admitted. It goes ahead even if the future is dropped.
    pub fn enqueue(&self, transaction: Transaction) -> impl Future<Output = Result<()>> {
        let (done, outcome) = oneshot::channel();
        add(&self.journal.queued_bytes, transaction.bytes());
        add(&self.journal.enqueued, 1);
        self.journal.queue.borrow_mut().push_back(Waiting { transaction, done });
        self.journal.wake.notify_one();
        async {
            outcome.await.unwrap_or_else(|_| {
                self.check().and(Err(varve_io::error!(Unavailable, "the node is stopping")))
            })
        }
    }

    /// Waits until all that is queued now has been applied or has failed.
    pub async fn drain_journal(&self) -> Result<()> {
        let enqueued = self.journal.enqueued.get();
        self.wait_until(|| self.journal.answered.get() >= enqueued).await
    }

    /// Seals the segment in use, the grants, and the spares that are no longer fit for use.
    pub async fn seal_journal(&self) -> Result<()> {
        self.revoke_grants(|_, _| true);
        self.journal.seal_wanted.set(true);
        self.journal.wake.notify_one();
        self.wait_until(|| !self.journal.seal_wanted.get()).await
    }

    /// Whether a segment of the log tier should take more.
    pub fn can_append(&self, layout: &Layout, length_bytes: u64, bad: &[Place]) -> bool {
        self.pool().assess(layout, length_bytes, bad).appendable
            && self.pool().suits(layout, Tier::Log)
            && self.has_key(layout)
    }

    fn framer(&self, layout: &Layout) -> Result<frame::Framer> {
        Ok(frame::Framer {
            salt: self.media.segment_salt(layout),
            cells: self.media.coder(layout, self.media.salt)?,
        })
    }
}
