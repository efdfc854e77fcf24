//! Attributes, extended attributes and free space.
//!
//! Invariant: the kernel never caches the attributes of a file with buffered writes, whose times are
//! still to change.

use crate::Mount;
use crate::nodes::Node;
use crate::reply::{Answer, BLOCK_BYTES, Errno, Reply};
use std::rc::Rc;
use std::time::{Duration, Instant};
use varve_share::{Attr, Edit, Fault, FileKind, MAX_NAME_BYTES, Outcome, ROOT, XattrMode, is_users_xattr};

/// What a write, a truncation or a change of owner takes from a mode.
pub fn privileges(attr: &Attr) -> u32 {
    let group = if attr.mode & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 };
    if attr.kind == FileKind::Directory { 0 } else { attr.mode & (libc::S_ISUID | group) }
}

fn sized(value: &[u8], room_bytes: u32) -> Answer {
    match room_bytes as usize {
        0 => Ok(Reply::length(value.len() as u32)),
        room if room < value.len() => Err(Errno(libc::ERANGE)),
        _ => Ok(Reply::default().bytes(value)),
    }
}

/// An access control list would be stored, but not obeyed.
fn check_namespace(name: &[u8]) -> Answer<()> {
    is_users_xattr(name).then_some(()).ok_or(Errno(libc::EOPNOTSUPP))
}

impl Mount {
    /// The attributes for a reply, and how long the kernel may keep them.
    pub fn tell(&self, node: &Node) -> (Attr, Duration) {
        node.is_untold.set(false);
        let life = if node.is_dirty() { Duration::ZERO } else { self.life(node.asked.get()) };
        (Attr { size_bytes: node.size_bytes(), ..node.attr.get() }, life)
    }

    fn may_be_unlinked(&self, node: &Node) -> bool {
        node.asked.get() < self.unlinked.get()[usize::from(node.attr.get().kind == FileKind::Directory)]
    }

    /// For a node that the owner no longer has: whether a descriptor or a working directory has led
    /// to it. Otherwise a cached name has, and `ESTALE` makes the kernel look that up again.
    pub fn is_removed(&self, node: &Node) -> bool {
        node.id.inode != ROOT
            && node.in_use().is_none()
            && (!node.may_be_named() || self.may_be_unlinked(node))
    }

    pub async fn ask(&self, node: &Node) -> Outcome<()> {
        let asked = Instant::now();
        node.learn(self.files.stat(&self.caller, node.id).await?, asked);
        Ok(())
    }

    async fn refresh(&self, node: &Node) -> Outcome<()> {
        if self.life(node.asked.get()).is_zero() || self.may_be_unlinked(node) {
            self.ask(node).await?;
        }
        Ok(())
    }

    pub async fn stat(self: &Rc<Self>, thread: u32, node: &Rc<Node>, only_size: bool) -> Answer {
        if !only_size {
            self.settle_node(node).await;
        }
        let outcome = self.refresh(node).await;
        self.resume_retry(thread);
        if outcome == Err(Fault::Stale) && self.is_removed(node) {
            return Ok(Reply::stat(node.number, &Attr { links: 0, ..node.attr.get() }, Duration::ZERO));
        }
        outcome?;
        let (attr, life) = self.tell(node);
        Ok(Reply::stat(node.number, &attr, life))
    }

    pub async fn edit(
        self: &Rc<Self>,
        uid: u32,
        node: &Rc<Node>,
        mut edit: Edit,
        handle: Option<u64>,
        drops_privileges: bool,
    ) -> Answer {
        self.settle_node(node).await;
        if drops_privileges && edit.mode.is_none() && privileges(&node.attr.get()) != 0 {
            self.ask(node).await?;
            edit.mode = Some(node.attr.get().mode & !privileges(&node.attr.get()));
        }
        let (caller, asked) = (self.changer(node, uid).await?, Instant::now());
        if let (Some(_), Some(handle)) = (edit.size_bytes, handle) {
            self.handle(handle)?.check_locks()?;
        }
        node.learn_own(self.files.edit(&caller, node.id, edit).await?, asked);
        let (attr, life) = self.tell(node);
        Ok(Reply::stat(node.number, &attr, life))
    }

    pub async fn space(&self, node: &Node) -> Answer {
        let space = self.files.space(&self.caller, node.id).await?;
        let (used, free) = (space.used_bytes.div_ceil(BLOCK_BYTES), space.free_bytes / BLOCK_BYTES);
        Ok(Reply::default()
            .u64s(&[used + free, free, free, space.files.saturating_add(space.free_files), space.free_files])
            .u32s(&[BLOCK_BYTES as u32, MAX_NAME_BYTES as u32, BLOCK_BYTES as u32])
            .u32s(&[0; 7]))
    }

    async fn has_xattrs(&self, node: &Node) -> Outcome<bool> {
        if self.life(node.asked.get()).is_zero() {
            self.ask(node).await?;
        }
        Ok(node.attr.get().has_xattrs)
    }

    pub async fn get_xattr(&self, node: &Node, name: &[u8], room_bytes: u32) -> Answer {
        check_namespace(name)?;
        if self.options.caches && !self.has_xattrs(node).await? {
            return Err(Errno(libc::ENODATA));
        }
        sized(&self.files.get_xattr(&self.caller, node.id, name).await?, room_bytes)
    }

    pub async fn list_xattrs(&self, uid: u32, node: &Node, room_bytes: u32) -> Answer {
        let mut list = Vec::new();
        if !self.options.caches || self.has_xattrs(node).await? {
            for name in self.files.list_xattrs(&self.caller, node.id).await? {
                if is_users_xattr(&name) && (uid == 0 || !name.starts_with(b"trusted.")) {
                    list.extend(name.into_iter().chain([0]));
                }
            }
        }
        sized(&list, room_bytes)
    }

    pub async fn set_xattr(&self, node: &Node, name: &[u8], value: Option<Vec<u8>>, flags: i32) -> Answer {
        check_namespace(name)?;
        let mode = match flags {
            0 => XattrMode::Any,
            libc::XATTR_CREATE => XattrMode::Create,
            libc::XATTR_REPLACE => XattrMode::Replace,
            _ => return Err(Errno(libc::EINVAL)),
        };
        let asked = Instant::now();
        match self.files.set_xattr(&self.caller, node.id, name, value, mode).await {
            Err(Fault::TooLarge) => return Err(Errno(libc::ENOSPC)),
            changed => node.learn_own(changed?, asked),
        }
        Ok(Reply::default())
    }
}
