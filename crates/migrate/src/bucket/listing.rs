//! Lists a bucket a page at a time, and pairs the keys of two.

use super::server::{Answered, Ask, Server};
use super::xml::Element;
use percent_encoding::percent_decode_str;
use std::cmp::Ordering;
use std::collections::VecDeque;

/// A server may give empty pages while it passes over deleted keys, but not for ever.
const MOST_EMPTY_PAGES: u32 = 10_000;

pub struct Listed {
    /// Without the address's prefix.
    pub key: String,
    pub size_bytes: u64,
    /// Without its quotes.
    pub etag: String,
    pub modified_unix: Option<i64>,
}

pub struct Listing<'a> {
    server: &'a Server,
    page: VecDeque<Listed>,
    last_key: String,
    /// Where the next page starts. It is empty for the first, and `None` after the last.
    token: Option<String>,
    /// An object with data has the prefix for its whole key. It comes first, so one peek tells.
    pub has_nameless: bool,
}

/// A key as it is in a listing that was asked for with `encoding-type=url`. Not all servers obey that.
pub fn key_in(page: &Element, text: &str) -> Option<String> {
    match page.get("EncodingType") {
        Some("url") => Some(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned()),
        _ => Some(text.to_owned()),
    }
}

impl<'a> Listing<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self {
            server,
            page: VecDeque::new(),
            last_key: String::new(),
            token: Some(String::new()),
            has_nameless: false,
        }
    }

    fn turn_page(&mut self, token: &str) -> Answered<()> {
        let (server, prefix) = (self.server, &self.server.address.prefix[..]);
        let mut query = vec![
            ("list-type", "2"),
            ("encoding-type", "url"),
            ("prefix", prefix),
            ("continuation-token", token),
        ];
        query.retain(|(_, value)| !value.is_empty());
        let page = server.document(&Ask::new("GET", None, &query), "ListBucketResult")?;
        let read = |object: &Element| {
            let modified = object.get("LastModified").and_then(|time| time.parse::<jiff::Timestamp>().ok());
            Some(Listed {
                key: key_in(&page, object.get("Key")?)?.strip_prefix(prefix)?.to_owned(),
                size_bytes: object.get("Size")?.trim().parse().ok()?,
                etag: object.get("ETag").unwrap_or_default().trim_matches('"').to_owned(),
                modified_unix: modified.map(|time| time.as_second()),
            })
        };
        for object in page.all("Contents") {
            let listed = read(object).ok_or_else(|| server.senseless("lists an object wrongly"))?;
            // The prefix itself, which some clients store to stand for a directory.
            if listed.key.is_empty() {
                self.has_nameless |= listed.size_bytes > 0;
                continue;
            }
            if std::mem::replace(&mut self.last_key, listed.key.clone()) >= listed.key {
                return Err(server.senseless("does not list the keys in order"));
            }
            self.page.push_back(listed);
        }
        if page.get("IsTruncated").is_some_and(|flag| flag.trim() == "true") {
            let next = page.get("NextContinuationToken").filter(|next| !next.is_empty() && *next != token);
            self.token = Some(
                next.ok_or_else(|| server.senseless("does not say where its listing goes on"))?.to_owned(),
            );
        }
        Ok(())
    }

    pub fn peek(&mut self) -> Answered<Option<&Listed>> {
        for _ in 0..MOST_EMPTY_PAGES {
            match self.token.take_if(|_| self.page.is_empty()) {
                Some(token) => self.turn_page(&token)?,
                None => return Ok(self.page.front()),
            }
        }
        Err(self.server.senseless("is a listing that never ends"))
    }
}

/// One key, on either side or on both.
pub enum Pair {
    New(Listed),
    Both(Listed, Listed),
    Gone(Listed),
}

pub fn next_pair(source: &mut Listing, copy: &mut Listing) -> Answered<Option<Pair>> {
    let order = match (source.peek()?, copy.peek()?) {
        (Some(theirs), Some(ours)) => theirs.key.cmp(&ours.key),
        (Some(_), None) => Ordering::Less,
        (None, _) => Ordering::Greater,
    };
    Ok(match order {
        Ordering::Less => source.page.pop_front().map(Pair::New),
        Ordering::Equal => source.page.pop_front().zip(copy.page.pop_front()).map(|(a, b)| Pair::Both(a, b)),
        Ordering::Greater => copy.page.pop_front().map(Pair::Gone),
    })
}
