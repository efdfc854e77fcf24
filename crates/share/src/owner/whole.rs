//! What administrators ask of a share as a whole.

use super::place::Place;
use crate::call::Request;
use crate::fault::{Fault, Outcome};
use crate::settings::{Settings, ShareInfo};
use serde::{Deserialize, Serialize};
use varve_client::Operation;
use varve_cluster::encode;
use varve_dataset::Attributes;
use varve_io::{Error, Result, error};
use varve_store::{Action, SessionId, Store, Transaction, interrupted};

const MOST_SETTINGS_BYTES: usize = 128 << 10;

pub fn plainly(fault: Fault) -> Error {
    match fault {
        Fault::Storage(error) => error,
        Fault::NoEntry | Fault::Stale => error!(NotFound, "{fault}"),
        Fault::Invalid | Fault::NameTooLong | Fault::NotDirectory => error!(Invalid, "{fault}"),
        fault => error!(Conflict, "{fault}"),
    }
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub info: ShareInfo,
    pub settings: Settings,
    pub revision: u64,
    pub holders: u64,
    pub is_empty: bool,
    pub changes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Describe(pub SessionId, pub Request);

impl Operation for Describe {
    const METHOD: u16 = 610;
    type Reply = Description;

    /// It is asked before the share's id is known.
    async fn run(self, store: &Store) -> Result<Description> {
        let Self(session, mut request) = self;
        let dataset = store.sessions().get(session)?.dataset;
        let dataset = store.catalog().get(dataset).cloned().ok_or_else(interrupted)?;
        let attributes = Attributes::read(&dataset.attributes)?;
        request.file.share.0 = attributes.incarnation();
        let at = match attributes.held {
            Some(_) => Place::for_settings(store, session, request),
            None => Place::new(store, session, request).await,
        };
        let at = at.map_err(plainly)?;
        let is_empty = attributes.held.is_none() && at.inode(at.file).await.map_err(plainly)?.entries == 0;
        let (attributes, decided) = (&at.stated.attributes, at.live.decided.borrow());
        let (name, identity, allow) = (dataset.name.clone(), attributes.identity, attributes.allow.clone());
        Ok(Description {
            info: ShareInfo { name, id: at.stated.id, identity, allow },
            settings: at.stated.settings.clone(),
            revision: attributes.revision,
            holders: (decided.holders.len() - at.lapsed().len()) as u64,
            is_empty,
            changes: decided.receipts.clock,
        })
    }
}

/// Replies whether the settings were still at `revision`, and so have been replaced.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configure {
    pub session: SessionId,
    pub request: Request,
    pub revision: u64,
    pub settings: Settings,
    /// The request's directory becomes a junction.
    pub joins: bool,
}

impl Configure {
    async fn apply(self, store: &Store) -> Outcome<bool> {
        let at = match self.joins {
            true => Place::new(store, self.session, self.request).await?,
            false => Place::for_settings(store, self.session, self.request)?,
        };
        let (_moves, _catalog) = (at.hold_moves().await, store.lock_catalog().await);
        let (attributes, settings) = (at.restated()?.attributes.clone(), encode(&self.settings));
        if attributes.revision != self.revision {
            return Ok(false);
        }
        if settings.len() > MOST_SETTINGS_BYTES.max(attributes.settings.len()) {
            return Err(error!(Invalid, "the share has too many keys, users and joins; remove some").into());
        }
        let action =
            Action::SetAttributes(Attributes { settings, revision: self.revision + 1, ..attributes }.bytes());
        // A full pool must not stop a key from being revoked.
        let transaction = Transaction::default().freeing_space();
        if !self.joins {
            store.commit(transaction.change(at.session.dataset, action), Some(&at.session)).await?;
            return Ok(true);
        }
        let mut draft = at.draft(transaction, (0, 0)).await?;
        let outcome = draft.open(at.file.inode).await.and_then(|mut directory| match () {
            () if !directory.inode.is_directory() => Err(Fault::NotDirectory),
            () if directory.inode.entries > 0 => Err(Fault::NotEmpty),
            () => {
                directory.inode.is_junction = true;
                draft.save(directory);
                draft.change_catalog(action);
                Ok(true)
            }
        });
        draft.finish(outcome).await
    }
}

impl Operation for Configure {
    const METHOD: u16 = 611;
    type Reply = bool;

    async fn run(self, store: &Store) -> Result<bool> {
        Box::pin(self.apply(store)).await.map_err(plainly)
    }
}
