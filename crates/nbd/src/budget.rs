//! The bytes that requests may hold, shared by all connections.
//!
//! Invariants: a request takes its whole charge before any of its buffers exists, and never asks for
//! more, so nothing that holds bytes needs more to finish. Waiters are served in order of arrival,
//! so small requests cannot starve a large one.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::sync::Semaphore;

pub(crate) struct Budget {
    free: Semaphore,
    /// The most that one connection holds, unless in a single request.
    share_bytes: usize,
    waiters: AtomicUsize,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.min(Semaphore::MAX_PERMITS);
        Self { free: Semaphore::new(bytes), share_bytes: bytes / 2, waiters: AtomicUsize::new(0) }
    }
}

/// What one connection holds. Dropping it gives everything back.
pub(crate) struct Account<'a> {
    budget: &'a Budget,
    held_bytes: usize,
    wait: Option<Pin<Box<dyn Future<Output = ()> + 'a>>>,
}

impl<'a> Account<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        Self { budget, held_bytes: 0, wait: None }
    }

    /// Whether the connection's share has room. If not, its own requests must finish first.
    pub fn has_room(&self, bytes: u32) -> bool {
        self.held_bytes == 0 || self.held_bytes + bytes as usize <= self.budget.share_bytes
    }

    /// Takes `bytes`. After `Pending`, the next call must ask for the same number.
    pub fn poll_take(&mut self, cx: &mut Context, bytes: u32) -> Poll<()> {
        let budget = self.budget;
        if self.wait.is_none() {
            if let Ok(permit) = budget.free.try_acquire_many(bytes) {
                permit.forget();
            } else {
                budget.waiters.fetch_add(1, Relaxed);
                self.wait = Some(Box::pin(async move {
                    budget.free.acquire_many(bytes).await.expect("the budget is never closed").forget();
                }));
            }
        }
        if let Some(wait) = &mut self.wait {
            ready!(wait.as_mut().poll(cx));
            self.stop_waiting();
        }
        self.held_bytes += bytes as usize;
        Poll::Ready(())
    }

    pub fn stop_waiting(&mut self) {
        if self.wait.take().is_some() {
            self.budget.waiters.fetch_sub(1, Relaxed);
        }
    }

    pub fn give_back(&mut self, bytes: usize) {
        if bytes > 0 {
            self.held_bytes -= bytes;
            self.budget.free.add_permits(bytes);
        }
    }

    pub fn others_wait(&self) -> bool {
        self.budget.waiters.load(Relaxed) > usize::from(self.wait.is_some())
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
        self.give_back(self.held_bytes);
    }
}
