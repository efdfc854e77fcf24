//! A frame: a header, the effects of some transactions, and the cells that they wrote. No I/O.
//!
//! A frame starts and ends on a sector boundary, so no append touches an earlier one's sectors. Its
//! tag and checksums depend on a secret salt, its segment and its offset, so neither recycled space
//! nor a user's data can pass for a frame.

use super::Position;
use crate::cell::{self, CELL_BYTES};
use crate::key::{Address, BLOCK_BYTES};
use crate::transaction::{Effect, Transaction};
use bytes::Bytes;
use prost::Message;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Buffer, Result, SECTOR_BYTES, crc32c_salted, error, fail, mix};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const FORMAT: u32 = 1;
pub const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// Covers the rest of the header.
    sum: U32,
    format: U32,
    tag: U64,
    pub sequence: U64,
    /// The segment before this one in the journal, and its sealed length.
    pub previous_segment: U64,
    pub previous_bytes: U32,
    /// How much of this segment had been acknowledged when the frame was made.
    pub durable_bytes: U32,
    pub effects_bytes: U32,
    effects_sum: U32,
    pub cells: U32,
}

/// Where the parts of a frame lie in its segment.
#[derive(Clone, Copy)]
pub struct Outline {
    pub first_slot: u32,
    pub end_bytes: u64,
}

impl Outline {
    pub fn new(offset_bytes: u64, effects_bytes: usize, cells: usize) -> Self {
        let effects_end = offset_bytes + (HEADER_BYTES + effects_bytes) as u64;
        let first_slot = cell::slot_from(effects_end);
        let end = if cells == 0 { effects_end } else { cell::offset_of(first_slot + cells as u32) };
        Self { first_slot, end_bytes: end.next_multiple_of(SECTOR_BYTES as u64) }
    }
}

#[derive(Clone, Copy)]
pub struct Salts {
    pub segment: u64,
    pub cells: u64,
}

fn frame_salt(salts: Salts, offset_bytes: u64) -> u64 {
    if broken(Fault::UnsaltedFrames) { 0 } else { mix(salts.segment, offset_bytes) }
}

/// Makes the frame that goes `at` a position.
pub fn encode<'a>(
    salts: Salts,
    at: Position,
    previous: Position,
    durable_bytes: u64,
    transactions: impl Iterator<Item = &'a Transaction> + Clone,
) -> (Bytes, Outline) {
    let effects_bytes = transactions.clone().map(|transaction| transaction.effects_bytes).sum();
    let cells = transactions.clone().map(|transaction| transaction.blocks).sum();
    let outline = Outline::new(at.offset_bytes, effects_bytes, cells);
    let mut buffer = Buffer::with_capacity((outline.end_bytes - at.offset_bytes) as usize);
    buffer.pad_to(HEADER_BYTES + effects_bytes);
    let mut room = &mut buffer[HEADER_BYTES..];
    for effect in transactions.clone().flat_map(|transaction| &transaction.effects) {
        effect.encode_length_delimited(&mut room).expect("the effects were measured");
    }
    let salt = frame_salt(salts, at.offset_bytes);
    let mut header = Header {
        sum: 0.into(),
        format: FORMAT.into(),
        tag: salt.into(),
        sequence: at.sequence.into(),
        previous_segment: previous.segment.into(),
        previous_bytes: (previous.offset_bytes as u32).into(),
        durable_bytes: (durable_bytes as u32).into(),
        effects_bytes: (effects_bytes as u32).into(),
        effects_sum: crc32c_salted(salt, &buffer[HEADER_BYTES..]).into(),
        cells: (cells as u32).into(),
    };
    header.sum = crc32c_salted(salt, &header.as_bytes()[4..]).into();
    buffer[..HEADER_BYTES].copy_from_slice(header.as_bytes());

    if cells > 0 {
        buffer.pad_to((cell::offset_of(outline.first_slot) - at.offset_bytes) as usize);
        let blocks =
            transactions.flat_map(|transaction| &transaction.data).flat_map(|data| data.chunks(BLOCK_BYTES));
        for (block, slot) in blocks.zip(outline.first_slot..) {
            cell::push(&mut buffer, salts.cells, Address::new(at.segment, slot), block);
        }
    }
    buffer.pad_to_sector();
    (buffer.freeze(), outline)
}

impl Header {
    /// The header at the start of `bytes`, if it was written for this offset of this segment.
    pub fn parse(salts: Salts, offset_bytes: u64, bytes: &[u8]) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(bytes).ok()?;
        let salt = frame_salt(salts, offset_bytes);
        (header.tag.get() == salt && header.sum.get() == crc32c_salted(salt, &header.as_bytes()[4..]))
            .then_some(header)
    }

    pub fn outline(&self, offset_bytes: u64) -> Outline {
        Outline::new(offset_bytes, self.effects_bytes.get() as usize, self.cells.get() as usize)
    }

    pub fn cells_bytes(&self) -> usize {
        self.cells.get() as usize * CELL_BYTES
    }

    pub fn matches(&self, effects: &[u8]) -> bool {
        effects.len() == self.effects_bytes.get() as usize
            && crc32c_salted(self.tag.get(), effects) == self.effects_sum.get()
    }

    /// Decodes effects that [`Self::matches`]. One that is not understood is never skipped.
    pub fn effects(&self, mut bytes: &[u8]) -> Result<Vec<Effect>> {
        if self.format.get() != FORMAT {
            fail!(
                Invalid,
                "its journal has format {}, and this release reads format {FORMAT}; upgrade Varve",
                self.format
            );
        }
        let mut effects = Vec::new();
        while !bytes.is_empty() {
            let effect =
                Effect::decode_length_delimited(&mut bytes).ok().filter(|effect| effect.kind.is_some());
            effects.push(
                effect.ok_or_else(|| error!(Damaged, "its journal has a record that is not understood"))?,
            );
        }
        Ok(effects)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::{DatasetId, Key};

    const OURS: Salts = Salts { segment: 11, cells: 12 };

    fn frame(salts: Salts, offset_bytes: u64) -> (Bytes, Outline) {
        let write = Transaction::default().write(Key::new(DatasetId(1), 0, 9), vec![7; BLOCK_BYTES].into());
        let at = Position { segment: 1, offset_bytes, sequence: 1 };
        encode(salts, at, Position::default(), 0, [&write].into_iter())
    }

    /// Whether a frame from another segment, or one that a user made up, is taken for ours.
    fn impostor_passes() -> bool {
        let elsewhere = [frame(Salts { segment: 99, ..OURS }, 8192).0, frame(OURS, 0).0];
        elsewhere.iter().any(|frame| Header::parse(OURS, 8192, frame).is_some())
    }

    #[test]
    fn a_frame_passes_only_where_it_was_written() {
        let (bytes, _) = frame(OURS, 8192);
        let header = Header::parse(OURS, 8192, &bytes).unwrap();
        let effects = &bytes[HEADER_BYTES..][..header.effects_bytes.get() as usize];
        assert!(header.matches(effects));
        assert_eq!(header.effects(effects).unwrap().len(), 1);
        assert!(!impostor_passes());
    }

    #[test]
    fn without_the_salt_an_impostor_passes() {
        varve_io::sabotage::set(Some(Fault::UnsaltedFrames));
        assert!(impostor_passes());
        varve_io::sabotage::set(None);
    }

    #[test]
    fn a_lone_write_nearly_always_takes_two_sectors() {
        let end_bytes = (0..1000).fold(0, |offset_bytes, _| frame(OURS, offset_bytes).1.end_bytes);
        assert!(end_bytes < 1000 * 8192 * 103 / 100, "{end_bytes}");
    }
}
