//! Making, configuring and deleting a bucket as a whole.

use super::Task;
use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::rows::{VERSIONS, beyond};
use crate::settings::Settings;
use serde::{Deserialize, Serialize};
use varve_client::{Client, Operation};
use varve_cluster::{StoreId, StoreRecord};
use varve_dataset::{Attributes, Kind};
use varve_io::{ErrorKind, Result, fail};
use varve_store::{Access, Action, Count, DatasetId, Key, Moment, Store, Transaction};

pub async fn create(
    client: &Client,
    store: StoreId,
    name: &str,
    settings: &Settings,
    now_unix: u64,
) -> Result<()> {
    let mut attributes =
        Attributes { kind: Kind::Bucket.into(), created_unix: now_unix, ..Attributes::default() };
    settings.replace(&Settings::default(), &mut attributes)?;
    varve_dataset::manage::create(client, store, name, attributes).await
}

/// Fails with [`Fault::NotEmpty`] if it has a version, a marker or a snapshot.
pub async fn delete_if_empty(client: &Client, name: &str) -> Outcome<()> {
    Removal { name: name.to_owned(), tenant: None }.send(client).await
}

/// Begins each request. It finds out whether the gateway's settings are still the bucket's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub revision: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Checked {
    pub count: Count,
    /// The revision, when the bucket was made, and the settings.
    pub newer: Option<(u64, u64, Vec<u8>)>,
}

impl Task for Check {
    const METHOD: u16 = 500;
    type Reply = Checked;

    async fn run(self, at: &Place<'_>) -> Outcome<Checked> {
        let (stated, mut newer) = (at.stated()?, None);
        if stated.dataset.name != self.name {
            return Err(Fault::NoBucket);
        }
        if self.revision != Some(stated.revision) {
            let attributes = Attributes::read(&stated.dataset.attributes)?;
            newer = Some((stated.revision, attributes.created_unix, Settings::bytes_of(attributes)));
        }
        Ok(Checked { count: at.store.count(at.session.dataset, at.session.moment), newer })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Configure {
    /// Of the settings that these were made from.
    pub revision: Option<u64>,
    pub settings: Vec<u8>,
}

impl Task for Configure {
    const METHOD: u16 = 501;
    type Reply = ();

    async fn run(self, at: &Place<'_>) -> Outcome<()> {
        let _catalog = at.store.lock_catalog().await;
        if at.is_repeat()? {
            return Ok(());
        }
        let stated = at.stated()?;
        if self.revision != Some(stated.revision) {
            return Err(Fault::Changed);
        }
        let mut attributes = Attributes::read(&stated.dataset.attributes)?;
        varve_cluster::decode::<Settings>(&self.settings)?.replace(&stated.settings, &mut attributes)?;
        let change =
            Transaction::default().change(at.session.dataset, Action::SetAttributes(attributes.bytes()));
        // A full pool must not stop anyone from being shut out, or a rule from being added that empties it.
        Ok(at.commit_once(change.freeing_space()).await?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Remove(DatasetId);

/// A request to delete a bucket, if it is still this tenant's.
pub struct Removal {
    pub name: String,
    pub tenant: Option<String>,
}

impl Removal {
    pub async fn send(self, client: &Client) -> Outcome<()> {
        let target = match varve_dataset::find(client, &self.name).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Err(Fault::NoBucket),
            found => found?,
        };
        let store = client.records().get::<StoreRecord>(&target.store.0.to_string()).await?;
        let is_theirs =
            store.is_some_and(|store| self.tenant.is_none_or(|tenant| tenant == store.record.tenant));
        if target.kind != Kind::Bucket || target.read_only || !is_theirs {
            return Err(Fault::NoBucket);
        }
        client.call(target.store, Remove(target.dataset)).await??;
        client.release_name(&self.name, target.store).await;
        Ok(())
    }
}

impl Operation for Remove {
    const METHOD: u16 = 502;
    type Reply = Outcome<()>;

    async fn run(self, store: &Store) -> Result<Outcome<()>> {
        let Self(id) = self;
        let _writers = store.lock(Key::all_of(id), Access::Alone).await;
        let _catalog = store.lock_catalog().await;
        let Some(dataset) = store.catalog().get(id).cloned() else {
            fail!(Unavailable, "the bucket has just been deleted or moved; try again");
        };
        let (mut next, end) = (Some(vec![VERSIONS]), beyond(&[VERSIONS]));
        while let Some(from) = next {
            let scanned = store.scan(id, &from[..]..&end[..], Moment::NOW, 1).await?;
            if !scanned.rows.is_empty() || !dataset.snapshots.is_empty() {
                return Ok(Err(Fault::NotEmpty));
            }
            next = scanned.next;
        }
        let sessions = store.sessions();
        sessions.matching(|session| session.dataset == id).iter().for_each(|session| sessions.evict(session));
        store
            .commit(Transaction::default().change(id, Action::Delete(())).freeing_space(), None)
            .await
            .map(Ok)
    }
}
