//! Cuts the blocks that have to be copied into batches. No I/O.

use varve_store::Changed;

const WRITE_BLOCKS: u64 = 256;
/// How much is copied at once: this many blocks, in at most so many writes.
const BATCH_BLOCKS: u64 = 1024;
const BATCH_WRITES: usize = 256;
/// Writers are held back while more batches than this wait to be copied.
const BEHIND_BATCHES: usize = 2;

/// Takes the next batch off the end of `changes`.
pub fn take_batch(changes: &mut Vec<Changed>) -> Vec<Changed> {
    let (mut batch, mut blocks) = (Vec::new(), 0);
    while batch.len() < BATCH_WRITES
        && blocks < BATCH_BLOCKS
        && let Some(mut next) = changes.pop()
    {
        if !next.hole {
            let end = next.blocks.end.min(next.blocks.start + WRITE_BLOCKS);
            changes
                .extend((end < next.blocks.end).then_some(Changed { blocks: end..next.blocks.end, ..next }));
            (next.blocks.end, blocks) = (end, blocks + end - next.blocks.start);
        }
        batch.push(next);
    }
    batch
}

pub fn is_much(changes: &[Changed]) -> bool {
    let data = changes.iter().filter(|changed| !changed.hole);
    changes.len() > BEHIND_BATCHES * BATCH_WRITES
        || data.map(|changed| changed.blocks.end - changed.blocks.start).sum::<u64>()
            > BEHIND_BATCHES as u64 * BATCH_BLOCKS
}
