//! Quantities as people read them.

/// In binary units, with at most one decimal: `1.5 TiB`.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let mut value = count as f64;
    let mut unit = 0;
    while value >= 1023.95 {
        value /= 1024.0;
        unit += 1;
    }
    format!("{} {}", (value * 10.0).round() / 10.0, UNITS[unit])
}

/// As it stands before a colon or in a URL.
pub fn host(ip: std::net::IpAddr) -> String {
    if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() }
}

/// `1 drive`, `2 drives`, `3 copies`.
pub fn count(number: impl Into<u64>, noun: impl std::fmt::Display) -> String {
    let (number, noun) = (number.into(), noun.to_string());
    match noun.strip_suffix('y') {
        _ if number == 1 => format!("1 {noun}"),
        Some(stem) if !stem.ends_with('a') => format!("{number} {stem}ies"),
        _ => format!("{number} {noun}s"),
    }
}

/// Exactly, in the largest unit that allows it: `90 seconds`, `7 days`.
pub fn interval(seconds: u64) -> String {
    let (unit_seconds, unit) = [(86_400, "day"), (3600, "hour"), (60, "minute")]
        .into_iter()
        .find(|(unit_seconds, _)| seconds > 0 && seconds.is_multiple_of(*unit_seconds))
        .unwrap_or((1, "second"));
    count(seconds / unit_seconds, unit)
}

/// Rounded up, as befits an estimate: `3 minutes`.
pub fn roughly(seconds: u64) -> String {
    let (unit_seconds, unit) = [(86_400, "day"), (3600, "hour"), (60, "minute")]
        .into_iter()
        .find(|(unit_seconds, _)| seconds >= 2 * unit_seconds)
        .unwrap_or((1, "second"));
    count(seconds.div_ceil(unit_seconds), unit)
}

/// `a`, `a and b`, `a, b and c`. A long list is cut short: `a, b, ... and 20 more`.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    const MOST: usize = 8;
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > MOST {
        let more = items.split_off(MOST - 1).len();
        items.push(format!("{more} more"));
    }
    match items.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}

/// `20260301-140509`, in UTC, for a name.
pub fn compact_date(unix_seconds: u64) -> String {
    let digits = date(unix_seconds).trim_end_matches(" UTC").replace(['-', ':'], "").replace(' ', "-");
    format!("{digits}{:02}", unix_seconds % 60)
}

/// `2026-03-01 14:05 UTC`.
pub fn date(unix_seconds: u64) -> String {
    // Years counted from 1 March end in their leap day, and repeat every 400.
    const DAYS_FROM_YEAR_ZERO_TO_1970: u64 = 719_468;
    const DAYS_IN_400_YEARS: u64 = 146_097;
    let days = unix_seconds / 86_400 + DAYS_FROM_YEAR_ZERO_TO_1970;
    let (era, day) = (days / DAYS_IN_400_YEARS, days % DAYS_IN_400_YEARS);
    let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (365 * year + year / 4 - year / 100);
    let month = (5 * day + 2) / 153;
    let day = day - (153 * month + 2) / 5 + 1;
    let (year, month) = (era * 400 + year + month / 10, (month + 2) % 12 + 1);
    format!("{year}-{month:02}-{day:02} {:02}:{:02} UTC", unix_seconds / 3600 % 24, unix_seconds / 60 % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_take_the_largest_unit_that_fits() {
        let cases =
            [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), ((1 << 30) - 1, "1 GiB"), (u64::MAX, "16 EiB")];
        for (count, text) in cases {
            assert_eq!(bytes(count), text);
        }
    }

    #[test]
    fn nouns_agree_with_their_number() {
        assert_eq!(
            [count(1u32, "copy"), count(2u32, "copy"), count(7u32, "day")],
            ["1 copy", "2 copies", "7 days"]
        );
    }

    #[test]
    fn intervals_are_exact_and_estimates_are_not() {
        assert_eq!([0, 90, 60, 604_800].map(interval), ["0 seconds", "90 seconds", "1 minute", "7 days"]);
        assert_eq!([119, 121, 7200].map(roughly), ["119 seconds", "3 minutes", "2 hours"]);
    }

    #[test]
    fn a_list_reads_as_a_phrase() {
        let lists = [1, 2, 3, 9].map(|last| list(1..=last));
        assert_eq!(lists, ["1", "1 and 2", "1, 2 and 3", "1, 2, 3, 4, 5, 6, 7 and 2 more"]);
    }

    #[test]
    fn dates_know_leap_years() {
        assert_eq!(date(0), "1970-01-01 00:00 UTC");
        assert_eq!(date(951_868_799), "2000-02-29 23:59 UTC");
        assert_eq!(date(1_798_761_599), "2026-12-31 23:59 UTC");
        assert_eq!(date(4_107_542_400), "2100-03-01 00:00 UTC");
    }
}
