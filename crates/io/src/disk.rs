//! What the layers above assume of a disk.

use crate::LocalFuture;
use bytes::Bytes;
use smallvec::SmallVec;
use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub offset_bytes: u64,
    pub length_bytes: usize,
}

/// The places on a disk of consecutive parts of one buffer.
pub type Spans = SmallVec<[Span; 2]>;

impl Span {
    pub fn one(offset_bytes: u64, length_bytes: usize) -> Spans {
        smallvec::smallvec![Span { offset_bytes, length_bytes }]
    }
}

/// A block device or a file. Any core may use it; the I/O runs on the caller's core.
///
/// Until a write returns, any of its sectors may hold the old bytes, the new, or garbage, and it
/// may land even after its future is dropped. A disk may also fail, stall, or silently return or
/// store the wrong bytes.
pub trait Disk: Send + Sync {
    fn size_bytes(&self) -> u64;

    /// The offsets and lengths of reads are multiples of this, which divides a sector.
    fn read_alignment(&self) -> usize;

    fn read(&self, spans: Spans) -> LocalFuture<'_, io::Result<Bytes>>;

    /// Writes whole sectors from a [`crate::Buffer`]. They are durable once this returns `Ok`.
    /// Whatever it returns, no part of the write is still under way.
    fn write(&self, spans: Spans, data: Bytes) -> LocalFuture<'_, io::Result<()>>;

    /// Makes durable all that can be read, such as writes that a killed process left in a cache.
    fn flush(&self) -> LocalFuture<'_, io::Result<()>>;

    /// Fails if the disk would not be found again after a restart, as when its file is deleted.
    fn check_attached(&self) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// Tells the device that the span's contents are no longer needed. Only a hint.
    fn discard(&self, span: Span) -> LocalFuture<'_, ()>;
}
