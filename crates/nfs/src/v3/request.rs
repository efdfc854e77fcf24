//! The arguments of NFS 3's procedures. No I/O.

use bytes::Bytes;
use varve_share::{
    Edit, FileId, FileKind, IfExists, MAX_IO_BYTES, MAX_NAME_BYTES, MAX_TARGET_BYTES, New, SetTime, Time,
};

use crate::rpc::{MAX_RECORD_BYTES, Refusal};
use crate::status;
use crate::xdr::{Malformed, Reader};

const MAX_HANDLE_BYTES: usize = 64;

/// Each is about the file or directory whose handle comes first.
#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    GetAttr,
    SetAttr(Edit),
    LookUp {
        name: Bytes,
    },
    Access {
        wanted: u32,
    },
    ReadLink,
    Read {
        offset: u64,
        length: u32,
    },
    Write {
        offset: u64,
        data: Bytes,
    },
    /// Also MKDIR, SYMLINK and MKNOD.
    Create {
        name: Bytes,
        new: New,
    },
    Remove {
        name: Bytes,
        is_directory: bool,
    },
    Rename {
        name: Bytes,
        to: FileId,
        to_name: Bytes,
    },
    Link {
        directory: FileId,
        name: Bytes,
    },
    List {
        cookie: u64,
        most_bytes: u32,
        with_attrs: bool,
    },
    FsStat,
    FsInfo,
    PathConf,
    Commit,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    Rpc(Refusal),
    Status(u32),
}

impl From<Malformed> for Failure {
    fn from(Malformed: Malformed) -> Self {
        Self::Rpc(Refusal::Garbage)
    }
}

pub fn is_change(procedure: u32) -> bool {
    matches!(procedure, 2 | 7..=15)
}

/// How many optional attributes follow the status of a procedure that has failed.
pub fn attributes_on_failure(procedure: u32) -> usize {
    match procedure {
        1 => 0,
        2 | 7..=13 | 21 => 2,
        15 => 3,
        14 => 4,
        _ => 1,
    }
}

pub fn parse(procedure: u32, args: &mut Reader) -> Result<(FileId, Request), Failure> {
    if !(1..=21).contains(&procedure) {
        return Err(Failure::Rpc(Refusal::NoProcedure));
    }
    let file = handle(args)?;
    let request = match procedure {
        1 => Request::GetAttr,
        2 => {
            let edit = edit(args)?;
            Request::SetAttr(Edit { if_changed_at: args.bool()?.then(|| time(args)).transpose()?, ..edit })
        }
        3 => Request::LookUp { name: name(args)? },
        4 => Request::Access { wanted: args.u32()? },
        5 => Request::ReadLink,
        6 => Request::Read { offset: args.u64()?, length: args.u32()?.min(MAX_IO_BYTES) },
        7 => {
            let (offset, length, _stability) = (args.u64()?, args.u32()?, args.count(2)?);
            let mut data = args.opaque(MAX_RECORD_BYTES)?;
            if data.len() != length as usize {
                return Err(Failure::Status(status::INVAL));
            }
            data.truncate(MAX_IO_BYTES as usize);
            Request::Write { offset, data }
        }
        8..=11 => Request::Create { name: name(args)?, new: new(procedure, args)? },
        12 | 13 => Request::Remove { name: name(args)?, is_directory: procedure == 13 },
        14 => Request::Rename { name: name(args)?, to: handle(args)?, to_name: name(args)? },
        15 => Request::Link { directory: handle(args)?, name: name(args)? },
        16 | 17 => {
            // Cookies hold for ever, and need no verifier.
            let (cookie, _verifier, with_attrs) = (args.u64()?, args.u64()?, procedure == 17);
            if with_attrs {
                // A hint at how much of the reply should be names. Filling it saves round trips.
                args.u32()?;
            }
            Request::List { cookie, most_bytes: args.u32()?, with_attrs }
        }
        18 => Request::FsStat,
        19 => Request::FsInfo,
        20 => Request::PathConf,
        _ => {
            let _range = (args.u64()?, args.u32()?);
            Request::Commit
        }
    };
    Ok((file, request))
}

fn handle(args: &mut Reader) -> Result<FileId, Failure> {
    FileId::from_handle(args.slice(MAX_HANDLE_BYTES)?).ok_or(Failure::Status(status::BADHANDLE))
}

fn name(args: &mut Reader) -> Result<Bytes, Failure> {
    text(args, MAX_NAME_BYTES)
}

fn text(args: &mut Reader, most: usize) -> Result<Bytes, Failure> {
    Some(args.opaque(MAX_RECORD_BYTES)?)
        .filter(|text| text.len() <= most)
        .ok_or(Failure::Status(status::NAMETOOLONG))
}

fn time(args: &mut Reader) -> Result<Time, Failure> {
    let time = Time { seconds: args.u32()?.into(), nanos: args.u32()? };
    (time.nanos < 1_000_000_000).then_some(time).ok_or(Failure::Status(status::INVAL))
}

fn set_time(args: &mut Reader) -> Result<Option<SetTime>, Failure> {
    Ok(match args.count(2)? {
        0 => None,
        1 => Some(SetTime::Now),
        _ => Some(SetTime::To(time(args)?)),
    })
}

fn edit(args: &mut Reader) -> Result<Edit, Failure> {
    Ok(Edit {
        mode: args.optional(Reader::u32)?.map(|mode| mode & 0o7777),
        // As with `chown`, the highest id leaves it unchanged.
        uid: args.optional(Reader::u32)?.filter(|&id| id != u32::MAX),
        gid: args.optional(Reader::u32)?.filter(|&id| id != u32::MAX),
        size_bytes: args.optional(Reader::u64)?,
        accessed: set_time(args)?,
        modified: set_time(args)?,
        if_changed_at: None,
    })
}

fn new(procedure: u32, args: &mut Reader) -> Result<New, Failure> {
    let mut new = New::default();
    new.kind = match procedure {
        8 => {
            new.if_exists = match args.count(2)? {
                0 => IfExists::Keep,
                1 => IfExists::Fail,
                _ => return Ok(New { if_exists: IfExists::Verify(args.u64()?), ..new }),
            };
            FileKind::File
        }
        9 => FileKind::Directory,
        10 => FileKind::Symlink,
        _ => match args.u32()? {
            3 => FileKind::BlockDevice,
            4 => FileKind::CharacterDevice,
            6 => FileKind::Socket,
            7 => FileKind::Fifo,
            _ => return Err(Failure::Status(status::BADTYPE)),
        },
    };
    new.edit = edit(args)?;
    if new.kind != FileKind::File {
        new.edit.size_bytes = None;
    }
    match new.kind {
        FileKind::Symlink => new.target = text(args, MAX_TARGET_BYTES)?.to_vec(),
        FileKind::BlockDevice | FileKind::CharacterDevice => new.device = (args.u32()?, args.u32()?),
        _ => {}
    }
    Ok(new)
}
