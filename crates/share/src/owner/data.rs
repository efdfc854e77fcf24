//! Reads and changes of files' contents.
//!
//! Invariant: a change holds its blocks alone from before it reads them until it is durable. So a
//! partly written block loses no other write, and each block is counted once.

use super::draft::Draft;
use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::file::{Attr, Changed, Edit, FileId, MAX_FILE_BYTES, MAX_IO_BYTES, may};
use bytes::Bytes;
use futures_util::future::{OptionFuture, join, join_all};
use std::ops::Range;
use varve_io::breathe;
use varve_rpc::Attached;
use varve_store::{
    Access, BLOCK_BYTES, Found, Moment, NEAR_BLOCKS, Placed, RangeGuard, Transaction, touched, trim_to,
};

const BLOCK: u64 = BLOCK_BYTES as u64;
/// Of one copy by reference.
const COPY_BYTES: u64 = 1 << 30;

/// A change to some blocks of the request's file.
#[derive(Default)]
struct Rewrite {
    transaction: Transaction,
    /// How many of those blocks will not be holes, less how many are not holes now.
    more_blocks: i64,
}

fn end_of(offset: u64, length: u64) -> Outcome<u64> {
    offset.checked_add(length).filter(|end| *end <= MAX_FILE_BYTES).ok_or(Fault::TooLarge)
}

/// Splits bytes into a part of a block, whole blocks, and a part of a block. Any may be empty.
fn split(Range { start, end }: Range<u64>) -> [Range<u64>; 3] {
    let whole_start = start.next_multiple_of(BLOCK).min(end);
    let whole_end = (end - end % BLOCK).max(whole_start);
    [start..whole_start, whole_start..whole_end, whole_end..end]
}

/// What the parts of a write have done together. It has a `before` only if nothing came between them.
pub fn combine(parts: impl IntoIterator<Item = Outcome<Changed>>) -> Outcome<Changed> {
    let mut parts = parts.into_iter().collect::<Outcome<Vec<_>>>()?;
    parts.sort_unstable_by_key(|part| part.after.version);
    let join = |first: Changed, next: Changed| Changed {
        before: first.before.filter(|_| next.before == Some(first.after)),
        after: next.after,
    };
    Ok(parts.into_iter().reduce(join).expect("a write has a part"))
}

