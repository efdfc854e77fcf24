//! One derived key, ready for use.

use ring::aead::{self, AES_256_GCM, Aad, LessSafeKey, Tag, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

pub const TAG_BYTES: usize = 16;

/// The caller sees to it that one cipher never encrypts two different texts under the same.
#[derive(Clone, Copy)]
pub struct Nonce(pub u64, pub u32);

impl From<Nonce> for aead::Nonce {
    fn from(Nonce(high, low): Nonce) -> Self {
        let mut bytes = [0; aead::NONCE_LEN];
        bytes[..8].copy_from_slice(&high.to_le_bytes());
        bytes[8..].copy_from_slice(&low.to_le_bytes());
        Self::assume_unique_for_key(bytes)
    }
}

pub struct Cipher(LessSafeKey);

impl Cipher {
    pub(crate) fn derive(material: &[u8], purpose: &str, context: &[&[u8]]) -> Self {
        let extracted = Salt::new(HKDF_SHA256, purpose.as_bytes()).extract(material);
        let key = extracted.expand(context, &AES_256_GCM).expect("one key is not too long");
        Self(LessSafeKey::new(UnboundKey::from(key)))
    }

    /// The tag also vouches for `label`.
    pub fn encrypt(&self, nonce: Nonce, label: u64, text: &mut [u8]) -> [u8; TAG_BYTES] {
        let tag = self.0.seal_in_place_separate_tag(nonce.into(), Aad::from(label.to_le_bytes()), text);
        tag.expect("it is under 64 GiB").as_ref().try_into().expect("a tag has one length")
    }

    /// After a failure the text is garbage.
    #[must_use]
    pub fn decrypt(&self, nonce: Nonce, label: u64, tag: [u8; TAG_BYTES], text: &mut [u8]) -> bool {
        let label = Aad::from(label.to_le_bytes());
        self.0.open_in_place_separate_tag(nonce.into(), label, Tag::from(tag), text, 0..).is_ok()
    }
}
