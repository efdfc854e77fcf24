//! Creating and changing datasets. Each change is one transaction on the catalog, whatever the
//! dataset holds.

use crate::attributes::{Attributes, Kind};
use crate::directory::{find, named, snapshot_of};
use crate::moving::by_name;
use crate::rules::{self, MAX_CLONE_DEPTH, MAX_SNAPSHOTS, check_name, check_size};
use serde::{Deserialize, Serialize};
use varve_client::{Client, Operation, Reservation};
use varve_cluster::{Rate, StoreId};
use varve_io::{ErrorKind, Result, fail, mix};
use varve_store::{Action, Dataset, Moment, Parent, Session, Snapshot, Store, Transaction};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Grow {
        size_bytes: u64,
    },
    Rename {
        to: String,
    },
    /// `force` ends the connections of a volume's clients. Whether a bucket is empty is not looked at.
    Delete {
        with_snapshots: bool,
        force: bool,
    },
    Allow {
        networks: Vec<String>,
    },
    EditAllow {
        add: Vec<String>,
        remove: Vec<String>,
    },
    Snapshot {
        name: String,
        now_unix: u64,
    },
    DeleteSnapshot {
        name: String,
    },
    RollBack {
        snapshot: String,
        force: bool,
    },
    Clone {
        snapshot: String,
        name: String,
        now_unix: u64,
    },
    /// See [`Rate::with`].
    Limit(Rate),
}

pub async fn create(client: &Client, store: StoreId, name: &str, attributes: Attributes) -> Result<()> {
    create_with_rows(client, store, name, attributes, vec![]).await
}

/// It is born with these keys and values.
pub async fn create_with_rows(
    client: &Client,
    store: StoreId,
    name: &str,
    attributes: Attributes,
    rows: Vec<(Vec<u8>, Vec<u8>)>,
) -> Result<()> {
    check_name(attributes.kind().word(), name)?;
    let create =
        |reservation| Create { name: name.to_owned(), attributes: attributes.bytes(), rows, reservation };
    taking_name(client, store, attributes.kind(), name, create).await
}

pub async fn change(client: &Client, name: &str, change: Change) -> Result<()> {
    change_as(client, None, name, change).await
}

/// Given a kind, it refuses a dataset of any other.
pub async fn change_as(client: &Client, kind: Option<Kind>, name: &str, change: Change) -> Result<()> {
    by_name(client, kind, name, async |store| change_in(client, store, kind, name, &change).await).await
}

async fn change_in(
    client: &Client,
    store: StoreId,
    kind: Option<Kind>,
    name: &str,
    change: &Change,
) -> Result<()> {
    let apply =
        |kind, reservation| Apply { kind, name: name.to_owned(), change: change.clone(), reservation };
    match change {
        Change::Rename { to: new } | Change::Clone { name: new, .. } => {
            let kind = match kind {
                Some(kind) => kind,
                None => find(client, name).await?.kind,
            };
            check_name(kind.word(), new)?;
            taking_name(client, store, kind, new, |reservation| apply(Some(kind), Some(reservation))).await?;
        }
        _ => client.call(store, apply(kind, None)).await?,
    }
    if matches!(change, Change::Rename { .. } | Change::Delete { .. }) {
        client.release_name(name, store).await;
    }
    Ok(())
}

async fn taking_name<O: Operation<Reply = ()>>(
    client: &Client,
    store: StoreId,
    kind: Kind,
    name: &str,
    operation: impl FnOnce(Reservation) -> O,
) -> Result<()> {
    let reservation = client.reserve_name(name, store, kind.into()).await?;
    let outcome = client.call(store, operation(reservation)).await;
    // After `Unavailable` the store may have taken the name after all.
    if outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Unavailable) {
        client.release_name(name, store).await;
    }
    outcome
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Create {
    reservation: Reservation,
    name: String,
    attributes: Vec<u8>,
    rows: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Operation for Create {
    const METHOD: u16 = 408;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let _catalog = store.lock_catalog().await;
        self.reservation.check(store).await?;
        let (id, create) = (
            store.catalog().next_id(),
            new_dataset(store, self.name, Attributes::read(&self.attributes)?, None),
        );
        let fill = |transaction: Transaction, (key, value): (Vec<u8>, Vec<u8>)| {
            transaction.row(id, &key, Some(value.into()))
        };
        store.commit(self.rows.into_iter().fold(create, fill), None).await
    }
}

