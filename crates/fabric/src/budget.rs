//! The bytes that commands may hold.
//!
//! Invariant: a connection's reader waits only for bytes whose holders need no further input. Otherwise a
//! write that has its buffer could wait for data that lies, unread, behind a command that has none.

use crate::MAX_TRANSFER_BYTES;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each has a part of the budget to itself.
#[derive(Clone, Copy)]
pub enum Use {
    /// Reads, and writes that bring all their data.
    Whole,
    /// Data that is asked for. A reader never waits for this.
    Solicited,
    /// The data that a write brings while it waits to ask for the rest. Nobody waits for this.
    Partial,
}

const LEAST_PART_BYTES: usize = 2 * MAX_TRANSFER_BYTES as usize;

#[derive(Clone)]
pub struct Budget {
    parts: [Arc<Semaphore>; 3],
    part_bytes: usize,
}

/// Dropping it gives the bytes back.
pub struct Charge(#[expect(dead_code, reason = "it is only held")] [OwnedSemaphorePermit; 2]);

/// One volume's way to the budget, of which it gets half at most.
pub struct Account {
    own: Budget,
    shared: Budget,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self::of_parts((bytes.min(1 << 40) as usize / 3).max(LEAST_PART_BYTES))
    }

    fn of_parts(part_bytes: usize) -> Self {
        Self { parts: [(); 3].map(|()| Arc::new(Semaphore::new(part_bytes))), part_bytes }
    }

    pub fn account(&self) -> Account {
        Account { own: Self::of_parts(self.part_bytes / 2), shared: self.clone() }
    }
}

impl Account {
    pub fn try_take(&self, purpose: Use, bytes: u32) -> Option<Charge> {
        let take =
            |budget: &Budget| budget.parts[purpose as usize].clone().try_acquire_many_owned(bytes).ok();
        Some(Charge([take(&self.own)?, take(&self.shared)?]))
    }

    /// Waiters are served in order of arrival.
    pub async fn take(&self, purpose: Use, bytes: u32) -> Charge {
        assert!(bytes <= MAX_TRANSFER_BYTES);
        let take = async |budget: &Budget| {
            budget.parts[purpose as usize].clone().acquire_many_owned(bytes).await.expect("never closed")
        };
        Charge([take(&self.own).await, take(&self.shared).await])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_volume_takes_more_than_half_and_uses_do_not_starve_each_other() {
        let budget = Budget::new(0);
        let [one, two, three] = [(); 3].map(|()| budget.account());
        let held = [&one, &two].map(|account| account.try_take(Use::Solicited, MAX_TRANSFER_BYTES).unwrap());
        assert!(one.try_take(Use::Solicited, 1).is_none() && three.try_take(Use::Solicited, 1).is_none());
        assert!(one.try_take(Use::Whole, MAX_TRANSFER_BYTES).is_some());
        drop(held);
        assert!(three.try_take(Use::Solicited, MAX_TRANSFER_BYTES).is_some());
    }
}
