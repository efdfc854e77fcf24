//! Reads and changes a volume's exports and reservations, at the store's owner.
//!
//! Invariant: a change of reservations suspends the volume's sessions, and waits for what they have
//! queued, before it is answered. A session works out its rights anew when it is resumed. So no write
//! of a preempted initiator lands afterwards, through whichever node it was sent.

use crate::reservations::{Refusal, Request};
use crate::settings::{Edit, Profile, Settings, sector_bytes};
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::time::Duration;
use varve_client::Operation;
use varve_dataset::{Attributes, Kind, named};
use varve_io::{Error, Result, error};
use varve_store::{
    Action, Dataset, DatasetId, Moment, RequestId, Session, SessionId, Store, Transaction, ended,
};

/// What a request gets that another's reservation forbids.
pub fn reserved() -> Error {
    error!(ReadOnly, "an iSCSI or NVMe initiator has reserved the volume; see `varve volume reservations`")
}

#[derive(Clone, Copy)]
pub enum Intent {
    Read,
    Write,
}

pub fn nexus(session: &Session) -> &str {
    session.client.get().map_or("", |client| &client.name)
}

pub fn attributes(store: &Store, dataset: DatasetId) -> Result<Attributes> {
    Attributes::read(&store.catalog().get(dataset).ok_or_else(ended)?.attributes)
}

/// The session, unless a reservation keeps it from this.
pub fn entitled(store: &Store, id: SessionId, intent: Intent) -> Result<Rc<Session>> {
    let session = store.sessions().get(id)?;
    let rights = match session.rights.get() {
        Some(rights) => rights,
        None if session.moment != Moment::NOW => (true, false),
        None => Settings::of(&attributes(store, session.dataset)?)?.reservations.rights(nexus(&session)),
    };
    session.rights.set(Some(rights));
    match (intent, rights) {
        (Intent::Read, (true, _)) | (Intent::Write, (_, true)) => Ok(session),
        _ => {
            // If a lock has outlived its session, a later request gets through.
            let store = store.clone();
            tokio::task::spawn_local(async move { drop_dead_lock(&store, session.dataset).await });
            Err(reserved())
        }
    }
}

fn profile(store: &Store, dataset: &Dataset) -> Result<Profile> {
    let attributes = Attributes::read(&dataset.attributes)?;
    Ok(Profile {
        name: dataset.name.clone(),
        tenant: store.tenant().to_owned(),
        identity: attributes.identity,
        size_bytes: attributes.size_bytes,
        sector_bytes: sector_bytes(&attributes)?,
        owner: store.node().map(|node| node.0),
        settings: Settings::of(&attributes)?,
        allow: attributes.allow,
    })
}

/// The caller holds the catalog.
async fn replace(
    store: &Store,
    (dataset, attributes): (DatasetId, Attributes),
    request: Option<(&Session, RequestId)>,
) -> Result<()> {
    let change =
        Transaction::default().change(dataset, Action::SetAttributes(attributes.bytes())).freeing_space();
    let outcome = match request {
        Some((session, id)) => store.commit(change.once(id), Some(session)).await,
        None => store.commit(change, None).await,
    };
    store.sessions().suspend(dataset);
    outcome.and(store.settle().await)
}

/// Ends a lock whose session has gone without a word.
async fn drop_dead_lock(store: &Store, dataset: DatasetId) -> Result<()> {
    let dead_lock = || {
        let mut attributes = attributes(store, dataset)?;
        let mut settings = Settings::of(&attributes)?;
        let lives = |caller| {
            !store.sessions().matching(|found| found.id.caller == caller && !found.is_silent()).is_empty()
        };
        let is_dead = settings.reservations.lock.take_if(|lock| !lives(lock.key)).is_some();
        attributes.settings = varve_cluster::encode(&settings);
        Ok::<_, Error>(is_dead.then_some(attributes))
    };
    if dead_lock()?.is_some() {
        store.await_sessions().await;
        let _catalog = store.lock_catalog().await;
        if let Some(attributes) = dead_lock()? {
            replace(store, (dataset, attributes), None).await?;
        }
    }
    Ok(())
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Inspect(pub SessionId);

impl Operation for Inspect {
    const METHOD: u16 = 440;
    type Reply = Profile;

    async fn run(self, store: &Store) -> Result<Profile> {
        let dataset = store.sessions().get(self.0)?.dataset;
        drop_dead_lock(store, dataset).await?;
        let _catalog = store.lock_catalog().await;
        store.check()?;
        // It may have moved meanwhile, which suspends the session.
        store.sessions().get(self.0)?;
        let mut profile = profile(store, store.catalog().get(dataset).ok_or_else(ended)?)?;
        // Only a login needs the secrets.
        profile.settings.iscsi.iter_mut().for_each(|export| (export.chap, export.mutual_chap) = (None, None));
        Ok(profile)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Reserve(pub SessionId, pub RequestId, pub Request);

impl Operation for Reserve {
    const METHOD: u16 = 441;
    type Reply = Option<Refusal>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let Self(session, id, request) = self;
        drop_dead_lock(store, store.sessions().get(session)?.dataset).await?;
        let _catalog = store.lock_catalog().await;
        let session = store.sessions().get(session)?;
        if store.has_done(&session, id)? {
            return Ok(None);
        }
        let mut attributes = attributes(store, session.dataset)?;
        let mut settings = Settings::of(&attributes)?;
        let before = settings.reservations.clone();
        let refusal = settings.reservations.apply(nexus(&session), session.id.caller, request).err();
        if settings.reservations != before {
            attributes.settings = varve_cluster::encode(&settings);
            replace(store, (session.dataset, attributes), Some((&session, id))).await?;
        }
        Ok(refusal)
    }
}

/// A volume's profile, after the edit if there is one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configure(pub String, pub Option<Edit>);

impl Operation for Configure {
    const METHOD: u16 = 442;
    const REPEATABLE: bool = true;
    type Reply = Profile;

    async fn run(self, store: &Store) -> Result<Profile> {
        let (Self(name, edit), _catalog) = (self, store.lock_catalog().await);
        let volume = || named(store, Some(Kind::Volume), &name);
        if let Some(edit) = edit {
            let dataset = volume()?;
            let mut attributes = Attributes::read(&dataset.attributes)?;
            edit.apply(&mut attributes).map_err(|error| error.about(format!("volume {name}")))?;
            replace(store, (dataset.id(), attributes), None).await?;
        }
        profile(store, &*volume()?)
    }
}

/// The store's volumes that are exported.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exported;

impl Operation for Exported {
    const METHOD: u16 = 443;
    const REPEATABLE: bool = true;
    /// It outlasts a takeover, since initiators forget the targets that discovery leaves out.
    const PATIENCE: Duration = Duration::from_secs(9);
    type Reply = Vec<Profile>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        store.check()?;
        let is_volume = |dataset: &&Rc<Dataset>| {
            Attributes::read(&dataset.attributes)
                .is_ok_and(|found| found.kind() == Kind::Volume && found.departed.is_none())
        };
        let catalog = store.catalog();
        let profiles = catalog.all().filter(is_volume).flat_map(|dataset| profile(store, dataset));
        Ok(profiles.filter(|found| found.settings.iscsi.is_some() || found.settings.nvme.is_some()).collect())
    }
}
