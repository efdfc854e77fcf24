//! Copies a volume's blocks, and keeps up with its writers.
//!
//! Invariant: a block that differs in the copy is yet to be scanned, or is among the transfer's
//! changes. Two writes to one block of the copy are never under way at once.

use crate::volume::Volume;
use futures_util::future::try_join_all;
use varve_client::Client;
use varve_dataset::moving::{Copier, Source, is_much, take_batch};
use varve_dataset::{Kind, MAX_SIZE_BYTES, Target};
use varve_io::{Result, breathe};
use varve_store::{BLOCK_BYTES, Changed, Key, Moment};

const BLOCK: u64 = BLOCK_BYTES as u64;

/// Writes to the copy as a gateway would.
pub struct BlockCopier(Volume);

fn key(source: &Source, block: u64) -> Key {
    Key::new(source.dataset, 0, block)
}

impl BlockCopier {
    async fn copy_batch(&self, source: &Source, batch: Vec<Changed>, moment: Moment) -> Result<()> {
        source.check_exists()?;
        let copy = async |Changed { blocks, hole, .. }| {
            let (offset, count) = (blocks.start * BLOCK, blocks.end - blocks.start);
            if hole {
                return self.0.zero(offset, count * BLOCK).await;
            }
            let data = source.store.read(key(source, blocks.start), count, moment).await?.concat();
            self.0.write(offset, data.into()).await?;
            source.transfer.copied_bytes.update(|bytes| bytes + count * BLOCK);
            Ok(())
        };
        // A write that is dropped may still land, but after an error the copy is not used.
        try_join_all(batch.into_iter().map(copy)).await.map(drop)
    }

    async fn copy_all(&self, source: &Source, mut changes: Vec<Changed>, moment: Moment) -> Result<()> {
        changes.reverse();
        while !changes.is_empty() {
            self.copy_batch(source, take_batch(&mut changes), moment).await?;
        }
        Ok(())
    }
}

impl Copier for BlockCopier {
    const KIND: Kind = Kind::Volume;
    const METHOD: u16 = 421;
    type Changes = Vec<Changed>;

    async fn begin(client: &Client, copy: &Target) -> Result<Self> {
        Volume::attach(client, copy).await.map(Self)
    }

    async fn copy_moment(&self, source: &Source, from: Option<Moment>, to: Moment) -> Result<()> {
        if to == Moment::NOW {
            source.transfer.watch();
        }
        let (mut block, mut span, end) = (0, MAX_SIZE_BYTES / BLOCK, MAX_SIZE_BYTES / BLOCK);
        while block < end {
            let (changes, covered) =
                source.store.differences(key(source, block), span.min(end - block), from, to).await?;
            (block, span) = (block + covered, covered.saturating_mul(2));
            // Holes go first. Later, one could wipe out a write that has been copied meanwhile.
            let (holes, mut data): (Vec<_>, _) = changes.into_iter().partition(|changed| changed.hole);
            self.copy_all(source, holes, to).await?;
            data.reverse();
            loop {
                self.copy_batch(source, take_batch(&mut data), to).await?;
                source.catch_up(self).await?;
                if data.is_empty() {
                    break;
                }
            }
            breathe().await;
        }
        Ok(())
    }

    fn take_changes(&self, source: &Source) -> Vec<Changed> {
        source.transfer.take_changes()
    }

    fn is_much(changes: &Vec<Changed>) -> bool {
        is_much(changes)
    }

    async fn copy_changes(&self, source: &Source, changes: Vec<Changed>) -> Result<()> {
        self.copy_all(source, changes, Moment::NOW).await
    }
}
