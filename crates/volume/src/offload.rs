//! What a hypervisor leaves to its storage: an atomic compare and write, and a copy by reference.

use crate::bytes_io::key;
use crate::exports::{Intent, attributes, entitled, nexus, reserved};
use crate::import::Importing;
use crate::settings::Settings;
use serde::{Deserialize, Serialize};
use varve_client::Operation;
use varve_io::{ErrorKind, Result};
use varve_store::{
    Access, BLOCK_BYTES, Count, DatasetId, Key, Moment, RequestId, SessionId, Store, Transaction, touched,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Swap {
    pub session: SessionId,
    pub id: RequestId,
    pub offset: u64,
    pub expected: Vec<u8>,
    pub data: Vec<u8>,
}

impl Operation for Swap {
    const METHOD: u16 = 444;
    /// The first byte that is not as expected.
    type Reply = Option<usize>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let session = entitled(store, self.session, Intent::Write)?;
        let blocks = touched(self.offset, self.data.len() as u64);
        let first = key(&session, blocks.start);
        let _range = store.lock(first..key(&session, blocks.end), Access::Alone).await;
        // A repeat would find its own data, and report a mismatch.
        if store.has_done(&session, self.id)? {
            return Ok(None);
        }
        let mut whole = match Importing::of(store, &session)? {
            Some(importing) => Box::pin(importing.read(blocks)).await?.into(),
            None => store.read(first, blocks.end - blocks.start, Moment::NOW).await?.concat(),
        };
        let part = &mut whole[self.offset as usize % BLOCK_BYTES..][..self.data.len()];
        if let Some(at) = part.iter().zip(&self.expected).position(|(found, expected)| found != expected) {
            // The volume may have moved while this waited for its lock.
            return session.check().map(|()| Some(at));
        }
        part.copy_from_slice(&self.data);
        // Starting with a count gives it the receipt that `has_done` looks for.
        let write =
            Transaction::default().count(session.dataset, Count::default()).write(first, whole.into());
        store.commit(write.once(self.id), Some(&session)).await.map(|()| None)
    }
}

/// Of whole blocks, between ranges that do not overlap.
#[derive(Clone, Serialize, Deserialize)]
pub struct Copy {
    pub session: SessionId,
    pub id: RequestId,
    /// With its identity, as the id may be another store's.
    pub source: (DatasetId, u64),
    pub from: u64,
    pub to: u64,
    pub blocks: u64,
}

impl Operation for Copy {
    const METHOD: u16 = 445;
    /// How many blocks it has copied: none if the source is not in this store, or either is being imported.
    type Reply = u64;

    async fn run(self, store: &Store) -> Result<u64> {
        let (session, (dataset, identity)) = (entitled(store, self.session, Intent::Write)?, self.source);
        let Some(source) = attributes(store, dataset).ok().filter(|found| found.identity == identity) else {
            return Ok(0);
        };
        if !Settings::of(&source)?.reservations.rights(nexus(&session)).0 {
            return Err(reserved());
        }
        // Their holes are not yet zeros.
        if source.import.is_some() || Importing::of(store, &session)?.is_some() {
            return Ok(0);
        }
        let (from, to) = (Key::new(dataset, 0, self.from), key(&session, self.to));
        // Both join the queue in one step, so nothing can come between them and wait for the first.
        let _ranges = tokio::join!(
            biased;
            store.lock(from..from.plus(self.blocks), Access::Alone),
            store.lock(to..to.plus(self.blocks), Access::Shared)
        );
        let copy = async {
            let references = store.references(from, self.blocks, Moment::NOW).await?;
            let copy = Transaction::default().refer(to, &references).once(self.id);
            store.commit(copy, Some(&session)).await.map(|()| references.blocks())
        };
        match copy.await {
            Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) => {
                session.check().map(|()| 0)
            }
            outcome => outcome,
        }
    }
}
