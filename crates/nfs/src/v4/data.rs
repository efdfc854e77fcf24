//! The operations on a file's contents and attributes.

use bytes::Bytes;
use varve_share::{Attr, Fault, FileId, FileKind, MAX_IO_BYTES, may};

use super::attrs::{self, Mask, Settings};
use super::compound::{Compound, Handle};
use super::names::PSEUDO_ROOT;
use super::states::{READ, Stateid, WRITE};
use super::status::{Done, Status};
use crate::xdr::Writer;

pub const FILE_SYNC: u32 = 2;
/// It never changes, as no acknowledged write is ever lost.
pub const WRITE_VERIFIER: u64 = 1;
/// What a read's result has besides its data, padding included.
const READ_RESULT_BYTES: usize = 12;

/// Each bit of `ACCESS`, and what it takes of a directory and of any other file.
const ACCESS_BITS: [(u32, Option<u32>, Option<u32>); 9] = [
    (0x01, Some(may::READ), Some(may::READ)),
    (0x02, Some(may::EXECUTE), None),
    (0x04, Some(may::WRITE | may::EXECUTE), Some(may::WRITE)),
    (0x08, Some(may::WRITE | may::EXECUTE), Some(may::WRITE)),
    (0x10, Some(may::WRITE | may::EXECUTE), None),
    (0x20, None, Some(may::EXECUTE)),
    (0x40, Some(may::READ), Some(may::READ)),
    (0x80, Some(may::WRITE), Some(may::WRITE)),
    (0x100, Some(may::READ), Some(may::READ)),
];
/// The others are about extended attributes.
const ACCESS_BITS_OF_4_1: u32 = 0x3f;

pub fn check_regular(file: &Attr) -> Done {
    match file.kind {
        FileKind::File => Ok(()),
        FileKind::Directory => Err(Status::ISDIR),
        FileKind::Symlink => Err(Status::SYMLINK),
        _ => Err(Status::WRONG_TYPE),
    }
}

