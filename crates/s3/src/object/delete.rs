//! DeleteObject and DeleteObjects.

use super::{lock, write};
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::acl::Permission;
use crate::body::{self, MAX_LIST_BYTES, Sums};
use crate::error::{Code, Result, denied, unsupported};
use crate::headers::Headers;
use crate::reply::{self, Reply};
use crate::rules::Rules;
use crate::target::{check_key, parse_version};
use crate::text;
use crate::xml::{Element, Xml, malformed};
use futures_util::StreamExt;
use varve_bucket::{Bucket, Condition, Deleted, VersionId};
use varve_web::{RequestBody, Response};

const MAX_KEYS: usize = 1000;
/// Deletions of one batch that are under way together, and so can share a journal append.
const MAX_FLIGHTS: usize = 32;

fn ask(key: &str, version: Option<VersionId>) -> Ask<'_> {
    Ask::new("DeleteObject", Effect::Writes, Holder::BucketGrantee(Permission::Write)).on(key, version)
}

fn time(text: Option<&str>) -> Result<Option<u64>> {
    let read = |text| text::from_http_time(text).or_else(|| Some(text::from_iso_time(text)? / 1000));
    text.map(|text| read(text).ok_or_else(|| Code::InvalidArgument.because(format!("{text} is not a time."))))
        .transpose()
}

async fn delete(
    call: &Call<'_>,
    bucket: &Bucket,
    key: &str,
    version: Option<VersionId>,
    mut condition: Condition,
) -> Result<Deleted> {
    call.require(bucket, ask(key, version))?;
    condition.bypass_governance = lock::bypasses(call, bucket, key, version)?;
    Ok(bucket.delete(key, version, call.caller.tenant().unwrap_or(bucket.tenant()), condition).await?)
}

pub async fn one(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let condition = Condition {
        size_bytes: call.headers.number("x-amz-if-match-size")?,
        modified_unix: time(call.headers.text("x-amz-if-match-last-modified-time"))?,
        ..write::condition(call)?
    };
    if condition.if_none_match.is_some() {
        return Err(unsupported("If-None-Match in a deletion"));
    }
    let deleted = delete(call, bucket, call.key, call.query.version()?, condition).await?;
    let mut response = reply::empty(204);
    if let Some(version) = deleted.version {
        response.set("x-amz-version-id", version.to_string());
    }
    if deleted.is_marker {
        response.set("x-amz-delete-marker", "true");
    }
    Ok(response)
}

async fn delete_listed(call: &Call<'_>, bucket: &Bucket, item: &Element<'_>) -> Result<Deleted> {
    let key = item.need("Key")?;
    check_key(key)?;
    let condition = Condition {
        if_match: item.get("ETag").map(|etag| write::bare_etag(etag).into()),
        size_bytes: item.integer("Size")?.map(|size| size as u64),
        modified_unix: time(item.get("LastModifiedTime"))?,
        ..Condition::default()
    };
    let version = item.get("VersionId").filter(|text| !text.is_empty()).map(parse_version).transpose();
    delete(call, bucket, key, version.map_err(|error| Code::NoSuchVersion.because(error.message))?, condition)
        .await
}

pub async fn many(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    // Without a policy the answer is the same for all keys, and a stranger's list need not be read.
    if Rules::of(bucket).policy.is_none() && !call.may(bucket, ask("", None)) {
        return Err(denied());
    }
    let document = body::collect(call, body, Sums::from_headers(call.headers)?, MAX_LIST_BYTES).await?;
    let root = Element::parse(&document, "Delete")?;
    let quiet = root.only(&["Object", "Quiet"])?.flag("Quiet")? == Some(true);
    let items: Vec<_> = root.all("Object").collect();
    if !(1..=MAX_KEYS).contains(&items.len()) {
        return Err(malformed());
    }
    for item in &items {
        item.only(&["Key", "VersionId", "ETag", "Size", "LastModifiedTime"])?.need("Key")?;
    }
    let deletions = items.iter().map(|item| delete_listed(call, bucket, item));
    let outcomes: Vec<_> = futures_util::stream::iter(deletions).buffered(MAX_FLIGHTS).collect().await;
    let mut xml = Xml::new("DeleteResult");
    for (item, outcome) in items.iter().zip(outcomes).filter(|(_, outcome)| !quiet || outcome.is_err()) {
        xml.open(if outcome.is_ok() { "Deleted" } else { "Error" });
        xml.maybe("Key", item.get("Key")).maybe("VersionId", item.get("VersionId"));
        match outcome {
            Ok(Deleted { is_marker: true, version: Some(version), .. }) => {
                xml.flag("DeleteMarker", true).text("DeleteMarkerVersionId", &version.to_string());
            }
            Ok(_) => {}
            Err(error) => _ = xml.text("Code", &format!("{:?}", error.code)).text("Message", &error.message),
        }
        xml.close();
    }
    Ok(reply::xml(xml.finish()))
}
