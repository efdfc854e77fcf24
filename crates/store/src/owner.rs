//! What the tasks of an open store share: the journal's writer, upkeep, and clients' calls.

use crate::admission::Admission;
use crate::cell::CELL_BYTES;
use crate::counts::Counts;
use crate::grant::Grants;
use crate::groups::Group;
use crate::hot::Hot;
use crate::index::Layer;
use crate::journal::{Journal, Position};
use crate::key::{Address, BLOCK_BYTES, DatasetId};
use crate::lock::Locks;
use crate::media::Media;
use crate::quota::Quota;
use crate::recorder::Recorder;
use crate::references::Sources;
use crate::requests::Requests;
use crate::resources::Resources;
use crate::session::Sessions;
use crate::terms::Terms;
use crate::transaction::{Effect, Kind, Placement};
use crate::transfer::Transfers;
use crate::upkeep::Desk;
use crate::view::{Reader, View};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::Instant;
use varve_cluster::{Epoch, Lease};
use varve_io::{Error, Result};
use varve_pool::{Outlook, Pool, Shape};

/// A store flushes when this many segments of journal would have to be replayed.
const REPLAY_SEGMENTS: u64 = 8;
/// Short ones count too, as each takes room in the record and in the drives' tables.
const USED_SEGMENTS: usize = 48;
const REPLAY_BYTES: u64 = 128 << 20;
/// Every read looks in every layer, and each snapshot starts a new one.
const LAYERS: usize = 16;

/// What the journal has applied since the last flush.
#[derive(Default)]
pub struct Fresh {
    /// Where the next frame would go.
    pub position: Position,
    pub journal_bytes: u64,
    /// What it adds to the use of a quota, at most.
    pub charged_bytes: u64,
    pub released: Vec<DatasetId>,
    /// The newest layer still takes writes.
    pub layer_open: bool,
}

#[derive(Default)]
pub struct Totals {
    pub written_bytes: Cell<u64>,
    pub read_bytes: Cell<u64>,
    /// What of those two has passed through the owner.
    pub relayed_bytes: Cell<u64>,
    pub cleaned_bytes: Cell<u64>,
    pub rebuilt_bytes: Cell<u64>,
    pub lost_blocks: Cell<u64>,
    /// By segment, the blocks for which the last scrub got only I/O errors. Those may pass.
    pub unreadable_blocks: RefCell<BTreeMap<u64, u64>>,
}

pub fn add(counter: &Cell<u64>, amount: u64) {
    counter.set(counter.get() + amount);
}

pub struct Owner {
    pub epoch: Epoch,
    pub lease: Lease,
    pub media: Media,
    pub recorder: Recorder,
    pub resources: Rc<Resources>,
    pub opening: u64,
    /// Upkeep keeps this up to date.
    pub shape: Cell<Shape>,
    pub terms: Cell<Terms>,
    pub terms_version: Cell<u64>,
    pub quota: Quota,
    pub last_number: Cell<u64>,
    pub fresh: RefCell<Fresh>,
    pub journal: Journal,
    pub admission: Admission,
    pub desk: Desk,
    pub locks: Locks,
    pub catalog_lock: tokio::sync::Mutex<()>,
    pub sessions: Sessions,
    pub requests: RefCell<Requests>,
    pub counts: RefCell<Counts>,
    /// See [`crate::Store::companion`].
    pub companions: RefCell<Vec<Rc<dyn Any>>>,
    pub grants: Grants,
    pub sources: Sources,
    pub transfers: Transfers,
    /// Another takeover, from other drives, could end the journal elsewhere than this one has.
    pub tail_in_doubt: Cell<bool>,
    pub opened: Cell<Instant>,
    pub totals: Totals,
    /// Wakes all who wait for the journal or for upkeep to get somewhere.
    pub progress: Notify,
    pub tasks: RefCell<Vec<AbortHandle>>,
    view: RefCell<Rc<View>>,
    past_views: RefCell<VecDeque<(u64, Weak<View>)>>,
    halted: RefCell<Option<Error>>,
}

impl Owner {
    pub fn new(
        epoch: Epoch,
        lease: Lease,
        mut media: Media,
        recorder: Recorder,
        resources: Rc<Resources>,
        view: View,
    ) -> Self {
        let opening = resources.next_opening();
        media.hot = Some(Hot::new(resources.clone(), opening));
        Self {
            epoch,
            lease,
            shape: Cell::new(media.pool.shape()),
            media,
            recorder,
            opening,
            resources,
            terms: Cell::default(),
            terms_version: Cell::default(),
            quota: Quota::default(),
            last_number: Cell::default(),
            fresh: RefCell::default(),
            journal: Journal::default(),
            admission: Admission::default(),
            desk: Desk::default(),
            locks: Locks::default(),
            catalog_lock: tokio::sync::Mutex::default(),
            sessions: Sessions::default(),
            requests: RefCell::default(),
            counts: RefCell::default(),
            companions: RefCell::default(),
            grants: Grants::default(),
            sources: Sources::default(),
            transfers: Transfers::default(),
            tail_in_doubt: Cell::default(),
            opened: Cell::new(Instant::now()),
            totals: Totals::default(),
            progress: Notify::new(),
            tasks: RefCell::default(),
            view: RefCell::new(Rc::new(view)),
            past_views: RefCell::default(),
            halted: RefCell::default(),
        }
    }

    pub fn pool(&self) -> &dyn Pool {
        &*self.media.pool
    }

    pub fn hot(&self) -> &Hot {
        self.media.hot.as_ref().expect("an owner has a cache")
    }

