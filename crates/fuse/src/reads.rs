//! Reading files, and reading ahead of the kernel, whose own window is only 128 KiB.
//!
//! Invariant: what was read ahead is used only if no later version of the file is known, and no
//! buffered write covers it.

use crate::Mount;
use crate::nodes::Node;
use crate::reply::{Answer, BLOCK_BYTES, Errno, Reply};
use crate::request::Transfer;
use futures_util::FutureExt;
use futures_util::future::Shared;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;
use tokio::sync::OwnedSemaphorePermit;
use varve_io::{LocalFuture, Payload, zeros};
use varve_share::{Data, MAX_IO_BYTES};

/// Of all files. Beyond it nothing more is read ahead.
pub const BUDGET_BYTES: usize = 64 << 20;
const PIECE_BYTES: u64 = MAX_IO_BYTES as u64;
const WINDOW_BYTES: u64 = 8 << 20;
/// This much is read in a row before anything is read ahead.
const RUN_BYTES: u64 = 256 << 10;
/// A file up to this size is fetched while it is opened for reading.
const SMALL_BYTES: u64 = 128 << 10;

type Fetched = Rc<(Data, OwnedSemaphorePermit)>;

#[derive(Clone)]
struct Piece {
    range: Range<u64>,
    /// None if it has failed. The read that needs it then asks for itself.
    data: Shared<LocalFuture<'static, Option<Fetched>>>,
}

/// One handle's.
#[derive(Default)]
pub struct Ahead {
    /// In order of offset.
    pieces: VecDeque<Piece>,
    /// What has been read in a row.
    run: Range<u64>,
    is_idle: bool,
}

impl Ahead {
    /// Gives the memory back if nothing was read since the last call.
    pub fn age(&mut self) {
        if std::mem::replace(&mut self.is_idle, true) {
            self.pieces.clear();
        }
    }

    /// Notes a read, and returns what should be fetched beyond it.
    fn advance(&mut self, read: &Range<u64>) -> Range<u64> {
        self.is_idle = false;
        // The kernel's reads ahead may skip pages that it has.
        if (self.run.end..=self.run.end + RUN_BYTES / 2).contains(&read.start) {
            self.run.end = read.end;
        } else {
            self.run = read.clone();
            if !self.pieces.iter().any(|piece| piece.range.contains(&read.start)) {
                self.pieces.clear();
            }
        }
        self.pieces.retain(|piece| piece.range.end > read.start);
        let run_bytes = self.run.end - self.run.start;
        let is_run = run_bytes >= RUN_BYTES && self.run.start < read.start;
        let window_bytes = if is_run { WINDOW_BYTES.min(2 * run_bytes) } else { 0 };
        self.pieces.back().map_or(read.end, |last| last.range.end.max(read.end))..read.end + window_bytes
    }
}

/// Appends a part of `from`, or what there is of it. Returns how much that is.
fn append(to: &mut Payload, from: &Payload, part: Range<u64>) -> u64 {
    let (mut at, mut bytes) = (0, 0);
    for slice in from {
        let (start, end) = (part.start.max(at), part.end.min(at + slice.len() as u64));
        if start < end {
            to.push(slice.slice((start - at) as usize..(end - at) as usize));
            bytes += end - start;
        }
        at += slice.len() as u64;
    }
    bytes
}

impl Mount {
    fn fetch(self: &Rc<Self>, node: &Node, range: Range<u64>) -> Option<Piece> {
        let (mount, id, offset, length) =
            (self.clone(), node.id, range.start, (range.end - range.start) as u32);
        let room = self.read_ahead_bytes.clone().try_acquire_many_owned(length).ok()?;
        let read = async move {
            Some(Rc::new((mount.files.read(&mount.caller, id, offset, length).await.ok()?, room)))
        };
        let data = read.boxed_local().shared();
        self.spawn(Box::pin(data.clone().map(drop)));
        Some(Piece { range, data })
    }

