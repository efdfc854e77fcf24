//! The encodings of names, numbers, digests and times.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, percent_decode_str, utf8_percent_encode};
use std::borrow::Cow;
use std::cell::Cell;
use std::time::{Duration, UNIX_EPOCH};

const COMPONENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const PATH: &AsciiSet = &COMPONENT.remove(b'/');
/// The last moment that both kinds of date can express.
const LAST_MS: u64 = 253_402_207_199_000;

pub fn encode_component(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, COMPONENT)
}

pub fn encode_path(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, PATH)
}

pub fn decode_path(text: &str) -> Option<Cow<'_, str>> {
    percent_decode_str(text).decode_utf8().ok()
}

/// Unlike in a path, `+` is a space.
pub fn decode_component(text: &str) -> Option<Cow<'_, str>> {
    if text.contains('+') {
        Some(decode_path(&text.replace('+', " "))?.into_owned().into())
    } else {
        decode_path(text)
    }
}

pub fn base64(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

pub fn from_base64(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).ok()
}

pub fn push_hex(out: &mut String, bytes: &[u8]) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    out.reserve(2 * bytes.len());
    for byte in bytes {
        out.push(DIGITS[usize::from(byte >> 4)].into());
        out.push(DIGITS[usize::from(byte & 15)].into());
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let mut out = String::new();
    push_hex(&mut out, bytes);
    out
}

pub fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    if text.len() != 2 * N {
        return None;
    }
    let mut bytes = [0; N];
    for (byte, pair) in bytes.iter_mut().zip(text.as_bytes().chunks_exact(2)) {
        *byte = (char::from(pair[0]).to_digit(16)? << 4 | char::from(pair[1]).to_digit(16)?) as u8;
    }
    Some(bytes)
}

/// Decimal digits alone, with no sign.
pub fn number(text: &str) -> Option<u64> {
    text.starts_with(|first: char| first.is_ascii_digit()).then(|| text.parse().ok())?
}

pub fn boolean(text: &str) -> Option<bool> {
    if text.eq_ignore_ascii_case("true") {
        Some(true)
    } else {
        text.eq_ignore_ascii_case("false").then_some(false)
    }
}

pub fn iso_time(unix_ms: u64) -> String {
    let time = jiff::Timestamp::from_millisecond(unix_ms.min(LAST_MS) as i64).expect("the time is in range");
    format!("{time:.3}")
}

/// Milliseconds since 1970, or 0 for a time before it.
pub fn from_iso_time(text: &str) -> Option<u64> {
    let time: jiff::Timestamp = text.contains('T').then(|| text.parse().ok())??;
    Some(time.as_millisecond().max(0) as u64)
}

/// Seconds since 1970 of `YYYYMMDDThhmmssZ`.
pub fn from_compact_time(text: &str) -> Option<u64> {
    if text.len() != 16 || text.as_bytes()[8] != b'T' || !text.ends_with('Z') {
        return None;
    }
    let two = |at: usize| Some(number(text.get(at..at + 2)?)? as i8);
    let year = number(text.get(..4)?)? as i16;
    let time = jiff::civil::DateTime::new(year, two(4)?, two(6)?, two(9)?, two(11)?, two(13)?, 0).ok()?;
    jiff::tz::Offset::UTC.to_timestamp(time).ok()?.as_second().try_into().ok()
}

pub fn http_time(unix_ms: u64) -> String {
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_MS)))
}

/// Seconds since 1970. Some signers write the zone as a number, which HTTP does not allow.
pub fn from_http_time(text: &str) -> Option<u64> {
    match httpdate::parse_http_date(text) {
        Ok(time) => Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs()),
        Err(_) => {
            let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text.replace("UTC", "GMT"));
            time.ok()?.as_second().try_into().ok()
        }
    }
}

/// Whether `text` fits `pattern`, in which `*` is any run of characters and `?` any one. A
/// backslash makes the next character plain. It gives up when `steps` run out.
pub fn fits(pattern: &str, text: &str, steps: &Cell<usize>) -> bool {
    let (mut pattern, mut text) = (pattern.chars(), text.chars());
    let mut last_star = None;
    while let Some(left) = steps.get().checked_sub(1) {
        steps.set(left);
        let agrees = match pattern.next() {
            Some('*') => {
                last_star = Some((pattern.clone(), text.clone()));
                true
            }
            Some('?') => text.next().is_some(),
            Some('\\') => pattern.next() == text.next(),
            Some(wanted) => text.next() == Some(wanted),
            None if text.as_str().is_empty() => return true,
            None => false,
        };
        if !agrees {
            let Some((after_star, rest)) = &mut last_star else { return false };
            if rest.next().is_none() {
                return false;
            }
            (pattern, text) = (after_star.clone(), rest.clone());
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn fits_slowly(pattern: &[char], text: &[char]) -> bool {
        match pattern {
            [] => text.is_empty(),
            ['*', rest @ ..] => (0..=text.len()).any(|skip| fits_slowly(rest, &text[skip..])),
            [first, rest @ ..] => {
                text.first().is_some_and(|c| *first == '?' || c == first) && fits_slowly(rest, &text[1..])
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn wildcards_agree_with_recursion(pattern in "[aé*?]{0,6}", text in "[aéb]{0,7}") {
            let chars = |text: &str| text.chars().collect::<Vec<_>>();
            assert_eq!(fits(&pattern, &text, &Cell::new(usize::MAX)), fits_slowly(&chars(&pattern), &chars(&text)));
        }

        #[test]
        fn times_come_back(ms in 0..LAST_MS) {
            assert_eq!(from_iso_time(&iso_time(ms)), Some(ms));
            assert_eq!(from_http_time(&http_time(ms)), Some(ms / 1000));
            assert_eq!(from_http_time(&http_time(ms).replace("GMT", "+0000")), Some(ms / 1000));
            assert_eq!(from_compact_time(&(iso_time(ms)[..19].replace(['-', ':'], "") + "Z")), Some(ms / 1000));
        }

        #[test]
        fn any_text_comes_back_and_breaks_no_parser(text in ".{0,20}|[0-9é]{7,8}T[0-9é]{5,6}Z") {
            assert_eq!(decode_component(&encode_component(&text).to_string()).unwrap(), text);
            let _ = (from_compact_time(&text), from_iso_time(&text), from_http_time(&text), from_hex::<8>(&text));
        }
    }
}
