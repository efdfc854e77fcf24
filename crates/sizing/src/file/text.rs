//! From the bytes that an editor saved to valid TOML.
//!
//! Invariant: no line is added or removed, so a mistake's line is that of the user's file.

use super::Mistake;

pub const MOST_FILE_BYTES: usize = 64 << 10;

/// Bytes that are not UTF-8 can only matter in a name, or where they are a mistake anyway.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

/// Undoes what a word processor or a web page does to text.
fn straighten(line: &str) -> String {
    let plain = |c| match c {
        '“' | '”' | '„' | '«' | '»' => Some('"'),
        '‘' | '’' | '‚' => Some('\''),
        '\u{200b}' | '\u{feff}' | '\u{1a}' => None,
        c if c.is_whitespace() => Some(' '),
        c => Some(c),
    };
    line.chars().filter_map(plain).collect()
}

/// Mends one line that is not TOML, such as `size = 7.68 TB`, if that makes it so.
fn mend(line: &str) -> String {
    let is_toml = |line: &str| toml_span::parse(line).is_ok();
    if is_toml(line) {
        return line.to_owned();
    }
    // The fence of a block that was copied from Markdown.
    if matches!(line.trim(), "```" | "```toml") {
        return String::new();
    }
    let line = straighten(line);
    let quoted = line.split_once('=').filter(|_| !is_toml(&line)).and_then(|(key, rest)| {
        let value = rest.split('#').next()?.trim();
        let is_bare =
            !value.is_empty() && !value.starts_with(['\'', '[', '{']) && !value.contains(['"', '=']);
        is_bare.then(|| format!("{key}= \"{value}\""))
    });
    quoted.filter(|quoted| is_toml(quoted)).unwrap_or(line)
}

pub fn toml(bytes: &[u8]) -> Result<String, Mistake> {
    if bytes.len() > MOST_FILE_BYTES {
        return Err(Mistake::anywhere(format!("a sizing file has at most {} KiB", MOST_FILE_BYTES >> 10)));
    }
    let text = decode(bytes);
    if text.contains('\0') {
        return Err(Mistake::anywhere("this is not a text file; save it as plain text in UTF-8"));
    }
    let text =
        text.trim_start_matches('\u{feff}').replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    // Each line that parses is left alone, but a value may span lines.
    if toml_span::parse(&text).is_ok() {
        return Ok(text);
    }
    Ok(text.lines().map(|line| mend(line) + "\n").collect())
}
