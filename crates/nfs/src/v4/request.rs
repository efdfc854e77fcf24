//! Compounds as they arrive. No I/O.
//!
//! An operation that cannot be read, or is not offered, ends the compound: it is kept as its error,
//! which the client gets once those before it have run. Nothing here copies the request's bytes.

use bytes::Bytes;
use varve_share::{FileId, FileKind, IfExists, LockMode, MAX_NAME_BYTES, MAX_TARGET_BYTES, New};

use super::attrs::{self, Mask, Settings};
use super::extras::{self, Extra};
use super::repeats::Intent;
use super::states::{BOTH, Stateid};
use super::status::{Done, Status};
use crate::once;
use crate::rpc::{AUTH_NONE, AUTH_SYS, MAX_RECORD_BYTES};
use crate::xdr::{Malformed, Parsed, Reader};

pub const MAX_OPERATIONS: usize = 64;
/// Of tags, and the names of clients and owners.
const MAX_OPAQUE_BYTES: usize = 1024;
const MAX_HANDLE_BYTES: usize = 128;
const MAX_TESTED_STATEIDS: usize = 1024;
const MAX_CALLBACK_FLAVORS: usize = 16;
/// So much of a request tells a retry from another request on the same slot.
const DIGESTED_BYTES: usize = 512;
/// Of all attributes at once.
const MAX_PLAIN_RESULT_BYTES: usize = 512;
const RPCSEC_GSS: u32 = 6;

pub mod code {
    pub const ACCESS: u32 = 3;
    pub const CLOSE: u32 = 4;
    pub const COMMIT: u32 = 5;
    pub const CREATE: u32 = 6;
    pub const GETATTR: u32 = 9;
    pub const GETFH: u32 = 10;
    pub const LINK: u32 = 11;
    pub const LOCK: u32 = 12;
    pub const LOCKT: u32 = 13;
    pub const LOCKU: u32 = 14;
    pub const LOOKUP: u32 = 15;
    pub const LOOKUPP: u32 = 16;
    pub const NVERIFY: u32 = 17;
    pub const OPEN: u32 = 18;
    pub const OPEN_DOWNGRADE: u32 = 21;
    pub const PUTFH: u32 = 22;
    pub const PUTPUBFH: u32 = 23;
    pub const PUTROOTFH: u32 = 24;
    pub const READ: u32 = 25;
    pub const READDIR: u32 = 26;
    pub const READLINK: u32 = 27;
    pub const REMOVE: u32 = 28;
    pub const RENAME: u32 = 29;
    pub const RESTOREFH: u32 = 31;
    pub const SAVEFH: u32 = 32;
    pub const SECINFO: u32 = 33;
    pub const SETATTR: u32 = 34;
    pub const VERIFY: u32 = 37;
    pub const WRITE: u32 = 38;
    pub const BACKCHANNEL_CTL: u32 = 40;
    pub const BIND_CONN_TO_SESSION: u32 = 41;
    pub const EXCHANGE_ID: u32 = 42;
    pub const CREATE_SESSION: u32 = 43;
    pub const DESTROY_SESSION: u32 = 44;
    pub const FREE_STATEID: u32 = 45;
    pub const SECINFO_NO_NAME: u32 = 52;
    pub const SEQUENCE: u32 = 53;
    pub const SET_SSV: u32 = 54;
    pub const TEST_STATEID: u32 = 55;
    pub const DESTROY_CLIENTID: u32 = 57;
    pub const RECLAIM_COMPLETE: u32 = 58;
    pub const ILLEGAL: u32 = 10044;
}

pub struct Request {
    pub tag: Bytes,
    pub minor_version: u32,
    /// Of the whole call.
    pub bytes: usize,
    /// How many operations it claims to have.
    pub count: usize,
    /// Each with its code.
    pub operations: Vec<(u32, Done<Operation>)>,
    /// Of what follows the first operation.
    pub digest: u32,
    /// Its first change to a directory.
    pub intent: Option<Intent>,
}

