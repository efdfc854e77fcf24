//! Which blocks of a volume still wait for its source, and how requests deal with them.
//!
//! A mark is a row whose key is the end of a range of blocks, and whose value is its start. None overlaps
//! another.

use crate::bytes_io::Extent;
use crate::exports::attributes;
use bytes::Bytes;
use std::ops::Range;
use varve_dataset::copies::Import;
use varve_io::{Result, error};
use varve_store::{Access, BLOCK_BYTES, DatasetId, Key, Moment, Session, Store, Transaction};

pub(super) const BLOCK: u64 = BLOCK_BYTES as u64;
const MARKS_AT_ONCE: usize = 256;
/// A source is asked for at most this many blocks at a time.
pub(super) const READ_BLOCKS: u64 = 256;

/// A volume that was being imported a moment ago.
pub struct Importing<'a> {
    pub(super) store: &'a Store,
    pub(super) id: DatasetId,
    /// On whose behalf it writes, unless on the copier's.
    pub(super) session: Option<&'a Session>,
}

/// What is left of `ranges` without `gaps`. Both are in order.
fn without(ranges: Vec<Range<u64>>, gaps: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::new();
    for Range { mut start, end } in ranges {
        for gap in
            gaps[gaps.partition_point(|gap| gap.end <= start)..].iter().take_while(|gap| gap.start < end)
        {
            left.push(start..gap.start);
            start = gap.end;
        }
        left.push(start..end);
    }
    left.retain(|range| !range.is_empty());
    left
}

impl<'a> Importing<'a> {
    /// It costs next to nothing once the import has ended.
    pub fn of(store: &'a Store, session: &'a Session) -> Result<Option<Self>> {
        if session.is_self_contained.get() {
            return Ok(None);
        }
        let importing = Self { store, id: session.dataset, session: Some(session) };
        session.is_self_contained.set(importing.state()?.is_none());
        // The node that made the volume may have died before it could start the copier.
        if !session.is_self_contained.get() {
            super::start_copier(store, session.dataset);
        }
        Ok((!session.is_self_contained.get()).then_some(importing))
    }

    pub(super) fn state(&self) -> Result<Option<Import>> {
        Ok(attributes(self.store, self.id)?.import.map(|import| *import))
    }

    pub(super) fn key(&self, block: u64) -> Key {
        Key::new(self.id, 0, block)
    }

    /// The part of `blocks` that the copier is yet to pass.
    fn ahead(&self, blocks: &Range<u64>) -> Result<Range<u64>> {
        let left = self.state()?.map_or(0..0, |import| import.next_block..import.size_bytes.div_ceil(BLOCK));
        Ok(blocks.start.max(left.start)..blocks.end.min(left.end))
    }

    /// The first marks that overlap `blocks`. There are no more if they are fewer than `most`.
    pub(super) async fn marks(&self, blocks: &Range<u64>, most: usize) -> Result<Vec<Range<u64>>> {
        let (mut marks, mut next) = (Vec::new(), Some((blocks.start + 1).to_be_bytes().to_vec()));
        let number = |bytes: &Bytes| bytes.first_chunk().map_or(0, |number| u64::from_be_bytes(*number));
        while let Some(from) = next {
            let scanned =
                self.store.scan(self.id, &from[..]..&[u8::MAX], Moment::NOW, marks.len() + 2).await?;
            for mark in scanned.rows.iter().map(|(end, start)| number(start)..number(end)) {
                if mark.start >= blocks.end || marks.len() == most {
                    return Ok(marks);
                }
                marks.push(mark);
            }
            next = scanned.next;
        }
        Ok(marks)
    }

    /// Those of `blocks` that waited when it was called.
    ///
    /// It looks at holes, marks and cursor in that order, which is the reverse of that in which they change.
    pub(super) async fn waiting(&self, blocks: &Range<u64>) -> Result<Vec<Range<u64>>> {
        let (mut left, mut holes) = (self.ahead(blocks)?, Vec::new());
        while !left.is_empty() {
            for stretch in self.store.map(self.key(left.start), left.end - left.start, Moment::NOW).await? {
                holes.extend(stretch.hole.then_some(left.start..left.start + stretch.blocks));
                left.start += stretch.blocks;
            }
        }
        if holes.is_empty() {
            return Ok(holes);
        }
        let marks = {
            let _marks = self.lock_marks(Access::Shared).await;
            self.marks(blocks, usize::MAX).await?
        };
        let passed = 0..self.state()?.map_or(u64::MAX, |import| import.next_block);
        Ok(without(without(holes, &marks), &[passed]))
    }

    pub(super) async fn lock_marks(&self, access: Access) -> impl Sized {
        self.store.lock(Key::new(self.id, 1, 0)..Key::new(self.id, 1, 1), access).await
    }

