//! Goes through the tree with many workers, depth first and without recursion.
//!
//! Invariants: names are removed from a directory only after the source's has been listed to its
//! end. A directory gets its mode and times last, when all in it has been done.

use super::source::{self, Examined, Listed, Original};
use super::{Run, blocking, is_reserved, mount, text};
use crate::pass::{Setback, Step, Trouble};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use varve_io::Result;
use varve_share::{Attr, Entry, Fault, FileId, FileKind, New, XattrMode};

const WORKERS: usize = 64;
/// Each level holds a descriptor.
const MOST_DEPTH: usize = 4096;
const PAGE: u32 = 1024;
/// On a directory at which the source had another file system mounted: which one.
const MOUNT_MARK: &[u8] = b"varve.import.mount";

/// A directory that is being worked on.
pub struct Folder {
    parent: Option<Rc<Folder>>,
    name: Vec<u8>,
    depth: usize,
    pub handle: Arc<File>,
    original: Original,
    pub copy: FileId,
    /// `None` if this pass has made it.
    before: Option<Attr>,
    /// Its jobs, and the folders in it, that are not done.
    pending: Cell<usize>,
}

impl Folder {
    pub fn path_of(&self, name: &[u8]) -> String {
        let above = std::iter::successors(Some(self), |folder| folder.parent.as_deref());
        let mut names: Vec<_> = [name].into_iter().chain(above.map(|folder| &folder.name[..])).collect();
        names.retain(|name| !name.is_empty());
        names.reverse();
        if names.is_empty() { ".".to_owned() } else { text(&names.join(&b'/')) }
    }
}

struct Job {
    folder: Rc<Folder>,
    name: Vec<u8>,
    is_in_source: bool,
    copy: Option<Box<Entry>>,
}

/// The newest is taken first, so that few directories are open at once.
pub struct Jobs {
    stack: RefCell<Vec<Job>>,
    /// A permit for each. It is closed when the top directory is done.
    ready: Semaphore,
}

impl Default for Jobs {
    fn default() -> Self {
        Self { stack: RefCell::default(), ready: Semaphore::new(0) }
    }
}

fn joined() -> Setback {
    Setback::failed("another share is joined there, and is left alone; import into that share by itself")
}

fn unmounted() -> Setback {
    Setback::failed(
        "a file system is no longer mounted there, or beneath it, so its copy is kept; mount it, or add --overwrite",
    )
}

fn holds_excluded(name: &[u8]) -> Setback {
    Setback::failed(format!(
        "it is gone from the source, but is kept for the excluded {} beneath it; move or remove that in the share",
        text(name)
    ))
}

impl Run {
    pub(super) async fn walk(self: &Rc<Self>, top: Listed, before: Attr) -> Result<()> {
        let copies = self.list(before.id).await.map_err(super::fatal)?;
        let top = self.open(None, Vec::new(), top, (before.id, Some(before)), copies);
        self.leave(top).await?;
        let mut workers = JoinSet::new();
        for _ in 0..WORKERS {
            workers.spawn_local(self.clone().work());
        }
        while let Some(outcome) = workers.join_next().await {
            outcome.expect("a panic ends the process")?;
        }
        Ok(())
    }

    async fn work(self: Rc<Self>) -> Result<()> {
        while let Ok(permit) = self.jobs.ready.acquire().await {
            permit.forget();
            let job = self.jobs.stack.borrow_mut().pop().expect("there is a job for each permit");
            let Job { folder, name, is_in_source, copy } = job;
            let outcome = match copy {
                Some(copy) if !is_in_source => self.remove(folder.copy, &copy).await.map(|()| None),
                copy => self.visit(&folder, &name, copy.map(|copy| *copy)).await,
            };
            let opened = self.settle(outcome, || folder.path_of(&name))?.flatten();
            self.leave(opened.unwrap_or(folder)).await?;
        }
        Ok(())
    }

