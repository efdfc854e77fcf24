//! Uploads in parts, up to their completion.

use super::{copy, describe, write};
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::body::Sums;
use crate::checksum::{Algorithm, Checksum, kind_name};
use crate::cipher::{self, CustomerKey};
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::reply::{self, Reply};
use crate::rules::Rules;
use crate::text;
use crate::xml::Xml;
use varve_bucket::{Bucket, Description, Fault, MAX_PARTS, Object, Part, UploadId};
use varve_web::{RequestBody, Response};

pub const MAX_PAGE_PARTS: u64 = 1000;

pub fn id(call: &Call) -> Result<UploadId> {
    Ok(call.query.get("uploadId").and_then(UploadId::parse).ok_or(Fault::NoUpload)?)
}

pub fn part_number(call: &Call) -> Result<Option<u32>> {
    match call.query.number("partNumber")? {
        Some(number) if !(1..=MAX_PARTS.into()).contains(&number) => {
            Code::InvalidArgument.fail(format!("A part's number is from 1 to {MAX_PARTS}."))
        }
        number => Ok(number.map(|number| number as u32)),
    }
}

fn chosen_checksum(call: &Call) -> Result<Option<varve_bucket::Checksum>> {
    let algorithm = call.headers.text("x-amz-checksum-algorithm").map(Algorithm::parse).transpose()?;
    let (algorithm, composite) = match (algorithm, call.headers.text("x-amz-checksum-type")) {
        (None, None) => return Ok(None),
        (Some(algorithm), None | Some("COMPOSITE")) if algorithm != Algorithm::Crc64Nvme => (algorithm, true),
        (Some(algorithm), None | Some("FULL_OBJECT")) if algorithm.combines() => (algorithm, false),
        _ => return Code::InvalidRequest.fail("x-amz-checksum-type does not suit x-amz-checksum-algorithm."),
    };
    Ok(Some(varve_bucket::Checksum { algorithm: algorithm.name().into(), digest: Vec::new(), composite }))
}

pub fn write_checksum_kind(xml: &mut Xml, description: &Description) {
    if let Some(checksum) = &description.checksum {
        xml.text("ChecksumAlgorithm", &checksum.algorithm)
            .text("ChecksumType", kind_name(checksum.composite));
    }
}

pub fn write_part_checksum(xml: &mut Xml, part: &Part) {
    if let Some(checksum) = Checksum::from_stored(part.checksum.as_ref(), 0) {
        xml.text(checksum.algorithm.element(), &checksum.value);
    }
}

/// Says when a lifecycle rule will abort the upload.
fn write_abort_date(call: &Call, bucket: &Bucket, upload: &Object, response: &mut Response) {
    let day = call.s3.config.lifecycle_day;
    let due = bucket
        .settings()
        .lifecycle
        .iter()
        .filter_map(|rule| Some((rule.abort_ms(call.key, upload, day)?, &rule.id)));
    if let Some((due_ms, id)) = due.min() {
        response.set("x-amz-abort-date", text::http_time(due_ms));
        response.set("x-amz-abort-rule-id", text::encode_component(id).to_string());
    }
}

pub async fn begin(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let mut description = describe::admit(call, bucket, describe::header_tags(call)?)?;
    describe::read_metadata(call.headers, &mut description)?;
    let (key, checksum) = (CustomerKey::from_headers(call, cipher::OWN)?, chosen_checksum(call)?);
    description.customer_key = key.as_ref().map(|key| key.seal(cipher::nonce()));
    description.checksum.clone_from(&checksum);
    let id = bucket.begin_upload(call.key, description).await?;
    let mut xml = Xml::new("InitiateMultipartUploadResult");
    xml.text("Bucket", call.bucket_name).text("Key", call.key).text("UploadId", &id.to_string());
    let mut response = reply::xml(xml.finish());
    if let Some(checksum) = checksum {
        response.set("x-amz-checksum-type", kind_name(checksum.composite));
        response.set("x-amz-checksum-algorithm", checksum.algorithm);
    }
    if let Some(key) = key {
        key.echo(&mut response);
    }
    let mut upload = Object::default();
    upload.modified_ms = call.now_ms;
    write_abort_date(call, bucket, &upload, &mut response);
    Ok(response)
}

