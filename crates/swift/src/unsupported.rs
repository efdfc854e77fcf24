//! Swift's features that are not here. To ignore a request for one would change its meaning.

use http::request::Parts;
use http::{Method, StatusCode};

use crate::reply::{Result, refuse};
use crate::target::Query;
use crate::text::{header, is_true};

/// By the start of their names. An empty value, which turns the feature off, is harmless.
const HEADERS: [&str; 13] = [
    "x-account-access-control",
    "x-account-meta-quota-",
    "x-account-quota-",
    "x-container-meta-access-control-",
    "x-container-meta-quota-",
    "x-container-meta-web-",
    "x-container-sync-",
    "x-history-location",
    "x-if-delete-at",
    "x-object-meta-access-control-",
    "x-storage-policy",
    "x-symlink-target",
    "x-versions-location",
];
const SWITCHES: [&str; 2] = ["x-open-expired", "x-versions-enabled"];
const PARAMETERS: [&str; 5] = ["extract-archive", "part-number", "version-id", "version_marker", "versions"];
const READ_CONDITIONS: [&str; 3] = ["if-match", "if-modified-since", "if-unmodified-since"];

pub fn check(head: &Parts, query: &Query) -> Result<()> {
    match find(head, query) {
        Some(what) => Err(refuse(StatusCode::NOT_IMPLEMENTED, format!("Not supported: {what}."))),
        None => Ok(()),
    }
}

fn find<'a>(head: &'a Parts, query: &Query) -> Option<&'a str> {
    let headers = &head.headers;
    let copies = head.method == "COPY" || (head.method == Method::PUT && headers.contains_key("x-copy-from"));
    let is_form = header(headers, "content-type").is_some_and(|kind| kind.starts_with("multipart/form-data"));
    let is_signed = headers.contains_key("x-auth-token") || query.has("temp_url_sig");
    let unweighed = |name: &str| match name {
        _ if head.method.is_safe() || copies => false,
        "if-none-match" => head.method != Method::PUT,
        _ => READ_CONDITIONS.contains(&name),
    };
    let mut names = headers.iter().filter(|(_, value)| !value.is_empty()).map(|(name, _)| name.as_str());
    names
        .find(|name| HEADERS.iter().any(|start| name.starts_with(start)) || unweighed(name))
        .or_else(|| SWITCHES.into_iter().find(|name| is_true(header(headers, name))))
        .or_else(|| PARAMETERS.into_iter().find(|name| query.has(name)))
        .or_else(|| query.is_on("reverse").then_some("reverse"))
        .or_else(|| (head.method == Method::POST && is_form && !is_signed).then_some("form POST"))
        .or_else(|| headers.contains_key("access-control-request-method").then_some("CORS"))
}
