//! The bytes that clients write.
//!
//! Each block is cut at odd offsets into grains, and requests cover whole grains. A grain's bytes
//! name the write that made them and the grain's own place, so any other bytes are seen to be wrong.

use bytes::Bytes;
use std::ops::Range;

pub const GRAINS_PER_BLOCK: usize = 3;
const BLOCK_BYTES: usize = varve_store::BLOCK_BYTES;
const CUTS: [usize; GRAINS_PER_BLOCK] = [0, 1000, 2501];

/// Names a write. Zero stands for zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u32);

impl Stamp {
    pub const ZERO: Self = Self(0);
    const NOISY: u32 = 1 << 30;

    /// One of a few that many writes use.
    pub fn common(number: usize) -> Self {
        Self(1 << 29 | number as u32)
    }

    /// Its bytes look random.
    pub fn noisy(self) -> Self {
        Self(self.0 | Self::NOISY)
    }

    fn is_noisy(self) -> bool {
        self.0 & Self::NOISY != 0
    }

    fn word(self, grain: usize) -> [u8; 8] {
        if self == Self::ZERO { [0; 8] } else { ((grain as u64) << 32 | u64::from(self.0)).to_le_bytes() }
    }
}

pub fn offset_of(grain: usize) -> u64 {
    (grain / GRAINS_PER_BLOCK * BLOCK_BYTES + CUTS[grain % GRAINS_PER_BLOCK]) as u64
}

pub fn length_of(grains: &Range<usize>) -> u64 {
    offset_of(grains.end) - offset_of(grains.start)
}

pub fn encode(stamp: Stamp, grains: Range<usize>) -> Bytes {
    let mut bytes = Vec::with_capacity(length_of(&grains) as usize);
    for grain in grains {
        let (start, length) = (bytes.len(), length_of(&(grain..grain + 1)) as usize);
        bytes.extend(stamp.word(grain));
        if stamp.is_noisy() {
            let seed = u64::from_le_bytes(stamp.word(grain));
            (0..length as u64 / 8).for_each(|at| bytes.extend(varve_io::mix(seed, at).to_le_bytes()));
            bytes.truncate(start + length);
        }
        while bytes.len() < start + length {
            let done = bytes.len() - start;
            bytes.extend_from_within(start..start + done.min(length - done));
        }
    }
    bytes.into()
}

/// The stamp of each grain. Fails for bytes that no write put there.
pub fn decode(mut bytes: &[u8], grains: Range<usize>) -> Result<Vec<Stamp>, crate::Violation> {
    crate::ensure!(bytes.len() as u64 == length_of(&grains), "it returned {} bytes", bytes.len());
    let stamp = |grain| {
        let own;
        (own, bytes) = bytes.split_at(length_of(&(grain..grain + 1)) as usize);
        let stamp = Stamp(u32::from_le_bytes([own[0], own[1], own[2], own[3]]));
        let whole = match stamp.is_noisy() {
            true => own == encode(stamp, grain..grain + 1),
            false => own[..8] == stamp.word(grain) && own[8..] == own[..own.len() - 8],
        };
        crate::ensure!(whole, "grain {grain} holds bytes that were never written there");
        Ok(stamp)
    };
    grains.map(stamp).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_wrong_place_is_noticed() {
        let mut bytes = encode(Stamp(7), 2..5).to_vec();
        assert_eq!(decode(&bytes, 2..5), Ok(vec![Stamp(7); 3]));
        assert!(decode(&bytes, 5..8).is_err());
        for at in 0..bytes.len() {
            bytes[at] ^= 1;
            assert!(decode(&bytes, 2..5).is_err(), "{at}");
            bytes[at] ^= 1;
        }
    }
}
