//! The requests of one connection that storage is working on.
//!
//! They run inside the connection's task. Unlike a task or a `FuturesUnordered` entry for each, a
//! slot is allocated once, and its future is first polled the moment it arrives.
//!
//! Invariants: a future leaves only by finishing, and the set stays with the task that made it.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// The most requests that a connection has between arrival and reply. Further ones wait in its socket.
pub(crate) const MAX_IN_FLIGHT: usize = 128;
/// An empty slot is not charged to the budget, so only so many keep their memory for the next request.
pub(crate) const KEPT_SLOTS_PER_CORE: usize = 2048;

pub(crate) struct Flight<'a, F> {
    slots: Vec<Slot<F>>,
    /// The slots below this keep their memory when empty.
    kept: usize,
    /// How many more slots the core's connections may keep.
    allowance: &'a Cell<usize>,
    /// A bit for each slot in use.
    busy: u128,
    bell: Arc<Bell>,
}

struct Slot<F> {
    future: Option<Pin<Box<Option<F>>>>,
    waker: Waker,
}

/// A bit for each slot that was woken, and the task to tell.
struct Bell {
    woken: [AtomicU64; MAX_IN_FLIGHT / 64],
    task: Waker,
}

struct SlotWaker {
    bell: Arc<Bell>,
    index: usize,
}

impl Wake for SlotWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.bell.woken[self.index / 64].fetch_or(1 << (self.index % 64), Ordering::AcqRel) == 0 {
            self.bell.task.wake_by_ref();
        }
    }
}

impl<F> Drop for Flight<'_, F> {
    fn drop(&mut self) {
        self.allowance.update(|left| left + self.kept);
    }
}

impl<'a, F: Future> Flight<'a, F> {
    pub fn new(task: Waker, allowance: &'a Cell<usize>) -> Self {
        let bell = Arc::new(Bell { woken: Default::default(), task });
        Self { slots: Vec::new(), kept: 0, allowance, busy: 0, bell }
    }

    pub fn len(&self) -> usize {
        self.busy.count_ones() as usize
    }

    /// Runs `future` as far as it goes, and gives its output if that is to the end.
    pub fn start(&mut self, future: F) -> Option<F::Output> {
        let index = self.busy.trailing_ones() as usize;
        assert!(index < MAX_IN_FLIGHT, "too many requests in flight");
        if index == self.slots.len() {
            let waker = Arc::new(SlotWaker { bell: self.bell.clone(), index }).into();
            self.slots.push(Slot { future: None, waker });
        }
        if index == self.kept && self.allowance.get() > 0 {
            self.allowance.update(|left| left - 1);
            self.kept += 1;
        }
        self.busy |= 1 << index;
        self.slots[index].future.get_or_insert_with(|| Box::pin(None)).set(Some(future));
        self.poll_slot(index)
    }

    /// Runs the futures that were woken.
    pub fn advance(&mut self, mut finished: impl FnMut(F::Output)) {
        for word in 0..self.bell.woken.len() {
            let mut woken = self.bell.woken[word].swap(0, Ordering::AcqRel);
            while woken != 0 {
                if let Some(output) = self.poll_slot(word * 64 + woken.trailing_zeros() as usize) {
                    finished(output);
                }
                woken &= woken - 1;
            }
        }
    }

    fn poll_slot(&mut self, index: usize) -> Option<F::Output> {
        let slot = &mut self.slots[index];
        // A late wake-up may find the slot empty.
        let place = slot.future.as_mut()?;
        let Poll::Ready(output) = place.as_mut().as_pin_mut()?.poll(&mut Context::from_waker(&slot.waker))
        else {
            return None;
        };
        if index < self.kept {
            place.set(None);
        } else {
            slot.future = None;
        }
        self.busy &= !(1 << index);
        Some(output)
    }
}