    pub fn first_ahead(self: &Rc<Self>, node: &Node, flags: i32) -> Ahead {
        let (size_bytes, mut ahead) = (node.attr.get().size_bytes, Ahead::default());
        let only_reads = flags & (libc::O_ACCMODE | libc::O_DIRECT) == libc::O_RDONLY;
        let cached_bytes = node.cached_bytes.get();
        if self.options.caches && only_reads && (cached_bytes + 1..=SMALL_BYTES).contains(&size_bytes) {
            let start = cached_bytes - cached_bytes % BLOCK_BYTES;
            ahead.pieces.extend(self.fetch(node, start..size_bytes.next_multiple_of(BLOCK_BYTES)));
        }
        ahead
    }

    pub async fn read(self: &Rc<Self>, part: Transfer) -> Answer {
        let handle = self.usable(part.handle).await?;
        let (node, range) = (&handle.node, part.offset..part.offset + u64::from(part.length));
        let buffered_end = handle.file.buffer.borrow().end();
        let is_cached = handle.is_cached && part.flags & libc::O_DIRECT == 0;
        let pieces: Vec<_> = if is_cached {
            let mut ahead = handle.ahead.borrow_mut();
            let (mut wanted, size_bytes) = (ahead.advance(&range), node.attr.get().size_bytes);
            while wanted.start < wanted.end.min(size_bytes) {
                let end = (wanted.start + 1).next_multiple_of(PIECE_BYTES);
                let Some(piece) = self.fetch(node, wanted.start..end) else { break };
                ahead.pieces.push_back(piece);
                wanted.start = end;
            }
            ahead.pieces.iter().take_while(|piece| piece.range.start < range.end).cloned().collect()
        } else {
            Vec::new()
        };
        if handle.file.buffer.borrow().overlaps(&range) {
            self.settle(node, &handle.file).await;
        }

        let (mut reply, mut at, mut is_end) = (Reply::default(), range.start, false);
        for Piece { range: has, data } in pieces {
            if is_end || !has.contains(&at) {
                break;
            }
            let fetched = data.await.filter(|fetched| fetched.0.file.version >= node.attr.get().version);
            let Some((data, _)) = fetched.as_deref() else {
                handle.ahead.take();
                break;
            };
            node.learn(data.file, node.asked.get());
            let end = has.end.min(range.end);
            at += append(&mut reply.data, &data.bytes, at - has.start..end - has.start);
            is_end = at < end;
        }
        if at < range.end && !is_end {
            let asked = Instant::now();
            let data = self.files.read(&self.caller, node.id, at, (range.end - at) as u32).await?;
            node.learn(data.file, asked);
            at += append(&mut reply.data, &data.bytes, 0..range.end - at);
        }
        if is_cached {
            node.note_cached(range.start, at);
        }
        // A short reply would tell the kernel that the file ends here.
        zeros(&mut reply.data, range.end.min(buffered_end).saturating_sub(at) as usize);
        Ok(reply)
    }

    pub async fn seek(self: &Rc<Self>, number: u64, offset: u64, whence: i32) -> Answer {
        if ![libc::SEEK_DATA, libc::SEEK_HOLE].contains(&whence) {
            return Err(Errno(libc::EINVAL));
        }
        let (handle, hole) = (self.settled(number).await?, whence == libc::SEEK_HOLE);
        let (node, version) = (&handle.node, handle.node.attr.get().version);
        let mut found = self.files.seek(&self.caller, node.id, offset, hole).await?;
        // What the owner calls a hole may have been changed through a mapping. Dropping such a page
        // makes the kernel write it back.
        let unsure = match found {
            Some(start) if hole => Some((start, 1)),
            Some(end) => (end > offset).then(|| (offset, end - offset)),
            None => (!hole).then_some((offset, 0)),
        };
        if let Some((start, length)) = unsure.filter(|_| handle.file.mappable_handles.get() > 0) {
            let _turn = handle.file.dropping_pages.lock().await;
            self.device.drop_pages(node.number, start, length).await;
            if node.attr.get().version != version {
                self.device.drop_pages(node.number, start, 0).await;
                found = self.files.seek(&self.caller, node.id, offset, hole).await?;
            }
        }
        Ok(Reply::default().u64s(&[found.ok_or(Errno(libc::ENXIO))?]))
    }
}
