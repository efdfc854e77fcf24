//! A place in a stream, which goes through a dataset's blocks and then its rows, in order of key.

use std::fmt;
use std::str::FromStr;
use varve_io::{Error, Result, error};

const MOST_KEY_BYTES: usize = 4096;
pub(crate) const NUMBERS: u64 = 1 << 48;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Position {
    Block { object: u64, block: u64 },
    Row(Vec<u8>),
    End,
}

impl Position {
    pub const START: Self = Self::Block { object: 0, block: 0 };
}

/// `0.1024`, `r6f00` or `end`.
impl fmt::Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block { object, block } => write!(out, "{object}.{block}"),
            Self::Row(key) => {
                out.write_str("r").and(key.iter().try_for_each(|byte| write!(out, "{byte:02x}")))
            }
            Self::End => out.write_str("end"),
        }
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str| text.parse().ok().filter(|number| *number < NUMBERS);
        let byte = |pair: &[u8]| {
            u8::from_str_radix(str::from_utf8(pair).ok().filter(|pair| pair.len() == 2)?, 16).ok()
        };
        let found = match (text.strip_prefix('r'), text.split_once('.')) {
            _ if text == "end" => Some(Self::End),
            (Some(key), _) if key.len() <= 2 * MOST_KEY_BYTES => {
                key.as_bytes().chunks(2).map(byte).collect::<Option<_>>().map(Self::Row)
            }
            (_, Some((object, block))) => {
                number(object).zip(number(block)).map(|(object, block)| Self::Block { object, block })
            }
            _ => None,
        };
        found.ok_or_else(|| {
            error!(Invalid, "that is no position in a stream; `varve receive` prints one to resume at")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_position_survives_its_text(object in 0..NUMBERS, block in 0..NUMBERS, key in any::<Vec<u8>>(), noise in "[r0-9.é+end]{0,6}") {
            for position in [Position::Block { object, block }, Position::Row(key), Position::End] {
                prop_assert_eq!(position.to_string().parse(), Ok(position));
            }
            if let Ok(position) = noise.parse::<Position>() {
                prop_assert_eq!(position.to_string().parse(), Ok(position));
            }
        }
    }
}
