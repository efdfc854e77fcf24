//! Looking up, making and removing names.
//!
//! A missing name is never cached, so another client's new file shows at once.

use crate::nodes::Node;
use crate::reply::{self, Answer, Errno, Reply};
use crate::request::Header;
use crate::{CACHE_LIFE, Mount};
use std::hash::BuildHasher;
use std::time::{Duration, Instant};
use varve_share::{Edit, Fault, FileKind, MAX_NAME_BYTES, New, Rename};

/// The kernel counts a name's life from when it acts on the reply, and in its own ticks.
const NAME_SLACK: Duration = Duration::from_millis(500);

impl Mount {
    /// Gives the kernel a name for a node. `asked` is when the name was known to lead there.
    pub fn name(&self, reply: Reply, directory: &Node, name: &[u8], node: &Node, asked: Instant) -> Reply {
        let hash = rustc_hash::FxBuildHasher.hash_one((directory.number, name));
        // An open sees only where a link has led, and so could not tell that the link has been replaced.
        let life = if node.attr.get().kind == FileKind::Symlink { Duration::ZERO } else { self.life(asked) };
        node.note_name(hash, Instant::now() + life + if life.is_zero() { life } else { NAME_SLACK });
        let (attr, attr_life) = self.tell(node);
        reply.entry(node.number, &attr, life, attr_life)
    }

    pub async fn look_up(&self, thread: u32, directory: &Node, name: &[u8]) -> Answer {
        if name.len() > MAX_NAME_BYTES {
            return Err(Errno(libc::ENAMETOOLONG));
        }
        let (is_retry, asked) = (self.end_retry(thread), Instant::now());
        let found = match self.files.look_up(&self.caller, directory.id, name).await {
            Err(Fault::Stale) if self.is_removed(directory) => return Err(Errno(libc::ENOENT)),
            found => found?,
        };
        directory.learn(found.directory, asked);
        let node = self.nodes.borrow_mut().enter(found.file.ok_or(Errno(libc::ENOENT))?, asked)?;
        if is_retry {
            self.retrying.borrow_mut().insert(thread, Instant::now());
        }
        Ok(self.name(Reply::default(), directory, name, &node, asked))
    }

    /// Whether the thread is walking its path again after `ESTALE`. The kernel does that only once.
    pub fn end_retry(&self, thread: u32) -> bool {
        self.retrying.borrow_mut().remove(&thread).is_some_and(|heard| heard.elapsed() < CACHE_LIFE)
    }

    /// Keeps a thread's retry alive across a request that may be slow.
    pub fn resume_retry(&self, thread: u32) {
        self.retrying.borrow_mut().entry(thread).and_modify(|heard| *heard = Instant::now());
    }

    pub async fn make(
        &self,
        header: Header,
        directory: &Node,
        name: &[u8],
        mode: u32,
        device: u32,
        target: Vec<u8>,
    ) -> Answer {
        let kind = reply::kind_of(mode).ok_or(Errno(libc::EINVAL))?;
        let edit = Edit { mode: Some(mode & 0o7777), ..Edit::default() };
        let new = New { kind, edit, target, device: reply::device_of(device), ..New::default() };
        let (caller, asked) = (self.caller_as(header.uid, header.gid), Instant::now());
        let created = self.files.create(&caller, directory.id, name, new).await?;
        directory.learn_own(created.directory, asked);
        let node = self.nodes.borrow_mut().enter(created.file, asked)?;
        Ok(self.name(Reply::default(), directory, name, &node, asked))
    }

    pub async fn link(&self, file: &Node, directory: &Node, name: &[u8]) -> Answer {
        let asked = Instant::now();
        let created = self.files.link(&self.caller, file.id, directory.id, name).await?;
        directory.learn_own(created.directory, asked);
        file.learn(created.file, asked);
        Ok(self.name(Reply::default(), directory, name, file, asked))
    }

    fn note_unlinked(&self, file: bool, directory: bool) -> Instant {
        let (now, old) = (Instant::now(), self.unlinked.get());
        self.unlinked.set([if file { now } else { old[0] }, if directory { now } else { old[1] }]);
        now
    }

    pub async fn remove(&self, directory: &Node, name: &[u8], is_directory: bool) -> Answer {
        let changed = self.files.remove(&self.caller, directory.id, name, Some(is_directory)).await?;
        directory.learn_own(changed, self.note_unlinked(!is_directory, is_directory));
        Ok(Reply::default())
    }

    pub async fn rename(
        &self,
        (from, name): (&Node, &[u8]),
        (to, to_name): (&Node, &[u8]),
        flags: u32,
    ) -> Answer {
        let how = match flags {
            0 => Rename::Replace,
            libc::RENAME_NOREPLACE => Rename::NoReplace,
            libc::RENAME_EXCHANGE => Rename::Exchange,
            _ => return Err(Errno(libc::EINVAL)),
        };
        let renamed = self.files.rename(&self.caller, (from.id, name), (to.id, to_name), how).await?;
        let now = self.note_unlinked(true, true);
        from.learn_own(renamed.from, now);
        to.learn_own(renamed.to, now);
        Ok(Reply::default())
    }
}
