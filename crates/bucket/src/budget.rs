//! Bounds the memory that one core's transfers hold.
//!
//! Invariant: a transfer waits for room only when it holds none. Reading and writing have a budget
//! each, so that copies, which do both, cannot wait for each other. Large buffers come only from the
//! first half, so slow clients cannot keep all others waiting.

use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const LARGE_BYTES: u64 = 1 << 20;
const SMALL_BYTES: u64 = 64 << 10;

pub struct Budget {
    free: Arc<Semaphore>,
    half_bytes: usize,
}

pub struct Room(OwnedSemaphorePermit);

impl Room {
    pub fn bytes(&self) -> u64 {
        self.0.num_permits() as u64
    }
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let bytes = bytes.max(2 * LARGE_BYTES) as usize;
        Self { free: Arc::new(Semaphore::new(bytes)), half_bytes: bytes / 2 }
    }

    /// Up to a large buffer, if there is plenty.
    pub fn spare(&self, wanted_bytes: u64) -> Option<Room> {
        let room = self.free.clone().try_acquire_many_owned(wanted_bytes.min(LARGE_BYTES) as u32).ok();
        room.filter(|_| self.free.available_permits() >= self.half_bytes).map(Room)
    }

    /// All that is wanted, or some whole blocks of it.
    pub async fn take(&self, wanted_bytes: u64) -> Room {
        if let Some(room) = self.spare(wanted_bytes) {
            return room;
        }
        let room = self.free.clone().acquire_many_owned(wanted_bytes.min(SMALL_BYTES) as u32).await;
        Room(room.expect("it is never closed"))
    }
}
