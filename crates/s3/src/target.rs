//! What a request's host, path and query name.

use crate::error::{Code, Error, Result};
use crate::text::{decode_component, decode_path, number};
use std::borrow::Cow;
use varve_bucket::VersionId;

pub const MAX_KEY_BYTES: usize = 1024;

fn bad_uri() -> Error {
    Code::InvalidURI.because("The URI is not UTF-8, or names no bucket.")
}

pub fn check_key(key: &str) -> Result<()> {
    if key.len() > MAX_KEY_BYTES {
        return Code::KeyTooLongError.fail(format!("A key has at most {MAX_KEY_BYTES} bytes."));
    }
    if key.contains('\0') {
        return Code::InvalidURI.fail("A key cannot hold a zero byte.");
    }
    Ok(())
}

pub fn parse_version(text: &str) -> Result<VersionId> {
    VersionId::parse(text).ok_or_else(|| Code::InvalidArgument.because("Invalid version id specified"))
}

/// Decoded parameters, in the order given.
#[derive(Default)]
pub struct Query<'a>(pub Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Query<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut pairs = Vec::new();
        for pair in text.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            pairs.push((decode_component(name)?, decode_component(value)?));
        }
        Some(Self(pairs))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn version(&self) -> Result<Option<VersionId>> {
        self.get("versionId").map(parse_version).transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<u64>> {
        let bad = || Code::InvalidArgument.because(format!("{name} must be an integer, and not negative."));
        self.get(name).map(|text| number(text).ok_or_else(bad)).transpose()
    }
}

pub struct Target<'a> {
    /// As sent.
    pub path: &'a str,
    decoded: Cow<'a, str>,
    /// The bucket, if the host names it.
    pub hosted: Option<&'a str>,
    /// Where the bucket's name ends in `decoded`.
    split: usize,
    pub query: Query<'a>,
}

impl<'a> Target<'a> {
    pub fn parse(uri: &'a http::Uri, host: &'a str, domains: &[String]) -> Result<Self> {
        let path = uri.path();
        let decoded = decode_path(path).filter(|path| path.starts_with('/')).ok_or_else(bad_uri)?;
        let hosted = hosted_bucket(host, domains);
        let split =
            if hosted.is_some() { 0 } else { decoded[1..].find('/').map_or(decoded.len(), |at| at + 1) };
        let query = Query::parse(uri.query().unwrap_or("")).ok_or_else(bad_uri)?;
        let target = Self { path, decoded, hosted, split, query };
        if target.bucket().is_empty() && !target.key().is_empty() {
            return Err(bad_uri());
        }
        check_key(target.key())?;
        Ok(target)
    }

    pub fn decoded_path(&self) -> &str {
        &self.decoded
    }

    /// Empty in a request for the list of buckets.
    pub fn bucket(&self) -> &str {
        self.hosted.unwrap_or_else(|| &self.decoded[1..self.split])
    }

    /// Empty in a request about a bucket.
    pub fn key(&self) -> &str {
        self.decoded.get(self.split + 1..).unwrap_or("")
    }
}

/// The longest domain decides, since one may lie under another.
pub fn hosted_bucket<'a>(host: &'a str, domains: &[String]) -> Option<&'a str> {
    let host = host.split(':').next()?;
    let before = |domain: &String| {
        let (before, tail) = host.split_at_checked(host.len().checked_sub(domain.len())?)?;
        let bucket = if before.is_empty() { before } else { before.strip_suffix('.')? };
        tail.eq_ignore_ascii_case(domain).then_some(bucket)
    };
    domains.iter().filter_map(before).min_by_key(|bucket| bucket.len()).filter(|bucket| !bucket.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::encode_path;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn both_styles_name_the_same_object(bucket in "[a-z][a-z.]{1,5}[a-z]", key in "([^\\x00]|[/+%]){0,12}") {
            let domains = ["example.test".to_string(), "s3.example.test".to_string()];
            let hosted = (format!("{bucket}.S3.example.test:9000"), format!("/{}", encode_path(&key)));
            let plain = ("s3.example.test".to_string(), format!("/{bucket}/{}", encode_path(&key)));
            for (host, path) in [hosted, plain] {
                let uri = path.parse().unwrap();
                let target = Target::parse(&uri, &host, &domains).unwrap();
                assert_eq!((target.bucket(), target.key()), (bucket.as_str(), key.as_str()));
            }
        }
    }
}
