//! One core's way to the drives of all nodes.

use crate::orders::{Blame, Change, Edit, Poll, Read};
use crate::{Inventory, Outcome, PoolError, Shelf};
use bytes::Bytes;
use futures_util::future::{join, join_all};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use varve_cluster::{DriveId, NodeId};
use varve_rpc::{Directory, Links, Lives, NoAnswer, Peer, Request};

#[derive(Clone)]
pub struct Reach {
    pub shelf: Arc<Shelf>,
    pub links: Links,
    pub core: u32,
}

impl Directory for Shelf {
    fn cluster(&self) -> (u64, u64) {
        let inventory = self.inventory();
        (inventory.map.cluster, inventory.map.generation)
    }

    fn address(&self, node: NodeId) -> Option<String> {
        self.inventory().map.node(node).map(|node| node.address.clone())
    }

    fn wonder(&self) {
        self.wondering.notify_one();
    }

    fn lose(&self, node: NodeId) {
        Shelf::lose(self, node);
    }

    fn lives(&self) -> &Lives {
        &self.lives
    }
}

impl Reach {
    /// Sends at once. A node that does not answer counts as down from then on.
    pub fn call<R: Request>(
        &self,
        peer: Peer,
        request: &R,
    ) -> impl Future<Output = Result<R::Reply, NoAnswer>> + use<R> {
        self.links.call(peer, request)
    }

    /// The core of that node which serves this one.
    pub fn peer(&self, node: NodeId) -> Peer {
        Peer { node, core: self.core }
    }

    /// Starts at once, unless the drive is down.
    pub(crate) fn edit(&self, inventory: &Inventory, id: DriveId, edit: Edit) -> Outcome<'static, ()> {
        if let Some(drive) = inventory.up(id) {
            let started = edit.start(drive);
            return Box::pin(async { Ok(started.await?) });
        }
        let Some(remote) = inventory.remotes.get(&id).cloned() else {
            return Box::pin(async { Err(PoolError::Down) });
        };
        let (reply, shelf) = (self.call(self.peer(remote.node), &Change(id, edit)), self.shelf.clone());
        Box::pin(async move {
            let outcome = reply.await.map_err(|_| PoolError::Down)?;
            if outcome == Err(PoolError::Down) {
                shelf.lose_drive(id);
            }
            outcome.map(|free_bytes| remote.free_bytes.store(free_bytes, Relaxed))
        })
    }

    pub(crate) async fn read(&self, read: Read) -> Result<Bytes, PoolError> {
        let inventory = self.shelf.inventory();
        if let Some(drive) = inventory.drives.get(&read.drive).cloned() {
            drop(inventory);
            return read.from(&drive).await;
        }
        let node = NodeId(inventory.map.drive(read.drive).ok_or(PoolError::Down)?.host);
        if !inventory.reached.contains(&node) {
            return Err(if node == self.shelf.this { PoolError::Down } else { PoolError::Stalled });
        }
        drop(inventory);
        let outcome = self.call(self.peer(node), &read).await.map_err(|_| PoolError::Stalled)?;
        if matches!(outcome, Err(PoolError::Down | PoolError::Stalled)) {
            self.shelf.lose_drive(read.drive);
        }
        Ok(outcome?.into_bytes())
    }

    pub(crate) fn blame(&self, id: DriveId) {
        let inventory = self.shelf.inventory();
        match inventory.remotes.get(&id) {
            Some(remote) => drop(self.call(self.peer(remote.node), &Blame(id))),
            None => Blame(id).run(&inventory),
        }
    }

    /// The replies of this node and of all that answer.
    pub(crate) async fn poll<P: Poll>(&self, poll: P) -> Vec<P::Reply> {
        let inventory = self.shelf.inventory();
        let others = join_all(inventory.reached.iter().map(|node| self.call(self.peer(*node), &poll)));
        let own = poll.run(&inventory);
        drop(inventory);
        let (own, others) = join(own, others).await;
        [own].into_iter().chain(others.into_iter().flatten()).collect()
    }
}
