//! Decides whether a core polls for its drives or sleeps. No I/O.
//!
//! Waking a core costs about as much as a flash read, so it polls for a client that has one request
//! under way. Where requests overlap, others' work hides that wait, and polling only takes their CPU.

use std::time::{Duration, Instant};

/// Over a longer wait, polling saves too small a share of it.
const POLL_FOR: Duration = Duration::from_micros(120);
/// The most that a lone request has under way: a frame of one block, on three drives.
const LONE_BYTES: usize = 24 << 10;
/// After a sign of several requests, this many waits go without polling.
const CROWDED_WAITS: u32 = 16;
/// Each poll in vain doubles the number of waits that go without one, up to this.
const MOST_UNPOLLED_WAITS: u32 = 256;

/// What a turn of the ring did, and left.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    /// Something was submitted, or has completed.
    pub is_busy: bool,
    /// Something was submitted while the work of an earlier turn was under way.
    pub overlaps: bool,
    pub in_flight_bytes: usize,
}

pub(crate) struct Vigil {
    last_busy: Instant,
    is_polling: bool,
    unpolled_waits: u32,
    penalty: u32,
}

impl Vigil {
    pub fn new(now: Instant) -> Self {
        Self { last_busy: now, is_polling: false, unpolled_waits: 0, penalty: 0 }
    }

    /// Whether to take another turn at once.
    pub fn polls(&mut self, turn: Turn, now: impl Fn() -> Instant) -> bool {
        let was_polling = std::mem::take(&mut self.is_polling);
        if turn.is_busy && was_polling {
            self.penalty = 0;
        }
        if turn.overlaps || turn.in_flight_bytes > LONE_BYTES {
            self.unpolled_waits = self.unpolled_waits.max(CROWDED_WAITS);
        }
        if !(1..=LONE_BYTES).contains(&turn.in_flight_bytes) {
            return false;
        }
        if self.unpolled_waits > 0 {
            self.unpolled_waits -= u32::from(turn.is_busy);
            return false;
        }
        let now = now();
        if turn.is_busy {
            self.last_busy = now;
        }
        self.is_polling = now - self.last_busy < POLL_FOR;
        if was_polling && !self.is_polling {
            self.unpolled_waits = self.penalty;
            self.penalty = (2 * self.penalty).clamp(1, MOST_UNPOLLED_WAITS);
        }
        self.is_polling
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(10);

    /// Runs requests that each take `time`, and returns for how many of them the core polled at all.
    fn polled(vigil: &mut Vigil, requests: usize, time: Duration, overlaps: bool) -> usize {
        let one = |_: &usize| {
            let (began, mut waited) = (Instant::now(), Duration::ZERO);
            let mut turn = Turn { is_busy: true, overlaps, in_flight_bytes: 4608 };
            while waited < time && vigil.polls(turn, || began + waited) {
                (waited, turn) = (waited + STEP, Turn { is_busy: false, overlaps: false, ..turn });
            }
            assert!(waited <= POLL_FOR);
            assert!(!vigil.polls(Turn { is_busy: true, ..Turn::default() }, || began + time));
            !waited.is_zero()
        };
        (0..requests).filter(one).count()
    }

    #[test]
    fn only_lone_requests_are_polled_for() {
        let vigil = &mut Vigil::new(Instant::now());
        assert_eq!(polled(vigil, 100, POLL_FOR / 2, false), 100);
        assert_eq!(polled(vigil, 100, POLL_FOR / 2, true), 0);
        assert_eq!(polled(vigil, 100, POLL_FOR / 2, false), 101 - CROWDED_WAITS as usize);
    }

    #[test]
    fn a_slow_drive_is_seldom_polled_for_until_it_is_quick_again() {
        let vigil = &mut Vigil::new(Instant::now());
        assert!(polled(vigil, 1000, 2 * POLL_FOR, false) < 20);
        polled(vigil, MOST_UNPOLLED_WAITS as usize, POLL_FOR / 2, false);
        assert_eq!(polled(vigil, 100, POLL_FOR / 2, false), 100);
    }
}
