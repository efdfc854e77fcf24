//! Reaching a store's owner from any core. Knows nothing of what keys mean.
//!
//! A dataset's work is an [`Operation`]: plain data that goes to the core which owns the store, and
//! runs there. On the owner's own core that is a direct call.

mod cores;
mod names;

pub use cores::{Cores, Mailbox};

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_cluster::{Records, StoreId};
use varve_io::{Result, error};
use varve_store::{Resources, Store};

/// A request to a store's owner. It holds no reference or closure, so it can cross to another node.
pub trait Operation: Send + 'static {
    type Reply: Send + 'static;

    fn run(self, store: &Store) -> impl Future<Output = Result<Self::Reply>>;
}

/// One core's way to all stores.
#[derive(Clone)]
pub struct Client(Rc<Local>);

struct Local {
    core: usize,
    cores: Cores,
    resources: Rc<Resources>,
    owned: RefCell<BTreeMap<StoreId, Store>>,
}

fn offline(store: StoreId) -> varve_io::Error {
    error!(Unavailable, "{store} is offline; see `varve status`")
}

impl Client {
    pub fn core(&self) -> usize {
        self.0.core
    }

    pub fn cores(&self) -> &Cores {
        &self.0.cores
    }

    pub fn records(&self) -> &Records {
        self.0.cores.records()
    }

    pub fn resources(&self) -> &Rc<Resources> {
        &self.0.resources
    }

    /// Routes the store's operations to this core from now on.
    pub fn own(&self, store: Store) {
        self.cores().set_route(store.id(), Some(self.core()));
        self.0.owned.borrow_mut().insert(store.id(), store);
    }

    pub fn disown(&self, store: StoreId) -> Option<Store> {
        let owned = self.0.owned.borrow_mut().remove(&store)?;
        self.cores().set_route(store, None);
        Some(owned)
    }

    pub fn owned(&self, store: StoreId) -> Result<Store> {
        self.0.owned.borrow().get(&store).cloned().ok_or_else(|| offline(store))
    }

    /// Runs `operation` at the store's owner, once.
    pub async fn call<O: Operation>(&self, store: StoreId, operation: O) -> Result<O::Reply> {
        let here = self.0.owned.borrow().get(&store).cloned();
        match here {
            Some(store) => operation.run(&store).await,
            None => Box::pin(self.cores().call(store, operation)).await,
        }
    }
}
