//! A request's body, without its framing, and checked against all that the request says of it.

use crate::Call;
use crate::checksum::{Algorithm, Checksum, Hasher};
use crate::chunks::{Decoder, bad_trailer};
use crate::error::{Code, Result, unsupported};
use crate::headers::Headers;
use crate::text::{from_base64, from_hex};
use bytes::Bytes;
use http::HeaderMap;
use md5::{Digest, Md5};
use ring::digest::{Context, SHA256};
use varve_web::{BodyError, RequestBody};

/// For settings, tags and ACLs.
pub const MAX_DOCUMENT_BYTES: usize = 1 << 20;
/// For lists of keys and of parts.
pub const MAX_LIST_BYTES: usize = 4 << 20;

/// What the documents that one core is receiving may take together, beyond the first bytes of each.
pub const SHARED_BYTES: usize = 4 * MAX_LIST_BYTES;
const OWN_BYTES: usize = 16 << 10;

pub struct Incoming<'a> {
    body: RequestBody,
    /// With the input that it has yet to see.
    decoder: Option<Box<(Decoder, Bytes)>>,
    sha256: Option<(Context, [u8; 32])>,
    announced_trailer: Option<&'a str>,
    /// Without framing, if the request says.
    pub length_bytes: Option<u64>,
    seen_bytes: u64,
}

fn wrong_length<T>() -> Result<T> {
    Code::IncompleteBody.fail("The body is not as long as the request says.")
}

impl<'a> Incoming<'a> {
    pub fn new(call: &Call<'a>, body: RequestBody) -> Result<Self> {
        let (mut decoder, mut sha256) = (None, None);
        match call.headers.text("x-amz-content-sha256").unwrap_or("UNSIGNED-PAYLOAD") {
            "UNSIGNED-PAYLOAD" => {}
            "STREAMING-UNSIGNED-PAYLOAD-TRAILER" => decoder = Some(Decoder::new(None)),
            "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" | "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER" => {
                let unsigned = || Code::InvalidRequest.because("Signed chunks need Signature Version 4.");
                decoder = Some(Decoder::new(Some(call.caller.chain.clone().ok_or_else(unsigned)?)));
            }
            other if other.starts_with("STREAMING-") => return Err(unsupported(other)),
            hash => {
                let bad =
                    || Code::InvalidArgument.because("x-amz-content-sha256 is not a SHA-256 in hexadecimal.");
                sha256 = Some((Context::new(&SHA256), from_hex(hash).ok_or_else(bad)?));
            }
        }
        let decoded_bytes = call.headers.number("x-amz-decoded-content-length")?;
        Ok(Self {
            length_bytes: decoded_bytes.or(body.remaining_bytes().filter(|_| decoder.is_none())),
            body,
            decoder: decoder.map(|decoder| Box::new((decoder, Bytes::new()))),
            sha256,
            announced_trailer: call.headers.text("x-amz-trailer"),
            seen_bytes: 0,
        })
    }

    /// Nothing that this gives can be trusted until [`Self::finish`] succeeds.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let data = loop {
            if let Some((decoder, input)) = self.decoder.as_deref_mut()
                && let Some(data) = decoder.decode(input)?
            {
                break data;
            }
            match (self.body.next().await?, self.decoder.as_deref_mut()) {
                (None, _) => return Ok(None),
                (Some(data), None) => break data,
                (Some(data), Some((_, input))) => *input = data,
            }
        };
        self.seen_bytes += data.len() as u64;
        if self.length_bytes.is_some_and(|length| self.seen_bytes > length) {
            return wrong_length();
        }
        if let Some((hash, _)) = &mut self.sha256 {
            hash.update(&data);
        }
        Ok(Some(data))
    }

    /// Gives the checksum in the trailer, if there is one.
    pub fn finish(self) -> Result<Option<String>> {
        let trailer = self.decoder.map(|mut decoder| decoder.0.finish()).transpose()?.flatten();
        if self.length_bytes.is_some_and(|length| self.seen_bytes != length) {
            return wrong_length();
        }
        if self.sha256.is_some_and(|(hash, claimed)| hash.finish().as_ref() != claimed) {
            return Code::XAmzContentSHA256Mismatch.fail("The body does not match x-amz-content-sha256.");
        }
        match (trailer, self.announced_trailer) {
            (None, None) => Ok(None),
            (Some((name, value)), Some(announced)) if name.eq_ignore_ascii_case(announced) => Ok(Some(value)),
            _ => Err(bad_trailer()),
        }
    }
}

