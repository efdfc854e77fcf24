//! Work that waits for Ceph or the cold tier. It runs beside upkeep, which an outage must not stop.
//!
//! Invariant: until its move has been adopted or dropped, an errand's victims take part in no other,
//! and the sweep spares the segment that it makes.

use super::Upkeep;
use super::clean::{Move, Packed, pack};
use std::time::Duration;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::Instant;
use varve_io::{Result, error};
use varve_pool::{Layout, PoolError};

/// Listing costs Ceph a pass over its whole pool, and a bucket's owner money.
const LIST_EVERY: Duration = Duration::from_secs(6 * 3600);
const LIST_AGAIN: Duration = Duration::from_secs(30);

/// Ends its task when it is dropped.
struct Task<T>(JoinHandle<T>);

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<T> Task<T> {
    async fn finish(mut self) -> Option<T> {
        match (&mut self.0).await {
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            outcome => outcome.ok(),
        }
    }
}

struct Errand {
    number: u64,
    victims: Vec<u64>,
    task: Task<Result<Packed>>,
}

#[derive(Default)]
pub struct Errands {
    moving: Option<Errand>,
    listing: Option<Task<Result<Vec<Layout>, PoolError>>>,
    listed: Option<Instant>,
}

impl Upkeep {
    pub(super) fn is_on_errand(&self, number: u64) -> bool {
        self.errands
            .moving
            .as_ref()
            .is_some_and(|errand| errand.number == number || errand.victims.contains(&number))
    }

    /// `None` if there is no errand, and else whether it has ended.
    pub(super) fn errand_has_ended(&self) -> Option<bool> {
        self.errands.moving.as_ref().map(|errand| errand.task.0.is_finished())
    }

    pub(super) fn begin_errand(&mut self, order: Move) {
        let (owner, number, victims) = (self.owner.clone(), self.owner.next_number(), order.victims.clone());
        owner.desk.unsettled_cold.set(true);
        let task = spawn_local(async move {
            let _turn = owner.resources.errands.acquire().await;
            let packed = pack(&owner, order, number).await;
            owner.desk.wake.notify_one();
            packed
        });
        self.errands.moving = Some(Errand { number, victims, task: Task(task) });
    }

    pub(super) async fn finish_errand(&mut self) -> Result<()> {
        let errand = self.errands.moving.take().expect("it has ended");
        let adopted = match errand.task.finish().await {
            Some(Ok(packed)) => self.adopt(packed).await,
            Some(Err(error)) => Err(error),
            None => Err(error!(Unavailable, "the node is stopping")),
        };
        adopted.inspect_err(|_| self.owner.desk.litter.set(true))
    }

    /// It holds a view, and so keeps condemned segments from being deleted.
    pub(super) fn drop_errand(&mut self) {
        if self.errands.moving.take().is_some() {
            self.owner.desk.litter.set(true);
            self.owner.desk.sweep_wanted.set(true);
        }
    }

    /// Starts a listing when one is due. Returns whether one has ended.
    pub(super) fn tend_listing(&mut self) -> bool {
        if let Some(listing) = &self.errands.listing {
            return listing.0.is_finished();
        }
        let pause = if self.owner.desk.litter.get() { LIST_AGAIN } else { LIST_EVERY };
        if self.errands.listed.is_none_or(|at| at.elapsed() >= pause) {
            self.errands.listed = Some(Instant::now());
            self.owner.desk.litter.set(false);
            self.errands.listing = self.owner.pool().list_outside().map(|listing| Task(spawn_local(listing)));
        }
        false
    }

    /// What a listing that has ended has found.
    pub(super) async fn take_listing(&mut self) -> Vec<Layout> {
        let Some(listing) = self.errands.listing.take_if(|listing| listing.0.is_finished()) else {
            return vec![];
        };
        let found = listing.finish().await.and_then(Result::ok);
        self.owner.desk.litter.update(|litter| litter || found.is_none());
        found.unwrap_or_default()
    }
}
