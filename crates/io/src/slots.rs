//! Memory for small reads that is registered with a core's ring, so that the kernel need not find
//! and pin its pages for each one.
//!
//! Invariant: a slot belongs to one [`Slot`] while its bit in `free` is clear.

use crate::{Buffer, SECTOR_BYTES};
use bytes::Bytes;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A block with its header touches two sectors.
const SLOT_BYTES: usize = 2 * SECTOR_BYTES;
const SLOTS: usize = 128;

/// Rings count against the same limit, which all of a user's processes share, and they matter more.
pub(crate) fn may_pin_freely() -> bool {
    // The capability lifts the limit only outside user namespaces.
    let is_outermost = || {
        std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    getrlimit(Resource::Memlock).current.is_none()
        || (capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK))
            && is_outermost())
}

pub(crate) struct Slots {
    memory: Buffer,
    free: [AtomicU64; SLOTS / 64],
}

// SAFETY: the buffer stays empty, and its memory is reached only through the slots.
unsafe impl Sync for Slots {}

impl Slots {
    pub fn new() -> Arc<Self> {
        let memory = Buffer::with_capacity(SLOTS * SLOT_BYTES);
        Arc::new(Self { memory, free: std::array::from_fn(|_| u64::MAX.into()) })
    }

    pub fn region(&self) -> libc::iovec {
        libc::iovec { iov_base: self.memory.start().cast(), iov_len: SLOTS * SLOT_BYTES }
    }

    /// The lowest free slot, which is the likeliest to be in the processor's cache.
    pub fn take(self: &Arc<Self>, length: usize) -> Option<Slot> {
        let claim = |(word, free): (usize, &AtomicU64)| {
            let without_lowest = |bits: u64| Some(bits & bits.checked_sub(1)?);
            let bits = free.fetch_update(Ordering::Acquire, Ordering::Relaxed, without_lowest).ok()?;
            Some(Slot { slots: self.clone(), index: 64 * word + bits.trailing_zeros() as usize, length })
        };
        (length <= SLOT_BYTES).then(|| self.free.iter().enumerate().find_map(claim))?
    }
}

/// It may be dropped on any thread.
pub(crate) struct Slot {
    slots: Arc<Slots>,
    index: usize,
    length: usize,
}

impl Slot {
    pub fn start(&self) -> *mut u8 {
        self.slots.memory.start().wrapping_add(self.index * SLOT_BYTES)
    }

    /// # Safety
    /// As many bytes as it was taken for must have been written through [`Self::start`].
    pub unsafe fn freeze(self) -> Bytes {
        Bytes::from_owner(Filled(self))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.free[self.index / 64].fetch_or(1 << (self.index % 64), Ordering::Release);
    }
}

struct Filled(Slot);

impl AsRef<[u8]> for Filled {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the module's invariant, and the promise of `freeze`.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.0.length) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_has_one_holder_until_any_thread_drops_it() {
        let slots = Slots::new();
        assert!(slots.take(SLOT_BYTES + 1).is_none());
        let mut taken: Vec<_> = std::iter::from_fn(|| slots.take(SLOT_BYTES)).collect();
        let offsets = taken.iter().map(|slot| slot.start().addr() - slots.region().iov_base.addr());
        assert!(offsets.eq((0..slots.region().iov_len).step_by(SLOT_BYTES)));

        let slot = taken.remove(70);
        let start = slot.start();
        std::thread::spawn(move || drop(slot)).join().unwrap();
        assert_eq!(slots.take(1).map(|slot| slot.start()), Some(start));
    }
}
