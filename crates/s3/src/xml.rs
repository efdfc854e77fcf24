//! XML in and out. What comes in is bounded in depth and in elements, and may declare no entities.

use crate::error::{Code, Error, Result};
use std::fmt::Write;
use xmlparser::{ElementEnd, Token, Tokenizer};

const MAX_DEPTH: usize = 16;
/// Room for 10,000 parts, each with every checksum.
const MAX_ELEMENTS: usize = 100_000;

pub fn malformed() -> Error {
    Code::MalformedXML.because("The XML is not well-formed, or does not follow the published schema.")
}

/// Attributes and namespaces are left out: no request depends on them.
#[derive(Debug, Default)]
pub struct Element<'a> {
    pub name: &'a str,
    pub text: String,
    pub children: Vec<Element<'a>>,
}

impl<'a> Element<'a> {
    pub fn parse(document: &'a [u8], root: &str) -> Result<Self> {
        let text = str::from_utf8(document).map_err(|_| malformed())?;
        Self::read(text.trim_start()).filter(|element| element.name == root).ok_or_else(malformed)
    }

    fn read(text: &'a str) -> Option<Self> {
        let (mut open, mut root, mut count) = (Vec::<Self>::new(), None, 0);
        for token in Tokenizer::from(text) {
            match token.ok()? {
                Token::ElementStart { local, .. } => {
                    count += 1;
                    if open.len() == MAX_DEPTH || count > MAX_ELEMENTS {
                        return None;
                    }
                    open.push(Self { name: local.as_str(), ..Self::default() });
                }
                Token::ElementEnd { end: ElementEnd::Open, .. } => {}
                Token::ElementEnd { end, .. } => {
                    let element = open.pop()?;
                    if matches!(end, ElementEnd::Close(_, name) if name.as_str() != element.name) {
                        return None;
                    }
                    match open.last_mut() {
                        Some(parent) => parent.children.push(element),
                        None => root = Some(element),
                    }
                }
                Token::Text { text } => unescape(text.as_str(), &mut open.last_mut()?.text)?,
                Token::Cdata { text, .. } => open.last_mut()?.text.push_str(text.as_str()),
                Token::Attribute { .. } | Token::Comment { .. } | Token::Declaration { .. } => {}
                _ => return None,
            }
        }
        root
    }

    /// Refuses children of other names, so that a misspelt condition cannot widen a rule.
    pub fn only(&self, names: &[&str]) -> Result<&Self> {
        if self.children.iter().all(|child| names.contains(&child.name)) {
            Ok(self)
        } else {
            Err(malformed())
        }
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().find(|child| child.name == name)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Some(&self.child(name)?.text)
    }

    pub fn need(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(malformed)
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>> {
        self.get(name).map(|text| text.trim().parse().map_err(|_| malformed())).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get(name).map(|text| crate::text::boolean(text.trim()).ok_or_else(malformed)).transpose()
    }
}

fn unescape(mut text: &str, out: &mut String) -> Option<()> {
    while let Some((plain, rest)) = text.split_once('&') {
        let (name, rest) = rest.split_once(';')?;
        out.push_str(plain);
        out.push(match name {
            "lt" => '<',
            "gt" => '>',
            "amp" => '&',
            "quot" => '"',
            "apos" => '\'',
            _ => char::from_u32(match name.strip_prefix("#x") {
                Some(digits) => u32::from_str_radix(digits, 16).ok()?,
                None => name.strip_prefix('#')?.parse().ok()?,
            })?,
        });
        text = rest;
    }
    out.push_str(text);
    Some(())
}

/// A document being written. Elements still open at the end are closed.
pub struct Xml {
    out: String,
    open: Vec<&'static str>,
}

impl Xml {
    pub fn new(root: &'static str) -> Self {
        // AWS gives these two no namespace, and clients rely on that.
        let namespace = if matches!(root, "Error" | "PostResponse") {
            ""
        } else {
            r#" xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#
        };
        Self {
            out: format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<{root}{namespace}>"),
            open: vec![root],
        }
    }

    pub fn open(&mut self, name: &'static str) -> &mut Self {
        self.open_with(name, "")
    }

    pub fn open_with(&mut self, name: &'static str, attributes: &'static str) -> &mut Self {
        self.out.extend(["<", name, attributes, ">"]);
        self.open.push(name);
        self
    }

    pub fn close(&mut self) -> &mut Self {
        self.out.extend(["</", self.open.pop().expect("an element is open"), ">"]);
        self
    }

    pub fn content(&mut self, text: &str) -> &mut Self {
        for character in text.chars() {
            match character {
                '<' => self.out.push_str("&lt;"),
                '>' => self.out.push_str("&gt;"),
                '&' => self.out.push_str("&amp;"),
                '"' => self.out.push_str("&quot;"),
                '\0'..' ' | '\u{fffe}' | '\u{ffff}' => _ = write!(self.out, "&#x{:x};", u32::from(character)),
                _ => self.out.push(character),
            }
        }
        self
    }

    pub fn text(&mut self, name: &'static str, text: &str) -> &mut Self {
        self.open(name).content(text).close()
    }

    pub fn maybe(&mut self, name: &'static str, text: Option<&str>) -> &mut Self {
        match text {
            Some(text) => self.text(name, text),
            None => self,
        }
    }

    pub fn number(&mut self, name: &'static str, number: u64) -> &mut Self {
        let _ = write!(self.out, "<{name}>{number}</{name}>");
        self
    }

    pub fn flag(&mut self, name: &'static str, flag: bool) -> &mut Self {
        self.text(name, if flag { "true" } else { "false" })
    }

    pub fn time(&mut self, name: &'static str, unix_ms: u64) -> &mut Self {
        self.text(name, &crate::text::iso_time(unix_ms))
    }

    pub fn etag(&mut self, etag: &str) -> &mut Self {
        self.open("ETag").content("\"").content(etag).content("\"").close()
    }

    pub fn account(&mut self, name: &'static str, tenant: &str) -> &mut Self {
        self.open(name).text("ID", tenant).text("DisplayName", tenant).close()
    }

    pub fn finish(&mut self) -> String {
        while !self.open.is_empty() {
            self.close();
        }
        std::mem::take(&mut self.out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn refuses_what_is_unbounded_or_broken() {
        let deep = "<a>".repeat(MAX_DEPTH + 1) + &"</a>".repeat(MAX_DEPTH + 1);
        let wide = format!("<a>{}</a>", "<b/>".repeat(MAX_ELEMENTS));
        let entity = "<!DOCTYPE a [<!ENTITY e 'x'>]><a>&e;</a>";
        for bad in [&deep, &wide, entity, "<a>&e;</a>", "<a><b></a></b>", "<a>", "<a/><a/>", "<b/>", ""] {
            assert!(Element::parse(bad.as_bytes(), "a").is_err(), "{bad:.50}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_stays_text(text in "(?s)(.|[<>&\"\r\\]])*") {
            let document = Xml::new("a").text("b", &text).finish();
            assert_eq!(Element::parse(document.as_bytes(), "a").unwrap().get("b"), Some(text.as_str()));
        }

        #[test]
        fn no_markup_panics(document in "(<a>|</a>|<b/>|<|>|&|#|x|;|é|9|<!\\[CDATA\\[|\\]\\]>|<!--|-->){0,12}") {
            let _ = Element::parse(document.as_bytes(), "a");
        }
    }
}
