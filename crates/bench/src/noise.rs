//! Random numbers, and data that neither compression nor deduplication can shrink.
//!
//! Each block follows from its first eight bytes. So a block of ours is known wherever it is found,
//! without a record of what was written there.

use crate::BLOCK_BYTES;

/// The wyrand generator.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    #[inline(always)]
    fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0xa076_1d64_78bd_642f);
        let product = (self.0 as u128).wrapping_mul((self.0 ^ 0xe703_7ed1_a0b4_28db) as u128);
        (product >> 64) as u64 ^ product as u64
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.word()) * u128::from(bound)) >> 64) as u64
    }

    /// Takes whole blocks.
    pub fn fill(&mut self, data: &mut [u8]) {
        for block in data.chunks_exact_mut(BLOCK_BYTES as usize) {
            let (seed, words) = (self.word(), block.as_chunks_mut::<8>().0);
            let mut rest = Self(seed);
            words[0] = seed.to_le_bytes();
            for word in &mut words[1..] {
                *word = rest.word().to_le_bytes();
            }
        }
    }
}

/// Whether `data` is the start of a block that [`Random::fill`] has made. It takes 16 bytes to tell.
pub fn is_noise(data: &[u8]) -> bool {
    let [seed, words @ ..] = data.as_chunks::<8>().0 else { return false };
    let mut rest = Random(u64::from_le_bytes(*seed));
    !words.is_empty() && words.iter().all(|word| *word == rest.word().to_le_bytes())
}

/// A glance at what a read has returned, so that holes cannot pass for a fast drive.
pub fn check_read(data: &[u8]) -> Result<(), String> {
    match data.get(..16).is_some_and(is_noise) {
        true => Ok(()),
        false => Err("a read has returned data that the benchmark did not write".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn no_word_repeats_and_every_byte_is_as_likely() {
        let mut data = vec![0; 1 << 20];
        Random::new(0).fill(&mut data);
        assert_eq!(data.chunks(8).collect::<BTreeSet<_>>().len(), data.len() / 8);
        let mut counts = [0; 256];
        data.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        assert!(counts.iter().all(|count| (3800..4400).contains(count)), "{counts:?}");
    }

    #[test]
    fn only_our_own_blocks_are_recognised() {
        let mut block = [0; 4096];
        assert!(!is_noise(&block) && check_read(&block).is_err() && check_read(&[]).is_err());
        Random::new(7).fill(&mut block);
        assert!(is_noise(&block) && check_read(&block).is_ok());
        block[4095] ^= 1;
        assert!(!is_noise(&block));
    }
}
