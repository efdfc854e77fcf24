//! A node's place in its cluster, from the start of the process to its end.

use crate::charter::Charter;
use crate::process::Program;
use crate::shared::{Shared, lock};
use crate::site::{Site, file_error, set_aside};
use crate::{external, gossip, seat, survey, thread, upkeep, voters};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use varve_cluster::{Map, State};
use varve_io::{LocalFuture, Result};
use varve_node::{Membership, Node, Quorum, QuorumReport};
use varve_trust::Caller;

/// A node that was spoken with this lately is taken to be running.
const HEARD_LATELY: Duration = Duration::from_secs(6);

/// It answers other nodes and runs this node's etcd member, whether or not the node has started.
pub struct Cluster {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
    seat: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// What the cluster state says about starting this node. Each reason is whole sentences, with advice.
pub enum Standing {
    Ready,
    /// The node should be started, and will wait for the others.
    Recovering(String),
    /// The node must not be started yet.
    Waiting(String),
    Removed,
}

impl Quorum for Shared {
    fn report(&self) -> LocalFuture<'_, QuorumReport> {
        match &self.external {
            Some(servers) => Box::pin(external::report(&self.state, servers)),
            None => Box::pin(self.own_report()),
        }
    }
}

impl Cluster {
    /// `hints` are addresses at which other nodes may be now.
    pub async fn start(site: Site, charter: Charter, hints: Vec<SocketAddr>) -> Result<Cluster> {
        thread::run(async move || {
            let shared = Shared::new(site, charter)?;
            let listener = shared.site.listen().await?;
            let program = if shared.external.is_none() { Some(Program::find().await?) } else { None };
            if program.is_some() {
                shared.site.check_etcd_ports().await?;
                shared.write_certificates().await?;
            }
            shared.save().await?;
            set_aside(&shared.site.embedded_state())?;

            let (mut tasks, host) = (JoinSet::new(), shared.clone());
            tasks.spawn_local(shared.port.clone().serve(listener, async move |caller, line| match caller {
                Caller::Node(node) => host.answer_node(node, line).await,
                Caller::Guest => host.answer_guest(line).await,
            }));
            tasks.spawn_local(gossip::keep_talking(shared.clone(), hints));
            tasks.spawn_local(gossip::keep_saving(shared.clone()));
            let seat = program.map(|program| {
                tasks.spawn_local(survey::keep_surveying(shared.clone()));
                tasks.spawn_local(voters::keep_voters(shared.clone()));
                tasks.spawn_local(upkeep::keep_small(shared.clone()));
                let (stop, stopped) = oneshot::channel();
                (stop, tokio::task::spawn_local(seat::keep_seat(shared.clone(), program, stopped)))
            });
            Ok(Cluster { shared, tasks, seat })
        })
        .await
    }

    pub fn state(&self) -> Arc<dyn State> {
        self.shared.state.clone()
    }

    pub fn encrypts(&self) -> bool {
        self.shared.charter().encrypts
    }

    pub fn membership(
        &self,
        client_address: String,
        name: Option<String>,
        rack: Option<String>,
    ) -> Membership {
        let shared = &self.shared;
        let (network, quorum, address) =
            (shared.port.clone(), shared.clone(), shared.site.address.to_string());
        let common_key = shared.charter().authority.common_key();
        Membership { id: shared.node, common_key, network, quorum, address, client_address, name, rack }
    }

    pub async fn standing(&self) -> Standing {
        let shared = &self.shared;
        let map = match shared.records().get::<Map>("").await {
            Ok(Some(map)) => map.record,
            Ok(None) if !shared.charter().formed => return Standing::Ready,
            Ok(None) => {
                let advice =
                    "If it cannot be put back as it last was, stop one node and run `varve recover` there.";
                return Standing::Waiting(format!("etcd no longer holds this cluster's state. {advice}"));
            }
            Err(error) if shared.external.is_some() || error.kind != varve_io::ErrorKind::Unavailable => {
                return Standing::Waiting(format!("Waiting for the cluster state: {error}."));
            }
            Err(_) => return Standing::Waiting(self.missing_voters()),
        };
        if map.recovery.is_some() {
            let advice =
                "Start them with `varve up`, or with `--join TOKEN --drive ...` if a directory is lost.";
            Standing::Recovering(format!("The recovery waits for the other nodes' drives. {advice}"))
        } else if map.node(shared.node).is_none() && shared.node.0 <= map.last_node {
            Standing::Removed
        } else {
            Standing::Ready
        }
    }

    fn missing_voters(&self) -> String {
        let shared = &self.shared;
        let voters: Vec<_> = shared.charter().view.voters().collect();
        let describe = |&node: &u32| {
            let heard = lock(&shared.heard).get(&node).is_some_and(|at| at.elapsed() < HEARD_LATELY);
            match shared.contact(node) {
                _ if node == shared.node.0 => format!("node {node} is this one"),
                Some(_) if heard => format!("node {node} is running"),
                Some(contact) => format!("node {node} does not answer at {}", contact.address),
                None => format!("node {node} has no known address"),
            }
        };
        let own = lock(&shared.seat_trouble).as_ref().map_or(String::new(), |trouble| format!("; {trouble}"));
        format!(
            "Waiting for etcd's quorum, which takes {} of {}: {}{own}. Start the voters; if they have moved, \
             restart with --peer ADDRESS; if they or their etcd data are gone for good, stop one node and run \
             `varve recover` there.",
            voters.len() / 2 + 1,
            if voters.len() == 1 { "1 voter".to_owned() } else { format!("{} voters", voters.len()) },
            voters.iter().map(describe).collect::<Vec<_>>().join(", "),
        )
    }

    /// From now on the voters follow the node's roster.
    pub async fn attach(&self, node: Node) -> Result<()> {
        let external = self.shared.charter().view.external.clone();
        if let Some(external) = external
            && let Err(error) = external.mark_in_use().await
        {
            tracing::warn!("cannot mark {} as in use: {error}", external.prefix);
        }
        *lock(&self.shared.serving) = Some(node);
        self.shared.charter().formed = true;
        self.shared.save().await
    }

    /// Ends when another node has recovered the cluster. Nothing that this process has read from the
    /// old state holds in the new one, so it must stop and start again.
    pub async fn superseded(&self) {
        let mut changed = self.shared.changed.subscribe();
        while !self.shared.is_superseded() {
            changed.changed().await.expect("the sender is held");
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        self.tasks.shutdown().await;
        lock(&self.shared.serving).take();
        if let Some((stop, seat)) = self.seat {
            drop(stop);
            seat.await.expect("a panic ends the process");
        }
        self.shared.save().await
    }

    /// Stops, and drops the cluster's keys from the directory of a node that has been removed.
    pub async fn leave(self) -> Result<()> {
        let (site, node) = (self.shared.site.clone(), self.shared.node);
        self.stop().await?;
        Charter::revoke(&site.dir, node)?;
        let tls = site.tls_dir();
        if tls.exists() {
            std::fs::remove_dir_all(&tls).map_err(file_error(&tls))?;
        }
        Ok(())
    }
}
