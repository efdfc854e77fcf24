//! Numbers with units, as people and data sheets write them. An error says what to write instead.

use crate::spec::Protection;

pub type Parsed<T> = Result<T, String>;

const PREFIXES: &str = "kmgtpe";

/// Whether the parts are such as `12`, `345`, `678`.
fn are_thousands(parts: &[&str]) -> bool {
    let is_first = |part: &&str| (1..=3).contains(&part.len()) && !part.starts_with('0');
    parts.first().is_some_and(is_first) && parts[1..].iter().all(|part| part.len() == 3)
}

/// A comma before three digits groups thousands, and before any other number of them is a decimal point.
fn digits(text: &str) -> Option<f64> {
    let text = text.replace('_', "");
    let point = text.rfind(['.', ',']).filter(|&at| {
        let mark = &text[at..=at];
        let groups =
            mark == "," && are_thousands(&text.split(',').collect::<Vec<_>>()) && !text.contains('.');
        text.matches(mark).count() == 1 && !groups
    });
    let (whole, fraction) = point.map_or((&*text, ""), |at| (&text[..at], &text[at + 1..]));
    let parts: Vec<_> = whole.split([',', '.', ' ', '\'']).collect();
    let is_sound = (parts.len() == 1 || are_thousands(&parts)) && whole.len() + fraction.len() > 0;
    is_sound.then(|| format!("0{}.{fraction}0", parts.concat()).parse().ok())?
}

/// The number, and the rest without its spaces.
fn split(text: &str) -> Option<(f64, String)> {
    let text: String = text.trim().chars().map(|c| if c.is_whitespace() { ' ' } else { c }).collect();
    let text = text.trim_start_matches('+').replace('’', "'");
    if text.contains(['e', 'E'])
        && let Some(number) = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
    {
        return Some((number, String::new()));
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && !".,_' ".contains(c)).unwrap_or(text.len());
    Some((digits(text[..end].trim_end())?, text[end..].replace(' ', "")))
}

fn with_unit(text: &str, example: &str, unit: impl Fn(&str) -> Option<f64>) -> Parsed<f64> {
    split(text)
        .and_then(|(number, rest)| Some(number * unit(&rest)?))
        .ok_or(format!("write it like {example}"))
}

/// The power that a unit's first letter stands for, and the rest of it.
fn prefix(unit: &str) -> (i32, &str) {
    let power = unit.chars().next().and_then(|first| PREFIXES.find(first.to_ascii_lowercase()));
    power.map_or((0, unit), |power| (power as i32 + 1, &unit[1..]))
}

fn byte_unit(unit: &str, base: f64) -> Option<f64> {
    let (power, rest) = prefix(unit);
    match &*rest.to_ascii_lowercase() {
        "b" | "byte" | "bytes" => Some(base.powi(power)),
        "" | "i" | "ib" if power > 0 => Some(1024f64.powi(power)),
        _ => None,
    }
}

/// TB is decimal, as on a drive's label.
pub fn size(text: &str) -> Parsed<f64> {
    with_unit(text, "\"7.68 TB\" or \"512 GiB\"", |unit| byte_unit(unit, 1000.0))
}

/// Nobody means 4,000 bytes by a block of 4 KB, nor sells memory in decimal units.
pub fn binary_size(text: &str) -> Parsed<f64> {
    let unit = |unit: &str| if unit.is_empty() { Some(1.0) } else { byte_unit(unit, 1024.0) };
    with_unit(text, "\"4 KiB\" or \"256 GiB\"", unit)
}

/// Where the spelling does not tell bits from bytes, a link has bits and anything else bytes.
fn rate_unit(unit: &str, is_link: bool) -> Option<f64> {
    let lower = unit.to_ascii_lowercase();
    let per_second = ["/s", "/sec", "/second", "ps"].iter().find(|end| lower.ends_with(**end));
    let unit = &unit[..unit.len() - per_second.map_or(0, |end| end.len())];
    let (power, rest) = prefix(unit);
    let bits = 1000f64.powi(power) / 8.0;
    let has_case = unit.starts_with(|c: char| c.is_ascii_uppercase());
    match &*rest.to_ascii_lowercase() {
        "bit" | "bits" | "be" | "ige" => Some(bits),
        "b" if rest == "b" && (has_case || is_link) => Some(bits),
        "" if is_link && power > 0 => Some(bits),
        _ if per_second.is_some() => byte_unit(unit, 1000.0),
        _ => None,
    }
}

