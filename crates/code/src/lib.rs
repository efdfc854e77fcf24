//! The erasure code: Reed-Solomon over GF(2^16), on the processor's vector instructions.
//!
//! Each run of [`COLUMN_BYTES`] is coded by itself, so a part of a shard can be restored from the same
//! part of the others.

use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use std::cell::RefCell;

/// Stored with each stripe's layout. Any change to the parity bytes needs a new one.
pub const CODEC: u32 = 1;
/// The lengths of shards are multiples of this.
pub const COLUMN_BYTES: usize = 64;

const SHAPE: &str = "shards are of one length, and their number is within the codec's limits";

thread_local!(static ENCODER: RefCell<Option<ReedSolomonEncoder>> = const { RefCell::new(None) });

/// Gives each parity shard to `take`, in order.
pub fn encode(data: &[&[u8]], parity_shards: usize, take: &mut dyn FnMut(&[u8])) {
    let shard_bytes = data[0].len();
    assert!(shard_bytes.is_multiple_of(COLUMN_BYTES));
    // Kept, because fresh working memory would cost more than the coding.
    ENCODER.with_borrow_mut(|kept| {
        let encoder = kept.get_or_insert_with(|| ReedSolomonEncoder::new(1, 1, COLUMN_BYTES).expect(SHAPE));
        encoder.reset(data.len(), parity_shards, shard_bytes).expect(SHAPE);
        data.iter().for_each(|shard| encoder.add_original_shard(shard).expect(SHAPE));
        encoder.encode().expect(SHAPE).recovery_iter().for_each(take);
    });
}

/// Restores the data shards that `shards` lacks. It has the data shards and then the parity, and at
/// least `data_shards` of them are present.
pub fn restore(shards: &[Option<&[u8]>], data_shards: usize) -> Vec<(usize, Vec<u8>)> {
    if shards[..data_shards].iter().all(Option::is_some) {
        return Vec::new();
    }
    let present = || shards.iter().enumerate().filter_map(|(at, shard)| Some((at, (*shard)?)));
    let shard_bytes = present().next().expect(SHAPE).1.len();
    let mut decoder =
        ReedSolomonDecoder::new(data_shards, shards.len() - data_shards, shard_bytes).expect(SHAPE);
    for (at, shard) in present().take(data_shards) {
        match at.checked_sub(data_shards) {
            None => decoder.add_original_shard(at, shard).expect(SHAPE),
            Some(at) => decoder.add_recovery_shard(at, shard).expect(SHAPE),
        }
    }
    let restored = decoder.decode().expect(SHAPE);
    restored.restored_original_iter().map(|(at, shard)| (at, shard.to_vec())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stripe(data_shards: usize, parity_shards: usize, bytes: usize) -> Vec<Vec<u8>> {
        let shard = |at: usize| (0..bytes).map(|n| ((at * 7919 + n) * (n + 31) % 251) as u8).collect();
        let mut shards: Vec<Vec<u8>> = (0..data_shards).map(shard).collect();
        let mut parity = Vec::new();
        encode(&shards.iter().map(Vec::as_slice).collect::<Vec<_>>(), parity_shards, &mut |shard| {
            parity.push(shard.to_vec())
        });
        shards.extend(parity);
        shards
    }

    #[test]
    fn every_code_restores_a_column_after_losing_as_many_shards_as_it_has_parity() {
        for (data, parity) in (2..=20).flat_map(|data| (1..=4).map(move |parity| (data, parity))) {
            let shards = stripe(data, parity, 3 * COLUMN_BYTES);
            let column = |at: usize| &shards[at][COLUMN_BYTES..2 * COLUMN_BYTES];
            for first in [0, data / 2, data - 1] {
                let lost = first..first + parity;
                let left: Vec<_> =
                    (0..shards.len()).map(|at| (!lost.contains(&at)).then(|| column(at))).collect();
                let expected: Vec<_> =
                    lost.filter(|at| *at < data).map(|at| (at, column(at).to_vec())).collect();
                assert_eq!(restore(&left, data), expected, "{data}+{parity}");
            }
        }
    }

    #[test]
    fn the_stored_parity_never_changes() {
        let digest = |(data, parity)| {
            let bytes = stripe(data, parity, COLUMN_BYTES).split_off(data).concat();
            bytes.into_iter().fold(0_u32, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
        };
        assert_eq!(
            [(2, 1), (2, 4), (4, 2), (8, 3), (20, 4)].map(digest),
            [3991665845, 387437536, 2564534332, 1969646537, 1549002012]
        );
    }
}
