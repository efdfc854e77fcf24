//! What a store offers for copying a dataset to another store while it is in use.
//!
//! Invariant: from [`Transfer::watch`] on, every change to the object is noted as it becomes visible.
//! None of this is stored, so a transfer ends with its owner.

use crate::catalog::Moment;
use crate::index::{Entry, Layer};
use crate::key::{Address, DatasetId, Key};
use crate::requests::RequestRecords;
use crate::store::Store;
use crate::transaction::{Kind, Placement, Transaction};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use varve_io::{Error, Result};

/// [`Store::differences`] answers for less than it was asked rather than gather more pieces than this.
const MOST_PIECES: usize = 1 << 12;

/// Consecutive blocks of an object that have to be copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changed {
    pub blocks: Range<u64>,
    pub hole: bool,
}

/// One attempt to copy a dataset.
pub struct Transfer {
    /// Tells it from all other attempts.
    pub stamp: u64,
    pub copied_bytes: Cell<u64>,
    /// Why it has ended, if it has.
    pub failure: RefCell<Option<Error>>,
    /// The object's first key, and what has changed.
    watched: RefCell<Option<(Key, Layer)>>,
}

impl Transfer {
    pub fn is_running(&self) -> bool {
        self.failure.borrow().is_none()
    }

    /// Starts to note the changes to the object whose first key this is.
    pub fn watch(&self, object: Key) {
        self.watched.replace(Some((object, Layer::new(0))));
    }

    /// The blocks that have changed since the last call, in order.
    pub fn take_changes(&self) -> Vec<Changed> {
        let mut changes = Vec::new();
        if let Some((_, layer)) = &mut *self.watched.borrow_mut() {
            std::mem::replace(layer, Layer::new(0)).scan(
                Key::default()..Key::END,
                |Entry { key, blocks, address, .. }| {
                    note(&mut changes, key.block()..key.block() + blocks, address.is_hole());
                    true
                },
            );
        }
        changes
    }

    pub fn fail(&self, why: Error) {
        self.failure.replace(Some(why));
        self.watched.take();
    }
}

fn note(changes: &mut Vec<Changed>, blocks: Range<u64>, hole: bool) {
    match changes.last_mut() {
        Some(last) if (last.blocks.end, last.hole) == (blocks.start, hole) => last.blocks.end = blocks.end,
        _ => changes.push(Changed { blocks, hole }),
    }
}

/// The last transfer of each dataset, unless it succeeded.
#[derive(Default)]
pub struct Transfers(RefCell<BTreeMap<DatasetId, Rc<Transfer>>>);

impl Transfers {
    pub fn get(&self, dataset: DatasetId) -> Option<Rc<Transfer>> {
        self.0.borrow().get(&dataset).cloned()
    }

    pub fn begin(&self, dataset: DatasetId, stamp: u64) -> Rc<Transfer> {
        let transfer = Rc::new(Transfer {
            stamp,
            copied_bytes: Cell::new(0),
            failure: None.into(),
            watched: None.into(),
        });
        self.0.borrow_mut().insert(dataset, transfer.clone());
        transfer
    }

    pub fn forget(&self, dataset: DatasetId) {
        self.0.borrow_mut().remove(&dataset);
    }

    pub(crate) fn note(&self, effect: &Kind) {
        let (stretch, address) = match effect {
            // Only whether it is a hole matters.
            Kind::Write(stretch) | Kind::Place(Placement { stretch, .. }) => (stretch, Address::new(1, 0)),
            Kind::Zero(stretch) => (stretch, Address::HOLE),
            _ => return,
        };
        if let Some(transfer) = self.0.borrow().get(&stretch.key().dataset())
            && let Some((object, layer)) = &*transfer.watched.borrow()
            && object.object() == stretch.key().object()
        {
            layer.put(stretch.key(), stretch.blocks, address);
        }
    }
}

impl Store {
    pub fn transfers(&self) -> &Transfers {
        &self.0.transfers
    }

    /// Which requests have taken effect, for all of the store's datasets.
    pub fn export_requests(&self) -> Vec<RequestRecords> {
        self.0.requests.borrow().export()
    }

    /// Afterwards those requests take no effect here either.
    pub async fn import_requests(&self, RequestRecords { clocks, done }: RequestRecords) -> Result<()> {
        let inherit = Transaction::default().with(Kind::Inherit(clocks));
        self.commit(done.into_iter().map(Kind::Done).fold(inherit, Transaction::with), None).await
    }

    /// Where the blocks from `key` on differ at `to` from what they were at `from`, or from nothing.
    /// Also returns how many of `blocks` that covers. It reads no data.
    pub async fn differences(
        &self,
        key: Key,
        mut blocks: u64,
        from: Option<Moment>,
        to: Moment,
    ) -> Result<(Vec<Changed>, u64)> {
        let (old, new) = loop {
            self.check()?;
            let search = async |moment| self.0.reader().search(key, blocks, moment, MOST_PIECES).await;
            if let Some(new) = search(to).await?
                && let Some(old) = match from {
                    Some(from) => search(from).await?,
                    None => Some(Default::default()),
                }
            {
                break (old, new);
            }
            blocks = (blocks / 16).max(MOST_PIECES as u64);
        };
        let (mut changes, mut old) = (Vec::new(), &old[..]);
        for piece in new {
            let (mut at, end) = (piece.offset, piece.offset + piece.blocks);
            while at < end {
                old = &old[old.partition_point(|old| old.offset + old.blocks <= at)..];
                let was = old.first().map_or(Address::HOLE, |old| old.address.plus(at - old.offset));
                let until = old.first().map_or(end, |old| end.min(old.offset + old.blocks));
                if was != piece.address.plus(at - piece.offset) {
                    note(&mut changes, key.block() + at..key.block() + until, piece.address.is_hole());
                }
                at = until;
            }
        }
        Ok((changes, blocks))
    }
}
