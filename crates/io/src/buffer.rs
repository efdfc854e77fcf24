//! Memory that O_DIRECT accepts.
//!
//! Invariant: the first `len` bytes are initialised, and the start is aligned to a sector.

use bytes::Bytes;
use smallvec::SmallVec;
use std::alloc::{self, Layout};
use std::io;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, ReadBuf};

/// The unit of every write. A power cut may tear a write between sectors, or inside one that it
/// covers, but leaves all other sectors alone.
pub const SECTOR_BYTES: usize = 4096;

/// Bytes in order, gathered without a copy.
pub type Payload = SmallVec<[Bytes; 1]>;

/// Appends `length` zero bytes to `payload`, allocating none.
pub fn zeros(payload: &mut Payload, mut length: usize) {
    static ZEROS: [u8; 65536] = [0; 65536];
    while length > 0 {
        let part = length.min(ZEROS.len());
        payload.push(Bytes::from_static(&ZEROS[..part]));
        length -= part;
    }
}

/// A sector-aligned byte vector of fixed capacity.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    layout: Layout,
}

// SAFETY: a `Buffer` is the only owner of its allocation, as a `Vec<u8>` is.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Rounds the capacity up to whole sectors.
    pub fn with_capacity(bytes: usize) -> Self {
        let layout = Layout::from_size_align(bytes.max(1).next_multiple_of(SECTOR_BYTES), SECTOR_BYTES)
            .expect("buffer sizes are bounded");
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) });
        Self { start: start.unwrap_or_else(|| alloc::handle_alloc_error(layout)), len: 0, layout }
    }

    /// Copies `bytes`, and pads them with zeros to a whole sector.
    pub fn padded(bytes: &[u8]) -> Self {
        let mut buffer = Self::with_capacity(bytes.len());
        buffer.push(bytes);
        buffer.pad_to_sector();
        buffer
    }

    pub fn push(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.layout.size() - self.len);
        // SAFETY: there is room, and `&mut self` means that `bytes` lies elsewhere.
        unsafe { self.start.add(self.len).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.len += bytes.len();
    }

    pub fn pad_to(&mut self, len: usize) {
        assert!(self.len <= len && len <= self.layout.size());
        // SAFETY: the range lies inside the allocation.
        unsafe { self.start.add(self.len).write_bytes(0, len - self.len) };
        self.len = len;
    }

    pub fn pad_to_sector(&mut self) {
        self.pad_to(self.len.next_multiple_of(SECTOR_BYTES));
    }

    /// Receives once, up to a length of `len`. Returns how many bytes came.
    pub fn poll_fill(
        &mut self,
        context: &mut Context,
        source: Pin<&mut impl AsyncRead>,
        len: usize,
    ) -> Poll<io::Result<usize>> {
        assert!(self.len <= len && len <= self.layout.size());
        // SAFETY: the range lies inside the allocation, and is taken as uninitialised.
        let mut room = ReadBuf::uninit(unsafe {
            std::slice::from_raw_parts_mut(self.start.add(self.len).as_ptr().cast(), len - self.len)
        });
        let start = room.filled().as_ptr();
        ready!(source.poll_read(context, &mut room))?;
        assert_eq!(start, room.filled().as_ptr(), "the source filled some other memory");
        self.len += room.filled().len();
        Poll::Ready(Ok(room.filled().len()))
    }

    /// The same bytes, copied only if they do not start on a sector.
    pub fn aligned(bytes: Bytes) -> Bytes {
        if bytes.as_ptr().addr().is_multiple_of(SECTOR_BYTES) { bytes } else { Self::padded(&bytes).freeze() }
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// # Safety
    /// The first `len` bytes must have been written through [`Self::start`].
    pub(crate) unsafe fn assume_filled(&mut self, len: usize) {
        assert!(len <= self.layout.size());
        self.len = len;
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        // SAFETY: the module's invariant.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the module's invariant, and `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: allocated in `with_capacity` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}
