//! Whether a drive works, as this node has seen it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// A write failed. The drive takes no more, and is read only as a last resort.
    Failed,
    /// Some I/O did not return in time. The drive is given no more.
    Stalled,
}

#[derive(Default)]
pub struct Gauge {
    health: AtomicU8,
    reason: Mutex<Option<String>>,
    changes: AtomicU64,
}

impl Gauge {
    pub fn get(&self) -> Health {
        [Health::Up, Health::Failed, Health::Stalled][usize::from(self.health.load(Ordering::Acquire))]
    }

    /// Returns whether that was a change.
    pub fn set(&self, health: Health, reason: Option<String>) -> bool {
        let mut kept = self.reason.lock().expect("a panic ends the process");
        *kept = reason;
        let changed = self.health.swap(health as u8, Ordering::AcqRel) != health as u8;
        self.changes.fetch_add(u64::from(changed), Ordering::Release);
        changed
    }

    pub fn reason(&self) -> Option<String> {
        self.reason.lock().expect("a panic ends the process").clone()
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }
}
