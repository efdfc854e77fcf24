//! The checksummed wrapper of a label or a log record. Its header is the same in every format.

use bytes::Bytes;
use varve_io::{Buffer, crc32c_salted};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const FORMAT: u32 = 1;
pub const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    pub format: U32,
    body_bytes: U32,
    pub generation: U64,
    pub sequence: U64,
    body_sum: U32,
    header_sum: U32,
}

/// One kind of record, on one drive.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub magic: [u8; 8],
    pub salt: u64,
}

impl Envelope {
    /// The record, padded to whole sectors.
    pub fn wrap(self, generation: u64, sequence: u64, body: &[u8]) -> Bytes {
        let mut header = Header {
            magic: self.magic,
            format: FORMAT.into(),
            body_bytes: u32::try_from(body.len()).expect("records are bounded").into(),
            generation: generation.into(),
            sequence: sequence.into(),
            body_sum: crc32c_salted(self.salt, body).into(),
            header_sum: 0.into(),
        };
        header.header_sum = self.header_sum(&header).into();
        Buffer::padded(&[header.as_bytes(), body].concat()).freeze()
    }

    pub fn header(self, bytes: &[u8]) -> Option<Header> {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        (header.magic == self.magic && header.header_sum.get() == self.header_sum(&header)).then_some(header)
    }

    pub fn body(self, bytes: &[u8]) -> Option<&[u8]> {
        let header = self.header(bytes)?;
        let body = bytes.get(HEADER_BYTES..header.record_bytes())?;
        (crc32c_salted(self.salt, body) == header.body_sum.get()).then_some(body)
    }

    fn header_sum(self, header: &Header) -> u32 {
        crc32c_salted(self.salt, &header.as_bytes()[..HEADER_BYTES - 4])
    }
}

impl Header {
    pub fn record_bytes(&self) -> usize {
        HEADER_BYTES + self.body_bytes.get() as usize
    }
}
