//! The tenants' keys that a node has unwrapped. They are only ever in memory.

use crate::Cipher;
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

pub const KEY_BYTES: usize = 32;
/// Each takes about 600 bytes.
const MOST_CIPHERS: usize = 4096;

/// One owner's term over a store, which has a cipher of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    pub store: u32,
    pub epoch: u32,
    /// Random. A machine that is rolled back as a whole repeats its epochs, but not this.
    pub salt: u64,
}

#[derive(Default)]
struct Contents {
    keys: BTreeMap<u64, [u8; KEY_BYTES]>,
    ciphers: BTreeMap<(u64, Term), Arc<Cipher>>,
}

#[derive(Default)]
pub struct Keyring(RwLock<Contents>);

impl Keyring {
    /// Forgets all other keys.
    pub fn hold(&self, keys: BTreeMap<u64, [u8; KEY_BYTES]>) {
        let mut contents = self.0.write().unwrap_or_else(PoisonError::into_inner);
        contents.ciphers.retain(|(key, _), _| keys.contains_key(key));
        contents.keys = keys;
    }

    pub fn cipher(&self, key: u64, term: Term) -> Option<Arc<Cipher>> {
        if let Some(cipher) = self.0.read().unwrap_or_else(PoisonError::into_inner).ciphers.get(&(key, term))
        {
            return Some(cipher.clone());
        }
        let mut contents = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let context = [&term.store.to_le_bytes()[..], &term.epoch.to_le_bytes(), &term.salt.to_le_bytes()];
        let cipher = Arc::new(Cipher::derive(contents.keys.get(&key)?, "varve segments", &context));
        if contents.ciphers.len() == MOST_CIPHERS {
            contents.ciphers.clear();
        }
        contents.ciphers.insert((key, term), cipher.clone());
        Some(cipher)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Nonce;

    const TERM: Term = Term { store: 1, epoch: 2, salt: 3 };

    fn encrypted(keyring: &Keyring, term: Term) -> Option<Vec<u8>> {
        let mut text = b"sediment".to_vec();
        let tag = keyring.cipher(7, term)?.encrypt(Nonce(4, 5), 6, &mut text);
        Some([text, tag.to_vec()].concat())
    }

    #[test]
    fn each_term_has_its_own_cipher_until_the_key_is_forgotten() {
        let keyring = Keyring::default();
        keyring.hold([(7, [9; KEY_BYTES])].into());
        let hex: String =
            encrypted(&keyring, TERM).unwrap().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, "9a3442c648f8a4080c63c663bfa9ee7725d961139457f57d", "this is stored");
        for other in [Term { store: 0, ..TERM }, Term { epoch: 0, ..TERM }, Term { salt: 0, ..TERM }] {
            assert_ne!(encrypted(&keyring, other), encrypted(&keyring, TERM));
        }
        keyring.hold(BTreeMap::new());
        assert_eq!(encrypted(&keyring, TERM), None);
    }
}
