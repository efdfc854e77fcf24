//! CopyObject, and the source of UploadPartCopy. The data passes through the gateway.

use super::describe;
use super::read::Plain;
use super::write::{self, Sink, Written};
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::body::Sums;
use crate::checksum::Algorithm;
use crate::cipher::{self, CustomerKey};
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::reply::Reply;
use crate::target::{Query, check_key};
use crate::text::{decode_path, number};
use crate::xml::Xml;
use std::ops::Range;
use varve_bucket::{Bucket, Fault, MAX_PUT_BYTES, Opened, UploadId, VersionId};
use varve_web::Response;
use varve_web::conditions::{Conditions, Verdict};

pub const SOURCE: &str = "x-amz-copy-source";
const RANGE: &str = "x-amz-copy-source-range";

pub struct Source {
    bucket: Bucket,
    bucket_name: String,
    name: String,
    version: Option<VersionId>,
    opened: Opened,
    key: Option<CustomerKey>,
}

impl Source {
    pub async fn open(call: &Call<'_>) -> Result<Self> {
        let bad =
            || Code::InvalidArgument.because("x-amz-copy-source must be BUCKET/KEY, encoded as in a URL.");
        let header = call.headers.text(SOURCE).ok_or_else(bad)?;
        let (path, query) =
            header.find("?versionId=").map_or((header, ""), |at| (&header[..at], &header[at + 1..]));
        let (path, version) =
            (decode_path(path).ok_or_else(bad)?, Query::parse(query).ok_or_else(bad)?.version()?);
        let split = path.strip_prefix('/').unwrap_or(&path).split_once('/');
        let (bucket_name, name) = split.filter(|(_, name)| !name.is_empty()).ok_or_else(bad)?;
        check_key(name)?;
        let bucket = crate::route::open(call, bucket_name, "x-amz-source-expected-bucket-owner").await?;
        let opened =
            super::open(call, &bucket, Ask::get(name, version)).await.map_err(|error| match error.code {
                Code::MethodNotAllowed => {
                    Code::InvalidRequest.because("The source of a copy cannot be a delete marker.")
                }
                code => code.because(error.message),
            })?;
        let description = &opened.object.description;
        let key = CustomerKey::for_object(call, cipher::SOURCE, description, Code::AccessDenied)?;
        let value = |name| call.headers.text(name).map(str::as_bytes);
        let conditions = Conditions {
            if_match: value("x-amz-copy-source-if-match"),
            if_none_match: value("x-amz-copy-source-if-none-match"),
            if_modified_since: value("x-amz-copy-source-if-modified-since"),
            if_unmodified_since: value("x-amz-copy-source-if-unmodified-since"),
        };
        if conditions.check(&description.etag, opened.object.modified_ms / 1000) != Verdict::Proceed {
            return Err(Fault::Precondition.into());
        }
        Ok(Self { bucket, bucket_name: bucket_name.into(), name: name.into(), version, opened, key })
    }

    fn range(&self, call: &Call) -> Result<Range<u64>> {
        let size_bytes = self.opened.object.size_bytes;
        let Some(header) = call.headers.text(RANGE) else { return Ok(0..size_bytes) };
        let ends = header.strip_prefix("bytes=").and_then(|ends| ends.split_once('-'));
        match ends
            .and_then(|(first, last)| number(first).zip(number(last)))
            .filter(|(first, last)| first <= last)
        {
            Some((first, last)) if last < size_bytes => Ok(first..last + 1),
            Some(_) => Code::InvalidRange.fail(format!("The source has only {size_bytes} bytes.")),
            None => Code::InvalidArgument.fail(format!("{RANGE} must be bytes=FIRST-LAST.")),
        }
    }

    pub async fn pour(
        &self,
        call: &Call<'_>,
        bucket: &Bucket,
        upload: Option<UploadId>,
        sums: Sums,
        key: Option<CustomerKey>,
    ) -> Result<Written> {
        let range = self.range(call)?;
        if range.end - range.start > MAX_PUT_BYTES {
            return Code::InvalidRequest.fail("One request copies at most 5 GiB. Copy more in parts.");
        }
        let mut sink =
            Sink::new(bucket, upload.map(|id| (call.key, id)), Some(range.end - range.start), sums, key)?;
        let mut plain = Plain::new(&self.opened, range, self.key.as_ref())?;
        while let Some(payload) = plain.next().await? {
            for data in payload {
                sink.write(&data).await?;
            }
        }
        sink.finish(None).await
    }

    /// Turns the answer to a put into that to a copy, which has the ETag and checksum in its body.
    pub fn answer(&self, root: &'static str, modified_ms: u64, mut response: Response) -> Response {
        let mut xml = Xml::new(root);
        xml.time("LastModified", modified_ms);
        let checksums = Algorithm::ALL.map(|algorithm| (algorithm.element(), algorithm.header()));
        for (element, header) in
            [("ETag", "etag"), ("ChecksumType", "x-amz-checksum-type")].into_iter().chain(checksums)
        {
            xml.maybe(element, response.headers().text(header));
            response.headers_mut().remove(header);
        }
        if self.version.is_some() || self.opened.object.version() != VersionId::Null {
            response.set("x-amz-copy-source-version-id", self.opened.object.version().to_string());
        }
        response.set("content-type", "application/xml");
        *response.body_mut() = xml.finish().into();
        response
    }
}

fn replaces(call: &Call, directive: &str) -> Result<bool> {
    match call.headers.text(directive) {
        None | Some("COPY") => Ok(false),
        Some("REPLACE") => Ok(true),
        _ => Code::InvalidArgument.fail(format!("{directive} must be COPY or REPLACE.")),
    }
}

pub async fn object(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    if call.headers.text(RANGE).is_some() {
        return Code::InvalidArgument.fail("Only a part can be copied from a range.");
    }
    let (new_metadata, new_tags) =
        (replaces(call, "x-amz-metadata-directive")?, replaces(call, "x-amz-tagging-directive")?);
    let (condition, key) = (write::condition(call)?, CustomerKey::from_headers(call, cipher::OWN)?);
    let source = Source::open(call).await?;
    let old = &source.opened.object.description;
    if !new_tags && !old.tags.is_empty() {
        let ask = Ask::new("GetObjectTagging", Effect::Reads, Holder::EitherOwner);
        call.require(&source.bucket, ask.on(&source.name, source.version).of(old))?;
    }
    let mut description = describe::admit(
        call,
        bucket,
        if new_tags { describe::header_tags(call)? } else { old.tags.clone() },
    )?;
    let chosen = call.headers.text("x-amz-checksum-algorithm");
    let changes = new_metadata || key.is_some() || source.key.is_some() || chosen.is_some();
    let is_itself =
        (&*source.bucket_name, &*source.name, source.version) == (call.bucket_name, call.key, None);
    if is_itself && !changes && call.headers.text("x-amz-storage-class").is_none() {
        return Code::InvalidRequest
            .fail("A copy of an object to itself must change its metadata, checksum or encryption.");
    }
    if new_metadata {
        describe::read_metadata(call.headers, &mut description)?;
    } else {
        description.content_type.clone_from(&old.content_type);
        (description.headers, description.metadata) = (old.headers.clone(), old.metadata.clone());
    }
    let mut sums = Sums::default();
    if let Some(name) = chosen.or(old.checksum.as_ref().map(|checksum| &*checksum.algorithm)) {
        sums.include(Algorithm::parse(name)?)?;
    }
    let written = source.pour(call, bucket, None, sums, key).await?;
    let (response, stored) = written.put(call, bucket, description, condition).await?;
    Ok(source.answer("CopyObjectResult", stored.modified_ms, response))
}
