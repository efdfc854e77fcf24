//! GetObject and HeadObject.

use super::{describe, lock, upload};
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::checksum::Checksum;
use crate::cipher::{self, Cipher, CustomerKey};
use crate::error::{Code, Error, Result};
use crate::headers::Headers;
use crate::reply::{self, Reply};
use crate::text::http_time;
use http::{HeaderValue, Method, StatusCode};
use std::ops::Range;
use varve_bucket::{Bucket, Fault, Object, Opened, Outcome, Part, Reader};
use varve_io::{Payload, error};
use varve_web::conditions::{Conditions, Verdict, range_applies};
use varve_web::range::{self, Selection};
use varve_web::{Body, Response};

/// Up to this much is handed over whole, outside the reader's share of memory.
const MAX_WHOLE_BYTES: u64 = 64 << 10;

/// An object's data, decrypted.
pub struct Plain {
    reader: Reader,
    cipher: Option<Cipher>,
}

impl Plain {
    pub fn new(opened: &Opened, range: Range<u64>, key: Option<&CustomerKey>) -> Result<Self> {
        let cipher = key.map(|key| key.decrypt(opened, range.start)).transpose()?;
        Ok(Self { reader: opened.read(range), cipher })
    }

    pub async fn next(&mut self) -> Outcome<Option<Payload>> {
        let mut payload = self.reader.next().await?;
        if let (Some(payload), Some(cipher)) = (&mut payload, &mut self.cipher) {
            let mut data = payload.concat();
            cipher.apply(&mut data);
            *payload = Payload::from_buf([data.into()]);
        }
        Ok(payload)
    }

    /// The first bytes are read before the answer starts, so that a failure there has a status.
    async fn into_body(mut self, length_bytes: u64) -> Result<Body> {
        let first = self.next().await?.unwrap_or_default();
        if length_bytes <= MAX_WHOLE_BYTES
            && first.iter().map(|slice| slice.len() as u64).sum::<u64>() == length_bytes
        {
            return Ok(first.into());
        }
        Ok(Body::stream(futures_util::stream::try_unfold(
            (self, Some(first)),
            |(mut plain, first)| async move {
                let next = if first.is_some() { Ok(first) } else { plain.next().await };
                match next {
                    Ok(next) => Ok(next.map(|payload| (payload, (plain, None)))),
                    Err(Fault::Storage(error)) => Err(error),
                    Err(fault) => Err(error!(Unavailable, "{fault}")),
                }
            },
        )))
    }
}

pub async fn get(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let (ask, is_head) = (Ask::get(call.key, call.query.version()?), call.method == Method::HEAD);
    if is_head && !call.query.has("partNumber") {
        let object = super::find(call, bucket, ask).await?;
        if object.description.composed.is_none() {
            return Ok(answer(call, bucket, &object, &[])?.0);
        }
    }
    let opened = super::open(call, bucket, ask).await?;
    let (mut response, range, key) = answer(call, bucket, &opened.object, &opened.parts)?;
    if !is_head && !range.is_empty() {
        let length_bytes = range.end - range.start;
        *response.body_mut() = Plain::new(&opened, range, key.as_ref())?.into_body(length_bytes).await?;
    }
    Ok(response)
}

