//! The owner's side of the bulk path: segments that a gateway fills itself.
//!
//! Invariants:
//! - A segment is on record before it is granted, so the sweep spares it and a takeover knows it.
//! - A grant is sealed only when no commit of its blocks is under way, and takes none afterwards. So
//!   nothing that a root has condemned can be committed. A takeover seals them all.

use crate::cell;
use crate::journal::Use;
use crate::key::{Address, Key};
use crate::owner::Owner;
use crate::requests::RequestId;
use crate::session::Session;
use crate::sizing;
use crate::store::Store;
use crate::transaction::Transaction;
use prost::Message;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::DriveId;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Result, fail};
use varve_pool::{Layout, Tier};

/// Each is in the store's record.
const MOST_GRANTS: usize = 32;
/// Of those that wait for a gateway with one of their drives.
const MOST_PARKED: usize = 4;
/// A grant that has not been used for this long gives way to a new one.
const IDLE: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub(crate) layout: Layout,
    pub(crate) salt: u64,
    pub(crate) limit_bytes: u64,
    /// Data that goes by the journal instead has to be moved later.
    pub is_tiered: bool,
}

/// Consecutive cells of a grant that are durable on every copy.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Placed {
    pub segment: u64,
    pub(crate) slot: u32,
    pub blocks: u32,
}

struct Held {
    caller: u64,
    slots: u32,
    commits: usize,
    revoked: bool,
    used: Instant,
    /// No gateway has heard of it yet, so any may have it.
    parked: Option<Grant>,
}

#[derive(Default)]
pub struct Grants(RefCell<BTreeMap<u64, Held>>);

impl Grants {
    fn parked(&self) -> usize {
        self.0.borrow().values().filter(|held| held.parked.is_some()).count()
    }

    /// Gives the caller the oldest parked grant that suits it.
    fn unpark(&self, caller: u64, suits: impl Fn(&Grant) -> bool) -> Option<Grant> {
        let mut grants = self.0.borrow_mut();
        let held = grants.values_mut().find(|held| held.parked.as_ref().is_some_and(&suits))?;
        (held.caller, held.used) = (caller, Instant::now());
        held.parked.take()
    }
}

impl Owner {
    /// The segment's cells before `end_slot` may be alive.
    pub fn extend_grant(&self, segment: u64, end_slot: u32) {
        let mut all = self.journal.used.borrow_mut();
        let used = all.entry(segment).or_insert(Use { length_bytes: 0, sealed: false });
        used.length_bytes = used.length_bytes.max(cell::length_to(end_slot));
    }

    /// Revokes the grants whose caller and segment number match.
    pub fn revoke_grants(&self, matches: impl Fn(u64, u64) -> bool) {
        let mut grants = self.grants.0.borrow_mut();
        for (number, held) in grants.iter_mut() {
            held.revoked |= matches(held.caller, *number);
        }
        let sealing = |_: &u64, held: &mut Held| held.revoked && held.commits == 0;
        for (number, _) in grants.extract_if(.., sealing) {
            let mut all = self.journal.used.borrow_mut();
            let used = all.entry(number).or_insert(Use { length_bytes: 0, sealed: true });
            used.sealed = true;
            tokio::task::spawn_local(self.pool().seal(
                self.epoch,
                &self.view().journal[&number],
                used.length_bytes,
            ));
        }
    }
}

impl Store {
    /// Whether large writes gain by a grant even on the owner's own core, and whether a stream of
    /// smaller ones does. They are then not written twice, and spare the flash.
    pub fn favours_grants(&self) -> (bool, bool) {
        let shape = self.0.shape.get();
        if self.0.terms.get().reduces() {
            return (false, false);
        }
        (shape.is_tiered(), shape.split && !shape.form(Tier::Capacity).protection.is_coded())
    }

