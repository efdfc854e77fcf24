//! GET and HEAD of an object.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use futures_util::stream;
use http::{Method, StatusCode};
use varve_bucket::{Bucket, Fault, Object, Opened, Outcome, Reader};
use varve_io::{Payload, error};
use varve_web::conditions::{Conditions, Verdict, format_date, range_applies};
use varve_web::{Body, Response, range};

use super::{content_type, is_static, manifest, refuse_encrypted};
use crate::access::{Call, Need};
use crate::auth::Caller;
use crate::metadata;
use crate::reply::{Answer, JSON, Reply, Result, refuse};
use crate::text::{md5_hex, quote, timestamp};

const MAX_RANGES: usize = 50;
/// Ranges may overlap, but not ask for the object more than this many times over.
const MAX_OVERLAP: u64 = 3;
/// A response up to this size is sent without the reader that accounts for its memory.
const SMALL_BYTES: u64 = 64 << 10;

/// An object as a reader sees it: a large one is its segments.
pub struct View {
    /// As it is stored.
    pub object: Object,
    pub size_bytes: u64,
    /// Quoted if it is not the MD5 of the data.
    pub etag: String,
    /// A HEAD has none.
    pub data: Option<Opened>,
}

impl View {
    pub async fn open(call: &Call<'_>, bucket: &Bucket, name: &str) -> Result<Self> {
        let as_stored = call.query.manifest("get");
        let is_dynamic = |object: &Object| object.description.composed.is_some() && !is_static(object);
        if call.head.method == Method::HEAD && !as_stored {
            let object = bucket.head(name, None).await?;
            if !is_dynamic(&object) {
                return Self::of(object, None);
            }
        }
        let opened = bucket.get(name, None).await?;
        let object = opened.object.clone();
        if as_stored || object.description.composed.is_none() {
            return Self::of(object, Some(opened));
        }
        let whole = bucket.compose(opened, call.gate()).await?.ok_or_else(|| call.denial())?;
        let etag = format!("\"{}\"", whole.object.description.etag.split('-').next().unwrap_or_default());
        Ok(Self { object, size_bytes: whole.object.size_bytes, etag, data: Some(whole) })
    }

    fn of(object: Object, data: Option<Opened>) -> Result<Self> {
        refuse_encrypted(&object.description)?;
        let (size_bytes, etag) = object.as_segment();
        let etag = if is_static(&object) { format!("\"{etag}\"") } else { etag.to_owned() };
        Ok(Self { object, size_bytes, etag, data })
    }

    pub fn modified_unix(&self) -> u64 {
        self.object.modified_ms / 1000
    }

    /// `None` for the whole, and an empty list if the request cannot be satisfied.
    pub fn ranges(&self, call: &Call) -> Option<Vec<Range<u64>>> {
        let applies = range_applies(&call.head.headers, &self.etag, self.modified_unix());
        let header = call.header("range").filter(|_| applies && call.head.method != Method::HEAD)?;
        let mut ranges = range::parse_all(header, self.size_bytes)?;
        let total_bytes =
            ranges.iter().fold(0, |sum: u64, range| sum.saturating_add(range.end - range.start));
        if ranges.len() > MAX_RANGES
            || total_bytes > self.size_bytes.saturating_mul(MAX_OVERLAP).min(u64::MAX / 2)
        {
            ranges.clear();
        }
        Some(ranges)
    }

    fn describe(&self, call: &Call) -> Response {
        let description = &self.object.description;
        let mut response = Response::bare(StatusCode::OK)
            .with("content-type", content_type(description))
            .with("etag", &self.etag)
            .with("last-modified", format_date(self.modified_unix()))
            .with("x-timestamp", timestamp(self.object.modified_ms))
            .with("accept-ranges", "bytes");
        description.headers.iter().for_each(|(name, value)| response.set(name, value));
        let is_link = matches!(*call.caller, Caller::Link(_));
        metadata::show(&mut response, "object", &description.metadata, &|name| {
            !is_link || name.starts_with("public-")
        });
        if let Some(at_unix) = description.delete_at_unix {
            response.set("x-delete-at", at_unix.to_string());
        }
        if is_static(&self.object) {
            response.set("x-static-large-object", "True");
        } else if let Some(location) =
            description.composed.as_ref().and_then(|composed| composed.location.as_ref())
        {
            response.set("x-object-manifest", quote(location));
        }
        response
    }
}

