//! The PDUs of NVMe/TCP, with their padding and digests.

use crate::command::{Command, Page, Status, number};
use std::io;
use varve_fabric::{Head, Inbox, breach};
use varve_io::{Crc32c, Payload, crc32c};

pub const HOST_TERMINATES: u8 = 2;
pub const COMMAND: u8 = 4;
const RESPONSE: u8 = 5;
pub const HOST_DATA: u8 = 6;
const CONTROLLER_DATA: u8 = 7;
const READY_TO_TRANSFER: u8 = 9;

const HEADER_DIGEST: u8 = 1;
const DATA_DIGEST: u8 = 2;
pub const LAST: u8 = 4;

/// The most data in a command's capsule, and in a PDU of data that was asked for.
pub const CAPSULE_BYTES: usize = 64 << 10;
const SEGMENT_BYTES: usize = 1 << 20;

/// A fatal error: its status, and the offset of the field that is wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fatal(u16, u32);

impl Fatal {
    pub const OUT_OF_SEQUENCE: Self = Self(2, 0);
    pub const OUT_OF_RANGE: Self = Self(4, 0);
    const TOO_LONG: Self = Self(5, 0);

    pub fn field(offset: u32) -> Self {
        Self(1, offset)
    }

    /// The termination request, which quotes the header, and the error that ends the connection.
    pub fn words(self, header: &[u8]) -> (Vec<u8>, io::Error) {
        let fields = [
            (0..1, 3),
            (2..3, 24),
            (4..8, 24 + header.len() as u64),
            (8..10, self.0.into()),
            (10..14, self.1.into()),
        ];
        let why = match self.0 {
            1 | 6 => format!("byte {} of a PDU is wrong", self.1),
            2 => "a PDU is out of sequence".to_owned(),
            3 => "a header failed its digest".to_owned(),
            _ => "a PDU has other or more data than is allowed".to_owned(),
        };
        (Page::new(24 + header.len()).fields(&fields).bytes(24, header).0, breach(why))
    }
}

/// The header of a command's capsule or of data, and the lengths of what follows it.
pub struct Pdu {
    header: [u8; 72],
    padding_bytes: usize,
    pub data_bytes: usize,
}

impl Pdu {
    pub fn kind(&self) -> u8 {
        self.header[0]
    }

    pub fn header(&self) -> &[u8] {
        &self.header[..if self.kind() == COMMAND { 72 } else { 24 }]
    }

