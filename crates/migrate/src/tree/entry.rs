//! Brings one name that is not a directory's into line, and any file's attributes.
//!
//! Invariant: a file has its original's time of modification and mode only while it has all its
//! contents. Those are taken away before the first write, and given after the last.

use super::source::{self, Original, Stat, Xattrs};
use super::walk::Folder;
use super::{Run, acl, blocking, text};
use crate::pass::{Setback, Step, Trouble};
use std::cell::Cell;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::sync::Mutex;
use varve_io::ErrorKind;
use varve_share::{
    Attr, Edit, Entry, Fault, FileId, FileKind, New, SetTime, Time, XattrMode, is_users_xattr,
};

/// The time of modification of a file that is not whole.
const UNFINISHED: Time = Time { seconds: 0, nanos: 1 };
/// The coarsest step in which file systems keep times.
const TICK_SECONDS: i64 = 2;
/// On a file: the inode and time of change of the original whose contents it has.
const STAMP: &[u8] = b"varve.import.original";

/// The names of one file in the source.
pub struct Family {
    unmet: Cell<u64>,
    /// The copy, once there is one, and what it is a copy of.
    first: Mutex<Option<(FileId, Stat)>>,
}

impl Original {
    pub(super) fn describes(&self, copy: &Attr) -> bool {
        let Stat { mode, uid, gid, modified, .. } = self.stat;
        (mode, uid, gid, modified) == (copy.mode, copy.uid, copy.gid, copy.modified)
    }

    fn edit(&self) -> Edit {
        let Stat { mode, uid, gid, accessed, modified, .. } = self.stat;
        let (accessed, modified) = (Some(SetTime::To(accessed)), Some(SetTime::To(modified)));
        Edit { mode: Some(mode), uid: Some(uid), gid: Some(gid), accessed, modified, ..Edit::default() }
    }

    /// Size and time say that the copy has the contents.
    fn seems_in(&self, copy: &Attr) -> bool {
        (self.stat.size_bytes, self.stat.modified) == (copy.size_bytes, copy.modified)
            && copy.modified != UNFINISHED
            && (copy.mode != 0 || self.stat.mode == 0)
    }

    /// It differs once anything has happened to the file, or another has taken its name.
    fn stamp(&self) -> Vec<u8> {
        let Stat { id: (_, inode), changed, .. } = self.stat;
        format!("{inode} {}.{:09}", changed.seconds, changed.nanos).into_bytes()
    }

    /// Until a tick has passed, it could change again and keep its stamp.
    fn has_settled(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.stat.changed.seconds.saturating_add(TICK_SECONDS) < now as i64
    }

    pub(super) fn unfinished(&self) -> Edit {
        let (size_bytes, modified) = (Some(self.stat.size_bytes), Some(SetTime::To(UNFINISHED)));
        Edit { mode: Some(0), size_bytes, modified, ..Edit::default() }
    }
}

impl Run {
    /// Drops what a share cannot hold, and says so.
    pub(super) fn reduce(&self, original: &mut Original, path: impl Fn() -> String) {
        let losses = acl::reduce(original);
        if losses.acl && !self.choices.drop_acls {
            let message = "a share cannot hold its access control list; add --drop-acls to do without";
            self.pass.find(Trouble::LeftOut, path(), message);
        }
        for name in losses.xattrs {
            self.pass.find(
                Trouble::LeftOut,
                path(),
                format!("a share cannot hold its attribute {}", text(&name)),
            );
        }
    }

