//! The five checksums that a client may attach to an object or a part.

use crate::error::{Code, Result, unsupported};
use crate::headers::Headers;
use crate::text::{base64, from_base64};
use crate::xml::Xml;
use crc_fast::CrcAlgorithm;
use http::HeaderMap;
use ring::digest;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Crc32,
    Crc32c,
    Crc64Nvme,
    Sha1,
    Sha256,
}

impl Algorithm {
    pub const ALL: [Self; 5] = [Self::Crc32, Self::Crc32c, Self::Crc64Nvme, Self::Sha1, Self::Sha256];

    pub fn name(self) -> &'static str {
        &self.element()["Checksum".len()..]
    }

    pub fn element(self) -> &'static str {
        ["ChecksumCRC32", "ChecksumCRC32C", "ChecksumCRC64NVME", "ChecksumSHA1", "ChecksumSHA256"]
            [self as usize]
    }

    pub fn header(self) -> &'static str {
        match self {
            Self::Crc32 => "x-amz-checksum-crc32",
            Self::Crc32c => "x-amz-checksum-crc32c",
            Self::Crc64Nvme => "x-amz-checksum-crc64nvme",
            Self::Sha1 => "x-amz-checksum-sha1",
            Self::Sha256 => "x-amz-checksum-sha256",
        }
    }

    pub fn parse(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| unsupported(&format!("The checksum algorithm {name}")))
    }

    /// The algorithm and its width in bytes, if it is a CRC.
    fn crc(self) -> Option<(CrcAlgorithm, usize)> {
        match self {
            Self::Crc32 => Some((CrcAlgorithm::Crc32IsoHdlc, 4)),
            Self::Crc32c => Some((CrcAlgorithm::Crc32Iscsi, 4)),
            Self::Crc64Nvme => Some((CrcAlgorithm::Crc64Nvme, 8)),
            Self::Sha1 | Self::Sha256 => None,
        }
    }

    /// Whether the checksum of a whole follows from those of its parts.
    pub fn combines(self) -> bool {
        self.crc().is_some()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Checksum {
    pub algorithm: Algorithm,
    /// In Base64. A composite checksum ends in `-PARTS`.
    pub value: String,
}

pub fn kind_name(composite: bool) -> &'static str {
    if composite { "COMPOSITE" } else { "FULL_OBJECT" }
}

impl Checksum {
    pub fn from_headers(headers: &HeaderMap) -> Result<Option<Self>> {
        let sent =
            |algorithm: Algorithm| Some(Self { algorithm, value: headers.text(algorithm.header())?.into() });
        let mut all = Algorithm::ALL.into_iter().filter_map(sent);
        match (all.next(), all.next()) {
            (first, None) => Ok(first),
            _ => Code::InvalidRequest.fail("A request may carry only one x-amz-checksum- header."),
        }
    }

    /// `parts` is how many the object has.
    pub fn from_stored(stored: Option<&varve_bucket::Checksum>, parts: u32) -> Option<Self> {
        let stored = stored?;
        let count = if stored.composite { format!("-{parts}") } else { String::new() };
        Some(Self {
            algorithm: Algorithm::parse(&stored.algorithm).ok()?,
            value: base64(&stored.digest) + &count,
        })
    }

    pub fn to_stored(&self) -> varve_bucket::Checksum {
        let digest = from_base64(self.digest()).expect("only a computed checksum is stored");
        varve_bucket::Checksum {
            algorithm: self.algorithm.name().into(),
            digest,
            composite: self.value.contains('-'),
        }
    }

    pub fn kind(&self) -> &'static str {
        kind_name(self.value.contains('-'))
    }

    /// The value without a count of parts.
    pub fn digest(&self) -> &str {
        self.value.split('-').next().unwrap_or("")
    }

    pub fn check(&self, claimed: &str) -> Result<()> {
        if claimed != self.value && claimed != self.digest() {
            return Code::BadDigest
                .fail(format!("The {} given does not match the data.", self.algorithm.name()));
        }
        Ok(())
    }

    pub fn write(&self, xml: &mut Xml) {
        xml.text(self.algorithm.element(), &self.value).text("ChecksumType", self.kind());
    }

    /// The checksum of an object, from each part's checksum and length.
    pub fn of_parts(algorithm: Algorithm, composite: bool, parts: &[(Checksum, u64)]) -> Option<Self> {
        if composite {
            let mut hasher = Hasher::new(algorithm);
            for (part, _) in parts {
                hasher.update(&from_base64(&part.value)?);
            }
            return Some(Self { algorithm, value: format!("{}-{}", hasher.finish().value, parts.len()) });
        }
        let ((crc, width), mut whole) = (algorithm.crc()?, 0);
        for (part, length) in parts {
            let sum = from_base64(&part.value)?.into_iter().fold(0, |sum, byte| sum << 8 | u64::from(byte));
            whole = crc_fast::checksum_combine(crc, whole, sum, *length);
        }
        Some(Self { algorithm, value: base64(&whole.to_be_bytes()[8 - width..]) })
    }
}

enum State {
    Crc(Box<crc_fast::Digest>, usize),
    Sha(Box<digest::Context>),
}

pub struct Hasher {
    pub algorithm: Algorithm,
    state: State,
}

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        let sha =
            if algorithm == Algorithm::Sha1 { &digest::SHA1_FOR_LEGACY_USE_ONLY } else { &digest::SHA256 };
        let state = match algorithm.crc() {
            Some((crc, width)) => State::Crc(Box::new(crc_fast::Digest::new(crc)), width),
            None => State::Sha(Box::new(digest::Context::new(sha))),
        };
        Self { algorithm, state }
    }

    pub fn update(&mut self, data: &[u8]) {
        match &mut self.state {
            State::Crc(crc, _) => crc.update(data),
            State::Sha(sha) => sha.update(data),
        }
    }

    pub fn finish(self) -> Checksum {
        let value = match self.state {
            State::Crc(crc, width) => base64(&crc.finalize().to_be_bytes()[8 - width..]),
            State::Sha(sha) => base64(sha.finish().as_ref()),
        };
        Checksum { algorithm: self.algorithm, value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    fn sum(algorithm: Algorithm, data: &[u8]) -> Checksum {
        let mut hasher = Hasher::new(algorithm);
        hasher.update(data);
        hasher.finish()
    }

    #[test]
    fn crcs_give_their_check_values() {
        for (algorithm, check) in Algorithm::ALL.into_iter().zip(["cbf43926", "e3069283", "ae8b14860a799888"])
        {
            assert_eq!(crate::text::hex(&from_base64(&sum(algorithm, b"123456789").value).unwrap()), check);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_crc_of_parts_is_that_of_the_whole(parts in vec(vec(any::<u8>(), 0..20), 1..4), which in 0..3usize) {
            let algorithm = Algorithm::ALL[which];
            let sums: Vec<_> = parts.iter().map(|part| (sum(algorithm, part), part.len() as u64)).collect();
            assert_eq!(Checksum::of_parts(algorithm, false, &sums), Some(sum(algorithm, &parts.concat())));
        }
    }
}
