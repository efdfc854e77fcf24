//! Conditional reads, after RFC 9110. Entity tags compare alike with and without their quotes.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;
use http::header::{IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE};

/// The last second of the year 9999.
const LAST_DATE_UNIX: u64 = 253_402_300_799;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    /// 304.
    NotModified,
    /// 412.
    Failed,
}

/// The values of the four headers, or of their kin for the source of a copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions<'a> {
    pub if_match: Option<&'a [u8]>,
    pub if_none_match: Option<&'a [u8]>,
    pub if_modified_since: Option<&'a [u8]>,
    pub if_unmodified_since: Option<&'a [u8]>,
}

impl<'a> Conditions<'a> {
    pub fn of(headers: &'a HeaderMap) -> Self {
        let value = |name| headers.get(name).map(|value| value.as_bytes());
        Self {
            if_match: value(IF_MATCH),
            if_none_match: value(IF_NONE_MATCH),
            if_modified_since: value(IF_MODIFIED_SINCE),
            if_unmodified_since: value(IF_UNMODIFIED_SINCE),
        }
    }

    /// A tag overrules the date beside it, and a date that cannot be read is ignored.
    pub fn check(&self, etag: &str, modified_unix: u64) -> Verdict {
        let changed_since = |date: Option<&[u8]>| Some(modified_unix > parse_date(date?)?);
        let failed = match self.if_match {
            Some(tags) => !names(tags, etag, false),
            None => changed_since(self.if_unmodified_since) == Some(true),
        };
        let unchanged = match self.if_none_match {
            Some(tags) => names(tags, etag, true),
            None => changed_since(self.if_modified_since) == Some(false),
        };
        match (failed, unchanged) {
            (true, _) => Verdict::Failed,
            (false, true) => Verdict::NotModified,
            (false, false) => Verdict::Proceed,
        }
    }
}

/// Whether `If-Range` lets a `Range` header apply.
pub fn range_applies(headers: &HeaderMap, etag: &str, modified_unix: u64) -> bool {
    headers.get(IF_RANGE).is_none_or(|value| match parse_date(value.as_bytes()) {
        Some(date) => date == modified_unix,
        None => unquoted(value.as_bytes()) == unquoted(etag.as_bytes()),
    })
}

/// Seconds since 1970, from any of HTTP's three forms.
pub fn parse_date(text: &[u8]) -> Option<u64> {
    let time = httpdate::parse_http_date(str::from_utf8(text).ok()?).ok()?;
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// As `Last-Modified` has it.
pub fn format_date(unix: u64) -> String {
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(unix.min(LAST_DATE_UNIX)))
}

fn names(tags: &[u8], etag: &str, weak_too: bool) -> bool {
    tags.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).any(|tag| {
        let tag = tag.strip_prefix(b"W/").filter(|_| weak_too).unwrap_or(tag);
        tag == b"*" || unquoted(tag) == unquoted(etag.as_bytes())
    })
}

fn unquoted(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(tag)
}
