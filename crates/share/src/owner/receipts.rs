//! Which recent requests have taken effect. No I/O.
//!
//! Invariant: when the table is full, the client that has the most receipts loses its oldest. So a
//! client that has stalled keeps its last ones, however busy the others are.

use crate::call::Once;
use crate::rows::Receipt;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;
use tokio::time::Instant;
use varve_io::sabotage::{Fault, broken};

const MOST_RECEIPTS: usize = 1 << 16;
/// Far longer than any route repeats a request.
const KEPT: Duration = Duration::from_secs(600);
/// After a takeover, a client with this many in a full table is taken to have lost some.
const MANY: usize = 64;

/// As its offset, marks the receipt of a repeat that changed nothing. Its result is [`Once::attempt`].
pub const VOID: u64 = u64::MAX;

type Name = (u64, u64, u64);

fn name(receipt: &Receipt) -> Name {
    (receipt.high, receipt.low, receipt.offset)
}

#[derive(Clone, Copy)]
struct Kept {
    result: u64,
    number: u64,
    seconds: i64,
}

#[derive(Default)]
struct Source {
    /// Oldest first, each with its number and slot.
    receipts: VecDeque<(Name, u64, u64)>,
    /// It has lost none with a higher number.
    lost: u64,
}

#[derive(Default)]
pub struct Receipts {
    kept: BTreeMap<Name, Kept>,
    sources: BTreeMap<u64, Source>,
    /// No client that is now unknown has lost one with a higher number.
    lost: u64,
    slots: u64,
    free: BTreeSet<u64>,
    /// What `clock` was at some moments.
    marks: VecDeque<(Instant, u64)>,
    pub clock: u64,
}

impl Receipts {
    /// Takes all that are stored, each with its slot.
    pub fn load(mut stored: Vec<(u64, Receipt)>) -> Self {
        stored.sort_unstable_by_key(|(_, receipt)| receipt.number);
        let mut table =
            Self { slots: stored.iter().map(|(slot, _)| slot + 1).max().unwrap_or(0), ..Self::default() };
        stored.iter().for_each(|(slot, receipt)| table.keep(*slot, receipt));
        for source in table.sources.values_mut().filter(|source| source.receipts.len() >= MANY) {
            source.lost = if stored.len() >= MOST_RECEIPTS { source.receipts[0].1 - 1 } else { 0 };
        }
        table
    }

    fn keep(&mut self, slot: u64, receipt: &Receipt) {
        let &Receipt { result, number, seconds, source, .. } = receipt;
        self.clock = number;
        self.kept.insert(name(receipt), Kept { result, number, seconds });
        self.sources.entry(source).or_default().receipts.push_back((name(receipt), number, slot));
    }

    fn forget(&mut self, (name, number, slot): (Name, u64, u64)) {
        // An NFS client may have used the key again.
        if self.kept.get(&name).is_some_and(|kept| kept.number == number) {
            self.kept.remove(&name);
        }
        self.free.insert(slot);
    }

    fn make_room(&mut self, asker: u64) {
        let fair = MOST_RECEIPTS / self.sources.len();
        let most = || self.sources.iter().max_by_key(|(_, source)| source.receipts.len()).map(|(id, _)| *id);
        let has_enough = self.sources.get(&asker).is_some_and(|source| source.receipts.len() >= fair);
        let id = if has_enough { asker } else { most().expect("the table is full") };
        let source = self.sources.get_mut(&id).expect("it was just found");
        let oldest = source.receipts.pop_front().expect("a source has receipts");
        source.lost = oldest.1;
        if source.receipts.is_empty() {
            self.lost = self.lost.max(oldest.1);
            self.sources.remove(&id);
        }
        self.forget(oldest);
    }

    /// Gives the receipt its number, and returns its slot.
    pub fn add(&mut self, receipt: &mut Receipt) -> u64 {
        if self.free.is_empty() && self.slots >= MOST_RECEIPTS as u64 {
            self.make_room(receipt.source);
        }
        let slot = self.free.pop_first().unwrap_or(self.slots);
        self.slots = self.slots.max(slot + 1);
        receipt.number = self.clock + 1;
        self.keep(slot, receipt);
        slot
    }

