//! Compresses a group of blocks into fewer. No I/O.
//!
//! The result is the length in four bytes, and then an LZ4 block or a Zstandard frame.

use crate::key::BLOCK_BYTES;
use bytes::Bytes;
use std::cell::RefCell;
use varve_cluster::Compression;
use zstd::bulk::{Compressor, Decompressor};

const LENGTH_BYTES: usize = 4;
const SAMPLES: usize = 128;
/// So many random bytes have 101 values, give or take 4.
const RANDOM_VALUES: u32 = 86;

thread_local! {
    static ZSTD: RefCell<(Compressor<'static>, Decompressor<'static>)> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration)]
pub enum Effort {
    None = 0,
    Quick = 1,
    /// For data that has not been written for long.
    Thorough = 2,
}

#[derive(Clone, Copy)]
pub struct Recipe {
    pub codec: Compression,
    pub effort: Effort,
}

impl Recipe {
    pub const THOROUGH: Self = Self { codec: Compression::Zstd, effort: Effort::Thorough };

    pub fn quick(codec: Compression) -> Option<Self> {
        (codec != Compression::Off).then_some(Self { codec, effort: Effort::Quick })
    }

    /// A read of one block reads and unpacks as many.
    pub fn group_blocks(self) -> usize {
        if self.effort == Effort::Thorough { 64 } else { 16 }
    }

    /// `None` unless it saves a block.
    pub fn compress(self, blocks: &[Bytes]) -> Option<Bytes> {
        if blocks.len() < 2 {
            return None;
        }
        let text = blocks.concat();
        let mut packed = vec![0; LENGTH_BYTES + lz4_flex::block::get_maximum_output_size(text.len())];
        let room = &mut packed[LENGTH_BYTES..];
        let length = match self.codec {
            Compression::Off => return None,
            Compression::Lz4 => lz4_flex::block::compress_into(&text, room).ok()?,
            Compression::Zstd => ZSTD.with_borrow_mut(|(zstd, _)| {
                zstd.set_compression_level(if self.effort == Effort::Thorough { 7 } else { 1 }).ok()?;
                zstd.compress_to_buffer(&text, room).ok()
            })?,
        };
        packed[..LENGTH_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
        packed.truncate(LENGTH_BYTES + length);
        (packed.len() <= text.len() - BLOCK_BYTES).then(|| packed.into())
    }
}

/// `None` unless it gives exactly so many blocks.
pub fn decompress(codec: Compression, packed: &[u8], blocks: u32) -> Option<Bytes> {
    let (length, rest) = packed.split_first_chunk::<LENGTH_BYTES>()?;
    let packed = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let mut text = vec![0; blocks as usize * BLOCK_BYTES];
    let length = match codec {
        Compression::Off => return None,
        Compression::Lz4 => lz4_flex::block::decompress_into(packed, &mut text).ok()?,
        Compression::Zstd => {
            ZSTD.with_borrow_mut(|(_, zstd)| zstd.decompress_to_buffer(packed, &mut text[..]).ok())?
        }
    };
    (length == text.len()).then(|| text.into())
}

/// Whether a block looks encrypted or compressed already, by a sample of its bytes.
pub fn looks_random(block: &[u8]) -> bool {
    let mut seen = [0u64; 4];
    // The stride is odd, so that it does not meet the same field of each record.
    for byte in block.iter().step_by(BLOCK_BYTES / SAMPLES - 1).take(SAMPLES) {
        seen[usize::from(byte / 64)] |= 1 << (byte % 64);
    }
    seen.iter().map(|word| word.count_ones()).sum::<u32>() >= RANDOM_VALUES
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use varve_io::mix;

    fn block(seed: u64, values: u64) -> Bytes {
        (0..BLOCK_BYTES as u64)
            .map(|at| (mix(seed, at / 4 * (values / 256 * 3 + 1) + at % 4 * (values / 256)) % values) as u8)
            .collect()
    }

    #[test]
    fn noise_is_given_up_on_and_the_rest_comes_back() {
        assert!((0..1000).filter(|seed| !looks_random(&block(*seed, 256))).count() < 5);
        assert!((0..100).all(|seed| !looks_random(&block(seed, 64))));
        for recipe in
            [Recipe::quick(Compression::Lz4), Recipe::quick(Compression::Zstd), Some(Recipe::THOROUGH)]
        {
            let (recipe, blocks) =
                (recipe.unwrap(), |values| (0..16).map(|seed| block(seed, values)).collect::<Vec<_>>());
            assert_eq!(recipe.compress(&blocks(256)), None);
            let mut packed = recipe.compress(&blocks(4)).unwrap().to_vec();
            packed.resize(packed.len().next_multiple_of(BLOCK_BYTES), 0);
            assert_eq!(decompress(recipe.codec, &packed, 16).unwrap(), blocks(4).concat());
            assert_eq!(
                (decompress(recipe.codec, &packed, 15), decompress(recipe.codec, &packed, 17)),
                (None, None)
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn garbage_never_gives_another_length(at: prop::sample::Index, byte: u8, is_zstd: bool) {
            let codec = if is_zstd { Compression::Zstd } else { Compression::Lz4 };
            let mut packed = Recipe::quick(codec).unwrap().compress(&[block(1, 2), block(1, 2), block(2, 2)]).unwrap().to_vec();
            *at.get_mut(&mut packed) = byte;
            prop_assert!(decompress(codec, &packed, 3).is_none_or(|text| text.len() == 3 * BLOCK_BYTES));
        }
    }
}