    pub fn next_number(&self) -> u64 {
        add(&self.last_number, 1);
        self.last_number.get()
    }

    pub fn view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { view: self.view(), media: &self.media, cache: &self.resources.cache, opening: self.opening }
    }

    /// Makes a new view, and returns its serial.
    pub fn update(&self, change: impl FnOnce(&mut View)) -> u64 {
        let mut next = View::clone(&self.view());
        change(&mut next);
        next.serial += 1;
        let serial = next.serial;
        let old = self.view.replace(Rc::new(next));
        let mut past = self.past_views.borrow_mut();
        past.push_back((old.serial, Rc::downgrade(&old)));
        drop(old);
        past.retain(|(_, view)| view.strong_count() > 0);
        serial
    }

    /// Whether anyone still holds a view from before `serial`.
    pub fn is_pinned(&self, serial: u64) -> bool {
        self.past_views.borrow().iter().any(|(past, view)| *past < serial && view.strong_count() > 0)
    }

    /// Makes a durable frame's effects visible. `cells` moves past the cells that they name.
    pub fn apply(&self, effects: &[Effect], cells: &mut Address) {
        for kind in effects.iter().filter_map(|effect| effect.kind.as_ref()) {
            self.transfers.note(kind);
            match kind {
                Kind::Write(stretch) => {
                    self.open_layer().put(stretch.key(), stretch.blocks, *cells);
                    *cells = cells.plus(stretch.blocks);
                    self.fresh.borrow_mut().charged_bytes += stretch.blocks * BLOCK_BYTES as u64;
                }
                Kind::Groups(list) => {
                    let layer = self.open_layer();
                    for &group in &list.groups {
                        let group = Group { slot: cells.slot(), ..group };
                        layer.groups.borrow_mut().insert((cells.segment(), group.place), group);
                        *cells = cells.plus(group.cells.into());
                    }
                }
                Kind::Zero(stretch) => self.open_layer().put(stretch.key(), stretch.blocks, Address::HOLE),
                Kind::Place(placement) => self.apply_placement(placement),
                Kind::Refer(referral) => self.apply_referral(referral),
                Kind::Done(done) => self.requests.borrow_mut().apply(done),
                Kind::Inherit(clocks) => self.requests.borrow_mut().inherit(clocks),
                Kind::Row(row) => {
                    self.open_layer().put_row(row.key.clone(), row.value.clone());
                    let bytes = row.value.as_ref().map_or(0, |value| row.key.len() + value.len());
                    self.fresh.borrow_mut().charged_bytes += bytes as u64;
                }
                Kind::Count(counted) => self.counts.borrow_mut().add(counted),
                Kind::Catalog(change) => {
                    self.update(|view| {
                        self.counts.borrow_mut().follow(change, view.catalog.generation);
                        let released = Rc::make_mut(&mut view.catalog).apply(change);
                        self.fresh.borrow_mut().released.extend(released);
                    });
                }
            }
        }
    }

    fn apply_placement(&self, &Placement { stretch, address }: &Placement) {
        let address = Address(address);
        self.open_layer().put(stretch.key(), stretch.blocks, address);
        self.extend_grant(address.segment(), address.plus(stretch.blocks).slot());
        // Replay need not read them, but only a checkpoint lets upkeep at their segment.
        self.fresh.borrow_mut().journal_bytes += stretch.blocks * CELL_BYTES as u64;
        self.fresh.borrow_mut().charged_bytes += stretch.blocks * BLOCK_BYTES as u64;
        add(&self.totals.written_bytes, stretch.blocks * BLOCK_BYTES as u64);
    }

    pub fn open_layer(&self) -> Rc<Layer> {
        let view = self.view();
        let open = std::mem::replace(&mut self.fresh.borrow_mut().layer_open, true);
        if let Some(layer) =
            view.layers.last().filter(|layer| open && layer.generation == view.catalog.generation)
        {
            return layer.clone();
        }
        let layer = Rc::new(Layer::new(view.catalog.generation));
        self.update(|view| view.layers.push(layer.clone()));
        layer
    }

    /// Whether what is not yet flushed has reached `times` the size at which it should be.
    pub fn backlog_reaches(&self, times: usize) -> bool {
        let view = self.view.borrow();
        let journal_bytes = (REPLAY_SEGMENTS * self.shape.get().segment_bytes).min(REPLAY_BYTES);
        self.fresh.borrow().journal_bytes >= times as u64 * journal_bytes
            || self.journal.used.borrow().len() >= times * USED_SEGMENTS
            || view.layers.len() >= times * LAYERS
            || view.layers.iter().map(|layer| layer.len()).sum::<usize>()
                >= times * self.resources.layer_entries()
    }

    pub fn check(&self) -> Result<()> {
        self.halted.borrow().clone().map_or(Ok(()), Err)
    }

    /// Stops the store for good. To its segments this is no different from a crash.
    pub fn halt(&self, why: Error) {
        if self.halted.borrow().is_some() {
            return;
        }
        self.halted.replace(Some(why));
        self.tasks.take().iter().for_each(AbortHandle::abort);
        self.journal.queue.take();
        self.pool().confer(Outlook::default());
        self.resources.stores.set(self.resources.stores.get() - 1);
        self.progress.notify_waiters();
    }

    pub fn halt_fenced(&self) {
        self.halt(varve_io::error!(Unavailable, "{} has a newer owner", self.pool().store()));
    }

    /// Waits until `done`, or until the store halts.
    pub async fn wait_until(&self, done: impl Fn() -> bool) -> Result<()> {
        while self.check().is_ok() && !done() {
            self.progress.notified().await;
        }
        self.check()
    }
}
