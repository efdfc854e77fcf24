//! The bytes of a request, and whether it may run. No I/O.
//!
//! Invariant: a [`Job`] that reaches storage has a range that is not empty and lies inside the
//! export, and changes nothing on a read-only one.

use bytes::Buf;

use crate::export::{Failure, FailureKind};

pub(crate) const HEADER_BYTES: usize = 28;
/// The longest read or write. Trim, write-zeroes and block status take any length.
pub(crate) const MAX_PAYLOAD_BYTES: u32 = 32 << 20;
const REQUEST_MAGIC: u32 = 0x2560_9513;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;
const CMD_BLOCK_STATUS: u16 = 7;

const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_DF: u16 = 1 << 2;
const FLAG_REQ_ONE: u16 = 1 << 3;
const FLAG_FAST_ZERO: u16 = 1 << 4;

/// What the handshake settled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub size_bytes: u64,
    pub read_only: bool,
    pub structured: bool,
    /// The client selected `base:allocation` for this export.
    pub allocation: bool,
}

impl Terms {
    pub fn transmission_flags(&self) -> u16 {
        const HAS_FLAGS: u16 = 1 << 0;
        const READ_ONLY: u16 = 1 << 1;
        const SEND_FLUSH: u16 = 1 << 2;
        const SEND_FUA: u16 = 1 << 3;
        const SEND_TRIM: u16 = 1 << 5;
        const SEND_WRITE_ZEROES: u16 = 1 << 6;
        const SEND_DF: u16 = 1 << 7;
        const CAN_MULTI_CONN: u16 = 1 << 8;
        const SEND_FAST_ZERO: u16 = 1 << 11;
        let access = if self.read_only { READ_ONLY } else { SEND_TRIM | SEND_WRITE_ZEROES | SEND_FAST_ZERO };
        let replies = if self.structured { SEND_DF } else { 0 };
        HAS_FLAGS | SEND_FLUSH | SEND_FUA | CAN_MULTI_CONN | access | replies
    }
}

/// A request's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    flags: u16,
    command: u16,
    pub cookie: u64,
    pub offset: u64,
    pub length: u32,
}

/// What a valid request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Job {
    Read,
    Write,
    Zero,
    Status {
        one: bool,
    },
    /// A flush, as everything acknowledged is durable already; or a request for no bytes.
    Nothing,
}

impl Request {
    /// `None` if the magic number is wrong, so that nothing after it can be trusted.
    pub fn parse(header: &[u8; HEADER_BYTES]) -> Option<Self> {
        let mut fields = &header[..];
        (fields.get_u32() == REQUEST_MAGIC).then(|| Self {
            flags: fields.get_u16(),
            command: fields.get_u16(),
            cookie: fields.get_u64(),
            offset: fields.get_u64(),
            length: fields.get_u32(),
        })
    }

    pub fn is_disconnect(&self) -> bool {
        self.command == CMD_DISC
    }

    pub fn is_read(&self) -> bool {
        self.command == CMD_READ
    }

    /// The bytes that follow the header, whether or not the request is valid.
    pub fn payload_bytes(&self) -> u32 {
        if self.command == CMD_WRITE { self.length } else { 0 }
    }

    pub fn check(&self, terms: &Terms) -> Result<Job, Failure> {
        use FailureKind::{Denied, Invalid, NoSpace, TooLarge};
        let Self { flags, command, offset, length, .. } = *self;
        let (job, known_flags) = match command {
            CMD_READ => (Job::Read, if terms.structured { FLAG_DF } else { 0 }),
            CMD_WRITE => (Job::Write, 0),
            CMD_FLUSH => (Job::Nothing, 0),
            CMD_TRIM => (Job::Zero, 0),
            CMD_WRITE_ZEROES => (Job::Zero, FLAG_NO_HOLE | FLAG_FAST_ZERO),
            CMD_BLOCK_STATUS => (Job::Status { one: flags & FLAG_REQ_ONE != 0 }, FLAG_REQ_ONE),
            _ => return Err(Failure::new(Invalid, format!("command {command} is not supported"))),
        };
        if flags & !(known_flags | FLAG_FUA) != 0 {
            return Err(Failure::new(Invalid, format!("command {command} does not take flags {flags:#x}")));
        }
        match job {
            Job::Nothing => return Ok(job),
            Job::Write | Job::Zero if terms.read_only => {
                return Err(Failure::new(Denied, "a snapshot is read-only; clone it to write"));
            }
            Job::Read | Job::Write if length > MAX_PAYLOAD_BYTES => {
                let kind = if job == Job::Read && terms.structured { TooLarge } else { Invalid };
                let message = format!("{length} bytes is over the limit of {MAX_PAYLOAD_BYTES} a request");
                return Err(Failure::new(kind, message));
            }
            Job::Status { .. } if !terms.allocation => {
                return Err(Failure::new(Invalid, "block status needs the base:allocation context"));
            }
            Job::Status { .. } if length == 0 => {
                return Err(Failure::new(Invalid, "block status needs a length"));
            }
            _ => {}
        }
        let size = terms.size_bytes;
        if offset.checked_add(length.into()).is_none_or(|end| end > size) {
            let kind = if matches!(command, CMD_WRITE | CMD_WRITE_ZEROES) { NoSpace } else { Invalid };
            let message = format!("{length} bytes at {offset} go past the end of the export, at {size}");
            return Err(Failure::new(kind, message));
        }
        Ok(if length == 0 { Job::Nothing } else { job })
    }
}