    pub(super) async fn bring(
        &self,
        folder: &Folder,
        name: &[u8],
        mut original: Original,
        copy: Option<Entry>,
    ) -> Step<()> {
        self.reduce(&mut original, || folder.path_of(name));
        let stat = original.stat;
        if stat.links < 2 {
            return self.make_equal(folder, name, &original, copy).await.map(drop);
        }
        let family = self.family(&stat);
        let mut first = family.first.lock().await;
        match *first {
            None => *first = Some((self.make_equal(folder, name, &original, copy).await?, stat)),
            // Its inode may even have passed to another file.
            Some((_, seen)) if !seen.is_as(&stat) => return Err(Setback::changing()),
            Some((file, _)) if copy.as_ref().is_some_and(|copy| copy.id == file) => {}
            Some((file, _)) => {
                drop(first);
                self.clear(folder, copy.as_ref()).await?;
                self.files.link(&self.caller, file, folder.copy, name).await?;
                self.pass.count(|report| report.copied += 1);
            }
        }
        Ok(())
    }

    fn family(&self, stat: &Stat) -> Rc<Family> {
        let mut families = self.families.borrow_mut();
        let new = || Rc::new(Family { unmet: Cell::new(stat.links), first: Mutex::default() });
        let family = families.entry(stat.id).or_insert_with(new).clone();
        family.unmet.update(|unmet| unmet - 1);
        if family.unmet.get() == 0 {
            families.remove(&stat.id);
        }
        family
    }

    async fn clear(&self, folder: &Folder, copy: Option<&Entry>) -> Step<()> {
        match copy {
            Some(copy) => self.remove(folder.copy, copy).await,
            None => Ok(()),
        }
    }

    /// Whether the file in the share can go on as the copy of `original`. If it has other names, those
    /// may have parted from it in the source.
    async fn can_keep(&self, original: &Original, copy: &Attr) -> Step<bool> {
        let stat = &original.stat;
        let fits = (stat.kind, stat.device) == (copy.kind, copy.device)
            && (stat.kind != FileKind::Symlink
                || self.files.read_link(&self.caller, copy.id).await? == original.target);
        let mut claims = self.claims.borrow_mut();
        if !fits || (u64::from(copy.links) > stat.links && !original.seems_in(copy)) {
            return Ok(false);
        }
        Ok(match copy.links {
            0 | 1 => claims.get(&copy.id.inode).is_none_or(|owner| *owner == stat.id),
            _ => *claims.entry(copy.id.inode).or_insert(stat.id) == stat.id,
        })
    }

    async fn make_equal(
        &self,
        folder: &Folder,
        name: &[u8],
        original: &Original,
        old: Option<Entry>,
    ) -> Step<FileId> {
        let (stat, mut kept) = (original.stat, None);
        if let Some(attr) = old.as_ref().and_then(|old| old.attr) {
            kept = self.can_keep(original, &attr).await?.then_some(attr);
        }
        let stamp = match &kept {
            Some(copy) if stat.kind == FileKind::File => self.mark(copy, STAMP).await?,
            _ => None,
        };
        let (is_stamped, has_settled) = (stamp == Some(original.stamp()), original.has_settled());
        let is_trusted = |copy: Attr| {
            !self.pass.terms.verify && original.seems_in(&copy) && (is_stamped || stat.size_bytes == 0)
        };
        // It is opened first, so that what cannot be read keeps its old copy.
        let mut file = None;
        if stat.kind == FileKind::File && !kept.is_some_and(is_trusted) {
            let (handle, name) = (folder.handle.clone(), name.to_vec());
            let opened = blocking(move || source::open_file(&handle, &name, &stat)).await?;
            file = Some(Arc::new(opened.ok_or_else(Setback::changing)?));
        }
        let has_data = file.is_some() && stat.size_bytes > 0;
        let copy = match kept {
            Some(copy) => copy,
            None => {
                self.clear(folder, old.as_ref()).await?;
                let edit = if has_data { original.unfinished() } else { original.edit() };
                let (kind, target, device) = (stat.kind, original.target.clone(), stat.device);
                let new = New { kind, edit, target, device, ..New::default() };
                self.files.create(&self.caller, folder.copy, name, new).await?.file
            }
        };
        // It goes before the first write, as the original that it names may come back.
        if stamp.is_some() && !is_stamped {
            self.files.set_xattr(&self.caller, copy.id, STAMP, None, XattrMode::Any).await?;
        }
        let is_written = match &file {
            Some(file) if has_data || kept.is_some() => {
                self.fill(file, original, &copy, kept.is_none()).await?
            }
            _ => false,
        };
        let has_other_attrs = is_written || !original.describes(&copy);
        if has_other_attrs {
            self.describe(original, copy.id).await?;
        }
        let has_other_xattrs = self.match_xattrs(original, &copy).await?;
        if has_data && has_settled && !is_stamped {
            match self
                .files
                .set_xattr(&self.caller, copy.id, STAMP, Some(original.stamp()), XattrMode::Any)
                .await
            {
                // Its own attributes take all the room, so each pass reads it.
                Err(Fault::Storage(error)) if error.kind == ErrorKind::NoSpace => {}
                outcome => drop(outcome?),
            }
        }
        self.pass.count(|report| {
            report.copied += u64::from(kept.is_none() || has_other_attrs || has_other_xattrs);
            report.mended += u64::from(is_written && original.seems_in(&copy));
        });
        Ok(copy.id)
    }

