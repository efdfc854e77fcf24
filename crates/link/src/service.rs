//! Runs a mount's requests on a node.
//!
//! Invariant: nothing that a mount says about its own rights is believed. Every share in a request
//! is checked against the key, and the key decides whether it may write.

use crate::message::{Ask, Home, Reply, Survey, Told, UNIT_BYTES, WINDOW_UNITS, encode};
use crate::scope::Scope;
use crate::server::Peers;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::sync::Arc;
use varve_client::{Client, Operation};
use varve_cluster::{DriveId, NodeId, StoreRecord};
use varve_io::{Payload, Result, crc32c};
use varve_share::{
    Answer, Call, Caller, Fault, FileId, Lock, MAX_FILE_BYTES, MAX_IO_BYTES, Outcome, Route, ShareId, Shares,
    Via,
};
use varve_store::{BLOCK_BYTES, SessionId, Store};

/// Lets other nodes ask this core's stores where a file's blocks lie.
pub fn serve(server: &mut varve_rpc::Server, client: &Client) {
    client.answer::<Whereabouts>(server);
}

#[derive(Clone, Serialize, Deserialize)]
struct Whereabouts {
    session: SessionId,
    file: FileId,
    window: u64,
}

impl Operation for Whereabouts {
    const METHOD: u16 = 650;
    type Reply = Vec<Vec<DriveId>>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let session = store.sessions().get(self.session)?;
        let mut units = Vec::new();
        for unit in self.window * WINDOW_UNITS..(self.window + 1) * WINDOW_UNITS {
            let block = unit * (UNIT_BYTES / BLOCK_BYTES as u64);
            let Ok((key, moment)) = varve_share::place_of(store, &session, self.file, block) else { break };
            units.push(store.drives_of(key, moment).await?);
        }
        Ok(units)
    }
}

/// One core's.
pub struct Service {
    pub client: Client,
    pub shares: Rc<Shares>,
    pub peers: Arc<dyn Peers>,
}

impl Service {
    pub async fn answer(&self, scope: &Rc<Scope>, ask: Ask, data: Bytes) -> (Reply, Payload) {
        let (shares, mut payload) = (ask.shares(), Payload::new());
        for share in shares.into_iter().flatten() {
            if let Err(fault) = scope.check(share).await {
                return (Reply { changes: 0, outcome: Err(fault) }, payload);
            }
        }
        let admit = |caller: Caller| {
            let read_only = scope.key.read_only || caller.via == Via::Mount { read_only: true };
            Caller { via: Via::Mount { read_only }, ..caller }
        };
        let outcome = match ask {
            Ask::Share(name) => Box::pin(scope.share(&name)).await.map(Told::Share),
            Ask::Shares => Box::pin(scope.all()).await.map(Told::Shares),
            Ask::Survey { share, nodes_sum } => {
                Box::pin(self.survey(share, nodes_sum)).await.map(Told::Survey)
            }
            Ask::Holders { file, window } => Box::pin(self.holders(file, window)).await.map(Told::Holders),
            Ask::Call { caller, file, call } => self.call(admit(caller), file, call).await.map(Told::Answer),
            Ask::Read { caller, file, offset, length } => {
                self.shares.read(&admit(caller), file, offset, length.min(MAX_IO_BYTES)).await.map(|read| {
                    payload = read.bytes;
                    Told::Read(read.file.into())
                })
            }
            Ask::Write { caller, file, offset } => self.write(admit(caller), file, offset, data).await,
        };
        (Reply { changes: shares[0].map_or(0, |share| self.shares.changes(share)), outcome }, payload)
    }

    async fn call(&self, caller: Caller, file: FileId, call: Call) -> Outcome<Answer> {
        let own = match &call {
            // No mount needs it, and no memory is charged for its long reply.
            Call::Locks(_) => return Err(Fault::Invalid),
            Call::Lock { lock, .. } | Call::TestLock(lock) => Some(lock.holder),
            _ => None,
        };
        Ok(match self.shares.call(&caller, file, call).await? {
            // Whoever knows a holder's number can drop its locks.
            Answer::Conflict(Some(other)) if Some(other.holder) != own => {
                Answer::Conflict(Some(Lock { holder: 0, owner: 0, ..other }))
            }
            answer => answer,
        })
    }

    async fn write(&self, caller: Caller, file: FileId, offset: u64, data: Bytes) -> Outcome<Told> {
        if data.len() as u64 >= self.client.least_bulk_bytes() {
            self.shares.attachment(file.share).await?.prefer_grants();
        }
        self.shares.write(&caller, file, offset, data).await.map(|changed| Told::Written(changed.into()))
    }

    async fn survey(&self, share: ShareId, known_sum: Option<u32>) -> Outcome<Survey> {
        let store = self.shares.attachment(share).await?.store();
        let home = match self.client.cores().owner(store) {
            Some(core) => Some(Home { node: self.peers.this(), core: core as u32 }),
            None => {
                let found = self.client.records().get::<StoreRecord>(&store.0.to_string()).await?;
                found.and_then(|found| {
                    Some(Home { node: NodeId(found.record.holder?.node), core: found.record.core })
                })
            }
        };
        let mut nodes = self.peers.all();
        nodes.sort_by_key(|(node, _)| *node);
        let nodes_sum = crc32c(&encode(&nodes));
        Ok(Survey { home, nodes_sum, nodes: (known_sum != Some(nodes_sum)).then_some(nodes) })
    }

    async fn holders(&self, file: FileId, window: u64) -> Outcome<Vec<Vec<NodeId>>> {
        if window >= MAX_FILE_BYTES / UNIT_BYTES / WINDOW_UNITS {
            return Err(Fault::Invalid);
        }
        let attachment = self.shares.attachment(file.share).await?;
        let units = attachment.ask(|session| Whereabouts { session, file, window }).await?;
        let inventory = self.client.reach().shelf.inventory();
        let node = |drive: &DriveId| {
            let is_fit = inventory.works(*drive) && !inventory.slow.contains(drive);
            inventory.map.drive(*drive).filter(|_| is_fit).map(|drive| NodeId(drive.host))
        };
        Ok(units.iter().map(|drives| drives.iter().filter_map(node).collect()).collect())
    }
}
