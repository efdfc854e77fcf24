//! Turns ranges of bytes into ranges of blocks, at the store's owner.
//!
//! Invariant: a block that is only partly written is read, changed and written back under a lock
//! that keeps every other write off it. Otherwise one of two writes to its halves could be lost.

use crate::exports::{Intent, entitled};
use crate::import::Importing;
use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use varve_client::Operation;
use varve_io::Result;
use varve_rpc::{Attached, Lane};
use varve_store::{
    Access, BLOCK_BYTES, Found, Key, NEAR_BLOCKS, Placed, RequestId, Session, SessionId, Store, Transaction,
    touched,
};

const BLOCK: u64 = BLOCK_BYTES as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub length_bytes: u64,
    /// It reads as zeros and takes no space.
    pub hole: bool,
}

pub fn key(session: &Session, block: u64) -> Key {
    Key::new(session.dataset, 0, block)
}

/// Splits bytes into a part of a block, whole blocks, and a part of a block. Any may be empty.
fn split(offset: u64, length: u64) -> [Range<u64>; 3] {
    let end = offset + length;
    let whole_start = offset.next_multiple_of(BLOCK).min(end);
    let whole_end = (end - end % BLOCK).max(whole_start);
    [offset..whole_start, whole_start..whole_end, whole_end..end]
}

async fn write_blocks(
    store: &Store,
    session: &Session,
    id: RequestId,
    block: u64,
    mut data: Bytes,
) -> Result<()> {
    let most_bytes = store.transaction_blocks() * BLOCK_BYTES;
    let commit = |block, data| {
        store.commit(Transaction::default().write(key(session, block), data).once(id), Some(session))
    };
    if data.len() <= most_bytes {
        return commit(block, data).await;
    }
    let parts = (block..).step_by(most_bytes / BLOCK_BYTES).take(data.len().div_ceil(most_bytes));
    let commits = parts.map(|block| commit(block, data.split_to(most_bytes.min(data.len()))));
    join_all(commits).await.into_iter().collect()
}

/// Changes part of one block. The caller holds its lock alone.
async fn patch(store: &Store, session: &Session, id: RequestId, offset: u64, bytes: &[u8]) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let (key, importing) = (key(session, offset / BLOCK), Importing::of(store, session)?);
    if let Some(importing) = &importing {
        Box::pin(importing.bring(offset / BLOCK)).await?;
    }
    let mut block = store.read(key, 1, session.moment).await?.concat();
    block[(offset % BLOCK) as usize..][..bytes.len()].copy_from_slice(bytes);
    let transaction = match block.iter().all(|byte| *byte == 0) {
        // A hole would let the source show through.
        true if importing.is_none() => Transaction::default().zero(key, 1).trimming(),
        _ if bytes.iter().all(|byte| *byte == 0) => Transaction::default().write(key, block.into()).zeroing(),
        _ => Transaction::default().write(key, block.into()),
    };
    store.commit(transaction.once(id), Some(session)).await
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Write {
    pub session: SessionId,
    pub id: RequestId,
    pub offset: u64,
    pub data: Attached,
}

impl Operation for Write {
    const METHOD: u16 = 401;
    const LANE: Lane = Lane::Write;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let (id, offset, data) = (self.id, self.offset, self.data.into_bytes());
        let (session, length) = (entitled(store, self.session, Intent::Write)?, data.len() as u64);
        if length == 0 {
            return Ok(());
        }
        let blocks = touched(offset, length);
        let aligned = (offset | length).is_multiple_of(BLOCK);
        let access = if aligned { Access::Shared } else { Access::Alone };
        let _range = store.lock(key(&session, blocks.start)..key(&session, blocks.end), access).await;
        if aligned {
            return write_blocks(store, &session, id, blocks.start, data).await;
        }
        Box::pin(async {
            let [head, whole, tail] = split(offset, length);
            let part = |range: &Range<u64>| data.slice((range.start - offset) as usize..(range.end - offset) as usize);
            let (first, last) = (part(&head), part(&tail));
            let middle = async {
                if whole.is_empty() { Ok(()) } else { write_blocks(store, &session, id, whole.start / BLOCK, part(&whole)).await }
            };
            let done = tokio::join!(biased; middle, patch(store, &session, id, head.start, &first), patch(store, &session, id, tail.start, &last));
            done.0.and(done.1).and(done.2)
        })
        .await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Zero {
    pub session: SessionId,
    pub id: RequestId,
    pub offset: u64,
    pub length: u64,
}

impl Operation for Zero {
    const METHOD: u16 = 402;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let Self { id, offset, length, .. } = self;
        let (session, blocks) = (entitled(store, self.session, Intent::Write)?, touched(offset, length));
        let access = if (offset | length).is_multiple_of(BLOCK) { Access::Shared } else { Access::Alone };
        let _range = store.lock(key(&session, blocks.start)..key(&session, blocks.end), access).await;
        let [head, whole, tail] = split(offset, length);
        // The whole blocks go first: in a full pool they make room for the parts.
        if !whole.is_empty() {
            if let Some(importing) = Importing::of(store, &session)? {
                Box::pin(importing.mark(whole.start / BLOCK..whole.end / BLOCK)).await?;
            }
            let zero = Transaction::default()
                .zero(key(&session, whole.start / BLOCK), (whole.end - whole.start) / BLOCK);
            store.commit(zero.trimming().once(id), Some(&session)).await?;
        }
        for part in [head, tail].into_iter().filter(|part| !part.is_empty()) {
            Box::pin(patch(store, &session, id, part.start, &vec![0; (part.end - part.start) as usize]))
                .await?;
        }
        Ok(())
    }
}

