//! Who may read and write a volume: SCSI's persistent reservations, which NVMe's follow. No I/O.
//!
//! A *nexus* names an iSCSI initiator's port or an NVMe host, through whichever node it comes.

use serde::{Deserialize, Serialize};

pub const MOST_REGISTRATIONS: usize = 256;

/// The numbers are SCSI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
pub enum Mode {
    WriteExclusive = 1,
    ExclusiveAccess = 3,
    WriteExclusiveRegistrantsOnly = 5,
    ExclusiveAccessRegistrantsOnly = 6,
    WriteExclusiveAllRegistrants = 7,
    ExclusiveAccessAllRegistrants = 8,
}

impl Mode {
    pub fn is_held_by_all(self) -> bool {
        matches!(self, Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants)
    }

    pub fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    fn lets_anyone_read(self) -> bool {
        matches!(
            self,
            Self::WriteExclusive | Self::WriteExclusiveRegistrantsOnly | Self::WriteExclusiveAllRegistrants
        )
    }
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub nexus: String,
    #[prost(fixed64, tag = "2")]
    pub key: u64,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Reservations {
    #[prost(uint32, tag = "1")]
    pub generation: u32,
    #[prost(message, repeated, tag = "2")]
    pub registrations: Vec<Registration>,
    #[prost(enumeration = "Mode", optional, tag = "3")]
    mode: Option<i32>,
    /// Empty unless one nexus holds the reservation.
    #[prost(string, tag = "4")]
    holder: String,
    /// The older kind, of SCSI's RESERVE. Its key names a session, with which it ends.
    #[prost(message, optional, tag = "5")]
    pub lock: Option<Registration>,
    #[prost(uint32, tag = "6")]
    pub resets: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Without an `old` key any will do. A `new` one of zero unregisters.
    Register {
        old: Option<u64>,
        new: u64,
    },
    Reserve {
        key: u64,
        mode: Mode,
    },
    Release {
        key: u64,
        mode: Option<Mode>,
    },
    Clear {
        key: u64,
    },
    Preempt {
        key: u64,
        victim: u64,
        mode: Option<Mode>,
    },
    Lock,
    Unlock,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Conflict,
    WrongMode,
    NoVictim,
    Full,
}

/// What a registrant is told that others have done.
pub enum Loss {
    Cleared,
    Registration,
    Released,
}

impl Reservations {
    pub fn loss_since(&self, old: &Self, nexus: &str) -> Option<Loss> {
        old.key_of(nexus)?;
        match self.key_of(nexus) {
            None if self.registrations.is_empty() => Some(Loss::Cleared),
            None => Some(Loss::Registration),
            Some(_) => {
                let (was, is) = (old.held_mode()?, self.held_mode());
                (is != Some(was) && (was.admits_registrants() || is.is_some())).then_some(Loss::Released)
            }
        }
    }

    pub fn held_mode(&self) -> Option<Mode> {
        // One that this release does not know shuts out the most.
        self.mode.map(|mode| Mode::try_from(mode).unwrap_or(Mode::ExclusiveAccess))
    }

    pub fn key_of(&self, nexus: &str) -> Option<u64> {
        self.registrations.iter().find(|found| found.nexus == nexus).map(|found| found.key)
    }

    /// Zero if all registrants hold the reservation.
    pub fn holder_key(&self) -> u64 {
        self.key_of(&self.holder).unwrap_or(0)
    }

    pub fn is_held_by(&self, nexus: &str) -> bool {
        self.key_of(nexus).is_some()
            && self.held_mode().is_some_and(|mode| mode.is_held_by_all() || self.holder == nexus)
    }

    pub fn is_locked_against(&self, nexus: &str) -> bool {
        self.lock.as_ref().is_some_and(|lock| lock.nexus != nexus)
    }

    /// Whether it may read, and whether it may write.
    pub fn rights(&self, nexus: &str) -> (bool, bool) {
        match self.held_mode() {
            _ if self.is_locked_against(nexus) => (false, false),
            None => (true, true),
            Some(mode) => {
                let is_in =
                    self.is_held_by(nexus) || mode.admits_registrants() && self.key_of(nexus).is_some();
                (is_in || mode.lets_anyone_read(), is_in)
            }
        }
    }

    fn hold(&mut self, nexus: &str, mode: Option<Mode>) {
        self.mode = mode.map(Into::into);
        self.holder = if mode.is_some_and(|mode| !mode.is_held_by_all()) { nexus } else { "" }.to_owned();
    }