    fn settle<T>(&self, outcome: Step<T>, path: impl FnOnce() -> String) -> Result<Option<T>> {
        match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(Setback::Fatal(error)) => return Err(error.about(path())),
            Err(Setback::Here(trouble, message)) => self.pass.find(trouble, path(), message),
        }
        Ok(None)
    }

    /// Gives the folder that it has opened, if the name is a directory's.
    async fn visit(&self, folder: &Rc<Folder>, name: &[u8], copy: Option<Entry>) -> Step<Option<Rc<Folder>>> {
        self.pass.count(|report| report.examined += 1);
        if is_reserved(name) {
            let message = format!(
                "a share keeps this name for its snapshots; rename it, or add --exclude {}",
                text(name)
            );
            return Err(Setback::Here(Trouble::LeftOut, message));
        }
        if copy.as_ref().is_some_and(|copy| copy.attr.is_none()) {
            return Err(joined());
        }
        let (handle, own_name) = (folder.handle.clone(), name.to_vec());
        match blocking(move || source::examine(&handle, &own_name)).await? {
            Examined::Directory(listed) => self.enter(folder, name, listed, copy).await.map(Some),
            Examined::Other(original) => self.bring(folder, name, original, copy).await.map(|()| None),
        }
    }

    async fn enter(
        &self,
        parent: &Rc<Folder>,
        name: &[u8],
        listed: Listed,
        copy: Option<Entry>,
    ) -> Step<Rc<Folder>> {
        if parent.depth == MOST_DEPTH {
            return Err(Setback::failed(format!("it lies more than {MOST_DEPTH} directories deep")));
        }
        let is_other_device = listed.original.stat.id.0 != parent.original.stat.id.0;
        let (handle, probe) = (listed.handle.try_clone()?, self.probe.clone());
        // A joined share shows in a mount as any directory does.
        let (has_probe, place) = blocking(move || {
            let is_mount = is_other_device || mount::is_root(&handle);
            (source::has(&handle, &probe), is_mount.then(|| mount::place(&handle, b"")).transpose())
        })
        .await;
        let place = place?;
        let is_within = async || match &place {
            Some(place) => self.is_within(&listed.handle, place).await,
            None => Ok(false),
        };
        if has_probe || is_within().await? {
            return Err(Setback::failed(
                "the share itself is mounted or joined there; undo that, or --exclude it",
            ));
        }
        let before = copy.as_ref().and_then(|copy| copy.attr).filter(|attr| attr.kind == FileKind::Directory);
        let (attr, copies) = match before {
            Some(before) => (before, self.list(before.id).await?),
            None => {
                if let Some(copy) = &copy {
                    self.remove(parent.copy, copy).await?;
                }
                let new = New { kind: FileKind::Directory, ..New::default() };
                (self.files.create(&self.caller, parent.copy, name, new).await?.file, BTreeMap::new())
            }
        };
        self.mind_mount(&attr, place.map(|place| place.identity.into()), !copies.is_empty()).await?;
        Ok(self.open(Some(parent.clone()), name.to_vec(), listed, (attr.id, before), copies))
    }

    /// A file system that is not mounted, or has given way to another, must not pass for one that was emptied.
    async fn mind_mount(&self, copy: &Attr, mounted: Option<Vec<u8>>, has_entries: bool) -> Step<()> {
        let was = self.mark(copy, MOUNT_MARK).await?;
        if was == mounted {
            return Ok(());
        }
        if was.is_some() && has_entries && !self.pass.terms.overwrite {
            return Err(unmounted());
        }
        self.files.set_xattr(&self.caller, copy.id, MOUNT_MARK, mounted, XattrMode::Any).await?;
        Ok(())
    }

    /// Makes a job of each name on either side. The caller must [`Self::leave`] the folder.
    fn open(
        &self,
        parent: Option<Rc<Folder>>,
        name: Vec<u8>,
        Listed { handle, mut original, names }: Listed,
        (copy, before): (FileId, Option<Attr>),
        mut copies: BTreeMap<Vec<u8>, Box<Entry>>,
    ) -> Rc<Folder> {
        self.reduce(&mut original, || parent.as_ref().map_or(".".to_owned(), |parent| parent.path_of(&name)));
        let (depth, handle) = (parent.as_ref().map_or(0, |parent| parent.depth + 1), Arc::new(handle));
        let folder =
            Rc::new(Folder { parent, name, depth, handle, original, copy, before, pending: Cell::new(1) });
        let mut stack = self.jobs.stack.borrow_mut();
        let mut add = |name: Vec<u8>, is_in_source, copy| {
            if !self.choices.excluded.contains(&name) {
                stack.push(Job { folder: folder.clone(), name, is_in_source, copy });
                folder.pending.update(|pending| pending + 1);
                self.jobs.ready.add_permits(1);
            }
        };
        for name in names.into_iter().rev() {
            let copy = copies.remove(&name);
            add(name, true, copy);
        }
        // These are taken first, as the others may need their room.
        copies.into_iter().for_each(|(name, copy)| add(name, false, Some(copy)));
        folder
    }

    /// One thing in the folder is done. If that was the last, so is the folder, and perhaps those above it.
    async fn leave(&self, mut folder: Rc<Folder>) -> Result<()> {
        while folder.pending.replace(folder.pending.get() - 1) == 1 {
            self.settle(self.close(&folder).await, || folder.path_of(b""))?;
            match folder.parent.clone() {
                Some(parent) => folder = parent,
                None => {
                    self.jobs.ready.close();
                    break;
                }
            }
        }
        Ok(())
    }

    async fn close(&self, folder: &Folder) -> Step<()> {
        if folder.parent.is_none() {
            match self.files.remove(&self.caller, folder.copy, &self.probe, None).await {
                // Another pass has cleared it away.
                Err(Fault::NoEntry) => {}
                outcome => drop(outcome?),
            }
        }
        let (original, copy) = (&folder.original, self.files.stat(&self.caller, folder.copy).await?);
        let had_other_xattrs = self.match_xattrs(original, &copy).await?;
        if !original.describes(&copy) {
            self.describe(original, copy.id).await?;
        }
        let is_changed = had_other_xattrs || folder.before.is_none_or(|before| !original.describes(&before));
        self.pass.count(|report| report.copied += u64::from(is_changed && folder.parent.is_some()));
        let handle = folder.handle.clone();
        let now = blocking(move || source::stat(&handle)).await?;
        now.is_as(&original.stat).then_some(()).ok_or_else(Setback::changing)
    }

    async fn list(&self, directory: FileId) -> varve_share::Outcome<BTreeMap<Vec<u8>, Box<Entry>>> {
        let (mut all, mut after) = (BTreeMap::new(), 0);
        loop {
            let page = self.files.list(&self.caller, directory, after, PAGE, true).await?;
            after = page.entries.last().map_or(after, |entry| entry.cookie);
            all.extend(page.entries.into_iter().map(|entry| (entry.name.clone(), Box::new(entry))));
            if page.is_end {
                all.retain(|name: &Vec<u8>, _| !name.starts_with(&self.probe));
                return Ok(all);
            }
        }
    }

    /// Takes a name out of the share, with all beneath it that may go. It fails if anything must stay.
    pub(super) async fn remove(&self, directory: FileId, entry: &Entry) -> Step<()> {
        let unlink = async |directory, entry: &Entry| {
            self.files.remove(&self.caller, directory, &entry.name, None).await?;
            self.pass.count(|report| report.removed += 1);
            Ok::<_, Fault>(())
        };
        let (mut stack, mut kept) = (vec![(directory, entry.clone(), false)], None);
        while let Some((directory, entry, is_cleared)) = stack.pop() {
            let Some(attr) = entry.attr else {
                kept = Some(joined());
                continue;
            };
            if is_cleared || entry.kind != FileKind::Directory {
                match unlink(directory, &entry).await {
                    Err(Fault::NotEmpty) if kept.is_some() => {}
                    outcome => outcome?,
                }
                continue;
            }
            let (inside, mut files) = (self.list(attr.id).await?, Vec::new());
            if !inside.is_empty()
                && !self.pass.terms.overwrite
                && self.mark(&attr, MOUNT_MARK).await?.is_some()
            {
                kept = Some(unmounted());
                continue;
            }
            stack.push((directory, entry, true));
            for (name, entry) in inside {
                match entry.kind {
                    _ if self.choices.excluded.contains(&name) => kept = Some(holds_excluded(&name)),
                    FileKind::Directory => stack.push((attr.id, *entry, false)),
                    _ => files.push(entry),
                }
            }
            for some in files.chunks(WORKERS) {
                futures_util::future::try_join_all(some.iter().map(|entry| unlink(attr.id, entry))).await?;
            }
        }
        kept.map_or(Ok(()), Err)
    }
}
