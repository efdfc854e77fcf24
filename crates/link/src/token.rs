//! A mount's key as one line of text. No I/O.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use varve_io::{Error, Result, crc32c, error, fail};

const PREFIX: &str = "varve-share1-";
/// A mount learns the other nodes from the first that answers.
const MOST_ADDRESSES: usize = 8;
const MOST_TEXT_BYTES: usize = 1024;

/// It has no `Debug`, so that the secret cannot slip into a log.
#[derive(Clone, PartialEq)]
pub struct Token {
    pub share: String,
    /// The name of one of the share's keys.
    pub key: String,
    pub secret: Vec<u8>,
    /// Mount ports. The text keeps the first eight.
    pub addresses: Vec<SocketAddr>,
}

impl Token {
    fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (fields, sum) = bytes.split_last_chunk()?;
        if crc32c(fields) != u32::from_le_bytes(*sum) {
            return None;
        }
        let (share, key, secret, addresses): (_, _, _, Vec<_>) = crate::message::decode(fields)?;
        (1..=MOST_ADDRESSES).contains(&addresses.len()).then_some(Self { share, key, secret, addresses })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = &self.addresses[..self.addresses.len().min(MOST_ADDRESSES)];
        let mut bytes = crate::message::encode(&(&self.share, &self.key, &self.secret, addresses));
        bytes.extend(crc32c(&bytes).to_le_bytes());
        write!(out, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Token {
    type Err = Error;

    /// The error does not repeat the text, which may be most of a secret.
    fn from_str(text: &str) -> Result<Self> {
        let Some(body) = text.trim().strip_prefix(PREFIX) else {
            fail!(Invalid, "a share's key starts with {PREFIX}; make one with `varve share key create`");
        };
        let token = (body.len() <= MOST_TEXT_BYTES).then(|| Self::decode(body)).flatten();
        token.ok_or_else(|| error!(Invalid, "the key is cut short or mistyped; copy it again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use std::net::IpAddr;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_an_exact_copy_is_read(
            (share, key, secret) in ("[a-z]{1,63}", "[a-z]{1,63}", any::<[u8; 32]>()),
            places in prop::collection::vec(any::<(IpAddr, u16)>(), 1..=MOST_ADDRESSES),
            at: Index,
            typo in "[!-~é]",
        ) {
            let addresses = places.into_iter().map(SocketAddr::from).collect();
            let token = Token { share, key, secret: secret.into(), addresses };
            let text = token.to_string();
            let pasted = format!(" {text}\n");
            prop_assert!(pasted.parse::<Token>().unwrap() == token);

            let at = at.index(text.len());
            prop_assert!(text[..at].parse::<Token>().is_err());
            let mistyped = [&text[..at], &typo, &text[at + 1..]].concat();
            prop_assert_eq!(mistyped.parse::<Token>().is_ok(), mistyped == text);
        }
    }
}
