//! Keys, and the operator's secret that wraps them. Knows nothing of what is encrypted. No I/O.
//!
//! All of it is AES-256-GCM, under keys that HKDF-SHA256 derives for one purpose each.

mod cipher;
mod keyring;
mod secret;

pub use cipher::{Cipher, Nonce, TAG_BYTES};
pub use keyring::{KEY_BYTES, Keyring, Term};
pub use secret::{MAX_TEXT_BYTES, SALT_BYTES, Secret, Secrets};
