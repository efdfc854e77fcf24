//! CRC32C, on the processor's carry-less multiply and CRC instructions where it has them.

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of bytes that come in parts.
pub struct Crc32c(crc_fast::Digest);

impl Default for Crc32c {
    fn default() -> Self {
        Self(crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi))
    }
}

impl Crc32c {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn get(&self) -> u32 {
        self.0.finalize() as u32
    }
}

/// A checksum that holds only under `salt`, so that bytes written for one place never pass in another.
pub fn crc32c_salted(salt: u64, bytes: &[u8]) -> u32 {
    crc32c(bytes) ^ crate::mix(salt, 0) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_vectors_of_rfc_3720() {
        assert_eq!(crc32c(&[0; 32]), 0x8a91_36aa);
        assert_eq!(crc32c(&[0xff; 32]), 0x62a8_ab43);
    }

    #[test]
    fn salt_changes_the_sum() {
        assert_ne!(crc32c_salted(1, b"varve"), crc32c_salted(2, b"varve"));
    }
}
