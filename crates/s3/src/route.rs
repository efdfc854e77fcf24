//! Which operation a request is.

use crate::bucket::{self, list, settings};
use crate::error::{Code, Result, denied, unsupported};
use crate::headers::Headers;
use crate::object::{attributes, complete, copy, delete, lock, properties, read, upload, write};
use crate::{Call, at_rest};
use http::Method;
use varve_bucket::Bucket;
use varve_io::LocalFuture;
use varve_web::{RequestBody, Response};

/// Parameters that choose an operation.
const SUBRESOURCES: &str = "acl attributes cors delete encryption legal-hold lifecycle location object-lock ownershipControls \
    policy policyStatus publicAccessBlock retention tagging uploadId uploads versioning versions";
const UNSUPPORTED: &str = "abac accelerate analytics annotation intelligent-tiering inventory logging \
    metadataConfiguration metadataTable metrics notification renameObject replication requestPayment restore select \
    select-type session torrent website";
const LISTING: &str = "bucket-region continuation-token delimiter encoding-type fetch-owner key-marker list-type \
    marker max-buckets max-keys max-parts max-uploads part-number-marker prefix start-after upload-id-marker \
    version-id-marker";

fn among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

/// Whether Signature Version 2 covers it.
pub fn is_signed_parameter(name: &str) -> bool {
    matches!(name, "partNumber" | "versionId")
        || name.starts_with("response-")
        || among(SUBRESOURCES, name)
        || among(UNSUPPORTED, name)
}

/// The parameter that chooses the operation, or an empty string.
fn subresource<'a>(call: &Call<'a>) -> Result<&'a str> {
    let (mut chosen, reads) = ("", matches!(*call.method, Method::GET | Method::HEAD));
    for (name, _) in &call.query.0 {
        let harmless = match &**name {
            "partNumber" | "versionId" | "AWSAccessKeyId" | "Expires" | "Signature" => true,
            // Presigners of Version 2 repeat these headers in the query.
            "content-type" | "content-md5" => true,
            _ if name.starts_with("x-") || name.starts_with("X-") => true,
            _ if among(SUBRESOURCES, name) => std::mem::replace(&mut chosen, name).is_empty(),
            // Links to objects carry all sorts, to get past caches or to be counted.
            _ => reads && if call.key.is_empty() { among(LISTING, name) } else { !among(UNSUPPORTED, name) },
        };
        if !harmless {
            return Err(unsupported(&format!("The parameter {name} in this request")));
        }
    }
    Ok(chosen)
}

fn not_allowed<T>() -> Result<T> {
    Code::MethodNotAllowed.fail("The method is not allowed against this resource.")
}

/// The bucket, if the header `expectation` names no other owner.
pub async fn open(call: &Call<'_>, name: &str, expectation: &str) -> Result<Bucket> {
    let bucket = call.s3.buckets.get(name).await?;
    // A snapshot keeps objects and grants that have since been withdrawn, so only its tenant reads it.
    let is_withheld = name.contains('@') && call.caller.tenant() != Some(bucket.tenant());
    if is_withheld || call.headers.text(expectation).is_some_and(|owner| owner != bucket.tenant()) {
        return Err(denied());
    }
    Ok(bucket)
}

pub async fn dispatch(call: &Call<'_>, body: RequestBody) -> Result<Response> {
    let (method, subresource) = (call.method.as_str(), subresource(call)?);
    match (method, subresource) {
        ("GET", "") if call.bucket_name.is_empty() => return Box::pin(bucket::list_all(call)).await,
        _ if call.bucket_name.is_empty() => return not_allowed(),
        ("PUT", "") if call.key.is_empty() => return Box::pin(bucket::create(call, body)).await,
        _ => {}
    }
    let bucket = &open(call, call.bucket_name, "x-amz-expected-bucket-owner").await?;
    at_rest::check(call, bucket, call.headers)?;
    // Only the commonest operations are held inline, so that their futures stay small.
    let outcome = match (method, subresource) {
        ("POST", "") if call.key.is_empty() => Box::pin(crate::form::post(call, bucket, body)).await,
        _ if call.key.is_empty() => return on_bucket(call, bucket, subresource, body)?.await,
        ("GET" | "HEAD", "") => read::get(call, bucket).await,
        ("PUT" | "DELETE", "") if call.query.has("partNumber") => {
            Code::InvalidArgument.fail("A part needs an uploadId.")
        }
        ("PUT", "") if call.query.has("versionId") => {
            Code::InvalidArgument.fail("A put cannot choose its version.")
        }
        ("PUT", "") if call.headers.text(copy::SOURCE).is_none() => write::put(call, bucket, body).await,
        _ => on_object(call, bucket, subresource, body)?.await,
    };
    outcome.map(|response| at_rest::mark(call, bucket, response))
}

type Operation<'a> = LocalFuture<'a, Result<Response>>;

fn on_bucket<'a>(
    call: &'a Call,
    bucket: &'a Bucket,
    subresource: &'a str,
    body: RequestBody,
) -> Result<Operation<'a>> {
    Ok(match (call.method.as_str(), subresource) {
        ("GET", "") => Box::pin(list::objects(call, bucket)),
        ("GET", "versions") => Box::pin(list::versions(call, bucket)),
        ("GET", "uploads") => Box::pin(list::uploads(call, bucket)),
        ("HEAD", "") => Box::pin(async { bucket::head(call, bucket) }),
        ("DELETE", "") => Box::pin(bucket::delete(call, bucket)),
        ("GET" | "PUT" | "DELETE", "encryption") => Box::pin(at_rest::configuration(call, bucket, body)),
        ("POST", "delete") => Box::pin(delete::many(call, bucket, body)),
        ("GET", _) => Box::pin(async { settings::get(call, bucket, subresource) }),
        ("PUT", _) => Box::pin(settings::put(call, bucket, subresource, body)),
        ("DELETE", _) => Box::pin(settings::delete(call, bucket, subresource)),
        _ => return not_allowed(),
    })
}

fn on_object<'a>(
    call: &'a Call,
    bucket: &'a Bucket,
    subresource: &str,
    body: RequestBody,
) -> Result<Operation<'a>> {
    Ok(match (call.method.as_str(), subresource) {
        ("PUT", "") => Box::pin(copy::object(call, bucket)),
        ("DELETE", "") => Box::pin(delete::one(call, bucket)),
        ("POST", "uploads") => Box::pin(upload::begin(call, bucket)),
        ("PUT", "uploadId") => Box::pin(upload::put_part(call, bucket, body)),
        ("GET", "uploadId") => Box::pin(upload::list_parts(call, bucket)),
        ("POST", "uploadId") => Box::pin(complete::complete(call, bucket, body)),
        ("DELETE", "uploadId") => Box::pin(upload::abort(call, bucket)),
        ("GET", "attributes") => Box::pin(attributes::get(call, bucket)),
        ("GET", "acl") => Box::pin(properties::get_acl(call, bucket)),
        ("PUT", "acl") => Box::pin(properties::put_acl(call, bucket, body)),
        ("GET", "tagging") => Box::pin(properties::get_tags(call, bucket)),
        ("PUT" | "DELETE", "tagging") => Box::pin(properties::set_tags(call, bucket, body)),
        ("GET", "retention") => Box::pin(lock::get_retention(call, bucket)),
        ("PUT", "retention") => Box::pin(lock::put_retention(call, bucket, body)),
        ("GET", "legal-hold") => Box::pin(lock::get_hold(call, bucket)),
        ("PUT", "legal-hold") => Box::pin(lock::put_hold(call, bucket, body)),
        _ => return not_allowed(),
    })
}