    pub fn command(&self) -> Command {
        Command(self.header[8..].try_into().expect("it has 64 bytes"))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Framing {
    /// The flags of the digests that are on.
    digests: u8,
    /// Of data for the host, from the start of its PDU.
    alignment_bytes: usize,
}

impl Framing {
    /// Checks the common header of the first PDU.
    pub fn expect_greeting(common: &[u8; 8]) -> Result<(), Fatal> {
        match common {
            [0, _, 128, _, 128, 0, 0, 0] => Ok(()),
            [0, _, 128, ..] => Err(Fatal::field(4)),
            [0, ..] => Err(Fatal::field(2)),
            _ => Err(Fatal::OUT_OF_SEQUENCE),
        }
    }

    /// Takes the rest of an ICReq, and gives the ICResp.
    pub fn greet(rest: &[u8; 120]) -> Result<(Self, Vec<u8>), Fatal> {
        if number(&rest[..2]) != 0 {
            return Err(Fatal(6, 8));
        } else if rest[2] > 31 {
            return Err(Fatal::field(10));
        }
        let framing = Self { digests: rest[3] & 3, alignment_bytes: (usize::from(rest[2]) + 1) * 4 };
        let fields = [
            (0..1, 1),
            (2..3, 128),
            (4..8, 128),
            (11..12, framing.digests.into()),
            (12..16, SEGMENT_BYTES as u64),
        ];
        Ok((framing, Page::new(128).fields(&fields).0))
    }

    fn digest_bytes(&self, flag: u8) -> usize {
        if self.digests & flag != 0 { 4 } else { 0 }
    }

    /// The bytes of padding and of data that a common header announces.
    fn measure(&self, common: &[u8; 8]) -> Result<(usize, usize), Fatal> {
        let [kind, flags, header_bytes, offset, ..] = *common;
        let (expected_bytes, most_bytes) = match kind {
            COMMAND => (72, CAPSULE_BYTES),
            HOST_DATA => (24, SEGMENT_BYTES),
            0 => return Err(Fatal::OUT_OF_SEQUENCE),
            _ => return Err(Fatal::field(0)),
        };
        let (start, length) =
            (expected_bytes + self.digest_bytes(HEADER_DIGEST), number(&common[4..]) as usize);
        if usize::from(header_bytes) != expected_bytes {
            return Err(Fatal::field(2));
        } else if flags & 3 != self.digests & if length == start { HEADER_DIGEST } else { 3 } {
            return Err(Fatal::field(1));
        } else if length == start {
            return Ok((0, 0));
        }
        let padding_bytes = usize::from(offset).checked_sub(start).ok_or(Fatal::field(3))?;
        match length.checked_sub(usize::from(offset) + self.digest_bytes(DATA_DIGEST)) {
            None | Some(0) => Err(Fatal::field(4)),
            Some(data_bytes) if data_bytes > most_bytes => Err(Fatal::TOO_LONG),
            Some(data_bytes) => Ok((padding_bytes, data_bytes)),
        }
    }

    /// A fatal error comes with the header to quote.
    pub async fn read_header(&self, inbox: &mut Inbox) -> io::Result<Result<Pdu, (Fatal, Vec<u8>)>> {
        let common: [u8; 8] = inbox.start().await?;
        if common[0] == HOST_TERMINATES {
            return Err(breach("it found fault with a PDU"));
        }
        let mut pdu = match self.measure(&common) {
            Ok((padding_bytes, data_bytes)) => Pdu { header: [0; 72], padding_bytes, data_bytes },
            Err(fatal) => return Ok(Err((fatal, common.to_vec()))),
        };
        pdu.header[..8].copy_from_slice(&common);
        match pdu.kind() {
            COMMAND => pdu.header[8..].copy_from_slice(&inbox.array::<64>().await?),
            _ => pdu.header[8..24].copy_from_slice(&inbox.array::<16>().await?),
        }
        if self.digests & HEADER_DIGEST != 0 {
            let digest = u32::from_le_bytes(inbox.array().await?);
            if digest != crc32c(pdu.header()) {
                return Ok(Err((Fatal(3, digest), pdu.header().to_vec())));
            }
        }
        Ok(Ok(pdu))
    }

    /// Appends the data of `pdu`, and says whether it is sound.
    pub async fn read_data(&self, inbox: &mut Inbox, pdu: &Pdu, data: &mut Vec<u8>) -> io::Result<bool> {
        let start = data.len();
        if pdu.data_bytes == 0 {
            return Ok(true);
        }
        inbox.skip(pdu.padding_bytes).await?;
        inbox.append(data, pdu.data_bytes).await?;
        Ok(self.digests & DATA_DIGEST == 0 || inbox.array().await? == crc32c(&data[start..]).to_le_bytes())
    }

    fn head(&self, kind: u8, mut flags: u8, fields: u128, data_bytes: usize) -> Head {
        let mut length = 24 + self.digest_bytes(HEADER_DIGEST);
        let mut offset = 0;
        flags |= self.digests & HEADER_DIGEST;
        if data_bytes > 0 {
            offset = length.next_multiple_of(self.alignment_bytes);
            length = offset + data_bytes + self.digest_bytes(DATA_DIGEST);
            flags |= self.digests;
        }
        let mut head = Head::from_slice(&[kind, flags, 24, offset as u8]);
        head.extend_from_slice(&(length as u32).to_le_bytes());
        head.extend_from_slice(&fields.to_le_bytes());
        if self.digests & HEADER_DIGEST != 0 {
            head.extend(crc32c(&head).to_le_bytes());
        }
        head.resize(head.len().max(offset), 0);
        head
    }

    /// `queue` is its head pointer and its id.
    pub fn completion(&self, command: u16, queue: (u16, u16), result: u64, status: Status) -> Head {
        let words = [queue.0, queue.1, command, status.0 << 1];
        let high = words.into_iter().rev().fold(0, |high, word| high << 16 | u128::from(word));
        self.head(RESPONSE, 0, high << 64 | u128::from(result), 0)
    }

    /// Asks for all of a command's data. The command's id serves as the transfer's tag.
    pub fn ready(&self, command: u16, length: u32) -> Head {
        self.head(
            READY_TO_TRANSFER,
            0,
            u128::from(length) << 64 | u128::from(command) << 16 | u128::from(command),
            0,
        )
    }

    /// What goes before and after all of a command's data.
    pub fn around(&self, command: u16, data: &Payload) -> (Head, Option<Head>) {
        let length: usize = data.iter().map(|part| part.len()).sum();
        let digest = (self.digests & DATA_DIGEST != 0).then(|| {
            let mut digest = Crc32c::default();
            data.iter().for_each(|part| digest.add(part));
            Head::from_slice(&digest.get().to_le_bytes())
        });
        (self.head(CONTROLLER_DATA, LAST, (length as u128) << 64 | u128::from(command), length), digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_header_that_is_taken_accounts_for_every_byte_within_the_limits(
            (digests, flags) in (0..4u8, 0..8u8),
            (kind, header_bytes) in prop_oneof![Just((COMMAND, 72)), Just((HOST_DATA, 24)), any::<(u8, u8)>()],
            offset: u8,
            length in prop_oneof![0..300u32, 0..2u32 << 20, any::<u32>()],
        ) {
            let (framing, [a, b, c, d]) = (Framing { digests, alignment_bytes: 4 }, length.to_le_bytes());
            if let Ok((padding, data)) = framing.measure(&[kind, flags, header_bytes, offset, a, b, c, d]) {
                let digests = 4 * (flags & 3).count_ones() as usize;
                prop_assert_eq!(usize::from(header_bytes) + digests + padding + data, length as usize);
                let most = if kind == COMMAND { CAPSULE_BYTES } else { SEGMENT_BYTES };
                prop_assert!(data <= most);
            }
        }
    }
}
