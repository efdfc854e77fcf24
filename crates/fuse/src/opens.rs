//! Opening and closing files.
//!
//! Invariants: every open asks the owner, and the page cache outlives it only if nobody else has
//! changed the file. A close is sent only when no handle is left, and no open overtakes it.

use crate::Mount;
use crate::nodes::{Node, Use};
use crate::reads::Ahead;
use crate::reply::{Answer, Errno, Reply};
use crate::request::Header;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;
use varve_share::{Edit, Fault, FileId, New, ShareId};

const FOPEN_DIRECT_IO: u32 = 1 << 0;
const FOPEN_KEEP_CACHE: u32 = 1 << 1;

pub struct Handle {
    pub node: Rc<Node>,
    pub file: Rc<Use>,
    pub writes: bool,
    appends: bool,
    /// A handle that only writes goes past the page cache, which saves a copy.
    pub is_cached: bool,
    /// By its first request, the kernel has emptied the page cache for this many bypasses.
    drops: u64,
    losses: u64,
    /// The failures that a write has reported, and those that an `fsync` has.
    pub write_failures: Cell<u64>,
    pub sync_failures: Cell<u64>,
    pub has_written: Cell<bool>,
    pub ahead: RefCell<Ahead>,
}

impl Handle {
    /// The counts of its file's handles that it is among.
    fn counts(&self) -> impl Iterator<Item = &Cell<usize>> {
        let Use { cached_handles, mappable_handles, appending_handles, .. } = &*self.file;
        let depth = [self.is_cached, self.writes, self.appends].iter().take_while(|is| **is).count();
        [cached_handles, mappable_handles, appending_handles].into_iter().take(depth)
    }

    pub fn check_locks(&self) -> Answer<()> {
        (self.losses == self.file.losses.get().0).then_some(()).ok_or(Errno(libc::EIO))
    }
}

impl Mount {
    pub fn open_files(&self) -> Vec<(Rc<Node>, Rc<Use>)> {
        self.open.borrow().values().cloned().collect()
    }

    pub fn handle(&self, number: u64) -> Answer<Rc<Handle>> {
        let handle = self.handles.borrow().get(&number).cloned().ok_or(Errno(libc::EBADF))?;
        handle.node.note_dropped(handle.drops);
        Ok(handle)
    }

    /// A handle for I/O, unless its file has lost its locks.
    pub async fn usable(self: &Rc<Self>, number: u64) -> Answer<Rc<Handle>> {
        let handle = self.handle(number)?;
        if !handle.file.lockers.borrow().is_empty() {
            self.hold(handle.node.id.share).await?;
        }
        handle.check_locks().map(|()| handle)
    }

    fn begin_use(&self, node: &Rc<Node>) -> Rc<Use> {
        let file = node.in_use.borrow_mut().get_or_insert_default().clone();
        file.handles.update(|count| count + 1);
        self.open.borrow_mut().insert(node.number, (node.clone(), file.clone()));
        file
    }

    async fn end_use(&self, node: &Node, file: &Use) {
        if file.handles.get() == 1 && node.id.view == FileId::PRESENT {
            let _alone = file.opening.write().await;
            if file.handles.get() == 1 {
                match self.files.close(&self.caller, node.id, self.holder).await {
                    Ok(()) | Err(Fault::Stale | Fault::NoHolder) => {}
                    Err(fault) => tracing::warn!("cannot close inode {}: {fault}", node.id.inode),
                }
            }
        }
        file.handles.update(|count| count - 1);
        if file.handles.get() == 0 {
            node.in_use.take();
            self.open.borrow_mut().remove(&node.number);
        }
    }

    /// A close may have overtaken the renewal that listed its file.
    pub fn close_again(self: &Rc<Self>, share: ShareId, listed: Vec<u64>) {
        for inode in listed {
            let number = self.nodes.borrow_mut().number(FileId::root(share).with_inode(inode));
            if let Ok(node) = number.and_then(|number| self.node(number)) {
                let (mount, file) = (self.clone(), self.begin_use(&node));
                node.pin();
                self.spawn(Box::pin(async move {
                    mount.end_use(&node, &file).await;
                    mount.nodes.borrow_mut().forget(node.number, 1);
                }));
            }
        }
    }

    fn add_handle(&self, reply: Reply, node: &Rc<Node>, file: Rc<Use>, flags: i32, ahead: Ahead) -> Reply {
        let is_cached = self.options.caches && flags & libc::O_ACCMODE != libc::O_WRONLY;
        let (failures, number) = (file.failures.get().0, self.new_handle());
        let keeps = !node.has_old_pages();
        let open_flags =
            if is_cached { 0 } else { FOPEN_DIRECT_IO } | if keeps { FOPEN_KEEP_CACHE } else { 0 };
        let handle = Handle {
            node: node.clone(),
            writes: flags & libc::O_ACCMODE != libc::O_RDONLY,
            appends: flags & libc::O_APPEND != 0,
            is_cached,
            drops: if is_cached && !keeps { node.bypasses.get() } else { 0 },
            losses: file.losses.get().0,
            write_failures: failures.into(),
            sync_failures: failures.into(),
            has_written: false.into(),
            ahead: ahead.into(),
            file,
        };
        handle.counts().for_each(|count| count.update(|count| count + 1));
        self.handles.borrow_mut().insert(number, handle.into());
        reply.opened(number, open_flags)
    }

