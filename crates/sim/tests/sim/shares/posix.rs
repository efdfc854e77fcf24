//! A POSIX file system in memory, which judges a share's answers. It uses none of the share's code.

use super::content::{Content, parts};
use crate::site::Check;
use std::collections::{BTreeMap, BTreeSet};
use varve_share::{
    Answer, Attr, Call, Fault, FileId, FileKind, IfExists, Listing, Lock, LockMode, Rename, Time, XattrMode,
};
use varve_sim::ensure;

type Name = Vec<u8>;

/// Locks begin and end within this many bytes, of which the last stands for all that follow.
pub const LOCK_BYTES: usize = 10;

#[derive(Clone, Copy, Default)]
enum Version {
    #[default]
    Unknown,
    Is(u64),
    Above(u64),
}

#[derive(Clone, Default)]
pub struct Inode {
    pub kind: FileKind,
    mode: u32,
    pub born: Time,
    /// How many entries name it.
    pub names: u32,
    pub content: Content,
    pub entries: BTreeMap<Name, u64>,
    parent: u64,
    target: Vec<u8>,
    pub xattrs: BTreeMap<Name, Vec<u8>>,
    pub open: BTreeSet<u64>,
    /// The mode of each byte, by holder, owner and whether it is `flock`.
    locks: BTreeMap<(u64, u64, bool), [i32; LOCK_BYTES]>,
    version: Version,
}

/// A listing that goes on while other things happen.
#[derive(Clone)]
pub struct Cursor {
    pub directory: u64,
    pub after: u64,
    listed: BTreeSet<Name>,
    /// They have been there since it began.
    owed: BTreeSet<Name>,
}

#[derive(Clone)]
pub struct Posix {
    pub top: u64,
    pub inodes: BTreeMap<u64, Inode>,
    pub freed: BTreeSet<u64>,
    /// The life of each.
    pub holders: BTreeMap<u64, u64>,
    pub cursor: Option<Cursor>,
}

fn bytes_of(lock: &Lock) -> std::ops::RangeInclusive<usize> {
    lock.first as usize..=lock.last.min(LOCK_BYTES as u64 - 1) as usize
}

fn name_faults(name: &[u8]) -> Vec<Fault> {
    match name {
        b"" => vec![Fault::Invalid, Fault::NoEntry],
        b"." | b".." => vec![Fault::Invalid, Fault::Exists, Fault::NotEmpty],
        _ if name.contains(&b'/') || name.contains(&0) => vec![Fault::Invalid],
        _ if name.len() > 255 => vec![Fault::NameTooLong],
        _ => vec![],
    }
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        self.kind == FileKind::Directory
    }

    /// Why its bytes cannot be read or written.
    pub fn data_faults(&self) -> Vec<Fault> {
        match self.kind {
            FileKind::File => vec![],
            FileKind::Directory => vec![Fault::IsDirectory],
            _ => vec![Fault::Invalid],
        }
    }

    pub fn touch(&mut self) {
        if let Version::Is(version) = self.version {
            self.version = Version::Above(version);
        }
    }

    /// For a change that may leave it as it was.
    fn brush(&mut self) {
        if let Version::Is(version) = self.version {
            self.version = version.checked_sub(1).map_or(Version::Unknown, Version::Above);
        }
    }

    /// A write that has met the limit may have left any of its blocks. `found` is what is there now.
    pub fn write_some(&mut self, offset: u64, data: &[u8], found: &[u8]) {
        let mut at = 0;
        for (_, part) in parts(offset..offset + data.len() as u64) {
            let part = at..at + part.len();
            if found.get(part.clone()) == Some(&data[part.clone()]) {
                self.content.write(offset + at as u64, &data[part.clone()]);
            }
            at = part.end;
        }
        self.brush();
    }

    fn blocks(&self, lock: &Lock) -> bool {
        self.locks.iter().any(|(&(holder, owner, is_flock), modes)| {
            let ignores = holder == lock.holder && (owner == lock.owner || is_flock != lock.is_flock);
            !ignores && modes[bytes_of(lock)].iter().any(|mode| mode * lock.mode > 1)
        })
    }
}

