//! Headers, padding and digests.

use crate::terms::Terms;
use std::io;
use varve_fabric::{Head, Inbox, Outbox, breach};
use varve_io::{Crc32c, Payload, crc32c};

pub const NOP_OUT: u8 = 0x00;
pub const COMMAND: u8 = 0x01;
pub const MANAGE: u8 = 0x02;
pub const LOGIN: u8 = 0x03;
pub const TEXT: u8 = 0x04;
pub const DATA_OUT: u8 = 0x05;
pub const LOGOUT: u8 = 0x06;
/// Added to a request's opcode, it gives that of its response.
pub const RESPONSE: u8 = 0x20;
pub const DATA_IN: u8 = 0x25;
pub const READY_TO_TRANSFER: u8 = 0x31;
pub const REJECT: u8 = 0x3f;

pub const FINAL: u8 = 0x80;
pub const CONTINUES: u8 = 0x40;
pub const NO_TAG: u32 = u32::MAX;

/// Offsets of the words that most headers have.
pub const TAG: usize = 16;
pub const TRANSFER_TAG: usize = 20;
pub const SEQUENCE: usize = 24;

#[derive(Clone, Copy)]
pub struct Header(pub [u8; 48]);

impl Header {
    pub fn new(opcode: u8, flags: u8, tag: u32) -> Self {
        let mut header = Self([0; 48]).with(TAG, tag);
        (header.0[0], header.0[1]) = (opcode, flags);
        header
    }

    pub fn response(&self, flags: u8) -> Self {
        Self::new(self.opcode() + RESPONSE, flags, self.word(TAG))
    }

    pub fn with(mut self, at: usize, word: u32) -> Self {
        self.0[at..at + 4].copy_from_slice(&word.to_be_bytes());
        self
    }

    pub fn with_byte(mut self, at: usize, byte: u8) -> Self {
        self.0[at] = byte;
        self
    }

    pub fn with_lun_of(self, request: &Self) -> Self {
        self.with(8, request.word(8)).with(12, request.word(12))
    }

    pub fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes([self.0[at], self.0[at + 1], self.0[at + 2], self.0[at + 3]])
    }

    pub fn opcode(&self) -> u8 {
        self.0[0] & 0x3f
    }

    pub fn is_immediate(&self) -> bool {
        self.0[0] & 0x40 != 0
    }

    pub fn has(&self, flag: u8) -> bool {
        self.0[1] & flag != 0
    }

    pub fn lun(&self) -> u64 {
        u64::from(self.word(8)) << 32 | u64::from(self.word(12))
    }

    pub fn extra_bytes(&self) -> usize {
        usize::from(self.0[4]) * 4
    }

    pub fn data_bytes(&self) -> u32 {
        self.word(4) & 0xff_ffff
    }

    /// As during a login, without digests.
    pub fn plain(self, data: &[u8]) -> Vec<u8> {
        [&self.with(4, data.len() as u32).0, data, padding(data.len())].concat()
    }
}

pub fn padding(length: usize) -> &'static [u8] {
    &[0; 3][..length.wrapping_neg() % 4]
}

impl Terms {
    /// Further header segments are skipped: they are for commands that no disk has.
    pub async fn read_header(&self, inbox: &mut Inbox) -> io::Result<Header> {
        let header = Header(inbox.start().await?);
        let extra = if header.extra_bytes() > 0 { inbox.bytes(header.extra_bytes()).await? } else { vec![] };
        if self.header_digest && inbox.array().await? != digest([&header.0[..], &extra]) {
            // Its lengths cannot be trusted, so the next header cannot be found.
            return Err(breach("a header failed its digest"));
        }
        Ok(header)
    }

    /// Appends the data that follows `header`, and says whether it is sound.
    pub async fn read_data(
        &self,
        inbox: &mut Inbox,
        header: &Header,
        data: &mut Vec<u8>,
    ) -> io::Result<bool> {
        let (start, length) = (data.len(), header.data_bytes() as usize);
        if length == 0 {
            return Ok(true);
        }
        inbox.append(data, length).await?;
        let padding = if length % 4 > 0 { inbox.bytes(padding(length).len()).await? } else { vec![] };
        Ok(!self.data_digest || inbox.array().await? == digest([&data[start..], &padding]))
    }

    pub async fn skip_data(&self, inbox: &mut Inbox, header: &Header) -> io::Result<()> {
        let length = (header.data_bytes() as usize).next_multiple_of(4);
        inbox.skip(length + if self.data_digest && length > 0 { 4 } else { 0 }).await
    }

    pub fn send(&self, outbox: &Outbox, header: Header, data: Payload) {
        let length: usize = data.iter().map(|part| part.len()).sum();
        let mut head = Head::from_slice(&header.with(4, length as u32).0);
        if self.header_digest {
            head.extend(crc32c(&head).to_le_bytes());
        }
        let mut tail = Head::from_slice(padding(length));
        if self.data_digest && length > 0 {
            tail.extend(digest(data.iter().map(|part| &part[..]).chain([padding(length)])));
        }
        outbox.head(head);
        outbox.data(data);
        if !tail.is_empty() {
            outbox.head(tail);
        }
    }
}

fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> [u8; 4] {
    let mut digest = Crc32c::default();
    parts.into_iter().for_each(|part| digest.add(part));
    digest.get().to_le_bytes()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_digest_is_that_of_the_examples_in_the_rfc() {
        assert_eq!(super::digest([&[0; 32][..]]), [0xaa, 0x36, 0x91, 0x8a]);
        assert_eq!(super::digest([&[0xff; 30][..], &[0xff; 2]]), [0x43, 0xab, 0xa8, 0x62]);
    }
}
