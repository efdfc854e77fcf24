//! The `Range` header, after RFC 9110.

use std::ops::Range;

/// What to send of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// The header is malformed, and so is ignored.
    Whole,
    /// Never empty.
    Part(Range<u64>),
    Unsatisfiable,
}

/// For a server that sends one range at most. A request for several gets the whole, as from AWS.
pub fn parse(header: &str, size_bytes: u64) -> Selection {
    match specifiers(header).and_then(|only| resolve(only, size_bytes)) {
        None => Selection::Whole,
        Some(range) if range.is_empty() => Selection::Unsatisfiable,
        Some(range) => Selection::Part(range),
    }
}

/// The ranges that can be satisfied, in the order asked for. `None` if the header is malformed.
pub fn parse_all(header: &str, size_bytes: u64) -> Option<Vec<Range<u64>>> {
    let all = specifiers(header)?.split(',').map(|one| resolve(one, size_bytes));
    all.filter(|range| !range.as_ref().is_some_and(Range::is_empty)).collect()
}

/// The value of `Content-Range`.
pub fn content_range(range: &Range<u64>, size_bytes: u64) -> String {
    format!("bytes {}-{}/{size_bytes}", range.start, range.end - 1)
}

fn specifiers(header: &str) -> Option<&str> {
    let (unit, rest) = header.split_once('=')?;
    unit.trim().eq_ignore_ascii_case("bytes").then_some(rest)
}

/// Empty if nothing of it lies in the object.
fn resolve(specifier: &str, size_bytes: u64) -> Option<Range<u64>> {
    match specifier.trim().split_once('-')? {
        ("", suffix) => Some(size_bytes.saturating_sub(number(suffix)?)..size_bytes),
        (first, "") => Some(number(first)?..size_bytes),
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(size_bytes))
        }
    }
}

fn number(digits: &str) -> Option<u64> {
    let valid = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    valid.then(|| digits.parse().unwrap_or(u64::MAX))
}