impl Posix {
    pub fn new(top: &Attr) -> Self {
        let inode =
            Inode { kind: FileKind::Directory, mode: top.mode, born: top.born, names: 1, ..Inode::default() };
        let (top, (freed, holders, cursor)) = (top.id.inode, Default::default());
        Self { top, inodes: [(top, inode)].into(), freed, holders, cursor }
    }

    pub fn inode(&mut self, inode: u64) -> &mut Inode {
        self.inodes.get_mut(&inode).unwrap()
    }

    /// As a snapshot has it, and a clone or a rollback: nothing is open or locked.
    pub fn frozen(&self) -> Self {
        let mut copy = Self { holders: BTreeMap::new(), cursor: None, ..self.clone() };
        self.holders.keys().for_each(|holder| copy.forget(*holder));
        copy
    }

    fn forget(&mut self, holder: u64) {
        for inode in self.inodes.values_mut() {
            inode.open.remove(&holder);
            inode.locks.retain(|(other, ..), _| *other != holder);
        }
        self.free();
    }

    fn free(&mut self) {
        let unused = self.inodes.extract_if(.., |_, inode| inode.names == 0 && inode.open.is_empty());
        self.freed.extend(unused.map(|(number, _)| number));
        self.cursor.take_if(|cursor| self.freed.contains(&cursor.directory));
    }

    fn find(&self, directory: u64, name: &[u8]) -> Option<(u64, &Inode)> {
        self.inodes[&directory].entries.get(name).map(|number| (*number, &self.inodes[number]))
    }

    fn contains(&self, ancestor: u64, inode: u64) -> bool {
        inode == ancestor || (inode != self.top && self.contains(ancestor, self.inodes[&inode].parent))
    }

    fn detach(&mut self, directory: u64, name: &[u8]) -> Option<u64> {
        let number = self.inode(directory).entries.remove(name)?;
        self.inode(directory).touch();
        self.inode(number).names -= 1;
        self.inode(number).brush();
        if let Some(cursor) = self.cursor.as_mut().filter(|cursor| cursor.directory == directory) {
            cursor.listed.remove(name);
            cursor.owed.remove(name);
        }
        Some(number)
    }

    fn attach(&mut self, directory: u64, name: &[u8], number: u64) {
        self.inode(directory).entries.insert(name.to_vec(), number);
        self.inode(directory).touch();
        let inode = self.inode(number);
        (inode.names, inode.parent) = (inode.names + 1, directory);
    }

    fn entry_faults(&self, directory: u64, name: &[u8]) -> Vec<Fault> {
        let mut faults = name_faults(name);
        faults.extend((!self.inodes[&directory].is_directory()).then_some(Fault::NotDirectory));
        faults
    }

    fn rename_faults(
        &self,
        (from, name): (u64, &[u8]),
        (to, to_name): (u64, &[u8]),
        how: Rename,
    ) -> Vec<Fault> {
        let mut faults = [self.entry_faults(from, name), self.entry_faults(to, to_name)].concat();
        let Some((number, moved)) = self.find(from, name) else {
            return [faults, vec![Fault::NoEntry]].concat();
        };
        let is_above = |one, other| self.inodes[&other].is_directory() && self.contains(one, other);
        faults.extend(is_above(number, to).then_some(Fault::Invalid));
        faults.extend(match (how, self.find(to, to_name)) {
            (Rename::Exchange, None) => vec![Fault::NoEntry],
            (Rename::Exchange, Some((other, _))) if is_above(other, from) => vec![Fault::Invalid],
            (Rename::NoReplace, Some(_)) => vec![Fault::Exists],
            (Rename::Replace, Some((other, old))) if other != number => [
                (moved.is_directory() && !old.is_directory()).then_some(Fault::NotDirectory),
                (!moved.is_directory() && old.is_directory()).then_some(Fault::IsDirectory),
                (!old.entries.is_empty()).then_some(Fault::NotEmpty),
            ]
            .into_iter()
            .flatten()
            .collect(),
            _ => vec![],
        });
        faults
    }

