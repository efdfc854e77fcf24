//! What the map says of a pool.

use crate::{DriveClass, FailureDomain};
use serde::{Deserialize, Serialize};
use std::fmt;
use varve_io::{Error, Result, error, fail};

const MOST_COPIES: u32 = 5;
const DATA_SHARDS: std::ops::RangeInclusive<u32> = 2..=20;

#[derive(Clone, PartialEq, prost::Message)]
pub struct PoolRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// With an erasure code, those of the log tier: one more than the parity shards.
    #[prost(uint32, tag = "3")]
    pub copies: u32,
    /// Clients' writes stop when fewer copies than this can be made.
    #[prost(uint32, tag = "4")]
    pub min: u32,
    #[prost(enumeration = "FailureDomain", tag = "5")]
    pub failure_domain: i32,
    /// The number of placement groups.
    #[prost(uint32, tag = "6")]
    pub groups: u32,
    /// Keeps three copies, or one for each failure domain where there are fewer.
    #[prost(bool, tag = "7")]
    pub automatic: bool,
    /// Its failure domain becomes the host once there are hosts enough.
    #[prost(bool, tag = "8")]
    pub spreads: bool,
    /// Zero or one if it has no erasure code.
    #[prost(uint32, tag = "9")]
    pub data_shards: u32,
    /// It uses no drive of another class.
    #[prost(enumeration = "DriveClass", optional, tag = "10")]
    pub class: Option<i32>,
    /// Its segments lie there, and not on drives.
    #[prost(message, optional, tag = "11")]
    pub ceph: Option<CephRecord>,
    #[prost(message, optional, tag = "12")]
    pub cold: Option<ColdRecord>,
    /// Data that was written this long ago belongs in the cold tier. `None` calls all of it back.
    #[prost(uint64, optional, tag = "13")]
    pub cold_after_seconds: Option<u64>,
}

/// The paths are the same on every node. The map holds no secret.
#[derive(
    Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(deny_unknown_fields)]
pub struct CephRecord {
    #[prost(string, tag = "1")]
    pub conf: String,
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, optional, tag = "3")]
    pub user: Option<String>,
    #[prost(string, optional, tag = "4")]
    pub keyring: Option<String>,
}

#[derive(
    Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(deny_unknown_fields)]
pub struct ColdRecord {
    /// `http[s]://HOST[:PORT]/BUCKET[/PREFIX]`.
    #[prost(string, tag = "1")]
    pub url: String,
    #[prost(string, optional, tag = "2")]
    pub region: Option<String>,
    /// A file on every node. Without one, the keys come from the node's environment.
    #[prost(string, optional, tag = "3")]
    pub credentials: Option<String>,
}

/// How a store uses the flash of a hybrid pool.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    prost::Enumeration,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Flash {
    Auto = 0,
    Always = 1,
    Never = 2,
}

impl fmt::Display for Flash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Auto => "auto",
            Self::Always => "always",
            Self::Never => "never",
        })
    }
}

/// `copies:N` or `ec:K+M`. Copies are the code with one data shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Protection {
    pub data_shards: u32,
    /// How many drives a segment takes.
    pub width: u32,
}

impl Protection {
    pub fn copies(copies: u32) -> Self {
        Self { data_shards: 1, width: copies }
    }

    pub fn code(data_shards: u32, parity_shards: u32) -> Self {
        Self { data_shards, width: data_shards.saturating_add(parity_shards) }
    }

    pub fn is_coded(self) -> bool {
        self.data_shards > 1
    }

    /// What its pieces are called.
    pub fn piece_noun(self) -> &'static str {
        if self.is_coded() { "shards" } else { "copies" }
    }

    /// The number of copies that survives as many failures.
    pub fn as_copies(self) -> u32 {
        (self.width + 1).saturating_sub(self.data_shards)
    }

    /// What `bytes` of data take on the drives, before any padding.
    pub fn raw_bytes(self, bytes: u64) -> u64 {
        bytes / u64::from(self.data_shards) * u64::from(self.width)
    }

    pub fn data_bytes(self, raw_bytes: u64) -> u64 {
        raw_bytes / u64::from(self.width.max(1)) * u64::from(self.data_shards)
    }

    pub fn check(self) -> Result<()> {
        match self.data_shards {
            1 if (1..=MOST_COPIES).contains(&self.width) => Ok(()),
            1 => fail!(Invalid, "a pool keeps 1 to {MOST_COPIES} copies, not {}", self.width),
            data if DATA_SHARDS.contains(&data) && (data + 1..data + MOST_COPIES).contains(&self.width) => {
                Ok(())
            }
            _ => Err(no_such_code()),
        }
    }
}

fn no_such_code() -> Error {
    error!(Invalid, "an erasure code ec:K+M has 2 to 20 data shards and 1 to 4 parity shards, as in ec:4+2")
}

impl std::str::FromStr for Protection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            error!(
                Invalid,
                "{text:?} is not a protection; write copies:N or ec:K+M, such as copies:2 or ec:4+2"
            )
        };
        let number = |digits: &str| {
            let digits = Some(digits.trim()).filter(|digits| !digits.starts_with('+'));
            digits.and_then(|digits| digits.parse::<u32>().ok()).ok_or_else(unknown)
        };
        let (scheme, numbers) = text.split_once(':').ok_or_else(unknown)?;
        let protection = match (scheme.trim().to_ascii_lowercase().as_str(), numbers.split_once('+')) {
            ("copies", None) => Self::copies(number(numbers)?),
            ("ec", Some((data, parity))) => Some(Self::code(number(data)?, number(parity)?))
                .filter(|code| code.is_coded())
                .ok_or_else(no_such_code)?,
            _ => return Err(unknown()),
        };
        protection.check().map(|()| protection)
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.data_shards {
            1 => write!(out, "copies:{}", self.width),
            data => write!(out, "ec:{data}+{}", self.width - data),
        }
    }
}

impl PoolRecord {
    pub fn protection(&self) -> Protection {
        Protection::code(self.data_shards.max(1), self.copies.saturating_sub(1))
    }

    pub fn only_class(&self) -> Option<DriveClass> {
        self.class.map(|_| self.class())
    }

    /// It shares no drive with the pools that are not.
    pub fn is_on_arrays(&self) -> bool {
        self.only_class() == Some(DriveClass::Protected)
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
        fn a_code_is_taken_if_it_is_within_the_limits(data in 0_u32..24, parity in 0_u32..7) {
            let parsed = format!(" EC: {data} + {parity} ").parse::<Protection>().ok();
            let fits = (2..=20).contains(&data) && (1..=4).contains(&parity);
            prop_assert_eq!(parsed.map(|code| code.to_string()), fits.then(|| format!("ec:{data}+{parity}")));
        }

        #[test]
        fn whatever_is_taken_is_valid(text in "(ec|copies|.{0,3}):?[-+0-9 ]{0,4}(4294967295)?.?") {
            if let Ok(protection) = text.parse::<Protection>() {
                prop_assert!((1..=24).contains(&protection.width));
                prop_assert_eq!(protection.to_string().parse().ok(), Some(protection));
            }
        }
    }
}
