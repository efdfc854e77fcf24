//! Small pieces of Swift's syntax.

use std::fmt::Write;

use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use md5::{Digest, Md5};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::reply::{Result, refuse};

const QUOTED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Bytes that are not UTF-8 read as a zero, which no name or number may have.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or("\0"))
}

pub fn is_true(value: Option<&str>) -> bool {
    value.is_some_and(|value| {
        ["true", "1", "yes", "on", "t", "y"].iter().any(|word| value.eq_ignore_ascii_case(word))
    })
}

pub fn quote(name: &str) -> String {
    utf8_percent_encode(name, QUOTED).to_string()
}

pub fn unquote(text: &str) -> Result<String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(refuse(StatusCode::PRECONDITION_FAILED, "Invalid UTF8 or contains NULL")),
    }
}

pub fn escape_xml(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\0'..' ' => _ = write!(escaped, "&#{};", letter as u32),
            _ => escaped.push(letter),
        }
    }
    escaped
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

pub fn md5_hex(bytes: &[u8]) -> String {
    hex(&Md5::digest(bytes))
}

/// As listings have it: UTC, to the microsecond, without a zone.
pub fn listed_time(unix_ms: u64) -> String {
    let time = Timestamp::from_millisecond(unix_ms as i64).unwrap_or(Timestamp::MAX);
    let mut text = format!("{time:.6}");
    text.pop();
    text
}

/// As `X-Timestamp` has it.
pub fn timestamp(unix_ms: u64) -> String {
    format!("{}.{:03}00", unix_ms / 1000, unix_ms % 1000)
}

/// Seconds since 1970, from RFC 3339.
pub fn parse_time(text: &str) -> Option<u64> {
    text.parse::<Timestamp>().ok()?.as_second().try_into().ok()
}
