//! What a store offers for copying a dataset to another store while it is in use.
//!
//! Invariant: from [`Transfer::watch`] on, every change to the dataset is noted as it becomes visible.
//! None of this is stored, so a transfer ends with its owner.

use crate::catalog::Moment;
use crate::index::{Entry, Layer};
use crate::key::{Address, DatasetId, Key};
use crate::requests::RequestRecords;
use crate::store::Store;
use crate::transaction::{Kind, Placement, Transaction};
use crate::view::Reader;
use bytes::{Buf, Bytes};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use varve_io::{Error, Result};

/// [`Store::differences`] answers for less than it was asked rather than gather more pieces than this.
const MOST_PIECES: usize = 1 << 12;

/// Consecutive blocks of an object that have to be copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changed {
    pub object: u64,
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
    /// The blocks and the rows that have changed.
    watched: RefCell<Option<(Layer, BTreeSet<Bytes>)>>,
}

impl Transfer {
    pub fn is_running(&self) -> bool {
        self.failure.borrow().is_none()
    }

    /// Starts to note the changes to the dataset.
    pub fn watch(&self) {
        self.watched.replace(Some((Layer::new(0), BTreeSet::new())));
    }

    /// The blocks that have changed since the last call, in order.
    pub fn take_changes(&self) -> Vec<Changed> {
        let mut changes = Vec::new();
        if let Some((layer, _)) = &mut *self.watched.borrow_mut() {
            std::mem::replace(layer, Layer::new(0)).scan(
                Key::default()..Key::END,
                |Entry { key, blocks, address, .. }| {
                    note(&mut changes, key, blocks, address.is_hole());
                    true
                },
            );
        }
        changes
    }

    /// The keys of the rows that have been set or removed since the last call, in order.
    pub fn take_rows(&self) -> Vec<Bytes> {
        self.watched.borrow_mut().iter_mut().flat_map(|(_, rows)| std::mem::take(rows)).collect()
    }

    pub fn fail(&self, why: Error) {
        self.failure.replace(Some(why));
        self.watched.take();
    }
}

fn note(changes: &mut Vec<Changed>, key: Key, blocks: u64, hole: bool) {
    let (object, blocks) = (key.object(), key.block()..key.block() + blocks);
    match changes.last_mut() {
        Some(last) if (last.object, last.blocks.end, last.hole) == (object, blocks.start, hole) => {
            last.blocks.end = blocks.end
        }
        _ => changes.push(Changed { object, blocks, hole }),
    }
}

/// How far [`Store::next_differences`] has come through a dataset's objects.
pub struct Survey {
    key: Key,
    /// How many keys to look at next.
    span: u64,
}

impl Survey {
    pub fn of(dataset: DatasetId) -> Self {
        Self { key: Key::all_of(dataset).start, span: u64::MAX }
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
        let transfers = self.0.borrow();
        if transfers.is_empty() {
            return;
        }
        let put = |key: Key, blocks, address| {
            if let Some(transfer) = transfers.get(&key.dataset())
                && let Some((layer, _)) = &*transfer.watched.borrow()
            {
                layer.put(key, blocks, address);
            }
        };
        match effect {
            // Only whether it is a hole matters.
            Kind::Write(stretch) | Kind::Place(Placement { stretch, .. }) => {
                put(stretch.key(), stretch.blocks, Address::new(1, 0))
            }
            Kind::Zero(stretch) => put(stretch.key(), stretch.blocks, Address::HOLE),
            Kind::Refer(referral) => {
                referral.pieces().for_each(|(key, blocks, address)| put(key, blocks, address))
            }
            Kind::Row(row) => {
                let mut key = row.key.clone();
                if let Some(transfer) = transfers.get(&DatasetId(key.get_u32()))
                    && let Some((_, rows)) = &mut *transfer.watched.borrow_mut()
                {
                    rows.insert(key);
                }
            }
            Kind::Catalog(_) | Kind::Done(_) | Kind::Inherit(_) | Kind::Count(_) | Kind::Groups(_) => {}
        }
    }
}

impl Reader<'_> {
    /// A key from `key` on below which the dataset has only holes, at any moment. `None` if all are holes.
    pub async fn first_entry(&self, key: Key) -> Result<Option<Key>> {
        let mut found = Vec::new();
        for (dataset, _) in self.view.catalog.lineage(key.dataset(), Moment::NOW) {
            let (from, mut starts) = (key.within(dataset.id()), Vec::new());
            for layer in &self.view.layers {
                layer.scan(from..Key::END, |entry| {
                    starts.push(entry.key.max(from));
                    false
                });
            }
            for run in &self.view.tree.runs {
                let from = from.max(run.floor);
                let Some(section) = run.from(from).first() else { continue };
                let directory = self.page(section.blob, section.directory()).await?;
                let leaf = self.page(section.blob, directory.seek(from) as u32).await?;
                let mut entries = (leaf.seek(from)..leaf.len()).map(|row| leaf.get(row));
                starts
                    .push(entries.find(|entry| entry.end() > from).map_or(from, |entry| entry.key.max(from)));
            }
            let own = starts.into_iter().filter(|start| start.dataset() == dataset.id());
            found.extend(own.map(|start| start.within(key.dataset())));
        }
        Ok(found.into_iter().min())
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
        let inherit = Transaction::default().with(Kind::Inherit(clocks)).beyond_quota();
        self.commit(done.into_iter().map(Kind::Done).fold(inherit, Transaction::with), None).await
    }

    /// The next of [`Self::differences`] over all of a dataset's objects, however far apart their
    /// numbers lie. `None` at the end.
    pub async fn next_differences(
        &self,
        survey: &mut Survey,
        from: Option<Moment>,
        to: Moment,
    ) -> Result<Option<Vec<Changed>>> {
        self.check()?;
        let Some(key) = self.0.reader().first_entry(survey.key).await? else { return Ok(None) };
        let left = Key::all_of(key.dataset()).end.0 - key.0;
        let (changes, covered) = self.differences(key, left.min(survey.span.into()) as u64, from, to).await?;
        *survey = Survey { key: key.plus(covered), span: covered.saturating_mul(2) };
        Ok(Some(changes))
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
                    note(&mut changes, key.plus(at), until - at, piece.address.is_hole());
                }
                at = until;
            }
        }
        Ok((changes, blocks))
    }
}
