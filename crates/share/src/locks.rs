//! Byte-range locks, and the clients that hold them. No I/O.
//!
//! A holder is a mount or an NFS client. Holders and their locks are stored with the share, so they
//! outlast the owner and the gateway. Open files are only in the owner's memory: a new owner frees
//! no unlinked file until every holder has said what it has open, or has lapsed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HolderId(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub holder: HolderId,
    /// It differs after the client restarts, and all that the holder had is then dropped.
    pub life: u64,
    /// The holder lapses after this long without a renewal. At most 300.
    pub lease_seconds: u32,
    /// All the inodes that it has open or is opening, when the owner has asked for them.
    pub open: Option<Vec<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// The same for as long as the holder has not lapsed. If it changes, its locks have been lost.
    pub term: u64,
    /// This renewal began the term.
    pub is_new: bool,
    /// The next renewal should list the open files, and come soon.
    pub wants_open: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
pub enum LockMode {
    Unlock = 0,
    Read = 1,
    Write = 2,
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
pub struct Lock {
    /// A [`HolderId`].
    #[prost(fixed64, tag = "1")]
    pub holder: u64,
    /// Within the holder. An owner's locks split, merge and replace each other, as POSIX has it.
    #[prost(fixed64, tag = "2")]
    pub owner: u64,
    #[prost(enumeration = "LockMode", tag = "3")]
    pub mode: i32,
    #[prost(uint64, tag = "4")]
    pub first: u64,
    /// The last byte. `u64::MAX` reaches past any end.
    #[prost(uint64, tag = "5")]
    pub last: u64,
    /// Within one holder, `flock` and byte-range locks ignore each other. Between holders they conflict.
    #[prost(bool, tag = "6")]
    pub is_flock: bool,
    /// Only shown.
    #[prost(uint32, tag = "7")]
    pub pid: u32,
}

impl Lock {
    fn is_own(&self, other: &Self) -> bool {
        (self.holder, self.owner, self.is_flock) == (other.holder, other.owner, other.is_flock)
    }

    pub(crate) fn conflicts(&self, other: &Self) -> bool {
        self.first <= other.last
            && other.first <= self.last
            && !self.is_own(other)
            && (self.holder != other.holder || self.is_flock == other.is_flock)
            && self.mode() != LockMode::Unlock
            && (self.mode() == LockMode::Write || other.mode() == LockMode::Write)
    }

    /// The locks of a file once this one has been granted.
    pub(crate) fn applied_to(mut self, held: &[Self]) -> Vec<Self> {
        let (own, mut locks): (Vec<Self>, Vec<Self>) = held.iter().partition(|other| self.is_own(other));
        let asked = self;
        for old in own {
            let touches =
                old.first <= asked.last.saturating_add(1) && asked.first <= old.last.saturating_add(1);
            if touches && old.mode == asked.mode {
                (self.first, self.last) = (self.first.min(old.first), self.last.max(old.last));
                continue;
            }
            if old.first < asked.first {
                locks.push(Self { last: old.last.min(asked.first - 1), ..old });
            }
            if old.last > asked.last {
                locks.push(Self { first: old.first.max(asked.last + 1), ..old });
            }
        }
        locks.extend((self.mode() != LockMode::Unlock).then_some(self));
        locks.sort_unstable_by_key(|lock| (lock.first, lock.holder, lock.owner, lock.is_flock));
        locks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn agree_with_an_array_of_bytes(asks in prop::collection::vec((0..3usize, 0..3, 0..20u64, 0..8u64), 1..60)) {
            let (mut held, mut model) = (Vec::new(), [[0; 3]; 28]);
            for (owner, mode, first, more) in asks {
                let lock = Lock { owner: owner as u64, mode, first, last: first + more, ..Lock::default() };
                let bytes = &mut model[first as usize..=lock.last as usize];
                let clashes = |byte: &[i32; 3]| (0..3).any(|other| other != owner && mode * byte[other] > 1);
                let is_refused = bytes.iter().any(clashes);
                prop_assert_eq!(held.iter().any(|other| lock.conflicts(other)), is_refused);
                if !is_refused {
                    bytes.iter_mut().for_each(|byte| byte[owner] = mode);
                    held = lock.applied_to(&held);
                }
                let mut found = [[0; 3]; 28];
                for lock in &held {
                    (lock.first..=lock.last).for_each(|at| found[at as usize][lock.owner as usize] += lock.mode);
                }
                prop_assert_eq!(found, model);
                let runs = |owner: usize| model.chunk_by(|a, b| a[owner] == b[owner]).filter(|run| run[0][owner] > 0).count();
                prop_assert_eq!(held.len(), (0..3).map(runs).sum::<usize>());
            }
        }
    }
}
