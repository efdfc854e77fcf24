//! Clients and their sessions. No I/O.
//!
//! A client is known only at the address that it came from, so machines with the same host name do
//! not take each other's state, and an id is of no use to anyone else. At each address of the server it
//! is another client, so that its mounts through two nodes leave each other's locks alone.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio::time::Instant;
use varve_share::{Caller, Credentials, HolderId, ShareId, Via};

use super::leases::Tenancy;
use super::request::{Channel, MAX_OPERATIONS};
use super::status::{Done, Status};
use crate::once;
use crate::rpc::{Call, MAX_RECORD_BYTES};

/// For each core. A new client then takes the place of one that has never opened a file.
pub const MAX_CLIENTS: usize = 1024;
const MAX_CLIENT_SESSIONS: usize = 4;
const MAX_SESSION_SLOTS: usize = 64;
/// As a core's slots run out, new sessions get fewer, down to one.
const CORE_SLOTS: usize = 4096;
const MAX_CACHED_BYTES: u32 = 2048;

pub struct Client {
    pub id: u64,
    pub peer: IpAddr,
    /// A hash of its name, its address, and the server's address.
    pub owner: u128,
    pub principal: u32,
    pub verifier: u64,
    pub holder: HolderId,
    pub is_confirmed: Cell<bool>,
    pub is_reclaiming: Cell<bool>,
    pub is_gone: Cell<bool>,
    /// Since it was last heard, its address has named a session that is not this core's.
    pub has_strayed: Cell<bool>,
    pub heard: Cell<Instant>,
    /// Its lease does not run out while it waits for an answer.
    pub running: Cell<usize>,
    /// The number of its last `CREATE_SESSION`, and the answer.
    pub creation: RefCell<(u32, Option<Vec<u8>>)>,
    pub tenancies: RefCell<BTreeMap<ShareId, Rc<Tenancy>>>,
    /// [`super::states::States`] keeps these two counts.
    pub items: Cell<usize>,
    pub revoked: Cell<usize>,
}

impl Client {
    pub fn new(id: u64, call: &Call, owner: u128, verifier: u64) -> Self {
        let principal = call.credentials.uid;
        Self {
            id,
            peer: call.peer,
            owner,
            principal,
            verifier,
            holder: HolderId(once::hash(&[&owner.to_be_bytes(), &principal.to_be_bytes()]) as u64),
            is_confirmed: Cell::new(false),
            is_reclaiming: Cell::new(true),
            is_gone: Cell::new(false),
            has_strayed: Cell::new(false),
            heard: Cell::new(Instant::now()),
            running: Cell::new(0),
            creation: RefCell::default(),
            tenancies: RefCell::default(),
            items: Cell::new(0),
            revoked: Cell::new(0),
        }
    }

    /// For what the gateway does on its behalf.
    pub fn caller(&self) -> Caller {
        Caller { via: Via::Nfs(self.peer), credentials: Credentials::default(), once: None, under: None }
    }

    /// Shown as the process of its locks. It tells which gateway last granted or reclaimed one.
    pub fn mark(&self) -> u32 {
        self.id as u32 >> 1
    }
}

#[derive(Clone, Default)]
pub enum Reply {
    #[default]
    NoneYet,
    Pending,
    Uncached,
    Cached(Box<[u8]>),
}

#[derive(Clone, Default)]
pub struct Slot {
    pub number: u32,
    pub digest: u32,
    pub reply: Reply,
}

pub struct Session {
    pub id: u64,
    pub client: Rc<Client>,
    pub limits: Channel,
    pub slots: RefCell<Vec<Slot>>,
}

#[derive(Default)]
pub struct Clients {
    by_id: FxHashMap<u64, Rc<Client>>,
    sessions: FxHashMap<u64, Rc<Session>>,
}

impl Clients {
    pub fn all(&self) -> impl ExactSizeIterator<Item = &Rc<Client>> {
        self.by_id.values()
    }

    pub fn get(&self, peer: IpAddr, id: u64) -> Done<Rc<Client>> {
        self.by_id.get(&id).filter(|client| client.peer == peer).cloned().ok_or(Status::STALE_CLIENTID)
    }

    pub fn owned_by(&self, owner: u128, is_confirmed: bool) -> Option<Rc<Client>> {
        self.all().find(|client| client.owner == owner && client.is_confirmed.get() == is_confirmed).cloned()
    }

    /// The one whose loss would matter least, if it would lose no state.
    pub fn most_idle(&self) -> Option<Rc<Client>> {
        let idle = self.all().filter(|client| client.tenancies.borrow().is_empty());
        idle.min_by_key(|client| (client.is_confirmed.get(), client.heard.get())).cloned()
    }

    pub fn insert(&mut self, client: Rc<Client>) {
        self.by_id.insert(client.id, client);
    }

    pub fn remove(&mut self, client: &Client) {
        self.by_id.remove(&client.id);
        self.sessions.retain(|_, session| session.client.id != client.id);
    }

    pub fn session(&self, peer: IpAddr, id: u64) -> Done<Rc<Session>> {
        self.sessions
            .get(&id)
            .filter(|session| session.client.peer == peer)
            .cloned()
            .ok_or(Status::BADSESSION)
    }

    pub fn session_count(&self, client: &Client) -> usize {
        self.sessions.values().filter(|session| session.client.id == client.id).count()
    }

    pub fn add_session(&mut self, id: u64, client: &Rc<Client>, asked: Channel) -> Done<Rc<Session>> {
        Status::NOSPC.unless(self.session_count(client) < MAX_CLIENT_SESSIONS)?;
        let taken: usize = self.sessions.values().map(|session| session.limits.slots as usize).sum();
        let slots = (CORE_SLOTS.saturating_sub(taken) / 32).clamp(1, MAX_SESSION_SLOTS);
        let limits = Channel {
            request_bytes: asked.request_bytes.min(MAX_RECORD_BYTES as u32),
            // The error that ends a reply, and the record mark, come on top.
            reply_bytes: asked.reply_bytes.min(MAX_RECORD_BYTES as u32 - 64),
            cached_bytes: asked.cached_bytes.min(MAX_CACHED_BYTES),
            operations: asked.operations.min(MAX_OPERATIONS as u32),
            slots: asked.slots.min(slots as u32),
        };
        let slots = RefCell::new(vec![Slot::default(); limits.slots as usize]);
        let session = Rc::new(Session { id, client: client.clone(), limits, slots });
        self.sessions.insert(id, session.clone());
        Ok(session)
    }

    pub fn remove_session(&mut self, id: u64) {
        self.sessions.remove(&id);
    }
}
