//! What one node's control asks of another's. It all runs on core 0.

use crate::audit::{AuditEntry, AuditQuery};
use crate::control::Control;
use crate::ledger::{Figures, Totals};
use crate::observe::Account;
use crate::peers::Status;
use crate::platform::blocking;
use crate::stores::Passing;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use varve_client::Client;
use varve_cluster::{NodeId, StoreId};
use varve_io::Result;
use varve_rpc::{Lane, Peer, Request, Server};
use varve_store::Scrubbed;

const NODES_AT_ONCE: usize = 128;

pub trait Call: Request<Reply: Send> + Clone + Send {
    fn run(self, control: &Control) -> impl Future<Output = Self::Reply>;
}

/// Declares each call's number, reply and work, and `serve`.
macro_rules! calls {
    ($($method:literal: $name:ident -> $reply:ty = |$call:pat_param, $control:ident| $run:expr;)*) => {
        $(
            impl Request for $name {
                const METHOD: u16 = $method;
                const LANE: Lane = Lane::Control;
                type Reply = $reply;
            }

            impl Call for $name {
                async fn run(self, $control: &Control) -> $reply {
                    let $call = self;
                    $run
                }
            }
        )*

        pub fn serve(server: &mut Server, control: &Arc<Control>) {
            $(
                let shared = control.clone();
                server.answer(move |call: $name| {
                    let control = shared.clone();
                    async move { call.run(&control).await }
                });
            )*
        }
    };
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    pub map_version: u64,
}

/// The map has changed, or the node `from` has just started. The reply says whether a drive has it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Learn {
    pub version: u64,
    pub from: Option<NodeId>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Open {
    pub store: StoreId,
    /// Only if the store's record still names this node.
    pub again: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HandOver(pub StoreId, pub Passing);

/// Closes a store if it is empty, and deletes it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Retire(pub StoreId);

#[derive(Clone, Serialize, Deserialize)]
pub struct Observe;

#[derive(Clone, Serialize, Deserialize)]
pub struct RefreshDrives;

#[derive(Clone, Serialize, Deserialize)]
pub struct Scrub(pub StoreId);

/// Brings a store under its tenant's newest terms.
#[derive(Clone, Serialize, Deserialize)]
pub struct Enforce(pub StoreId);

#[derive(Clone, Serialize, Deserialize)]
pub struct Tally(pub NodeId, pub Figures);

/// These three name secrets by their ids. One that travels is wrapped.
#[derive(Clone, Serialize, Deserialize)]
pub struct AskSecret(pub u64);

#[derive(Clone, Serialize, Deserialize)]
pub struct OfferSecret(pub u64, pub Option<Vec<u8>>);

#[derive(Clone, Serialize, Deserialize)]
pub struct DropSecrets(pub Vec<u64>);

#[derive(Clone, Serialize, Deserialize)]
pub struct ReadAudit(pub AuditQuery);

/// Not before `MONITORING_FORMAT`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Inquire(pub String);

calls! {
    300: Probe -> Status = |Probe { map_version }, control| {
        if map_version > control.map().version {
            control.shelf.wondering.notify_one();
        }
        control.status()
    };
    301: Learn -> bool = |Learn { version, from }, control| {
        let knows = control.map().version >= version || control.refresh_map().await.is_ok();
        if let Some(node) = from {
            Box::pin(control.probe(node)).await;
        }
        knows && control.note_map().await
    };
    302: Open -> Result<()> = |Open { store, again }, control| control.open_store(store, again).await;
    303: HandOver -> Result<()> = |HandOver(store, passing), control| Box::pin(control.hand_over(store, passing)).await;
    304: Retire -> Result<()> = |Retire(store), control| Box::pin(control.retire(store)).await;
    305: Observe -> Account = |_, control| control.account().await;
    306: RefreshDrives -> () = |_, control| control.refresh_drives().await;
    307: Scrub -> Result<Scrubbed> = |Scrub(store), control| control.scrub_store(store, |_| ()).await;
    308: Enforce -> Result<()> = |Enforce(store), control| Box::pin(control.enforce_terms(store)).await;
    309: Tally -> Totals = |Tally(node, figures), control| control.enter_figures(node, figures);
    310: AskSecret -> Option<Vec<u8>> = |AskSecret(id), control| control.lend_secret(id);
    311: OfferSecret -> Result<()> = |OfferSecret(id, packed), control| control.take_secret(id, packed).await;
    312: DropSecrets -> Result<()> = |DropSecrets(ids), control| control.drop_secrets(&ids).await;
    313: ReadAudit -> Result<Vec<AuditEntry>> = |ReadAudit(query), control| control.audit.read(query).await;
    314: Inquire -> Option<String> = |Inquire(topic), control| {
        let informant = control.seen().informant.clone()?;
        blocking(move || Ok(informant(&topic))).await.ok()?
    };
}

impl Control {
    /// This node answers by a direct call.
    pub async fn ask<C: Call>(&self, node: NodeId, call: C) -> Result<C::Reply> {
        if node == self.this() {
            return Ok(call.run(self).await);
        }
        let send = move |client: Client| async move {
            let reply = client.reach().call(Peer { node, core: 0 }, &call).await;
            Ok(reply.map_err(|silence| (silence, client.reach().links.trouble(node))))
        };
        self.cores.run(0, send).await?.map_err(|(silence, why)| {
            self.seen().silences.insert(node, why.unwrap_or_default());
            silence.into()
        })
    }

    /// The replies of the other nodes that answer, in order.
    pub async fn ask_others<C: Call>(&self, call: C) -> Vec<(NodeId, C::Reply)> {
        let reached = self.shelf.inventory().reached.clone();
        let ask = async |node| Some((node, Box::pin(self.ask(node, call.clone())).await.ok()?));
        stream::iter(reached).map(ask).buffered(NODES_AT_ONCE).filter_map(async |reply| reply).collect().await
    }
}
