//! Looking at, putting, changing and deleting one object.

use super::Task;
use super::drafts::Data;
use super::edit::Edit;
use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::object::{Condition, Deleted, Description, Object, Stored, VersionId};
use crate::rows;
use crate::settings::Versioning;
use serde::{Deserialize, Serialize};
use varve_rpc::Lane;
use varve_store::BLOCK_BYTES;

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    pub name: String,
    pub version: Option<VersionId>,
}

impl Task for Head {
    const METHOD: u16 = 510;
    type Reply = Object;

    async fn run(self, at: &Place<'_>) -> Outcome<Object> {
        let _name = if self.version.is_some() { Some(at.lock_name(&self.name).await) } else { None };
        at.find(&self.name, self.version).await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Put {
    pub name: String,
    /// With its size, description and stamp.
    pub object: Object,
    pub data: Data,
    pub condition: Condition,
}

impl Task for Put {
    const METHOD: u16 = 511;
    const LANE: Lane = Lane::Write;
    type Reply = Stored;

    async fn run(self, at: &Place<'_>) -> Outcome<Stored> {
        let Self { name, mut object, data, condition } = self;
        let _locks = at.lock(&name, data.draft().map(|draft| draft.blob)).await;
        if at.is_repeat()? {
            return Ok(at.stored_by(&name, object.stamp).await?);
        }
        let (old, mut edit) = (at.replaceable(&name, &condition).await?, Edit::new(at));
        object.sequence = at.next_id().await?;
        (object.blob, object.blocks) = (object.sequence, object.size_bytes.div_ceil(BLOCK_BYTES as u64));
        if let Some(draft) = data.draft() {
            at.drafted(draft).await?;
            edit.remove(&draft.key());
            object.blob = draft.blob;
        }
        let (blob, stored) = (object.blob, edit.push(&name, old, object, &condition).await?);
        if let Data::Inline(data) = data {
            edit.write(blob, 0, data.into_bytes());
        }
        edit.commit().await?;
        Ok(stored)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Update {
    pub name: String,
    pub version: Option<VersionId>,
    /// As it was read, with a new description and time.
    pub object: Object,
}

impl Task for Update {
    const METHOD: u16 = 512;
    const LANE: Lane = Lane::Write;
    type Reply = ();

    async fn run(self, at: &Place<'_>) -> Outcome<()> {
        let (name, _name) = (&self.name, at.lock_name(&self.name).await);
        if at.is_repeat()? {
            return Ok(());
        }
        let (old, mut edit) = (at.find(name, self.version).await?, Edit::new(at));
        self.object.description.check_lockable()?;
        if old.state() != self.object.state() {
            return Err(Fault::Changed);
        }
        let new = Object {
            revision: old.revision.wrapping_add(1),
            null_sequence: old.null_sequence,
            ..self.object
        };
        match at.newest(name).await?.is_some_and(|newest| newest.sequence == old.sequence) {
            true => edit.set_newest(name, Some(&old), Some(&new)),
            false => edit.set(&rows::older(name, old.sequence), &new),
        }
        Ok(edit.commit().await?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Delete {
    pub name: String,
    pub version: Option<VersionId>,
    pub owner: String,
    pub condition: Condition,
    pub stamp: u64,
    /// For an expiry: the state in which the version was found due, and whether it was the newest.
    pub state: Option<((u64, u32), bool)>,
}

impl Task for Delete {
    const METHOD: u16 = 513;
    type Reply = Deleted;

    async fn run(self, at: &Place<'_>) -> Outcome<Deleted> {
        let Self { name, version, owner, condition, stamp, state } = self;
        let _name = at.lock_name(&name).await;
        let marks = version.is_none() && at.stated()?.settings.versioning() != Versioning::Off;
        if at.is_repeat()? {
            let marker = if marks { Some(at.stored_by(&name, stamp).await?.version) } else { None };
            return Ok(Deleted { version: version.or(marker), is_marker: marks, existed: true });
        }
        let (newest, mut edit) = (at.newest(&name).await?, Edit::new(at));
        let doomed = match (&newest, version) {
            (Some(newest), Some(version)) if newest.version() != version => {
                at.older(&name, newest, version).await?
            }
            _ => newest.clone(),
        };
        let found = doomed.as_ref().zip(newest.as_ref());
        if state.is_some()
            && state != found.map(|(doomed, newest)| (doomed.state(), doomed.sequence == newest.sequence))
        {
            return Err(Fault::Changed);
        }
        let existing = doomed.as_ref().filter(|doomed| version.is_some() || doomed.shows(at.now_ms));
        if existing.is_some_and(|doomed| !condition.holds(doomed)) {
            return Err(Fault::Precondition);
        }
        let mut deleted = Deleted {
            version,
            is_marker: existing.is_some_and(|one| one.is_marker),
            existed: existing.is_some(),
        };
        if marks {
            let description = Description { owner, ..Description::default() };
            let marker = Object {
                is_marker: true,
                sequence: at.next_id().await?,
                description,
                stamp,
                ..Object::default()
            };
            (deleted.version, deleted.is_marker) =
                (Some(edit.push(&name, newest, marker, &condition).await?.version), true);
        } else if let Some((doomed, newest)) = found {
            edit.delete(&name, newest, doomed, &condition).await?;
        } else {
            return Ok(deleted);
        }
        if marks {
            edit.commit_marking().await?
        } else {
            edit.commit_freeing().await?
        }
        Ok(deleted)
    }
}
