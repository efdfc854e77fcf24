//! Data that is on its way to becoming an object or a part.
//!
//! Invariant: blocks are written only while their draft's row exists. So whoever removes that row
//! and zeroes the blocks leaves nothing behind, whatever a gateway sends later.

use super::Task;
use super::edit::Edit;
use super::place::Place;
use super::uploads::Upload;
use crate::fault::Outcome;
use crate::rows::{Draft, DraftRow};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use varve_client::Operation;
use varve_io::{Result, error, fail};
use varve_rpc::{Attached, Lane};
use varve_store::{Access, BLOCK_BYTES, Key, Placed, RangeGuard, RequestId, SessionId, Store, Transaction};

#[derive(Clone, Serialize, Deserialize)]
pub enum Data {
    /// Whole blocks.
    Inline(Attached),
    Drafted(Draft),
}

impl Data {
    pub fn draft(&self) -> Option<Draft> {
        if let Self::Drafted(draft) = self { Some(*draft) } else { None }
    }
}

impl<'a> Place<'a> {
    /// The caller holds the blob's lock.
    pub async fn drafted(&self, draft: Draft) -> Result<DraftRow> {
        self.get(&draft.key()).await?.ok_or_else(|| error!(NotFound, "the upload has been given up"))
    }

    /// The key of `block` of a draft that has room for `blocks` from there, and the right to write them.
    async fn fill(&self, draft: Draft, block: u64, blocks: u64) -> Result<(Key, RangeGuard<'a>)> {
        let lock = self.lock_blob(draft.blob, Access::Shared).await;
        if block.saturating_add(blocks) > self.drafted(draft).await?.blocks {
            fail!(Invalid, "the blocks lie outside their draft");
        }
        self.live.drafts.borrow_mut().insert(draft, Instant::now());
        Ok((self.key(draft.blob, draft.first_block + block), lock))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Begin {
    pub upload: Option<Upload>,
    pub blocks: u64,
}

impl Task for Begin {
    const METHOD: u16 = 530;
    const LANE: Lane = Lane::Write;
    type Reply = Draft;

    async fn run(self, at: &Place<'_>) -> Outcome<Draft> {
        let mut edit = Edit::new(at);
        let (draft, _blob) = match &self.upload {
            Some(upload) => {
                let lock = at.lock_blob(upload.id.blob, Access::Alone).await;
                (upload.extend(at, &mut edit, self.blocks).await?, lock)
            }
            None => {
                let lock = at.lock_blob(0, Access::Shared).await;
                (Draft { blob: at.next_id().await?, first_block: 0 }, lock)
            }
        };
        edit.set(&draft.key(), &DraftRow { blocks: self.blocks, caller: at.session.id.caller });
        edit.commit_anew().await?;
        Ok(draft)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Discard(pub Draft);

impl Task for Discard {
    const METHOD: u16 = 531;
    type Reply = ();

    async fn run(self, at: &Place<'_>) -> Outcome<()> {
        let (Self(draft), mut edit) = (self, Edit::new(at));
        let _blob = at.lock_blob(draft.blob, Access::Alone).await;
        let Some(DraftRow { blocks, .. }) = at.get(&draft.key()).await? else { return Ok(()) };
        edit.remove(&draft.key());
        edit.zero(draft.blob, draft.first_block, blocks);
        Ok(edit.commit_freeing().await?)
    }
}

/// Brings whole blocks of a draft. Twice does no harm.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fill {
    pub session: SessionId,
    pub draft: Draft,
    pub block: u64,
    pub data: Attached,
}

impl Operation for Fill {
    const METHOD: u16 = 532;
    const LANE: Lane = Lane::Write;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let (at, data) = (Place::new(store, self.session, None, 0)?, self.data.into_bytes());
        let (key, _blob) = at.fill(self.draft, self.block, (data.len() / BLOCK_BYTES) as u64).await?;
        let most_blocks = store.transaction_blocks();
        let commit = |(part, skip): (&[u8], u64)| {
            store
                .commit(Transaction::default().write(key.plus(skip), data.slice_ref(part)), Some(&at.session))
        };
        let parts = data.chunks(most_blocks * BLOCK_BYTES).zip((0..).step_by(most_blocks));
        join_all(parts.map(commit)).await.into_iter().collect()
    }
}

/// Names blocks of a draft that the gateway has put on the drives.
#[derive(Clone, Serialize, Deserialize)]
pub struct Commit {
    pub session: SessionId,
    pub id: RequestId,
    pub draft: Draft,
    pub block: u64,
    pub placed: Placed,
}

impl Operation for Commit {
    const METHOD: u16 = 533;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let at = Place::new(store, self.session, None, 0)?;
        let (key, _blob) = at.fill(self.draft, self.block, self.placed.blocks.into()).await?;
        store.commit_placed(&at.session, self.id, key, self.placed).await
    }
}