pub enum Operation {
    Access(u32),
    BackchannelControl,
    BindConnection { session: u64, directions: u32 },
    Close(Stateid),
    Commit { offset: u64, count: u32 },
    Create { name: Bytes, new: Box<New>, mask: Mask },
    CreateSession(CreateSession),
    DestroyClient(u64),
    DestroySession(u64),
    Downgrade { stateid: Stateid, access: u32, deny: u32 },
    ExchangeId { verifier: u64, owner: Bytes, flags: u32 },
    Extra(Extra),
    FreeStateid(Stateid),
    GetAttr(Mask),
    GetHandle,
    Link(Bytes),
    Lock(LockRequest),
    LookUp(Bytes),
    LookUpParent,
    Open(Box<Open>),
    PutHandle(FileId),
    Read { stateid: Stateid, offset: u64, count: u32 },
    ReadDirectory { cookie: u64, most_bytes: u32, mask: Mask },
    ReadLink,
    ReclaimComplete { is_for_one: bool },
    Remove(Bytes),
    Rename(Bytes, Bytes),
    RestoreHandle,
    SaveHandle,
    Security(Bytes),
    SecurityNoName { of_parent: bool },
    Sequence(Sequence),
    SetAttr(Stateid, Settings),
    TestLock { span: Span, owner: u64 },
    TestStateids(Vec<Stateid>),
    Unlock { stateid: Stateid, span: Span },
    Verify { mask: Mask, values: Reader, wants_same: bool },
    Write { stateid: Stateid, offset: u64, data: Bytes },
}

#[derive(Clone, Copy)]
pub struct Sequence {
    pub session: u64,
    pub number: u32,
    pub slot: u32,
    pub must_cache: bool,
}

#[derive(Clone, Copy)]
pub struct Channel {
    pub request_bytes: u32,
    pub reply_bytes: u32,
    pub cached_bytes: u32,
    pub operations: u32,
    pub slots: u32,
}

pub struct CreateSession {
    pub client: u64,
    pub number: u32,
    pub flags: u32,
    pub fore: Channel,
    pub back: Channel,
}

pub struct Open {
    pub access: u32,
    pub deny: u32,
    /// What it says about delegations.
    pub wish: u32,
    pub owner: u64,
    pub create: Option<(IfExists, Settings)>,
    pub claim: Claim,
}

pub enum Claim {
    Name(Bytes),
    Handle,
    Previous,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub mode: LockMode,
    pub may_wait: bool,
    pub first: u64,
    pub last: u64,
}

pub struct LockRequest {
    pub span: Span,
    pub is_reclaim: bool,
    /// An open's if there is an owner, and else a lock's.
    pub stateid: Stateid,
    pub owner: Option<u64>,
}

impl Request {
    pub fn read(mut args: Reader) -> Parsed<Self> {
        let bytes = args.position() + args.rest().len();
        let (tag, minor_version, count) = (args.opaque(MAX_OPAQUE_BYTES)?, args.u32()?, args.u32()? as usize);
        let mut request =
            Self { tag, minor_version, bytes, count, operations: Vec::new(), digest: 0, intent: None };
        let (mut after_first, mut directory) = (args.position(), None);
        for index in 0..if request.is_spoken() { count.min(MAX_OPERATIONS) } else { 0 } {
            let (start, code) = (args.position(), args.u32()?);
            let operation = Operation::read(code, minor_version, &mut args);
            match &operation {
                _ if index == 0 => {
                    let rest = args.rest();
                    request.digest =
                        varve_io::crc32c(&rest[..rest.len().min(DIGESTED_BYTES)]) ^ rest.len() as u32;
                    after_first = args.position();
                }
                Ok(Operation::PutHandle(file)) => directory = Some(*file),
                Ok(operation) if request.intent.is_none() => {
                    let (before, own) = args.since(after_first).split_at(start - after_first);
                    let digest = operation.essence(own).map(|essence| once::hash(&[before, &essence]));
                    request.intent = digest.map(|digest| Intent { index, directory, digest });
                }
                _ => {}
            }
            let is_last = operation.is_err();
            let code = if matches!(operation, Err(Status::OP_ILLEGAL)) { code::ILLEGAL } else { code };
            request.operations.push((code, operation));
            if is_last {
                break;
            }
        }
        Ok(request)
    }

    pub fn is_spoken(&self) -> bool {
        matches!(self.minor_version, 1 | 2)
    }