/// The status and the headers, which bytes are to follow, and their key.
fn answer(
    call: &Call,
    bucket: &Bucket,
    object: &Object,
    parts: &[Part],
) -> Result<(Response, Range<u64>, Option<CustomerKey>)> {
    let description = &object.description;
    let key = CustomerKey::for_object(call, cipher::OWN, description, Code::AccessDenied)?;
    let mut response = reply::empty(200);
    response.headers_mut().reserve(8);
    response.set_etag(&description.etag);
    response.set("last-modified", http_time(object.modified_ms));
    response.set_version(bucket, object.version());
    match Conditions::of(call.headers).check(&description.etag, object.modified_ms / 1000) {
        Verdict::Proceed => {}
        Verdict::Failed => return Err(Fault::Precondition.into()),
        Verdict::NotModified => {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            for name in ["cache-control", "expires"] {
                description.headers.get(name).into_iter().for_each(|value| response.set(name, &value[..]));
            }
            return Ok((response, 0..0, None));
        }
    }
    let range = select(call, object, parts, &mut response)?;
    response.headers_mut().insert(http::header::CONTENT_LENGTH, (range.end - range.start).into());
    response.headers_mut().insert(http::header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    describe::write_metadata(description, &mut response);
    write_guarded(call, bucket, object, &mut response)?;
    if !call.query.has("versionId") {
        describe::write_expiration(call, bucket, object, &mut response);
    }
    if let Some(key) = &key {
        key.echo(&mut response);
    }
    write_overrides(call, &mut response)?;
    Ok((response, range, key))
}

/// The bytes that a range or a part's number asks for. Adds the headers that describe them.
fn select(call: &Call, object: &Object, parts: &[Part], response: &mut Response) -> Result<Range<u64>> {
    let (size_bytes, description) = (object.size_bytes, &object.description);
    let header = call.headers.text("range");
    let (mut range, mut checksum) = (None, description.checksum.as_ref());
    match (upload::part_number(call)?, header) {
        (Some(_), Some(_)) => return Code::InvalidRequest.fail("Range and partNumber exclude each other."),
        (Some(1), None) if parts.is_empty() => range = Some(0..size_bytes),
        (Some(number), None) => {
            let Some((part, before)) = parts.get(..number as usize).and_then(<[Part]>::split_last) else {
                return Code::InvalidPartNumber.fail("The object has no such part.");
            };
            let start: u64 = before.iter().map(|part| part.size_bytes).sum();
            (range, checksum) = (Some(start..start + part.size_bytes), checksum.and(part.checksum.as_ref()));
            response.set("x-amz-mp-parts-count", parts.len().to_string());
        }
        (None, Some(header)) if range_applies(call.headers, &description.etag, object.modified_ms / 1000) => {
            match range::parse(header, size_bytes) {
                Selection::Whole => {}
                Selection::Part(part) => {
                    (checksum, range) = (checksum.filter(|_| part == (0..size_bytes)), Some(part))
                }
                Selection::Unsatisfiable => return Err(unsatisfiable(size_bytes)),
            }
        }
        (None, _) => {}
    }
    if call.headers.text("x-amz-checksum-mode").is_some_and(|mode| mode.eq_ignore_ascii_case("ENABLED"))
        && let Some(checksum) = Checksum::from_stored(checksum, object.parts)
    {
        let composite = description.checksum.as_ref().is_some_and(|whole| whole.composite);
        response.set("x-amz-checksum-type", crate::checksum::kind_name(composite));
        response.set(checksum.algorithm.header(), checksum.value);
    }
    if let Some(range) = range.as_ref().filter(|range| !range.is_empty()) {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        response.set("content-range", range::content_range(range, size_bytes));
    }
    Ok(range.unwrap_or(0..size_bytes))
}

fn unsatisfiable(size_bytes: u64) -> Error {
    Code::InvalidRange
        .because("The requested range is not satisfiable")
        .with("content-range", format!("bytes */{size_bytes}"))
}

/// The headers that each need a permission of their own.
fn write_guarded(call: &Call, bucket: &Bucket, object: &Object, response: &mut Response) -> Result<()> {
    let (description, version) = (&object.description, call.query.version()?);
    let may = |action, holder| {
        call.may(bucket, Ask::new(action, Effect::Reads, holder).on(call.key, version).of(description))
    };
    if !description.tags.is_empty() && may("GetObjectTagging", Holder::EitherOwner) {
        response.set("x-amz-tagging-count", description.tags.len().to_string());
    }
    if let Some(retention) = description.retention.filter(|_| may("GetObjectRetention", Holder::BucketOwner))
    {
        response.set(lock::MODE, lock::mode_name(retention.compliance));
        response.set(lock::UNTIL, crate::text::iso_time(retention.until_ms));
    }
    if let Some(hold) = description.legal_hold.filter(|_| may("GetObjectLegalHold", Holder::BucketOwner)) {
        response.set(lock::HOLD, lock::hold_name(hold));
    }
    Ok(())
}

fn write_overrides(call: &Call, response: &mut Response) -> Result<()> {
    for (parameter, value) in &call.query.0 {
        let Some(wanted) = parameter.strip_prefix("response-") else { continue };
        if call.caller.key.is_none() {
            return Code::InvalidRequest.fail("An anonymous request cannot choose the response's headers.");
        }
        match describe::KEPT_HEADERS.into_iter().chain(["content-type"]).find(|name| *name == wanted) {
            Some(name) if HeaderValue::from_bytes(value.as_bytes()).is_ok() => response.set(name, &**value),
            _ => return Code::InvalidArgument.fail(format!("{parameter} cannot set a header to that.")),
        }
    }
    Ok(())
}
