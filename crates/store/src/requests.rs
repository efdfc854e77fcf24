//! Which of each caller's recent requests have taken effect. No I/O.
//!
//! Invariant: this changes only as frames are applied, and is part of every checkpoint. So any owner
//! can tell whether a repeated request has been done, or else knows that it cannot tell.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Result, fail};

/// A caller sends no request this far ahead of its oldest unanswered one.
pub const REQUEST_WINDOW: u64 = 4096;
/// How many of them [`RequestRecords`] holds.
const RECORDS: usize = 512;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RequestId {
    pub number: u64,
    /// The caller will not repeat any request below this.
    pub floor: u64,
}

/// Says that some blocks of a request have been changed. A large request takes several.
#[derive(Clone, Copy, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Done {
    #[prost(fixed64, tag = "1")]
    caller: u64,
    #[prost(uint64, tag = "2")]
    number: u64,
    /// How far the floor is below the number.
    #[prost(uint64, tag = "3")]
    lead: u64,
    #[prost(uint64, tag = "4")]
    block: u64,
    #[prost(uint64, tag = "5")]
    blocks: u64,
}

impl Done {
    pub fn new(caller: u64, id: RequestId, block: u64, blocks: u64) -> Self {
        Self { caller, number: id.number, lead: id.number.saturating_sub(id.floor), block, blocks }
    }
}

/// The clock and the horizon of another store.
#[derive(Clone, Copy, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Clocks {
    #[prost(uint64, tag = "1")]
    clock: u64,
    #[prost(uint64, tag = "2")]
    horizon: u64,
}

/// Some of a store's requests, on their way to another store in one transaction.
#[derive(Clone, Serialize, Deserialize)]
pub struct RequestRecords {
    pub(crate) clocks: Clocks,
    pub(crate) done: Vec<Done>,
}

#[derive(Clone, Default)]
struct Caller {
    floor: u64,
    /// The clock after its last request.
    clock: u64,
    /// By number and first block: how many blocks.
    done: BTreeMap<(u64, u64), u64>,
}

#[derive(Clone, Default)]
pub struct Requests {
    callers: BTreeMap<u64, Caller>,
    /// Counts what has been applied.
    clock: u64,
    /// No caller that has been forgotten was active after this.
    horizon: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredRequests {
    #[prost(message, repeated, tag = "1")]
    done: Vec<Done>,
    #[prost(btree_map = "fixed64, uint64", tag = "2")]
    clocks: BTreeMap<u64, u64>,
    #[prost(uint64, tag = "3")]
    clock: u64,
    #[prost(uint64, tag = "4")]
    horizon: u64,
}

impl Requests {
    pub fn clock(&self) -> u64 {
        self.clock
    }

    pub fn apply(&mut self, done: &Done) {
        self.clock += 1;
        let caller = self.callers.entry(done.caller).or_default();
        (caller.clock, caller.floor) = (self.clock, caller.floor.max(done.number - done.lead));
        while caller.done.first_key_value().is_some_and(|((number, _), _)| *number < caller.floor) {
            caller.done.pop_first();
        }
        if done.number >= caller.floor {
            caller.done.insert((done.number, done.block), done.blocks);
        }
    }

    pub fn has(&self, asked: &Done) -> Result<bool> {
        let Some(caller) = self.callers.get(&asked.caller).filter(|_| !broken(Fault::ForgetRequests)) else {
            return Ok(false);
        };
        if asked.number < caller.floor {
            fail!(Conflict, "the request is too old to be repeated");
        }
        let before = caller.done.range((asked.number, 0)..=(asked.number, asked.block));
        Ok(before.into_iter().any(|((_, block), blocks)| block + blocks >= asked.block + asked.blocks))
    }

    /// Whether all that the caller has done since the clock stood at `since` is known.
    pub fn remembers(&self, caller: u64, since: u64) -> bool {
        self.callers.contains_key(&caller) || self.horizon <= since
    }

    /// The caller has said that it will repeat nothing.
    pub fn release(&mut self, caller: u64) {
        self.callers.remove(&caller);
    }

