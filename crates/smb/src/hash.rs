//! The NT hash, which is all that NTLM needs of a password.

/// MD4 of the password in UTF-16.
pub fn nt_hash(password: &str) -> [u8; 16] {
    md4(password.encode_utf16().flat_map(u16::to_le_bytes).collect())
}

/// As RFC 1320 defines it.
fn md4(mut message: Vec<u8>) -> [u8; 16] {
    const SHIFTS: [[u32; 4]; 3] = [[3, 7, 11, 19], [3, 5, 9, 13], [3, 9, 11, 15]];
    let bits = message.len() as u64 * 8;
    message.push(0x80);
    message.resize((message.len() + 8).next_multiple_of(64) - 8, 0);
    message.extend(bits.to_le_bytes());

    let mut state: [u32; 4] = [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476];
    for block in message.chunks(64) {
        let (words, [mut a, mut b, mut c, mut d]) = (block.as_chunks::<4>().0, state);
        for step in 0..48 {
            let (round, at) = (step / 16, step % 16);
            let (mixed, word, constant) = match round {
                0 => ((b & c) | (!b & d), at, 0),
                1 => ((b & c) | (b & d) | (c & d), at % 4 * 4 + at / 4, 0x5a82_7999),
                _ => (b ^ c ^ d, usize::from((at as u8).reverse_bits() >> 4), 0x6ed9_eba1),
            };
            let sum =
                a.wrapping_add(mixed).wrapping_add(u32::from_le_bytes(words[word])).wrapping_add(constant);
            (a, b, c, d) = (d, sum.rotate_left(SHIFTS[round][at % 4]), b, c);
        }
        for (word, added) in state.iter_mut().zip([a, b, c, d]) {
            *word = word.wrapping_add(added);
        }
    }
    std::array::from_fn(|at| state[at / 4].to_le_bytes()[at % 4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_digests() {
        let digest = |text: &str| u128::from_be_bytes(md4(text.into()));
        assert_eq!(digest(""), 0x31d6cfe0d16ae931b73c59d7e0c089c0);
        assert_eq!(digest("abc"), 0xa448017aaf21d8525fc10ae87aa6729d);
        assert_eq!(digest(&"1234567890".repeat(8)), 0xe33b4ddc9c38f2199c3e7b164fcc0536);
        assert_eq!(u128::from_be_bytes(nt_hash("password")), 0x8846f7eaee8fb117ad06bdd830b7586c);
    }
}
