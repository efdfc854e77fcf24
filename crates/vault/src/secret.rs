//! The operator's secrets: lines of text, the newest first. Older ones only unwrap.

use crate::{Cipher, Nonce, TAG_BYTES};
use ring::hmac;
use varve_io::{Result, error, fail};

pub const MAX_TEXT_BYTES: usize = 64 << 10;
pub const SALT_BYTES: usize = 16;
/// A secret is not stretched, so it has to be random text and not a word.
const LEAST_CHARACTERS: usize = 32;

/// It has no `Debug` or `Display`, so that it cannot slip into a log.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    pub fn from_random(bytes: &[u8; 32]) -> Self {
        Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Names it, and gives nothing of it away.
    pub fn id(&self) -> u64 {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes()), b"varve secret");
        u64::from_be_bytes(*tag.as_ref().first_chunk().expect("a digest is longer"))
    }

    fn cipher(&self, salt: &[u8]) -> Cipher {
        Cipher::derive(self.0.as_bytes(), "varve wrapping", &[salt])
    }

    /// `salt` must be random. The result unwraps only with the same `label`.
    pub fn wrap(&self, salt: [u8; SALT_BYTES], label: u64, mut text: Vec<u8>) -> Vec<u8> {
        let tag = self.cipher(&salt).encrypt(Nonce(0, 0), label, &mut text);
        [&salt[..], &tag, &text].concat()
    }

    pub fn unwrap(&self, label: u64, wrapped: &[u8]) -> Option<Vec<u8>> {
        let (salt, rest) = wrapped.split_first_chunk::<SALT_BYTES>()?;
        let (tag, text) = rest.split_first_chunk::<TAG_BYTES>()?;
        let mut text = text.to_vec();
        self.cipher(salt).decrypt(Nonce(0, 0), label, *tag, &mut text).then_some(text)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Secrets(pub Vec<Secret>);

/// Editors on Windows save UTF-16, or put a mark in front of UTF-8.
fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, []) = units.as_chunks() else { return None };
        char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
    };
    match bytes {
        [0xff, 0xfe, units @ ..] => wide(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => wide(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => String::from_utf8(text.to_vec()).ok(),
    }
}

impl Secrets {
    /// Blank lines, those that start with `#`, and space around a secret do not count. An error never quotes.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_TEXT_BYTES {
            fail!(Invalid, "it is longer than {} KiB", MAX_TEXT_BYTES >> 10);
        }
        let text =
            decode(bytes).ok_or_else(|| error!(Invalid, "it is not text; encode the secret in base64"))?;
        let mut secrets = Vec::new();
        for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            if line.len() < LEAST_CHARACTERS || !line.bytes().all(|byte| byte.is_ascii_graphic()) {
                fail!(
                    Invalid,
                    "line {number} is not a secret, which is at least {LEAST_CHARACTERS} random ASCII characters \
                     without spaces; `openssl rand -hex 32` makes one"
                );
            }
            secrets.push(Secret(line.to_owned()));
        }
        if secrets.is_empty() {
            fail!(Invalid, "it holds no secret");
        }
        Ok(Self(secrets))
    }

    pub fn text(&self) -> String {
        self.0.iter().map(|secret| format!("{}\n", secret.0)).collect()
    }

    pub fn find(&self, id: u64) -> Option<&Secret> {
        self.0.iter().find(|secret| secret.id() == id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn only_the_same_secret_and_label_unwrap_what_is_whole() {
        let (secret, other) = (Secret::from_random(&[1; 32]), Secret::from_random(&[2; 32]));
        let mut wrapped = secret.wrap([3; SALT_BYTES], 4, b"keys".to_vec());
        assert_eq!(secret.unwrap(4, &wrapped).unwrap(), b"keys");
        assert_eq!((secret.unwrap(5, &wrapped), other.unwrap(4, &wrapped)), (None, None));
        for at in 0..wrapped.len() {
            assert_eq!(secret.unwrap(4, &wrapped[..at]), None);
            wrapped[at] ^= 1;
            assert_eq!(secret.unwrap(4, &wrapped), None);
            wrapped[at] ^= 1;
        }
    }

    #[test]
    fn a_file_gives_the_same_secrets_however_it_was_saved() {
        let secrets = Secrets(vec![Secret::from_random(&[1; 32]), Secret::from_random(&[2; 32])]);
        let text = format!("# Ours\n\n {}", secrets.text());
        let marked = format!("\u{feff}{}", text.replace('\n', " \r\n"));
        let wide = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        let plain =
            [text.trim_end(), &text.replace('\n', "\r"), &marked].map(|text| text.as_bytes().to_vec());
        for saved in plain.into_iter().chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]) {
            assert!(Secrets::parse(&saved).unwrap() == secrets);
        }
        assert!(
            Secrets::parse(b"\n\nhunter2\n").err().unwrap().message.starts_with("line 3 is not a secret")
        );
        assert!(Secrets::parse(b"# nothing\n").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_parses_is_written_back_alike(text in "([!-~]{28,40}|[ #é\r\n]){0,6}", noise: Vec<u8>) {
            for secrets in [text.as_bytes(), &noise].into_iter().flat_map(Secrets::parse) {
                prop_assert!(Secrets::parse(secrets.text().as_bytes()).unwrap() == secrets);
            }
        }
    }
}
