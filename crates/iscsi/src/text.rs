//! Lists of `key=value`.

use std::collections::BTreeMap;

/// Of one list, over however many PDUs.
pub const MOST_TEXT_BYTES: usize = 64 << 10;
const MOST_KEY_BYTES: usize = 63;

pub type Keys = BTreeMap<String, String>;

/// `None` if it is malformed, or has a key twice.
pub fn parse(text: &[u8]) -> Option<Keys> {
    let mut keys = Keys::new();
    for pair in str::from_utf8(text).ok()?.split('\0').filter(|pair| !pair.is_empty()) {
        let (key, value) =
            pair.split_once('=').filter(|(key, _)| (1..=MOST_KEY_BYTES).contains(&key.len()))?;
        if keys.insert(key.to_owned(), value.to_owned()).is_some() {
            return None;
        }
    }
    Some(keys)
}

pub fn put(text: &mut Vec<u8>, key: &str, value: impl std::fmt::Display) {
    text.extend(format!("{key}={value}\0").bytes());
}

pub fn number(value: &str) -> Option<u32> {
    match value.strip_prefix("0x").or_else(|| value.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => value.parse().ok(),
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold("0x".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn binary(value: &str) -> Option<Vec<u8>> {
    use base64::Engine;
    match value.split_at_checked(2)? {
        ("0x" | "0X", digits) => {
            let digits: Vec<_> = digits.chars().map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
            Some(digits.rchunks(2).rev().map(|pair| pair.iter().fold(0, |a, b| a * 16 + b) as u8).collect())
        }
        ("0b" | "0B", digits) => base64::engine::general_purpose::STANDARD.decode(digits).ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn binary_values_come_in_two_bases() {
        assert_eq!([binary("0xabc"), binary("0bCrw=")], [Some(vec![0x0a, 0xbc]), Some(vec![0x0a, 0xbc])]);
        assert_eq!(parse(b"a=1\0a=1\0"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_is_written_is_read(keys in prop::collection::btree_map("[A-Za-z.]{1,63}", "[^\0]{0,40}", 0..9), bytes: Vec<u8>) {
            let mut text = vec![];
            keys.iter().for_each(|(key, value)| put(&mut text, key, value));
            prop_assert!(keys.values().flat_map(|value| binary(value)).all(|found| found.len() < 160));
            prop_assert_eq!(parse(&text), Some(keys));
            prop_assert!(parse(&bytes).is_none_or(|keys| keys.len() <= bytes.len() / 2));
            prop_assert_eq!(binary(&hex(&bytes)), Some(bytes));
        }
    }
}