pub async fn get(call: &Call<'_>, container: &str, name: &str) -> Answer {
    let bucket = call.open(container, Need::Read).await?;
    let mut view = View::open(call, &bucket, name).await?;
    let mut listed = None;
    if let Some(opened) = view.data.as_ref().filter(|_| call.query.manifest("get") && is_static(&view.object))
    {
        let text = manifest::render(&opened.segments().await?, call.query.get("format") == Some("raw"));
        (view.etag, view.size_bytes) = (md5_hex(text.as_bytes()), text.len() as u64);
        listed = Some(text);
    }
    let mut response = view.describe(call);
    if let Caller::Link(link) = &*call.caller {
        link.present(&mut response, name, &call.query);
    }
    match Conditions::of(&call.head.headers).check(&view.etag, view.modified_unix()) {
        Verdict::Proceed => {}
        Verdict::Failed => return Err(Fault::Precondition.into()),
        Verdict::NotModified => {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            return Ok(response);
        }
    }
    response.set("content-length", view.size_bytes.to_string());
    if let Some(text) = listed {
        response.headers_mut().remove("content-encoding");
        return Ok(response.map(|_| text.into()).with("content-type", JSON));
    }
    let (ranges, size_bytes) = (view.ranges(call), view.size_bytes);
    let Some(opened) = view.data.filter(|_| call.head.method != Method::HEAD) else { return Ok(response) };
    let pieces = match ranges.as_deref() {
        None => [Piece::Data(0..size_bytes)].into(),
        Some([]) => {
            let refusal = refuse(StatusCode::RANGE_NOT_SATISFIABLE, "The range cannot be satisfied.");
            return Ok(Response::from(refusal).with("content-range", format!("bytes */{size_bytes}")));
        }
        Some([only]) => {
            response.set("content-range", range::content_range(only, size_bytes));
            [Piece::Data(only.clone())].into()
        }
        Some(several) => {
            let boundary = format!("{:016x}{:016x}", varve_io::entropy(), varve_io::entropy());
            response.set("content-type", format!("multipart/byteranges;boundary={boundary}"));
            multipart(several, size_bytes, content_type(&view.object.description), &boundary)
        }
    };
    if ranges.is_some() {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    let length_bytes: u64 = pieces.iter().map(Piece::length_bytes).sum();
    let body = Download { opened, pieces, reader: None }.begin(length_bytes).await?;
    Ok(response.map(|_| body).with("content-length", length_bytes.to_string()))
}

enum Piece {
    Text(Bytes),
    Data(Range<u64>),
}

impl Piece {
    fn length_bytes(&self) -> u64 {
        match self {
            Self::Text(text) => text.len() as u64,
            Self::Data(range) => range.end - range.start,
        }
    }
}

fn multipart(ranges: &[Range<u64>], size_bytes: u64, content_type: &[u8], boundary: &str) -> VecDeque<Piece> {
    let content_type = String::from_utf8_lossy(content_type).replace(['\r', '\n'], " ");
    let mut pieces = VecDeque::new();
    for range in ranges {
        let (gap, place) =
            (if pieces.is_empty() { "" } else { "\r\n" }, range::content_range(range, size_bytes));
        let head =
            format!("{gap}--{boundary}\r\nContent-Type: {content_type}\r\nContent-Range: {place}\r\n\r\n");
        pieces.extend([Piece::Text(head.into()), Piece::Data(range.clone())]);
    }
    pieces.push_back(Piece::Text(format!("\r\n--{boundary}--").into()));
    pieces
}

struct Download {
    opened: Opened,
    pieces: VecDeque<Piece>,
    reader: Option<Reader>,
}

impl Download {
    async fn next(&mut self) -> Outcome<Option<Payload>> {
        loop {
            if let Some(reader) = &mut self.reader
                && let Some(payload) = reader.next().await?
            {
                return Ok(Some(payload));
            }
            match self.pieces.pop_front() {
                None => return Ok(None),
                Some(Piece::Text(text)) => return Ok(Some(Payload::from_buf([text]))),
                Some(Piece::Data(range)) => self.reader = Some(self.opened.read(range)),
            }
        }
    }

    /// Reads the first bytes while a failure can still have a status.
    async fn begin(mut self, length_bytes: u64) -> Outcome<Body> {
        let first = self.next().await?.unwrap_or_default();
        if length_bytes <= SMALL_BYTES && first.iter().map(Bytes::len).sum::<usize>() as u64 == length_bytes {
            return Ok(first.into());
        }
        Ok(Body::stream(stream::try_unfold((self, Some(first)), async |(mut download, first)| {
            let next = if first.is_some() { Ok(first) } else { download.next().await };
            let next =
                next.map_err(|fault| error!(Unavailable, "cannot read an object for Swift: {fault}"))?;
            Ok(next.map(|payload| (payload, (download, None))))
        })))
    }
}
