//! Reads an S3 server's documents. No I/O.

use xmlparser::{ElementEnd, Token, Tokenizer};

/// A page of a listing has at most 1,000 keys, each of up to 3 KiB once it is encoded.
pub const MOST_BYTES: usize = 8 << 20;
const MOST_DEPTH: usize = 16;
const MOST_ELEMENTS: usize = 100_000;

#[derive(Debug, Default)]
pub struct Element {
    name: String,
    text: String,
    children: Vec<Element>,
}

impl Element {
    /// `None` unless it is whole, within the limits, and has that root.
    pub fn parse(document: &[u8], root: &str) -> Option<Self> {
        let text = str::from_utf8(document).ok().filter(|text| text.len() <= MOST_BYTES)?;
        let (mut open, mut count) = (vec![Self::default()], 0);
        for token in Tokenizer::from(text.trim_start()) {
            match token.ok()? {
                Token::ElementStart { local, .. } if open.len() <= MOST_DEPTH && count < MOST_ELEMENTS => {
                    count += 1;
                    open.push(Self { name: local.to_string(), ..Self::default() });
                }
                Token::ElementEnd { end: ElementEnd::Close(..) | ElementEnd::Empty, .. } => {
                    let closed = open.pop()?;
                    open.last_mut()?.children.push(closed);
                }
                Token::Text { text } => open.last_mut()?.text += &unescape(&text)?,
                Token::Cdata { text, .. } => open.last_mut()?.text += text.as_str(),
                Token::ElementStart { .. } | Token::DtdStart { .. } => return None,
                _ => {}
            }
        }
        open.into_iter().next()?.children.pop().filter(|found| found.name == root)
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next().map(|child| &child.text[..])
    }
}

fn unescape(text: &str) -> Option<String> {
    let mut parts = text.split('&');
    let mut plain = parts.next()?.to_owned();
    for part in parts {
        let (entity, rest) = part.split_once(';')?;
        let named = [("amp", '&'), ("lt", '<'), ("gt", '>'), ("quot", '"'), ("apos", '\'')];
        let numbered = || {
            let digits = entity.strip_prefix('#')?;
            let (digits, radix) = digits.strip_prefix('x').map_or((digits, 10), |digits| (digits, 16));
            char::from_u32(u32::from_str_radix(digits, radix).ok()?)
        };
        plain.push(named.iter().find(|(name, _)| *name == entity).map(|(_, c)| *c).or_else(numbered)?);
        plain += rest;
    }
    Some(plain)
}

/// `<NAME>TEXT</NAME>`.
pub fn field(name: &str, text: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '\0'..' ' => format!("&#{};", u32::from(c)),
        _ => c.to_string(),
    };
    format!("<{name}>{}</{name}>", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn deep_and_foreign_documents_are_refused() {
        let nested = |depth| "<a>".repeat(depth) + &"</a>".repeat(depth);
        assert!(Element::parse(nested(MOST_DEPTH).as_bytes(), "a").is_some());
        for text in
            [&nested(MOST_DEPTH + 1), "<html/>", "", "<a>&own;</a>", "<!DOCTYPE a [<!ENTITY e 'x'>]><a/>"]
        {
            assert!(Element::parse(text.as_bytes(), "a").is_none(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_comes_back_and_a_cut_document_is_refused(text in "[\\PC\\n<&;]{0,20}", cut in 1..200_usize) {
            let document = format!("<a>{}</a>", field("b", &text)).into_bytes();
            let whole = Element::parse(&document, "a").unwrap();
            prop_assert_eq!(whole.get("b"), Some(&text[..]));
            prop_assert!(Element::parse(&document[..document.len().saturating_sub(cut)], "a").is_none());
        }
    }
}