    /// Gives the copy the contents. Returns whether it had to be changed, and so is marked unfinished.
    async fn fill(&self, file: &Arc<File>, original: &Original, copy: &Attr, is_new: bool) -> Step<bool> {
        let is_written = self.copy_contents(file, original, copy, is_new).await?;
        let differs =
            is_written && self.pass.terms.verify && !self.has_contents(file, original, copy).await?;
        let handle = file.clone();
        if !blocking(move || source::stat(&handle)).await?.is_as(&original.stat) {
            // Its owner can read what there is, but it is no program to run as another.
            let (mode, modified) = (Some(original.stat.mode & 0o777), Some(SetTime::To(UNFINISHED)));
            self.files.edit(&self.caller, copy.id, Edit { mode, modified, ..original.edit() }).await?;
            return Err(Setback::changing());
        }
        if differs {
            Err(Setback::failed("its copy still differs after it was written"))
        } else {
            Ok(is_written)
        }
    }

    pub(super) async fn describe(&self, original: &Original, copy: FileId) -> Step<()> {
        let after = self.files.edit(&self.caller, copy, original.edit()).await?.after;
        let refusal = || Setback::failed("the share does not take its owner, mode or time");
        original.describes(&after).then_some(()).ok_or_else(refusal)
    }

    async fn xattrs(&self, copy: FileId) -> Step<Xattrs> {
        let mut all = Xattrs::new();
        for name in self.files.list_xattrs(&self.caller, copy).await? {
            if is_users_xattr(&name) {
                let value = self.files.get_xattr(&self.caller, copy, &name).await?;
                all.insert(name, value);
            }
        }
        Ok(all)
    }

    /// Returns whether they differed.
    pub(super) async fn match_xattrs(&self, original: &Original, copy: &Attr) -> Step<bool> {
        let (wanted, had) =
            (&original.xattrs, if copy.has_xattrs { self.xattrs(copy.id).await? } else { Xattrs::new() });
        let gone = had.keys().filter(|name| !wanted.contains_key(*name)).map(|name| (name, None));
        let new = wanted.iter().filter(|(name, value)| had.get(*name) != Some(value));
        for (name, value) in gone.chain(new.map(|(name, value)| (name, Some(value.clone())))) {
            match self.files.set_xattr(&self.caller, copy.id, name, value, XattrMode::Any).await {
                // A file has only so much room for them.
                Err(Fault::Storage(error)) if error.kind == ErrorKind::NoSpace => {
                    return Err(Setback::failed(error));
                }
                outcome => drop(outcome?),
            }
        }
        let differed = had != *wanted;
        if differed && self.pass.terms.verify && self.xattrs(copy.id).await? != *wanted {
            return Err(Setback::failed("its extended attributes still differ after they were written"));
        }
        Ok(differed)
    }
}
