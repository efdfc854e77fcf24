//! The manifests of static large objects, as clients write and read them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::StatusCode;
use serde_json::{Value, json};
use varve_bucket::{Bucket, Composed, Description, MAX_NESTING, Segment};
use varve_web::range::{self, Selection};

use super::write::Destination;
use super::{content_type, is_static, refuse_encrypted};
use crate::access::{Call, Need};
use crate::bulk::{MAX_DELETES, Tally};
use crate::reply::{Answer, Refusal, Result, bad, refuse};
use crate::target::split_path;
use crate::text::{listed_time, md5_hex, quote};

pub const MAX_SEGMENTS: usize = 1000;
pub const MAX_BYTES: usize = 2 << 20;

/// A segment as the client names it.
#[derive(Debug, PartialEq)]
pub enum Wanted {
    Data(Vec<u8>),
    Object { path: String, etag: Option<String>, size_bytes: Option<u64>, range: Option<String> },
}

impl From<Segment> for Wanted {
    fn from(segment: Segment) -> Self {
        let (path, range) = (path_of(&segment), range_of(&segment));
        match segment.data {
            Some(data) => Self::Data(data),
            None => {
                Self::Object { path, etag: Some(segment.etag), size_bytes: Some(segment.size_bytes), range }
            }
        }
    }
}

fn path_of(segment: &Segment) -> String {
    format!("/{}/{}", segment.bucket, segment.name)
}

fn range_of(segment: &Segment) -> Option<String> {
    let is_part = segment.length_bytes < segment.size_bytes;
    is_part.then(|| format!("{}-{}", segment.offset_bytes, segment.offset_bytes + segment.length_bytes - 1))
}

pub fn both_kinds() -> Refusal {
    bad("A large object is either static or dynamic.")
}

pub fn parse(body: &[u8]) -> Result<Vec<Wanted>> {
    let Ok(Value::Array(items)) = serde_json::from_slice(body) else {
        return Err(bad("A manifest is a list in JSON."));
    };
    let parse_one = |(index, item)| parse_item(item).map_err(|why| bad(format!("Index {index}: {why}")));
    let wanted = items.iter().enumerate().map(parse_one).collect::<Result<Vec<_>>>()?;
    let objects = wanted.iter().filter(|wanted| matches!(wanted, Wanted::Object { .. })).count();
    if objects > MAX_SEGMENTS || wanted.len() > 3 * MAX_SEGMENTS {
        let why = format!("A manifest has at most {MAX_SEGMENTS} objects, and {} items.", 3 * MAX_SEGMENTS);
        return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, why));
    }
    if objects == 0 && !wanted.is_empty() {
        return Err(bad("Inline data segments require at least one object-backed segment."));
    }
    Ok(wanted)
}

fn parse_item(item: &Value) -> std::result::Result<Wanted, &'static str> {
    let fields = item.as_object().ok_or("not a JSON object")?;
    let known: &[&str] =
        if fields.contains_key("data") { &["data"] } else { &["path", "etag", "size_bytes", "range"] };
    if !fields.keys().all(|name| known.contains(&name.as_str())) {
        return Err("extraneous keys");
    }
    let text = |name: &str| match &item[name] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
        _ => Err("path, etag, range and data are strings"),
    };
    if let Some(data) = text("data")? {
        return BASE64.decode(data).map(Wanted::Data).map_err(|_| "data must be valid base64");
    }
    let size_bytes = match &item["size_bytes"] {
        Value::Null => None,
        size => Some(size.as_u64().or_else(|| size.as_str()?.parse().ok()).ok_or("invalid size_bytes")?),
    };
    let path = text("path")?.filter(|path| split_path(path).is_some());
    let path = path.ok_or("path must be of the form /container/object")?;
    Ok(Wanted::Object { path, etag: text("etag")?, size_bytes, range: text("range")? })
}

/// With `raw`, in the form that [`parse`] takes.
pub fn render(segments: &[Segment], raw: bool) -> String {
    let render_one = |segment: &Segment| {
        let mut item = match &segment.data {
            Some(data) => json!({ "data": BASE64.encode(data) }),
            None if raw => {
                json!({ "path": path_of(segment), "etag": segment.etag, "size_bytes": segment.size_bytes })
            }
            None => json!({
                "name": path_of(segment),
                "hash": segment.etag,
                "bytes": segment.size_bytes,
                "content_type": segment.content_type,
                "last_modified": listed_time(segment.modified_ms),
            }),
        };
        if let Some(range) = range_of(segment) {
            item["range"] = range.into();
        }
        if segment.is_nested && !raw {
            item["sub_slo"] = true.into();
        }
        item
    };
    segments.iter().map(render_one).collect::<Value>().to_string()
}

