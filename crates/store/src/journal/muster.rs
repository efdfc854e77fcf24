//! Decides whether a frame waits for the clients that the last one has answered. No I/O.
//!
//! Clients with a fixed number of writes under way fall into two groups, each of which queues while the
//! other's frame flies. Where frames are slow, a short wait joins the groups, and saves every other frame.

use std::time::Duration;
use tokio::time::Instant;

/// With faster frames, it is better to prepare one while the other flies.
const SLOW_FRAME: Duration = Duration::from_millis(2);
/// The wait is at most this part of a frame's usual time.
const WAIT_PART: u32 = 3;
const LONGEST_WAIT: Duration = Duration::from_millis(3);
/// Each wait in vain doubles the number of frames that go without one, up to this.
const MOST_UNHELD_FRAMES: u32 = 256;

/// Transactions are counted since the store was opened.
struct Wait {
    enqueued: u64,
    answered: u64,
    deadline: Instant,
}

#[derive(Default)]
pub struct Muster {
    /// A running average.
    frame_time: Duration,
    wait: Option<Wait>,
    unheld_frames: u32,
    penalty: u32,
}

impl Muster {
    /// A frame has landed, and up to `answered` more transactions may follow from that.
    pub fn landed(&mut self, launched: Instant, now: Instant, enqueued: u64, answered: u64) {
        self.frame_time = (7 * self.frame_time + (now - launched)) / 8;
        let is_due = self.frame_time >= SLOW_FRAME && self.unheld_frames == 0 && answered > 0;
        let deadline = now + (self.frame_time / WAIT_PART).min(LONGEST_WAIT);
        self.wait = is_due.then_some(Wait { enqueued, answered, deadline });
        self.unheld_frames = self.unheld_frames.saturating_sub(1);
    }

    /// Whether the next frame should wait. One that `is_large` gains nothing by it.
    pub fn holds(&mut self, now: Instant, enqueued: u64, is_large: bool) -> bool {
        let Some(wait) = &self.wait else { return false };
        let returned = enqueued - wait.enqueued;
        if returned < wait.answered && now < wait.deadline && !is_large {
            return true;
        }
        if 2 * returned >= wait.answered {
            self.penalty = 0;
        } else if !is_large {
            self.unheld_frames = self.penalty;
            self.penalty = (2 * self.penalty).clamp(1, MOST_UNHELD_FRAMES);
        }
        self.wait = None;
        false
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wait.as_ref().map(|wait| wait.deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After many frames of this time, the last of which answered 16 of the first 100 transactions.
    fn after_frames_of(time: Duration) -> (Muster, Instant) {
        let (mut muster, now) = (Muster::default(), Instant::now() + time);
        (0..50).for_each(|_| muster.landed(now - time, now, 100, 16));
        (muster, now)
    }

    #[test]
    fn only_a_slow_small_frame_waits_and_only_for_those_answered() {
        let holds = |time, later, enqueued, is_large| {
            let (mut muster, now) = after_frames_of(time);
            muster.holds(now + later, enqueued, is_large)
        };
        assert!(holds(2 * SLOW_FRAME, Duration::ZERO, 115, false));
        assert!(!holds(2 * SLOW_FRAME, Duration::ZERO, 116, false));
        assert!(!holds(2 * SLOW_FRAME, Duration::ZERO, 115, true));
        assert!(!holds(SLOW_FRAME / 2, Duration::ZERO, 115, false));
        assert!(!holds(100 * SLOW_FRAME, LONGEST_WAIT, 115, false));
    }

    #[test]
    fn clients_that_do_not_come_back_are_seldom_waited_for() {
        let (mut muster, now) = after_frames_of(2 * SLOW_FRAME);
        let waits = (0..1000).filter(|_| {
            muster.landed(now - 2 * SLOW_FRAME, now, 100, 16);
            muster.holds(now, 101, false) && !muster.holds(now + LONGEST_WAIT, 101, false)
        });
        assert!(waits.count() < 20);
    }
}