    /// Fails when room is short. The journal, which admits each write, is then the way.
    pub async fn grant(&self, session: &Session) -> Result<Grant> {
        let owner = &self.0;
        let mut pen = owner.recorder.take().await;
        owner.check().and(session.check())?;
        let idle: Vec<_> = owner
            .grants
            .0
            .borrow()
            .iter()
            .filter(|(_, held)| held.used.elapsed() >= IDLE)
            .map(|(n, _)| *n)
            .collect();
        owner.revoke_grants(|_, number| idle.contains(&number));
        let (held, shape) = (owner.grants.0.borrow().len(), owner.shape.get());
        let limit_bytes = sizing::target_bytes(&shape, Tier::Capacity);
        // Only the owner holds a connection to Ceph.
        if !owner.desk.settled.get()
            || held >= MOST_GRANTS
            || shape.borrowed
            || owner.terms.get().reduces()
            || !shape.form(Tier::Capacity).open
        {
            fail!(Conflict, "{} grants no more segments just now", self.id());
        }
        if owner.unreserved_bytes(Tier::Capacity) < (held as u64 + 2) * limit_bytes {
            fail!(NoSpace, "the pool has no room for a grant");
        }
        let made = owner.create(owner.next_number(), Tier::Capacity, sizing::grant_unit_bytes(&shape)).await;
        let layout = made.inspect_err(|_| owner.desk.sweep_wanted.set(true))?;
        let published = pen.publish(owner.pool(), |record| record.grants.push(layout.encode_to_vec())).await;
        published.inspect_err(|_| owner.halt_fenced())?;
        owner.update(|view| drop(view.journal.insert(layout.number, Rc::new(layout.clone()))));
        let (caller, slots) = (session.id.caller, cell::slot_from(limit_bytes));
        let held = Held { caller, slots, commits: 0, revoked: false, used: Instant::now(), parked: None };
        owner.grants.0.borrow_mut().insert(layout.number, held);
        // The key may have changed meanwhile.
        let is_outdated = |number| number == layout.number && !owner.has_key(&layout);
        owner.revoke_grants(|caller, number| !owner.sessions.is_live(caller) || is_outdated(number));
        Ok(Grant { layout, salt: owner.media.salt, limit_bytes, is_tiered: shape.is_tiered() })
    }

    /// Prefers a grant with a piece on one of `drives`, which spares its data a hop between nodes.
    /// Placement is not asked to oblige: other grants are parked for other gateways, and when a few
    /// wait the oldest is given out whatever its drives.
    pub async fn grant_near(&self, session: &Session, drives: &[DriveId]) -> Result<Grant> {
        let (grants, caller) = (&self.0.grants, session.id.caller);
        let is_near = |grant: &Grant| grant.layout.places.iter().any(|place| drives.contains(&place.drive()));
        for _ in 0..=MOST_PARKED {
            self.0.check().and(session.check())?;
            let is_full = grants.parked() >= MOST_PARKED;
            if let Some(grant) = grants.unpark(caller, is_near).or_else(|| grants.unpark(caller, |_| is_full))
            {
                return Ok(grant);
            }
            let grant = match self.grant(session).await {
                Ok(grant) if !is_near(&grant) => grant,
                Ok(grant) => return Ok(grant),
                Err(error) => return grants.unpark(caller, |_| true).ok_or(error),
            };
            if let Some(held) = grants.0.borrow_mut().get_mut(&grant.layout.number) {
                held.parked = Some(grant);
            }
        }
        self.grant(session).await
    }

    /// The caller will commit no more of this segment.
    pub fn give_back(&self, caller: u64, segment: u64) {
        self.0.revoke_grants(|holder, number| holder == caller && number == segment);
    }

    /// Makes the keys from `key` name blocks that a gateway has placed. Its future must not be dropped.
    pub async fn commit_placed(
        &self,
        session: &Session,
        id: RequestId,
        key: Key,
        placed: Placed,
    ) -> Result<()> {
        let claim = self.claim(session, placed)?;
        let outcome = self.commit(claim.name(Transaction::default(), key).once(id), Some(session)).await;
        claim.release();
        outcome
    }

    pub fn claim(&self, session: &Session, placed: Placed) -> Result<Claim<'_>> {
        let (owner, Placed { segment, slot, blocks }) = (&*self.0, placed);
        match owner.grants.0.borrow_mut().get_mut(&segment) {
            Some(held) if !held.revoked && held.caller == session.id.caller => {
                if blocks == 0 || slot.saturating_add(blocks) > held.slots {
                    fail!(Invalid, "the blocks lie outside their grant");
                }
                (held.commits, held.used) = (held.commits + 1, Instant::now());
            }
            _ if broken(Fault::CommitRevokedGrant) => {}
            _ => fail!(Conflict, "the grant has been revoked"),
        }
        // A commit that fails may still be replayed, so sealing must not cut its cells off.
        owner.extend_grant(segment, slot + blocks);
        Ok(Claim(owner, placed))
    }
}

/// Keeps a grant from being sealed. It is released when the transaction that names its blocks has its answer.
#[must_use]
pub struct Claim<'a>(&'a Owner, Placed);

impl Claim<'_> {
    /// Makes the keys from `key` name the blocks.
    pub fn name(&self, transaction: Transaction, key: Key) -> Transaction {
        transaction.place(key, self.1.blocks.into(), Address::new(self.1.segment, self.1.slot))
    }

    pub fn release(self) {
        if let Some(held) = self.0.grants.0.borrow_mut().get_mut(&self.1.segment) {
            held.commits = held.commits.saturating_sub(1);
        }
        self.0.revoke_grants(|_, _| false);
    }
}
