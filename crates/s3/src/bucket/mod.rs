//! Operations on buckets as wholes.

mod lifecycle;
pub mod list;
pub mod settings;

use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::acl::Acl;
use crate::body;
use crate::error::{Code, Result, denied, unsupported};
use crate::headers::Headers;
use crate::reply::{self, Reply};
use crate::rules::{self, Ownership};
use crate::xml::{Element, Xml};
use varve_bucket::{Bucket, Fault, Settings, Versioning};
use varve_web::{RequestBody, Response};

const MAX_PAGE_BUCKETS: u64 = 10_000;
/// Its buckets have an empty location, and their owners may create them again.
const FIRST_REGION: &str = "us-east-1";

pub async fn list_all(call: &Call<'_>) -> Result<Response> {
    let (key, region) = (call.caller.key.ok_or_else(denied)?, &call.s3.config.region);
    let limit = call.query.number("max-buckets")?;
    if limit.is_some_and(|limit| !(1..=MAX_PAGE_BUCKETS).contains(&limit)) {
        return Code::InvalidArgument.fail(format!("max-buckets must be from 1 to {MAX_PAGE_BUCKETS}."));
    }
    let (prefix, after) = (call.query.get("prefix"), call.query.get("continuation-token").unwrap_or(""));
    let in_region = call.query.get("bucket-region").is_none_or(|wanted| wanted == region);
    let mut buckets = call.s3.buckets.list(&key.tenant).await?;
    buckets.retain(|bucket| {
        let name = bucket.name.as_str();
        in_region && name > after && name.starts_with(prefix.unwrap_or("")) && key.reaches(name, false)
    });
    let page = &buckets[..buckets.len().min(limit.map_or(usize::MAX, |limit| limit as usize))];
    let mut xml = Xml::new("ListAllMyBucketsResult");
    xml.account("Owner", &key.tenant).open("Buckets");
    for bucket in page {
        xml.open("Bucket").text("Name", &bucket.name).time("CreationDate", bucket.created_unix * 1000);
        xml.text("BucketRegion", region).close();
    }
    let next = page.last().filter(|_| page.len() < buckets.len());
    xml.close().maybe("ContinuationToken", next.map(|bucket| bucket.name.as_str())).maybe("Prefix", prefix);
    Ok(reply::xml(xml.finish()))
}

fn first_settings(call: &Call, tenant: &str, document: &[u8]) -> Result<Settings> {
    let mut settings = Settings::default();
    if !document.is_empty() {
        for item in &Element::parse(document, "CreateBucketConfiguration")?.children {
            let region = &call.s3.config.region;
            if item.name != "LocationConstraint" {
                return Err(unsupported(&format!("{} in a new bucket's configuration", item.name)));
            } else if !item.text.is_empty() && item.text != *region {
                return Code::IllegalLocationConstraintException
                    .fail(format!("The only region is {region}."));
            }
        }
    }
    let acl = Acl::from_headers(call.headers, call.map, tenant, tenant)?
        .map_or(Vec::new(), |acl| acl.encode(tenant));
    if let Some(name) = call.headers.text("x-amz-object-ownership") {
        let Some(ownership) = Ownership::parse(name.as_bytes()) else {
            return Code::InvalidArgument.fail(format!("{name} is not a kind of object ownership."));
        };
        if ownership == Ownership::Enforced && !acl.is_empty() {
            return Err(settings::acl_in_the_way());
        }
        settings.documents.insert(rules::OWNERSHIP.into(), name.into());
    }
    settings.documents.extend((!acl.is_empty()).then(|| (rules::ACL.into(), acl)));
    if call.headers.flag("x-amz-bucket-object-lock-enabled")? {
        settings.object_lock = true;
        settings.set_versioning(Versioning::Enabled);
    }
    Ok(settings)
}

pub async fn create(call: &Call<'_>, body: RequestBody) -> Result<Response> {
    let name = call.bucket_name;
    let key = call.caller.key.filter(|key| key.reaches(name, true)).ok_or_else(denied)?;
    varve_bucket::check_s3_name(name).map_err(|error| Code::InvalidBucketName.because(error.message))?;
    let settings = first_settings(call, &key.tenant, &body::document(call, body).await?)?;
    let is_plain = settings == Settings::default();
    if call.is_narrowed() && !is_plain {
        return Err(denied());
    }
    match call.s3.buckets.create(name, &key.tenant, settings).await {
        Err(Fault::NameTaken) => match call.s3.buckets.get(name).await {
            Ok(bucket) if bucket.tenant() == key.tenant => {
                let is_private = !bucket.settings().documents.contains_key(rules::ACL);
                if !(is_plain && is_private && call.s3.config.region == FIRST_REGION) {
                    return Code::BucketAlreadyOwnedByYou.fail("The bucket exists, and is yours.");
                }
            }
            Err(Fault::Storage(error)) => return Err(error.into()),
            _ => return Err(Fault::NameTaken.into()),
        },
        outcome => outcome?,
    }
    let mut response = reply::empty(200);
    response.set("location", format!("/{name}"));
    Ok(response)
}

pub fn head(call: &Call, bucket: &Bucket) -> Result<Response> {
    call.require(bucket, Ask::list("ListBucket"))?;
    let mut response = reply::empty(200);
    response.set("x-amz-bucket-region", &*call.s3.config.region);
    Ok(response)
}

pub async fn delete(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    call.require(bucket, Ask::new("DeleteBucket", Effect::Governs, Holder::BucketOwner))?;
    bucket.remove().await?;
    Ok(reply::empty(204))
}