/// The MD5 and the checksum of some data, and what they are claimed to be.
#[derive(Default)]
pub struct Sums {
    md5: Md5,
    claimed_md5: Option<Vec<u8>>,
    hasher: Option<Hasher>,
    claimed: Option<String>,
}

impl Sums {
    pub fn md5_only(headers: &HeaderMap) -> Result<Self> {
        let bad = || Code::InvalidDigest.because("Content-MD5 is not an MD5 in Base64.");
        let read = |text| from_base64(text).filter(|md5| md5.len() == 16).ok_or_else(bad);
        Ok(Self { claimed_md5: headers.text("content-md5").map(read).transpose()?, ..Self::default() })
    }

    pub fn from_headers(headers: &HeaderMap) -> Result<Self> {
        let mut sums = Self::md5_only(headers)?;
        if let Some(Checksum { algorithm, value }) = Checksum::from_headers(headers)? {
            (sums.hasher, sums.claimed) = (Some(Hasher::new(algorithm)), Some(value));
        }
        if let Some(trailer) = headers.text("x-amz-trailer") {
            let name = trailer.to_ascii_lowercase();
            sums.include(Algorithm::parse(name.strip_prefix("x-amz-checksum-").ok_or_else(bad_trailer)?)?)?;
        }
        for name in ["x-amz-sdk-checksum-algorithm", "x-amz-checksum-algorithm"]
            .map(|header| headers.text(header))
            .into_iter()
            .flatten()
        {
            sums.include(Algorithm::parse(name)?)?;
        }
        Ok(sums)
    }

    pub fn include(&mut self, algorithm: Algorithm) -> Result<()> {
        let chosen = self.hasher.get_or_insert_with(|| Hasher::new(algorithm)).algorithm;
        if chosen != algorithm {
            let (chosen, other) = (chosen.name(), algorithm.name());
            return Code::InvalidRequest.fail(format!("The checksum cannot be both {chosen} and {other}."));
        }
        Ok(())
    }

    pub fn update(&mut self, data: &[u8]) {
        self.md5.update(data);
        if let Some(hasher) = &mut self.hasher {
            hasher.update(data);
        }
    }

    pub fn finish(self, trailer: Option<String>) -> Result<([u8; 16], Option<Checksum>)> {
        let md5: [u8; 16] = self.md5.finalize().into();
        if self.claimed_md5.is_some_and(|claimed| claimed != md5) {
            return Code::BadDigest.fail("The body does not match Content-MD5.");
        }
        let checksum = self.hasher.map(Hasher::finish);
        if let Some(checksum) = &checksum {
            self.claimed.iter().chain(&trailer).try_for_each(|claimed| checksum.check(claimed))?;
        }
        Ok((md5, checksum))
    }
}

pub async fn collect(
    call: &Call<'_>,
    body: RequestBody,
    mut sums: Sums,
    limit_bytes: usize,
) -> Result<Vec<u8>> {
    let (mut incoming, mut whole) = (Incoming::new(call, body)?, Vec::new());
    let mut held = call.s3.document_bytes.try_acquire_many(0).expect("it is never closed");
    if incoming.length_bytes.is_some_and(|length| length > limit_bytes as u64) {
        return Err(BodyError::TooLarge.into());
    }
    while let Some(data) = incoming.next().await? {
        if whole.len() + data.len() > limit_bytes {
            return Err(BodyError::TooLarge.into());
        }
        if whole.len() + data.len() > OWN_BYTES {
            let busy =
                |_| Code::ServiceUnavailable.because("Too many large requests are under way. Try again.");
            held.merge(call.s3.document_bytes.try_acquire_many(data.len() as u32).map_err(busy)?);
        }
        whole.extend_from_slice(&data);
    }
    sums.update(&whole);
    sums.finish(incoming.finish()?)?;
    Ok(whole)
}

pub async fn document(call: &Call<'_>, body: RequestBody) -> Result<Vec<u8>> {
    collect(call, body, Sums::from_headers(call.headers)?, MAX_DOCUMENT_BYTES).await
}
