//! Copies a volume's blocks, and keeps up with its writers.
//!
//! Invariant: a block that differs in the copy is yet to be scanned, or is among the transfer's
//! changes. Two writes to one block of the copy are never under way at once.

use crate::rules::MAX_SIZE_BYTES;
use crate::volume::Volume;
use futures_util::future::try_join_all;
use std::pin::{Pin, pin};
use std::time::Duration;
use tokio::time::timeout;
use varve_io::{Result, breathe, fail};
use varve_store::{Access, BLOCK_BYTES, Changed, DatasetId, Key, Moment, RangeGuard, Store, Transfer};

const BLOCK: u64 = BLOCK_BYTES as u64;
const WRITE_BLOCKS: u64 = 256;
/// How much is copied at once: this many blocks, in at most so many writes.
const BATCH_BLOCKS: u64 = 1024;
const BATCH_WRITES: usize = 256;
/// Writers are held back while more batches than this wait to be copied.
const BEHIND_BATCHES: usize = 2;
/// How long they are held at a time.
const HOLD: Duration = Duration::from_millis(400);
/// If the rest cannot be copied in that time, it doubles after this many tries.
const TRIES: u32 = 8;

pub struct Copier<'a> {
    pub store: &'a Store,
    pub dataset: DatasetId,
    pub transfer: &'a Transfer,
    /// The copy.
    pub volume: Volume,
}

/// Takes the next batch off the end of `changes`.
fn take_batch(changes: &mut Vec<Changed>) -> Vec<Changed> {
    let (mut batch, mut blocks) = (Vec::new(), 0);
    while batch.len() < BATCH_WRITES
        && blocks < BATCH_BLOCKS
        && let Some(mut next) = changes.pop()
    {
        if !next.hole {
            let end = next.blocks.end.min(next.blocks.start + WRITE_BLOCKS);
            changes.extend(
                (end < next.blocks.end).then_some(Changed { blocks: end..next.blocks.end, hole: false }),
            );
            (next.blocks.end, blocks) = (end, blocks + end - next.blocks.start);
        }
        batch.push(next);
    }
    batch
}

fn is_much(changes: &[Changed]) -> bool {
    let data = changes.iter().filter(|changed| !changed.hole);
    changes.len() > BEHIND_BATCHES * BATCH_WRITES
        || data.map(|changed| changed.blocks.end - changed.blocks.start).sum::<u64>()
            > BEHIND_BATCHES as u64 * BATCH_BLOCKS
}

impl<'a> Copier<'a> {
    fn key(&self, block: u64) -> Key {
        Key::new(self.dataset, 0, block)
    }

    async fn copy_batch(&self, batch: Vec<Changed>, moment: Moment) -> Result<()> {
        if self.store.catalog().get(self.dataset).is_none() {
            fail!(NotFound, "it has been deleted");
        }
        let copy = async |Changed { blocks, hole }| {
            let (offset, count) = (blocks.start * BLOCK, blocks.end - blocks.start);
            if hole {
                return self.volume.zero(offset, count * BLOCK).await;
            }
            let data = self.store.read(self.key(blocks.start), count, moment).await?.concat();
            self.volume.write(offset, data.into()).await?;
            self.transfer.copied_bytes.update(|bytes| bytes + count * BLOCK);
            Ok(())
        };
        // A write that is dropped may still land, but after an error the copy is not used.
        try_join_all(batch.into_iter().map(copy)).await.map(drop)
    }

    async fn copy_all(&self, mut changes: Vec<Changed>, moment: Moment) -> Result<()> {
        changes.reverse();
        while !changes.is_empty() {
            self.copy_batch(take_batch(&mut changes), moment).await?;
        }
        Ok(())
    }

    /// Brings the copy from what the volume was at `from`, or from nothing, to what it is at `to`.
    pub async fn copy_moment(&self, from: Option<Moment>, to: Moment) -> Result<()> {
        if to == Moment::NOW {
            self.transfer.watch(self.key(0));
        }
        let (mut block, mut span, end) = (0, MAX_SIZE_BYTES / BLOCK, MAX_SIZE_BYTES / BLOCK);
        while block < end {
            let (changes, covered) =
                self.store.differences(self.key(block), span.min(end - block), from, to).await?;
            (block, span) = (block + covered, covered.saturating_mul(2));
            // Holes go first. Later, one could wipe out a write that has been copied meanwhile.
            let (holes, mut data): (Vec<_>, _) = changes.into_iter().partition(|changed| changed.hole);
            self.copy_all(holes, to).await?;
            data.reverse();
            loop {
                self.copy_batch(take_batch(&mut data), to).await?;
                self.catch_up().await?;
                if data.is_empty() {
                    break;
                }
            }
            breathe().await;
        }
        Ok(())
    }

    fn hold_writers(&self) -> impl Future<Output = RangeGuard<'a>> {
        self.store.lock(Key::all_of(self.dataset), Access::Alone)
    }

    /// Copies what has been written since the last time.
    async fn catch_up(&self) -> Result<()> {
        let changes = self.transfer.take_changes();
        let behind = is_much(&changes);
        let mut work = pin!(self.copy_all(changes, Moment::NOW));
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
    pub async fn finish(&self, last: impl AsyncFn() -> Result<()>) -> Result<RangeGuard<'a>> {
        let mut tries = 0;
        loop {
            self.catch_up().await?;
            let deadline = tokio::time::Instant::now() + HOLD * (1 << (tries / TRIES).min(8));
            tries += 1;
            let Ok(guard) = tokio::time::timeout_at(deadline, self.hold_writers()).await else { continue };
            let mut rest: Pin<&mut _> = pin!(async {
                // A write whose caller has gone may still be in the journal's queue.
                self.store.barrier().await?;
                self.copy_all(self.transfer.take_changes(), Moment::NOW).await?;
                last().await
            });
            if let Ok(outcome) = tokio::time::timeout_at(deadline, &mut rest).await {
                return outcome.map(|()| guard);
            }
            drop(guard);
            rest.await?;
        }
    }
}
