//! The files that the kernel knows, and what it may have cached of each. No I/O.
//!
//! Invariant: each rise of a file's version is either one of this mount's changes, or counts as
//! another's. Where that is in doubt it counts as another's, which costs only the caches.

use crate::buffer::Buffer;
use crate::reply::{Answer, Errno};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;
use tokio::sync::{Mutex, Notify, RwLock};
use varve_share::{Attr, Changed, FileId, ROOT, ShareId};

const INODE_BITS: u32 = 40;
/// Beyond this many, the views that the kernel has forgotten are dropped, and get new numbers.
const KEPT_VIEWS: usize = 1 << 16;

/// The names under which the kernel may have cached a file.
#[derive(Default)]
struct Names {
    /// A hash of the latest, and its directory.
    latest: u64,
    latest_until: Option<Instant>,
    others_until: Option<Instant>,
    /// One of them was given before another client's change, and may lead elsewhere by now.
    doubted_until: Option<Instant>,
}

/// It lasts while the file is open.
#[derive(Default)]
pub struct Use {
    /// Also those that are being opened.
    pub handles: Cell<usize>,
    /// Those that go through the page cache.
    pub cached_handles: Cell<usize>,
    /// Those of them that write.
    pub mappable_handles: Cell<usize>,
    /// Those of these that append.
    pub appending_handles: Cell<usize>,
    /// Opens share it, and a close takes it alone.
    pub opening: RwLock<()>,
    /// Another client has changed the size, so the kernel may not know where the end is.
    pub end_has_moved: Cell<bool>,

    pub buffer: RefCell<Buffer>,
    pub piece_done: Notify,
    /// Something in the buffer was written without the right to keep set-id bits.
    pub drops_privileges: Cell<bool>,
    /// How many pieces have failed, and why the last did.
    pub failures: Cell<(u64, i32)>,

    /// For each lock owner, and whether it uses `flock`: the handle through which it last locked.
    pub lockers: RefCell<FxHashMap<(u64, bool), u64>>,
    /// Keeps a new lock behind the unlocking for an earlier close.
    pub unlocking: Mutex<()>,
    /// How often the locks have been lost, and the last piece that was written under them.
    pub losses: Cell<(u64, u64)>,
    pub dropping_pages: Mutex<()>,
}

pub struct Node {
    /// Its node id, and its inode number.
    pub number: u64,
    pub id: FileId,
    /// The newest that the owner has given.
    pub attr: Cell<Attr>,
    /// When the request left that last confirmed it.
    pub asked: Cell<Instant>,
    look_ups: Cell<u64>,
    /// The version that was last judged, and how far this mount's changes have raised it since.
    versions: Cell<(u64, u64)>,
    names: RefCell<Names>,
    /// The kernel has not been told of another client's change.
    pub is_untold: Cell<bool>,
    /// Counts the changes that went past the page cache, and those of them that it has been emptied for.
    pub bypasses: Cell<u64>,
    pub dropped_for: Cell<u64>,
    /// How much of its start is probably in the page cache.
    pub cached_bytes: Cell<u64>,
    pub in_use: RefCell<Option<Rc<Use>>>,
}

impl Node {
    pub fn in_use(&self) -> Option<Rc<Use>> {
        self.in_use.borrow().clone()
    }

    pub fn is_dirty(&self) -> bool {
        self.in_use().is_some_and(|file| file.buffer.borrow().bytes() > 0)
    }

    /// With the buffered writes.
    pub fn size_bytes(&self) -> u64 {
        self.attr.get().size_bytes.max(self.in_use().map_or(0, |file| file.buffer.borrow().end()))
    }

    pub fn has_old_pages(&self) -> bool {
        self.dropped_for.get() < self.bypasses.get()
    }

    pub fn bypass_pages(&self) {
        self.bypasses.update(|count| count + 1);
        self.cached_bytes.set(0);
    }

    pub fn note_cached(&self, start: u64, end: u64) {
        self.cached_bytes.update(|bytes| if start <= bytes { bytes.max(end) } else { bytes });
    }

    pub fn note_dropped(&self, bypasses: u64) {
        self.dropped_for.update(|count| count.max(bypasses));
    }

    pub fn learn(&self, attr: Attr, asked: Instant) {
        if attr.version >= self.attr.get().version {
            self.attr.set(attr);
            self.asked.update(|known| known.max(asked));
        }
        // The answers to writes come in any order, so they are judged together.
        if !self.in_use().is_some_and(|file| file.buffer.borrow().has_sent()) {
            self.judge();
            self.versions.set((self.attr.get().version, 0));
        }
    }

    pub fn learn_own(&self, Changed { before, after }: Changed, asked: Instant) {
        let (judged, own) = self.versions.get();
        if let Some(before) = before.filter(|before| before.version >= judged) {
            self.versions.set((judged, own + after.version.saturating_sub(before.version)));
        }
        self.learn(after, asked);
    }

    /// A write of this mount's that is still unanswered may pass for another's change.
    pub fn judge(&self) {
        let (judged, own) = self.versions.get();
        if self.attr.get().version > judged + own {
            self.distrust();
        }
    }

    /// Whatever the kernel has cached may be wrong.
    pub fn distrust(&self) {
        self.bypass_pages();
        self.is_untold.set(true);
        let names = &mut *self.names.borrow_mut();
        names.doubted_until = names.latest_until;
        if let Some(file) = self.in_use() {
            file.end_has_moved.set(true);
        }
    }

