//! The core's io_uring.
//!
//! Invariant: memory and files lent to the kernel stay owned by their operation until it
//! completes, even when its future is dropped first.
//!
//! Operations are only queued here. One driver task submits them, so all that the other tasks
//! queued in a turn of the event loop share a system call.

use crate::slots::{Slot, Slots, may_pin_freely};
use crate::vigil::{Turn, Vigil};
use io_uring::{IoUring, squeue};
use slab::Slab;
use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Instant;
use tokio::io::{Interest, unix::AsyncFd};

const SUBMISSION_ENTRIES: u32 = 512;

static FELL_BACK: AtomicBool = AtomicBool::new(false);

thread_local!(static RING: RefCell<Option<Ring>> = const { RefCell::new(None) });

/// `io_uring`, or `threads` if a core could not have one.
pub fn engine_name() -> &'static str {
    if FELL_BACK.load(Ordering::Relaxed) { "threads" } else { "io_uring" }
}

struct Ring {
    uring: IoUring,
    /// Not yet in the kernel's queue. Callers bound their own operations in flight.
    queued: VecDeque<squeue::Entry>,
    operations: Slab<Operation>,
    in_flight_bytes: usize,
    /// Operations that the kernel has.
    under_way: usize,
    slots: Option<Arc<Slots>>,
    driver: Option<Waker>,
}

struct Operation {
    state: State,
    bytes: usize,
    _lent: Rc<dyn Any>,
}

enum State {
    Waiting(Option<Waker>),
    Abandoned,
    Done(i32),
}

pub(crate) fn install() {
    let made = if std::env::var_os("VARVE_NO_IO_URING").is_some() {
        Err(io::Error::other("VARVE_NO_IO_URING is set"))
    } else {
        IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .build(SUBMISSION_ENTRIES)
            .or_else(|_| IoUring::new(SUBMISSION_ENTRIES))
    };
    let register = |uring: IoUring| {
        // SAFETY: the ring lives in `RING` until the thread ends, which is after its tasks do.
        Ok((unsafe { AsyncFd::register_with_interest(uring.as_raw_fd(), Interest::READABLE) }?, uring))
    };
    match made.and_then(register) {
        Ok((readiness, uring)) => {
            let ring = Ring {
                slots: register_slots(&uring),
                under_way: 0,
                uring,
                queued: VecDeque::new(),
                operations: Slab::new(),
                in_flight_bytes: 0,
                driver: None,
            };
            RING.set(Some(ring));
            tokio::task::spawn_local(drive(readiness));
        }
        Err(error) => {
            if !FELL_BACK.swap(true, Ordering::Relaxed) {
                tracing::warn!("io_uring is not available ({error}); using a slower pool of threads");
            }
        }
    }
}

fn register_slots(uring: &IoUring) -> Option<Arc<Slots>> {
    let slots = may_pin_freely().then(Slots::new)?;
    // SAFETY: the ring keeps the slots, and is dropped before them.
    unsafe { uring.submitter().register_buffers(&[slots.region()]) }.ok().map(|()| slots)
}

/// Memory for a read of `length` bytes, in the ring's registered buffer 0.
pub(crate) fn slot(length: usize) -> Option<Slot> {
    RING.with_borrow(|ring| ring.as_ref()?.slots.as_ref()?.take(length))
}

pub(crate) fn installed() -> bool {
    RING.with_borrow(Option::is_some)
}

fn with_ring<T>(act: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| act(ring.as_mut().expect("this thread has a ring")))
}

/// Queues `entry`, which moves some `bytes`.
///
/// # Safety
/// `lent` must keep alive all the memory and files that `entry` names.
pub(crate) unsafe fn submit(entry: squeue::Entry, bytes: usize, lent: Rc<dyn Any>) -> Completion {
    with_ring(|ring| {
        let key = ring.operations.insert(Operation { state: State::Waiting(None), bytes, _lent: lent });
        ring.queued.push_back(entry.user_data(key as u64));
        ring.in_flight_bytes += bytes;
        if let Some(driver) = ring.driver.take() {
            driver.wake();
        }
        Completion(Some(key))
    })
}

impl Ring {
    /// Submits and reaps.
    fn turn(&mut self) -> Turn {
        let (mut is_busy, overlaps) = (false, self.under_way > 0 && !self.queued.is_empty());
        loop {
            let mut submissions = self.uring.submission();
            while let Some(entry) = self.queued.front() {
                // SAFETY: `submit` keeps what the entry names in `operations`.
                if unsafe { submissions.push(entry) }.is_err() {
                    break;
                }
                self.queued.pop_front();
                self.under_way += 1;
            }
            let enter = !submissions.is_empty() || submissions.cq_overflow() || submissions.taskrun();
            drop(submissions);
            // Errors here are passing ones (interrupted, short of memory): the entries stay queued.
            let submitted = if enter { self.uring.submit().unwrap_or(0) } else { 0 };
            is_busy |= submitted > 0;
            for completion in self.uring.completion() {
                is_busy = true;
                self.under_way -= 1;
                let key = completion.user_data() as usize;
                self.in_flight_bytes -= self.operations[key].bytes;
                match std::mem::replace(&mut self.operations[key].state, State::Done(completion.result())) {
                    State::Waiting(Some(waker)) => waker.wake(),
                    State::Abandoned => drop(self.operations.remove(key)),
                    State::Waiting(None) | State::Done(_) => {}
                }
            }
            if self.queued.is_empty() || submitted == 0 {
                return Turn { is_busy, overlaps, in_flight_bytes: self.in_flight_bytes };
            }
        }
    }

    fn has_work(&mut self) -> bool {
        let submissions = self.uring.submission();
        let unsent = !submissions.is_empty() || submissions.cq_overflow();
        drop(submissions);
        unsent || !self.queued.is_empty() || !self.uring.completion().is_empty()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        if self.in_flight_bytes > 0 {
            // The kernel may still use their buffers.
            std::mem::forget(std::mem::take(&mut self.operations));
        }
    }
}

async fn drive(readiness: AsyncFd<i32>) {
    let mut vigil = Vigil::new(Instant::now());
    loop {
        if vigil.polls(with_ring(Ring::turn), Instant::now) || with_ring(Ring::has_work) {
            tokio::task::yield_now().await;
            continue;
        }
        std::future::poll_fn(|context| {
            while let Poll::Ready(Ok(mut ready)) = readiness.poll_read_ready(context) {
                ready.clear_ready();
            }
            with_ring(|ring| {
                if ring.has_work() {
                    return Poll::Ready(());
                }
                ring.driver = Some(context.waker().clone());
                Poll::Pending
            })
        })
        .await;
    }
}

/// Yields the number of bytes that an operation moved.
pub(crate) struct Completion(Option<usize>);

impl Future for Completion {
    type Output = io::Result<usize>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let key = self.0.expect("polled after completion");
        with_ring(|ring| {
            let State::Done(result) = ring.operations[key].state else {
                ring.operations[key].state = State::Waiting(Some(context.waker().clone()));
                return Poll::Pending;
            };
            ring.operations.remove(key);
            self.0 = None;
            Poll::Ready(usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)))
        })
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        let Some(key) = self.0 else { return };
        with_ring(|ring| match ring.operations[key].state {
            State::Done(_) => drop(ring.operations.remove(key)),
            _ => ring.operations[key].state = State::Abandoned,
        });
    }
}