    /// The call must fail with one of these, or succeed if there are none.
    pub fn faults(&self, number: u64, call: &Call) -> Vec<Fault> {
        let inode = &self.inodes[&number];
        let (mut faults, mut more) = (vec![], vec![]);
        let mut fails = |condition: bool, fault| faults.extend(condition.then_some(fault));
        match call {
            Call::Create { name, new } => {
                fails(inode.entries.contains_key(name) && new.if_exists == IfExists::Fail, Fault::Exists);
                more = self.entry_faults(number, name);
            }
            Call::Link { inode: linked, name } => {
                fails(inode.entries.contains_key(name), Fault::Exists);
                fails(self.inodes[linked].is_directory(), Fault::NotPermitted);
                fails(self.inodes[linked].names == 0, Fault::NoEntry);
                more = self.entry_faults(number, name);
            }
            Call::Remove { name, directory } => {
                let found = self.find(number, name).map(|(_, found)| found);
                let kinds = found.map(Inode::is_directory).zip(*directory);
                fails(found.is_none(), Fault::NoEntry);
                fails(kinds == Some((true, false)), Fault::IsDirectory);
                fails(kinds == Some((false, true)), Fault::NotDirectory);
                fails(found.is_some_and(|found| !found.entries.is_empty()), Fault::NotEmpty);
                more = self.entry_faults(number, name);
            }
            Call::Rename { name, to, to_name, how } => {
                more = self.rename_faults((number, name), (*to, to_name), *how)
            }
            Call::LookUp { .. } | Call::List { .. } => fails(!inode.is_directory(), Fault::NotDirectory),
            Call::ReadLink => fails(inode.kind != FileKind::Symlink, Fault::Invalid),
            Call::GetXattr { name } => fails(!inode.xattrs.contains_key(name), Fault::NoAttribute),
            Call::SetXattr { name, value, mode } => {
                let is_set = inode.xattrs.contains_key(name);
                fails(is_set && *mode == XattrMode::Create, Fault::Exists);
                fails(!is_set && (value.is_none() || *mode == XattrMode::Replace), Fault::NoAttribute);
            }
            Call::Edit(edit) if edit.size_bytes.is_none() => {}
            Call::Edit(_) | Call::Seek { .. } | Call::Allocate { .. } | Call::Copy { .. } => {
                more = inode.data_faults()
            }
            _ => {}
        }
        [faults, more].concat()
    }

    pub fn check(&mut self, file: FileId, attr: &Attr) -> Check {
        let inode = &self.inodes[&file.inode];
        let below = inode.entries.values().filter(|number| self.inodes[number].is_directory()).count();
        let links = if inode.is_directory() { 2 + below as u32 } else { inode.names };
        let expected = (file, inode.kind, inode.mode, links, !inode.xattrs.is_empty());
        let fits = match inode.kind {
            FileKind::File => attr.size_bytes == inode.content.size && inode.content.may_use(attr.used_bytes),
            FileKind::Symlink => attr.size_bytes == inode.target.len() as u64,
            _ => true,
        };
        ensure!(
            fits && (attr.id, attr.kind, attr.mode, attr.links, attr.has_xattrs) == expected,
            "{attr:?} is not {expected:?}, of {} bytes in {:?}",
            inode.content.size,
            inode.content.extents()
        );
        match std::mem::replace(&mut self.inode(file.inode).version, Version::Is(attr.version)) {
            Version::Is(old) => ensure!(attr.version == old, "{attr:?} has not changed since version {old}"),
            Version::Above(old) => ensure!(attr.version > old, "{attr:?} has changed since version {old}"),
            Version::Unknown => {}
        }
        Ok(())
    }

    fn check_page(&mut self, file: FileId, after: u64, most: u32, listing: &Listing) -> Check {
        let directory = self.inodes[&file.inode].clone();
        let fresh = || {
            let owed = directory.entries.keys().cloned().collect();
            Cursor { directory: file.inode, after, listed: BTreeSet::new(), owed }
        };
        let mut cursor = self.cursor.take().filter(|_| after > 0).unwrap_or_else(fresh);
        ensure!(
            listing.entries.len() <= most as usize && (listing.is_end || !listing.entries.is_empty()),
            "the page has {} entries",
            listing.entries.len()
        );
        // A snapshot leads back to where it was entered.
        let parents = [file.with_inode(directory.parent), FileId { view: FileId::SNAPSHOT_LIST, ..file }];
        ensure!(file.inode == self.top || parents.contains(&listing.parent), "the parent is wrong");
        for entry in &listing.entries {
            let expected =
                self.find(file.inode, &entry.name).map(|(at, inode)| (file.with_inode(at), inode.kind));
            ensure!(expected == Some((entry.id, entry.kind)), "{entry:?} is not {expected:?}");
            ensure!(
                cursor.listed.insert(entry.name.clone()) && entry.cookie > 2,
                "{entry:?} is listed twice"
            );
            entry.attr.iter().try_for_each(|attr| self.check(entry.id, attr))?;
            cursor.after = entry.cookie;
        }
        ensure!(
            !listing.is_end || cursor.owed.is_subset(&cursor.listed),
            "some of {:?} are left out",
            cursor.owed
        );
        self.cursor = Some(cursor).filter(|_| !listing.is_end);
        self.check(file, &listing.directory)
    }

