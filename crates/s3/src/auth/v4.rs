//! Signature Version 4: in a header, a query, a form, or a chain of chunks.

use super::{Caller, MAX_SKEW_SECONDS, Verifier, expired, mismatch, undated};
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::target::{Query, Target};
use crate::text::{self, encode_component, encode_path, from_hex, push_hex};
use http::{HeaderMap, Method};
use ring::{digest, hmac};
use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use subtle::ConstantTimeEq;
use varve_cluster::KeyRecord;

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const MAX_EXPIRES_SECONDS: u64 = 7 * 86_400;
/// The cache starts afresh when it holds this many.
const MAX_SIGNING_KEYS: usize = 4096;
const MAX_CREDENTIAL_BYTES: usize = 256;
const EMPTY_SHA256: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

/// Deriving a signing key costs more than checking a signature. Each is kept under its credential,
/// with the secret that it came from, so a rotation needs no notice.
#[derive(Default)]
pub struct SigningKeys(RefCell<BTreeMap<String, (String, Rc<hmac::Key>)>>);

impl SigningKeys {
    /// The key under which `signature` signs `text`.
    fn verify(
        &self,
        secret: &str,
        credential: &Credential,
        text: &str,
        signature: &[u8],
    ) -> Option<Rc<hmac::Key>> {
        let signs = |key: &hmac::Key| bool::from(hmac::sign(key, text.as_bytes()).as_ref().ct_eq(signature));
        let mut keys = self.0.borrow_mut();
        if let Some((_, key)) = keys.get(credential.whole).filter(|(from, _)| from == secret) {
            return signs(key).then(|| key.clone());
        }
        let key = Rc::new(derive(secret, credential.scope));
        if !signs(&key) {
            return None;
        }
        if keys.len() == MAX_SIGNING_KEYS {
            keys.clear();
        }
        keys.insert(credential.whole.into(), (secret.into(), key.clone()));
        Some(key)
    }
}

fn derive(secret: &str, scope: &str) -> hmac::Key {
    let first = hmac::Key::new(hmac::HMAC_SHA256, format!("AWS4{secret}").as_bytes());
    scope.split('/').fold(first, |key, part| {
        hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&key, part.as_bytes()).as_ref())
    })
}

struct Credential<'a> {
    whole: &'a str,
    access_key: &'a str,
    scope: &'a str,
}

impl<'a> Credential<'a> {
    /// Any region will do: a cluster has only one, and clients that are told of none make one up.
    fn parse(whole: &'a str, time: &str, code: Code) -> Result<Self> {
        let parse = || {
            let (access_key, scope) = whole.split_once('/')?;
            let (day, region) = scope.strip_suffix("/s3/aws4_request")?.split_once('/')?;
            let sound =
                Some(day) == time.get(..8) && !region.contains('/') && whole.len() <= MAX_CREDENTIAL_BYTES;
            sound.then_some(Self { whole, access_key, scope })
        };
        parse().ok_or_else(|| {
            code.because("The credential must be KEY/DAY/REGION/s3/aws4_request, for the request's day.")
        })
    }
}

/// What a request says of its own signature.
pub struct Claim<'a> {
    credential: Credential<'a>,
    signed_headers: &'a str,
    signature: &'a str,
    time: Cow<'a, str>,
    signed_unix: u64,
    /// Present in a presigned URL.
    expires_seconds: Option<u64>,
    payload: &'a str,
}

impl<'a> Claim<'a> {
    pub fn from_header(header: &'a str, headers: &'a HeaderMap) -> Result<Self> {
        let Some(fields) = header.strip_prefix(ALGORITHM).and_then(|rest| rest.strip_prefix(' ')) else {
            return Code::InvalidArgument.fail("Unsupported Authorization Type");
        };
        let code = Code::AuthorizationHeaderMalformed;
        let field = |name: &str| {
            let found =
                fields.split(',').find_map(|field| field.trim_ascii().strip_prefix(name)?.strip_prefix('='));
            found.ok_or_else(|| code.because(format!("The Authorization header lacks {name}.")))
        };
        let sent = headers.text("x-amz-date").or_else(|| headers.text("date")).ok_or_else(undated)?;
        let (time, signed_unix) = match text::from_compact_time(sent) {
            Some(unix) => (Cow::from(sent), unix),
            None => {
                let unix = text::from_http_time(sent).ok_or_else(undated)?;
                ((text::iso_time(unix * 1000)[..19].replace(['-', ':'], "") + "Z").into(), unix)
            }
        };
        let credential = Credential::parse(field("Credential")?, &time, code)?;
        let (signed_headers, signature) = (field("SignedHeaders")?, field("Signature")?);
        let Some(payload) = headers.text("x-amz-content-sha256") else {
            return Code::InvalidRequest
                .fail("Missing required header for this request: x-amz-content-sha256");
        };
        Ok(Self { credential, signed_headers, signature, time, signed_unix, expires_seconds: None, payload })
    }

