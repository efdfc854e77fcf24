//! A cell is a stored block: a 16-byte header, then 4 KiB.
//!
//! Every segment is a grid of cells, so a slot's offset is a multiplication. A cell starts on a
//! multiple of 16, so it never touches more than two sectors.

use crate::key::{Address, BLOCK_BYTES};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Buffer, SECTOR_BYTES, crc32c_salted};
use zerocopy::little_endian::{U16, U32, U64};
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
    codec: u8,
    cipher: u8,
    /// The block's place in its compression group.
    group: U16,
    address: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Good,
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

/// Appends a cell. A short block is padded with zeros.
pub fn push(buffer: &mut Buffer, salt: u64, address: Address, block: &[u8]) {
    push_coded(buffer, salt, address, PLAIN, block);
}

pub fn push_lost(buffer: &mut Buffer, salt: u64, address: Address) {
    push_coded(buffer, salt, address, LOST, &[]);
}

fn push_coded(buffer: &mut Buffer, salt: u64, address: Address, codec: u8, block: &[u8]) {
    let start = buffer.len();
    buffer.push(
        Header { sum: 0.into(), codec, cipher: 0, group: 0.into(), address: address.0.into() }.as_bytes(),
    );
    buffer.push(block);
    buffer.pad_to(start + CELL_BYTES);
    let sum = crc32c_salted(salt, &buffer[start + 4..]);
    buffer[start..start + 4].copy_from_slice(&sum.to_le_bytes());
}

/// Checks the cell at the start of `bytes`.
pub fn check(bytes: &[u8], salt: u64, address: Address) -> Verdict {
    let Some(cell) = bytes.get(..CELL_BYTES) else { return Verdict::Bad };
    let (header, _) = Header::ref_from_prefix(cell).expect("a cell holds a header");
    if header.address.get() != address.0 {
        return Verdict::Bad;
    }
    if header.sum.get() != crc32c_salted(salt, &cell[4..]) && !broken(Fault::SkipChecksum) {
        return Verdict::Bad;
    }
    match (header.codec, header.cipher) {
        (PLAIN, 0) => Verdict::Good,
        (LOST, 0) => Verdict::Lost,
        _ => Verdict::Bad,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_touches_at_most_two_sectors() {
        assert!(
            (0..u32::from(u16::MAX)).all(|slot| offset_of(slot) as usize % SECTOR_BYTES + CELL_BYTES <= 8192)
        );
        assert_eq!(BATCH_CELLS * CELL_BYTES % SECTOR_BYTES, 0);
    }

    #[test]
    fn any_flipped_bit_or_wrong_name_is_caught() {
        let (mut cell, address) = (Buffer::with_capacity(CELL_BYTES), Address::new(7, 3));
        push(&mut cell, 1, address, b"sediment");
        assert_eq!(check(&cell, 1, address), Verdict::Good);
        assert_eq!(check(&cell, 2, address), Verdict::Bad);
        assert_eq!(check(&cell, 1, address.plus(1)), Verdict::Bad);
        for bit in 0..CELL_BYTES * 8 {
            cell[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(check(&cell, 1, address), Verdict::Bad);
            cell[bit / 8] ^= 1 << (bit % 8);
        }
    }
}
