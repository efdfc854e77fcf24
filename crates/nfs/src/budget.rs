//! The bytes that calls and their replies may hold.
//!
//! Invariants: a call takes its charge before its buffer exists. It may then take one more, for a long
//! reply, from another part of the budget; and what holds bytes of that part needs nothing else to
//! finish. Limits are passed in one order, the narrowest first. So no waits go in a circle. Short calls
//! have a part of their own, so that writes which wait for one share do not keep all others unread.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};

/// Part of each call's charge: its task, and a reply that has asked for no [`Room`].
pub const BASE_BYTES: usize = 8 << 10;
const SHORT_RECORD_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
enum Part {
    ShortCalls,
    LongCalls,
    Replies,
}

/// The limit of a node, a client address or a connection.
pub struct Limit {
    parts: [Semaphore; 3],
    bytes: usize,
}

impl Limit {
    pub fn of_node(bytes: u64) -> Self {
        Self::new(bytes.min(Semaphore::MAX_PERMITS as u64) as usize)
    }

    pub fn of_client(node: &Self) -> Self {
        Self::new(node.bytes / 4 * 3)
    }

    fn new(bytes: usize) -> Self {
        Self { parts: [2, 3, 3].map(|eighths| Semaphore::new(bytes / 8 * eighths)), bytes }
    }

    async fn take(&self, part: Part, bytes: u32) -> SemaphorePermit<'_> {
        let free = &self.parts[part as usize];
        match free.try_acquire_many(bytes) {
            Ok(permit) => permit,
            Err(_) => free.acquire_many(bytes).await.expect("the budget is never closed"),
        }
    }
}

/// A connection's way to the budget.
pub struct Account {
    own: Limit,
    client: Rc<Limit>,
    node: Arc<Limit>,
}

impl Account {
    pub fn new(node: Arc<Limit>, client: Rc<Limit>) -> Rc<Self> {
        Rc::new(Self { own: Limit::new(node.bytes / 2), client, node })
    }

    pub async fn charge_call(self: &Rc<Self>, record_bytes: usize) -> Charge {
        let part = if record_bytes <= SHORT_RECORD_BYTES { Part::ShortCalls } else { Part::LongCalls };
        self.charge(part, record_bytes + BASE_BYTES).await
    }

    async fn charge(self: &Rc<Self>, part: Part, bytes: usize) -> Charge {
        let own = self.own.take(part, bytes as u32).await;
        let client = self.client.take(part, bytes as u32).await;
        self.node.take(part, bytes as u32).await.forget();
        client.forget();
        own.forget();
        Charge { account: self.clone(), part, bytes }
    }
}

/// Dropping it gives the bytes back.
pub struct Charge {
    account: Rc<Account>,
    part: Part,
    bytes: usize,
}

impl Charge {
    pub fn give_back(&mut self, bytes: usize) {
        self.bytes -= bytes;
        let Account { own, client, node } = &*self.account;
        for limit in [&**node, client, own] {
            limit.parts[self.part as usize].add_permits(bytes);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.give_back(self.bytes);
    }
}

/// What one call holds until its reply has been sent. The default has no limit.
#[derive(Default)]
pub struct Room {
    call: Option<Charge>,
    reply: OnceCell<Charge>,
}

impl Room {
    pub fn new(call: Charge) -> Self {
        Self { call: Some(call), ..Self::default() }
    }

    /// Waits until the reply may take `bytes`. Only the first request counts.
    pub async fn reserve(&self, bytes: usize) {
        let Some(Charge { account, .. }) = &self.call else { return };
        if self.reply.get().is_none() {
            let charge = account.charge(Part::Replies, bytes.min(crate::rpc::MAX_RECORD_BYTES)).await;
            self.reply.get_or_init(|| charge);
        }
    }
}
