//! Reads an object's description, tags and data.

use super::server::{Answer, Answered, Ask, Refusal, Server};
use super::sign::Headers;
use super::xml::{Element, field};
use crate::pass::Pass;
use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;

/// Varve keeps this header with an object. A copy's own ETag need not be its original's.
pub const SOURCE_ETAG: &str = "x-varve-source-etag";
const KEPT_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
const LOST_HEADERS: [(&str, &str); 2] = [
    ("x-amz-website-redirect-location", "its redirection"),
    ("x-amz-missing-meta", "metadata that the source cannot send as headers"),
];
const USUAL_TYPE: &[u8] = b"binary/octet-stream";
/// Of one request for data.
pub const PIECE_BYTES: u64 = 4 << 20;
/// Data is passed on in steps this small, so that a low rate leaves no connection silent for long.
const STEP_BYTES: usize = 32 << 10;

pub type Tags = BTreeMap<String, String>;

pub struct Object<'a> {
    server: &'a Server,
    pub key: &'a str,
    pub size_bytes: u64,
    /// Without its quotes.
    pub etag: String,
    pub source_etag: Option<String>,
    /// The standard ones, and the user's metadata.
    pub headers: Headers,
    /// What it has that a copy cannot.
    pub losses: Vec<&'static str>,
}

pub fn etag_of(answer: &Answer) -> &str {
    answer.text("etag").unwrap_or_default().trim_matches('"')
}

impl Server {
    pub(super) fn object<'a>(&'a self, key: &'a str) -> Answered<Object<'a>> {
        let answer = self.ask(&Ask::new("HEAD", Some(key), &[]))?;
        let mut headers = Headers::new();
        for (name, value) in &answer.headers {
            let (name, value) = (name.as_str(), value.as_bytes());
            if name.starts_with("x-amz-meta-") || (KEPT_HEADERS.contains(&name) && !value.is_empty()) {
                let more = |list: &mut Vec<u8>| list.extend([b",", value].concat());
                headers.entry(name.to_owned()).and_modify(more).or_insert_with(|| value.to_vec());
            }
        }
        headers.entry("content-type".into()).or_insert_with(|| USUAL_TYPE.to_vec());
        // It tells how an upload was framed. Some servers keep it by mistake, and Varve does not.
        if let Some(codings) = headers.remove("content-encoding") {
            let is_real = |coding: &&[u8]| !coding.trim_ascii().eq_ignore_ascii_case(b"aws-chunked");
            let real = codings.split(|byte| *byte == b',').filter(is_real).collect::<Vec<_>>().join(&b',');
            headers
                .extend((!real.is_empty()).then(|| ("content-encoding".into(), real.trim_ascii().to_vec())));
        }
        let size_bytes = answer.text("content-length").and_then(|length| length.parse().ok());
        let lost = LOST_HEADERS.into_iter().filter(|(name, _)| answer.headers.contains_key(*name));
        Ok(Object {
            server: self,
            key,
            size_bytes: size_bytes.ok_or_else(|| self.senseless("gives no length"))?,
            etag: etag_of(&answer).to_owned(),
            source_etag: answer.text(SOURCE_ETAG).map(str::to_owned),
            headers,
            losses: lost.map(|(_, what)| what).collect(),
        })
    }

    /// An object's, or the bucket's.
    pub(super) fn tags(&self, key: Option<&str>) -> Answered<Tags> {
        let body = match self.ask(&Ask::new("GET", key, &[("tagging", "")])) {
            // The server knows no tags, or there are none.
            Err(refusal)
                if matches!(refusal.status, 405 | 501) || refusal.code.starts_with("NoSuchTagSet") =>
            {
                Vec::new()
            }
            answer => answer?.body,
        };
        // Ceph sends no document for an object without tags.
        let document =
            if body.is_empty() { Some(Element::default()) } else { Element::parse(&body, "Tagging") };
        let document = document.ok_or_else(|| self.senseless("is no list of tags"))?;
        let tags = document.all("TagSet").flat_map(|set| set.all("Tag"));
        let tags = tags
            .map(|tag| Some((tag.get("Key")?.to_owned(), tag.get("Value").unwrap_or_default().to_owned())));
        tags.collect::<Option<_>>().ok_or_else(|| self.senseless("has a tag without a key"))
    }

    pub(super) fn set_tags(&self, key: Option<&str>, tags: &Tags) -> Answered<()> {
        let tag = |(key, value): (&String, &String)| {
            format!("<Tag>{}{}</Tag>", field("Key", key), field("Value", value))
        };
        let body =
            format!("<Tagging><TagSet>{}</TagSet></Tagging>", tags.iter().map(tag).collect::<String>());
        self.ask(&Ask { body: body.as_bytes(), ..Ask::new("PUT", key, &[("tagging", "")]) }).map(drop)
    }
}

impl Object<'_> {
    /// Up to [`PIECE_BYTES`] from the start of the range. It is refused with 412 if the object has changed.
    pub fn piece(&self, Range { start, end }: Range<u64>) -> Answered<Vec<u8>> {
        let (end, mut ask) = (end.min(start + PIECE_BYTES), Ask::new("GET", Some(self.key), &[]));
        let is_part = end - start < self.size_bytes;
        ask.headers.extend(is_part.then(|| ("range".into(), format!("bytes={start}-{}", end - 1).into())));
        let answer = self.server.ask(&ask)?;
        if etag_of(&answer) != self.etag {
            return Err(Refusal { status: 412, ..self.server.senseless("is of another version") });
        }
        let is_in_place = answer.status == 206
            && answer
                .text("content-range")
                .is_some_and(|range| range.starts_with(&format!("bytes {start}-")));
        if answer.body.len() as u64 != end - start || (is_part && !is_in_place) {
            return Err(self.server.senseless("has other bytes than were asked for"));
        }
        Ok(answer.body)
    }

    /// The length of the parts in which it was uploaded, if the server tells.
    pub fn part_bytes(&self) -> Option<u64> {
        let answer =
            self.server.send(&Ask::new("HEAD", Some(self.key), &[("partNumber", "1")]), None).ok()?;
        answer.text("content-length")?.parse().ok()
    }
}

/// A range of the source's object, read a piece at a time at the pass's rate.
pub struct Reader<'a> {
    object: &'a Object<'a>,
    left: Range<u64>,
    pass: &'a Pass,
    piece: std::io::Cursor<Vec<u8>>,
    /// Why the source has failed, which an HTTP client would blame on the other side.
    pub refusal: Option<Refusal>,
}

impl<'a> Reader<'a> {
    pub fn new(object: &'a Object<'a>, left: Range<u64>, pass: &'a Pass) -> Self {
        Self { object, left, pass, piece: Default::default(), refusal: None }
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 && !self.left.is_empty() {
            self.piece = Default::default();
            let piece = self.object.piece(self.left.clone()).map_err(|refusal| {
                self.refusal = Some(refusal);
                std::io::Error::other("the source has failed")
            })?;
            self.left.start += piece.len() as u64;
            self.piece = std::io::Cursor::new(piece);
        }
        let most = buffer.len().min(STEP_BYTES);
        let length = self.piece.read(&mut buffer[..most])?;
        std::thread::sleep(self.pass.pace(length));
        Ok(length)
    }
}