    pub fn most_reply_bytes(&self) -> usize {
        let results = self.operations.iter().map(|(_, operation)| match operation {
            Ok(Operation::Read { count: bytes, .. } | Operation::ReadDirectory { most_bytes: bytes, .. }) => {
                *bytes as usize
            }
            Ok(Operation::Extra(extra)) => extra.most_result_bytes(),
            Ok(Operation::ReadLink) => MAX_TARGET_BYTES,
            Ok(Operation::TestStateids(stateids)) => 4 * stateids.len(),
            _ => 0,
        });
        self.tag.len() + results.map(|bytes| bytes + MAX_PLAIN_RESULT_BYTES).sum::<usize>()
    }
}

impl Operation {
    /// If it changes a directory: what stays the same when it is sent anew under another client id.
    fn essence(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Create { .. } | Self::Link(_) | Self::Remove(_) | Self::Rename(..) => Some(bytes.to_vec()),
            Self::Open(open) => match (&open.create, &open.claim) {
                (Some((if_exists, _)), Claim::Name(name)) => {
                    let how = [code::OPEN as u8, u8::from(*if_exists == IfExists::Keep)];
                    Some([&how[..], &open.owner.to_be_bytes(), name].concat())
                }
                _ => None,
            },
            _ => None,
        }
    }

    fn read(code: u32, minor_version: u32, args: &mut Reader) -> Done<Self> {
        Ok(match code {
            code::ACCESS => Self::Access(args.u32()?),
            code::CLOSE => Self::Close(Stateid::read(skip(args, 1)?)?),
            code::COMMIT => Self::Commit { offset: args.u64()?, count: args.u32()? },
            code::CREATE => read_create(args)?,
            code::GETATTR => Self::GetAttr(Mask::read_wanted(args, minor_version)?),
            code::GETFH => Self::GetHandle,
            code::LINK => Self::Link(read_name(args)?),
            code::LOCK => Self::Lock(read_lock(args)?),
            code::LOCKT => Self::TestLock { span: read_span(args.u32()?, args)?, owner: read_owner(args)? },
            code::LOCKU => {
                let kind = args.u32()?;
                Self::Unlock { stateid: Stateid::read(skip(args, 1)?)?, span: read_span(kind, args)? }
            }
            code::LOOKUP => Self::LookUp(read_name(args)?),
            code::LOOKUPP => Self::LookUpParent,
            code::NVERIFY | code::VERIFY => {
                let (mask, values) = attrs::read_expected(args)?;
                Self::Verify { mask, values, wants_same: code == code::VERIFY }
            }
            code::OPEN => Self::Open(Box::new(read_open(args)?)),
            code::OPEN_DOWNGRADE => {
                let stateid = Stateid::read(args)?;
                Self::Downgrade { stateid, access: skip(args, 1)?.u32()? & 0xff, deny: args.u32()? }
            }
            code::PUTFH => {
                Self::PutHandle(FileId::from_handle(args.slice(MAX_HANDLE_BYTES)?).ok_or(Status::BADHANDLE)?)
            }
            code::PUTPUBFH | code::PUTROOTFH => Self::PutHandle(super::names::PSEUDO_ROOT),
            code::READ => {
                Self::Read { stateid: Stateid::read(args)?, offset: args.u64()?, count: args.u32()? }
            }
            code::READDIR => Self::ReadDirectory {
                cookie: args.u64()?,
                most_bytes: skip(args, 3)?.u32()?,
                mask: Mask::read_wanted(args, minor_version)?,
            },
            code::READLINK => Self::ReadLink,
            code::REMOVE => Self::Remove(read_name(args)?),
            code::RENAME => Self::Rename(read_name(args)?, read_name(args)?),
            code::RESTOREFH => Self::RestoreHandle,
            code::SAVEFH => Self::SaveHandle,
            code::SECINFO => Self::Security(read_name(args)?),
            code::SETATTR => Self::SetAttr(Stateid::read(args)?, Settings::read(args)?),
            code::WRITE => {
                let (stateid, offset, _stability) = (Stateid::read(args)?, args.u64()?, args.count(2)?);
                Self::Write { stateid, offset, data: args.opaque(MAX_RECORD_BYTES)? }
            }
            code::BACKCHANNEL_CTL => skip_callback(args).map(|()| Self::BackchannelControl)?,
            code::BIND_CONN_TO_SESSION => {
                let (session, directions, _rdma) = (read_session(args)?, args.u32()?, args.bool()?);
                Self::BindConnection { session, directions }
            }
            code::EXCHANGE_ID => read_exchange(args)?,
            code::CREATE_SESSION => {
                let (client, number, flags) = (args.u64()?, args.u32()?, args.u32()?);
                let (fore, back) = (read_channel(args)?, read_channel(args)?);
                skip_callback(args)?;
                Self::CreateSession(CreateSession { client, number, flags, fore, back })
            }
            code::DESTROY_SESSION => Self::DestroySession(read_session(args)?),
            code::FREE_STATEID => Self::FreeStateid(Stateid::read(args)?),
            code::SECINFO_NO_NAME => Self::SecurityNoName { of_parent: args.bool()? },
            code::SEQUENCE => Self::Sequence(Sequence {
                session: read_session(args)?,
                number: args.u32()?,
                slot: args.u32()?,
                must_cache: skip(args, 1)?.bool()?,
            }),
            // No client has been given the protection that it belongs to.
            code::SET_SSV => return Err(Status::INVAL),
            code::TEST_STATEID => {
                let count = args.count(MAX_TESTED_STATEIDS)?;
                Self::TestStateids((0..count).map(|_| Stateid::read(args)).collect::<Parsed<_>>()?)
            }
            code::DESTROY_CLIENTID => Self::DestroyClient(args.u64()?),
            code::RECLAIM_COMPLETE => Self::ReclaimComplete { is_for_one: args.bool()? },
            extras::ALLOCATE..=extras::REMOVEXATTR if minor_version > 1 => {
                Self::Extra(Extra::read(code, args)?)
            }
            _ if (code::ACCESS..code::RECLAIM_COMPLETE).contains(&code) => return Err(Status::NOTSUPP),
            _ => return Err(Status::OP_ILLEGAL),
        })
    }
}