    fn check_locks(&self, holder: u64, found: &[(FileId, Lock)]) -> Check {
        for (number, inode) in &self.inodes {
            let (mut held, mut expected) = (BTreeMap::new(), inode.locks.clone());
            for (_, lock) in found.iter().filter(|(file, _)| file.inode == *number) {
                let modes = held.entry((lock.holder, lock.owner, lock.is_flock)).or_insert([0; LOCK_BYTES]);
                modes[bytes_of(lock)].iter_mut().for_each(|mode| *mode += lock.mode);
            }
            expected.retain(|(other, ..), modes| *other == holder && *modes != [0; LOCK_BYTES]);
            ensure!(held == expected, "inode {number} has the locks {held:?}, not {expected:?}");
        }
        Ok(())
    }

    /// Follows a call that has succeeded, as it should. `source` is a copy's.
    pub fn apply(&mut self, file: FileId, call: &Call, source: &Content, answer: &Answer) -> Check {
        let is_on_share = matches!(call, Call::Renew(_) | Call::Leave(_) | Call::Locks(_));
        let number = if is_on_share { self.top } else { file.inode };
        let inode = self.inodes.get_mut(&number).unwrap();
        match (call, answer) {
            (Call::Stat, Answer::Attr(attr)) => self.check(file, attr)?,
            (Call::LookUp { name }, Answer::Found(found)) => {
                match (inode.entries.get(name).copied(), &found.file) {
                    (Some(at), Some(attr)) => self.check(file.with_inode(at), attr)?,
                    (expected, found) => ensure!(expected.is_none() && found.is_none(), "it is {expected:?}"),
                }
                self.check(file, &found.directory)?
            }
            (Call::List { after, most, .. }, Answer::Listing(page)) => {
                self.check_page(file, *after, *most, page)?
            }
            (Call::ReadLink, Answer::Bytes(target)) => {
                ensure!(*target == inode.target, "the target is wrong")
            }
            (Call::Seek { offset, hole }, Answer::Offset(found)) => {
                ensure!(
                    inode.content.may_seek(*offset, *hole, *found),
                    "it has {:?}",
                    inode.content.extents()
                )
            }
            (Call::GetXattr { name }, Answer::Bytes(value)) => {
                ensure!(*value == inode.xattrs[name], "it differs")
            }
            (Call::ListXattrs, Answer::Names(names)) => {
                let mut names = names.clone();
                names.sort();
                ensure!(names.iter().eq(inode.xattrs.keys()), "it has {:?}", inode.xattrs.keys())
            }
            (Call::Create { name, new }, Answer::Created(created)) => {
                let (old, at) = (inode.entries.get(name).copied(), created.file.id.inode);
                ensure!(created.is_new == old.is_none() && old.is_none_or(|old| old == at), "it was {old:?}");
                if old.is_none() {
                    let (kind, mode, target) = (new.kind, new.edit.mode.unwrap(), new.target.clone());
                    let born = created.file.born;
                    let before =
                        self.inodes.insert(at, Inode { kind, mode, born, target, ..Inode::default() });
                    ensure!(before.is_none() && !self.freed.contains(&at), "the inode is used again");
                    self.attach(number, name, at);
                }
                self.inode(at).open.extend(new.open.map(|holder| holder.0));
                self.check(file.with_inode(at), &created.file)?;
                self.check(file, &created.directory.after)?
            }
            (Call::Link { inode: linked, name }, Answer::Created(created)) => {
                self.attach(number, name, *linked);
                self.inode(*linked).touch();
                self.check(file.with_inode(*linked), &created.file)?;
                self.check(file, &created.directory.after)?
            }
            (Call::Remove { name, .. }, Answer::Changed(changed)) => {
                self.detach(number, name);
                self.check(file, &changed.after)?
            }
            (Call::Rename { name, to, to_name, how }, Answer::Renamed(renamed)) => {
                if inode.entries.get(name).copied() != self.inodes[to].entries.get(to_name).copied() {
                    let (moved, other) = (self.detach(number, name).unwrap(), self.detach(*to, to_name));
                    self.attach(*to, to_name, moved);
                    if *how == Rename::Exchange {
                        self.attach(number, name, other.unwrap());
                    }
                }
                self.check(file, &renamed.from.after)?;
                self.check(file.with_inode(*to), &renamed.to.after)?
            }
            (Call::Edit(edit), Answer::Changed(changed)) => {
                let before = (inode.mode, inode.content.size);
                inode.mode = edit.mode.unwrap_or(inode.mode);
                edit.size_bytes.into_iter().for_each(|size| inode.content.truncate(size));
                if before == (inode.mode, inode.content.size) {
                    inode.brush()
                } else {
                    inode.touch()
                }
                self.check(file, &changed.after)?
            }
            (Call::SetXattr { name, value, .. }, Answer::Changed(changed)) => {
                inode.xattrs.remove(name);
                inode.xattrs.extend(value.clone().map(|value| (name.clone(), value)));
                inode.touch();
                self.check(file, &changed.after)?
            }
            (&Call::Allocate { offset, length, zero, grow }, Answer::Changed(changed)) => {
                let (size, end) = (inode.content.size, offset + length);
                if zero {
                    inode.content.punch(offset..end);
                }
                inode.content.size = if grow { size.max(end) } else { size };
                if inode.content.size > size || (zero && offset < size) {
                    inode.touch()
                } else {
                    inode.brush()
                }
                self.check(file, &changed.after)?
            }
            (&Call::Copy { offset, from_offset, length, .. }, Answer::Copied(changed, copied)) => {
                let most = source.size.saturating_sub(from_offset).min(length);
                ensure!((most.min(1)..=most).contains(copied), "{most} bytes can be copied");
                inode.content.copy(offset, source, from_offset, *copied);
                if *copied > 0 {
                    inode.touch()
                } else {
                    inode.brush()
                }
                self.check(file, &changed.after)?
            }
            (Call::Open(holder), Answer::Attr(attr)) => {
                inode.open.insert(holder.0);
                self.check(file, attr)?
            }
            (Call::Close(holder), Answer::Done) => drop(inode.open.remove(&holder.0)),
            (Call::Renew(renewal), Answer::Standing(standing)) => {
                match self.holders.insert(renewal.holder.0, renewal.life) == Some(renewal.life) {
                    true => ensure!(!standing.is_new, "the holder has lapsed"),
                    false => self.forget(renewal.holder.0),
                }
            }
            (Call::Leave(holder), Answer::Done) => {
                self.holders.remove(&holder.0);
                self.forget(holder.0)
            }
            (Call::Lock { lock, .. } | Call::TestLock(lock), Answer::Conflict(other)) => {
                ensure!(other.is_some() == inode.blocks(lock), "the locks are {:?}", inode.locks);
                if let Some(other) = other {
                    let modes = inode.locks.get(&(other.holder, other.owner, other.is_flock));
                    let is_held = |modes: &[i32; LOCK_BYTES]| {
                        modes[bytes_of(other)].iter().all(|mode| *mode == other.mode)
                    };
                    ensure!(
                        modes.is_some_and(is_held) && other.mode() != LockMode::Unlock,
                        "nobody holds that"
                    );
                } else if matches!(call, Call::Lock { .. }) {
                    let modes = inode.locks.entry((lock.holder, lock.owner, lock.is_flock)).or_default();
                    modes[bytes_of(lock)].fill(lock.mode);
                }
            }
            (Call::Locks(holder), Answer::Locks(locks)) => self.check_locks(holder.0, locks)?,
            _ => return Err("that answers another question".to_owned()),
        }
        self.free();
        Ok(())
    }
}
