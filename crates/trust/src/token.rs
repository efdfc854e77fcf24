//! Join tokens: where the cluster is, how to recognise it, and a ticket that expires.
//!
//! A ticket is signed and stored nowhere, so any node can make or check one, with or without a quorum.

use crate::authority::{Authority, fingerprint};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::hmac;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use varve_io::{Error, Result, error, fail};

const PREFIX: &str = "varve1-";
const MAX_ADDRESSES: usize = 4;
const MAX_TEXT_BYTES: usize = 512;
/// Tells a token that was copied badly from one that is refused.
const CHECK_BYTES: usize = 4;

/// The secret part. Neither it nor a token has `Debug` or `Display`, so they cannot slip into a log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    expires_unix: u64,
    signature: [u8; 32],
}

#[derive(Clone, PartialEq)]
pub struct Token {
    pub addresses: Vec<SocketAddr>,
    pub ticket: Ticket,
    pub(crate) fingerprint: [u8; 32],
}

impl Ticket {
    pub fn check(&self, authority: &Authority, now_unix: u64) -> Result<()> {
        if hmac::verify(&authority.token_key()?, &self.expires_unix.to_le_bytes(), &self.signature).is_err() {
            fail!(Invalid, "this cluster did not make the token; get one with `varve node token`");
        }
        if now_unix >= self.expires_unix {
            fail!(Invalid, "the token has expired; get a new one with `varve node token`");
        }
        Ok(())
    }
}

impl Token {
    /// Keeps the first few of `addresses`, of which there must be one.
    pub fn new(authority: &Authority, addresses: &[SocketAddr], expires_unix: u64) -> Result<Token> {
        assert!(!addresses.is_empty());
        let signature = hmac::sign(&authority.token_key()?, &expires_unix.to_le_bytes());
        let signature = signature.as_ref().try_into().expect("HMAC-SHA256 has 32 bytes");
        Ok(Token {
            addresses: addresses.iter().copied().take(MAX_ADDRESSES).collect(),
            ticket: Ticket { expires_unix, signature },
            fingerprint: fingerprint(&authority.der()?),
        })
    }

    pub fn is_of(&self, authority: &Authority) -> Result<bool> {
        Ok(self.fingerprint == fingerprint(&authority.der()?))
    }

    pub fn encode(&self) -> String {
        let Ticket { expires_unix, signature } = &self.ticket;
        let mut bytes = [&self.fingerprint[..], &expires_unix.to_le_bytes(), signature].concat();
        for address in &self.addresses {
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend([4].iter().chain(&ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].iter().chain(&ip.octets())),
            }
            bytes.extend(address.port().to_le_bytes());
        }
        bytes.extend(&fingerprint(&bytes)[..CHECK_BYTES]);
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    fn decode(text: &str) -> Option<Token> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (mut rest, check) = bytes.split_last_chunk::<CHECK_BYTES>()?;
        if !fingerprint(rest).starts_with(check) {
            return None;
        }
        let rest = &mut rest;
        let fingerprint = take(rest)?;
        let ticket = Ticket { expires_unix: u64::from_le_bytes(take(rest)?), signature: take(rest)? };
        let mut addresses = Vec::new();
        while let Some([family]) = take(rest) {
            let ip = match family {
                4 => IpAddr::from(take::<4>(rest)?),
                6 => IpAddr::from(take::<16>(rest)?),
                _ => return None,
            };
            addresses.push(SocketAddr::new(ip, u16::from_le_bytes(take(rest)?)));
        }
        (1..=MAX_ADDRESSES).contains(&addresses.len()).then_some(Token { addresses, ticket, fingerprint })
    }
}

impl FromStr for Token {
    type Err = Error;

    /// The error does not repeat the text, which may be most of a secret.
    fn from_str(text: &str) -> Result<Token> {
        let Some(body) = text.trim().strip_prefix(PREFIX) else {
            fail!(Invalid, "a join token starts with {PREFIX}; get one with `varve node token`");
        };
        let token = (body.len() <= MAX_TEXT_BYTES).then(|| Token::decode(body)).flatten();
        token.ok_or_else(|| error!(Invalid, "the join token is cut short or mistyped; copy it again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_ticket_holds_for_its_own_cluster_until_it_expires() {
        let (ours, theirs) = (Authority::generate().unwrap(), Authority::generate().unwrap());
        let token = Token::new(&ours, &["127.0.0.1:9401".parse().unwrap()], 1000).unwrap();
        assert_eq!((token.is_of(&ours), token.is_of(&theirs)), (Ok(true), Ok(false)));
        assert_eq!(token.ticket.check(&ours, 999), Ok(()));
        assert!(token.ticket.check(&ours, 1000).unwrap_err().message.contains("expired"));
        assert!(token.ticket.check(&theirs, 999).unwrap_err().message.contains("did not make"));
        let extended = Ticket { expires_unix: 2000, ..token.ticket };
        assert!(extended.check(&ours, 1000).unwrap_err().message.contains("did not make"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_an_exact_copy_is_read(
            places in prop::collection::vec(any::<(IpAddr, u16)>(), 1..=MAX_ADDRESSES),
            (fingerprint, expires_unix, signature) in any::<([u8; 32], u64, [u8; 32])>(),
            at: Index,
            typo in "[!-~é]",
        ) {
            let addresses = places.into_iter().map(SocketAddr::from).collect();
            let token = Token { addresses, fingerprint, ticket: Ticket { expires_unix, signature } };
            let text = token.encode();
            let pasted = format!(" {text}\n");
            prop_assert!(pasted.parse::<Token>().unwrap() == token);

            let at = at.index(text.len());
            prop_assert!(text[..at].parse::<Token>().is_err());
            let mistyped = [&text[..at], &typo, &text[at + 1..]].concat();
            prop_assert_eq!(mistyped.parse::<Token>().is_ok(), mistyped == text);
        }
    }
}
