//! One table of the file, whose keys are all known and whose mistakes name their line.

use super::Mistake;
use super::quantity::Parsed;
use toml_span::value::{Value, ValueInner};

const MOST_QUOTED_CHARACTERS: usize = 40;

/// A kind of number, and its bounds as a user would write them.
#[derive(Clone, Copy)]
pub struct Kind(pub fn(&str) -> Parsed<f64>, pub &'static str, pub &'static str);

pub struct Table<'a> {
    text: &'a str,
    title: &'static str,
    /// `None` if the file lacks this table.
    line: Option<usize>,
    /// Each with its key as the manual spells it, and its line.
    entries: Vec<(&'static str, usize, &'a Value<'a>)>,
}

pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset.min(text.len().saturating_sub(1))).filter(|&byte| byte == b'\n').count()
}

pub fn shortened(text: &str) -> String {
    let short: String = text.chars().take(MOST_QUOTED_CHARACTERS).collect();
    if short.len() < text.len() { short + "..." } else { short }
}

fn advice(typed: &str, title: &str, known: &[&str]) -> String {
    let homes = super::TABLES.iter().filter(|(_, keys)| keys.contains(&typed));
    let homes: Vec<_> = homes.map(|(home, _)| *home).filter(|home| *home != title).collect();
    let distance = |key: &&&str| strsim::osa_distance(typed, key);
    let is_near =
        |key: &&&str| distance(key) <= key.len().div_ceil(4) || typed.len() > 3 && key.starts_with(typed);
    match known.iter().filter(is_near).min_by_key(distance) {
        _ if !homes.is_empty() => {
            format!("it belongs under {}, and here the keys are {}", homes.join(" or "), known.join(", "))
        }
        Some(key) => format!("did you mean `{key}`?"),
        None => format!("the keys are {}", known.join(", ")),
    }
}

impl<'a> Table<'a> {
    /// Case, and a dash for an underscore, do not matter in a key.
    pub fn new(
        text: &'a str,
        (title, known): (&'static str, &[&'static str]),
        found: Option<(usize, &'a Value<'a>)>,
    ) -> Result<Self, Mistake> {
        let mut table = Self { text, title, line: found.map(|(line, _)| line), entries: vec![] };
        let Some((line, value)) = found else { return Ok(table) };
        let entries = value
            .as_table()
            .ok_or_else(|| Mistake::at(line, format!("write {title} on a line of its own")))?;
        let mut entries: Vec<_> = entries.iter().collect();
        entries.sort_by_key(|(key, _)| key.span.start);
        for (key, value) in entries {
            let (line, typed) = (line_at(text, key.span.start), shortened(&key.name));
            let plain = typed.to_lowercase().replace(['-', ' '], "_");
            let Some(key) = known.iter().find(|key| **key == plain) else {
                let advice = advice(&plain, title, known);
                return Err(Mistake::at(line, format!("{title} has no `{typed}`; {advice}")));
            };
            if let Some((first, _)) = table.find(key) {
                return Err(Mistake::at(line, format!("`{key}` is already set on line {first}")));
            }
            table.entries.push((key, line, value));
        }
        Ok(table)
    }

    pub fn exists(&self) -> bool {
        self.line.is_some()
    }

    pub fn find(&self, key: &str) -> Option<(usize, &'a Value<'a>)> {
        self.entries.iter().find(|(name, ..)| *name == key).map(|&(_, line, value)| (line, value))
    }

    /// On the key's line, or else the table's.
    pub fn mistake(&self, key: &str, message: impl Into<String>) -> Mistake {
        Mistake { line: self.find(key).map(|(line, _)| line).or(self.line), message: message.into() }
    }

    pub fn missing(&self, key: &str) -> Mistake {
        self.mistake(key, format!("{} needs `{key}`; `varve size --example` shows it", self.title))
    }

    pub fn parsed<T>(&self, key: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>, Mistake> {
        let Some((_, value)) = self.find(key) else { return Ok(None) };
        let typed = match value.as_ref() {
            ValueInner::String(text) => text.trim().to_owned(),
            ValueInner::Integer(number) => number.to_string(),
            // As it was typed, since 200.000 may not be two hundred.
            ValueInner::Float(_) | ValueInner::Boolean(_) => {
                self.text.get(value.span.start..value.span.end).unwrap_or_default().to_owned()
            }
            _ => return Err(self.mistake(key, format!("`{key}` takes one value"))),
        };
        let refuse = |why| self.mistake(key, format!("`{key}` cannot be \"{}\": {why}", shortened(&typed)));
        parse(&typed).map(Some).map_err(refuse)
    }

    pub fn get(&self, key: &str, Kind(parse, least, most): Kind) -> Result<Option<f64>, Mistake> {
        let [low, high] = [least, most].map(|bound| parse(bound).expect("a bound is written correctly"));
        self.parsed(key, |typed| {
            let number = parse(typed)?;
            (low..=high)
                .contains(&number)
                .then_some(number)
                .ok_or(format!("it must be from {least} to {most}"))
        })
    }

    pub fn need(&self, key: &str, kind: Kind) -> Result<f64, Mistake> {
        self.get(key, kind)?.ok_or_else(|| self.missing(key))
    }

    /// One of some words.
    pub fn choice<T: Copy>(&self, key: &str, choices: [(&str, T); 2]) -> Result<Option<T>, Mistake> {
        self.parsed(key, |typed| {
            let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(typed));
            found
                .map(|(_, value)| *value)
                .ok_or(format!("write \"{}\" or \"{}\"", choices[0].0, choices[1].0))
        })
    }

    /// For two ways to say one thing.
    pub fn at_most_one(&self, first: &str, second: &str) -> Result<(), Mistake> {
        match (self.find(first), self.find(second)) {
            (Some(_), Some(_)) => {
                Err(self.mistake(second, format!("give `{first}` or `{second}`, not both")))
            }
            _ => Ok(()),
        }
    }
}
