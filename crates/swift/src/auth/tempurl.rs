//! Temporary URLs: one method on one object or prefix, signed with a key in the account's or the
//! container's metadata.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::StatusCode;
use http::request::Parts;
use ipnet::IpNet;
use ring::hmac;
use subtle::ConstantTimeEq;
use varve_bucket::{Buckets, Fault};
use varve_web::conditions::format_date;
use varve_web::{Connection, Response};

use crate::container;
use crate::metadata::SECRETS;
use crate::reply::{Refusal, Reply, Result, bad, refuse};
use crate::target::{ACCOUNTS, Query, Target};
use crate::text::{hex, parse_time, quote};

pub struct Link {
    pub account: String,
    /// Set if it was signed with this container's key, which does not open segments elsewhere.
    pub container: Option<String>,
    expires_unix: u64,
}

fn invalid() -> Refusal {
    refuse(StatusCode::UNAUTHORIZED, "The temporary URL is not valid, or has expired.")
}

pub async fn verify(buckets: &Buckets, head: &Parts, target: &Target, query: &Query) -> Result<Link> {
    let (Some(container), Some(object)) = (&target.container, &target.object) else { return Err(invalid()) };
    let (algorithm, signature) = query.get("temp_url_sig").and_then(parse_signature).ok_or_else(invalid)?;
    let expires_unix =
        query.get("temp_url_expires").and_then(|text| text.parse().ok().or_else(|| parse_time(text)));
    let expires_unix = expires_unix.filter(|at| buckets.now_ms() / 1000 < *at).ok_or_else(invalid)?;
    let account = &target.account;
    let path = match query.get("temp_url_prefix") {
        None => format!("{ACCOUNTS}{account}/{container}/{object}"),
        Some(prefix) if object.starts_with(prefix) => {
            format!("prefix:{ACCOUNTS}{account}/{container}/{prefix}")
        }
        Some(_) => return Err(invalid()),
    };
    let peer = head.extensions.get::<Connection>().map(|connection| connection.peer.ip());
    let network = match query.get("temp_url_ip_range") {
        None | Some("") => String::new(),
        Some(range) if peer.is_some_and(|peer| is_within(peer, range)) => format!("ip={range}\n"),
        Some(_) => return Err(invalid()),
    };
    let methods: &[&str] = match head.method.as_str() {
        "HEAD" => &["HEAD", "GET", "POST", "PUT"],
        method @ ("GET" | "PUT" | "POST" | "DELETE") => &[method],
        _ => return Err(invalid()),
    };
    let signs = |secret: &Vec<u8>| {
        let key = hmac::Key::new(algorithm, secret);
        methods.iter().any(|method| {
            let signed = hmac::sign(&key, format!("{network}{method}\n{expires_unix}\n{path}").as_bytes());
            hex(signed.as_ref()).as_bytes().ct_eq(signature.as_bytes()).into()
        })
    };
    let map = buckets.map();
    let of_account = SECRETS.iter().filter_map(|name| map.tenant(account)?.metadata.get(*name)).any(signs);
    if !of_account {
        let bucket = match buckets.get(container).await {
            Err(Fault::NoBucket) => return Err(invalid()),
            found => found?,
        };
        let metadata = container::metadata(bucket.settings());
        if bucket.tenant() != account || !SECRETS.iter().filter_map(|name| metadata.get(*name)).any(signs) {
            return Err(invalid());
        }
    }
    // Each of these would reach objects that the signature does not name.
    if ["x-object-manifest", "x-copy-from"].iter().any(|name| head.headers.contains_key(*name))
        || ["multipart-manifest", "bulk-delete"].iter().any(|name| query.has(name))
    {
        return Err(bad("A temporary URL does not serve for copies, manifests or bulk deletes."));
    }
    Ok(Link { account: account.clone(), container: (!of_account).then(|| container.clone()), expires_unix })
}

/// From hex, or `ALGORITHM:BASE64`, to hex.
pub fn parse_signature(text: &str) -> Option<(hmac::Algorithm, String)> {
    let (name, signature) = match text.split_once(':') {
        None => ("", text.to_ascii_lowercase()),
        Some((name, encoded)) => {
            // A plus that was not escaped has become a space.
            let encoded = encoded.trim_end_matches('=').replace(['+', ' '], "-").replace('/', "_");
            (name, hex(&URL_SAFE_NO_PAD.decode(encoded).ok()?))
        }
    };
    match (name, signature.len()) {
        ("" | "sha1", 40) => Some((hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, signature)),
        ("" | "sha256", 64) => Some((hmac::HMAC_SHA256, signature)),
        ("" | "sha512", 128) => Some((hmac::HMAC_SHA512, signature)),
        _ => None,
    }
}

fn is_within(peer: IpAddr, range: &str) -> bool {
    range.parse::<IpNet>().is_ok_and(|network| network.contains(&peer)) || range.parse() == Ok(peer)
}

impl Link {
    /// Makes a browser save the object under a fitting name, and keep it no longer than the URL lasts.
    pub fn present(&self, response: &mut Response, object: &str, query: &Query) {
        let named = |kind: &str, name: &str| {
            let quoted = quote(name);
            format!("{kind}; filename=\"{}\"; filename*=UTF-8''{quoted}", quoted.replace("%20", " "))
        };
        response.set("expires", format_date(self.expires_unix));
        let disposition = match (query.has("inline"), query.get("filename").filter(|name| !name.is_empty())) {
            (true, None) => "inline".to_owned(),
            (true, Some(name)) => named("inline", name),
            (false, Some(name)) => named("attachment", name),
            (false, None) if response.headers().contains_key("content-disposition") => return,
            (false, None) => {
                named("attachment", object.trim_end_matches('/').rsplit('/').next().unwrap_or(object))
            }
        };
        response.set("content-disposition", disposition);
    }
}
