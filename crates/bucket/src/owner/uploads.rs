//! Uploads in parts. All the parts of one lie in one blob, each from a block of its own, so that
//! completing it moves no data.

use super::Task;
use super::drafts::Data;
use super::edit::Edit;
use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::names::check_object_name;
use crate::object::{Condition, Description, Object, Part, Stored, UploadId};
use crate::rows::{self, Draft, DraftRow, PartList};
use prost::Message;
use serde::{Deserialize, Serialize};
use varve_cluster::decode;
use varve_io::{Result, error};
use varve_rpc::Lane;
use varve_store::{Access, BLOCK_BYTES, MAX_BLOCKS, MAX_VALUE_BYTES};

#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    pub name: String,
    pub id: UploadId,
}

fn blocks_of(part: &Part) -> u64 {
    part.size_bytes.div_ceil(BLOCK_BYTES as u64)
}

impl Upload {
    pub fn new(name: &str, id: UploadId) -> Result<Self> {
        check_object_name(name).map(|()| Self { name: name.to_owned(), id })
    }

    fn key(&self) -> Vec<u8> {
        rows::upload(&self.name, self.id.blob)
    }

    async fn find(&self, at: &Place<'_>) -> Outcome<Object> {
        at.get::<Object>(&self.key()).await?.filter(|found| found.upload() == self.id).ok_or(Fault::NoUpload)
    }

    /// Sets blocks aside for a part: at least one, so that its first block tells it from all others.
    pub(super) async fn extend(&self, at: &Place<'_>, edit: &mut Edit<'_>, blocks: u64) -> Outcome<Draft> {
        let upload = self.find(at).await?;
        let (first_block, end) = (upload.blocks, upload.blocks.saturating_add(blocks.max(1)));
        if end > MAX_BLOCKS {
            return Err(error!(Invalid, "this upload has taken too many parts; begin another").into());
        }
        edit.set(&self.key(), &Object { blocks: end, ..upload });
        Ok(Draft { blob: self.id.blob, first_block })
    }

