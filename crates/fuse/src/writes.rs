//! Changing files' contents.
//!
//! Invariant: whatever depends on earlier writes waits until they are durable or have failed. A failure
//! is reported through every handle that was open for writing at the time.

use crate::Mount;
use crate::attrs::privileges;
use crate::buffer::Piece;
use crate::nodes::{Node, Use};
use crate::opens::Handle;
use crate::reply::{Answer, BLOCK_BYTES, Errno, Reply};
use crate::request::Transfer;
use bytes::Bytes;
use std::rc::Rc;
use std::time::Instant;
use varve_share::{Changed, MAX_FILE_BYTES};

/// Of all files. Beyond it, each write waits until it is durable.
const BUDGET_BYTES: u64 = 64 << 20;
/// Of one `copy_file_range`.
const COPY_BYTES: u64 = 1 << 30;
const FROM_PAGE_CACHE: u32 = 1 << 0;
const DROPS_PRIVILEGES: u32 = 1 << 2;
/// The owner clears set-id bits for any writer but root.
const NOBODY: u32 = 65534;

impl Mount {
    pub async fn write(self: &Rc<Self>, uid: u32, part: Transfer, data: Bytes) -> Answer {
        let handle = self.usable(part.handle).await?;
        let Handle { node, file, .. } = &*handle;
        let (failures, errno) = file.failures.get();
        let is_write_back = part.kind & FROM_PAGE_CACHE != 0;
        if !is_write_back && handle.write_failures.replace(failures) < failures {
            return Err(Errno(errno));
        }
        if !handle.is_cached && !handle.has_written.replace(true) && node.attr.get().has_xattrs {
            // On the way through the page cache the kernel does this.
            match Box::pin(self.set_xattr(node, b"security.capability", None, 0)).await {
                Ok(_) | Err(Errno(libc::ENODATA)) => {}
                Err(errno) => return Err(errno),
            }
        }
        let appends = part.flags & libc::O_APPEND != 0 && file.end_has_moved.get();
        let offset = if appends { node.size_bytes() } else { part.offset };
        if offset + u64::from(part.length) > MAX_FILE_BYTES {
            return Err(Errno(libc::EFBIG));
        }
        let drops = part.kind & DROPS_PRIVILEGES != 0 || (uid != 0 && !is_write_back);
        let changes_mode = drops && privileges(&node.attr.get()) != 0;
        file.drops_privileges.update(|earlier| earlier || drops);

        let before_bytes = file.buffer.borrow().bytes();
        file.buffer.borrow_mut().write(offset, data);
        self.buffered_bytes.update(|all| all + file.buffer.borrow().bytes() - before_bytes);
        self.send_ready(node, file);

        let end = offset + u64::from(part.length);
        if offset != part.offset {
            // The kernel has the data at the wrong place, on pages that it keeps locked until the reply.
            node.distrust();
            if file.dropping_pages.try_lock().is_ok() {
                self.drop_old_pages_soon(node, file);
            }
        }
        if handle.is_cached {
            node.note_cached(offset, end - end % BLOCK_BYTES);
        } else if file.cached_handles.get() == 0 {
            node.bypass_pages();
        } else {
            self.device.drop_pages(node.number, offset, part.length.into()).await;
        }
        let must_wait = is_write_back || changes_mode || part.flags & (libc::O_DSYNC | libc::O_DIRECT) != 0;
        if must_wait || !self.options.caches || self.buffered_bytes.get() > BUDGET_BYTES {
            self.settle(node, file).await;
            let (now_failed, errno) = file.failures.get();
            if now_failed > failures {
                handle.write_failures.set(now_failed);
                return Err(Errno(errno));
            }
        }
        if changes_mode {
            self.device.drop_attrs(node.number);
        }
        while file.buffer.borrow().is_full() {
            file.piece_done.notified().await;
        }
        Ok(Reply::length(part.length))
    }

    fn send_ready(self: &Rc<Self>, node: &Rc<Node>, file: &Rc<Use>) {
        for piece in file.buffer.borrow_mut().take_ready() {
            self.spawn(Box::pin(self.clone().send(node.clone(), file.clone(), piece)));
        }
    }

    /// Returns the number of the last piece.
    pub fn send_all(self: &Rc<Self>, node: &Rc<Node>, file: &Rc<Use>) -> u64 {
        let last = file.buffer.borrow_mut().seal();
        self.send_ready(node, file);
        last
    }

