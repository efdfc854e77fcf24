//! Copies what still waits, in order, at the owner and at the import's rate.
//!
//! Invariant: it writes a block only while it has it alone and finds that it waits. So it never overwrites
//! what a client has written. The cursor passes a block only once that is durable.

use super::waiting::{BLOCK, Importing, READ_BLOCKS};
use crate::exports::attributes;
use futures_util::future::join_all;
use std::ops::Range;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_dataset::copies::{Import, note};
use varve_io::{ErrorKind, Result};
use varve_store::{Access, Action, BLOCK_BYTES, DatasetId, Store, Transaction};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A step copies about this part of a second's allowance.
const STEPS_A_SECOND: u64 = 4;
const MARKS_AT_ONCE: usize = 256;

/// Returns when the volume needs its source no more, or is not here any more.
pub async fn run(store: &Store, id: DatasetId) {
    let (volume, mut last) = (Importing { store, id, session: None }, None::<Import>);
    while store.check_open().is_ok() {
        let state = volume.state().ok().flatten();
        if let Some(old) = last
            .filter(|old| state.as_ref().is_none_or(|new| (&new.source, new.node) != (&old.source, old.node)))
        {
            super::sources(store).release(&old).await;
        }
        let (Some(import), began) = (state, Instant::now()) else { return };
        let outcome = Box::pin(volume.step(&import)).await;
        note(store, id, |news| news.trouble = outcome.as_ref().err().map(ToString::to_string));
        match outcome {
            Ok(_) if import.bytes_per_second == 0 => varve_io::breathe().await,
            Ok(bytes) => {
                sleep(
                    Duration::from_secs_f64(bytes as f64 / import.bytes_per_second as f64)
                        .saturating_sub(began.elapsed()),
                )
                .await
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
        last = Some(import);
    }
}

impl Importing<'_> {
    /// Returns how much it has read from the source.
    async fn step(&self, import: &Import) -> Result<u64> {
        let (start, end) = (import.next_block, import.size_bytes.div_ceil(BLOCK));
        if start >= end {
            // A source that has gone is not needed any more, but one that has changed may have spoilt the copy.
            match super::sources(self.store).seek_data(import, import.size_bytes).await {
                Err(error) if error.kind == ErrorKind::Conflict => return Err(error),
                _ => self.remove_marks().await?,
            }
            // Whoever has waited for the end may take the source away at once.
            super::sources(self.store).release(import).await;
            return self.advance(None).await.map(|()| 0);
        }
        let most_blocks = match import.bytes_per_second {
            0 => READ_BLOCKS,
            rate => (rate / STEPS_A_SECOND / BLOCK).clamp(1, READ_BLOCKS),
        };
        let marked = self.marks(&(start..start + 1), 1).await?.pop().map_or(start, |mark| mark.end);
        let blocks = start..end.min(start + most_blocks);
        let waiting = self.waiting(&blocks).await?;
        let Some((first, last)) = waiting.first().zip(waiting.last()) else {
            return self.advance(Some(blocks.end.max(marked))).await.map(|()| 0);
        };
        let (blocks, mut next) = (first.start..last.end, blocks.end);
        let data = self.fetch(import, &waiting).await?;
        if data.iter().all(|byte| *byte == 0) {
            let offset_bytes = super::sources(self.store).seek_data(import, blocks.end * BLOCK).await?;
            next = next.max(offset_bytes / BLOCK);
        } else {
            self.fill(blocks, &data).await?;
        }
        self.advance(Some(next)).await.map(|()| data.len() as u64)
    }

    /// Writes those of the blocks that still wait, and are not zeros.
    async fn fill(&self, blocks: Range<u64>, data: &[u8]) -> Result<()> {
        let _range = self.store.lock(self.key(blocks.start)..self.key(blocks.end), Access::Alone).await;
        // A write whose caller has gone may still be in the journal's queue.
        self.store.settle().await?;
        let at = |block: u64| (block - blocks.start) as usize * BLOCK_BYTES;
        let is_data = |block: &u64| data[at(*block)..at(block + 1)].iter().any(|byte| *byte != 0);
        let wanted = Vec::from_iter(self.waiting(&blocks).await?.into_iter().flatten().filter(is_data));
        let runs =
            wanted.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(self.store.transaction_blocks()));
        let write = |run: &[u64]| {
            let data = data[at(run[0])..at(run[0] + run.len() as u64)].to_vec();
            self.store.commit(Transaction::default().write(self.key(run[0]), data.into()), None)
        };
        join_all(runs.map(write)).await.into_iter().collect()
    }

    /// The cursor has passed them all, so no more are made.
    async fn remove_marks(&self) -> Result<()> {
        let _marks = self.lock_marks(Access::Alone).await;
        loop {
            let marks = self.marks(&(0..u64::MAX), MARKS_AT_ONCE).await?;
            if marks.is_empty() {
                return Ok(());
            }
            self.store.commit(self.unmark(&marks).freeing_space(), None).await?;
        }
    }

    /// Moves the cursor, or ends the import.
    async fn advance(&self, next_block: Option<u64>) -> Result<()> {
        let _catalog = self.store.lock_catalog().await;
        let mut attributes = attributes(self.store, self.id)?;
        attributes.import = attributes
            .import
            .zip(next_block)
            .map(|(import, next_block)| Import { next_block, ..*import }.into());
        let change = Transaction::default().change(self.id, Action::SetAttributes(attributes.bytes()));
        self.store.commit(change.beyond_quota(), None).await
    }
}