    /// Removes its rows, frees its drafts, and returns its parts.
    async fn end(&self, at: &Place<'_>, edit: &mut Edit<'_>) -> Result<Vec<Part>> {
        let (blob, mut parts) = (self.id.blob, Vec::new());
        edit.remove(&self.key());
        for (key, value) in at.rows(&rows::drafts_of(blob), &[], usize::MAX).await? {
            edit.remove(&key);
            edit.zero(blob, Draft::of(&key).first_block, decode::<DraftRow>(&value)?.blocks);
        }
        for (key, value) in at.rows(&rows::parts_of(blob), &[], usize::MAX).await? {
            edit.remove(&key);
            parts.push(decode(&value)?);
        }
        Ok(parts)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Begin {
    pub name: String,
    /// With its description and stamp.
    pub upload: Object,
}

impl Task for Begin {
    const METHOD: u16 = 540;
    const LANE: Lane = Lane::Write;
    type Reply = UploadId;

    async fn run(self, at: &Place<'_>) -> Outcome<UploadId> {
        let (_name, mut edit) = (at.lock_name(&self.name).await, Edit::new(at));
        if at.is_repeat()? {
            let (prefix, mut from) = (rows::named(rows::UPLOADS, &self.name, &[]), vec![]);
            while let Some((key, value)) = at.rows(&prefix, &from, 1).await?.pop() {
                let found = decode::<Object>(&value)?.upload();
                if found.stamp == self.upload.stamp {
                    return Ok(found);
                }
                from = varve_store::just_after(&key);
            }
            return Err(Fault::NoUpload);
        }
        let upload = Object { blob: at.next_id().await?, modified_ms: at.now_ms, ..self.upload };
        edit.set(&rows::upload(&self.name, upload.blob), &upload);
        edit.commit().await?;
        Ok(upload.upload())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Show {
    pub upload: Upload,
    pub after: u32,
    pub limit: usize,
}

impl Task for Show {
    const METHOD: u16 = 541;
    const REPLY_BYTES: usize = 256 << 10;
    type Reply = (Object, Vec<Part>);

    async fn run(self, at: &Place<'_>) -> Outcome<Self::Reply> {
        let blob = self.upload.id.blob;
        let parts = at
            .rows(&rows::parts_of(blob), &rows::part(blob, self.after.saturating_add(1)), self.limit)
            .await?;
        // Looked at last: if it is still there, no part is missing because it has ended.
        let upload = self.upload.find(at).await?;
        Ok((upload, parts.iter().map(|(_, value)| decode(value)).collect::<Result<_>>()?))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PutPart {
    pub upload: Upload,
    pub part: Part,
    pub data: Data,
}

impl Task for PutPart {
    const METHOD: u16 = 542;
    const LANE: Lane = Lane::Write;
    type Reply = ();

    async fn run(self, at: &Place<'_>) -> Outcome<()> {
        let (Self { upload, part, data }, mut edit) = (self, Edit::new(at));
        let (blob, _blob) = (upload.id.blob, at.lock_blob(upload.id.blob, Access::Alone).await);
        if at.is_repeat()? {
            return Ok(());
        }
        let first_block = match data {
            Data::Inline(data) => {
                let Draft { first_block, .. } = upload.extend(at, &mut edit, blocks_of(&part)).await?;
                edit.write(blob, first_block, data.into_bytes());
                first_block
            }
            Data::Drafted(draft) => {
                upload.find(at).await?;
                at.drafted(draft).await?;
                edit.remove(&draft.key());
                draft.first_block
            }
        };
        let key = rows::part(blob, part.number);
        if let Some(old) = at.get::<Part>(&key).await? {
            edit.zero(blob, old.first_block, blocks_of(&old));
        }
        edit.set(&key, &Part { first_block, modified_ms: at.now_ms, ..part });
        Ok(edit.commit().await?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Complete {
    pub upload: Upload,
    /// The number and the first block of each, in order.
    pub parts: Vec<(u32, u64)>,
    pub description: Description,
    pub condition: Condition,
}

impl Task for Complete {
    const METHOD: u16 = 543;
    const LANE: Lane = Lane::Write;
    type Reply = Stored;

    async fn run(self, at: &Place<'_>) -> Outcome<Stored> {
        let (Self { upload, parts: chosen, description, condition }, mut edit) = (self, Edit::new(at));
        let (name, blob) = (&upload.name, upload.id.blob);
        let _locks = at.lock(name, Some(blob)).await;
        if at.is_repeat()? {
            return Ok(at.stored_by(name, upload.id.stamp).await?);
        }
        let (begun, old) = (upload.find(at).await?, at.replaceable(name, &condition).await?);
        let mut list = PartList::default();
        for part in upload.end(at, &mut edit).await? {
            match chosen.get(list.parts.len()) == Some(&(part.number, part.first_block)) {
                true => list.parts.push(Part { etag: String::new(), modified_ms: 0, ..part }),
                false => edit.zero(blob, part.first_block, blocks_of(&part)),
            }
        }
        if chosen.is_empty() || list.parts.len() < chosen.len() {
            return Err(Fault::BadPart);
        }
        if list.encoded_len() >= MAX_VALUE_BYTES {
            return Err(error!(Invalid, "the list of parts is too long").into());
        }
        edit.set(&rows::part_list(blob), &list);
        let (size_bytes, parts) = (list.parts.iter().map(|part| part.size_bytes).sum(), chosen.len() as u32);
        let object = Object { size_bytes, parts, description, sequence: at.next_id().await?, ..begun };
        let stored = edit.push(name, old, object, &condition).await?;
        edit.commit().await?;
        Ok(stored)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Abort(pub Upload);

impl Task for Abort {
    const METHOD: u16 = 544;
    type Reply = ();

    async fn run(self, at: &Place<'_>) -> Outcome<()> {
        let (Self(upload), mut edit) = (self, Edit::new(at));
        let _blob = at.lock_blob(upload.id.blob, Access::Alone).await;
        if at.is_repeat()? {
            return Ok(());
        }
        let blocks = upload.find(at).await?.blocks;
        upload.end(at, &mut edit).await?;
        edit.zero(upload.id.blob, 0, blocks);
        Ok(edit.commit_freeing().await?)
    }
}
