//! Tells one process of a node from the next.
//!
//! A machine that loses power closes no connection, so an idle link to it looks sound until it is
//! used. Both ends of a new link therefore name their process, and the first link to or from a
//! node's new process condemns the links of all cores to its old one.

use crate::Directory;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use varve_cluster::NodeId;

/// One process of another node.
pub(crate) struct Life {
    id: u64,
    ended: AtomicBool,
}

impl Life {
    /// Another process has since spoken for the node.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Relaxed)
    }
}

/// This process, and the last that was met of each other node. All cores share it.
#[derive(Default)]
pub struct Lives {
    pub(crate) own: u64,
    others: Mutex<BTreeMap<NodeId, Arc<Life>>>,
}

impl Lives {
    /// `own` must differ from start to start.
    pub fn new(own: u64) -> Self {
        Self { own, others: Mutex::default() }
    }

    pub(crate) fn of(&self, node: NodeId) -> Option<Arc<Life>> {
        self.others().get(&node).cloned()
    }

    fn others(&self) -> MutexGuard<'_, BTreeMap<NodeId, Arc<Life>>> {
        self.others.lock().expect("a panic ends the process")
    }
}

/// The process `id` speaks for `node`. All that was known of an earlier one is void.
pub(crate) fn meet(directory: &dyn Directory, node: NodeId, id: u64) -> Arc<Life> {
    let mut others = directory.lives().others();
    if let Some(known) = others.get(&node) {
        if known.id == id {
            return known.clone();
        }
        known.ended.store(true, Relaxed);
        directory.lose(node);
    }
    let life = Arc::new(Life { id, ended: false.into() });
    others.insert(node, life.clone());
    life
}
