//! Taking requests from the kernel, and handing each to its part.
//!
//! Invariant: a request runs up to its first wait before the next is read. So requests take their
//! places in queues in the kernel's order, and an interrupt finds the request that it names.

use crate::device::Device;
use crate::reply::{Answer, Errno, Reply};
use crate::request::{self, Header, Operation};
use crate::{CACHE_LIFE, Mount};
use bytes::Bytes;
use futures_util::FutureExt;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};
use varve_io::{LocalFuture, Result, error, fail};
use varve_share::MAX_IO_BYTES;

const MAJOR: u32 = 7;
const MINOR: u32 = 33;
/// Linux 5.4's.
const OLDEST_MINOR: u32 = 31;

const ASYNC_READ: u32 = 1 << 0;
const POSIX_LOCKS: u32 = 1 << 1;
const BIG_WRITES: u32 = 1 << 5;
const FLOCK_LOCKS: u32 = 1 << 10;
const DO_READDIRPLUS: u32 = 1 << 13;
const READDIRPLUS_AUTO: u32 = 1 << 14;
const ASYNC_DIO: u32 = 1 << 15;
const PARALLEL_DIROPS: u32 = 1 << 18;
const MAX_PAGES: u32 = 1 << 22;
const CACHE_SYMLINKS: u32 = 1 << 23;
/// From Linux 5.11. Before, the kernel asks for a file's capabilities at each write.
const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
const WANTED: u32 = (ASYNC_READ | ASYNC_DIO | BIG_WRITES | MAX_PAGES | HANDLE_KILLPRIV_V2)
    | (POSIX_LOCKS | FLOCK_LOCKS | DO_READDIRPLUS | READDIRPLUS_AUTO | PARALLEL_DIROPS | CACHE_SYMLINKS);

/// Of reads ahead, write-backs, closes and asynchronous direct I/O.
const MOST_BACKGROUND: u16 = 64;
const POLL_TIME: Duration = Duration::from_micros(40);
const MOST_SKIPPED_POLLS: u32 = 63;
/// Then the connection to the nodes gets a turn.
const MOST_IN_A_ROW: u32 = 32;

/// A program's next request often follows a reply sooner than this thread could sleep and wake. Where
/// it does not, as when the program waits for this very core, polling becomes rare.
#[derive(Default)]
struct Poller {
    pause: u32,
    skipped: u32,
}

impl Poller {
    fn poll(&mut self, device: &Device) -> Option<io::Result<Bytes>> {
        if self.skipped < self.pause {
            self.skipped += 1;
            return None;
        }
        let (began, mut has_waited) = (Instant::now(), false);
        while began.elapsed() < POLL_TIME {
            match device.receive() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => has_waited = true,
                message => {
                    self.pause = if has_waited { 0 } else { self.pause };
                    return Some(message);
                }
            }
        }
        *self = Self { pause: MOST_SKIPPED_POLLS.min(2 * self.pause + 1), skipped: 0 };
        None
    }
}

impl Mount {
    pub async fn greet(&self) -> Result<()> {
        let message = self.device.next().await;
        let message = message.map_err(|error| error!(Unavailable, "cannot read /dev/fuse: {error}"))?;
        let first = request::header(&message)
            .and_then(|header| Some((header.unique, request::operation(header.opcode, 0, &message)?)));
        let Some((unique, Operation::Init { major: MAJOR, minor: OLDEST_MINOR.., read_ahead_bytes, flags })) =
            first
        else {
            fail!(Invalid, "this kernel's FUSE is too old; a mount needs Linux 5.10 or later");
        };
        // SAFETY: it only reads a constant of the system.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u32;
        let nanosecond = 1;
        let reply = Reply::default()
            .u32s(&[MAJOR, MINOR, read_ahead_bytes, flags & WANTED])
            .bytes(&MOST_BACKGROUND.to_ne_bytes())
            .bytes(&(MOST_BACKGROUND * 3 / 4).to_ne_bytes())
            .u32s(&[MAX_IO_BYTES, nanosecond])
            .bytes(&((MAX_IO_BYTES / page_bytes) as u16).to_ne_bytes())
            .bytes(&[0; 34]);
        self.device.reply(unique, Ok(reply));
        Ok(())
    }

