//! Who sent a request.
//!
//! Invariant: a caller has a key only if the signature covers the method, the resource and every
//! `x-amz-` header. Otherwise the holder of a presigned URL could turn it to another purpose.

pub mod v2;
pub mod v4;

use crate::error::{Code, Result};
use crate::headers::{self, Headers};
use crate::target::Target;
use http::{HeaderMap, Method};
use varve_cluster::{KeyRecord, Map};

const MAX_SKEW_SECONDS: u64 = 15 * 60;

#[derive(Default)]
pub struct Caller<'a> {
    /// None for an anonymous request.
    pub key: Option<&'a KeyRecord>,
    /// As a policy's `s3:signatureversion` names it.
    pub scheme: &'static str,
    /// As a policy's `s3:authType` names it.
    pub carrier: &'static str,
    pub signed_unix: Option<u64>,
    /// Present if the body comes in signed chunks.
    pub chain: Option<v4::Chain>,
}

impl<'a> Caller<'a> {
    pub fn tenant(&self) -> Option<&'a str> {
        Some(&self.key?.tenant)
    }
}

pub struct Verifier<'a> {
    pub map: &'a Map,
    pub keys: &'a v4::SigningKeys,
    pub now_unix: u64,
}

impl<'a> Verifier<'a> {
    /// Also moves the query's `x-amz-` parameters into `headers`.
    pub fn request(&self, method: &Method, target: &Target, headers: &mut HeaderMap) -> Result<Caller<'a>> {
        let query = &target.query;
        let in_query =
            (query.has("X-Amz-Algorithm") || query.has("X-Amz-Signature"), query.has("AWSAccessKeyId"));
        let caller = match (headers.text("authorization"), in_query) {
            (None, (false, false)) => Caller::default(),
            (None, (true, false)) => {
                v4::verify(self, v4::Claim::from_query(query, headers)?, method, target, headers)?
            }
            (Some(header), (false, false)) if !header.starts_with("AWS ") => {
                v4::verify(self, v4::Claim::from_header(header, headers)?, method, target, headers)?
            }
            (None, (false, true)) | (Some(_), (false, false)) => {
                // Version 2 signs these parameters only as headers.
                headers::hoist(query, headers)?;
                return v2::verify(self, method, target, headers);
            }
            _ => return Code::InvalidArgument.fail("A request may carry only one signature."),
        };
        headers::hoist(query, headers)?;
        Ok(caller)
    }

    fn key(&self, access_key: &str) -> Result<&'a KeyRecord> {
        self.map
            .key(access_key)
            .ok_or_else(|| Code::InvalidAccessKeyId.because("No key has that access key ID."))
    }

    fn check_skew(&self, signed_unix: u64) -> Result<()> {
        if signed_unix.abs_diff(self.now_unix) > MAX_SKEW_SECONDS {
            return Code::RequestTimeTooSkewed
                .fail("The request's time is more than 15 minutes from the server's.");
        }
        Ok(())
    }
}

fn mismatch<T>() -> Result<T> {
    Code::SignatureDoesNotMatch
        .fail("The signature does not match. Check the secret key and the signing method.")
}

fn undated() -> crate::error::Error {
    Code::AccessDenied.because("A signed request needs a valid Date or x-amz-date header.")
}

fn expired<T>() -> Result<T> {
    Code::AccessDenied.fail("Request has expired")
}
