//! The headers of ONC RPC (RFC 5531). No I/O.
//!
//! A reply starts with its record mark, and is always one fragment.

use std::net::IpAddr;

use varve_share::{Caller, Credentials, Via};

use crate::budget::Room;
use crate::xdr::{Malformed, Mark, Parsed, Reader, Writer};

/// The longest call that is taken, and the longest reply that may be made: one transfer, and room
/// for what comes with it.
pub const MAX_RECORD_BYTES: usize = varve_share::MAX_IO_BYTES as usize + (16 << 10);
/// In a record mark.
pub const LAST_FRAGMENT: u32 = 1 << 31;
pub const AUTH_NONE: u32 = 0;
pub const AUTH_SYS: u32 = 1;
/// The user and group of a call without credentials.
pub const NOBODY: u32 = 65534;

const VERSION: u32 = 2;
const CALL: u32 = 0;
const REPLY: u32 = 1;
const ACCEPTED: u32 = 0;
const DENIED: u32 = 1;
const MAX_AUTH_BYTES: usize = 400;
const MAX_MACHINE_NAME_BYTES: usize = 255;
const MAX_GROUPS: usize = 16;
/// Enough for all replies but listings.
const USUAL_REPLY_BYTES: usize = 384;

pub struct Call {
    pub peer: IpAddr,
    /// The address that the client has connected to.
    pub local: IpAddr,
    pub xid: u32,
    pub program: u32,
    pub version: u32,
    pub procedure: u32,
    pub credentials: Credentials,
    /// A hash of the name that the client gives its machine.
    pub machine: u32,
    pub room: Room,
}

/// Why a call is not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    RpcVersion,
    BadCredentials,
    BadVerifier,
    NoProgram,
    ProgramVersion {
        lowest: u32,
        highest: u32,
    },
    NoProcedure,
    Garbage,
    SystemError,
    /// A change may have taken effect. Told to try later, a client would send it under another xid, so
    /// it is tried again here, and then the connection is closed for the client to retransmit.
    InDoubt,
}

impl From<Malformed> for Refusal {
    fn from(Malformed: Malformed) -> Self {
        Self::Garbage
    }
}

pub enum Header {
    Call(Call),
    Refused {
        xid: u32,
        why: Refusal,
    },
    /// Nothing was asked, so it is ignored.
    Reply,
}

impl Call {
    /// Without a [`varve_share::Once`].
    pub fn caller(&self) -> Caller {
        Caller { via: Via::Nfs(self.peer), credentials: self.credentials.clone(), once: None, under: None }
    }
}

/// Leaves `record` at the arguments. It fails only if the record is not RPC at all.
pub fn read_header(record: &mut Reader, peer: IpAddr) -> Parsed<Header> {
    let xid = record.u32()?;
    match record.u32()? {
        CALL => {}
        REPLY => return Ok(Header::Reply),
        _ => return Err(Malformed),
    }
    let refused = |why| Ok(Header::Refused { xid, why });
    if record.u32()? != VERSION {
        return refused(Refusal::RpcVersion);
    }
    let (program, version, procedure) = (record.u32()?, record.u32()?, record.u32()?);
    let Ok((credentials, machine)) = read_credentials(record) else {
        return refused(Refusal::BadCredentials);
    };
    if record.u32() != Ok(AUTH_NONE) || record.slice(MAX_AUTH_BYTES).is_err() {
        return refused(Refusal::BadVerifier);
    }
    let room = Room::default();
    Ok(Header::Call(Call { peer, local: peer, xid, program, version, procedure, credentials, machine, room }))
}

fn read_credentials(record: &mut Reader) -> Parsed<(Credentials, u32)> {
    let flavor = record.u32()?;
    let mut body = Reader::new(record.opaque(MAX_AUTH_BYTES)?);
    match flavor {
        AUTH_NONE => Ok((Credentials { uid: NOBODY, gid: NOBODY, groups: Vec::new() }, 0)),
        AUTH_SYS => {
            // To `chown`, the highest id means "unchanged", so no file may come to have it.
            let id = |body: &mut Reader| body.u32().map(|id| if id == u32::MAX { NOBODY } else { id });
            let _stamp = body.u32()?;
            let machine = varve_io::crc32c(body.slice(MAX_MACHINE_NAME_BYTES)?);
            let (uid, gid) = (id(&mut body)?, id(&mut body)?);
            let groups = (0..body.count(MAX_GROUPS)?).map(|_| id(&mut body)).collect::<Parsed<_>>()?;
            Ok((Credentials { uid, gid, groups }, machine))
        }
        _ => Err(Malformed),
    }
}

/// The header of a successful reply. The results follow, and then [`seal`].
pub fn accept(xid: u32) -> Writer {
    let mut out = Writer::with_capacity(USUAL_REPLY_BYTES);
    out.u32(0).u32(xid).u32(REPLY).u32(ACCEPTED).u32(AUTH_NONE).u32(0).u32(0);
    out
}

/// A whole reply, but for [`seal`].
pub fn refuse(xid: u32, why: Refusal) -> Writer {
    let mut out = Writer::default();
    out.u32(0).u32(xid).u32(REPLY);
    let words: &[u32] = match why {
        Refusal::RpcVersion => &[DENIED, 0, VERSION, VERSION],
        Refusal::BadCredentials => &[DENIED, 1, 1],
        Refusal::BadVerifier => &[DENIED, 1, 3],
        Refusal::NoProgram => &[ACCEPTED, AUTH_NONE, 0, 1],
        Refusal::ProgramVersion { lowest, highest } => &[ACCEPTED, AUTH_NONE, 0, 2, lowest, highest],
        Refusal::NoProcedure => &[ACCEPTED, AUTH_NONE, 0, 3],
        Refusal::Garbage => &[ACCEPTED, AUTH_NONE, 0, 4],
        Refusal::SystemError | Refusal::InDoubt => &[ACCEPTED, AUTH_NONE, 0, 5],
    };
    for &word in words {
        out.u32(word);
    }
    out
}

/// Fills in the record mark.
pub fn seal(out: &mut Writer) {
    out.patch(Mark::default(), LAST_FRAGMENT | (out.len() - 4) as u32);
}

/// The header of a call without credentials. The arguments follow, and then [`seal`].
pub fn ask(xid: u32, program: u32, version: u32, procedure: u32) -> Writer {
    let mut out = Writer::default();
    out.u32(0).u32(xid).u32(CALL).u32(VERSION).u32(program).u32(version).u32(procedure);
    out.u32(AUTH_NONE).u32(0).u32(AUTH_NONE).u32(0);
    out
}

/// Leaves `record` at the results, if it is the successful reply to `xid`.
pub fn read_success(record: &mut Reader, xid: u32) -> Parsed<()> {
    let start = [record.u32()?, record.u32()?, record.u32()?];
    record.u32()?;
    record.slice(MAX_AUTH_BYTES)?;
    (start == [xid, REPLY, ACCEPTED] && record.u32()? == 0).then_some(()).ok_or(Malformed)
}
