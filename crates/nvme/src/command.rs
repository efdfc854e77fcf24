//! Commands, their statuses, and the structures that they return.

use std::ops::Range;
use varve_io::{Error, ErrorKind, Payload};

pub const FABRICS: u8 = 0x7f;
pub const NAMESPACE: u32 = 1;
pub const ALL_NAMESPACES: u32 = u32::MAX;

/// A little-endian field.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[derive(Clone, Copy)]
pub struct Command(pub [u8; 64]);

impl Command {
    pub fn number(&self, bytes: Range<usize>) -> u64 {
        number(&self.0[bytes])
    }

    pub fn word(&self, index: usize) -> u32 {
        self.number(index * 4..index * 4 + 4) as u32
    }

    pub fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub fn id(&self) -> u16 {
        self.number(2..4) as u16
    }

    pub fn namespace(&self) -> u32 {
        self.word(1)
    }

    /// What its SGL describes.
    pub fn data_bytes(&self) -> u32 {
        self.word(8)
    }

    pub fn sends_data(&self) -> bool {
        self.0[if self.opcode() == FABRICS { 4 } else { 0 }] & 1 != 0
    }

    /// Checks its SGL against the data that its capsule has `brought`.
    pub fn check_data(&self, brought: usize) -> Result<(), Status> {
        let length = self.data_bytes();
        match self.0[39] {
            _ if self.0[1] & 3 != 0 || length > varve_fabric::MAX_TRANSFER_BYTES => Err(Status::BAD_FIELD),
            _ if length == 0 && brought == 0 => Ok(()),
            0x01 if self.number(24..32) != 0 => Err(Status::BAD_SGL_OFFSET),
            0x01 if self.sends_data() && length as usize == brought => Ok(()),
            0x5a if brought == 0 => Ok(()),
            0x01 | 0x5a => Err(Status::BAD_SGL_LENGTH),
            _ => Err(Status::BAD_SGL_TYPE),
        }
    }

    pub fn expect_bytes(&self, length: u64) -> Result<(), Status> {
        if u64::from(self.data_bytes()) == length { Ok(()) } else { Err(Status::BAD_SGL_LENGTH) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

const DO_NOT_RETRY: u16 = 0x4000;

impl Status {
    pub const BAD_OPCODE: Self = Self(DO_NOT_RETRY | 0x01);
    pub const BAD_FIELD: Self = Self(DO_NOT_RETRY | 0x02);
    pub const INTERNAL: Self = Self(DO_NOT_RETRY | 0x06);
    pub const BAD_NAMESPACE: Self = Self(DO_NOT_RETRY | 0x0b);
    pub const OUT_OF_SEQUENCE: Self = Self(DO_NOT_RETRY | 0x0c);
    pub const BAD_SGL_LENGTH: Self = Self(DO_NOT_RETRY | 0x0f);
    const BAD_SGL_TYPE: Self = Self(DO_NOT_RETRY | 0x11);
    const BAD_SGL_OFFSET: Self = Self(DO_NOT_RETRY | 0x16);
    pub const HOST_ID_FORMAT: Self = Self(DO_NOT_RETRY | 0x18);
    pub const BAD_DIGEST: Self = Self(0x22);
    pub const OUT_OF_RANGE: Self = Self(DO_NOT_RETRY | 0x80);
    const NO_SPACE: Self = Self(DO_NOT_RETRY | 0x81);
    pub const RESERVATION_CONFLICT: Self = Self(DO_NOT_RETRY | 0x83);
    pub const TOO_MANY_EVENT_REQUESTS: Self = Self(DO_NOT_RETRY | 0x105);
    pub const BAD_LOG: Self = Self(DO_NOT_RETRY | 0x109);
    pub const CANNOT_SAVE: Self = Self(DO_NOT_RETRY | 0x10d);
    pub const BAD_FORMAT: Self = Self(DO_NOT_RETRY | 0x180);
    pub const BUSY: Self = Self(0x181);
    pub const BAD_CONNECT: Self = Self(DO_NOT_RETRY | 0x182);
    pub const BAD_HOST: Self = Self(DO_NOT_RETRY | 0x184);
    const UNREADABLE: Self = Self(DO_NOT_RETRY | 0x281);
    /// The host tries another path.
    pub const PATH_ERROR: Self = Self(0x300);
    /// Never sent: the controller ends instead.
    pub const LOST: Self = Self(u16::MAX);
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        tracing::debug!("an NVMe command failed: {error}");
        match error.kind {
            ErrorKind::ReadOnly => Self::RESERVATION_CONFLICT,
            ErrorKind::NoSpace | ErrorKind::OverQuota => Self::NO_SPACE,
            ErrorKind::Damaged => Self::UNREADABLE,
            ErrorKind::Invalid => Self::INTERNAL,
            ErrorKind::Unavailable => Self::PATH_ERROR,
            ErrorKind::Conflict | ErrorKind::NotFound => Self::LOST,
        }
    }
}

#[derive(Default)]
pub struct Reply {
    pub result: u64,
    pub data: Payload,
}

pub type Outcome<T = Reply> = Result<T, Status>;

impl Reply {
    pub fn of(result: impl Into<u64>) -> Self {
        Self { result: result.into(), data: Payload::new() }
    }
}

/// A structure of fixed layout, zero where nothing is put.
pub struct Page(pub Vec<u8>);

impl Page {
    pub fn new(length: usize) -> Self {
        Self(vec![0; length])
    }

    pub fn bytes(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Each is the bytes of a field, and its value.
    pub fn fields(self, fields: &[(Range<usize>, u64)]) -> Self {
        fields
            .iter()
            .fold(self, |page, (bytes, value)| page.bytes(bytes.start, &value.to_le_bytes()[..bytes.len()]))
    }

    /// Padded with spaces.
    pub fn text(self, bytes: Range<usize>, text: &str) -> Self {
        self.bytes(bytes.start, format!("{text:0$}", bytes.len()).as_bytes())
    }

    /// Cut or padded to what `command` has room for.
    pub fn reply(mut self, command: &Command) -> Reply {
        self.0.resize(command.data_bytes() as usize, 0);
        Reply { result: 0, data: Payload::from_iter([self.0.into()]) }
    }
}
