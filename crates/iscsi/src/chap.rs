//! CHAP, one-way and mutual. No I/O.

use crate::text::{self, Keys};
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;
use varve_volume::Credential;

const MD5: u32 = 5;
const SHA_256: u32 = 7;
const MOST_CHALLENGE_BYTES: usize = 1024;

pub struct Challenge {
    algorithm: u32,
    id: u8,
    bytes: Vec<u8>,
}

impl Challenge {
    /// `None` if none of the `algorithms` is known.
    pub fn new(algorithms: &str, answer: &mut Vec<u8>) -> Option<Self> {
        let is_offered =
            |known: &u32| algorithms.split(',').any(|offered| text::number(offered) == Some(*known));
        let algorithm = [SHA_256, MD5].into_iter().find(is_offered)?;
        let mut bytes = vec![0; if algorithm == MD5 { 17 } else { 33 }];
        getrandom::fill(&mut bytes).ok()?;
        let id = bytes.pop()?;
        text::put(answer, "CHAP_A", algorithm);
        text::put(answer, "CHAP_I", id);
        text::put(answer, "CHAP_C", text::hex(&bytes));
        Some(Self { algorithm, id, bytes })
    }

    fn response(&self, secret: &str) -> Vec<u8> {
        let input = [&[self.id], secret.as_bytes(), &self.bytes].concat();
        match self.algorithm {
            MD5 => Md5::digest(input).to_vec(),
            _ => ring::digest::digest(&ring::digest::SHA256, &input).as_ref().to_vec(),
        }
    }

    pub fn is_met(&self, keys: &Keys, credential: &Credential) -> bool {
        let response = keys.get("CHAP_R").and_then(|response| text::binary(response)).unwrap_or_default();
        keys.get("CHAP_N") == Some(&credential.user)
            && bool::from(response.ct_eq(&self.response(&credential.secret)))
    }

    /// Meets the initiator's own challenge, if it has sent one. `None` if that cannot be done.
    pub fn answer(&self, keys: &Keys, mutual: Option<&Credential>, answer: &mut Vec<u8>) -> Option<()> {
        let Some(challenge) = keys.get("CHAP_C") else { return Some(()) };
        // An initiator that reflects the challenge could be fishing for its response.
        let is_fit =
            |bytes: &Vec<u8>| (1..=MOST_CHALLENGE_BYTES).contains(&bytes.len()) && *bytes != self.bytes;
        let (id, bytes) =
            (text::number(keys.get("CHAP_I")?)?.try_into().ok()?, text::binary(challenge).filter(is_fit)?);
        text::put(answer, "CHAP_N", &mutual?.user);
        text::put(
            answer,
            "CHAP_R",
            text::hex(&Self { algorithm: self.algorithm, id, bytes }.response(&mutual?.secret)),
        );
        Some(())
    }
}
