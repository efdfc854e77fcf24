//! A frame: a header, the effects of some transactions, and the cells that they wrote. No I/O.
//!
//! A frame starts and ends on a sector boundary, so no append touches an earlier one's sectors. Its
//! tag and checksums depend on a secret salt, its segment and its offset, so neither recycled space
//! nor a user's data can pass for a frame. In an encrypted segment the effects are encrypted too, and
//! followed by the cipher's tag.

use super::Position;
use crate::cell::{self, CELL_BYTES, Coder, Wanted};
use crate::transaction::Effect;
use bytes::Bytes;
use prost::Message;
use varve_io::sabotage::{Fault, broken};
use varve_io::{Buffer, Result, SECTOR_BYTES, crc32c_salted, error, fail, mix};
use varve_vault::{Nonce, TAG_BYTES};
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

/// Makes and checks the frames of one segment.
pub struct Framer {
    pub salt: u64,
    pub cells: Coder,
}

impl Framer {
    fn salt_at(&self, offset_bytes: u64) -> u64 {
        if broken(Fault::UnsaltedFrames) { 0 } else { mix(self.salt, offset_bytes) }
    }

    /// No cell has such a slot.
    fn nonce(&self, offset_bytes: u64) -> Nonce {
        Nonce(self.cells.segment, 1 << 31 | (offset_bytes / SECTOR_BYTES as u64) as u32)
    }

    /// What follows the effects.
    pub fn tag_bytes(&self) -> usize {
        self.cells.cipher.as_ref().map_or(0, |_| TAG_BYTES)
    }
}

/// What a frame holds. `effects_bytes` and `cells` measure the two lists.
pub struct Contents<E, B> {
    pub effects: E,
    pub effects_bytes: usize,
    pub blocks: B,
    pub cells: usize,
}

/// Makes the frame that goes `at` a position.
pub fn encode<'a>(
    framer: &Framer,
    at: Position,
    previous: Position,
    durable_bytes: u64,
    contents: Contents<impl Iterator<Item = &'a Effect>, impl Iterator<Item = &'a [u8]>>,
) -> (Bytes, Outline) {
    let (effects_bytes, cells) = (contents.effects_bytes + framer.tag_bytes(), contents.cells);
    let outline = Outline::new(at.offset_bytes, effects_bytes, cells);
    let mut buffer = Buffer::with_capacity((outline.end_bytes - at.offset_bytes) as usize);
    buffer.pad_to(HEADER_BYTES + effects_bytes);
    let (text, tag) = buffer[HEADER_BYTES..].split_at_mut(contents.effects_bytes);
    let mut room = &mut *text;
    for effect in contents.effects {
        effect.encode_length_delimited(&mut room).expect("the effects were measured");
    }
    if let Some(cipher) = &framer.cells.cipher {
        tag.copy_from_slice(&cipher.encrypt(framer.nonce(at.offset_bytes), at.sequence, text));
    }
    let salt = framer.salt_at(at.offset_bytes);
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
        for (block, slot) in contents.blocks.zip(outline.first_slot..) {
            framer.cells.push(&mut buffer, Wanted::at(at.segment, slot), block);
        }
    }
    buffer.pad_to_sector();
    (buffer.freeze(), outline)
}

impl Header {
    /// The header at the start of `bytes`, if it was written for this offset of this segment.
    pub fn parse(framer: &Framer, offset_bytes: u64, bytes: &[u8]) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(bytes).ok()?;
        let salt = framer.salt_at(offset_bytes);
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
    pub fn effects(&self, framer: &Framer, offset_bytes: u64, stored: &[u8]) -> Result<Vec<Effect>> {
        if self.format.get() != FORMAT {
            fail!(
                Invalid,
                "its journal has format {}, and this release reads format {FORMAT}; upgrade Varve",
                self.format
            );
        }
        let mut text = stored.to_vec();
        if let Some(cipher) = &framer.cells.cipher {
            let (nonce, sequence) = (framer.nonce(offset_bytes), self.sequence.get());
            if !text
                .split_last_chunk_mut()
                .is_some_and(|(text, tag)| cipher.decrypt(nonce, sequence, *tag, text))
            {
                fail!(Damaged, "its journal has a record that its key does not open");
            }
        }
        let (mut bytes, mut effects) = (&text[..text.len() - framer.tag_bytes()], Vec::new());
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
    use crate::key::{BLOCK_BYTES, DatasetId, Key};
    use crate::transaction::Transaction;

    const OURS: &Framer = &Framer { salt: 11, cells: Coder { salt: 12, segment: 1, cipher: None } };

    fn frame(framer: &Framer, offset_bytes: u64) -> (Bytes, Outline) {
        let write = Transaction::default().write(Key::new(DatasetId(1), 0, 9), vec![7; BLOCK_BYTES].into());
        let at = Position { segment: 1, offset_bytes, sequence: 1 };
        let (effects, blocks) = (write.effects.iter(), write.data.iter().map(|block| &block[..]));
        encode(
            framer,
            at,
            Position::default(),
            0,
            Contents { effects, effects_bytes: write.effects_bytes, blocks, cells: 1 },
        )
    }

    /// Whether a frame from another segment, or one that a user made up, is taken for ours.
    fn impostor_passes() -> bool {
        let elsewhere = [frame(&Framer { salt: 99, cells: OURS.cells.clone() }, 8192).0, frame(OURS, 0).0];
        elsewhere.iter().any(|frame| Header::parse(OURS, 8192, frame).is_some())
    }

    #[test]
    fn a_frame_passes_only_where_it_was_written() {
        let (bytes, _) = frame(OURS, 8192);
        let header = Header::parse(OURS, 8192, &bytes).unwrap();
        let effects = &bytes[HEADER_BYTES..][..header.effects_bytes.get() as usize];
        assert!(header.matches(effects));
        assert_eq!(header.effects(OURS, 8192, effects).unwrap().len(), 1);
        assert!(!impostor_passes());
    }

    #[test]
    fn encrypted_effects_open_only_where_they_were_written() {
        let framer =
            &Framer { salt: 11, cells: Coder { cipher: cell::tests::cipher(), ..OURS.cells.clone() } };
        let (bytes, _) = frame(framer, 8192);
        let header = Header::parse(framer, 8192, &bytes).unwrap();
        let effects = &bytes[HEADER_BYTES..][..header.effects_bytes.get() as usize];
        assert_eq!(header.effects(framer, 8192, effects).unwrap().len(), 1);
        assert!(header.effects(framer, 0, effects).is_err() && header.effects(OURS, 8192, effects).is_err());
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