/// In bytes a second.
pub fn bandwidth(text: &str) -> Parsed<f64> {
    with_unit(text, "\"550 MB/s\" or \"3.2 GB/s\"", |unit| rate_unit(unit, false))
}

pub fn link(text: &str) -> Parsed<f64> {
    with_unit(text, "\"25 Gbit\"", |unit| rate_unit(unit, true))
}

pub fn seconds(text: &str) -> Parsed<f64> {
    with_unit(text, "\"2 ms\" or \"80 us\"", |unit| match &*unit.to_lowercase() {
        "ns" => Some(1e-9),
        "us" | "µs" | "μs" | "usec" => Some(1e-6),
        "ms" | "msec" => Some(1e-3),
        "s" | "sec" => Some(1.0),
        _ => None,
    })
}

pub fn years(text: &str) -> Parsed<f64> {
    with_unit(text, "3", |unit| matches!(&*unit.to_lowercase(), "" | "y" | "year" | "years").then_some(1.0))
}

pub fn watts(text: &str) -> Parsed<f64> {
    with_unit(text, "\"450 W\" or \"12 kW\"", |unit| match &*unit.to_lowercase() {
        "w" | "watts" => Some(1.0),
        "kw" => Some(1e3),
        _ => None,
    })
}

/// A bare 1 could be all or a hundredth, so only zero may lack its sign.
pub fn share(text: &str) -> Parsed<f64> {
    let is_zero = split(text).is_some_and(|(number, _)| number == 0.0);
    with_unit(text, "\"70%\"", |unit| (unit == "%" || is_zero && unit.is_empty()).then_some(1.0))
        .map(|percent| percent / 100.0)
}

/// Also as `70/30`.
pub fn read_share(text: &str) -> Parsed<f64> {
    match text.split_once(['/', ':']).map(|(reads, writes)| (number(reads), number(writes))) {
        Some((Ok(reads), Ok(writes))) if reads + writes == 100.0 => Ok(reads / 100.0),
        _ => share(text),
    }
}

pub fn growth(text: &str) -> Parsed<f64> {
    share(["a year", "per year", "/year"].iter().find_map(|end| text.strip_suffix(end)).unwrap_or(text))
}

/// Such as `200,000`, `200k` or `1.5 M IOPS`.
pub fn number(text: &str) -> Parsed<f64> {
    if let Some((whole, fraction)) = text.trim().split_once('.')
        && are_thousands(&[whole, fraction])
        && fraction.bytes().all(|digit| digit.is_ascii_digit())
    {
        return Err(format!("the dot may be a decimal point; for thousands write {whole}{fraction}"));
    }
    with_unit(text, "200000 or \"200k\"", |unit| match unit.to_lowercase().trim_end_matches("iops") {
        "" => Some(1.0),
        "k" => Some(1e3),
        "m" | "million" => Some(1e6),
        _ => None,
    })
}

/// A currency's sign is passed over, as all prices are taken to be in one.
pub fn price(text: &str) -> Parsed<f64> {
    number(text.trim_matches(|c: char| "$€£¥₹".contains(c) || c.is_whitespace()))
}

pub fn whole(text: &str) -> Parsed<f64> {
    number(text).ok().filter(|number| number.fract() == 0.0).ok_or("write a whole number".to_owned())
}

pub fn rack_units(text: &str) -> Parsed<f64> {
    whole(text.trim_end_matches(['U', 'u']))
}

/// The same forms and limits as `varve pool create --protect`.
pub fn protection(text: &str) -> Parsed<Protection> {
    let text = text.to_ascii_lowercase().replace(' ', "");
    let within =
        |digits: &str, least, most| digits.parse().ok().filter(|count| (least..=most).contains(count));
    let found = match text.split_once(':') {
        Some(("copies", copies)) => within(copies, 1, 5).map(|width| Protection { data_shards: 1, width }),
        Some(("ec", code)) => code.split_once('+').and_then(|(data, parity)| {
            let data_shards = within(data, 2, 20)?;
            Some(Protection { data_shards, width: data_shards + within(parity, 1, 4)? })
        }),
        _ => None,
    };
    found.ok_or(
        "write \"copies:N\" with N from 1 to 5, or \"ec:K+M\" with K from 2 to 20 and M from 1 to 4".into(),
    )
}
