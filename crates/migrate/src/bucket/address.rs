//! Where a bucket is, and how keys are spelt in URLs. No I/O.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::fmt;
use varve_io::{Result, error, fail};

const MOST_BYTES: usize = 4096;
const COMPONENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const PATH: &AsciiSet = &COMPONENT.remove(b'/');

pub fn component(text: &str) -> String {
    utf8_percent_encode(text, COMPONENT).to_string()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    scheme: &'static str,
    /// With its port, unless that is the scheme's own.
    pub(super) host: String,
    pub bucket: String,
    /// Empty, or it ends in a slash. The copy's keys go without it.
    pub(super) prefix: String,
}

fn split_scheme<'a>(text: &'a str, schemes: &[&'static str]) -> Option<(&'static str, &'a str)> {
    let (scheme, rest) = text.split_once("://")?;
    Some((schemes.iter().find(|known| known.eq_ignore_ascii_case(scheme))?, rest))
}

/// The scheme, the host and the path. No error repeats the text, which may hold a secret.
fn split_url(url: &str) -> Result<(&'static str, String, &str)> {
    let wrong =
        || error!(Invalid, "write a server as http[s]://HOST[:PORT], in ASCII, with no keys and no query");
    let (scheme, rest) = split_scheme(url, &["http", "https"]).ok_or_else(wrong)?;
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
    let port = host.rsplit_once(':').filter(|_| !host.ends_with(']'));
    let is_sound = port.is_none_or(|(name, port)| !name.is_empty() && port.parse::<u16>().is_ok());
    if host.is_empty() || !host.chars().all(is_plain) || !is_sound || path.contains(['?', '#']) {
        return Err(wrong());
    }
    let host = host.strip_suffix(if scheme == "http" { ":80" } else { ":443" }).unwrap_or(host);
    Ok((scheme, host.to_ascii_lowercase(), path))
}

impl Address {
    pub fn is_meant_by(text: &str) -> bool {
        split_scheme(text, &["s3", "http", "https"]).is_some()
    }

    /// `s3://BUCKET[/PREFIX]` at `endpoint`, or `http[s]://HOST[:PORT]/BUCKET[/PREFIX]`.
    pub fn parse(text: &str, endpoint: Option<&str>) -> Result<Self> {
        if text.len().max(endpoint.map_or(0, str::len)) > MOST_BYTES {
            fail!(Invalid, "a URL has at most {MOST_BYTES} bytes");
        }
        let (scheme, host, path) = match (split_scheme(text, &["s3"]), endpoint) {
            (Some(_), None) => {
                fail!(Invalid, "say which server has the bucket, with --endpoint https://HOST")
            }
            (Some((_, path)), Some(endpoint)) => match split_url(endpoint.trim())? {
                (scheme, host, "") => (scheme, host, path.into()),
                _ => fail!(Invalid, "an endpoint has no path; name the bucket as s3://BUCKET"),
            },
            (None, _) => {
                let (scheme, host, path) = split_url(text)?;
                let path = percent_decode_str(path).decode_utf8();
                (scheme, host, path.map_err(|_| error!(Invalid, "the URL's path is not UTF-8"))?)
            }
        };
        let (bucket, prefix) = path.split_once('/').unwrap_or((&path, ""));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._@".contains(c);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(is_plain) {
            fail!(
                Invalid,
                "name a bucket as s3://BUCKET[/PREFIX] or http[s]://HOST/BUCKET[/PREFIX], with no keys"
            );
        }
        let slash = if prefix.is_empty() || prefix.ends_with('/') { "" } else { "/" };
        Ok(Self { scheme, host, bucket: bucket.to_owned(), prefix: format!("{prefix}{slash}") })
    }

    pub(super) fn origin(&self) -> String {
        format!("{}://{}", self.scheme, self.host)
    }

    /// Of an object, or of the bucket. Dots and doubled slashes stay as they are.
    pub(super) fn path(&self, key: Option<&str>) -> String {
        let object = key.map_or(String::new(), |key| format!("/{}{key}", self.prefix));
        utf8_percent_encode(&format!("/{}{object}", self.bucket), PATH).to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}/{}", self.origin(), self.bucket, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn both_spellings_name_one_place() {
        let one = Address::parse("s3://old/a b", Some("HTTPS://S3.example.com:443/")).unwrap();
        assert_eq!(Address::parse("https://s3.example.com/old/a%20b/", None).unwrap(), one);
        assert_eq!(one.to_string(), "https://s3.example.com/old/a b/");
        assert_eq!(one.path(Some("../x+é")), "/old/a%20b/../x%2B%C3%A9");
    }

    #[test]
    fn no_refusal_shows_a_secret() {
        for text in [
            "s3://b",
            "http://k:hush@h/b",
            "http://h",
            "http://h:x/b",
            "http://h/b?hush",
            "http:///b",
            "http://h/..",
        ] {
            assert!(!Address::parse(text, None).unwrap_err().message.contains("hush"), "{text}");
        }
        assert!(Address::parse("s3://k:hush@b", Some("http://h")).is_err());
        assert!(Address::parse("s3://b", Some("http://h/b")).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_is_taken_makes_a_url_of_that_host(text in "https?://[a-c:@.1]{0,6}/[a-c%2/? é]{0,8}", key in ".{0,8}") {
            if let Ok(address) = Address::parse(&text, None) {
                let path = address.path(Some(&key));
                prop_assert!(!address.host.contains('@') && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'?'));
                prop_assert!(percent_decode_str(&path).decode_utf8().unwrap().ends_with(&key));
            }
        }
    }
}