/// A write whose blocks the gateway has put on the drives.
#[derive(Clone, Serialize, Deserialize)]
pub struct Commit {
    pub session: SessionId,
    pub id: RequestId,
    pub offset: u64,
    pub placed: Placed,
}

impl Operation for Commit {
    const METHOD: u16 = 405;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let session = entitled(store, self.session, Intent::Write)?;
        let first = key(&session, self.offset / BLOCK);
        let _range = store.lock(first..first.plus(self.placed.blocks.into()), Access::Shared).await;
        store.commit_placed(&session, self.id, first, self.placed).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Read {
    pub session: SessionId,
    pub blocks: Range<u64>,
    pub may_locate: bool,
}

impl Operation for Read {
    const METHOD: u16 = 403;
    type Reply = Found;

    fn reply_bytes(&self) -> usize {
        Found::most_bytes(self.blocks.end - self.blocks.start, self.may_locate)
    }

    async fn run(self, store: &Store) -> Result<Found> {
        let session = entitled(store, self.session, Intent::Read)?;
        let (first, blocks) = (key(&session, self.blocks.start), self.blocks.end - self.blocks.start);
        if let Some(importing) = Importing::of(store, &session)? {
            // Such a request has been let in for a small answer.
            if self.may_locate && session.is_remote() && blocks > NEAR_BLOCKS {
                return Ok(Found::Withheld);
            }
            return Ok(Found::Data(Box::pin(importing.read(self.blocks)).await?.into()));
        }
        if !self.may_locate || !session.is_remote() {
            return Ok(Found::Data(Attached(store.read(first, blocks, session.moment).await?)));
        }
        Box::pin(store.find(first, blocks, session.moment, true)).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Extents {
    pub session: SessionId,
    pub offset: u64,
    pub length: u64,
}

impl Operation for Extents {
    const METHOD: u16 = 404;
    type Reply = Vec<Extent>;

    async fn run(mut self, store: &Store) -> Result<Vec<Extent>> {
        let session = entitled(store, self.session, Intent::Read)?;
        if self.length == 0 {
            return Ok(vec![]);
        }
        if let Some(importing) = Importing::of(store, &session)?
            && let Some(extent) = importing.extent_ahead(self.offset, &mut self.length)?
        {
            return Ok(vec![extent]);
        }
        let blocks = touched(self.offset, self.length);
        let (mut block, mut extents) = (blocks.start, Vec::new());
        for stretch in
            store.map(key(&session, blocks.start), blocks.end - blocks.start, session.moment).await?
        {
            let start = (block * BLOCK).max(self.offset);
            block += stretch.blocks;
            extents.push(Extent {
                length_bytes: (block * BLOCK).min(self.offset + self.length) - start,
                hole: stretch.hole,
            });
        }
        Ok(extents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_split_at_block_boundaries() {
        assert_eq!(split(100, 50), [100..150, 150..150, 150..150]);
        assert_eq!(split(0, 50), [0..0, 0..0, 0..50]);
        assert_eq!(split(4000, 200), [4000..4096, 4096..4096, 4096..4200]);
        assert_eq!(split(1, 12288), [1..4096, 4096..12288, 12288..12289]);
    }
}
