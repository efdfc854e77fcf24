//! CompleteMultipartUpload.

use super::{upload, write};
use crate::Call;
use crate::access::Ask;
use crate::body::{self, MAX_LIST_BYTES, Sums};
use crate::checksum::{Algorithm, Checksum, kind_name};
use crate::cipher::{self, CustomerKey};
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::reply;
use crate::text;
use crate::xml::{Element, Xml, malformed};
use md5::{Digest, Md5};
use varve_bucket::{Bucket, Description, Fault, MAX_PARTS, Part, Stored, UploadId};
use varve_web::{RequestBody, Response};

/// Of every part but the last.
const MIN_PART_BYTES: u64 = 5 << 20;

/// A part as the request lists it.
struct Listed {
    number: i64,
    etag: String,
    checksums: Vec<Checksum>,
}

fn parse(document: &[u8]) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for part in &Element::parse(document, "CompleteMultipartUpload")?.only(&["Part"])?.children {
        let claimed = part
            .children
            .iter()
            .filter_map(|child| Some((child.name.strip_prefix("Checksum")?, child.text.trim())));
        let checksum = |(name, value): (&str, &str)| {
            Ok(Checksum { algorithm: Algorithm::parse(name)?, value: value.into() })
        };
        listed.push(Listed {
            number: part.integer("PartNumber")?.ok_or_else(malformed)?,
            etag: write::bare_etag(part.need("ETag")?).into(),
            checksums: claimed.filter(|(_, value)| !value.is_empty()).map(checksum).collect::<Result<_>>()?,
        });
    }
    if listed.is_empty() {
        return Err(malformed());
    }
    if !listed.is_sorted_by(|a, b| a.number < b.number) {
        return Code::InvalidPartOrder.fail("The parts must be listed in ascending order.");
    }
    Ok(listed)
}

fn etag(listed: &[Listed]) -> Option<String> {
    let mut md5 = Md5::new();
    for part in listed {
        md5.update(text::from_hex::<16>(&part.etag)?);
    }
    Some(format!("{}-{}", text::hex(&md5.finalize()), listed.len()))
}

fn choose(listed: &[Listed], uploaded: Vec<Part>) -> Result<Vec<Part>> {
    let (mut uploaded, mut chosen) = (uploaded.into_iter(), Vec::new());
    for wanted in listed {
        let part = uploaded.find(|part| i64::from(part.number) == wanted.number).ok_or(Fault::BadPart)?;
        let checksum = Checksum::from_stored(part.checksum.as_ref(), 0);
        if part.etag != wanted.etag
            || wanted.checksums.iter().any(|claimed| Some(claimed) != checksum.as_ref())
        {
            return Err(Fault::BadPart.into());
        }
        chosen.push(part);
    }
    match chosen[..chosen.len() - 1].iter().find(|part| part.size_bytes < MIN_PART_BYTES) {
        Some(part) => Code::EntityTooSmall
            .fail(format!("Part {} has less than 5 MiB, and is not the last.", part.number)),
        None => Ok(chosen),
    }
}

/// The checksum of the whole, if the upload or this request asks for one.
fn checksum(call: &Call, upload: &Description, parts: &[Part]) -> Result<Option<Checksum>> {
    let (claimed, kind) = (Checksum::from_headers(call.headers)?, call.headers.text("x-amz-checksum-type"));
    let (algorithm, composite) = match (&upload.checksum, &claimed) {
        (Some(chosen), _) => (Algorithm::parse(&chosen.algorithm)?, chosen.composite),
        (None, Some(claimed)) => (claimed.algorithm, kind.unwrap_or(claimed.kind()) == kind_name(true)),
        (None, None) => return Ok(None),
    };
    if kind.is_some_and(|kind| kind != kind_name(composite))
        || claimed.as_ref().is_some_and(|one| one.algorithm != algorithm)
    {
        return Code::BadDigest.fail("The upload was begun with another kind of checksum.");
    }
    let of_part = |part: &Part| {
        let checksum =
            Checksum::from_stored(part.checksum.as_ref(), 0).filter(|one| one.algorithm == algorithm)?;
        Some((checksum, part.size_bytes))
    };
    let sums: Option<Vec<_>> = parts.iter().map(of_part).collect();
    let Some(whole) = sums.and_then(|sums| Checksum::of_parts(algorithm, composite, &sums)) else {
        return Code::InvalidRequest.fail("That checksum does not follow from those of the parts.");
    };
    claimed.map_or(Ok(()), |claimed| whole.check(&claimed.value))?;
    Ok(Some(whole))
}

fn answer(call: &Call, etag: &str, checksum: Option<&Checksum>) -> Response {
    let mut xml = Xml::new("CompleteMultipartUploadResult");
    xml.text("Location", &call.url()).text("Bucket", call.bucket_name).text("Key", call.key).etag(etag);
    if let Some(checksum) = checksum {
        checksum.write(&mut xml);
    }
    reply::xml(xml.finish())
}

/// A client that lost the answer asks again, and gets it again while the object is current.
async fn repeat(call: &Call<'_>, bucket: &Bucket, id: UploadId, etag: Option<String>) -> Result<Response> {
    let object = match bucket.head(call.key, None).await {
        Ok(object) if object.upload() == id && Some(&object.description.etag) == etag.as_ref() => object,
        Err(Fault::Storage(error)) => return Err(error.into()),
        _ => return Err(Fault::NoUpload.into()),
    };
    let checksum = Checksum::from_stored(object.description.checksum.as_ref(), object.parts);
    let mut response = answer(call, &object.description.etag, checksum.as_ref());
    write::announce_version(
        Stored { version: object.version(), modified_ms: object.modified_ms },
        &mut response,
    );
    Ok(response)
}

pub async fn complete(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    call.require(bucket, Ask::put(call.key))?;
    let (id, condition) = (upload::id(call)?, write::condition(call)?);
    // Here the checksum headers are about the object, not about the body.
    let listed = parse(&body::collect(call, body, Sums::md5_only(call.headers)?, MAX_LIST_BYTES).await?)?;
    let (mut description, uploaded) = match bucket.upload(call.key, id, 0, MAX_PARTS as usize).await {
        Ok((upload, parts)) => (upload.description, parts),
        Err(Fault::NoUpload) => return repeat(call, bucket, id, etag(&listed)).await,
        Err(fault) => return Err(fault.into()),
    };
    if CustomerKey::from_headers(call, cipher::OWN)?.is_some() {
        CustomerKey::for_object(call, cipher::OWN, &description, Code::InvalidRequest)?;
    }
    let parts = choose(&listed, uploaded)?;
    let size_bytes = parts.iter().map(|part| part.size_bytes).sum();
    if call.headers.number("x-amz-mp-object-size")?.is_some_and(|claimed| claimed != size_bytes) {
        return Code::InvalidRequest
            .fail(format!("The parts have {size_bytes} bytes, not x-amz-mp-object-size."));
    }
    let checksum = checksum(call, &description, &parts)?;
    description.etag = etag(&listed).ok_or(Fault::BadPart)?;
    description.checksum = checksum.as_ref().map(Checksum::to_stored);
    let mut response = answer(call, &description.etag, checksum.as_ref());
    write::announce_expiration(call, bucket, &description, size_bytes, &mut response);
    match bucket.complete((call.key, id), &parts, description, condition).await {
        Ok(stored) => write::announce_version(stored, &mut response),
        Err(Fault::NoUpload) => return repeat(call, bucket, id, etag(&listed)).await,
        Err(fault) => return Err(fault.into()),
    }
    Ok(response)
}