/// Looks at each segment with the caller's rights, and stores the list.
pub async fn put(
    call: &Call<'_>,
    destination: Destination<'_>,
    wanted: Vec<Wanted>,
    description: Description,
) -> Answer {
    if description.composed.is_some() {
        return Err(both_kinds());
    }
    let mut checker = Checker { call, destination: &destination, containers: BTreeMap::new() };
    let (count, mut segments, mut problems) = (wanted.len(), Vec::new(), String::new());
    for (index, wanted) in wanted.into_iter().enumerate() {
        let path = if let Wanted::Object { path, .. } = &wanted { quote(path) } else { String::new() };
        match checker.check(wanted).await {
            Ok(segment) if segment.length_bytes == 0 && index + 1 < count => {
                _ = write!(problems, "\n{path}, Too small; each segment must be at least 1 byte.");
            }
            Ok(segment) => segments.push(segment),
            Err(refusal) if refusal.status.is_server_error() => return Err(refusal),
            Err(Refusal { status: StatusCode::BAD_REQUEST, message }) => {
                _ = write!(problems, "\n{path}, {message}")
            }
            Err(Refusal { status, .. }) => _ = write!(problems, "\n{path}, {status}"),
        }
    }
    if !problems.is_empty() {
        return Err(bad(format!("Errors:{problems}")));
    }
    let size_bytes =
        segments.iter().try_fold(0i64, |sum, segment| sum.checked_add_unsigned(segment.length_bytes));
    let size_bytes = size_bytes.ok_or_else(|| bad("The segments together are too large."))? as u64;
    let tag = |segment: &Segment| match range_of(segment) {
        Some(range) => format!("{}:{range};", segment.etag),
        None => segment.etag.clone(),
    };
    let etag = md5_hex(segments.iter().map(tag).collect::<String>().as_bytes());
    let description = Description {
        // S3 shows this one. The dash tells its clients that it is not the MD5 of the data.
        etag: format!("{etag}-{count}"),
        composed: Some(Composed { location: None, size_bytes, etag: etag.clone() }),
        ..description
    };
    let content = destination.bucket.manifest(segments).await?;
    destination.commit(call, content, description, &format!("\"{etag}\"")).await
}

struct Checker<'a> {
    call: &'a Call<'a>,
    destination: &'a Destination<'a>,
    containers: BTreeMap<String, Result<Bucket>>,
}

impl Checker<'_> {
    async fn check(&mut self, wanted: Wanted) -> Result<Segment> {
        let (path, wanted_etag, wanted_bytes, range) = match wanted {
            Wanted::Object { path, etag, size_bytes, range } => (path, etag, size_bytes, range),
            Wanted::Data(data) => {
                let (etag, size_bytes) = (md5_hex(&data), data.len() as u64);
                return Ok(Segment {
                    etag,
                    size_bytes,
                    length_bytes: size_bytes,
                    data: Some(data),
                    ..Segment::default()
                });
            }
        };
        let (container, name) = split_path(&path).ok_or_else(|| bad("Not an object"))?;
        let home = &self.destination.bucket;
        if (container, name) == (home.name(), self.destination.name) {
            return Err(bad("A manifest must not include itself as a segment"));
        }
        if container.contains('@') {
            return Err(bad("A segment cannot lie in a snapshot"));
        }
        if !self.containers.contains_key(container) {
            let bucket = self.call.open_in(home.tenant(), container, Need::Read).await;
            self.containers.insert(container.to_owned(), bucket);
        }
        let object = self.containers[container].clone()?.head(name, None).await?;
        refuse_encrypted(&object.description)?;
        let ((size_bytes, etag), is_nested) = (object.as_segment(), object.description.composed.is_some());
        if is_nested && !is_static(&object) {
            return Err(bad("A dynamic large object cannot be a segment"));
        }
        if wanted_bytes.is_some_and(|wanted| wanted != size_bytes) {
            return Err(bad("Size Mismatch"));
        }
        if wanted_etag.is_some_and(|wanted| wanted.trim_matches('"') != etag) {
            return Err(bad("Etag Mismatch"));
        }
        let range = match range.map(|range| range::parse(&format!("bytes={range}"), size_bytes)) {
            None => 0..size_bytes,
            Some(Selection::Part(range)) => range,
            Some(_) => return Err(bad("Unsatisfiable Range")),
        };
        Ok(Segment {
            bucket: container.to_owned(),
            name: name.to_owned(),
            etag: etag.to_owned(),
            size_bytes,
            offset_bytes: range.start,
            length_bytes: range.end - range.start,
            data: None,
            is_nested,
            content_type: String::from_utf8_lossy(content_type(&object.description))
                .chars()
                .take(256)
                .collect(),
            modified_ms: object.modified_ms,
        })
    }
}

/// Deletes the segments, then the manifests from the innermost out. After a failure the remaining
/// manifests stay, so that the request can be repeated.
pub async fn delete(call: &Call<'_>, container: &str, name: &str) -> Answer {
    let _turn = call.swift.bulky.acquire().await;
    let outermost = format!("/{container}/{name}");
    let (mut seen, mut plain) = (BTreeSet::from([outermost.clone()]), Vec::new());
    let mut levels = vec![vec![outermost]];
    while let Some(level) = levels.last().filter(|level| !level.is_empty()) {
        let mut inner = Vec::new();
        for (container, name) in level.iter().filter_map(|path| split_path(path)) {
            let opened =
                async { Ok::<_, Refusal>(call.open(container, Need::Read).await?.get(name, None).await?) };
            let segments = match opened.await {
                Ok(opened) if levels.len() == 1 && !is_static(&opened.object) => {
                    return Err(bad("Not an SLO manifest"));
                }
                Ok(opened) => opened.segments().await?,
                Err(refusal) if refusal.status == StatusCode::NOT_FOUND => continue,
                Err(refusal) => return Err(refusal),
            };
            for segment in
                segments.iter().filter(|segment| segment.data.is_none() && seen.insert(path_of(segment)))
            {
                if segment.is_nested { &mut inner } else { &mut plain }.push(path_of(segment));
            }
            if seen.len() > MAX_DELETES || levels.len() > MAX_NESTING {
                return Err(bad("The object has too many segments to delete at once."));
            }
        }
        levels.push(inner);
    }
    let mut tally = Tally::default();
    for paths in [&plain].into_iter().chain(levels.iter().rev()) {
        if !tally.has_errors() {
            tally.delete(call, paths).await;
        }
    }
    Ok(tally.finish(call))
}
