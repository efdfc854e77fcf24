//! Nodes tell each other their views. This needs no quorum, so it is how they find one again: after
//! the voters have changed or moved, and after a recovery.

use crate::shared::{Shared, lock};
use crate::talk::{receive, send};
use crate::view::View;
use futures_util::future::{join, join_all};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::NodeId;
use varve_io::{Result, error};
use varve_trust::Line;

const TALK_TIME: Duration = Duration::from_secs(2);
const CALM_PAUSE: Duration = Duration::from_secs(2);
const TROUBLED_PAUSE: Duration = Duration::from_millis(500);
/// How many nodes beside the members a node calls in one round while it is starting or in trouble.
const TROUBLED_CALLS: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct News {
    from: u32,
    /// The sender serves clients, and has a quorum.
    pub works: bool,
    view: View,
}

impl Shared {
    /// A node that serves reads its lease all the time.
    fn works(&self) -> bool {
        lock(&self.serving).is_some() && self.state.answered_lately()
    }

    fn news(&self) -> News {
        let works = self.works();
        News { from: self.node.0, works, view: self.charter().view.excerpt(self.node.0) }
    }

    fn is_removed(&self, node: u32) -> bool {
        let listed = |roster: &varve_node::Roster| roster.nodes.iter().any(|(record, _)| record.id == node);
        self.roster().is_some_and(|roster| node <= roster.last_node && !listed(&roster))
    }

    fn hear(&self, news: &News) {
        if news.from != self.node.0 && !self.is_removed(news.from) {
            lock(&self.heard).insert(news.from, Instant::now());
            self.update(|view| view.merge(self.node.0, news.from, news.view.clone()));
        }
    }

    /// A node that has been removed is not listened to, but is answered: it learns its fate from etcd.
    pub async fn answer_node(&self, NodeId(from): NodeId, mut line: Line) -> io::Result<()> {
        self.hear(&News { from, ..receive(&mut line).await? });
        send(&mut line, &self.news()).await
    }

    /// Changes nothing at this end.
    pub async fn ask(&self, node: Option<u32>, address: SocketAddr) -> Result<News> {
        let exchange = async {
            let mut line = self.port.call(node.map(NodeId), address).await?;
            send(&mut line, &self.news()).await?;
            let news: News = receive(&mut line).await?;
            Ok(News { from: node.unwrap_or(news.from), ..news })
        };
        let outcome = tokio::time::timeout(TALK_TIME, exchange).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|cause: io::Error| {
            error!(Unavailable, "no node of this cluster answers at {address}: {cause}")
        })
    }

    pub async fn talk_to(&self, node: u32) -> Result<News> {
        let contact =
            self.contact(node).ok_or_else(|| error!(NotFound, "node {node} has no known address"))?;
        self.ask(Some(node), contact.address).await.inspect(|news| self.hear(news))
    }

    /// Returns those that answer.
    pub async fn talk_to_all(&self, nodes: impl IntoIterator<Item = u32>) -> Vec<News> {
        let others = nodes.into_iter().filter(|node| *node != self.node.0);
        join_all(others.map(|node| self.talk_to(node))).await.into_iter().flatten().collect()
    }

    /// Keeps every node's address at hand for the day when the map cannot be read.
    fn copy_addresses(&self) {
        let Some(roster) = self.roster() else { return };
        let listed: BTreeSet<_> = roster.nodes.iter().map(|(record, _)| record.id).collect();
        self.update(|view| {
            let members = &view.members;
            view.contacts.retain(|node, _| {
                listed.contains(node)
                    || *node > roster.last_node
                    || members.contains_key(node)
                    || *node == self.node.0
            });
            for (record, up) in roster.nodes.iter().filter(|(record, _)| record.id != self.node.0) {
                if let Ok(address) = record.address.parse()
                    && (*up || !view.contacts.contains_key(&record.id))
                {
                    view.note_address(record.id, address);
                }
            }
        });
    }
}

/// `hints` are addresses at which some node may be.
pub async fn keep_talking(shared: Arc<Shared>, hints: Vec<SocketAddr>) {
    // Goes round all the nodes, so that one which knows only stale addresses is found.
    let mut last_called = shared.node.0;
    let mut complaints = BTreeSet::new();
    loop {
        shared.copy_addresses();
        let troubled = !shared.works();
        let mut nodes = BTreeSet::new();
        {
            let view = &shared.charter().view;
            let round = view.contacts.keys().filter(|node| **node > last_called).chain(view.contacts.keys());
            for &node in round.take(if troubled { TROUBLED_CALLS } else { 1 }).collect::<Vec<_>>() {
                nodes.insert(node);
                last_called = node;
            }
            nodes.extend(view.members.keys().filter(|_| troubled));
        }
        let ask =
            async |address: &SocketAddr| shared.ask(None, *address).await.map(|news| shared.hear(&news));
        let hinted = join_all(hints.iter().filter(|_| troubled).map(ask));
        for error in join(shared.talk_to_all(nodes), hinted).await.1.into_iter().filter_map(Result::err) {
            if complaints.len() < hints.len() * 4 && complaints.insert(error.message.clone()) {
                tracing::warn!("--peer: {error}");
            }
        }
        tokio::time::sleep(if troubled { TROUBLED_PAUSE } else { CALM_PAUSE }).await;
    }
}

pub async fn keep_saving(shared: Arc<Shared>) {
    let mut changed = shared.changed.subscribe();
    loop {
        match shared.save().await {
            Ok(()) => changed.changed().await.expect("the sender is held"),
            Err(error) => {
                tracing::warn!("cannot note where the other nodes are: {error}");
                tokio::time::sleep(CALM_PAUSE * 5).await;
            }
        }
    }
}
