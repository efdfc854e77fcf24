//! What a kind of dataset brings to a move, and how the copy catches up with the writers.
//!
//! Invariant: every writer holds a lock on some of the dataset's keys until its change is visible, so
//! whoever holds all of them sees no change.

use crate::attributes::Kind;
use crate::directory::Target;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};
use varve_client::Client;
use varve_io::{Result, fail};
use varve_store::{Access, DatasetId, Key, Moment, RangeGuard, Store, Transfer};

/// How long writers are held at a time.
const HOLD: Duration = Duration::from_millis(400);
/// If the rest cannot be copied in that time, it doubles after this many tries.
const TRIES: u32 = 8;

/// The dataset that is being copied.
pub struct Source {
    pub store: Store,
    pub dataset: DatasetId,
    pub transfer: Rc<Transfer>,
}

/// Writes a dataset's contents to its copy. It runs on the old store's core.
pub trait Copier: Sized + 'static {
    const KIND: Kind;
    /// Of the operation that starts a move of this kind.
    const METHOD: u16;
    /// What writers have done, and the copy lacks.
    type Changes;

    fn begin(client: &Client, copy: &Target) -> impl Future<Output = Result<Self>>;

    /// Brings the copy from what the dataset was at `from`, or from nothing, to what it is at `to`.
    /// On the way to the present it starts to note changes, and calls [`Source::catch_up`] often.
    fn copy_moment(
        &self,
        source: &Source,
        from: Option<Moment>,
        to: Moment,
    ) -> impl Future<Output = Result<()>>;

    /// Those since the last call.
    fn take_changes(&self, source: &Source) -> Self::Changes;

    /// Whether writers should wait while these are copied.
    fn is_much(changes: &Self::Changes) -> bool;

    fn copy_changes(&self, source: &Source, changes: Self::Changes) -> impl Future<Output = Result<()>>;
}

impl Source {
    pub fn check_exists(&self) -> Result<()> {
        if self.store.catalog().get(self.dataset).is_none() {
            fail!(NotFound, "it has been deleted");
        }
        Ok(())
    }

    fn hold_writers(&self) -> impl Future<Output = RangeGuard<'_>> {
        self.store.lock(Key::all_of(self.dataset), Access::Alone)
    }

    /// Copies what has been written since the last time.
    pub async fn catch_up<C: Copier>(&self, copier: &C) -> Result<()> {
        let changes = copier.take_changes(self);
        let behind = C::is_much(&changes);
        let mut work = pin!(copier.copy_changes(self, changes));
        if !behind {
            return work.await;
        }
        let hold = async || {
            loop {
                // Each time, those who have been waiting get their turn first.
                let _ =
                    timeout(HOLD, async { (self.hold_writers().await, std::future::pending::<()>().await) })
                        .await;
            }
        };
        tokio::select! {
            biased;
            outcome = &mut work => outcome,
            never = hold() => never,
        }
    }

    /// Completes the copy and runs `last` with the writers held back, as they stay until the guard
    /// is dropped.
    pub(super) async fn finish(
        &self,
        copier: &impl Copier,
        last: impl AsyncFn() -> Result<()>,
    ) -> Result<RangeGuard<'_>> {
        let mut tries = 0;
        loop {
            self.catch_up(copier).await?;
            let deadline = Instant::now() + HOLD * (1 << (tries / TRIES).min(8));
            tries += 1;
            let Ok(guard) = timeout_at(deadline, self.hold_writers()).await else { continue };
            let mut rest: Pin<&mut _> = pin!(async {
                // A write whose caller has gone may still be in the journal's queue.
                self.store.barrier().await?;
                copier.copy_changes(self, copier.take_changes(self)).await?;
                last().await
            });
            if let Ok(outcome) = timeout_at(deadline, &mut rest).await {
                return outcome.map(|()| guard);
            }
            drop(guard);
            rest.await?;
        }
    }
}