    pub fn from_query(query: &'a Query, headers: &'a HeaderMap) -> Result<Self> {
        let code = Code::AuthorizationQueryParametersError;
        let field =
            |name: &str| query.get(name).ok_or_else(|| code.because(format!("The query lacks {name}.")));
        if field("X-Amz-Algorithm")? != ALGORITHM {
            return code.fail("X-Amz-Algorithm must be AWS4-HMAC-SHA256.");
        }
        let time = field("X-Amz-Date")?;
        let Some(signed_unix) = text::from_compact_time(time) else {
            return code.fail("X-Amz-Date must have the form YYYYMMDDThhmmssZ.");
        };
        let expires_seconds =
            text::number(field("X-Amz-Expires")?).filter(|&seconds| seconds <= MAX_EXPIRES_SECONDS);
        if expires_seconds.is_none() {
            return code.fail("X-Amz-Expires must be from 0 to 604800 seconds.");
        }
        let payload = query.get("X-Amz-Content-Sha256").or_else(|| headers.text("x-amz-content-sha256"));
        Ok(Self {
            credential: Credential::parse(field("X-Amz-Credential")?, time, code)?,
            signed_headers: field("X-Amz-SignedHeaders")?,
            signature: field("X-Amz-Signature")?,
            time: time.into(),
            signed_unix,
            expires_seconds,
            payload: payload.unwrap_or("UNSIGNED-PAYLOAD"),
        })
    }

    fn check_coverage(&self, headers: &HeaderMap) -> Result<()> {
        // Names in strict order cannot repeat, which bounds the canonical request by the real one.
        if !self.signed_headers.split(';').is_sorted_by(|a, b| a < b) {
            return Code::AuthorizationHeaderMalformed.fail("SignedHeaders must be sorted, without repeats.");
        }
        // The payload's hash has a line of its own.
        let needs = |name: &&str| name.starts_with("x-amz-") && *name != "x-amz-content-sha256";
        let mut needed = headers.keys().map(|name| name.as_str()).filter(needs).chain(["host"]);
        match needed.find(|name| !self.signed_headers.split(';').any(|signed| signed == *name)) {
            Some(name) => Code::AccessDenied.fail(format!("The header {name} is present but not signed.")),
            None => Ok(()),
        }
    }

    fn text_to_sign(&self, method: &Method, path: &str, query: &Query, headers: &HeaderMap) -> String {
        let mut request = Vec::with_capacity(512);
        for line in [method.as_str(), path, &canonical_query(query)] {
            request.extend_from_slice(line.as_bytes());
            request.push(b'\n');
        }
        for name in self.signed_headers.split(';') {
            request.extend_from_slice(name.as_bytes());
            request.push(b':');
            for (n, value) in headers.get_all(name).iter().enumerate() {
                request.extend((n > 0).then_some(b','));
                let words = value.as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
                for (n, word) in words.enumerate() {
                    request.extend((n > 0).then_some(b' '));
                    request.extend_from_slice(word);
                }
            }
            request.push(b'\n');
        }
        for line in [self.signed_headers, self.payload] {
            request.push(b'\n');
            request.extend_from_slice(line.as_bytes());
        }
        let mut text = String::with_capacity(160);
        text.extend([ALGORITHM, "\n", &self.time, "\n", self.credential.scope, "\n"]);
        push_hex(&mut text, digest::digest(&digest::SHA256, &request).as_ref());
        text
    }
}

fn canonical_query(query: &Query) -> String {
    let signed = query.0.iter().filter(|(name, _)| name != "X-Amz-Signature");
    let mut pairs: Vec<[Cow<str>; 2]> =
        signed.map(|(name, value)| [encode_component(name).into(), encode_component(value).into()]).collect();
    pairs.sort_unstable();
    let mut text = String::new();
    for [name, value] in &pairs {
        text.extend([if text.is_empty() { "" } else { "&" }, name, "=", value]);
    }
    text
}