    /// Whole blocks from the source, from the first of the ranges to the last. What lies between them is
    /// left out if it cannot be read, so a client that overwrites a bad sector gets the import past it.
    pub(super) async fn fetch(&self, import: &Import, ranges: &[Range<u64>]) -> Result<Vec<u8>> {
        let span = ranges[0].start..ranges[ranges.len() - 1].end;
        let (whole, mut data) = (self.fetch_all(import, span.clone()).await, Vec::new());
        if whole.is_ok() || ranges.len() == 1 {
            return whole;
        }
        for range in ranges {
            data.resize(((range.start - span.start) * BLOCK) as usize, 0);
            data.extend(self.fetch_all(import, range.clone()).await?);
        }
        Ok(data)
    }

    async fn fetch_all(&self, import: &Import, blocks: Range<u64>) -> Result<Vec<u8>> {
        let (sources, mut data) = (super::sources(self.store), Vec::new());
        for block in blocks.clone().step_by(READ_BLOCKS as usize) {
            let end_bytes = (blocks.end.min(block + READ_BLOCKS) * BLOCK).min(import.size_bytes);
            // `Unavailable` would have the gateway wait, and hold up the session's other requests.
            let read = sources.read(import, block * BLOCK..end_bytes).await;
            data.extend_from_slice(&read.map_err(|cause| error!(Damaged, "{cause}"))?);
        }
        data.resize(((blocks.end - blocks.start) * BLOCK) as usize, 0);
        Ok(data)
    }

    pub async fn read(&self, blocks: Range<u64>) -> Result<Bytes> {
        loop {
            let (import, waiting) = (self.state()?, self.waiting(&blocks).await?);
            let mut data = self
                .store
                .read(self.key(blocks.start), blocks.end - blocks.start, Moment::NOW)
                .await?
                .concat();
            let (Some(import), Some(first)) = (import, waiting.first()) else {
                return Ok(data.into());
            };
            let fetched = match self.fetch(&import, &waiting).await {
                // The source may have been let go, as it is no longer needed.
                Err(_) if self.ahead(&blocks)?.is_empty() => continue,
                fetched => fetched?,
            };
            let bytes = |range: &Range<u64>, from| {
                ((range.start - from) * BLOCK) as usize..((range.end - from) * BLOCK) as usize
            };
            waiting.iter().for_each(|range| {
                data[bytes(range, blocks.start)].copy_from_slice(&fetched[bytes(range, first.start)])
            });
            return Ok(data.into());
        }
    }

    /// Has a block depend on the source no more, so that a part of it can be changed. The caller has it alone.
    pub async fn bring(&self, block: u64) -> Result<()> {
        // A write whose caller has gone may still be in the journal's queue.
        self.store.settle().await?;
        if !self.waiting(&(block..block + 1)).await?.is_empty() {
            let data = self.read(block..block + 1).await?;
            self.store.commit(Transaction::default().write(self.key(block), data), self.session).await?;
        }
        Ok(())
    }

    /// From now on the holes among these blocks read as zeros. The caller has locked them.
    pub async fn mark(&self, blocks: Range<u64>) -> Result<()> {
        let _marks = self.lock_marks(Access::Alone).await;
        self.store.settle().await?;
        let mut left = self.ahead(&blocks)?;
        while !left.is_empty() {
            // Its neighbours are taken in too.
            let old = self.marks(&(left.start.saturating_sub(1)..left.end + 1), MARKS_AT_ONCE).await?;
            let (start, last_end) = (
                old.first().map_or(left.start, |first| first.start.min(left.start)),
                old.last().map_or(0, |last| last.end),
            );
            let end = if old.len() == MARKS_AT_ONCE { last_end } else { last_end.max(left.end) };
            if old.first() != Some(&(start..end)) {
                let joined = self.unmark(&old).row(
                    self.id,
                    &end.to_be_bytes(),
                    Some(start.to_be_bytes().to_vec().into()),
                );
                self.store.commit(joined.trimming(), self.session).await?;
            }
            left.start = end;
        }
        Ok(())
    }

    pub(super) fn unmark(&self, marks: &[Range<u64>]) -> Transaction {
        marks.iter().fold(Transaction::default(), |all, mark| all.row(self.id, &mark.end.to_be_bytes(), None))
    }

    /// What the copier is yet to pass counts as data. Returns the extent at `offset` if it is such, or else
    /// shortens `length` to end before it.
    pub fn extent_ahead(&self, offset: u64, length: &mut u64) -> Result<Option<Extent>> {
        let ahead = self.ahead(&(offset / BLOCK..(offset + *length).div_ceil(BLOCK)))?;
        if ahead.is_empty() {
            return Ok(None);
        } else if ahead.start * BLOCK > offset {
            *length = ahead.start * BLOCK - offset;
            return Ok(None);
        }
        Ok(Some(Extent { length_bytes: (ahead.end * BLOCK - offset).min(*length), hole: false }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_cut_out_of_ranges() {
        assert_eq!(without(vec![0..10, 20..30, 40..41], &[0..1, 3..4, 8..22, 29..50]), [1..3, 4..8, 22..29]);
        assert_eq!(without(vec![5..6, 7..9], &[0..0, 6..7]), [5..6, 7..9]);
    }
}