    /// A refusal changes nothing.
    pub fn apply(&mut self, nexus: &str, session: u64, request: Request) -> Result<(), Refusal> {
        let own = self.key_of(nexus);
        match request {
            Request::Reset => (self.lock, self.resets) = (None, self.resets.wrapping_add(1)),
            Request::Unlock => drop(self.lock.take_if(|lock| lock.nexus == nexus)),
            Request::Lock if self.is_locked_against(nexus) || !self.registrations.is_empty() => {
                return Err(Refusal::Conflict);
            }
            Request::Lock => self.lock = Some(Registration { nexus: nexus.to_owned(), key: session }),
            _ if self.lock.is_some() => return Err(Refusal::Conflict),
            Request::Register { old, .. } if old.is_some_and(|old| old != own.unwrap_or(0)) => {
                return Err(Refusal::Conflict);
            }
            Request::Register { new, .. } => self.register(nexus, new)?,
            Request::Reserve { key, .. }
            | Request::Release { key, .. }
            | Request::Clear { key }
            | Request::Preempt { key, .. }
                if own != Some(key) =>
            {
                return Err(Refusal::Conflict);
            }
            Request::Reserve { mode, .. } => match self.held_mode() {
                None => self.hold(nexus, Some(mode)),
                Some(held) if held == mode && self.is_held_by(nexus) => {}
                Some(_) => return Err(Refusal::Conflict),
            },
            Request::Release { .. } if !self.is_held_by(nexus) => {}
            Request::Release { mode, .. } if mode != self.held_mode() => return Err(Refusal::WrongMode),
            Request::Release { .. } => self.hold(nexus, None),
            Request::Clear { .. } => self.clear(),
            Request::Preempt { victim, mode, .. } => self.preempt(nexus, victim, mode)?,
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        *self = Self { generation: self.generation.wrapping_add(1), resets: self.resets, ..Self::default() };
    }

    fn register(&mut self, nexus: &str, key: u64) -> Result<(), Refusal> {
        match self.registrations.iter().position(|found| found.nexus == nexus) {
            None if key == 0 => return Ok(()),
            None if self.registrations.len() == MOST_REGISTRATIONS => return Err(Refusal::Full),
            None => self.registrations.push(Registration { nexus: nexus.to_owned(), key }),
            Some(at) if key == 0 => drop(self.registrations.remove(at)),
            Some(at) => self.registrations[at].key = key,
        }
        self.settle();
        Ok(())
    }

    fn preempt(&mut self, nexus: &str, victim: u64, mode: Option<Mode>) -> Result<(), Refusal> {
        if self.mode.is_some() && victim == self.holder_key() {
            let mode = mode.ok_or(Refusal::WrongMode)?;
            self.registrations.retain(|found| found.nexus == nexus || victim != 0 && found.key != victim);
            self.hold(nexus, Some(mode));
        } else if victim == 0 {
            return Err(Refusal::NoVictim);
        } else if self.registrations.iter().all(|found| found.key != victim) {
            return Err(Refusal::Conflict);
        } else {
            self.registrations.retain(|found| found.key != victim);
        }
        self.settle();
        Ok(())
    }

    /// Follows a change to the registrations. A reservation goes with its last holder.
    fn settle(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        if !self.registrations.iter().any(|found| self.is_held_by(&found.nexus)) {
            self.hold("", None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn after(steps: &[(&str, Request)]) -> Reservations {
        let mut state = Reservations::default();
        steps.iter().for_each(|(nexus, request)| state.apply(nexus, 0, *request).unwrap());
        state
    }

    fn join(new: u64) -> Request {
        Request::Register { old: None, new }
    }

    #[test]
    fn preempting_a_key_fences_all_its_paths_and_takes_the_reservation() {
        let mode = Mode::WriteExclusiveRegistrantsOnly;
        let mut state = after(&[
            ("a1", join(1)),
            ("a2", join(1)),
            ("b", join(2)),
            ("a1", Request::Reserve { key: 1, mode }),
        ]);
        assert_eq!(["a2", "b", ""].map(|nexus| state.rights(nexus).1), [true, true, false]);
        state.apply("b", 0, Request::Preempt { key: 2, victim: 1, mode: Some(mode) }).unwrap();
        assert_eq!(["a1", "a2"].map(|nexus| state.rights(nexus)), [(true, false); 2]);
        assert_eq!((state.holder_key(), state.generation), (2, 4));
        let strike_back = Request::Preempt { key: 1, victim: 2, mode: Some(mode) };
        assert_eq!(state.apply("a1", 0, strike_back), Err(Refusal::Conflict));
    }

    #[test]
    fn a_reservation_of_all_registrants_lasts_until_the_last_leaves() {
        let reserve = Request::Reserve { key: 1, mode: Mode::ExclusiveAccessAllRegistrants };
        let mut state = after(&[("a", join(1)), ("b", join(2)), ("a", reserve), ("a", join(0))]);
        assert_eq!((state.rights("a"), state.holder_key()), ((false, false), 0));
        state.apply("b", 0, join(0)).unwrap();
        assert_eq!(state.rights("a"), (true, true));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_refusal_changes_nothing_and_a_reservation_always_has_a_holder(
            steps in prop::collection::vec((0..3u8, 0..10, 0..3u64, 0..3u64, 1..9i32), 0..60)
        ) {
            let mut state = Reservations::default();
            for (nexus, action, key, other, mode) in steps {
                let (before, mode) = (state.clone(), Mode::try_from(mode).ok());
                let request = match action {
                    0 => Request::Reserve { key, mode: mode.unwrap_or(Mode::WriteExclusive) },
                    1 => Request::Release { key, mode },
                    2 => Request::Clear { key },
                    3 => Request::Preempt { key, victim: other, mode },
                    4 => Request::Lock,
                    5 => Request::Reset,
                    _ => Request::Register { old: (action < 8).then_some(key), new: other },
                };
                let outcome = state.apply(&nexus.to_string(), 0, request);
                prop_assert!(outcome.is_ok() || state == before);
                let holders = state.registrations.iter().filter(|found| state.is_held_by(&found.nexus)).count();
                prop_assert_eq!(holders > 0, state.held_mode().is_some());
                prop_assert!(state.lock.is_none() || state.registrations.is_empty());
            }
        }
    }
}
