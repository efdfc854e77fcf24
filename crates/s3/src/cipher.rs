//! Encryption with a customer's key: AES-256 in counter mode, which keeps sizes and offsets.
//!
//! Invariant: every object and every part has a random nonce of its own, a part that is uploaded
//! anew included. Of the key, only a salted hash is stored.

use crate::Call;
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::reply::Reply;
use crate::text::{base64, from_base64};
use ctr::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use md5::{Digest, Md5};
use ring::hmac;
use std::collections::VecDeque;
use varve_bucket::{Description, Opened};
use varve_web::Response;

/// The headers for the algorithm, the key and its MD5.
pub const OWN: [&str; 3] = [
    "x-amz-server-side-encryption-customer-algorithm",
    "x-amz-server-side-encryption-customer-key",
    "x-amz-server-side-encryption-customer-key-md5",
];
pub const SOURCE: [&str; 3] = [
    "x-amz-copy-source-server-side-encryption-customer-algorithm",
    "x-amz-copy-source-server-side-encryption-customer-key",
    "x-amz-copy-source-server-side-encryption-customer-key-md5",
];

pub type Nonce = [u8; 16];
type Keystream = ctr::Ctr128BE<aes::Aes256>;

pub fn nonce() -> Nonce {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).expect("the kernel provides randomness");
    nonce
}

pub struct CustomerKey([u8; 32]);

impl CustomerKey {
    pub fn from_headers(call: &Call, names: [&str; 3]) -> Result<Option<Self>> {
        let (algorithm, key, md5) = match names.map(|name| call.headers.text(name)) {
            [None, None, None] => return Ok(None),
            [Some(algorithm), Some(key), Some(md5)] => (algorithm, key, md5),
            _ => {
                return Code::InvalidArgument
                    .fail("A customer's key needs its algorithm, itself and its MD5.");
            }
        };
        if !call.connection.secure && !call.is_local() {
            return Code::InvalidArgument.fail("A customer's key must be sent over a secure connection.");
        }
        if algorithm != "AES256" {
            return Code::InvalidEncryptionAlgorithmError.fail("The algorithm must be AES256.");
        }
        match from_base64(key).and_then(|key| key.try_into().ok()).map(Self) {
            Some(key) if key.md5() == md5 => Ok(Some(key)),
            _ => Code::InvalidArgument.fail("A customer's key must have 256 bits, and match its MD5."),
        }
    }

    /// The key that the request gives for `object`, if that needs one. `wrong` answers another key.
    pub fn for_object(
        call: &Call,
        names: [&str; 3],
        object: &Description,
        wrong: Code,
    ) -> Result<Option<Self>> {
        match (Self::from_headers(call, names)?, &object.customer_key) {
            (None, None) => Ok(None),
            (None, Some(_)) => {
                Code::InvalidRequest.fail("The object is encrypted with a customer's key, which is missing.")
            }
            (Some(_), None) => {
                Code::InvalidRequest.fail("The object is not encrypted with a customer's key.")
            }
            (Some(key), Some(seal)) => match seal.split_at_checked(size_of::<Nonce>()) {
                Some((salt, hash)) if hmac::verify(&key.hasher(), salt, hash).is_ok() => Ok(Some(key)),
                _ => wrong.fail("The object is encrypted with another key."),
            },
        }
    }

    fn md5(&self) -> String {
        base64(&Md5::digest(self.0))
    }

    fn hasher(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }

    /// What an object stores: a nonce, then the key's hash with that as its salt.
    pub fn seal(&self, nonce: Nonce) -> Vec<u8> {
        [&nonce, hmac::sign(&self.hasher(), &nonce).as_ref()].concat()
    }

    /// Stands in for the data's MD5 in an ETag, which those without the key can list.
    pub fn disguise(&self, md5: &[u8], nonce: Nonce) -> Vec<u8> {
        hmac::sign(&self.hasher(), &[&nonce, md5].concat()).as_ref()[..16].to_vec()
    }

    pub fn echo(&self, response: &mut Response) {
        response.set(OWN[0], "AES256");
        response.set(OWN[2], self.md5());
    }

    pub fn encrypt(&self, nonce: Nonce) -> Cipher {
        Cipher { key: self.0, runs: [(nonce, u64::MAX)].into(), offset_bytes: 0 }
    }

    pub fn decrypt(&self, opened: &Opened, offset_bytes: u64) -> Result<Cipher> {
        let whole = opened.object.description.customer_key.iter().filter(|_| opened.parts.is_empty());
        let runs = opened
            .parts
            .iter()
            .map(|part| (&part.nonce, part.size_bytes))
            .chain(whole.map(|seal| (seal, u64::MAX)));
        let runs =
            runs.map(|(nonce, size_bytes)| Some((*nonce.first_chunk()?, size_bytes))).collect::<Option<_>>();
        let runs = runs.ok_or_else(|| Code::InternalError.because("An encrypted part has no nonce."))?;
        Ok(Cipher { key: self.0, runs, offset_bytes })
    }
}

/// Encrypts or decrypts bytes in order, across parts.
pub struct Cipher {
    key: [u8; 32],
    /// The nonce and the length of each part that is yet to end.
    runs: VecDeque<(Nonce, u64)>,
    /// From the start of the first of those.
    offset_bytes: u64,
}

impl Cipher {
    pub fn apply(&mut self, mut data: &mut [u8]) {
        while !data.is_empty() {
            let (nonce, size_bytes) = self.runs[0];
            if self.offset_bytes >= size_bytes {
                self.offset_bytes -= size_bytes;
                self.runs.pop_front();
                continue;
            }
            let (now, later) =
                data.split_at_mut((size_bytes - self.offset_bytes).min(data.len() as u64) as usize);
            let mut keystream = Keystream::new(&self.key.into(), &nonce.into());
            keystream.seek(self.offset_bytes);
            keystream.apply_keystream(now);
            self.offset_bytes += now.len() as u64;
            data = later;
        }
    }
}
