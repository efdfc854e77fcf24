//! Changes to directories and to attributes.
//!
//! Invariants: a directory has one name, and lies beneath the top. A file's link count is the number
//! of its names. One with none is among the orphans until it is freed.

use super::draft::{Draft, Opened};
use super::rights::SET_GROUP;
use crate::fault::{Fault, Outcome};
use crate::file::{
    Changed, Created, Edit, FileKind, IfExists, MAX_LINKS, MAX_NAME_BYTES, MAX_TARGET_BYTES, MAX_XATTR_BYTES,
    New, ROOT, Rename, Renamed, SNAPSHOT_TIMES, SNAPSHOTS, XattrMode, may,
};
use crate::rows::{self, FIRST_COOKIE, INODES, Inode, Link, Number, Xattr, Xattrs};
use varve_io::error;

/// How many inodes go on record at a time.
const INODE_BATCH: u64 = 256;
/// Of one file, names and values together. Linux lists no more than 64 KiB of names.
const ALL_XATTR_BYTES: usize = 256 << 10;
const XATTR_NAMES_BYTES: usize = 64 << 10;

pub fn check_name(name: &[u8]) -> Outcome<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Fault::NameTooLong);
    }
    (!name.is_empty() && !name.iter().any(|byte| b"/\0".contains(byte))).then_some(()).ok_or(Fault::Invalid)
}