pub fn verify<'a>(
    verifier: &Verifier<'a>,
    claim: Claim,
    method: &Method,
    target: &Target,
    headers: &HeaderMap,
) -> Result<Caller<'a>> {
    let (key, now) = (verifier.key(claim.credential.access_key)?, verifier.now_unix);
    match claim.expires_seconds {
        None => verifier.check_skew(claim.signed_unix)?,
        Some(seconds) if now >= claim.signed_unix + seconds => return expired(),
        Some(_) if claim.signed_unix > now + MAX_SKEW_SECONDS => {
            return Code::AccessDenied.fail("Request is not valid yet");
        }
        Some(_) => {}
    }
    claim.check_coverage(headers)?;
    let Some(signature) = from_hex::<32>(claim.signature) else { return mismatch() };
    let attempt = |path: &str| {
        let text = claim.text_to_sign(method, path, &target.query, headers);
        key.secrets(now).find_map(|secret| verifier.keys.verify(secret, &claim.credential, &text, &signature))
    };
    // Most clients sign the path as they send it. The rest sign its canonical form.
    let found = attempt(target.path).or_else(|| attempt(&Cow::from(encode_path(target.decoded_path()))));
    let Some(signing_key) = found else { return mismatch() };
    let chain = claim.payload.starts_with("STREAMING-AWS4-").then(|| Chain {
        key: signing_key,
        time_and_scope: format!("{}\n{}", claim.time, claim.credential.scope),
        previous: signature,
    });
    let carrier = if claim.expires_seconds.is_some() { "REST-QUERY-STRING" } else { "REST-HEADER" };
    Ok(Caller { key: Some(key), scheme: ALGORITHM, carrier, signed_unix: Some(claim.signed_unix), chain })
}

pub fn verify_form<'a>(
    verifier: &Verifier<'a>,
    credential: &str,
    time: &str,
    policy: &str,
    signature: &str,
) -> Result<&'a KeyRecord> {
    let credential = Credential::parse(credential, time, Code::InvalidArgument)?;
    let key = verifier.key(credential.access_key)?;
    let Some(signature) = from_hex::<32>(signature) else { return mismatch() };
    let signs = |secret| verifier.keys.verify(secret, &credential, policy, &signature).is_some();
    if key.secrets(verifier.now_unix).any(signs) { Ok(key) } else { mismatch() }
}

/// Each chunk's signature covers the one before, so none can be dropped, repeated or moved.
#[derive(Clone)]
pub struct Chain {
    key: Rc<hmac::Key>,
    time_and_scope: String,
    previous: [u8; 32],
}

impl Chain {
    pub fn chunk(&mut self, sha256: &[u8], signature: &str) -> Result<()> {
        self.link("PAYLOAD", &format!("{EMPTY_SHA256}\n{}", text::hex(sha256)), signature)
    }

    pub fn trailer(&mut self, lines: &str, signature: &str) -> Result<()> {
        self.link(
            "TRAILER",
            &text::hex(digest::digest(&digest::SHA256, lines.as_bytes()).as_ref()),
            signature,
        )
    }

    fn link(&mut self, kind: &str, hashes: &str, signature: &str) -> Result<()> {
        let text =
            format!("{ALGORITHM}-{kind}\n{}\n{}\n{hashes}", self.time_and_scope, text::hex(&self.previous));
        match from_hex::<32>(signature) {
            Some(signature) if hmac::verify(&self.key, text.as_bytes(), &signature).is_ok() => {
                self.previous = signature;
                Ok(())
            }
            _ => mismatch(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_header_panics(fields in "(Credential=|SignedHeaders=|Signature=|k/20240101/r/s3/aws4_request|[,/; é]){0,9}") {
            let mut headers = HeaderMap::new();
            headers.insert("x-amz-date", "20240101T000000Z".parse().unwrap());
            headers.insert("x-amz-content-sha256", EMPTY_SHA256.parse().unwrap());
            if let Ok(claim) = Claim::from_header(&format!("{ALGORITHM} {fields}"), &headers) {
                assert!(claim.check_coverage(&headers).is_err());
                claim.text_to_sign(&Method::GET, "/", &Query::default(), &headers);
            }
        }
    }
}