pub async fn put_part(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    call.require(bucket, Ask::put(call.key))?;
    let Some(number) = part_number(call)? else {
        return Code::InvalidArgument.fail("A part needs a partNumber.");
    };
    let id = id(call)?;
    let upload = bucket.upload(call.key, id, 0, 0).await?.0.description;
    let key = CustomerKey::for_object(call, cipher::OWN, &upload, Code::InvalidRequest)?;
    let source = match call.headers.text(copy::SOURCE) {
        Some(_) => Some(copy::Source::open(call).await?),
        None => None,
    };
    let mut sums = if source.is_some() { Sums::default() } else { Sums::from_headers(call.headers)? };
    if let Some(checksum) = &upload.checksum {
        sums.include(Algorithm::parse(&checksum.algorithm)?)?;
    }
    let written = match &source {
        Some(source) => source.pour(call, bucket, Some(id), sums, key).await?,
        None => write::receive(call, bucket, Some(id), body, sums, key).await?,
    };
    let mut response = written.response();
    response.headers_mut().remove("x-amz-checksum-type");
    let mut part = Part::default();
    (part.number, part.etag) = (number, written.etag);
    part.checksum = written.checksum.as_ref().map(Checksum::to_stored);
    part.nonce = written.encryption.map_or(Vec::new(), |(_, nonce)| nonce.into());
    bucket.put_part(written.content, part).await?;
    Ok(match source {
        Some(source) => source.answer("CopyPartResult", call.s3.buckets.now_ms(), response),
        None => response,
    })
}

/// The upload and a page of its parts, if the caller may do `ask` to it.
async fn find(
    call: &Call<'_>,
    bucket: &Bucket,
    ask: Ask<'_>,
    after: u32,
    limit: usize,
) -> Result<(Object, Vec<Part>)> {
    let ask = ask.on(call.key, None);
    let found = async { Ok(bucket.upload(call.key, id(call)?, after, limit).await?) }.await;
    call.require(
        bucket,
        found.as_ref().map_or(ask, |(upload, _): &(Object, _)| ask.of(&upload.description)),
    )?;
    found
}

pub async fn list_parts(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let after = call.query.number("part-number-marker")?.unwrap_or(0);
    let limit = call.query.number("max-parts")?.unwrap_or(MAX_PAGE_PARTS).min(MAX_PAGE_PARTS);
    let ask = Ask::new("ListMultipartUploadParts", Effect::Reads, Holder::EitherOwner);
    let (upload, parts) =
        find(call, bucket, ask, after.min(MAX_PARTS.into()) as u32, limit as usize + 1).await?;
    let page = &parts[..parts.len().min(limit as usize)];
    let owner = Rules::of(bucket).owner(bucket, &upload.description);
    let mut xml = Xml::new("ListPartsResult");
    xml.text("Bucket", call.bucket_name).text("Key", call.key).text("UploadId", &upload.upload().to_string());
    xml.account("Initiator", owner).account("Owner", owner).text("StorageClass", "STANDARD");
    xml.number("PartNumberMarker", after)
        .number("NextPartNumberMarker", page.last().map_or(after, |part| part.number.into()));
    xml.number("MaxParts", limit).flag("IsTruncated", limit > 0 && page.len() < parts.len());
    write_checksum_kind(&mut xml, &upload.description);
    for part in page {
        xml.open("Part").number("PartNumber", part.number.into()).time("LastModified", part.modified_ms);
        write_part_checksum(xml.etag(&part.etag).number("Size", part.size_bytes), part);
        xml.close();
    }
    let mut response = reply::xml(xml.finish());
    write_abort_date(call, bucket, &upload, &mut response);
    Ok(response)
}

pub async fn abort(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let (upload, _) =
        find(call, bucket, Ask::new("AbortMultipartUpload", Effect::Writes, Holder::EitherOwner), 0, 0)
            .await?;
    let began = call.headers.text("x-amz-if-match-initiated-time");
    if began.is_some_and(|time| text::from_http_time(time) != Some(upload.modified_ms / 1000)) {
        return Err(Fault::Precondition.into());
    }
    bucket.abort(call.key, upload.upload()).await?;
    Ok(reply::empty(204))
}
