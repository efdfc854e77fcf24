//! The commands in progress, their order, and task management.
//!
//! Invariant: an abort is answered only when its commands can no longer change the volume. One that has
//! reached the volume is waited for, and gets its status first.

use crate::pdu::{FINAL, Header, TRANSFER_TAG};
use crate::session::{QUEUE_DEPTH, Session, TOO_MANY_IMMEDIATE};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::rc::Rc;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use varve_fabric::Charge;

/// Immediate commands and task management come on top of the window.
const MOST_TASKS: u32 = QUEUE_DEPTH + 16;

/// The data that an R2T has asked for.
pub struct Burst {
    pub transfer_tag: u32,
    pub data: Vec<u8>,
    pub end: usize,
    pub pdus: u32,
    pub is_sound: bool,
    /// It goes where the buffer goes.
    pub charge: Option<Charge>,
    pub done: Option<oneshot::Sender<Burst>>,
}

struct Task {
    arrival: u64,
    is_ordered: bool,
    is_running: bool,
    burst: Option<Box<Burst>>,
}

/// A tag may be used again once its command has been aborted, so a task is known by its arrival too.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub tag: u32,
    pub arrival: u64,
}

#[derive(Default)]
pub struct Tasks {
    all: RefCell<FxHashMap<u32, Task>>,
    arrivals: Cell<u64>,
    ordered: Cell<u32>,
    managing: Cell<u32>,
    changed: Notify,
}

impl Tasks {
    pub fn count(&self) -> u32 {
        self.all.borrow().len() as u32 + self.managing.get()
    }

    pub fn is_full(&self) -> bool {
        self.count() >= MOST_TASKS
    }

    /// `None` if the tag is in use.
    pub fn begin(&self, tag: u32, is_ordered: bool) -> Option<Ticket> {
        let mut all = self.all.borrow_mut();
        let Entry::Vacant(place) = all.entry(tag) else { return None };
        let arrival = self.arrivals.replace(self.arrivals.get() + 1);
        place.insert(Task { arrival, is_ordered, is_running: false, burst: None });
        self.ordered.update(|count| count + u32::from(is_ordered));
        Some(Ticket { tag, arrival })
    }

    fn with<T>(&self, ticket: Ticket, look: impl FnOnce(&mut Task) -> T) -> Option<T> {
        self.all.borrow_mut().get_mut(&ticket.tag).filter(|task| task.arrival == ticket.arrival).map(look)
    }

    /// Says whether it had not been aborted.
    pub fn finish(&self, ticket: Ticket) -> bool {
        let Some(is_ordered) = self.with(ticket, |task| task.is_ordered) else { return false };
        self.ordered.update(|count| count - u32::from(is_ordered));
        self.all.borrow_mut().remove(&ticket.tag);
        self.changed.notify_waiters();
        true
    }

    pub async fn aborted(&self, ticket: Ticket) {
        while self.with(ticket, |_| ()).is_some() {
            self.changed.notified().await;
        }
    }

    pub fn has_order(&self) -> bool {
        self.ordered.get() > 0
    }

    /// An ordered task waits for all earlier ones, and all later ones wait for it.
    pub async fn turn(&self, ticket: Ticket) {
        while let Some(is_ordered) = self.with(ticket, |task| task.is_ordered)
            && self
                .all
                .borrow()
                .values()
                .any(|other| other.arrival < ticket.arrival && (is_ordered || other.is_ordered))
        {
            self.changed.notified().await;
        }
    }

    /// `None` if it has been aborted. From now on it cannot be.
    pub fn run(&self, ticket: Ticket) -> Option<()> {
        self.with(ticket, |task| task.is_running = true)
    }

    pub fn expect(&self, ticket: Ticket, burst: Box<Burst>) -> Option<()> {
        self.with(ticket, |task| task.burst = Some(burst))
    }

    pub fn take_burst(&self, tag: u32, transfer_tag: u32) -> Option<(Ticket, Box<Burst>)> {
        let mut all = self.all.borrow_mut();
        let task = all.get_mut(&tag)?;
        Some((
            Ticket { tag, arrival: task.arrival },
            task.burst.take_if(|burst| burst.transfer_tag == transfer_tag)?,
        ))
    }

    /// Aborts one task or all, at once. The future waits for those that run, and says whether any did not.
    pub fn abort(&self, only: Option<u32>) -> impl Future<Output = bool> {
        let is_meant = |(tag, _): &(&u32, &Task)| only.is_none_or(|only| only == **tag);
        let ticket = |(&tag, task): (&u32, &Task)| (Ticket { tag, arrival: task.arrival }, task.is_running);
        let meant: Vec<_> = self.all.borrow().iter().filter(is_meant).map(ticket).collect();
        let stopped = meant.iter().filter(|(ticket, is_running)| !is_running && self.finish(*ticket)).count();
        async move {
            for (ticket, _) in meant {
                self.aborted(ticket).await;
            }
            stopped > 0
        }
    }
}

const COMPLETE: u8 = 0;
const NO_SUCH_TASK: u8 = 1;
const NO_SUCH_UNIT: u8 = 2;
const NO_REASSIGNMENT: u8 = 4;
const NOT_SUPPORTED: u8 = 5;
const REJECTED: u8 = 255;

impl Session {
    pub fn manage(self: &Rc<Self>, header: Header) {
        if self.tasks.is_full() {
            return self.reject(&header, TOO_MANY_IMMEDIATE);
        }
        let (session, function) = (self.clone(), header.0[1] & 0x7f);
        self.tasks.managing.update(|count| count + 1);
        spawn_local(async move {
            let (tasks, disk) =
                (&session.tasks, session.disk.as_ref().expect("only a disk's session manages"));
            let response = match function {
                1 | 2 | 4 | 5 if header.lun() != 0 => NO_SUCH_UNIT,
                1 if tasks.abort(Some(header.word(TRANSFER_TAG))).await => COMPLETE,
                1 => NO_SUCH_TASK,
                2 | 4..=7 => {
                    tasks.abort(None).await;
                    if function < 5 || disk.reset().await.is_ok() { COMPLETE } else { REJECTED }
                }
                8 => NO_REASSIGNMENT,
                _ => NOT_SUPPORTED,
            };
            tasks.managing.update(|count| count - 1);
            session.respond(header.response(FINAL).with_byte(2, response), &[]);
            // A cold reset ends the connection.
            if function == 7 {
                session.wire.hang_up(None);
            }
        });
    }
}