    async fn store(self: &Rc<Self>, node: &Node, file: &Use, piece: Piece) -> Answer<Changed> {
        let caller = self.changer(node, if file.drops_privileges.get() { NOBODY } else { 0 }).await?;
        if piece.number <= file.losses.get().1 {
            return Err(Errno(libc::EIO));
        }
        Ok(self.files.write(&caller, node.id, piece.offset, piece.data).await?)
    }

    async fn send(self: Rc<Self>, node: Rc<Node>, file: Rc<Use>, piece: Piece) {
        let (number, bytes, asked) = (piece.number, piece.data.len() as u64, Instant::now());
        let outcome = self.store(&node, &file, piece).await;
        file.buffer.borrow_mut().finish(number);
        self.buffered_bytes.update(|all| all - bytes);
        file.drops_privileges.update(|drops| drops && node.is_dirty());
        match outcome {
            Ok(changed) => node.learn_own(changed, asked),
            Err(Errno(errno)) => {
                let cause = std::io::Error::from_raw_os_error(errno);
                tracing::warn!("a write of {bytes} bytes to inode {} has failed: {cause}", node.id.inode);
                file.failures.update(|(count, _)| (count + 1, errno));
                node.learn(node.attr.get(), node.asked.get());
                node.distrust();
            }
        }
        self.send_ready(&node, &file);
        file.piece_done.notify_waiters();
    }

    /// Waits for the writes so far, but not for later ones.
    pub async fn settle(self: &Rc<Self>, node: &Rc<Node>, file: &Rc<Use>) {
        let last = self.send_all(node, file);
        while !file.buffer.borrow().is_done_through(last) {
            file.piece_done.notified().await;
        }
    }

    pub async fn settle_node(self: &Rc<Self>, node: &Rc<Node>) {
        if let Some(file) = node.in_use() {
            self.settle(node, &file).await;
        }
    }

    /// Returns for how many files that has failed.
    pub async fn settle_all(self: &Rc<Self>) -> usize {
        let settle = async |(node, file): (Rc<Node>, Rc<Use>)| {
            let before = file.failures.get();
            self.settle(&node, &file).await;
            drop(file.dropping_pages.lock().await);
            usize::from(file.failures.get() != before)
        };
        futures_util::future::join_all(self.open_files().into_iter().map(settle)).await.into_iter().sum()
    }

    /// A usable handle whose file has no earlier writes left.
    pub async fn settled(self: &Rc<Self>, number: u64) -> Answer<Rc<Handle>> {
        self.settle_node(&self.handle(number)?.node).await;
        self.usable(number).await
    }

    pub async fn sync(self: &Rc<Self>, number: u64) -> Answer {
        let handle = self.settled(number).await?;
        let (failures, errno) = handle.file.failures.get();
        handle.write_failures.set(failures);
        if handle.sync_failures.replace(failures) < failures {
            Err(Errno(errno))
        } else {
            Ok(Reply::default())
        }
    }

    pub async fn allocate(self: &Rc<Self>, uid: u32, number: u64, range: (u64, u64), mode: i32) -> Answer {
        let zero = match mode & !libc::FALLOC_FL_KEEP_SIZE {
            0 => false,
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => true,
            _ => return Err(Errno(libc::EOPNOTSUPP)),
        };
        let (handle, grow) = (self.settled(number).await?, mode & libc::FALLOC_FL_KEEP_SIZE == 0);
        let (caller, asked) = (self.changer(&handle.node, uid).await?, Instant::now());
        handle.check_locks()?;
        handle.node.learn_own(self.files.allocate(&caller, handle.node.id, range, zero, grow).await?, asked);
        Ok(Reply::default())
    }

    /// Each end is a handle and an offset.
    pub async fn copy(self: &Rc<Self>, uid: u32, from: (u64, u64), to: (u64, u64), length: u64) -> Answer {
        let (source, target) = (self.settled(from.0).await?, self.settled(to.0).await?);
        let (caller, length, mut done) = (self.changer(&target.node, uid).await?, length.min(COPY_BYTES), 0);
        target.check_locks()?;
        while done < length {
            let (from, to) = ((source.node.id, from.1 + done), (target.node.id, to.1 + done));
            let asked = Instant::now();
            let (changed, bytes) = match self.files.copy(&caller, from, to, length - done).await {
                Err(fault) if done > 0 && !fault.may_pass() => break,
                copied => copied?,
            };
            target.node.learn_own(changed, asked);
            if bytes == 0 {
                break;
            }
            done += bytes;
        }
        Ok(Reply::length(done as u32))
    }
}