/// Passes fields that version 4.1 ignores, or that this server has no use for.
fn skip(args: &mut Reader, words: usize) -> Parsed<&mut Reader> {
    for _ in 0..words {
        args.u32()?;
    }
    Ok(args)
}

/// The second half of a session's id only pads it.
fn read_session(args: &mut Reader) -> Parsed<u64> {
    Ok(args.u64()? ^ args.u64()?)
}

/// Any bytes will do, as they do through the other protocols: names need not be UTF-8.
fn read_name(args: &mut Reader) -> Done<Bytes> {
    let name = args.opaque(MAX_RECORD_BYTES)?;
    Status::INVAL.unless(!name.is_empty())?;
    Status::NAMETOOLONG.unless(name.len() <= MAX_NAME_BYTES)?;
    Status::BADNAME.unless(name != "." && name != "..")?;
    Status::BADCHAR.unless(!name.contains(&b'/') && !name.contains(&0))?;
    Ok(name)
}

/// Without its client id, which the session implies, and which a restart changes.
fn read_owner(args: &mut Reader) -> Parsed<u64> {
    Ok(once::hash(&[skip(args, 2)?.slice(MAX_OPAQUE_BYTES)?]) as u64)
}

fn read_create(args: &mut Reader) -> Done<Operation> {
    let kind = *attrs::KINDS.get((args.u32()? as usize).wrapping_sub(1)).ok_or(Status::BADTYPE)?;
    let mut new = New { kind, ..New::default() };
    match kind {
        FileKind::File => return Err(Status::BADTYPE),
        FileKind::Symlink => {
            let target = args.slice(MAX_RECORD_BYTES)?;
            Status::INVAL.unless(!target.is_empty())?;
            Status::NAMETOOLONG.unless(target.len() <= MAX_TARGET_BYTES)?;
            new.target = target.to_vec();
        }
        FileKind::BlockDevice | FileKind::CharacterDevice => new.device = (args.u32()?, args.u32()?),
        FileKind::Directory | FileKind::Fifo | FileKind::Socket => {}
    }
    let (name, Settings { mask, edit }) = (read_name(args)?, Settings::read(args)?);
    Ok(Operation::Create { name, new: Box::new(New { edit, ..new }), mask })
}

