//! Between headers and an object's description.

use super::lock;
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::acl::Acl;
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::reply::Reply;
use crate::rules::{Ownership, Rules};
use crate::{tags, text};
use http::{HeaderMap, HeaderName, HeaderValue};
use varve_bucket::{Bucket, Description, Object, Tag};
use varve_web::Response;

/// Names and values together.
const MAX_METADATA_BYTES: usize = 8 << 10;
const METADATA: &str = "x-amz-meta-";
/// Kept with an object, besides its type.
pub const KEPT_HEADERS: [&str; 5] =
    ["cache-control", "content-disposition", "content-encoding", "content-language", "expires"];
/// Kept likewise: `varve import` notes here which version of another server's object this is a copy of.
const SOURCE_ETAG: &str = "x-varve-source-etag";

pub fn header_tags(call: &Call) -> Result<Vec<Tag>> {
    call.headers.text("x-amz-tagging").map_or(Ok(Vec::new()), tags::from_header)
}

/// Checks that the caller may put an object with these tags, and with the ACL and the lock that the
/// headers ask for. Gives its description, but for what [`read_metadata`] and the data add.
pub fn admit(call: &Call, bucket: &Bucket, tags: Vec<Tag>) -> Result<Description> {
    let (retention, legal_hold) = lock::from_headers(call)?;
    let ask = |mut ask: Ask<'static>| {
        (ask.retention, ask.legal_hold) = (retention, legal_hold);
        let mut ask = ask.on(call.key, None);
        ask.tags = &tags;
        ask
    };
    let also = |action, effect| ask(Ask::new(action, effect, Holder::BucketOwner));
    call.require(bucket, ask(Ask::put("")))?;
    for (action, wanted) in
        [("PutObjectRetention", retention.is_some()), ("PutObjectLegalHold", legal_hold.is_some())]
    {
        if wanted {
            call.require(bucket, also(action, Effect::Writes))?;
            lock::require_enabled(bucket)?;
        }
    }
    if !tags.is_empty() {
        call.require_not_denied(bucket, also("PutObjectTagging", Effect::Writes))?;
    }
    let rules = Rules::of(bucket);
    let cedes = call.headers.text("x-amz-acl") == Some("bucket-owner-full-control");
    let keeps = rules.ownership == Ownership::Writer || (rules.ownership == Ownership::Preferred && !cedes);
    let owner = call.caller.tenant().filter(|_| keeps).unwrap_or(bucket.tenant());
    let mut stored_acl = Vec::new();
    if let Some(acl) = Acl::from_headers(call.headers, call.map, owner, bucket.tenant())? {
        if !cedes {
            rules.admit(&acl)?;
        }
        stored_acl = acl.encode(owner);
        if !cedes && !stored_acl.is_empty() {
            call.require_not_denied(bucket, also("PutObjectAcl", Effect::Governs))?;
        }
    }
    Ok(Description {
        owner: owner.into(),
        acl: stored_acl,
        tags,
        retention,
        legal_hold,
        ..Description::default()
    })
}

pub fn read_metadata(headers: &HeaderMap, description: &mut Description) -> Result<()> {
    let mut metadata_bytes = 0;
    for (name, value) in headers {
        let (name, mut value) = (name.as_str(), value.as_bytes());
        let unframed;
        let (map, name) = match name.strip_prefix(METADATA) {
            Some(name) => {
                metadata_bytes += name.len() + value.len();
                (&mut description.metadata, name)
            }
            None if name == "content-type" => {
                description.content_type = value.into();
                continue;
            }
            None if name == "content-encoding" => {
                let codings = value.split(|&byte| byte == b',');
                let kept: Vec<_> =
                    codings.filter(|one| !one.trim_ascii().eq_ignore_ascii_case(b"aws-chunked")).collect();
                if kept.is_empty() {
                    continue;
                }
                unframed = kept.join(&b',');
                value = unframed.trim_ascii();
                (&mut description.headers, name)
            }
            None if KEPT_HEADERS.contains(&name) || name == SOURCE_ETAG => (&mut description.headers, name),
            None => continue,
        };
        map.entry(name.into())
            .and_modify(|list| list.extend([b",", value].concat()))
            .or_insert_with(|| value.into());
    }
    if metadata_bytes > MAX_METADATA_BYTES {
        return Code::MetadataTooLarge.fail(format!("Metadata may take at most {MAX_METADATA_BYTES} bytes."));
    }
    Ok(())
}

pub fn write_metadata(description: &Description, response: &mut Response) {
    let content_type = &description.content_type;
    response.set(
        "content-type",
        if content_type.is_empty() { b"binary/octet-stream" } else { &content_type[..] },
    );
    for name in KEPT_HEADERS.into_iter().chain([SOURCE_ETAG]) {
        if let Some(value) = description.headers.get(name) {
            response.set(name, &value[..]);
        }
    }
    // Swift allows names that no header can have.
    let mut missing = 0;
    for (name, value) in &description.metadata {
        match (HeaderName::try_from([METADATA, name].concat()), HeaderValue::from_bytes(value)) {
            (Ok(name), Ok(value)) => _ = response.headers_mut().insert(name, value),
            _ => missing += 1,
        }
    }
    if missing > 0 {
        response.set("x-amz-missing-meta", missing.to_string());
    }
}

/// Says when a lifecycle rule will delete a current version.
pub fn write_expiration(call: &Call, bucket: &Bucket, object: &Object, response: &mut Response) {
    let day = call.s3.config.lifecycle_day;
    let due = bucket
        .settings()
        .lifecycle
        .iter()
        .filter_map(|rule| Some((rule.expiry_ms(call.key, object, day)?, &rule.id)));
    if let Some((due_ms, id)) = due.min() {
        let (date, id) = (text::http_time(due_ms), text::encode_component(id));
        response.set("x-amz-expiration", format!("expiry-date=\"{date}\", rule-id=\"{id}\""));
    }
}
