//! The ways in which a command fails.

use varve_io::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sense {
    key: u8,
    /// The additional sense code and its qualifier.
    code: u16,
    information: Option<u32>,
    /// The byte of the command that is wrong.
    field: Option<u8>,
}

impl Sense {
    pub(crate) const NONE: Self = Self::new(0, 0);
    const UNREADABLE: Self = Self::new(0x3, 0x1100);
    const INTERNAL: Self = Self::new(0x4, 0x4400);
    pub(crate) const SHORT_DATA: Self = Self::new(0x5, 0x0e03);
    pub(crate) const LIST_LENGTH: Self = Self::new(0x5, 0x1a00);
    pub(crate) const UNKNOWN_COMMAND: Self = Self::new(0x5, 0x2000);
    pub(crate) const OUT_OF_RANGE: Self = Self::new(0x5, 0x2100);
    pub const BAD_FIELD: Self = Self::new(0x5, 0x2400);
    pub(crate) const NO_SUCH_UNIT: Self = Self::new(0x5, 0x2500);
    pub(crate) const BAD_PARAMETER: Self = Self::new(0x5, 0x2600);
    pub(crate) const BAD_RELEASE: Self = Self::new(0x5, 0x2604);
    pub(crate) const TOO_MANY_TARGETS: Self = Self::new(0x5, 0x2606);
    pub(crate) const UNKNOWN_TARGET_TYPE: Self = Self::new(0x5, 0x2607);
    pub(crate) const TOO_MANY_SEGMENTS: Self = Self::new(0x5, 0x2608);
    pub(crate) const UNKNOWN_SEGMENT_TYPE: Self = Self::new(0x5, 0x2609);
    pub(crate) const CANNOT_SAVE: Self = Self::new(0x5, 0x3900);
    pub(crate) const TOO_MANY_REGISTRATIONS: Self = Self::new(0x5, 0x5504);
    pub(crate) const NEW_SESSION: Self = Self::new(0x6, 0x2900);
    pub(crate) const WAS_RESET: Self = Self::new(0x6, 0x2903);
    pub(crate) const RESERVATIONS_PREEMPTED: Self = Self::new(0x6, 0x2a03);
    pub(crate) const RESERVATIONS_RELEASED: Self = Self::new(0x6, 0x2a04);
    pub(crate) const REGISTRATIONS_PREEMPTED: Self = Self::new(0x6, 0x2a05);
    pub(crate) const PATHS_CHANGED: Self = Self::new(0x6, 0x2a06);
    pub(crate) const CAPACITY_CHANGED: Self = Self::new(0x6, 0x2a09);
    const NO_SPACE: Self = Self::new(0x7, 0x2707);
    pub(crate) const COPY_ABORTED: Self = Self::new(0xa, 0);
    pub(crate) const COPY_TARGET_UNREACHABLE: Self = Self::new(0xa, 0x0d02);
    pub const BAD_DIGEST: Self = Self::new(0xb, 0x4705);

    const fn new(key: u8, code: u16) -> Self {
        Self { key, code, information: None, field: None }
    }

    pub(crate) fn miscompare(offset: usize) -> Self {
        Self { information: Some(offset as u32), ..Self::new(0xe, 0x1d00) }
    }

    /// Initiators take a bad byte 1 to mean that a service action is unknown.
    pub(crate) fn bad_byte(byte: u8) -> Self {
        Self { field: Some(byte), ..Self::BAD_FIELD }
    }

    /// In the fixed format.
    pub fn bytes(self) -> [u8; 18] {
        let mut out = [0; 18];
        (out[0], out[2], out[7]) = (if self.information.is_some() { 0xf0 } else { 0x70 }, self.key, 10);
        out[3..7].copy_from_slice(&self.information.unwrap_or(0).to_be_bytes());
        out[12..14].copy_from_slice(&self.code.to_be_bytes());
        if let Some(byte) = self.field {
            (out[15], out[17]) = (0xc0, byte);
        }
        out
    }

    pub(crate) fn descriptor_bytes(self) -> [u8; 8] {
        let [code, qualifier] = self.code.to_be_bytes();
        [0x72, self.key, code, qualifier, 0, 0, 0, 0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Check(Sense),
    /// A write's data ends inside a sector.
    Short {
        wanted_bytes: u64,
    },
    Busy,
    ReservationConflict,
    TaskSetFull,
    /// The session has ended. The transport must drop the connection, and give no status.
    Lost,
}

impl Failure {
    pub fn sense(self) -> Option<Sense> {
        match self {
            Self::Check(sense) => Some(sense),
            Self::Short { .. } => Some(Sense::SHORT_DATA),
            _ => None,
        }
    }

    pub fn status(self) -> u8 {
        match self {
            Self::Check(_) | Self::Short { .. } => 0x02,
            Self::Busy | Self::Lost => 0x08,
            Self::ReservationConflict => 0x18,
            Self::TaskSetFull => 0x28,
        }
    }
}

impl From<Sense> for Failure {
    fn from(sense: Sense) -> Self {
        Self::Check(sense)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        tracing::debug!("a SCSI command failed: {error}");
        match error.kind {
            ErrorKind::ReadOnly => Self::ReservationConflict,
            ErrorKind::NoSpace | ErrorKind::OverQuota => Sense::NO_SPACE.into(),
            ErrorKind::Damaged => Sense::UNREADABLE.into(),
            ErrorKind::Invalid => Sense::INTERNAL.into(),
            ErrorKind::Unavailable => Self::Busy,
            ErrorKind::Conflict | ErrorKind::NotFound => Self::Lost,
        }
    }
}

pub(crate) type Outcome<T = crate::Reply> = Result<T, Failure>;

pub(crate) fn ensure(holds: bool, otherwise: Sense) -> Outcome<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
