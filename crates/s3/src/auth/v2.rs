//! Signature Version 2: in a header, a query or a form.

use super::{Caller, Verifier, expired, mismatch, undated};
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::route::is_signed_parameter;
use crate::target::Target;
use crate::text;
use http::{HeaderMap, Method};
use ring::hmac;
use varve_cluster::KeyRecord;

pub const SCHEME: &str = "AWS";

pub fn verify<'a>(
    verifier: &Verifier<'a>,
    method: &Method,
    target: &Target,
    headers: &HeaderMap,
) -> Result<Caller<'a>> {
    let mut caller = Caller { scheme: SCHEME, carrier: "REST-QUERY-STRING", ..Caller::default() };
    let (access_key, signature, date);
    if let Some(header) = headers.text("authorization") {
        let Some(pair) = header["AWS ".len()..].split_once(':') else {
            return Code::InvalidArgument.fail("The Authorization header must be AWS KEY:SIGNATURE.");
        };
        (access_key, signature) = pair;
        let (amz_date, plain_date) = (headers.text("x-amz-date"), headers.text("date"));
        let signed_unix = amz_date.or(plain_date).and_then(text::from_http_time).ok_or_else(undated)?;
        verifier.check_skew(signed_unix)?;
        date = plain_date.filter(|_| amz_date.is_none()).unwrap_or("");
        (caller.carrier, caller.signed_unix) = ("REST-HEADER", Some(signed_unix));
    } else {
        let field = |name| {
            target
                .query
                .get(name)
                .ok_or_else(|| Code::AccessDenied.because(format!("The query lacks {name}.")))
        };
        (access_key, signature, date) = (field("AWSAccessKeyId")?, field("Signature")?, field("Expires")?);
        if text::number(date).is_none_or(|expires| verifier.now_unix > expires) {
            return expired();
        }
    }
    let attempt =
        |slash| check(verifier, access_key, &text_to_sign(method, date, headers, target, slash), signature);
    // Clients disagree on whether a bucket's own path ends in a slash.
    caller.key = Some(attempt("").or_else(|error| {
        if target.key().is_empty() && !target.path.ends_with('/') { attempt("/") } else { Err(error) }
    })?);
    Ok(caller)
}

pub fn check<'a>(
    verifier: &Verifier<'a>,
    access_key: &str,
    signed: &[u8],
    signature: &str,
) -> Result<&'a KeyRecord> {
    let key = verifier.key(access_key)?;
    let Some(signature) = text::from_base64(signature) else { return mismatch() };
    let signs = |secret: &str| {
        hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes()),
            signed,
            &signature,
        )
        .is_ok()
    };
    if key.secrets(verifier.now_unix).any(signs) { Ok(key) } else { mismatch() }
}

fn text_to_sign(method: &Method, date: &str, headers: &HeaderMap, target: &Target, slash: &str) -> Vec<u8> {
    let header = |name| headers.text(name).unwrap_or("");
    let mut text =
        format!("{method}\n{}\n{}\n{date}\n", header("content-md5"), header("content-type")).into_bytes();
    let mut names: Vec<&str> =
        headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("x-amz-")).collect();
    names.sort_unstable();
    for name in names {
        let values: Vec<&[u8]> =
            headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii()).collect();
        text.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
    }
    let mut resource =
        target.hosted.map_or(String::new(), |bucket| format!("/{bucket}")) + target.path + slash;
    let mut signed: Vec<_> = target.query.0.iter().filter(|(name, _)| is_signed_parameter(name)).collect();
    signed.sort_by_key(|(name, _)| name);
    for (n, (name, value)) in signed.into_iter().enumerate() {
        resource.extend([
            if n == 0 { "?" } else { "&" },
            name,
            if value.is_empty() { "" } else { "=" },
            value,
        ]);
    }
    text.extend(resource.into_bytes());
    text
}