fn read_open(args: &mut Reader) -> Done<Open> {
    let (asked, deny, owner) = (skip(args, 1)?.u32()?, args.u32()?, read_owner(args)?);
    let (access, wish) = (asked & 0xff, asked >> 8 & 0xff);
    Status::INVAL.unless((1..=BOTH).contains(&access) && deny <= BOTH && wish <= 5 && asked >> 18 == 0)?;
    let create = match args.optional(|args| args.count(3))? {
        None => None,
        Some(0) => Some((IfExists::Keep, Settings::read(args)?)),
        Some(1) => Some((IfExists::Fail, Settings::read(args)?)),
        Some(2) => Some((IfExists::Verify(args.u64()?), Settings::default())),
        Some(_) => Some((IfExists::Verify(args.u64()?), Settings::read(args)?)),
    };
    let claim = match args.count(6)? {
        0 => Claim::Name(read_name(args)?),
        1 if args.u32()? == 0 => Claim::Previous,
        4 => Claim::Handle,
        // The others speak of delegations, and none was ever given.
        1 => return Err(Status::RECLAIM_BAD),
        2 | 5 => return Err(Status::BAD_STATEID),
        _ => return Err(Status::NOTSUPP),
    };
    Status::INVAL.unless(create.is_none() || matches!(claim, Claim::Name(_)))?;
    Ok(Open { access, deny, wish, owner, create, claim })
}

fn read_span(kind: u32, args: &mut Reader) -> Done<Span> {
    let (first, length) = (args.u64()?, args.u64()?);
    let last = match length {
        0 => return Err(Status::INVAL),
        u64::MAX => u64::MAX,
        _ => first.checked_add(length).ok_or(Status::INVAL)? - 1,
    };
    let mode = match kind {
        1 | 3 => LockMode::Read,
        2 | 4 => LockMode::Write,
        _ => return Err(Status::BADXDR),
    };
    Ok(Span { mode, may_wait: kind > 2, first, last })
}

fn read_lock(args: &mut Reader) -> Done<LockRequest> {
    let (kind, is_reclaim) = (args.u32()?, args.bool()?);
    let (span, is_new_owner) = (read_span(kind, args)?, args.bool()?);
    let stateid = Stateid::read(skip(args, is_new_owner.into())?)?;
    skip(args, 1)?;
    Ok(LockRequest { span, is_reclaim, stateid, owner: is_new_owner.then(|| read_owner(args)).transpose()? })
}

fn read_exchange(args: &mut Reader) -> Done<Operation> {
    let (verifier, owner, flags) = (args.u64()?, args.opaque(MAX_OPAQUE_BYTES)?, args.u32()?);
    // Both kinds of state protection need RPCSEC_GSS.
    match args.count(2)? {
        0 => {}
        1 => return Err(Status::INVAL),
        _ => return Err(Status::ENCR_ALG_UNSUPP),
    }
    let is_implementation_named = args.bool()?;
    if is_implementation_named {
        args.slice(MAX_OPAQUE_BYTES)?;
        args.slice(MAX_OPAQUE_BYTES)?;
        skip(args, 3)?;
    }
    Ok(Operation::ExchangeId { verifier, owner, flags })
}

fn read_channel(args: &mut Reader) -> Parsed<Channel> {
    let channel = Channel {
        request_bytes: skip(args, 1)?.u32()?,
        reply_bytes: args.u32()?,
        cached_bytes: args.u32()?,
        operations: args.u32()?,
        slots: args.u32()?,
    };
    args.optional(Reader::u32)?;
    Ok(channel)
}

/// A program's number, and the credentials to call it with.
fn skip_callback(args: &mut Reader) -> Parsed<()> {
    for _ in 0..skip(args, 1)?.count(MAX_CALLBACK_FLAVORS)? {
        match args.u32()? {
            AUTH_NONE => {}
            AUTH_SYS => {
                skip(args, 1)?.slice(MAX_OPAQUE_BYTES)?;
                let groups = skip(args, 2)?.count(16)?;
                skip(args, groups)?;
            }
            RPCSEC_GSS => {
                skip(args, 1)?.slice(MAX_OPAQUE_BYTES)?;
                args.slice(MAX_OPAQUE_BYTES)?;
            }
            _ => return Err(Malformed),
        }
    }
    Ok(())
}
