//! A cell is a stored block: a 16-byte header, then 4 KiB.
//!
//! Every segment is a grid of cells, so a slot's offset is a multiplication. A cell starts on a
//! multiple of 16, so it never touches more than two sectors.
//!
//! In an encrypted segment the header is the cipher's tag, and the nonce is the segment's number and
//! the slot. Invariant: a slot is only ever encrypted with one block, as appends never go back and a
//! repair writes what it has read. The record of a lost block is therefore never encrypted.

use crate::key::{Address, BLOCK_BYTES};
use bytes::Bytes;
use std::sync::Arc;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Buffer, SECTOR_BYTES, crc32c_salted};
use varve_vault::{Cipher, Nonce, TAG_BYTES};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const HEADER_BYTES: usize = size_of::<Header>();
pub const CELL_BYTES: usize = HEADER_BYTES + BLOCK_BYTES;
/// This many cells are a whole number of sectors.
pub const BATCH_CELLS: usize = 256;

const PLAIN: u8 = 0;
/// Stands in for a block that was bad on every copy when it had to move.
const LOST: u8 = 0xff;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    /// Covers the rest of the header and the block.
    sum: U32,
    kind: u8,
    spare: [u8; 3],
    address: U64,
}

/// The cell that should be in a slot.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Wanted {
    pub slot: u32,
    pub address: Address,
}