    /// Keeps it in the table until [`Nodes::forget`].
    pub fn pin(&self) {
        self.look_ups.update(|count| count + 1);
    }

    /// The kernel is given a name for it, and will have dropped that by `until`.
    pub fn note_name(&self, hash: u64, until: Instant) {
        self.pin();
        let names = &mut *self.names.borrow_mut();
        if std::mem::replace(&mut names.latest, hash) != hash {
            names.others_until = names.latest_until;
        }
        names.latest_until = names.latest_until.max(Some(until));
        names.doubted_until = names.doubted_until.min(names.others_until);
    }

    pub fn may_be_named(&self) -> bool {
        self.names.borrow().latest_until > Some(Instant::now())
    }

    pub fn has_doubtful_name(&self) -> bool {
        self.names.borrow().doubted_until > Some(Instant::now())
    }
}

pub struct Nodes {
    all: FxHashMap<u64, Rc<Node>>,
    /// What goes above the inode in a node's number.
    views: FxHashMap<(ShareId, u64), u64>,
    next_view: u64,
    purge_at: usize,
}

impl Nodes {
    pub fn new(root: Attr) -> Self {
        let mut nodes =
            Self { all: Default::default(), views: Default::default(), next_view: 0, purge_at: KEPT_VIEWS };
        assert_eq!(nodes.enter(root, Instant::now()).map(|node| node.number), Ok(ROOT));
        nodes
    }

    pub fn get(&self, number: u64) -> Answer<Rc<Node>> {
        self.all.get(&number).cloned().ok_or(Errno(libc::ESTALE))
    }

    pub fn number(&mut self, id: FileId) -> Answer<u64> {
        if let Some(view) = self.views.get(&(id.share, id.view)) {
            return Ok(view << INODE_BITS | id.inode);
        }
        if self.views.len() >= self.purge_at {
            let used: FxHashSet<_> = self.all.keys().map(|number| number >> INODE_BITS).collect();
            self.views.retain(|_, view| used.contains(view));
            self.purge_at = self.views.len() + KEPT_VIEWS;
        }
        if self.next_view >> (u64::BITS - INODE_BITS) != 0 {
            return Err(Errno(libc::EOVERFLOW));
        }
        self.views.insert((id.share, id.view), self.next_view);
        self.next_view += 1;
        self.number(id)
    }

    /// The caller gives the kernel a name for it before it waits for anything.
    pub fn enter(&mut self, attr: Attr, asked: Instant) -> Answer<Rc<Node>> {
        let number = self.number(attr.id)?;
        let node = self.all.entry(number).or_insert_with(|| {
            Rc::new(Node {
                number,
                id: attr.id,
                attr: attr.into(),
                asked: asked.into(),
                look_ups: 0.into(),
                versions: (attr.version, 0).into(),
                names: Default::default(),
                is_untold: false.into(),
                bypasses: 0.into(),
                dropped_for: 0.into(),
                cached_bytes: 0.into(),
                in_use: None.into(),
            })
        });
        node.learn(attr, asked);
        Ok(node.clone())
    }

    pub fn forget(&mut self, number: u64, look_ups: u64) {
        let Some(node) = self.all.get(&number) else { return };
        node.look_ups.update(|count| count.saturating_sub(look_ups));
        if node.look_ups.get() == 0 && number != ROOT {
            self.all.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn attr(share: u64, view: u64, inode: u64, version: u64) -> Attr {
        Attr { id: FileId { share: ShareId(share), view, inode }, version, ..Attr::default() }
    }

    fn file() -> Rc<Node> {
        Nodes::new(attr(7, 0, ROOT, 1)).enter(attr(7, 0, 2, 1), Instant::now()).unwrap()
    }

    fn change(node: &Node, from: u64) {
        node.learn_own(
            Changed { before: Some(attr(7, 0, 2, from)), after: attr(7, 0, 2, from + 1) },
            Instant::now(),
        );
    }

    #[test]
    fn a_late_answer_to_an_own_change_does_not_hide_a_foreign_one() {
        let node = file();
        change(&node, 1);
        assert!(!node.has_old_pages());
        node.learn(attr(7, 0, 2, 3), Instant::now());
        node.note_dropped(node.bypasses.get());
        change(&node, 2);
        node.learn(attr(7, 0, 2, 4), Instant::now());
        assert!(node.has_old_pages());
    }

    #[test]
    fn a_look_up_clears_the_doubt_only_for_its_own_name() {
        let (node, until) = (file(), Instant::now() + Duration::from_secs(3600));
        node.note_name(1, until);
        node.distrust();
        assert!(node.has_doubtful_name());
        node.note_name(1, until);
        assert!(!node.has_doubtful_name());
        node.distrust();
        node.note_name(2, until);
        assert!(node.has_doubtful_name());
    }

    #[test]
    fn views_in_use_keep_their_numbers() {
        let mut nodes = Nodes::new(attr(7, 0, ROOT, 1));
        let kept = nodes.enter(attr(8, 0, ROOT, 1), Instant::now()).unwrap();
        let all: FxHashSet<_> =
            (3..70_000).map(|view| nodes.number(attr(7, view, ROOT, 1).id).unwrap()).collect();
        assert_eq!(all.len(), 69_997);
        assert!(nodes.views.len() < KEPT_VIEWS && !all.contains(&kept.number));
        assert_eq!(nodes.number(kept.id), Ok(kept.number));
    }
}
