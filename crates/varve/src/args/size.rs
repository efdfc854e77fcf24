//! Sizes: `10G`, `10GiB`, `10 gb`, `1.5T`. Every unit is binary, however it is spelt.

use super::Parsed;
use crate::error::{self, Error};

const PREFIXES: &str = "kmgtpe";
const BLOCK_BYTES: u128 = 4096;

/// A size as a command's last argument, where `10 GB` arrives as two words.
#[derive(clap::Args)]
pub struct SizeWords {
    /// Such as 10G, 10GiB, 10 gb or 1.5T; all units are binary
    #[arg(value_name = "SIZE", required = true, num_args = 1..)]
    words: Vec<String>,
}

impl SizeWords {
    pub fn bytes(&self) -> error::Result<u64> {
        parse_words(&self.words)
    }
}

pub fn parse_words(words: &[String]) -> error::Result<u64> {
    parse(&words.join(" ")).map_err(Error::usage)
}

/// A fraction that comes to no whole number of bytes, as `1.1G` does, is rounded up to whole blocks.
pub fn parse(typed: &str) -> Parsed<u64> {
    let nonsense = || format!("{typed:?} is not a size; write one such as 512M, 10G or 1.5T");
    let too_large = || format!("{typed:?} is too large; a size must be under 16 EiB");

    let text = typed.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit_bytes = unit_bytes(unit.trim_start()).ok_or_else(nonsense)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return Err(nonsense());
    }

    // Long multiplication from the last digit: exact for any number of digits, unlike a float.
    let (mut bytes, mut exact) = (0, true);
    for digit in fraction.bytes().rev() {
        let sum = bytes + u128::from(digit - b'0') * unit_bytes;
        (bytes, exact) = (sum / 10, exact && sum.is_multiple_of(10));
    }
    // `1.5` and `1.000` have lost their unit, or use the dot to group digits.
    if unit_bytes == 1 && number.contains('.') {
        return Err(nonsense());
    }
    let whole: u64 = format!("0{whole}").parse().map_err(|_| too_large())?;
    bytes += u128::from(whole) * unit_bytes;
    if !exact {
        bytes = (bytes + 1).next_multiple_of(BLOCK_BYTES);
    }
    u64::try_from(bytes).map_err(|_| too_large())
}

fn unit_bytes(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "b" | "byte" | "bytes") {
        return Some(1);
    }
    let mut letters = unit.chars();
    let power = PREFIXES.find(letters.next()?)? + 1;
    matches!(letters.as_str(), "" | "b" | "i" | "ib").then_some(1 << (10 * power))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn sizes_are_taken_as_people_type_them() {
        for text in
            ["10G", "10GiB", "10 gb", "10Gi", " 10\u{a0}GB\r\n", "10.0g", "010G", "10240M", "10737418240"]
        {
            assert_eq!(parse(text), Ok(10 << 30), "{text:?}");
        }
        assert_eq!(parse("1.5T"), Ok(3 << 39));
        assert_eq!(parse(".5P"), Ok(1 << 49));
        assert_eq!(parse("512 bytes"), Ok(512));
        assert_eq!(parse("1.1G"), Ok(1_181_118_464));
        assert_eq!(parse(&u64::MAX.to_string()), Ok(u64::MAX));
    }

    #[test]
    fn nonsense_and_ambiguity_are_refused() {
        let cases = [
            "", "G", ".", ".G", "-1G", "+1G", "1,5G", "1,024M", "1 000", "1.2.3G", "1.5", "1.000", "1e3",
            "0x10", "10GG", "10 G B", "10Z", "ten", "NaN", "inf", "１０G", "10é", "1G 1G",
        ];
        for text in cases {
            assert!(parse(text).unwrap_err().contains("is not a size"), "{text:?}");
        }
        for text in ["16E", "15.99999999999999999999E", "18446744073709551616", &"9".repeat(200)] {
            assert!(parse(text).unwrap_err().contains("too large"), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_spelling_gives_the_exact_product_or_overflows(
            number in (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift),
            power in 1..=6usize,
            upper: bool,
            gap in " {0,2}",
            suffix in "([iI]?[bB]?)",
        ) {
            let prefix = &PREFIXES[power - 1..power];
            let prefix = if upper { prefix.to_uppercase() } else { prefix.to_owned() };
            let parsed = parse(&format!("{number}{gap}{prefix}{suffix}"));
            prop_assert_eq!(parsed.ok(), number.checked_mul(1 << (10 * power)));
        }

        #[test]
        fn a_fraction_is_exact_or_rounded_up_to_a_block(thousandths in 0..10_000_000u128, power in 1..=5usize) {
            let text = format!("{}.{:03}{}", thousandths / 1000, thousandths % 1000, &PREFIXES[power - 1..power]);
            let scaled = thousandths << (10 * power);
            let exact = scaled.is_multiple_of(1000);
            let expected = if exact { scaled / 1000 } else { scaled.div_ceil(1000 * BLOCK_BYTES) * BLOCK_BYTES };
            prop_assert_eq!(parse(&text).map(u128::from), Ok(expected));
        }

        #[test]
        fn no_text_panics_and_no_negative_passes(text in "[0-9.]{0,40}\\PC{0,4}") {
            let _ = parse(&text);
            let negative = format!("-{text}");
            prop_assert!(parse(&negative).is_err());
        }
    }
}