fn new_dataset(
    store: &Store,
    name: String,
    mut attributes: Attributes,
    parent: Option<Parent>,
) -> Transaction {
    let id = store.catalog().next_id();
    attributes.identity = mix(u64::from(store.id().0) << 32 | u64::from(id.0), attributes.created_unix);
    Transaction::default().change(id, Action::Create(Dataset::new(id, name, attributes.bytes(), parent)))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Apply {
    reservation: Option<Reservation>,
    kind: Option<Kind>,
    name: String,
    change: Change,
}

impl Operation for Apply {
    const METHOD: u16 = 409;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        if matches!(self.change, Change::Delete { force: false, .. } | Change::RollBack { force: false, .. })
            && named(store, Some(Kind::Volume), &self.name).is_ok()
        {
            store.await_sessions().await;
        }
        let _catalog = store.lock_catalog().await;
        if let Some(reservation) = &self.reservation {
            reservation.check(store).await?;
        }
        let dataset = named(store, self.kind, &self.name)?;
        store.commit(decide(store, &dataset, self.change)?, None).await
    }
}

/// Fences the dataset's sessions that `matches`. Their next request fails, and none can write late.
pub(crate) fn evict(
    store: &Store,
    dataset: &Dataset,
    force: bool,
    matches: impl Fn(&Session) -> bool,
) -> Result<()> {
    let sessions = store.sessions().matching(|session| session.dataset == dataset.id() && matches(session));
    let connections = sessions.iter().filter(|session| !session.is_silent()).count();
    if !force && connections > 0 {
        fail!(
            Conflict,
            "{} is in use by {connections} connection(s); disconnect them, or add --force",
            dataset.name
        );
    }
    sessions.iter().for_each(|session| store.sessions().evict(session));
    Ok(())
}

/// A share's `attributes` count it, and have to be set too. Only a received snapshot brings its `stamp`.
pub(crate) fn snapshot(
    store: &Store,
    dataset: &Dataset,
    attributes: &mut Attributes,
    (name, created_unix): (String, u64),
    stamp: Option<u64>,
) -> Result<Action> {
    let this = &dataset.name;
    check_name("snapshot", &name)?;
    if dataset.snapshot(&name).is_some() {
        fail!(Conflict, "{this}@{name} already exists; choose another name");
    }
    if dataset.snapshots.len() >= MAX_SNAPSHOTS {
        fail!(Conflict, "{this} has {MAX_SNAPSHOTS} snapshots, which is the limit; delete some");
    }
    let kept = Attributes {
        kind: attributes.kind,
        size_bytes: attributes.size_bytes,
        created_unix,
        identity: attributes.snapshots_taken,
        revision: attributes.revision,
        stamp: stamp.unwrap_or_else(|| mix(store.unique_number(dataset.id()), created_unix)),
        ..Attributes::default()
    };
    attributes.snapshots_taken += u64::from(attributes.kind() == Kind::Share);
    Ok(Action::Snapshot(Snapshot { name, generation: 0, attributes: kept.bytes() }))
}

pub(crate) fn check_not_moving(store: &Store, dataset: &Dataset) -> Result<()> {
    if store.transfers().get(dataset.id()).is_some_and(|transfer| transfer.is_running()) {
        let this = &dataset.name;
        fail!(Conflict, "{this} is moving to another pool with its snapshots; try again when it has arrived");
    }
    Ok(())
}

