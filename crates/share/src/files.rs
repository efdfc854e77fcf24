//! What a gateway may do with shares, wherever it runs.
//!
//! Every change is durable on all copies when it returns. Nothing here is cached.

use crate::call::{Answer, Call, Caller};
use crate::fault::{Fault, Outcome};
use crate::file::{
    Attr, Changed, Created, Data, Edit, FileId, Found, Listing, New, Rename, Renamed, ShareId, Space,
    XattrMode,
};
use crate::locks::{HolderId, Lock, Renewal, Standing};
use crate::settings::ShareInfo;
use bytes::Bytes;
use std::rc::Rc;
use varve_io::{LocalFuture, error};

/// A way to the owners of shares. It waits out a change of owner, and repeats what was unanswered.
pub trait Route {
    /// [`Fault::NoEntry`] if there is no such share.
    fn share<'a>(&'a self, name: &'a str) -> LocalFuture<'a, Outcome<ShareInfo>>;

    /// In order of name. Those that are offline are left out.
    fn shares(&self) -> LocalFuture<'_, Outcome<Vec<ShareInfo>>>;

    fn call<'a>(&'a self, caller: &'a Caller, file: FileId, call: Call) -> LocalFuture<'a, Outcome<Answer>>;

    fn read<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        length: u32,
    ) -> LocalFuture<'a, Outcome<Data>>;

    fn write<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        data: Bytes,
    ) -> LocalFuture<'a, Outcome<Changed>>;
}

#[derive(Clone)]
pub struct Files(pub Rc<dyn Route>);

/// Sends a call, and takes apart the one kind of answer that it can have.
macro_rules! ask {
    ($files:ident, $caller:ident, $file:expr, $call:expr, $answer:pat => $value:expr) => {
        match $files.0.call($caller, $file, $call).await? {
            $answer => Ok($value),
            _ => Err(Fault::Storage(error!(Damaged, "the share's owner has answered another question"))),
        }
    };
}

fn check_together(one: FileId, other: FileId) -> Outcome<()> {
    ((one.share, one.view) == (other.share, other.view)).then_some(()).ok_or(Fault::CrossDevice)
}

impl Files {
    /// It does not look at the allow-list: any call on [`FileId::root`] does.
    pub async fn share(&self, name: &str) -> Outcome<ShareInfo> {
        self.0.share(name).await
    }

    pub async fn shares(&self) -> Outcome<Vec<ShareInfo>> {
        self.0.shares().await
    }

    pub async fn stat(&self, caller: &Caller, file: FileId) -> Outcome<Attr> {
        ask!(self, caller, file, Call::Stat, Answer::Attr(attr) => attr)
    }

    /// Which bits of [`crate::may`] the caller has. It never may write what is read-only.
    pub async fn access(&self, caller: &Caller, file: FileId) -> Outcome<(Attr, u32)> {
        ask!(self, caller, file, Call::Access, Answer::Access(attr, bits) => (attr, bits))
    }