impl Wanted {
    /// A cell that is named by where it lies.
    pub fn at(segment: u64, slot: u32) -> Self {
        Self { slot, address: Address::new(segment, slot) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A good record of a lost block.
    Lost,
    Bad,
}

pub fn offset_of(slot: u32) -> u64 {
    u64::from(slot) * CELL_BYTES as u64
}

/// The first slot that starts at or after `offset_bytes`.
pub fn slot_from(offset_bytes: u64) -> u32 {
    offset_bytes.div_ceil(CELL_BYTES as u64) as u32
}

/// The length of a segment whose last cell comes just before `slot`.
pub fn length_to(slot: u32) -> u64 {
    offset_of(slot).next_multiple_of(SECTOR_BYTES as u64)
}

pub fn block_of(mut cell: Bytes) -> Bytes {
    bytes::Buf::advance(&mut cell, HEADER_BYTES);
    cell
}

/// Makes and checks the cells of one segment.
#[derive(Clone)]
pub struct Coder {
    pub salt: u64,
    pub segment: u64,
    pub cipher: Option<Arc<Cipher>>,
}

impl Coder {
    pub fn plain(salt: u64) -> Self {
        Self { salt, segment: 0, cipher: None }
    }

    /// Appends a cell. A short block is padded with zeros.
    pub fn push(&self, buffer: &mut Buffer, Wanted { slot, address }: Wanted, block: &[u8]) {
        let Some(cipher) = &self.cipher else { return self.push_plain(buffer, address, PLAIN, block) };
        let start = buffer.len();
        buffer.pad_to(start + HEADER_BYTES);
        buffer.push(block);
        buffer.pad_to(start + CELL_BYTES);
        let (header, text) = buffer[start..].split_at_mut(HEADER_BYTES);
        header.copy_from_slice(&cipher.encrypt(Nonce(self.segment, slot), address.0, text));
    }

    pub fn push_lost(&self, buffer: &mut Buffer, address: Address) {
        self.push_plain(buffer, address, LOST, &[]);
    }

    fn push_plain(&self, buffer: &mut Buffer, address: Address, kind: u8, block: &[u8]) {
        let start = buffer.len();
        buffer.push(Header { sum: 0.into(), kind, spare: [0; 3], address: address.0.into() }.as_bytes());
        buffer.push(block);
        buffer.pad_to(start + CELL_BYTES);
        let sum = crc32c_salted(self.salt, &buffer[start + 4..]);
        buffer[start..start + 4].copy_from_slice(&sum.to_le_bytes());
    }

    /// Checks the cell at offset `at`, and returns it with its block in the clear.
    pub fn open(&self, bytes: &Bytes, at: usize, wanted: Wanted) -> Result<Bytes, Flaw> {
        let cell = bytes.get(at..at + CELL_BYTES).ok_or(Flaw::Bad)?;
        let Some(cipher) = &self.cipher else {
            return self.check_plain(cell, wanted.address).map(|()| bytes.slice(at..at + CELL_BYTES));
        };
        let mut clear = cell.to_vec();
        let (tag, text) = clear.split_first_chunk_mut::<TAG_BYTES>().expect("a cell holds a header");
        if cipher.decrypt(Nonce(self.segment, wanted.slot), wanted.address.0, *tag, text) {
            return Ok(clear.into());
        }
        // Anyone who has the drives could make a plain cell.
        self.check_plain(cell, wanted.address).and(Err(Flaw::Bad))
    }

    fn check_plain(&self, cell: &[u8], address: Address) -> Result<(), Flaw> {
        let (header, _) = Header::ref_from_prefix(cell).expect("a cell holds a header");
        let is_whole = header.address.get() == address.0
            && (header.sum.get() == crc32c_salted(self.salt, &cell[4..]) || broken(Fault::SkipChecksum));
        match (is_whole, header.kind, header.spare) {
            (true, PLAIN, [0, 0, 0]) => Ok(()),
            (true, LOST, [0, 0, 0]) => Err(Flaw::Lost),
            _ => Err(Flaw::Bad),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use varve_vault::{Keyring, Term};

    pub fn cipher() -> Option<Arc<Cipher>> {
        let keyring = Keyring::default();
        keyring.hold([(1, [2; 32])].into());
        keyring.cipher(1, Term { store: 1, epoch: 1, salt: 1 })
    }

    fn made(push: impl FnOnce(&mut Buffer)) -> Bytes {
        let mut cell = Buffer::with_capacity(CELL_BYTES);
        push(&mut cell);
        cell.freeze()
    }

    #[test]
    fn a_cell_touches_at_most_two_sectors() {
        assert!(
            (0..u32::from(u16::MAX)).all(|slot| offset_of(slot) as usize % SECTOR_BYTES + CELL_BYTES <= 8192)
        );
        assert_eq!(BATCH_CELLS * CELL_BYTES % SECTOR_BYTES, 0);
    }

    #[test]
    fn any_flipped_bit_or_wrong_name_is_caught() {
        for cipher in [None, cipher()] {
            let (coder, wanted) = (Coder { salt: 1, segment: 7, cipher }, Wanted::at(7, 3));
            let cell = made(|cell| coder.push(cell, wanted, b"sediment"));
            assert!(block_of(coder.open(&cell, 0, wanted).unwrap()).starts_with(b"sediment\0"));
            assert_eq!(cell[HEADER_BYTES..].starts_with(b"sediment"), coder.cipher.is_none());
            assert_eq!(Coder { salt: 2, segment: 8, ..coder.clone() }.open(&cell, 0, wanted), Err(Flaw::Bad));
            assert_eq!(coder.open(&cell, 0, Wanted { slot: 3, ..Wanted::at(7, 4) }), Err(Flaw::Bad));
            for bit in 0..CELL_BYTES * 8 {
                let mut flipped = cell.to_vec();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(coder.open(&flipped.into(), 0, wanted), Err(Flaw::Bad));
            }
            assert_eq!(
                coder.open(&made(|cell| coder.push_lost(cell, wanted.address)), 0, wanted),
                Err(Flaw::Lost)
            );
        }
    }

    #[test]
    fn a_plain_cell_does_not_pass_in_an_encrypted_segment() {
        let forged = made(|cell| Coder::plain(1).push(cell, Wanted::at(7, 3), b"forged"));
        assert_eq!(
            Coder { salt: 1, segment: 7, cipher: cipher() }.open(&forged, 0, Wanted::at(7, 3)),
            Err(Flaw::Bad)
        );
    }
}
