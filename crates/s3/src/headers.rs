//! Reading request headers, and refusing those that ask for what is not here.

use crate::error::{Code, Result, unsupported};
use crate::target::Query;
use crate::text;
use http::{HeaderMap, HeaderName, HeaderValue};

pub trait Headers {
    /// The first value. Bytes that are not UTF-8 read as a character that no parser here accepts.
    fn text(&self, name: &str) -> Option<&str>;

    fn number(&self, name: &str) -> Result<Option<u64>> {
        let bad = || Code::InvalidArgument.because(format!("{name} must be an integer, and not negative."));
        self.text(name).map(|value| text::number(value).ok_or_else(bad)).transpose()
    }

    fn flag(&self, name: &str) -> Result<bool> {
        let bad = || Code::InvalidArgument.because(format!("{name} must be true or false."));
        self.text(name).map_or(Ok(false), |value| text::boolean(value).ok_or_else(bad))
    }
}

impl Headers for HeaderMap {
    fn text(&self, name: &str) -> Option<&str> {
        // A request has few headers, and comparing their lengths costs less than hashing a name.
        let (_, value) = self.iter().find(|(known, _)| known.as_str() == name)?;
        Some(str::from_utf8(value.as_bytes()).unwrap_or("\u{fffd}"))
    }
}

/// Adds a header that came as a query parameter or a form's field.
pub fn add(headers: &mut HeaderMap, name: &str, value: &str) -> Result<()> {
    let bad = || Code::InvalidArgument.because(format!("{name} cannot be used as a header."));
    let header = HeaderName::from_bytes(name.as_bytes()).map_err(|_| bad())?;
    let value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| bad())?;
    match headers.get(&header) {
        Some(sent) if *sent == value => Ok(()),
        Some(_) => Code::InvalidArgument.fail(format!("{name} is given twice, with different values.")),
        None => headers.try_insert(header, value).map(drop).map_err(|_| bad()),
    }
}

/// Presigners move `x-amz-` headers into the query, where they mean the same.
pub fn hoist(query: &Query, headers: &mut HeaderMap) -> Result<()> {
    for (name, value) in &query.0 {
        if name.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("x-amz-")) {
            add(headers, name, value)?;
        }
    }
    Ok(())
}

pub fn refuse_unsupported(headers: &HeaderMap) -> Result<()> {
    // Version 2 signs only the first.
    if headers.get_all(http::header::CONTENT_TYPE).iter().nth(1).is_some() {
        return Code::InvalidArgument.fail("A request may have only one Content-Type.");
    }
    for (name, value) in headers {
        let Some(rest) = name.as_str().strip_prefix("x-amz-") else { continue };
        match rest {
            "date" | "content-sha256" | "decoded-content-length" | "trailer" => {}
            "algorithm" | "credential" | "expires" | "signedheaders" | "signature" => {}
            "checksum-crc32" | "checksum-crc32c" | "checksum-crc64nvme" | "checksum-sha1"
            | "checksum-sha256" => {}
            "checksum-algorithm" | "checksum-mode" | "checksum-type" | "sdk-checksum-algorithm" => {}
            "acl" | "grant-read" | "grant-write" | "grant-read-acp" | "grant-write-acp"
            | "grant-full-control" => {}
            "copy-source" | "copy-source-range" | "copy-source-if-match" | "copy-source-if-none-match" => {}
            "copy-source-if-modified-since" | "copy-source-if-unmodified-since" => {}
            "metadata-directive" | "tagging-directive" | "tagging" | "mp-object-size" => {}
            "object-lock-mode" | "object-lock-retain-until-date" | "object-lock-legal-hold" => {}
            "bucket-object-lock-enabled" | "bypass-governance-retention" | "object-ownership" => {}
            "expected-bucket-owner" | "source-expected-bucket-owner" => {}
            "if-match-size" | "if-match-last-modified-time" | "if-match-initiated-time" => {}
            "object-attributes" | "max-parts" | "part-number-marker" => {}
            // These describe the client, or offer something that a server may decline.
            "user-agent" | "api-version" | "te" | "request-payer" | "optional-object-attributes" => {}
            "bucket-object-lock-token" | "transition-default-minimum-object-size" => {}
            "storage-class" if value == "STANDARD" => {}
            "confirm-remove-self-bucket-access" if value == "false" => {}
            "security-token" if value.is_empty() => {}
            "security-token" => return Code::InvalidToken.fail("No session tokens are issued here."),
            "server-side-encryption" if headers.text(crate::cipher::OWN[0]).is_some() => {
                return Code::InvalidArgument.fail("A customer's key excludes other kinds of encryption.");
            }
            "server-side-encryption" => {}
            _ if rest.starts_with("meta-") => {}
            _ if crate::cipher::OWN.contains(&name.as_str())
                || crate::cipher::SOURCE.contains(&name.as_str()) => {}
            _ => return Err(unsupported(&format!("The header {name}"))),
        }
    }
    Ok(())
}