pub(crate) fn decide(store: &Store, dataset: &Dataset, change: Change) -> Result<Transaction> {
    let (id, this, attributes) = (dataset.id(), &dataset.name, Attributes::read(&dataset.attributes)?);
    let act = |action| Transaction::default().change(id, action);
    let kind = attributes.kind();
    // The others' sessions are those of gateways, which attach again, so they never make one "in use".
    let unattended = kind != Kind::Volume;
    match (kind, &change) {
        (Kind::Bucket, Change::Grow { .. } | Change::Allow { .. } | Change::EditAllow { .. }) => {
            fail!(Invalid, "{this} is a {kind}, and has no size and no allow-list")
        }
        (Kind::Share, Change::Grow { .. } | Change::Rename { .. }) => {
            fail!(Invalid, "{this} is a {kind}, and cannot be grown or renamed")
        }
        _ => {}
    }
    if matches!(change, Change::Snapshot { .. } | Change::DeleteSnapshot { .. } | Change::RollBack { .. }) {
        check_not_moving(store, dataset)?;
    }
    crate::copies::check_change(dataset, &attributes, &change)?;
    Ok(match change {
        Change::Grow { size_bytes } => {
            check_size(size_bytes)?;
            if size_bytes < attributes.size_bytes {
                fail!(
                    Invalid,
                    "{this} has {} bytes, and cannot shrink to {size_bytes}",
                    attributes.size_bytes
                );
            }
            act(Action::SetAttributes(Attributes { size_bytes, ..attributes }.bytes()))
        }
        Change::Limit(change) => {
            let rate = attributes.rate.with(change)?;
            act(Action::SetAttributes(Attributes { rate, ..attributes }.bytes())).freeing_space()
        }
        Change::Rename { to } => act(Action::Rename(to)),
        Change::Delete { with_snapshots, force } => {
            if !with_snapshots && !dataset.snapshots.is_empty() {
                fail!(
                    Conflict,
                    "{this} has {} snapshot(s); delete them first, or add --with-snapshots",
                    dataset.snapshots.len()
                );
            }
            evict(store, dataset, force || unattended, |_| true)?;
            act(Action::Delete(())).freeing_space()
        }
        // A full pool must not stop anyone from being shut out, and the record replaces another.
        Change::Allow { networks } => act(Action::SetAttributes(
            Attributes { allow: rules::networks(&networks)?, ..attributes }.bytes(),
        ))
        .freeing_space(),
        Change::EditAllow { add, remove } => {
            let (remove, mut networks) = (rules::networks(&remove)?, attributes.allow);
            if let Some(absent) = remove.iter().find(|network| !networks.contains(network)) {
                fail!(
                    NotFound,
                    "{absent} is not on the allow-list of {this}; see `varve {kind} show {this}`"
                );
            }
            networks.retain(|network| !remove.contains(network));
            networks.extend(rules::networks(&add)?);
            decide(store, dataset, Change::Allow { networks })?
        }
        Change::Snapshot { name, now_unix } => {
            let mut attributes = attributes;
            let snapshot = act(snapshot(store, dataset, &mut attributes, (name, now_unix), None)?);
            match kind {
                Kind::Share => snapshot.change(id, Action::SetAttributes(attributes.bytes())),
                _ => snapshot,
            }
        }
        Change::DeleteSnapshot { name } => {
            let generation = snapshot_of(dataset, &name)?.generation;
            evict(store, dataset, true, |session| session.moment == Moment(generation))?;
            act(Action::DropSnapshot(generation)).freeing_space()
        }
        Change::RollBack { snapshot, force } => {
            let snapshot = snapshot_of(dataset, &snapshot)?;
            let size_bytes = Attributes::read(&snapshot.attributes)?.size_bytes;
            evict(store, dataset, force || unattended, |session| session.moment == Moment::NOW)?;
            let rollbacks = attributes.rollbacks + 1;
            let resize = Action::SetAttributes(Attributes { size_bytes, rollbacks, ..attributes }.bytes());
            act(Action::RollBack(snapshot.generation)).change(id, resize).freeing_space()
        }
        Change::Clone { snapshot, name, now_unix } => {
            let snapshot = snapshot_of(dataset, &snapshot)?;
            if store.catalog().lineage(id, Moment::NOW).count() > MAX_CLONE_DEPTH {
                fail!(
                    Conflict,
                    "{this} is a clone {MAX_CLONE_DEPTH} deep, which is the limit; copy it to a new {kind}"
                );
            }
            let attributes = Attributes {
                kind: attributes.kind,
                size_bytes: Attributes::read(&snapshot.attributes)?.size_bytes,
                created_unix: now_unix,
                origin: Some(format!("{this}@{}", snapshot.name)),
                allow: if kind == Kind::Bucket { vec![] } else { rules::loopback_only() },
                traits: attributes.traits,
                ..Attributes::default()
            };
            let parent = Parent { store: store.id().0, dataset: id.0, generation: snapshot.generation };
            new_dataset(store, name, attributes, Some(parent))
        }
    })
}
