//! Questions about names and attributes. They take no lock, and see what is durable.

use super::names::check_name;
use super::place::Place;
use crate::call::Answer;
use crate::fault::{Fault, Outcome};
use crate::file::{Entry, FileId, FileKind, Found, Listing, SNAPSHOT_TIMES, SNAPSHOTS, Space, may};
use crate::rows::{self, INODES, Link, Xattr, Xattrs};
use futures_util::future::try_join_all;
use varve_cluster::decode;
use varve_io::breathe;
use varve_store::Moment;

const MOST_ENTRIES: u32 = 1024;
/// How many inodes of a listing are read at once.
const READ_INODES: usize = 64;

impl Place<'_> {
    pub async fn access(&self) -> Outcome<Answer> {
        let inode = self.inode(self.file).await?;
        // Writing to a device or a pipe changes nothing here.
        let is_stored = matches!(inode.kind(), FileKind::File | FileKind::Directory | FileKind::Symlink);
        let barred = if is_stored && self.check_writable().is_err() { may::WRITE } else { 0 };
        Ok(Answer::Access(inode.attr(self.file), self.who.rights(&inode) & !barred))
    }

    pub async fn look_up(&self, name: &[u8]) -> Outcome<Found> {
        let (here, directory) = (self.file, self.inode(self.file).await?);
        self.who.check_directory(&directory, may::EXECUTE)?;
        check_name(name)?;
        let mut found = Found { file: None, directory: directory.attr(here), joined: None };
        loop {
            let mut is_entry = false;
            let file = match name {
                b"." => here,
                b".." => here.parent(&directory),
                SNAPSHOTS if here.view == FileId::PRESENT => FileId { view: FileId::SNAPSHOT_LIST, ..here },
                SNAPSHOT_TIMES if here.view == FileId::PRESENT => FileId { view: FileId::TIME_LIST, ..here },
                _ if here.is_list() => {
                    return Ok(Found { file: Box::pin(self.look_up_snapshot(name)).await?, ..found });
                }
                _ => match self.get::<Link>(here, &rows::named(here.inode, name)).await? {
                    Some(link) => {
                        is_entry = true;
                        here.with_inode(link.inode)
                    }
                    None => return Ok(found),
                },
            };
            match self.find(file).await? {
                Some(inode) => {
                    found.joined = self.join_at(file, &inode).filter(|_| is_entry).cloned();
                    return Ok(Found { file: Some(inode.attr(file)), ..found });
                }
                // A rename may have replaced it between the two reads, and the name never was missing.
                None if is_entry && self.has_left(name, file.inode).await? => {}
                None => return Err(Fault::Stale),
            }
        }
    }

    async fn has_left(&self, name: &[u8], inode: u64) -> Outcome<bool> {
        let link = self.get::<Link>(self.file, &rows::named(self.file.inode, name)).await?;
        Ok(link.is_none_or(|link| link.inode != inode))
    }

    pub async fn list(&self, after: u64, most: u32, with_attrs: bool) -> Outcome<Listing> {
        let (here, directory) = (self.file, self.inode(self.file).await?);
        self.who.check_directory(&directory, may::READ)?;
        let most = most.clamp(1, MOST_ENTRIES) as usize;
        let (mut entries, is_end) = match here.is_list() {
            true => self.list_snapshots(after, most).await?,
            false => self.entries(after, most, directory.cookies + rows::FIRST_COOKIE).await?,
        };
        if !with_attrs || self.who.check(&directory, may::EXECUTE).is_err() {
            entries.iter_mut().for_each(|entry| entry.attr = None);
        } else if !here.is_list() {
            for some in entries.chunks_mut(READ_INODES) {
                let inodes = try_join_all(some.iter().map(|entry| self.find(entry.id))).await?;
                for (entry, inode) in some.iter_mut().zip(inodes) {
                    let plain = inode.filter(|inode| self.join_at(entry.id, inode).is_none());
                    entry.attr = plain.map(|inode| inode.attr(entry.id));
                }
            }
        }
        Ok(Listing { directory: directory.attr(here), parent: here.parent(&directory), entries, is_end })
    }

    /// Also says whether that is all below the cookie `end`.
    async fn entries(&self, after: u64, most: usize, end: u64) -> Outcome<(Vec<Entry>, bool)> {
        let (here, moment, mut entries) = (self.file, self.stated.moment_of(self.file)?, Vec::new());
        let key = |cookie| rows::numbered(here.inode, rows::LISTED, cookie);
        let (mut next, end) = (Some(key(after.saturating_add(1))).filter(|_| after < end), key(end));
        while let Some(from) = next.as_ref().filter(|_| entries.len() < most) {
            // A scan ends early in a layer that has many deleted rows, so it asks for no fewer.
            let scanned =
                self.store.scan(self.session.dataset, &from[..]..&end, moment, most.max(READ_INODES)).await;
            self.confirm(here)?;
            let scanned = scanned?;
            for (key, value) in scanned.rows {
                let link: Link = decode(&value)?;
                let (cookie, id, kind) = (rows::number_of(&key), here.with_inode(link.inode), link.kind());
                entries.push(Entry { name: link.name, cookie, id, kind, attr: None });
            }
            next = scanned.next;
            if next.is_some() && entries.len() < most {
                breathe().await;
            }
        }
        let is_end = next.is_none() && entries.len() <= most;
        entries.truncate(most);
        Ok((entries, is_end))
    }

    pub async fn read_link(&self) -> Outcome<Vec<u8>> {
        let inode = self.inode(self.file).await?;
        (inode.kind() == FileKind::Symlink).then_some(inode.target).ok_or(Fault::Invalid)
    }

    pub fn space(&self) -> Space {
        let count = self.store.count(self.session.dataset, Moment::NOW);
        let (used_bytes, limit_bytes) =
            (count.bytes as u64, self.stated.settings.limit_bytes.unwrap_or(u64::MAX));
        Space {
            used_bytes,
            free_bytes: self.store.room_bytes().min(limit_bytes.saturating_sub(used_bytes)),
            // The top directory is not among those that are counted.
            files: count.items as u64 + 1,
            free_files: INODES - self.live.decided.borrow().inodes.start,
        }
    }

    /// All of them, if the caller may read the one that is named.
    async fn xattrs(&self, name: Option<&[u8]>) -> Outcome<Vec<Xattr>> {
        let inode = self.inode(self.file).await?;
        name.map_or(Ok(()), |name| self.who.check_xattr(&inode, name, may::READ))?;
        if !inode.has_xattrs {
            return Ok(vec![]);
        }
        Ok(self.get::<Xattrs>(self.file, &rows::xattrs(self.file.inode)).await?.unwrap_or_default().all)
    }

    pub async fn get_xattr(&self, name: &[u8]) -> Outcome<Vec<u8>> {
        let found = self.xattrs(Some(name)).await?.into_iter().find(|xattr| xattr.name == name);
        found.map(|xattr| xattr.value).ok_or(Fault::NoAttribute)
    }

    pub async fn list_xattrs(&self) -> Outcome<Vec<Vec<u8>>> {
        let names = self.xattrs(None).await?.into_iter().map(|xattr| xattr.name);
        Ok(names.filter(|name| self.who.is_trusted || name.starts_with(b"user.")).collect())
    }
}
