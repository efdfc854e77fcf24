//! Locks on ranges of keys, granted in the order asked for.
//!
//! Plain writes share their range. Whoever reads keys in order to write them takes it alone.

use crate::key::Key;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use tokio::sync::Notify;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Shared,
    Alone,
}

struct Ticket {
    number: u64,
    keys: Range<Key>,
    access: Access,
}

#[derive(Default)]
pub struct Locks {
    tickets: RefCell<VecDeque<Ticket>>,
    last_number: Cell<u64>,
    alone: Cell<usize>,
    released: Notify,
}

pub struct RangeGuard<'a> {
    locks: &'a Locks,
    number: u64,
}

impl Locks {
    pub async fn lock(&self, keys: Range<Key>, access: Access) -> RangeGuard<'_> {
        let number = self.last_number.get() + 1;
        self.last_number.set(number);
        self.alone.set(self.alone.get() + usize::from(access == Access::Alone));
        self.tickets.borrow_mut().push_back(Ticket { number, keys: keys.clone(), access });
        let guard = RangeGuard { locks: self, number };
        let blocks = |other: &Ticket| {
            let overlaps = other.keys.start < keys.end && keys.start < other.keys.end;
            other.number < number && overlaps && (access == Access::Alone || other.access == Access::Alone)
        };
        while self.alone.get() > 0 && self.tickets.borrow().iter().any(blocks) {
            self.released.notified().await;
        }
        guard
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        let mut tickets = self.locks.tickets.borrow_mut();
        let at = tickets.partition_point(|ticket| ticket.number < self.number);
        let ticket = tickets.remove(at).expect("a guard has a ticket");
        if self.locks.alone.get() > 0 {
            self.locks.released.notify_waiters();
        }
        self.locks.alone.set(self.locks.alone.get() - usize::from(ticket.access == Access::Alone));
    }
}
