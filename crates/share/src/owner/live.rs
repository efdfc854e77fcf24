//! What an owner keeps of its shares in memory.
//!
//! Invariant: [`Decided`] is the share as it will be once all that is queued has landed. When the
//! journal fails instead, the whole [`Live`] is replaced, and nothing decided from it is queued.

use super::receipts::Receipts;
use super::snapshots::Snap;
use crate::file::ShareId;
use crate::rows::{self, Holder, Locks, LocksByInode, Number};
use crate::settings::Settings;
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::{Mutex, Notify, Semaphore};
use tokio::time::Instant;
use varve_cluster::decode;
use varve_dataset::Attributes;
use varve_dataset::copies::held_back;
use varve_io::Result;
use varve_store::{Count, Dataset, DatasetId, Moment, Store};

const SCAN_ROWS: usize = 1024;
const HEAVY_CHANGES: usize = 32;
const KNOWN_PEERS: usize = 1024;

/// A share's entry in the catalog, decoded.
pub struct Stated {
    dataset: Rc<Dataset>,
    pub id: ShareId,
    pub attributes: Attributes,
    pub settings: Settings,
    /// Oldest first.
    pub snapshots: Vec<Snap>,
    allowed: RefCell<BTreeSet<IpAddr>>,
}

impl Stated {
    pub fn of(dataset: &Rc<Dataset>) -> Result<Self> {
        let attributes = Attributes::read(&dataset.attributes)?;
        let settings =
            if attributes.settings.is_empty() { Settings::default() } else { decode(&attributes.settings)? };
        let snapshots = dataset.snapshots.iter().map(Snap::of).collect::<Result<_>>()?;
        let id = ShareId(attributes.incarnation());
        Ok(Self {
            dataset: dataset.clone(),
            id,
            attributes,
            settings,
            snapshots,
            allowed: RefCell::default(),
        })
    }

    /// While a stream is written to the share, its rows mean nothing.
    pub fn check_not_held(&self) -> Result<()> {
        self.attributes.held.as_ref().map_or(Ok(()), |_| Err(held_back(&self.dataset.name, &self.attributes)))
    }

    pub fn allows(&self, peer: IpAddr) -> bool {
        let mut known = self.allowed.borrow_mut();
        let allows = known.contains(&peer) || varve_dataset::allows(&self.attributes.allow, peer);
        if allows && known.len() < KNOWN_PEERS {
            known.insert(peer);
        }
        allows
    }
}

pub struct Holding {
    pub row: Holder,
    pub renewed: Instant,
    pub open: BTreeSet<u64>,
    /// Until then it may have any file open.
    pub is_listed: bool,
}

impl Holding {
    pub fn has_lapsed(&self, share: ShareId) -> bool {
        self.row.share != share.0
            || self.renewed.elapsed() > Duration::from_secs(self.row.lease_seconds.into())
    }
}

#[derive(Default)]
pub struct Decided {
    /// Rows that are queued, each with the serial of its last transaction.
    pub pending: BTreeMap<Vec<u8>, (u64, Option<Bytes>)>,
    pub serial: u64,
    pub count: Count,
    /// On record as given out, and not yet used.
    pub inodes: Range<u64>,
    pub receipts: Receipts,
    pub holders: BTreeMap<u64, Holding>,
    pub locks: LocksByInode,
    pub lock_count: usize,
    pub open_count: usize,
}

impl Decided {
    pub fn may_be_open(&self, inode: u64) -> bool {
        self.holders.values().any(|holding| !holding.is_listed || holding.open.contains(&inode))
    }
}

/// Of one share, since its last rollback and the journal's last failure.
pub struct Live {
    pub failures: u64,
    pub began: Instant,
    stated: RefCell<Rc<Stated>>,
    /// Held while a change is decided, but not while it waits for room or for the drives.
    pub turn: Mutex<()>,
    pub decided: RefCell<Decided>,
    pub unlocked: Notify,
    /// Apart, as only changes of attributes may wait for room.
    pub lock_changes: Semaphore,
    pub xattr_changes: Semaphore,
    is_loaded: Cell<bool>,
}

