//! Receive buffers, shared by the connections of one core.
//!
//! A `recv` appends to an arena, and small writes are passed on as slices of it. So an idle
//! connection holds no buffer, and a busy core keeps using the same warm one.
//!
//! Invariants: an arena is reused only when its last slice is dropped, and their number is fixed.
//! Nobody waits for one: without an arena a connection reads one request at a time.

use bytes::BytesMut;

const MAX_ARENA_BYTES: usize = 512 << 10;
const MAX_ARENAS: usize = 32;

pub(crate) struct Arenas {
    arenas: Vec<BytesMut>,
    arena_bytes: usize,
    max_count: usize,
}

impl Arenas {
    /// Arenas of at most `total_bytes` together, allocated when first needed.
    pub fn new(total_bytes: usize) -> Self {
        let arena_bytes = (total_bytes / 4).clamp(16 << 10, MAX_ARENA_BYTES);
        Self { arenas: Vec::new(), arena_bytes, max_count: (total_bytes / arena_bytes).min(MAX_ARENAS) }
    }

    /// An empty buffer with room for a deep queue of small requests, unless all are pinned.
    pub fn get(&mut self) -> Option<&mut BytesMut> {
        let bytes = self.arena_bytes;
        let roomy = |arena: &mut BytesMut| arena.try_reclaim(bytes) || arena.capacity() >= bytes / 3;
        if let Some(index) = self.arenas.iter_mut().position(roomy) {
            return Some(&mut self.arenas[index]);
        }
        if self.arenas.len() == self.max_count {
            return None;
        }
        self.arenas.push(BytesMut::with_capacity(bytes));
        self.arenas.last_mut()
    }
}
