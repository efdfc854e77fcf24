//! Reaching a store's owner from any core or node. Knows nothing of what keys mean.
//!
//! A dataset's work is an [`Operation`]: plain data that goes to the core which owns the store, and
//! runs there. On the owner's own core that is a direct call. An [`Attachment`] carries one client's
//! requests from owner to owner, so that each takes effect once.

mod attachment;
mod bulk;
mod cores;
mod names;
mod pace;
pub mod reuse;
mod route;
pub mod traffic;

pub use attachment::{Attach, Attachment};
pub use cores::{Cores, Mailbox, Surroundings};
pub use names::Reservation;
pub use pace::{Meter, MeterId, Meters, Pacer, Reading, Turn};
pub use route::Operation;

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_cluster::{Records, StoreId};
use varve_io::{Result, error};
use varve_pool::Reach;
use varve_store::{Resources, Store};

/// One core's way to all stores.
#[derive(Clone)]
pub struct Client(Rc<Local>);

struct Local {
    core: usize,
    cores: Cores,
    reach: Reach,
    resources: Rc<Resources>,
    owned: RefCell<BTreeMap<StoreId, Store>>,
    routes: RefCell<route::Routes>,
    companions: RefCell<Vec<Rc<dyn Any>>>,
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

    pub fn reach(&self) -> &Reach {
        &self.0.reach
    }

    pub fn resources(&self) -> &Rc<Resources> {
        &self.0.resources
    }

    /// The core's one `T`, which lasts until the core stops.
    pub fn companion<T: 'static>(&self, make: impl FnOnce() -> Rc<T>) -> Rc<T> {
        let found = self.0.companions.borrow().iter().find_map(|one| one.clone().downcast().ok());
        found.unwrap_or_else(|| {
            let made = make();
            self.0.companions.borrow_mut().push(made.clone());
            made
        })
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
}
