//! Compares the bytes of a file with its copy, and writes the blocks that differ. Zeros become holes.

use super::source::{self, Original};
use super::{Run, blocking};
use crate::pass::{Setback, Step};
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use tokio::sync::OnceCell;
use varve_io::ErrorKind;
use varve_share::{Attr, Fault, FileId, MAX_IO_BYTES};

pub const CHUNKS_IN_MEMORY: usize = 64;
const CHUNKS_OF_A_FILE: usize = 16;
const CHUNK_BYTES: u64 = MAX_IO_BYTES as u64;
const BLOCK_BYTES: usize = 4096;
static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];

/// A part of the source's file, and what it holds. `None` is a hole.
type Piece = (Range<u64>, Option<Bytes>);

/// What the copy holds in the place of a chunk.
enum Held {
    Zeros,
    Data(Vec<u8>),
    Unknown,
}

/// The runs of blocks in which `data` differs from what is held, and whether each is all zeros.
fn differences(data: &[u8], held: &Held) -> Vec<(Range<usize>, bool)> {
    let mut runs: Vec<(Range<usize>, bool)> = Vec::new();
    for (block, start) in data.chunks(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES)) {
        let (range, is_zero) = (start..start + block.len(), *block == ZEROS[..block.len()]);
        let is_same = match held {
            Held::Zeros => is_zero,
            Held::Data(old) => old.get(range.clone()) == Some(block),
            Held::Unknown => false,
        };
        match runs.last_mut() {
            _ if is_same => {}
            Some((run, zeros)) if run.end == start && *zeros == is_zero => run.end = range.end,
            _ => runs.push((range, is_zero)),
        }
    }
    runs
}

/// The piece that starts at `offset`.
fn next_piece(file: &File, offset: u64, size_bytes: u64) -> Step<Piece> {
    let data = source::next_data(file, offset).filter(|data| *data < size_bytes);
    let hole_end = data.map_or(size_bytes, |data| data - data % CHUNK_BYTES);
    if hole_end > offset {
        return Ok((offset..hole_end, None));
    }
    let end = size_bytes.min(offset + CHUNK_BYTES);
    let short = || Setback::failed("it ends before its size says");
    match source::read(file, offset, (end - offset) as usize)? {
        Some(data) => Ok((offset..end, Some(data.into()))),
        None if source::stat(file)?.size_bytes == size_bytes => Err(short()),
        None => Err(Setback::changing()),
    }
}

impl Run {
    /// Returns whether the copy was changed, or is new. It is then marked unfinished.
    pub(super) async fn copy_contents(
        &self,
        file: &Arc<File>,
        original: &Original,
        copy: &Attr,
        is_new: bool,
    ) -> Step<bool> {
        let marked = OnceCell::new_with(is_new.then_some(()));
        let mark = || async { self.files.edit(&self.caller, copy.id, original.unfinished()).await.map(drop) };
        if copy.size_bytes != original.stat.size_bytes {
            marked.get_or_try_init(mark).await?;
        }
        let mend = async |(range, data): Piece| {
            marked.get_or_try_init(mark).await?;
            let length = range.end - range.start;
            match data {
                Some(data) => {
                    self.files.write(&self.caller, copy.id, range.start, data).await?;
                    self.pass.count(|report| report.written_bytes += length);
                }
                None => drop(
                    self.files.allocate(&self.caller, copy.id, (range.start, length), true, false).await?,
                ),
            }
            Ok(())
        };
        self.compare(file, original.stat.size_bytes, (!is_new).then_some(copy.id), mend).await?;
        Ok(marked.initialized())
    }

    pub(super) async fn has_contents(
        &self,
        file: &Arc<File>,
        original: &Original,
        copy: &Attr,
    ) -> Step<bool> {
        let is_equal = Cell::new(true);
        let note = async |_| {
            is_equal.set(false);
            Ok(())
        };
        self.compare(file, original.stat.size_bytes, Some(copy.id), note).await?;
        Ok(is_equal.get())
    }

    /// Calls `differs` with each piece that the copy lacks. No copy counts as one of zeros.
    async fn compare(
        &self,
        file: &Arc<File>,
        size_bytes: u64,
        copy: Option<FileId>,
        differs: impl AsyncFn(Piece) -> Step<()>,
    ) -> Step<()> {
        // The source is read in order, while earlier chunks are on their way.
        let pieces = stream::try_unfold(0, |offset| async move {
            if offset == size_bytes {
                return Ok(None);
            }
            let room = self.chunks.acquire().await.expect("it is never closed");
            let file = file.clone();
            let piece = blocking(move || next_piece(&file, offset, size_bytes)).await?;
            let (end, rest) = (piece.0.end, self.pass.pace(piece.1.as_ref().map_or(0, Bytes::len)));
            if !rest.is_zero() {
                tokio::time::sleep(rest).await;
            }
            Ok::<_, Setback>(Some(((piece, room), end)))
        });
        let differs = &differs;
        pieces
            .try_for_each_concurrent(CHUNKS_OF_A_FILE, |(piece, room)| async move {
                let _room = room;
                self.compare_piece(piece, copy, differs).await
            })
            .await
    }

    async fn compare_piece(
        &self,
        (range, data): Piece,
        copy: Option<FileId>,
        differs: &impl AsyncFn(Piece) -> Step<()>,
    ) -> Step<()> {
        let Some(data) = data else {
            let Some(copy) = copy else { return Ok(()) };
            let next = self.files.seek(&self.caller, copy, range.start, false).await?;
            return if next.is_some_and(|next| next < range.end) {
                differs((range, None)).await
            } else {
                Ok(())
            };
        };
        let held = match copy {
            None => Held::Zeros,
            Some(copy) => match self.files.read(&self.caller, copy, range.start, data.len() as u32).await {
                Err(Fault::Storage(error)) if error.kind == ErrorKind::Damaged => Held::Unknown,
                read => Held::Data(read?.bytes.concat()),
            },
        };
        let pieces = differences(&data, &held).into_iter().map(|(run, is_zero)| {
            (
                range.start + run.start as u64..range.start + run.end as u64,
                (!is_zero).then(|| data.slice(run)),
            )
        });
        try_join_all(pieces.map(async |piece| differs(piece).await)).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_differences_make_one_the_other_and_are_no_more(
            blocks in prop::collection::vec((0..3_u8, 0..3_u8), 1..12),
            short in 0..BLOCK_BYTES,
        ) {
            let bytes = |side: fn(&(u8, u8)) -> u8| {
                let all = blocks.iter().map(|pair| [side(pair); BLOCK_BYTES]).collect::<Vec<_>>().concat();
                all[..all.len() - short].to_vec()
            };
            let (data, mut held, mut written) = (bytes(|pair| pair.0), bytes(|pair| pair.1), 0);
            for (run, is_zero) in differences(&data, &Held::Data(held.clone())) {
                prop_assert!(data[run.clone()].iter().all(|byte| (*byte == 0) == is_zero));
                written += run.len().div_ceil(BLOCK_BYTES);
                held[run.clone()].copy_from_slice(&data[run]);
            }
            prop_assert!(held == data);
            prop_assert_eq!(written, blocks.iter().filter(|(new, old)| new != old).count());
        }
    }
}
