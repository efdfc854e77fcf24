//! Reading an object's data.
//!
//! Invariant: a blob has no holes where its object has data, and its number is never used again. So
//! a read of a blob that has been freed fails, and never gives other bytes.

use super::Task;
use super::edit::Edit;
use super::place::Place;
use crate::fault::Outcome;
use crate::object::{Object, Part, VersionId};
use crate::rows::{self, Number, PartList};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use varve_client::Operation;
use varve_io::{Result, error};
use varve_rpc::Attached;
use varve_store::{Access, BLOCK_BYTES, Found, NEAR_BLOCKS, SessionId, Store};

#[derive(Clone, Serialize, Deserialize)]
pub struct Get {
    pub name: String,
    pub version: Option<VersionId>,
    pub reader: u64,
}

/// One reader of one blob.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reading {
    pub blob: u64,
    /// Random.
    pub reader: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Got {
    pub object: Object,
    pub parts: Vec<Part>,
    /// Whole blocks. If there is too much to bring along, the blob is pinned instead.
    pub data: Option<Attached>,
}

fn is_small(object: &Object) -> bool {
    object.parts == 0 && object.blocks <= NEAR_BLOCKS
}

/// `None` if it has been freed.
async fn read_small(at: &Place<'_>, object: &Object) -> Result<Option<Attached>> {
    if object.blocks == 0 {
        return Ok(Some(Attached::default()));
    }
    let found = at.store.find_whole(at.key(object.blob, 0), object.blocks, at.session.moment, false).await?;
    Ok(if let Some(Found::Data(data)) = found { Some(data) } else { None })
}

impl Task for Get {
    const METHOD: u16 = 520;
    const REPLY_BYTES: usize = NEAR_BLOCKS as usize * BLOCK_BYTES;
    type Reply = Got;

    async fn run(self, at: &Place<'_>) -> Outcome<Got> {
        if self.version.is_none() {
            let object = at.find(&self.name, None).await?;
            if is_small(&object)
                && let data @ Some(_) = read_small(at, &object).await?
            {
                return Ok(Got { object, parts: vec![], data });
            }
        }
        let _name = at.lock_name(&self.name).await;
        let (object, mut parts) = (at.find(&self.name, self.version).await?, vec![]);
        let lost = || error!(Damaged, "an object's data is missing");
        if is_small(&object) {
            return Ok(Got { data: Some(read_small(at, &object).await?.ok_or_else(lost)?), object, parts });
        }
        if object.parts > 0 {
            parts = at.get::<PartList>(&rows::part_list(object.blob)).await?.ok_or_else(lost)?.parts;
        }
        at.live.pin(Reading { blob: object.blob, reader: self.reader });
        Ok(Got { object, parts, data: None })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Read {
    pub session: SessionId,
    pub reading: Reading,
    pub blocks: Range<u64>,
    pub may_locate: bool,
}

impl Operation for Read {
    const METHOD: u16 = 521;
    type Reply = Found;

    fn reply_bytes(&self) -> usize {
        Found::most_bytes(self.blocks.end - self.blocks.start, self.may_locate)
    }

    async fn run(self, store: &Store) -> Result<Found> {
        let (at, Self { reading, blocks, may_locate, .. }) =
            (Place::new(store, self.session, None, 0)?, self);
        at.live.pin(reading);
        let found = store.find_whole(
            at.key(reading.blob, blocks.start),
            blocks.end - blocks.start,
            at.session.moment,
            may_locate,
        );
        Box::pin(found)
            .await?
            .ok_or_else(|| error!(NotFound, "the object was deleted while it was being read"))
    }
}

/// The reader is done.
#[derive(Clone, Serialize, Deserialize)]
pub struct Release(pub Reading);

impl Task for Release {
    const METHOD: u16 = 522;
    type Reply = ();

    async fn run(self, at: &Place<'_>) -> Outcome<()> {
        at.live.unpin(self.0);
        if at.session.moment == varve_store::Moment::NOW {
            at.empty_trash(self.0.blob).await?;
        }
        Ok(())
    }
}

impl Place<'_> {
    /// Frees the blob if it has been deleted, and nobody reads it.
    pub async fn empty_trash(&self, blob: u64) -> Result<()> {
        let _blob = self.lock_blob(blob, Access::Alone).await;
        let (key, mut edit) = (rows::trash(blob), Edit::new(self));
        let Some(blocks) = self.get::<Number>(&key).await?.filter(|_| !self.live.is_pinned(blob)) else {
            return Ok(());
        };
        edit.remove(&key);
        edit.zero(blob, 0, blocks.value);
        edit.commit_freeing().await
    }
}
