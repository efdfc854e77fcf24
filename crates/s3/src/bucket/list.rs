//! Listings of objects, versions and uploads.

use crate::Call;
use crate::access::Ask;
use crate::error::{Code, Result};
use crate::object::upload::write_checksum_kind;
use crate::reply;
use crate::rules::Rules;
use crate::target::parse_version;
use crate::text::{self, encode_path};
use crate::xml::Xml;
use std::borrow::Cow;
use varve_bucket::{Bucket, Entry, Listing, Object, Query, Scope, UploadId};
use varve_web::Response;

const MAX_PAGE_ENTRIES: u64 = 1000;

/// The answer to a listing, as it is written.
struct Page {
    xml: Xml,
    encodes: bool,
}

/// The names that differ between listings: the root, the bucket, and the limit as a parameter and
/// as an element.
type Names = [&'static str; 4];

impl Page {
    /// Lists, and writes what all listings have.
    async fn start(
        call: &Call<'_>,
        bucket: &Bucket,
        names: Names,
        scope: Scope,
        after: &str,
    ) -> Result<(Self, Listing)> {
        let [root, bucket_element, limit_parameter, limit_element] = names;
        let encoding = call.query.get("encoding-type");
        if encoding.is_some_and(|name| name != "url") {
            return Code::InvalidArgument.fail("encoding-type must be url.");
        }
        let limit = call.query.number(limit_parameter)?.unwrap_or(MAX_PAGE_ENTRIES);
        let [prefix, delimiter] = ["prefix", "delimiter"].map(|name| call.query.get(name).unwrap_or(""));
        let query = Query {
            scope,
            prefix: prefix.into(),
            delimiter: delimiter.into(),
            after: after.into(),
            limit: limit.min(MAX_PAGE_ENTRIES) as usize,
            ..Query::default()
        };
        let listing = if limit == 0 { Listing::default() } else { bucket.list(query).await? };
        let mut page = Self { xml: Xml::new(root), encodes: encoding.is_some() };
        page.xml.text(bucket_element, call.bucket_name);
        page.name("Prefix", prefix).number(limit_element, limit).maybe("EncodingType", encoding);
        if !delimiter.is_empty() {
            page.name("Delimiter", delimiter);
        }
        page.xml.flag("IsTruncated", listing.is_truncated);
        Ok((page, listing))
    }

    fn name(&mut self, element: &'static str, name: &str) -> &mut Xml {
        self.xml.text(element, &if self.encodes { encode_path(name).into() } else { Cow::from(name) })
    }

    fn content(&mut self, object: &Object) {
        let (size_bytes, etag) = (object.as_segment().0, &object.description.etag);
        self.xml.etag(etag).number("Size", size_bytes).text("StorageClass", "STANDARD");
        write_checksum_kind(&mut self.xml, &object.description);
    }

    fn finish(mut self, listing: &Listing) -> Response {
        for entry in &listing.entries {
            if let Entry::Prefix(prefix) = entry {
                self.xml.open("CommonPrefixes");
                self.name("Prefix", prefix).close();
            }
        }
        reply::xml(self.xml.finish())
    }
}

fn objects_of(listing: &Listing) -> impl Iterator<Item = (&str, &Object, bool)> {
    listing.entries.iter().filter_map(|entry| match entry {
        Entry::Object { name, object, is_latest } => Some((name.as_str(), &**object, *is_latest)),
        Entry::Prefix(_) => None,
    })
}

/// What the next page starts after.
fn resume(listing: &Listing) -> Option<&Entry> {
    listing.entries.last().filter(|_| listing.is_truncated)
}

pub async fn objects(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    call.require(bucket, Ask::list("ListBucket"))?;
    let is_second = match call.query.get("list-type") {
        None | Some("1") => false,
        Some("2") => true,
        _ => return Code::InvalidArgument.fail("list-type must be 2."),
    };
    let token = call.query.get("continuation-token").filter(|_| is_second);
    let start = call.query.get(if is_second { "start-after" } else { "marker" });
    let after = match token.filter(|token| !token.is_empty()) {
        Some(token) => text::from_base64(token).and_then(|name| String::from_utf8(name).ok()),
        None => Some(start.unwrap_or("").into()),
    };
    let Some(after) = after else {
        return Code::InvalidArgument.fail("The continuation token is not one of ours.");
    };
    let names = ["ListBucketResult", "Name", "max-keys", "MaxKeys"];
    let (mut page, listing) = Page::start(call, bucket, names, Scope::Objects, &after).await?;
    let next = resume(&listing).map(Entry::name);
    if is_second {
        page.xml.number("KeyCount", listing.entries.len() as u64).maybe("ContinuationToken", token);
        page.xml.maybe("NextContinuationToken", next.map(|name| text::base64(name.as_bytes())).as_deref());
        if let Some(start) = start {
            page.name("StartAfter", start);
        }
    } else {
        page.name("Marker", &after);
        if let Some(next) = next {
            page.name("NextMarker", next);
        }
    }
    let (rules, with_owner) = (
        Rules::of(bucket),
        !is_second || call.query.get("fetch-owner").and_then(text::boolean) == Some(true),
    );
    for (name, object, _) in objects_of(&listing) {
        page.xml.open("Contents");
        page.name("Key", name).time("LastModified", object.modified_ms);
        page.content(object);
        if with_owner {
            page.xml.account("Owner", rules.owner(bucket, &object.description));
        }
        page.xml.close();
    }
    Ok(page.finish(&listing))
}

pub async fn versions(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    call.require(bucket, Ask::list("ListBucketVersions"))?;
    let [key, version] = ["key-marker", "version-id-marker"].map(|name| call.query.get(name).unwrap_or(""));
    if key.is_empty() && !version.is_empty() {
        return Code::InvalidArgument.fail("A version-id-marker needs a key-marker.");
    }
    let after = (!version.is_empty()).then(|| parse_version(version)).transpose()?;
    let names = ["ListVersionsResult", "Name", "max-keys", "MaxKeys"];
    let (mut page, listing) = Page::start(call, bucket, names, Scope::Versions { after }, key).await?;
    page.name("KeyMarker", key).text("VersionIdMarker", version);
    if let Some(last) = resume(&listing) {
        page.name("NextKeyMarker", last.name());
        if let Entry::Object { object, .. } = last {
            page.xml.text("NextVersionIdMarker", &object.version().to_string());
        }
    }
    let rules = Rules::of(bucket);
    for (name, object, is_latest) in objects_of(&listing) {
        page.xml.open(if object.is_marker { "DeleteMarker" } else { "Version" });
        page.name("Key", name).text("VersionId", &object.version().to_string());
        page.xml.flag("IsLatest", is_latest).time("LastModified", object.modified_ms);
        if !object.is_marker {
            page.content(object);
        }
        page.xml.account("Owner", rules.owner(bucket, &object.description)).close();
    }
    Ok(page.finish(&listing))
}

pub async fn uploads(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    call.require(bucket, Ask::list("ListBucketMultipartUploads"))?;
    let [key, id] = ["key-marker", "upload-id-marker"].map(|name| call.query.get(name).unwrap_or(""));
    let bad = || Code::InvalidArgument.because("upload-id-marker is not an upload's ID.");
    let after =
        (!key.is_empty() && !id.is_empty()).then(|| UploadId::parse(id).ok_or_else(bad)).transpose()?;
    let names = ["ListMultipartUploadsResult", "Bucket", "max-uploads", "MaxUploads"];
    let (mut page, listing) = Page::start(call, bucket, names, Scope::Uploads { after }, key).await?;
    page.name("KeyMarker", key).text("UploadIdMarker", id);
    if let Some(last) = resume(&listing) {
        page.name("NextKeyMarker", last.name());
        if let Entry::Object { object, .. } = last {
            page.xml.text("NextUploadIdMarker", &object.upload().to_string());
        }
    }
    let rules = Rules::of(bucket);
    for (name, upload, _) in objects_of(&listing) {
        let owner = rules.owner(bucket, &upload.description);
        page.xml.open("Upload");
        page.name("Key", name).text("UploadId", &upload.upload().to_string());
        page.xml.account("Initiator", owner).account("Owner", owner).text("StorageClass", "STANDARD");
        write_checksum_kind(page.xml.time("Initiated", upload.modified_ms), &upload.description);
        page.xml.close();
    }
    Ok(page.finish(&listing))
}