    /// Until it is unmounted.
    pub async fn serve(self: Rc<Self>) -> io::Result<()> {
        let (mut in_a_row, mut poller) = (0, Poller::default());
        loop {
            in_a_row += 1;
            if self.tasks.get() > 0 || in_a_row > MOST_IN_A_ROW {
                in_a_row = 0;
                tokio::task::yield_now().await;
            }
            let polled = if self.tasks.get() == 0 { poller.poll(&self.device) } else { None };
            let message = match polled {
                Some(message) => message,
                None => self.device.next().await,
            };
            match message {
                Ok(message) => self.take(message),
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(()),
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ENOENT)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn take(self: &Rc<Self>, message: Bytes) {
        let Some(header) = request::header(&message) else {
            return tracing::error!("the kernel has sent a request without a valid header");
        };
        tracing::trace!("request {} for node {}", header.opcode, header.node);
        match request::operation(header.opcode, header.node, &message) {
            None => self.device.reply(header.unique, Err(Errno(libc::EINVAL))),
            Some(Operation::Forget(all)) => {
                all.into_iter().for_each(|(node, look_ups)| self.nodes.borrow_mut().forget(node, look_ups))
            }
            Some(Operation::Interrupt { unique }) => {
                self.waiting.borrow_mut().entry(unique).and_modify(|is_interrupted| *is_interrupted = true);
            }
            Some(_) if self.is_stopping.get() => self.device.reply(header.unique, Err(Errno(libc::ENOTCONN))),
            Some(operation) => {
                let mount = self.clone();
                let opens = matches!(
                    operation,
                    Operation::Open { .. } | Operation::Create { .. } | Operation::OpenDirectory
                );
                let mut task: LocalFuture<()> = Box::pin(async move {
                    let answer = mount.answer(header, operation).await;
                    if opens && matches!(answer, Err(Errno(libc::ESTALE))) {
                        mount.retrying.borrow_mut().insert(header.thread, Instant::now());
                    }
                    mount.device.reply(header.unique, answer);
                });
                if (&mut task).now_or_never().is_none() {
                    self.spawn(task);
                }
            }
        }
    }

    async fn answer(self: &Rc<Self>, header: Header, operation: Operation) -> Answer {
        use Operation::*;
        // The others are boxed, so that the future of a small write stays small.
        match operation {
            Write(part, data) => self.write(header.uid, part, data).await,
            Init { .. } | Forget(_) | Interrupt { .. } | Unknown => Err(Errno(libc::ENOSYS)),
            Control => Err(Errno(libc::ENOTTY)),
            operation => Box::pin(self.answer_other(header, operation)).await,
        }
    }

    async fn answer_other(self: &Rc<Self>, header: Header, operation: Operation) -> Answer {
        use Operation::*;
        let node = &self.node(header.node)?;
        match operation {
            LookUp { name } => self.look_up(header.thread, node, &name).await,
            Stat { only_size } => self.stat(header.thread, node, only_size).await,
            Edit { edit, handle, drops_privileges } => {
                self.edit(header.uid, node, edit, handle, drops_privileges).await
            }
            ReadLink => Ok(Reply::default().bytes(&self.files.read_link(&self.caller, node.id).await?)),
            Make { name, mode, device, target } => self.make(header, node, &name, mode, device, target).await,
            Create { name, mode, flags } => self.create(header, node, &name, mode, flags).await,
            Link { node: file, name } => self.link(&*self.node(file)?, node, &name).await,
            Remove { name, is_directory } => self.remove(node, &name, is_directory).await,
            Rename { name, to, to_name, flags } => {
                self.rename((node, &name), (&*self.node(to)?, &to_name), flags).await
            }
            Open { flags } => self.open(header.thread, node, flags).await,
            Read(part) => self.read(part).await,
            Flush { handle, owner } => self.flush(handle, owner).await,
            Sync { handle } => self.sync(handle).await,
            Release { handle } => self.release(handle).await,
            OpenDirectory => self.open_directory(header.thread, node).await,
            List { part, with_attrs } => self.list(node, part, with_attrs).await,
            ReleaseDirectory { handle } => {
                self.listings.borrow_mut().remove(&handle);
                Ok(Reply::default())
            }
            Space => self.space(node).await,
            GetXattr { name, room_bytes } => self.get_xattr(node, &name, room_bytes).await,
            ListXattrs { room_bytes } => self.list_xattrs(header.uid, node, room_bytes).await,
            SetXattr { name, value, flags } => self.set_xattr(node, &name, value, flags).await,
            TestLock(range) => self.test_lock(node, range).await,
            Lock { range, wait } => self.lock(header.unique, range, wait).await,
            Allocate { handle, offset, length, mode } => {
                self.allocate(header.uid, handle, (offset, length), mode).await
            }
            Seek { handle, offset, whence } => self.seek(handle, offset, whence).await,
            Copy { from, to, length } => self.copy(header.uid, from, to, length).await,
            Write(..) | Init { .. } | Forget(_) | Interrupt { .. } | Unknown | Control => {
                unreachable!("the caller has answered it")
            }
        }
    }

    /// Sends writes that have waited, and drops caches that are old or idle.
    pub async fn tend(self: Rc<Self>) {
        loop {
            tokio::time::sleep(CACHE_LIFE).await;
            self.retrying.borrow_mut().retain(|_, heard| heard.elapsed() < 180 * CACHE_LIFE);
            self.handles.borrow().values().for_each(|handle| handle.ahead.borrow_mut().age());
            for (node, file) in self.open_files() {
                self.send_all(&node, &file);
                if node.has_old_pages()
                    && file.cached_handles.get() > 0
                    && file.dropping_pages.try_lock().is_ok()
                {
                    self.drop_old_pages_soon(&node, &file);
                }
            }
        }
    }
}
