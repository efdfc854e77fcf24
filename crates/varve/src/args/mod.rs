//! Values as people type them. Each parser returns a message that shows the right form.

pub mod drive;
pub mod keep;
pub mod pool;
pub mod rate;
pub mod secret;
pub mod share;
pub mod size;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub type Parsed<T> = Result<T, String>;

/// The node judges names. Only an empty one stops here, because in a URL it would be another route.
pub fn name(text: &str) -> Parsed<String> {
    if text.is_empty() { Err("a name cannot be empty".to_owned()) } else { Ok(text.to_owned()) }
}

/// Made absolute, since the node outlives the shell's working directory. Links are kept: a name in
/// /dev/disk/by-id is steadier than its target.
pub fn path(text: &str) -> Parsed<PathBuf> {
    let path = std::path::absolute(text).map_err(|error| error.to_string())?;
    match path.to_str() {
        Some(_) => Ok(path),
        None => Err(format!("{} is not valid UTF-8", path.display())),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotName {
    pub dataset: String,
    pub snapshot: String,
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.dataset, self.snapshot)
    }
}

pub fn snapshot_name(text: &str) -> Parsed<SnapshotName> {
    let (dataset, snapshot) = text.split_once('@').ok_or("write DATASET@SNAP, such as db@monday")?;
    Ok(SnapshotName { dataset: name(dataset)?, snapshot: name(snapshot)? })
}

/// `NAME:SIZE`.
pub fn sized_volume(text: &str) -> Parsed<(String, u64)> {
    let (volume, size) = text.split_once(':').ok_or("write NAME:SIZE, such as demo:10G")?;
    Ok((name(volume)?, size::parse(size)?))
}

/// The value of a flag that a word such as `off` returns to `None`.
#[derive(Clone, Debug, PartialEq)]
pub struct Optional<T>(pub Option<T>);

pub fn or_word<T>(
    word: &'static str,
    parse: fn(&str) -> Parsed<T>,
) -> impl Fn(&str) -> Parsed<Optional<T>> + Clone {
    move |text| {
        if text.trim().eq_ignore_ascii_case(word) {
            return Ok(Optional(None));
        }
        parse(text).map(|value| Optional(Some(value))).map_err(|error| format!("{error}, or `{word}`"))
    }
}

pub fn port(text: &str) -> Parsed<u16> {
    text.trim().parse().map_err(|_| "write a port from 1 to 65535, 0 for any free one".to_owned())
}

pub fn positive(text: &str) -> Parsed<usize> {
    text.trim().parse().ok().filter(|&number| number > 0).ok_or("write a whole number above 0".to_owned())
}

/// `90s`, `30m`, `12 hours`, `7d`, `2w`. A bare number is refused: it could be seconds or days.
pub fn interval(text: &str) -> Parsed<Duration> {
    let seconds = || {
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
        let unit_seconds: u64 = match unit.trim() {
            "s" | "sec" | "secs" | "second" | "seconds" => 1,
            "m" | "min" | "mins" | "minute" | "minutes" => 60,
            "h" | "hour" | "hours" => 3600,
            "d" | "day" | "days" => 86_400,
            "w" | "week" | "weeks" => 7 * 86_400,
            _ => return None,
        };
        unit_seconds.checked_mul(number.parse().ok()?).filter(|&seconds| seconds > 0)
    };
    seconds().map(Duration::from_secs).ok_or("write an interval such as 30m, 12h, 7d or 2w".to_owned())
}

/// Parses one of the words that the API has for `T`, in any case.
pub fn choice<T: serde::de::DeserializeOwned>(words: &'static str) -> impl Fn(&str) -> Parsed<T> + Clone {
    move |text| {
        serde_json::from_value(text.trim().to_ascii_lowercase().into()).map_err(|_| format!("write {words}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_need_a_unit() {
        for (text, seconds) in
            [("1s", 1), ("30m", 1800), (" 12 Hours ", 43_200), ("7d", 604_800), ("2W", 1_209_600)]
        {
            assert_eq!(interval(text), Ok(Duration::from_secs(seconds)));
        }
        for text in ["", "7", "d", "0d", "-1d", "1.5d", "1d2h", "1 month", "99999999999999999w"] {
            assert!(interval(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_word_turns_a_setting_off() {
        let parse = or_word("off", port);
        assert_eq!([parse("OFF"), parse("0")], [Ok(Optional(None)), Ok(Optional(Some(0)))]);
        assert!(parse("65536").unwrap_err().ends_with("or `off`"));
    }

    #[test]
    fn a_snapshot_name_has_two_halves() {
        assert_eq!(snapshot_name("db@monday").unwrap().to_string(), "db@monday");
        for text in ["db", "db@", "@monday", ""] {
            assert!(snapshot_name(text).is_err(), "{text:?}");
        }
    }
}
