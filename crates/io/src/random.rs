//! Hashing and randomness.

/// Hashes two numbers to one, with the SplitMix64 finaliser. Placement and checksums depend on its
/// exact values: it is part of the stored format.
pub fn mix(a: u64, b: u64) -> u64 {
    fn finalise(mut x: u64) -> u64 {
        x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }
    finalise(finalise(a) ^ b)
}

/// Randomness from the kernel. Simulated code has its randomness passed in instead.
pub fn entropy() -> u64 {
    getrandom::u64().expect("the kernel provides randomness")
}

#[cfg(test)]
mod tests {
    #[test]
    fn mix_never_changes() {
        // The first output of SplitMix64 from seed 0 cancels the inner round.
        assert_eq!(super::mix(0, 0xe220_a839_7b1d_cdaf), 0xe220_a839_7b1d_cdaf);
    }
}
