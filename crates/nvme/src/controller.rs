//! One host's association with a subsystem: its state, its life, and its notices.
//!
//! Invariant: when any of its queues is lost, the session is fenced and all the others end. The host
//! sends their commands again elsewhere, and none of them may land afterwards.

use crate::command::Reply;
use crate::queue::Queue;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep};
use varve_client::Client;
use varve_fabric::{Unit, Visitor, breach};
use varve_volume::Profile;

pub const QUEUE_DEPTH: u16 = 128;
pub const MOST_IO_QUEUES: u16 = 8;
pub const MOST_EVENT_REQUESTS: usize = 4;
const MOST_RESERVATION_NOTICES: usize = 64;
const DISCOVERY_PATIENCE: Duration = Duration::from_secs(120);

/// Each is the id of the log that tells more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Resized = 0x04,
    PathsChanged = 0x0c,
    Reservations = 0x80,
}

#[derive(Default)]
pub struct State {
    /// The CC property.
    pub configuration: u32,
    pub features: BTreeMap<u8, u32>,
    pub event_requests: Vec<u16>,
    /// Those whose log has not been read since, and whether the host has been told.
    pub events: BTreeMap<Event, bool>,
    pub path_changes: u64,
    /// Each is its number and its type.
    pub reservation_notices: VecDeque<(u64, u8)>,
    reservation_count: u64,
    queues: BTreeMap<u16, Weak<Queue>>,
    seen: Option<Rc<Profile>>,
}

pub struct Controller {
    pub id: u16,
    pub client: Client,
    pub visitor: Visitor,
    /// `None` in a controller for discovery.
    pub unit: Option<Rc<Unit>>,
    pub host_id: [u8; 16],
    pub state: RefCell<State>,
    /// The keep-alive timeout. Zero turns it off.
    pub patience: Cell<Duration>,
    pub has_heard: Cell<bool>,
    has_ended: Sender<bool>,
}

impl Controller {
    pub fn new(
        id: u16,
        client: Client,
        visitor: Visitor,
        unit: Option<Rc<Unit>>,
        host_id: [u8; 16],
        patience: Duration,
    ) -> Self {
        let state = State { seen: unit.as_ref().map(|unit| unit.profile()), ..State::default() }.into();
        let patience =
            if unit.is_none() && patience.is_zero() { DISCOVERY_PATIENCE } else { patience }.into();
        Self {
            id,
            client,
            visitor,
            unit,
            host_id,
            state,
            patience,
            has_heard: true.into(),
            has_ended: Sender::new(false),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.state.borrow().configuration & 1 != 0
    }

    pub fn may_add_queue(&self, id: u16) -> bool {
        let is_free = id <= MOST_IO_QUEUES && !self.state.borrow().queues.contains_key(&id);
        is_free && self.is_enabled() && !*self.has_ended.borrow()
    }

    pub fn add_queue(&self, queue: &Rc<Queue>) {
        self.state.borrow_mut().queues.insert(queue.id, Rc::downgrade(queue));
    }

    fn queues(&self) -> Vec<Rc<Queue>> {
        self.state.borrow().queues.values().filter_map(Weak::upgrade).collect()
    }

    /// A host that leaves in good order closes its I/O queues, and then shuts down through the admin queue.
    pub fn lose_queue(&self, id: u16) {
        self.unit.iter().for_each(|unit| unit.fence());
        self.queues().iter().filter(|queue| queue.id > 0).for_each(|queue| queue.wire.hang_up(None));
        if id == 0 {
            self.has_ended.send_replace(true);
        }
    }

    pub fn has_io_queues(&self) -> bool {
        self.state.borrow().queues.len() > 1
    }

    pub fn end(&self, cause: io::Error) {
        self.queues().iter().find(|queue| queue.id == 0).inspect(|admin| admin.wire.hang_up(Some(cause)));
        self.lose_queue(0);
    }

    pub async fn watch(self: Rc<Self>) {
        let mut has_ended = self.has_ended.subscribe();
        let ended = async { drop(has_ended.wait_for(|has_ended| *has_ended).await) };
        let follow = async {
            match &self.unit {
                Some(unit) => unit.watch(ended, || self.notice(false)).await,
                None => {
                    ended.await;
                    None
                }
            }
        };
        let silence = async {
            let mut heard = Instant::now();
            while self.patience.get().is_zero() || heard.elapsed() <= self.patience.get() {
                sleep(Duration::from_secs(1)).await;
                heard = if self.has_heard.take() { Instant::now() } else { heard };
            }
            self.end(breach("it sent no keep-alive in time"));
            std::future::pending().await
        };
        if let Some(error) = tokio::select! { lost = follow => lost, never = silence => never } {
            self.end(io::Error::other(error.message));
        }
    }

    /// Looks for what has changed. A host is not told of the changes to reservations that are its `own`.
    pub fn notice(&self, is_own: bool) {
        let Some(unit) = &self.unit else { return };
        let (mut state, new) = (self.state.borrow_mut(), unit.profile());
        let old = state.seen.replace(new.clone()).expect("it is set with the unit");
        let notice =
            crate::reserve::notice(&old.settings.reservations, &new.settings.reservations, &unit.nexus);
        let is_wanted =
            |kind: &u8| !is_own && state.features.get(&0x82).is_none_or(|mask| mask >> kind & 1 == 0);
        if let Some(kind) = notice.filter(is_wanted) {
            state.reservation_count += 1;
            let number = state.reservation_count;
            state.reservation_notices.truncate(MOST_RESERVATION_NOTICES - 1);
            state.reservation_notices.push_back((number, kind));
            state.events.entry(Event::Reservations).or_default();
        }
        if old.size_bytes != new.size_bytes {
            state.events.entry(Event::Resized).or_default();
        }
        if old.owner != new.owner {
            state.path_changes += 1;
            state.events.entry(Event::PathsChanged).or_default();
        }
        drop(state);
        self.announce();
    }

    /// Answers requests for events, as far as there are both.
    pub fn announce(&self) {
        let Some(admin) = self.queues().into_iter().find(|queue| queue.id == 0) else { return };
        let State { events, event_requests, features, .. } = &mut *self.state.borrow_mut();
        let enabled = features.get(&0x0b).copied().unwrap_or(0);
        for (&event, is_told) in events.iter_mut().filter(|(_, is_told)| !**is_told) {
            let (is_enabled, code) = match event {
                Event::Resized => (enabled & 1 << 8 != 0, 0x0002),
                Event::PathsChanged => (enabled & 1 << 11 != 0, 0x0302),
                Event::Reservations => (true, 0x0006),
            };
            if let Some(request) = event_requests.pop_if(|_| is_enabled) {
                *is_told = true;
                admin.complete(request, Ok(Reply::of((event as u32) << 16 | code)));
            }
        }
    }
}