    /// The request's result, unless it was done before the second `not_before`. For a write, `bytes`
    /// from `offset` must all have been written.
    pub fn find(&self, once: Once, (offset, bytes): (u64, u64), not_before: i64) -> Option<u64> {
        let (high, low) = ((once.key >> 64) as u64, once.key as u64);
        let parts = self.kept.range((high, low, 0)..(high, low, VOID));
        let mut parts =
            parts.filter(|(_, kept)| kept.seconds >= not_before && !broken(Fault::ForgetRequests));
        if bytes == 0 {
            return parts.next().map(|(_, kept)| kept.result);
        }
        let extend = |end: u64, ((.., start), kept): (&Name, &Kept)| {
            if *start <= end { end.max(start + kept.result) } else { end }
        };
        (parts.fold(offset, extend) >= offset + bytes).then_some(bytes)
    }

    /// Whether a request that is not found may have been done all the same.
    pub fn is_in_doubt(&self, once: Once, source: u64) -> bool {
        once.since
            .is_some_and(|since| self.sources.get(&source).map_or(self.lost, |source| source.lost) > since)
    }

    /// Whether a later sending of the request has been answered.
    pub fn is_overtaken(&self, once: Once) -> bool {
        let void = self.kept.get(&((once.key >> 64) as u64, once.key as u64, VOID));
        void.is_some_and(|void| void.result > once.attempt.into())
    }

    /// Forgets those that have been kept for long enough. It is called every few seconds.
    pub fn age(&mut self, now: Instant) {
        self.marks.push_back((now, self.clock));
        let old = std::iter::from_fn(|| self.marks.pop_front_if(|(at, _)| now - *at >= KEPT)).last();
        let Some((_, number)) = old else { return };
        for (id, mut source) in std::mem::take(&mut self.sources) {
            while let Some(oldest) = source.receipts.pop_front_if(|oldest| oldest.1 <= number) {
                self.forget(oldest);
            }
            source.lost = if source.lost <= number { 0 } else { source.lost };
            self.sources.extend((!source.receipts.is_empty()).then_some((id, source)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receipt(source: u64, low: u64) -> Receipt {
        Receipt { source, high: source, low, result: 7, ..Receipt::default() }
    }

    fn again(source: u64, low: u64, since: u64) -> Once {
        Once { key: u128::from(source) << 64 | u128::from(low), since: Some(since), attempt: 1 }
    }

    #[test]
    fn a_busy_client_pushes_out_only_its_own_and_is_told_so() {
        let (mut table, mut stored) = (Receipts::default(), BTreeMap::new());
        for mut one in
            [receipt(1, 0)].into_iter().chain((0..MOST_RECEIPTS as u64 + 9).map(|low| receipt(2, low)))
        {
            stored.insert(table.add(&mut one), one);
        }
        assert_eq!(stored.len(), MOST_RECEIPTS);
        for table in [table, Receipts::load(stored.into_iter().collect())] {
            let found = |source, low| table.find(again(source, low, 0), (0, 0), 0);
            assert_eq!([found(1, 0), found(1, 1), found(2, 9), found(2, 10)], [Some(7), None, None, Some(7)]);
            assert!(!table.is_in_doubt(again(1, 1, 0), 1) && !table.is_in_doubt(again(3, 0, 0), 3));
            assert!(table.is_in_doubt(again(2, 9, 10), 2) && !table.is_in_doubt(again(2, 1 << 20, 11), 2));
        }
    }

    #[test]
    fn a_write_is_done_when_its_parts_cover_it() {
        let mut table = Receipts::default();
        for offset in [0, 7, 21] {
            table.add(&mut Receipt { offset, ..receipt(1, 1) });
        }
        let is_done = |offset, bytes| table.find(again(1, 1, 0), (offset, bytes), 0).is_some();
        assert!(is_done(0, 14) && is_done(5, 4) && is_done(21, 7));
        assert!(!is_done(0, 15) && !is_done(14, 7) && !is_done(7, 21));
    }

    #[test]
    fn a_refused_repeat_stops_earlier_sendings_and_no_later_ones() {
        let mut table = Receipts::default();
        table.add(&mut Receipt { offset: VOID, result: 2, ..receipt(1, 1) });
        let sendings = [1, 2, 3].map(|attempt| Once { attempt, ..again(1, 1, 0) });
        assert_eq!(sendings.map(|once| table.is_overtaken(once)), [true, false, false]);
        assert_eq!(table.find(sendings[2], (0, 0), 0), None);
    }

    #[test]
    fn old_receipts_give_up_their_slots() {
        let (mut table, start) = (Receipts::default(), Instant::now());
        table.add(&mut receipt(1, 1));
        table.age(start);
        table.add(&mut receipt(1, 2));
        table.age(start + KEPT);
        assert_eq!([1, 2].map(|low| table.find(again(1, low, 0), (0, 0), 0)), [None, Some(7)]);
        assert_eq!(table.add(&mut receipt(2, 1)), 0);
    }
}
