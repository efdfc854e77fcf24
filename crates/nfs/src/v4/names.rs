//! The operations on directories, and the pseudo root, whose entries are the shares.

use std::time::{SystemTime, UNIX_EPOCH};

use varve_share::{Attr, Entry, Fault, FileId, FileKind, New, ROOT, Rename, ShareId, Space, Time};

use super::attrs::{self, Mask, System};
use super::compound::Compound;
use super::status::{Done, Status};
use crate::rpc::{AUTH_NONE, AUTH_SYS};
use crate::xdr::Writer;

pub const PSEUDO_ROOT: FileId = FileId { share: ShareId(0), view: u64::MAX, inode: ROOT };
/// Lower cookies have meanings of their own.
const FIRST_COOKIE: u64 = 3;
/// The two words that end a listing.
const LISTING_END_BYTES: usize = 8;
/// Somewhat less than a usual entry takes, without attributes and with them.
const ENTRY_BYTES: [usize; 2] = [48, 180];

/// It seems to change all the time, so that no client goes on believing an old list of shares.
pub fn pseudo_root() -> Attr {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let time = Time { seconds: now.as_secs() as i64, nanos: 0 };
    Attr {
        id: PSEUDO_ROOT,
        kind: FileKind::Directory,
        mode: 0o555,
        links: 2,
        accessed: time,
        modified: time,
        changed: time,
        version: now.as_millis() as u64,
        ..Attr::default()
    }
}