/// The numbers and values of one table of the share as a whole.
pub async fn table<T: prost::Message + Default>(
    store: &Store,
    dataset: DatasetId,
    letter: u8,
) -> Result<Vec<(u64, T)>> {
    let (mut all, mut next, end) =
        (Vec::new(), Some(rows::key(0, letter, &[])), rows::key(0, letter + 1, &[]));
    while let Some(from) = next {
        let scanned = store.scan(dataset, &from[..]..&end, Moment::NOW, SCAN_ROWS).await?;
        for (key, value) in scanned.rows {
            all.push((rows::number_of(&key), decode(&value)?));
        }
        next = scanned.next;
    }
    Ok(all)
}

impl Live {
    pub fn stated(&self, dataset: &Rc<Dataset>) -> Result<Rc<Stated>> {
        let mut kept = self.stated.borrow_mut();
        if !Rc::ptr_eq(&kept.dataset, dataset) {
            *kept = Rc::new(Stated::of(dataset)?);
        }
        Ok(kept.clone())
    }

    pub async fn load(&self, store: &Store, dataset: DatasetId) -> Result<()> {
        let _turn = self.turn.lock().await;
        if self.is_loaded.get() {
            return Ok(());
        }
        let counter = store.get(dataset, &rows::counter(), Moment::NOW).await?;
        let next =
            counter.map_or(Ok(crate::ROOT + 1), |counter| decode(&counter).map(|Number { value }| value))?;
        let receipts = Receipts::load(table(store, dataset, rows::RECEIPTS).await?);
        let locks = table(store, dataset, rows::LOCKS).await?.into_iter();
        let locks: LocksByInode = locks.map(|(inode, Locks { all })| (inode, all)).collect();
        let holding = |(id, row)| {
            (id, Holding { row, renewed: Instant::now(), open: BTreeSet::new(), is_listed: false })
        };
        let holders = table(store, dataset, rows::HOLDERS).await?.into_iter().map(holding).collect();
        self.decided.replace(Decided {
            count: store.count(dataset, Moment::NOW),
            inodes: next..next,
            lock_count: locks.values().map(Vec::len).sum(),
            receipts,
            holders,
            locks,
            ..Decided::default()
        });
        self.is_loaded.set(true);
        Ok(())
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.get()
    }
}

#[derive(Default)]
pub struct Lives(RefCell<BTreeMap<DatasetId, Rc<Live>>>);

impl Lives {
    pub fn of(&self, store: &Store, dataset: &Rc<Dataset>) -> Result<(Rc<Live>, Rc<Stated>)> {
        let mut lives = self.0.borrow_mut();
        if let Some(live) = lives.get(&dataset.id()).filter(|live| live.failures == store.failures()) {
            let was = live.stated.borrow().id;
            let stated = live.stated(dataset)?;
            if stated.id == was {
                return Ok((live.clone(), stated));
            }
        }
        let stated = Rc::new(Stated::of(dataset)?);
        let live = Rc::new(Live {
            failures: store.failures(),
            began: Instant::now(),
            stated: stated.clone().into(),
            turn: Mutex::default(),
            decided: RefCell::default(),
            unlocked: Notify::new(),
            lock_changes: Semaphore::new(HEAVY_CHANGES),
            xattr_changes: Semaphore::new(HEAVY_CHANGES),
            is_loaded: Cell::new(false),
        });
        lives.insert(dataset.id(), live.clone());
        Ok((live, stated))
    }

    /// Forgets old receipts, and the shares that have gone.
    pub fn age(&self, store: &Store) {
        self.0.borrow_mut().retain(|id, live| {
            live.decided.borrow_mut().receipts.age(Instant::now());
            store.catalog().get(*id).is_some()
        });
    }
}