    /// If the name that has led here may be out of date, `ESTALE` makes the kernel look it up again.
    /// That also gives it the file's new size and permissions.
    pub fn check_name(&self, thread: u32, is_retry: bool, node: &Node) -> Answer<()> {
        if node.has_doubtful_name() && !is_retry && thread != 0 {
            return Err(Errno(libc::ESTALE));
        }
        if node.is_untold.take() {
            self.device.drop_attrs(node.number);
        }
        Ok(())
    }

    pub async fn open(self: &Rc<Self>, thread: u32, node: &Rc<Node>, flags: i32) -> Answer {
        let (is_retry, is_present) = (self.end_retry(thread), node.id.view == FileId::PRESENT);
        if !is_present && flags & libc::O_ACCMODE != libc::O_RDONLY {
            return Err(Errno(libc::EROFS));
        }
        let (file, ahead) = (self.begin_use(node), self.first_ahead(node, flags));
        let opened = async {
            if is_present {
                let (_shared, asked) = (file.opening.read().await, Instant::now());
                let open = async || self.files.open(&self.caller, node.id, self.holder).await;
                let attr = self.as_holder(node.id.share, open).await?;
                node.learn(attr, asked);
                node.judge();
            } else {
                self.ask(node).await?;
            }
            self.check_name(thread, is_retry, node)
        };
        match opened.await {
            Ok(()) => Ok(self.add_handle(Reply::default(), node, file, flags, ahead)),
            Err(errno) => {
                self.end_use(node, &file).await;
                Err(errno)
            }
        }
    }

    pub async fn create(
        self: &Rc<Self>,
        header: Header,
        directory: &Node,
        name: &[u8],
        mode: u32,
        flags: i32,
    ) -> Answer {
        let edit = Edit { mode: Some(mode & 0o7777), ..Edit::default() };
        let new = New { edit, open: Some(self.holder), ..New::default() };
        let (caller, asked) = (self.caller_as(header.uid, header.gid), Instant::now());
        let create = async || self.files.create(&caller, directory.id, name, new.clone()).await;
        let created = match self.as_holder(directory.id.share, create).await {
            // Another client was first. The kernel must check that file's permissions, so it starts again.
            Err(Fault::Exists) if flags & libc::O_EXCL == 0 => return Err(Errno(libc::ESTALE)),
            created => created?,
        };
        directory.learn_own(created.directory, asked);
        let node = self.nodes.borrow_mut().enter(created.file, asked)?;
        let reply = self.name(Reply::default(), directory, name, &node, asked);
        Ok(self.add_handle(reply, &node, self.begin_use(&node), flags, Ahead::default()))
    }

    /// At each `close` of a descriptor. A failure stays to be reported again, because the first to
    /// close may be a child that has only inherited the descriptor.
    pub async fn flush(self: &Rc<Self>, number: u64, owner: u64) -> Answer {
        let handle = self.handle(number)?;
        if handle.writes {
            self.settle(&handle.node, &handle.file).await;
        }
        self.unlock_all(&handle, &|locker, _| locker == (owner, false)).await;
        match handle.file.failures.get() {
            (count, errno) if handle.writes && count > handle.sync_failures.get() => Err(Errno(errno)),
            _ => Ok(Reply::default()),
        }
    }

    /// No program waits for it. The kernel keeps the node until it is answered.
    pub async fn release(self: &Rc<Self>, number: u64) -> Answer {
        let handle = self.handle(number)?;
        self.handles.borrow_mut().remove(&number);
        handle.counts().for_each(|count| count.update(|count| count - 1));
        self.unlock_all(&handle, &|_, through| through == number).await;
        if handle.writes {
            self.settle(&handle.node, &handle.file).await;
        }
        self.end_use(&handle.node, &handle.file).await;
        Ok(Reply::default())
    }

    /// When it returns, the kernel has nothing from before the changes that are known of.
    pub async fn drop_old_pages(&self, node: &Node, file: &Use) {
        let _turn = file.dropping_pages.lock().await;
        let (bypasses, is_untold) = (node.bypasses.get(), node.is_untold.take());
        if node.has_old_pages() {
            self.device.drop_pages(node.number, 0, 0).await;
            node.note_dropped(bypasses);
        } else if is_untold {
            self.device.drop_attrs(node.number);
        }
    }

    pub fn drop_old_pages_soon(self: &Rc<Self>, node: &Rc<Node>, file: &Rc<Use>) {
        let (mount, node, file) = (self.clone(), node.clone(), file.clone());
        self.spawn(Box::pin(async move { mount.drop_old_pages(&node, &file).await }));
    }
}