    /// Forgets all but the `kept` most recent of the callers that are `gone`.
    pub fn forget(&mut self, kept: usize, gone: impl Fn(u64) -> bool) {
        let mut idle: Vec<_> = self
            .callers
            .iter()
            .filter(|(id, _)| gone(**id))
            .map(|(id, caller)| (caller.clock, *id))
            .collect();
        idle.sort_unstable();
        for &(clock, id) in &idle[..idle.len().saturating_sub(kept)] {
            self.callers.remove(&id);
            self.horizon = self.horizon.max(clock);
        }
    }

    pub fn stored(&self) -> StoredRequests {
        let mut stored =
            StoredRequests { clock: self.clock, horizon: self.horizon, ..StoredRequests::default() };
        for (&id, caller) in &self.callers {
            stored.clocks.insert(id, caller.clock);
            for (&(number, block), &blocks) in &caller.done {
                stored.done.push(Done::new(id, RequestId { number, floor: caller.floor }, block, blocks));
            }
        }
        stored
    }

    pub fn export(&self) -> Vec<RequestRecords> {
        let (clocks, done) = (Clocks { clock: self.clock, horizon: self.horizon }, self.stored().done);
        let parts = done.chunks(RECORDS).chain(done.is_empty().then_some(&[][..]));
        parts.map(|done| RequestRecords { clocks, done: done.to_vec() }).collect()
    }

    /// Makes [`Self::remembers`] hold for callers whose `since` is from that other store too.
    pub fn inherit(&mut self, other: &Clocks) {
        (self.clock, self.horizon) = (self.clock.max(other.clock), self.horizon.max(other.horizon));
    }

    pub fn load(stored: &StoredRequests) -> Self {
        let mut requests = Self::default();
        stored.done.iter().for_each(|done| requests.apply(done));
        for (id, clock) in &stored.clocks {
            requests.callers.entry(*id).or_default().clock = *clock;
        }
        Self { clock: stored.clock, horizon: stored.horizon, ..requests }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn done(caller: u64, number: u64, floor: u64, blocks: std::ops::Range<u64>) -> Done {
        Done::new(caller, RequestId { number, floor }, blocks.start, blocks.end - blocks.start)
    }

    #[test]
    fn a_checkpoint_keeps_what_was_done_and_refuses_what_is_too_old() {
        let mut requests = Requests::default();
        [done(7, 1, 1, 0..1), done(7, 3, 2, 10..266), done(7, 4, 2, 0..8)]
            .iter()
            .for_each(|one| requests.apply(one));
        let requests = Requests::load(&requests.stored());
        assert_eq!(requests.has(&done(7, 3, 2, 138..266)), Ok(true));
        assert_eq!(requests.has(&done(7, 4, 2, 8..16)), Ok(false));
        assert_eq!(requests.has(&done(7, 2, 2, 0..1)), Ok(false));
        assert_eq!(requests.has(&done(8, 3, 2, 10..266)), Ok(false));
        assert!(requests.has(&done(7, 1, 1, 0..1)).is_err());
    }

    #[test]
    fn another_store_knows_what_this_one_did_and_what_it_forgot() {
        let (mut old, mut new) = (Requests::default(), Requests::default());
        old.apply(&done(1, 1, 1, 0..1));
        (1..=1000).for_each(|number| old.apply(&done(2, number, 1, 0..1)));
        old.forget(0, |caller| caller == 1);
        for RequestRecords { clocks, done } in old.export() {
            new.inherit(&clocks);
            done.iter().for_each(|done| new.apply(done));
        }
        assert!((1..=1001).all(|number| new.has(&done(2, number, 1, 0..1)) == Ok(number <= 1000)));
        assert!(!new.remembers(1, 0) && new.remembers(3, old.clock()));
        new.forget(0, |_| true);
        assert!(!new.remembers(2, old.clock()));
    }

    #[test]
    fn a_forgotten_caller_is_told_from_one_that_did_nothing() {
        let mut requests = Requests::default();
        (1..=3).for_each(|caller| requests.apply(&done(caller, 1, 1, 0..1)));
        requests.forget(1, |caller| caller != 1);
        assert!(requests.remembers(1, 0) && requests.remembers(3, 0));
        assert!(!requests.remembers(2, 1));
        assert!(requests.remembers(9, 2));
    }
}