impl Compound<'_> {
    /// Version 4 has an error of its own for a symbolic link in place of a directory.
    pub async fn directory_status(&mut self, fault: Fault) -> Status {
        match fault {
            Fault::NotDirectory if self.stat().await.is_ok_and(|file| file.kind == FileKind::Symlink) => {
                Status::SYMLINK
            }
            fault => fault.into(),
        }
    }

    /// It also learns the directory.
    pub async fn find(&mut self, name: &[u8]) -> Done<Attr> {
        let (files, directory) = (&self.server.files, self.file()?);
        if directory == PSEUDO_ROOT {
            let share = files.share(str::from_utf8(name).map_err(|_| Status::NOENT)?).await?;
            return Ok(files.stat(&self.caller, FileId::root(share.id)).await?);
        }
        match files.look_up(&self.caller, directory, name).await {
            Ok(found) => {
                self.learn(found.directory);
                found.file.ok_or(Status::NOENT)
            }
            Err(fault) => Err(self.directory_status(fault).await),
        }
    }

    pub async fn parent(&mut self) -> Done<Attr> {
        let directory = self.real_file(Status::NOENT)?;
        let parent = self.find(b"..").await?;
        Ok(if parent.id == directory { pseudo_root() } else { parent })
    }

    /// As the protocol has it, this uses up the current file handle.
    pub fn list_flavors(&mut self, out: &mut Writer) {
        out.u32(2).u32(AUTH_SYS).u32(AUTH_NONE);
        (self.current, self.attr, self.rights) = (None, None, None);
    }

    pub async fn create(&mut self, name: &[u8], new: &New, mask: Mask, out: &mut Writer) -> Done {
        let directory = self.real_file(Status::ROFS)?;
        let created = self.server.files.create(&self.changer(), directory, name, new.clone()).await?;
        attrs::write_change(&created.directory, out);
        mask.write(out);
        self.enter(created.file);
        Ok(())
    }

    fn saved_file(&self, otherwise: Status) -> Done<FileId> {
        let file = self.saved.ok_or(Status::NOFILEHANDLE)?.file;
        otherwise.unless(file != PSEUDO_ROOT).map(|()| file)
    }

    pub async fn link(&mut self, name: &[u8], out: &mut Writer) -> Done {
        let (file, directory) = (self.saved_file(Status::ISDIR)?, self.real_file(Status::ROFS)?);
        let linked = self.server.files.link(&self.changer(), file, directory, name).await?;
        attrs::write_change(&linked.directory, out);
        self.learn(linked.directory.after);
        Ok(())
    }

    pub async fn remove(&mut self, name: &[u8], out: &mut Writer) -> Done {
        let directory =
            self.server.files.remove(&self.changer(), self.real_file(Status::ROFS)?, name, None).await?;
        attrs::write_change(&directory, out);
        self.learn(directory.after);
        Ok(())
    }

    pub async fn rename(&mut self, name: &[u8], to_name: &[u8], out: &mut Writer) -> Done {
        let (from, to) = (self.saved_file(Status::ROFS)?, self.real_file(Status::ROFS)?);
        let renamed =
            self.server.files.rename(&self.changer(), (from, name), (to, to_name), Rename::Replace).await?;
        attrs::write_change(&renamed.from, out);
        attrs::write_change(&renamed.to, out);
        self.learn(renamed.to.after);
        Ok(())
    }

    /// Cookies never go stale, so their verifier is always zero.
    pub async fn list(&mut self, cookie: u64, most_bytes: u32, mask: Mask, out: &mut Writer) -> Done {
        let directory = self.file()?;
        Status::BAD_COOKIE.unless(cookie == 0 || cookie >= FIRST_COOKIE)?;
        let (start, room) = (out.mark(), self.room(out).min(most_bytes as usize));
        let too_small = if room < most_bytes as usize { self.limit.1 } else { Status::TOOSMALL };
        let with_attrs = !mask.is_within(Mask::OF_ENTRY);
        let (entries, mut is_end) = if directory == PSEUDO_ROOT {
            (self.list_shares(cookie).await?, true)
        } else {
            let most = (room / ENTRY_BYTES[usize::from(with_attrs)] + 1) as u32;
            let listing = self.server.files.list(&self.caller, directory, cookie, most, with_attrs).await?;
            self.learn(listing.directory);
            (listing.entries, listing.is_end)
        };
        let first = out.u64(0).mark();
        for entry in entries {
            let file = match entry.attr {
                Some(file) => file,
                None if with_attrs => self.stat_entry(directory, &entry).await?,
                None => Attr { id: entry.id, kind: entry.kind, ..Attr::default() },
            };
            let (system, before) = (self.system(file.id, mask).await?, out.mark());
            attrs::write(mask, &file, &system, out.bool(true).u64(entry.cookie).opaque(&entry.name));
            if out.len_since(start) + LISTING_END_BYTES > room {
                too_small.unless(before != first)?;
                out.truncate(before);
                is_end = false;
                break;
            }
        }
        out.bool(false).bool(is_end);
        too_small.unless(out.len_since(start) <= room)
    }

    /// A joined share that cannot be entered must not spoil the listing: the directory beneath shows.
    async fn stat_entry(&self, directory: FileId, entry: &Entry) -> Done<Attr> {
        let files = &self.server.files;
        match files.look_up(&self.caller, directory, &entry.name).await.map(|found| found.file) {
            Ok(Some(file)) => Ok(file),
            _ => files.stat(&self.caller, entry.id).await.map_err(|fault| match fault {
                Fault::Stale => Status::DELAY,
                fault => fault.into(),
            }),
        }
    }

    /// Those that the client may use, in an order that new shares do not upset.
    async fn list_shares(&self, after: u64) -> Done<Vec<Entry>> {
        let mut entries = Vec::new();
        for share in self.server.files.shares().await? {
            let (id, cookie) = (FileId::root(share.id), (share.identity >> 2) + FIRST_COOKIE);
            if cookie > after {
                match self.server.files.stat(&self.caller, id).await {
                    Ok(top) => entries.push(Entry {
                        name: share.name.into(),
                        cookie,
                        id,
                        kind: top.kind,
                        attr: Some(top),
                    }),
                    Err(Fault::Refused | Fault::Stale) => {}
                    Err(fault) => return Err(fault.into()),
                }
            }
        }
        entries.sort_by_key(|entry| entry.cookie);
        Ok(entries)
    }

    /// It has the space only if `mask` asks for that.
    pub async fn system(&self, file: FileId, mask: Mask) -> Done<System> {
        let space = match mask.meets(Mask::SPACE) && file != PSEUDO_ROOT {
            true => self.server.files.space(&self.caller, file).await?,
            false => Space::default(),
        };
        Ok(System { space, minor_version: self.request.minor_version })
    }
}