    /// Also takes `.`, `..` and `.snapshot`, and crosses into a joined share. A share's top
    /// directory is its own parent.
    pub async fn look_up(&self, caller: &Caller, directory: FileId, name: &[u8]) -> Outcome<Found> {
        let mut found: Found = ask!(self, caller, directory, Call::LookUp { name: name.into() }, Answer::Found(found) => *found)?;
        if let Some(join) = found.joined.take() {
            match self.share(&join.share).await {
                Ok(share) if share.identity == join.identity => {
                    found.file = Some(self.stat(caller, FileId::root(share.id)).await?)
                }
                // It has been deleted, and the empty directory shows.
                Ok(_) | Err(Fault::NoEntry) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(found)
    }

    /// Up to `most` entries, and at most 1,024, from the cookie `after`, or from zero. An entry that
    /// stays in the directory is listed exactly once.
    pub async fn list(
        &self,
        caller: &Caller,
        directory: FileId,
        after: u64,
        most: u32,
        with_attrs: bool,
    ) -> Outcome<Listing> {
        ask!(self, caller, directory, Call::List { after, most, with_attrs }, Answer::Listing(listing) => *listing)
    }

    pub async fn read_link(&self, caller: &Caller, file: FileId) -> Outcome<Vec<u8>> {
        ask!(self, caller, file, Call::ReadLink, Answer::Bytes(target) => target)
    }

    /// At most [`crate::MAX_IO_BYTES`]. Over NFS a file's owner may read and write it whatever its mode.
    pub async fn read(&self, caller: &Caller, file: FileId, offset: u64, length: u32) -> Outcome<Data> {
        self.0.read(caller, file, offset, length).await
    }

    /// At most [`crate::MAX_IO_BYTES`]. Writes that do not share a block run side by side.
    pub async fn write(&self, caller: &Caller, file: FileId, offset: u64, data: Bytes) -> Outcome<Changed> {
        self.0.write(caller, file, offset, data).await
    }

    /// The next hole, or the next data. `None` from the end of the file on, or if no data follows.
    pub async fn seek(&self, caller: &Caller, file: FileId, offset: u64, hole: bool) -> Outcome<Option<u64>> {
        ask!(self, caller, file, Call::Seek { offset, hole }, Answer::Offset(offset) => offset)
    }

    pub async fn space(&self, caller: &Caller, file: FileId) -> Outcome<Space> {
        ask!(self, caller, file, Call::Space, Answer::Space(space) => space)
    }

    pub async fn edit(&self, caller: &Caller, file: FileId, edit: Edit) -> Outcome<Changed> {
        ask!(self, caller, file, Call::Edit(edit), Answer::Changed(changed) => *changed)
    }

    /// A file of any kind. It takes the group of a set-group-id directory.
    pub async fn create(
        &self,
        caller: &Caller,
        directory: FileId,
        name: &[u8],
        new: New,
    ) -> Outcome<Created> {
        ask!(self, caller, directory, Call::Create { name: name.into(), new: new.into() }, Answer::Created(created) => *created)
    }

    pub async fn link(
        &self,
        caller: &Caller,
        file: FileId,
        directory: FileId,
        name: &[u8],
    ) -> Outcome<Created> {
        check_together(file, directory)?;
        ask!(self, caller, directory, Call::Link { inode: file.inode, name: name.into() }, Answer::Created(created) => *created)
    }

    /// `is_directory` says what the name must lead to, if that matters. Returns the directory.
    pub async fn remove(
        &self,
        caller: &Caller,
        directory: FileId,
        name: &[u8],
        is_directory: Option<bool>,
    ) -> Outcome<Changed> {
        ask!(self, caller, directory, Call::Remove { name: name.into(), directory: is_directory }, Answer::Changed(changed) => *changed)
    }

    pub async fn rename(
        &self,
        caller: &Caller,
        (from, name): (FileId, &[u8]),
        (to, to_name): (FileId, &[u8]),
        how: Rename,
    ) -> Outcome<Renamed> {
        check_together(from, to)?;
        let call = Call::Rename { name: name.into(), to: to.inode, to_name: to_name.into(), how };
        ask!(self, caller, from, call, Answer::Renamed(renamed) => *renamed)
    }

    pub async fn get_xattr(&self, caller: &Caller, file: FileId, name: &[u8]) -> Outcome<Vec<u8>> {
        ask!(self, caller, file, Call::GetXattr { name: name.into() }, Answer::Bytes(value) => value)
    }

    pub async fn list_xattrs(&self, caller: &Caller, file: FileId) -> Outcome<Vec<Vec<u8>>> {
        ask!(self, caller, file, Call::ListXattrs, Answer::Names(names) => names)
    }

    /// Without a value, it removes the attribute.
    pub async fn set_xattr(
        &self,
        caller: &Caller,
        file: FileId,
        name: &[u8],
        value: Option<Vec<u8>>,
        mode: XattrMode,
    ) -> Outcome<Changed> {
        ask!(self, caller, file, Call::SetXattr { name: name.into(), value, mode }, Answer::Changed(changed) => *changed)
    }

    /// `zero` makes the range a hole, and `grow` extends the file to its end. No space is set aside.
    pub async fn allocate(
        &self,
        caller: &Caller,
        file: FileId,
        (offset, length): (u64, u64),
        zero: bool,
        grow: bool,
    ) -> Outcome<Changed> {
        ask!(self, caller, file, Call::Allocate { offset, length, zero, grow }, Answer::Changed(changed) => *changed)
    }

    /// Copies within a share, or from one of its snapshots, and says how much: it may be a first
    /// part, and is zero only at the source's end. Whole blocks at like offsets go by reference.
    pub async fn copy(
        &self,
        caller: &Caller,
        (from, from_offset): (FileId, u64),
        (to, offset): (FileId, u64),
        length: u64,
    ) -> Outcome<(Changed, u64)> {
        if from.share != to.share {
            return Err(Fault::CrossDevice);
        }
        ask!(self, caller, to, Call::Copy { offset, from, from_offset, length }, Answer::Copied(changed, bytes) => (*changed, bytes))
    }

    /// Makes a holder known to a share, or keeps it known. It comes before the holder's opens and locks.
    pub async fn renew(&self, caller: &Caller, share: ShareId, renewal: Renewal) -> Outcome<Standing> {
        ask!(self, caller, FileId::root(share), Call::Renew(renewal), Answer::Standing(standing) => standing)
    }

    /// Drops all the holder's locks and open files.
    pub async fn leave(&self, caller: &Caller, share: ShareId, holder: HolderId) -> Outcome<()> {
        ask!(self, caller, FileId::root(share), Call::Leave(holder), Answer::Done => ())
    }

    /// Keeps the file alive if it is unlinked. It checks no permission, and writes nothing. Opens are
    /// not counted, so a holder closes with its last, and sends no open while that is under way.
    pub async fn open(&self, caller: &Caller, file: FileId, holder: HolderId) -> Outcome<Attr> {
        ask!(self, caller, file, Call::Open(holder), Answer::Attr(attr) => attr)
    }

    pub async fn close(&self, caller: &Caller, file: FileId, holder: HolderId) -> Outcome<()> {
        ask!(self, caller, file, Call::Close(holder), Answer::Done => ())
    }

    /// Returns the lock that is in the way, if it is not granted. With `wait` the owner first waits
    /// for up to half a second. Asking for what is held already changes nothing.
    pub async fn lock(&self, caller: &Caller, file: FileId, lock: Lock, wait: bool) -> Outcome<Option<Lock>> {
        ask!(self, caller, file, Call::Lock { lock, wait }, Answer::Conflict(other) => other)
    }

    /// All that the holder has in the share.
    pub async fn locks(
        &self,
        caller: &Caller,
        share: ShareId,
        holder: HolderId,
    ) -> Outcome<Vec<(FileId, Lock)>> {
        ask!(self, caller, FileId::root(share), Call::Locks(holder), Answer::Locks(locks) => locks)
    }

    pub async fn test_lock(&self, caller: &Caller, file: FileId, lock: Lock) -> Outcome<Option<Lock>> {
        ask!(self, caller, file, Call::TestLock(lock), Answer::Conflict(other) => other)
    }
}
