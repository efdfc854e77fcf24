//! From a request's headers to an object's description.

use varve_bucket::{Composed, Description};

use crate::access::{Call, Need};
use crate::metadata::{self, MAX_HEADER_BYTES};
use crate::reply::{Result, bad};
use crate::text::{is_true, unquote};

/// Kept with an object, and sent with it by both protocols.
const CONTENT_HEADERS: [&str; 5] =
    ["cache-control", "content-disposition", "content-encoding", "content-language", "expires"];
/// The largest time that Swift's ten digits hold.
const LAST_UNIX: u64 = 9_999_999_999;

/// Adds what the request says to what is there.
pub fn amend(call: &Call, name: &str, description: &mut Description) -> Result<()> {
    let headers = &call.head.headers;
    let value = |name: &str| match headers.get(name) {
        Some(value) if value.len() > MAX_HEADER_BYTES => Err(bad(format!("The header {name} is too long."))),
        value => Ok(value.map(|value| value.as_bytes().to_vec())),
    };
    if headers.contains_key("x-static-large-object")
        && !call.query.has("multipart-manifest")
        && call.head.method != "POST"
    {
        return Err(bad("X-Static-Large-Object is reserved. Use ?multipart-manifest=put."));
    }
    metadata::apply(&mut description.metadata, &metadata::edits(headers, "object")?)?;
    for name in CONTENT_HEADERS {
        match value(name)? {
            Some(value) if value.is_empty() => _ = description.headers.remove(name),
            value => description.headers.extend(value.map(|value| (name.to_owned(), value))),
        }
    }
    if let Some(content_type) = value("content-type")?.filter(|value| !value.is_empty()) {
        description.content_type = content_type;
    }
    if description.content_type.is_empty() || is_true(call.header("x-detect-content-type")) {
        description.content_type = guess_type(name).into();
    }
    if headers.contains_key("x-remove-delete-at") {
        description.delete_at_unix = None;
    }
    description.delete_at_unix = expiry(call)?.or(description.delete_at_unix);
    Ok(())
}

fn expiry(call: &Call) -> Result<Option<u64>> {
    let now_unix = call.now_unix();
    let (header, since_unix, value) = match (call.header("x-delete-after"), call.header("x-delete-at")) {
        (Some(after), _) => ("X-Delete-After", now_unix, after),
        (None, Some(at)) => ("X-Delete-At", 0, at),
        (None, None) => return Ok(None),
    };
    let seconds: i64 = value.parse().map_err(|_| bad(format!("Non-integer {header}")))?;
    match since_unix.saturating_add_signed(seconds) {
        at_unix if at_unix <= now_unix => Err(bad(format!("{header} in past"))),
        at_unix => Ok(Some(at_unix.min(LAST_UNIX))),
    }
}

/// What `X-Object-Manifest` asks for, if it is there.
pub async fn dynamic(call: &Call<'_>, account: &str) -> Result<Option<Composed>> {
    let Some(header) = call.header("x-object-manifest").filter(|header| !header.is_empty()) else {
        return Ok(None);
    };
    let malformed = || bad("X-Object-Manifest must be in the format container/prefix");
    let location = unquote(header).map_err(|_| malformed())?;
    if header.len() > MAX_HEADER_BYTES || location.starts_with('/') || !location.contains('/') {
        return Err(malformed());
    }
    check_location(call, account, &location).await?;
    Ok(Some(Composed { location: Some(location), ..Composed::default() }))
}

/// A manifest may point only at what its writer can read. Otherwise a temporary URL for the manifest
/// would hand the writer the segments.
pub async fn check_location(call: &Call<'_>, account: &str, location: &str) -> Result<()> {
    let container = location.split('/').next().unwrap_or(location);
    match call.open_in(account, container, Need::List).await {
        Err(refusal) if refusal.status != http::StatusCode::NOT_FOUND => Err(refusal),
        _ => Ok(()),
    }
}

fn guess_type(name: &str) -> &'static str {
    match name.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase()).as_deref() {
        Some("css") => "text/css",
        Some("csv") => "text/csv",
        Some("gif") => "image/gif",
        Some("htm" | "html") => "text/html",
        Some("jpeg" | "jpg") => "image/jpeg",
        Some("js" | "mjs") => "text/javascript",
        Some("json") => "application/json",
        Some("md") => "text/markdown",
        Some("mp3") => "audio/mpeg",
        Some("mp4") => "video/mp4",
        Some("pdf") => "application/pdf",
        Some("png") => "image/png",
        Some("svg") => "image/svg+xml",
        Some("tar") => "application/x-tar",
        Some("txt") => "text/plain",
        Some("wasm") => "application/wasm",
        Some("webm") => "video/webm",
        Some("webp") => "image/webp",
        Some("xml") => "application/xml",
        Some("zip") => "application/zip",
        _ => "application/octet-stream",
    }
}