impl Draft<'_> {
    /// A directory in which names may be looked up.
    async fn directory(&self, number: u64) -> Outcome<Opened> {
        let directory = self.open(number).await?;
        self.at.who.check_directory(&directory.inode, may::EXECUTE).map(|()| directory)
    }

    fn check_changeable(&self, directory: &Opened) -> Outcome<()> {
        self.at.who.check(&directory.inode, may::WRITE)?;
        self.check_not_joined(directory)
    }

    fn check_not_joined(&self, file: &Opened) -> Outcome<()> {
        // The settings may have changed since the request came, but then the flag has too.
        let is_joined = file.inode.is_junction
            && (self.at.restated()?.settings.joins.iter().any(|join| join.inode == file.number)
                || self.at.live.decided.borrow().pending.contains_key(&rows::inode(file.number)));
        if is_joined { Err(Fault::Busy) } else { Ok(()) }
    }

    /// Fails with `if_reserved` for the names that every directory has.
    async fn entry(&self, directory: &Opened, name: &[u8], if_reserved: Fault) -> Outcome<Option<Link>> {
        check_name(name)?;
        if matches!(name, b"." | b".." | SNAPSHOTS | SNAPSHOT_TIMES) {
            return Err(if_reserved);
        }
        self.get(&rows::named(directory.number, name)).await
    }

    /// It takes a new cookie unless it is given one.
    fn enter(&mut self, directory: &mut Opened, name: &[u8], file: &Opened, cookie: Option<u64>) {
        let (inode, kind, of) = (file.number, file.inode.kind, &mut directory.inode);
        let cookie = cookie.unwrap_or_else(|| {
            of.cookies += 1;
            of.cookies + FIRST_COOKIE - 1
        });
        (of.entries, of.modified) = (of.entries + 1, self.at.now);
        of.links = of.links.wrapping_add(file.inode.is_directory().into());
        self.put(rows::named(directory.number, name), &Link { inode, kind, cookie, name: vec![] });
        self.put(
            rows::numbered(directory.number, rows::LISTED, cookie),
            &Link { inode, kind, cookie: 0, name: name.into() },
        );
    }

    fn strike(&mut self, directory: &mut Opened, name: &[u8], link: &Link) {
        let of = &mut directory.inode;
        (of.entries, of.modified) = (of.entries - 1, self.at.now);
        of.links = of.links.wrapping_sub((link.kind() == FileKind::Directory).into());
        self.delete(rows::named(directory.number, name));
        self.delete(rows::numbered(directory.number, rows::LISTED, link.cookie));
    }

    /// The file has lost a name. Nothing is awaited after this, or it could be opened meanwhile.
    fn unlink(&mut self, mut file: Opened) {
        file.inode.links = if file.inode.is_directory() { 0 } else { file.inode.links - 1 };
        if file.inode.links == 0 {
            if file.inode.kind() != FileKind::File || !self.at.live.decided.borrow().may_be_open(file.number)
            {
                return self.free(file.number, &file.inode);
            }
            self.put(rows::numbered(0, rows::ORPHANS, file.number), &());
        }
        self.save(file);
    }

    fn take_inode(&mut self) -> Outcome<u64> {
        let inodes = &mut self.at.live.decided.borrow_mut().inodes;
        if inodes.is_empty() {
            if inodes.end + INODE_BATCH > INODES {
                return Err(error!(NoSpace, "the share has used up its inodes; copy it to a new one").into());
            }
            inodes.end += INODE_BATCH;
            self.put(rows::counter(), &Number { value: inodes.end });
        }
        Ok(inodes.next().expect("there are some"))
    }

    fn new_inode(&self, directory: &Opened, new: &New) -> Outcome<Inode> {
        let (who, is_directory) = (&self.at.who, new.kind == FileKind::Directory);
        let inherits = directory.inode.mode & SET_GROUP != 0;
        let gid = if inherits { directory.inode.gid } else { who.credentials.gid };
        let mode = if is_directory { 0o700 } else { 0o600 };
        let mut inode = Inode::new(new.kind, (who.credentials.uid, gid), mode, self.at.now);
        let size_bytes = new.edit.size_bytes.filter(|_| new.kind == FileKind::File);
        who.edit(&mut inode, &Edit { size_bytes, if_changed_at: None, ..new.edit }, self.at.now)?;
        match new.kind {
            FileKind::Directory => {
                inode.parent = directory.number;
                inode.mode |= if inherits { SET_GROUP } else { 0 };
            }
            FileKind::Symlink if new.target.len() > MAX_TARGET_BYTES => return Err(Fault::NameTooLong),
            FileKind::Symlink if new.target.is_empty() || new.target.contains(&0) => {
                return Err(Fault::Invalid);
            }
            FileKind::Symlink => {
                (inode.target, inode.size_bytes, inode.mode) =
                    (new.target.clone(), new.target.len() as u64, 0o777)
            }
            FileKind::BlockDevice | FileKind::CharacterDevice if !who.is_trusted => {
                return Err(Fault::NotPermitted);
            }
            FileKind::BlockDevice | FileKind::CharacterDevice => (inode.major, inode.minor) = new.device,
            FileKind::File | FileKind::Fifo | FileKind::Socket => {}
        }
        inode.verifier = if let IfExists::Verify(verifier) = new.if_exists { Some(verifier) } else { None };
        Ok(inode)
    }

    pub async fn create(&mut self, name: &[u8], new: &New) -> Outcome<Created> {
        let mut directory = self.directory(self.at.file.inode).await?;
        if let Some(link) = self.entry(&directory, name, Fault::Exists).await? {
            let file = self.open(link.inode).await?;
            let is_new = match new.if_exists {
                IfExists::Keep => false,
                IfExists::Verify(verifier) if file.inode.verifier == Some(verifier) => true,
                _ => return Err(Fault::Exists),
            };
            new.open.map_or(Ok(()), |holder| self.at.note_open(holder, file.number))?;
            let directory = Changed { before: Some(directory.before), after: directory.before };
            return Ok(Created { file: file.before, is_new, directory });
        }
        self.check_changeable(&directory)?;
        let inode = self.new_inode(&directory, new)?;
        self.check()?;
        new.open.map_or(Ok(()), |holder| self.at.check_may_open(holder))?;
        let number = self.take_inode()?;
        new.open.map_or(Ok(()), |holder| self.at.note_open(holder, number))?;
        let file = Opened { number, before: inode.attr(self.at.file.with_inode(number)), inode };
        self.enter(&mut directory, name, &file, None);
        self.add_file();
        self.result = number;
        Ok(Created { file: self.save(file).after, is_new: true, directory: self.save(directory) })
    }

    pub async fn link(&mut self, number: u64, name: &[u8]) -> Outcome<Created> {
        let (mut directory, mut file) = (self.directory(self.at.file.inode).await?, self.open(number).await?);
        if self.entry(&directory, name, Fault::Exists).await?.is_some() {
            return Err(Fault::Exists);
        }
        self.check_changeable(&directory)?;
        match file.inode.links {
            _ if file.inode.is_directory() => return Err(Fault::NotPermitted),
            0 => return Err(Fault::NoEntry),
            MAX_LINKS.. => return Err(Fault::TooManyLinks),
            _ => file.inode.links += 1,
        }
        self.enter(&mut directory, name, &file, None);
        self.result = number;
        Ok(Created { file: self.save(file).after, is_new: true, directory: self.save(directory) })
    }

    /// What an entry leads to, if the caller may take that entry away.
    async fn victim(&self, directory: &Opened, link: &Link) -> Outcome<Opened> {
        self.check_changeable(directory)?;
        let file = self.open(link.inode).await?;
        self.at.who.check_unlink(&directory.inode, &file.inode)?;
        self.check_not_joined(&file).map(|()| file)
    }

    pub async fn remove(&mut self, name: &[u8], is_directory: Option<bool>) -> Outcome<Changed> {
        let mut directory = self.directory(self.at.file.inode).await?;
        let if_reserved = match name {
            b"." => Fault::Invalid,
            b".." => Fault::NotEmpty,
            _ => Fault::NotPermitted,
        };
        let link = self.entry(&directory, name, if_reserved).await?.ok_or(Fault::NoEntry)?;
        let file = self.victim(&directory, &link).await?;
        check_removable(&file.inode, is_directory)?;
        self.strike(&mut directory, name, &link);
        self.unlink(file);
        Ok(self.save(directory))
    }

    /// Whether `directory` is `ancestor`, or lies beneath it.
    async fn lies_in(&self, mut directory: u64, ancestor: &Opened) -> Outcome<bool> {
        while ancestor.inode.is_directory() && directory != ancestor.number && directory != ROOT {
            directory = self.open(directory).await?.inode.parent;
        }
        Ok(directory == ancestor.number)
    }

    /// A directory that goes to another parent has its `..` rewritten.
    fn reparent(&self, file: &mut Opened, parent: u64) -> Outcome<()> {
        if file.inode.is_directory() && std::mem::replace(&mut file.inode.parent, parent) != parent {
            return self.at.who.check(&file.inode, may::WRITE);
        }
        Ok(())
    }

    pub async fn rename(
        &mut self,
        name: &[u8],
        (to, to_name): (u64, &[u8]),
        how: Rename,
    ) -> Outcome<Renamed> {
        let (mut from, mut to) = (self.directory(self.at.file.inode).await?, self.directory(to).await?);
        let link = self.entry(&from, name, Fault::Invalid).await?.ok_or(Fault::NoEntry)?;
        let taken = self.entry(&to, to_name, Fault::Invalid).await?;
        match (&taken, how) {
            (Some(_), Rename::NoReplace) => return Err(Fault::Exists),
            (None, Rename::Exchange) => return Err(Fault::NoEntry),
            (Some(taken), _) if taken.inode == link.inode => {
                let same =
                    |directory: Opened| Changed { before: Some(directory.before), after: directory.before };
                return Ok(Renamed { from: same(from), to: same(to) });
            }
            _ => {}
        }
        let (mut file, is_within) = (self.victim(&from, &link).await?, from.number == to.number);
        self.check_changeable(&to)?;
        if !is_within && self.lies_in(to.number, &file).await? {
            return Err(Fault::Invalid);
        }
        let mut other = None;
        if let Some(taken) = &taken {
            let old = other.insert(self.victim(&to, taken).await?);
            if !is_within && self.lies_in(from.number, old).await? {
                return Err(if how == Rename::Exchange { Fault::Invalid } else { Fault::NotEmpty });
            }
            match how {
                Rename::Exchange => self.reparent(old, from.number)?,
                _ => check_removable(&old.inode, Some(file.inode.is_directory()))?,
            }
        }
        self.reparent(&mut file, to.number)?;

        self.strike(&mut from, name, &link);
        if let Some(other) = other.as_ref().filter(|_| how == Rename::Exchange) {
            self.enter(&mut from, name, other, Some(link.cookie));
        }
        let target = if is_within { &mut from } else { &mut to };
        taken.iter().for_each(|taken| self.strike(target, to_name, taken));
        // A name that stays keeps its place in listings. So does a file that stays in its directory,
        // or a program that renames each file as it reads it would never end.
        let cookie = taken.map(|taken| taken.cookie).or(is_within.then_some(link.cookie));
        self.enter(target, to_name, &file, cookie);
        self.save(file);
        match other {
            Some(other) if how == Rename::Exchange => drop(self.save(other)),
            Some(other) => self.unlink(other),
            None => {}
        }
        let from = self.save(from);
        Ok(Renamed { from, to: if is_within { from } else { self.save(to) } })
    }

    pub async fn set_xattr(
        &mut self,
        name: Vec<u8>,
        value: Option<Vec<u8>>,
        mode: XattrMode,
    ) -> Outcome<Changed> {
        let mut file = self.open(self.at.file.inode).await?;
        self.at.who.check_xattr(&file.inode, &name, may::WRITE)?;
        match name.len() {
            _ if name.is_empty() || name.contains(&0) => return Err(Fault::Invalid),
            bytes if bytes > MAX_NAME_BYTES => return Err(Fault::NameTooLong),
            _ if value.as_ref().is_some_and(|value| value.len() > MAX_XATTR_BYTES) => {
                return Err(Fault::TooLarge);
            }
            _ => {}
        }
        let key = rows::xattrs(file.number);
        let Xattrs { mut all } = self.get(&key).await?.unwrap_or_default();
        match all.iter().position(|xattr| xattr.name == name) {
            Some(_) if mode == XattrMode::Create && value.is_some() => return Err(Fault::Exists),
            None if mode == XattrMode::Replace || value.is_none() => return Err(Fault::NoAttribute),
            found => drop(found.map(|at| all.remove(at))),
        }
        all.extend(value.map(|value| Xattr { name, value }));
        let names_bytes: usize = all.iter().map(|xattr| xattr.name.len() + 1).sum();
        if names_bytes > XATTR_NAMES_BYTES
            || names_bytes + all.iter().map(|xattr| xattr.value.len()).sum::<usize>() > ALL_XATTR_BYTES
        {
            return Err(error!(NoSpace, "the file has no room for more extended attributes").into());
        }
        file.inode.has_xattrs = !all.is_empty();
        if all.is_empty() {
            self.delete(key)
        } else {
            self.put(key, &Xattrs { all })
        }
        Ok(self.save(file))
    }
}

fn check_removable(file: &Inode, is_directory: Option<bool>) -> Outcome<()> {
    match (file.is_directory(), is_directory) {
        (true, Some(false)) => Err(Fault::IsDirectory),
        (false, Some(true)) => Err(Fault::NotDirectory),
        _ if file.entries > 0 => Err(Fault::NotEmpty),
        _ => Ok(()),
    }
}
