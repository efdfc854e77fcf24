//! TempAuth: a key's secret buys a token.
//!
//! A token is `AUTH_tk<access key>.<expiry>.<signature>`, signed with that secret. Nothing is stored:
//! every node can check it, and it ends when the secret does.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use ring::hmac;
use subtle::ConstantTimeEq;
use varve_bucket::Buckets;
use varve_cluster::{KeyRecord, Map};
use varve_web::{Connection, Response};

use crate::reply::{Answer, Reply, bad, refuse};
use crate::target::ACCOUNTS;
use crate::text::header;

pub const TOKEN_START: &str = "AUTH_tk";
const TOKEN_SECONDS: u64 = 86_400;

pub fn user(headers: &HeaderMap) -> Option<&str> {
    header(headers, "x-auth-user").or_else(|| header(headers, "x-storage-user"))
}

pub fn log_in(buckets: &Buckets, head: &Parts) -> Answer {
    if !matches!(head.method, Method::GET | Method::HEAD) {
        return Err(bad("A token is asked for with GET."));
    }
    let headers = &head.headers;
    let (map, now_unix) = (buckets.map(), buckets.now_ms() / 1000);
    let given =
        header(headers, "x-auth-key").or_else(|| header(headers, "x-storage-pass")).unwrap_or_default();
    let name = user(headers).and_then(|user| user.split_once(':'));
    let key = map.keys.iter().find(|key| name == Some((&key.tenant, &key.name)));
    let is_given = |secret: &str| secret.as_bytes().ct_eq(given.as_bytes()).into();
    let Some(key) = key.filter(|key| key.secrets(now_unix).any(is_given)) else {
        return Err(refuse(
            StatusCode::UNAUTHORIZED,
            "The user is TENANT:KEY, and its password the key's secret.",
        ));
    };
    let host = header(headers, "host").and_then(|host| host.parse::<http::uri::Authority>().ok());
    let host = host.ok_or_else(|| bad("The request needs a Host header."))?;
    // A false header misleads only the client that sent it.
    let secure = head.extensions.get::<Connection>().is_some_and(|connection| connection.secure)
        || header(headers, "x-forwarded-proto") == Some("https");
    let scheme = if secure { "https" } else { "http" };
    let token = issue(key, given, now_unix + TOKEN_SECONDS);
    Ok(Response::bare(StatusCode::OK)
        .with("x-storage-url", format!("{scheme}://{host}{ACCOUNTS}{}", key.tenant))
        .with("x-auth-token", &token)
        .with("x-storage-token", &token)
        .with("x-auth-token-expires", TOKEN_SECONDS.to_string())
        .with("cache-control", "no-store"))
}

pub fn issue(key: &KeyRecord, secret: &str, until_unix: u64) -> String {
    let claim = format!("{TOKEN_START}{}.{until_unix}", BASE64.encode(&key.access_key));
    // A key that is revoked and made again with the same secret does not revive its tokens.
    let signed = format!("{claim}\n{}:{}\n{}", key.tenant, key.name, key.created_unix);
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), signed.as_bytes());
    format!("{claim}.{}", BASE64.encode(signature))
}

pub fn verify<'a>(map: &'a Map, token: &str, now_unix: u64) -> Option<&'a KeyRecord> {
    let mut parts = token.strip_prefix(TOKEN_START)?.split('.');
    let key = map.key(str::from_utf8(&BASE64.decode(parts.next()?).ok()?).ok()?)?;
    let until_unix = parts.next()?.parse().ok().filter(|until_unix| now_unix < *until_unix)?;
    let signs = |secret| issue(key, secret, until_unix).as_bytes().ct_eq(token.as_bytes()).into();
    key.secrets(now_unix).any(signs).then_some(key)
}