impl<'a> Place<'a> {
    async fn lock_blocks(&self, inode: u64, blocks: Range<u64>, access: Access) -> RangeGuard<'a> {
        self.store
            .lock(self.key(inode, blocks.start)..self.key(inode, blocks.end.max(blocks.start + 1)), access)
            .await
    }

    /// How many of these blocks of the request's file are not holes.
    async fn count_blocks(&self, mut blocks: Range<u64>) -> Outcome<i64> {
        let mut count = 0;
        while !blocks.is_empty() {
            let key = self.key(self.file.inode, blocks.start);
            for stretch in Box::pin(self.store.map(key, blocks.end - blocks.start, Moment::NOW)).await? {
                blocks.start += stretch.blocks;
                count += if stretch.hole { 0 } else { stretch.blocks as i64 };
            }
        }
        Ok(count)
    }

    /// Puts `data` in the range, or else zeros. The caller holds its blocks alone.
    async fn rewrite(&self, range: Range<u64>, data: Option<&Bytes>) -> Outcome<Rewrite> {
        let (mut rewrite, start) = (Rewrite::default(), range.start);
        // Beyond the end there are only holes, and nobody else can fill these.
        let size_bytes = self.inode(self.file).await?.size_bytes;
        for (at, part) in split(range).into_iter().enumerate().filter(|(_, part)| !part.is_empty()) {
            let (blocks, key) =
                (touched(part.start, part.end - part.start), self.key(self.file.inode, part.start / BLOCK));
            let had = self.count_blocks(blocks.start..blocks.end.min(size_bytes.div_ceil(BLOCK))).await?;
            let mut new =
                data.map(|data| data.slice((part.start - start) as usize..(part.end - start) as usize));
            if at != 1 && (had > 0 || new.is_some()) {
                let mut block = match had {
                    0 => vec![0; BLOCK_BYTES],
                    _ => Box::pin(self.store.read(key, 1, Moment::NOW)).await?.concat(),
                };
                let bytes = &mut block[(part.start % BLOCK) as usize..][..(part.end - part.start) as usize];
                match &new {
                    Some(new) => bytes.copy_from_slice(new),
                    None if bytes.iter().all(|byte| *byte == 0) => continue,
                    None => bytes.fill(0),
                }
                new = (data.is_some() || block.iter().any(|byte| *byte != 0)).then(|| block.into());
            }
            rewrite.more_blocks += new.as_ref().map_or(0, |new| (new.len() / BLOCK_BYTES) as i64) - had;
            rewrite.transaction = match new {
                Some(new) => rewrite.transaction.write(key, new),
                None if had > 0 => {
                    rewrite.transaction.zero(key, blocks.end.min(size_bytes.div_ceil(BLOCK)) - blocks.start)
                }
                None => rewrite.transaction,
            };
        }
        if data.is_none() && rewrite.more_blocks < 0 {
            rewrite.transaction = rewrite.transaction.trimming();
        } else if data.is_none() {
            rewrite.transaction = rewrite.transaction.zeroing();
        }
        Ok(rewrite)
    }

    /// Commits a change of contents, after which the file reaches `end` at least.
    async fn commit_data(&self, rewrite: Rewrite, part: (u64, u64), end: u64) -> Outcome<Changed> {
        let mut draft = self.draft(rewrite.transaction, part).await?;
        if self.earlier(part)?.is_some() {
            draft.abandon().await?;
            return self.unchanged(self.file.inode).await;
        }
        let outcome = draft.note_data(rewrite.more_blocks, end).await;
        draft.finish(outcome).await
    }

    /// A repeat must succeed even where the file has since been deleted, or the pool is full.
    async fn repeated(&self, part: (u64, u64)) -> Outcome<Option<Changed>> {
        self.check_writable()?;
        if self.earlier(part)?.is_none() {
            return Ok(None);
        }
        self.settle().await?;
        self.unchanged(self.file.inode).await.map(Some)
    }

    async fn write_part(&self, offset: u64, data: Bytes) -> Outcome<Changed> {
        let (part, end) = ((offset, data.len() as u64), offset + data.len() as u64);
        let _blocks = self.lock_blocks(self.file.inode, touched(part.0, part.1), Access::Alone).await;
        if let Some(changed) = self.repeated(part).await? {
            return Ok(changed);
        }
        self.commit_data(self.rewrite(offset..end, Some(&data)).await?, part, end).await
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Outcome<Changed> {
        let end = end_of(offset, data.len() as u64)?;
        if data.len() > MAX_IO_BYTES as usize {
            return Err(Fault::Invalid);
        }
        if data.is_empty() {
            self.check_writable()?;
            let inode = self.inode(self.file).await?;
            self.who.check_data(&inode, may::WRITE)?;
            return Ok(Changed { before: Some(inode.attr(self.file)), after: inode.attr(self.file) });
        }
        let (step, first) = (self.store.transaction_blocks() as u64 * BLOCK, offset - offset % BLOCK);
        if end - first <= step {
            return self.write_part(offset, data).await;
        }
        let part = |from: u64| {
            let (from, to) = (from.max(offset), end.min(from + step));
            self.write_part(from, data.slice((from - offset) as usize..(to - offset) as usize))
        };
        combine(join_all((first..end).step_by(step as usize).map(part)).await)
    }

    /// A write whose blocks the gateway has put on the drives.
    pub async fn write_placed(&self, offset: u64, placed: Placed) -> Outcome<Changed> {
        let part = (offset, u64::from(placed.blocks) * BLOCK);
        let (end, blocks) = (end_of(part.0, part.1)?, touched(part.0, part.1));
        let _blocks = self.lock_blocks(self.file.inode, blocks.clone(), Access::Alone).await;
        if let Some(changed) = self.repeated(part).await? {
            return Ok(changed);
        }
        let more_blocks = i64::from(placed.blocks) - self.count_blocks(blocks.clone()).await?;
        let claim = self.store.claim(&self.session, placed)?;
        let transaction = claim.name(Transaction::default(), self.key(self.file.inode, blocks.start));
        let outcome = self.commit_data(Rewrite { transaction, more_blocks }, part, end).await;
        claim.release();
        outcome
    }

    pub async fn allocate(&self, offset: u64, length: u64, zero: bool, grow: bool) -> Outcome<Changed> {
        let end =
            if grow { end_of(offset, length)? } else { offset.saturating_add(length).min(MAX_FILE_BYTES) };
        let offset = offset.min(end);
        let _blocks = self.lock_blocks(self.file.inode, touched(offset, end - offset), Access::Alone).await;
        if let Some(changed) = self.repeated((0, 0)).await? {
            return Ok(changed);
        }
        let rewrite = if zero { self.rewrite(offset..end, None).await? } else { Rewrite::default() };
        self.commit_data(rewrite, (0, 0), if grow { end } else { 0 }).await
    }

    pub async fn edit(&self, edit: Edit) -> Outcome<Changed> {
        let cut = edit.size_bytes.map(|size_bytes| size_bytes.min(MAX_FILE_BYTES)..MAX_FILE_BYTES);
        let _held = match &cut {
            Some(cut) => {
                self.lock_blocks(self.file.inode, cut.start / BLOCK..cut.end / BLOCK, Access::Alone).await
            }
            None => self.hold_moves().await,
        };
        if let Some(changed) = self.repeated((0, 0)).await? {
            return Ok(changed);
        }
        let rewrite =
            OptionFuture::from(cut.map(|cut| self.rewrite(cut, None))).await.transpose()?.unwrap_or_default();
        let mut draft = self.draft(rewrite.transaction, (0, 0)).await?;
        if self.earlier((0, 0))?.is_some() {
            draft.abandon().await?;
            return self.unchanged(self.file.inode).await;
        }
        let outcome = draft.open(self.file.inode).await.and_then(|mut file| {
            self.who.edit(&mut file.inode, &edit, self.now)?;
            file.inode.verifier = None;
            draft.add_blocks(&mut file.inode, rewrite.more_blocks)?;
            Ok(draft.save(file))
        });
        draft.finish(outcome).await
    }

    /// Returns the file, how many bytes there are, and the blocks that hold them.
    pub async fn read(&self, offset: u64, length: u32, may_locate: bool) -> Outcome<(Attr, u64, Found)> {
        let (file, offset) = (self.file, offset.min(MAX_FILE_BYTES));
        let length = u64::from(length.min(MAX_IO_BYTES));
        // The size and the blocks must be of one moment.
        let lock = self.lock_blocks(file.inode, touched(offset, length), Access::Shared);
        let _blocks = OptionFuture::from((file.view == FileId::PRESENT).then_some(lock)).await;
        let inode = self.inode(file).await?;
        self.who.check_data(&inode, may::READ)?;
        let length = length.min(inode.size_bytes.saturating_sub(offset));
        if length == 0 {
            return Ok((inode.attr(file), 0, Found::Data(Attached::default())));
        }
        let blocks = touched(offset, length);
        let (key, blocks, moment) =
            (self.key(file.inode, blocks.start), blocks.end - blocks.start, self.stated.moment_of(file)?);
        let may_locate =
            may_locate && (self.session.is_remote() || (self.store.node().is_some() && blocks > NEAR_BLOCKS));
        let found = Box::pin(self.store.find(key, blocks, moment, may_locate)).await;
        self.confirm_whole(file).await?;
        Ok((inode.attr(file), length, found?))
    }

    /// Freeing a file takes no lock on its blocks, and its holes must not pass for its contents.
    async fn confirm_whole(&self, file: FileId) -> Outcome<()> {
        self.inode(file).await.map(drop)
    }

    pub async fn seek(&self, offset: u64, hole: bool) -> Outcome<Option<u64>> {
        let inode = self.inode(self.file).await?;
        self.who.check_data(&inode, may::READ)?;
        if offset >= inode.size_bytes {
            return Ok(None);
        }
        let (mut blocks, moment) =
            (touched(offset, inode.size_bytes - offset), self.stated.moment_of(self.file)?);
        // It looks twice as far each time, so that the work follows the distance.
        let mut span = 256;
        while !blocks.is_empty() {
            let stretches = self
                .store
                .map(self.key(self.file.inode, blocks.start), span.min(blocks.end - blocks.start), moment)
                .await;
            self.confirm_whole(self.file).await?;
            for stretch in stretches? {
                if stretch.hole == hole {
                    return Ok(Some(offset.max(blocks.start * BLOCK)));
                }
                blocks.start += stretch.blocks;
            }
            span = span.saturating_mul(2);
            breathe().await;
        }
        Ok(hole.then_some(inode.size_bytes))
    }

    pub async fn copy(
        &self,
        offset: u64,
        (from, from_offset): (FileId, u64),
        length: u64,
    ) -> Outcome<(Changed, u64)> {
        let (to, from_offset) = (self.file, from_offset.min(MAX_FILE_BYTES));
        let is_alike = offset % BLOCK == from_offset % BLOCK;
        let most_bytes = match offset % BLOCK {
            0 if is_alike => COPY_BYTES,
            within if is_alike => BLOCK - within,
            within => self.store.transaction_blocks() as u64 * BLOCK - within,
        };
        let is_same = (from.view, from.inode) == (to.view, to.inode);
        end_of(offset, length.min(1))?;
        let length = length.min(most_bytes).min(MAX_FILE_BYTES - offset);
        self.check_file(from)?;
        // Both are asked for at once, so that a wait for the whole share cannot come between.
        let (source, target) = (touched(from_offset, length), touched(offset, length));
        let _blocks = match from.inode == to.inode {
            true => (
                None,
                self.lock_blocks(
                    to.inode,
                    source.start.min(target.start)..source.end.max(target.end),
                    Access::Alone,
                )
                .await,
            ),
            false => {
                let source = async { Some(self.lock_blocks(from.inode, source, Access::Shared).await) };
                join(source, self.lock_blocks(to.inode, target, Access::Alone)).await
            }
        };
        if let Some(changed) = self.repeated((0, 0)).await? {
            return Ok((changed, self.earlier((0, 0))?.unwrap_or(0)));
        }
        // A snapshot must stay until the references to its blocks are queued.
        let _catalog =
            OptionFuture::from((from.view != FileId::PRESENT).then(|| self.store.lock_catalog())).await;
        let inode = self.inode(from).await?;
        self.who.check_data(&inode, may::READ)?;
        let length = length.min(inode.size_bytes.saturating_sub(from_offset));
        if is_same && offset < from_offset + length && from_offset < offset + length {
            return Err(Fault::Invalid);
        }
        if length == 0 {
            // The draft keeps an earlier sending from copying what the source gains later.
            let outcome = self.write(offset, Bytes::new()).await.map(|changed| (changed, 0));
            return self.draft(Transaction::default(), (0, 0)).await?.finish(outcome).await;
        }
        let (rewrite, length) = self.copy_blocks(offset, (from, from_offset), length, is_alike).await?;
        let mut draft = self.draft(rewrite.transaction, (0, 0)).await?;
        draft.result = length;
        // A source that has been freed meanwhile has left blocks that are about to die.
        let source =
            if from.view == FileId::PRESENT { draft.open(from.inode).await.map(drop) } else { Ok(()) };
        let outcome = match source {
            Ok(()) => draft.note_data(rewrite.more_blocks, offset + length).await,
            Err(fault) => Err(fault),
        };
        Ok((draft.finish(outcome).await?, length))
    }

    /// Also says how many of the bytes that covers.
    async fn copy_blocks(
        &self,
        offset: u64,
        (from, from_offset): (FileId, u64),
        length: u64,
        is_alike: bool,
    ) -> Outcome<(Rewrite, u64)> {
        let (key, moment) = (self.key(from.inode, from_offset / BLOCK), self.stated.moment_of(from)?);
        if !is_alike || length < BLOCK {
            let blocks = touched(from_offset, length);
            let data =
                trim_to(self.store.read(key, blocks.end - blocks.start, moment).await?, from_offset, length)
                    .concat();
            return Ok((self.rewrite(offset..offset + length, Some(&data.into())).await?, length));
        }
        let (references, first) = (self.store.references(key, length / BLOCK, moment).await?, offset / BLOCK);
        let more_blocks =
            references.data_blocks() as i64 - self.count_blocks(first..first + references.blocks()).await?;
        let transaction = Transaction::default().refer(self.key(self.file.inode, first), &references);
        Ok((Rewrite { transaction, more_blocks }, references.blocks() * BLOCK))
    }
}

impl Draft<'_> {
    async fn note_data(&mut self, more_blocks: i64, end: u64) -> Outcome<Changed> {
        let mut file = self.open(self.at.file.inode).await?;
        self.at.who.check_data(&file.inode, may::WRITE)?;
        self.add_blocks(&mut file.inode, more_blocks)?;
        file.inode.size_bytes = file.inode.size_bytes.max(end);
        self.at.who.note_write(&mut file.inode, self.at.now);
        Ok(self.save(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_have_one_past_only_if_nothing_came_between() {
        let at = |version| Attr { version, ..Attr::default() };
        let part = |version| Ok(Changed { before: Some(at(version)), after: at(version + 1) });
        assert_eq!(combine([part(5), part(4)]), Ok(Changed { before: Some(at(4)), after: at(6) }));
        assert_eq!(combine([part(4), part(6)]), Ok(Changed { before: None, after: at(7) }));
        assert_eq!(combine([part(4), Err(Fault::OverLimit)]), Err(Fault::OverLimit));
    }
}