impl Compound<'_> {
    /// The current file, and the bits of [`may`] that the caller has to it.
    pub async fn rights(&mut self) -> Done<(Attr, u32)> {
        let (attr, rights) = match (self.attr.zip(self.rights), self.file()?) {
            (Some(known), _) => known,
            (None, PSEUDO_ROOT) => (self.stat().await?, may::READ | may::EXECUTE),
            (None, file) => self.server.files.access(&self.caller, file).await?,
        };
        (self.attr, self.rights) = (Some(attr), Some(rights));
        Ok((attr, rights))
    }

    pub async fn access(&mut self, asked: u32, out: &mut Writer) -> Done {
        let (file, rights) = self.rights().await?;
        let asked = if self.request.minor_version == 1 { asked & ACCESS_BITS_OF_4_1 } else { asked };
        let (mut known, mut granted) = (0, 0);
        for (bit, of_directory, of_file) in ACCESS_BITS {
            if let Some(needed) = if file.kind == FileKind::Directory { of_directory } else { of_file } {
                known |= bit;
                granted |= if rights & needed == needed { bit } else { 0 };
            }
        }
        out.u32(asked & known).u32(asked & granted);
        Ok(())
    }

    pub async fn get_attr(&mut self, mask: Mask, out: &mut Writer) -> Done {
        let file = self.stat().await?;
        attrs::write(mask, &file, &self.system(file.id, mask).await?, out);
        Ok(())
    }

    pub async fn verify(&mut self, mask: Mask, expected: &[u8], wants_same: bool) -> Done {
        let (file, mut found) = (self.stat().await?, Writer::default());
        let start = found.mark();
        attrs::write_values(mask, &file, &self.system(file.id, mask).await?, &mut found);
        let otherwise = if wants_same { Status::NOT_SAME } else { Status::SAME };
        otherwise.unless((found.copy_since(start) == expected) == wants_same)
    }

    pub async fn set_attr(&mut self, stateid: Stateid, settings: &Settings, out: &mut Writer) -> Done {
        let file = self.real_file(Status::ROFS)?;
        if settings.edit.size_bytes.is_some() {
            self.admit(self.current, stateid, WRITE).await?;
        }
        let changed = self.server.files.edit(&self.changer(), file, settings.edit).await?;
        self.learn(changed.after);
        settings.mask.write(out);
        Ok(())
    }

    pub async fn read_link(&mut self, out: &mut Writer) -> Done {
        match self.server.files.read_link(&self.caller, self.real_file(Status::WRONG_TYPE)?).await {
            Err(Fault::Invalid | Fault::IsDirectory) => Err(Status::WRONG_TYPE),
            target => Ok(_ = out.opaque(&target?)),
        }
    }

    /// Checks the stateid of a read or write. The share checks the caller's permissions.
    pub async fn admit(&mut self, handle: Option<Handle>, stateid: Stateid, access: u32) -> Done<FileId> {
        let handle = handle.ok_or(Status::NOFILEHANDLE)?;
        let (file, stateid) = (handle.file, handle.resolve(stateid)?);
        Status::ISDIR.unless(file != PSEUDO_ROOT)?;
        let (client, states) = (self.client()?, &self.server.states);
        match stateid {
            Stateid::BYPASS if access == READ => {}
            Stateid::ANONYMOUS | Stateid::BYPASS => {
                Status::LOCKED.unless(!states.borrow().is_denied(file, None, access, 0))?
            }
            _ => {
                states.borrow().valid_for(&client, stateid, file)?;
                // That may find the client's locks lost.
                let tenancy = self.server.tenancy(&client, file.share).await?;
                let states = states.borrow();
                if states.on(file).any(|state| state.is_of(&client) && !state.held.is_empty()) {
                    self.under = tenancy.term().map(|term| (client.holder, term));
                }
                let opened = states.access(states.valid_for(&client, stateid, file)?);
                // A client that writes part of a page reads the rest.
                Status::OPENMODE.unless(access == READ || opened & WRITE != 0)?;
            }
        }
        Ok(file)
    }

    /// Version 4 says what the file is instead, if it is not a regular one.
    async fn file_status(&mut self, fault: Fault) -> Status {
        match fault {
            Fault::Invalid => {
                self.stat().await.and_then(|file| check_regular(&file)).err().unwrap_or(Status::INVAL)
            }
            fault => fault.into(),
        }
    }

    pub async fn read(&mut self, stateid: Stateid, offset: u64, count: u32, out: &mut Writer) -> Done {
        let file = self.admit(self.current, stateid, READ).await?;
        let count = count.min(MAX_IO_BYTES);
        let length = (count as usize).min(self.room(out).saturating_sub(READ_RESULT_BYTES));
        self.limit.1.unless(length > 0 || count == 0)?;
        let data = match self.server.files.read(&self.caller, file, offset, length as u32).await {
            Ok(data) => data,
            Err(fault) => return Err(self.file_status(fault).await),
        };
        out.bool(offset.saturating_add(length as u64) >= data.file.size_bytes).payload(data.bytes);
        self.learn(data.file);
        Ok(())
    }

    pub async fn write(&mut self, stateid: Stateid, offset: u64, data: &Bytes, out: &mut Writer) -> Done {
        let file = self.admit(self.current, stateid, WRITE).await?;
        let length = data.len().min(MAX_IO_BYTES as usize);
        match self.server.files.write(&self.changer(), file, offset, data.slice(..length)).await {
            Ok(changed) => self.learn(changed.after),
            Err(fault) => return Err(self.file_status(fault).await),
        }
        out.u32(length as u32).u32(FILE_SYNC).u64(WRITE_VERIFIER);
        Ok(())
    }

    pub async fn commit(&mut self, offset: u64, count: u32, out: &mut Writer) -> Done {
        check_regular(&self.stat().await?)?;
        Status::INVAL.unless(offset.checked_add(count.into()).is_some())?;
        out.u64(WRITE_VERIFIER);
        Ok(())
    }
}
