//! Server-side encryption with `AES256`. That is the tenant's encryption, which covers all its data.
//!
//! Invariant: a request for it is refused unless the bucket's tenant is encrypted.

use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::cipher;
use crate::error::{Code, Result, unsupported};
use crate::headers::Headers;
use crate::xml::{Element, Xml, malformed};
use crate::{body, reply};
use http::{HeaderMap, Method};
use varve_bucket::Bucket;
use varve_web::{RequestBody, Response};

const HEADER: &str = "x-amz-server-side-encryption";
const ALGORITHM: &str = "AES256";
const ROOT: &str = "ServerSideEncryptionConfiguration";

fn is_on(call: &Call, bucket: &Bucket) -> bool {
    call.map.tenant(bucket.tenant()).is_some_and(|tenant| tenant.encrypt)
}

fn require(call: &Call, bucket: &Bucket, algorithm: &str) -> Result<()> {
    match algorithm {
        ALGORITHM if is_on(call, bucket) => Ok(()),
        ALGORITHM => Code::InvalidRequest.fail(
            "The bucket's tenant is not encrypted. An administrator can run: varve tenant set NAME --encrypt",
        ),
        _ => Err(unsupported("Server-side encryption other than AES256")),
    }
}

/// `headers` are the request's, or a form's fields.
pub fn check(call: &Call, bucket: &Bucket, headers: &HeaderMap) -> Result<()> {
    match headers.get(HEADER) {
        None => Ok(()),
        Some(_) if !matches!(*call.method, Method::PUT | Method::POST) => {
            Code::InvalidArgument.fail("Only a write can ask for server-side encryption.")
        }
        Some(_) => require(call, bucket, headers.text(HEADER).unwrap_or("")),
    }
}

/// For the answer about an object.
pub fn mark(call: &Call, bucket: &Bucket, mut response: Response) -> Response {
    if is_on(call, bucket)
        && *call.method != Method::DELETE
        && !response.headers().contains_key(cipher::OWN[0])
    {
        response.headers_mut().insert(HEADER, http::HeaderValue::from_static(ALGORITHM));
    }
    response
}

/// The bucket's default, which only says what its tenant does.
pub async fn configuration(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    if *call.method == Method::GET {
        call.require(bucket, Ask::new("GetEncryptionConfiguration", Effect::Reads, Holder::BucketOwner))?;
        if !is_on(call, bucket) {
            return Code::ServerSideEncryptionConfigurationNotFoundError
                .fail("The bucket's tenant is not encrypted.");
        }
        let mut xml = Xml::new(ROOT);
        xml.open("Rule").open("ApplyServerSideEncryptionByDefault").text("SSEAlgorithm", ALGORITHM);
        return Ok(reply::xml(xml.finish()));
    }
    call.require(bucket, Ask::new("PutEncryptionConfiguration", Effect::Governs, Holder::BucketOwner))?;
    if *call.method == Method::DELETE {
        return Ok(reply::empty(204));
    }
    let document = body::document(call, body).await?;
    let root = Element::parse(&document, ROOT)?;
    root.child("Rule").ok_or_else(malformed)?;
    for rule in root.only(&["Rule"])?.all("Rule") {
        let default = rule.only(&["ApplyServerSideEncryptionByDefault", "BucketKeyEnabled"])?;
        let default = default.child("ApplyServerSideEncryptionByDefault").ok_or_else(malformed)?;
        require(call, bucket, default.need("SSEAlgorithm")?)?;
        default.only(&["SSEAlgorithm"])?;
    }
    Ok(reply::empty(200))
}
