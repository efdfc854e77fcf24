//! Begins a gateway's session with a dataset, and resumes it wherever the dataset goes.

use crate::attributes::{Attributes, Kind};
use crate::copies::stand_in;
use crate::directory::{STANDS_IN, Target};
use crate::moving::{follow, is_arriving, is_leaving};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::rc::Rc;
use varve_client::{Attach, Attachment, Client, Operation};
use varve_io::{ErrorKind, LocalFuture, Result, error};
use varve_store::{Dataset, Moment, Store, interrupted};

#[derive(Clone, Serialize, Deserialize)]
pub struct Open(Target, Attach);

/// The generation of the snapshot that stands in for the present.
fn shown(dataset: &Dataset) -> Result<Option<u64>> {
    Ok(stand_in(dataset, &Attributes::read(&dataset.attributes)?)?.map(|snapshot| snapshot.generation))
}

impl Operation for Open {
    const METHOD: u16 = 400;
    type Reply = u64;

    async fn run(self, store: &Store) -> Result<u64> {
        let Self(Target { kind, dataset, moment, last_rollback, client, .. }, attach) = self;
        let _catalog = store.lock_catalog().await;
        store.check()?;
        let unchanged = store.catalog().get(dataset).is_some_and(|found| match moment {
            Moment::NOW => found.last_rollback() == last_rollback && shown(found) == Ok(None),
            // A volume's reader keeps what it has, as it could not bear a change.
            Moment(generation) if last_rollback == STANDS_IN && kind != Kind::Volume => {
                shown(found) == Ok(Some(generation))
            }
            Moment(generation) => found.snapshots.iter().any(|snapshot| snapshot.generation == generation),
        });
        match unchanged {
            true => {
                let clock = attach.run(store, dataset, moment).await?;
                let is_copy = store.catalog().get(dataset).is_some_and(|found| is_arriving(found));
                let session = store.sessions().get(attach.session())?;
                session.is_beyond_quota.set(is_copy);
                if let Some(client) = client {
                    let others = store.sessions().matching(|other| {
                        let is_live =
                            other.check().err().is_none_or(|error| error.kind != ErrorKind::Conflict);
                        is_live
                            && other.id != session.id
                            && other.dataset == dataset
                            && other.client.get() == Some(&client)
                    });
                    session.client.get_or_init(|| client);
                    if !others.is_empty() && !attach.is_first() {
                        // It may have been replaced while this owner did not know of it.
                        store.sessions().evict(&session);
                        return Err(varve_store::ended());
                    } else if !others.is_empty() {
                        others.iter().for_each(|older| store.sessions().evict(older));
                        store.settle().await?;
                    }
                }
                Ok(clock)
            }
            false if is_leaving(store, dataset) => Err(interrupted()),
            false if attach.is_first() => {
                Err(error!(NotFound, "the {kind} has just been deleted or rolled back; connect again"))
            }
            false => Err(error!(Conflict, "the {kind} has been deleted or rolled back; connect again")),
        }
    }
}

/// The session follows the dataset to other owners and stores, and ends if it is deleted or rolled back.
pub async fn attach(client: &Client, target: &Target) -> Result<Attachment> {
    let present = Rc::new(RefCell::new(target.clone()));
    let pacer = crate::pacing::pacer(client, present.clone());
    let (kept, finder) = (present.clone(), client.clone());
    let open = move |attach| Open(kept.borrow().clone(), attach);
    let moved = move || -> LocalFuture<'static, _> {
        let (client, present, old) = (finder.clone(), present.clone(), present.borrow().clone());
        Box::pin(async move {
            let Some(new) = follow(&client, &old).await? else { return Ok(None) };
            present.replace(new);
            Ok(Some(present.borrow().store))
        })
    };
    Attachment::begin(client, target.store, pacer, open, moved).await
}
