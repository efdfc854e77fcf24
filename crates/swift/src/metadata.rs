//! The user's metadata on accounts, containers and objects, within Swift's default limits.

use std::collections::BTreeMap;

use http::HeaderMap;
use varve_web::Response;

use crate::reply::{Reply, Result, bad};

pub const MAX_ITEMS: usize = 90;
pub const MAX_NAME_BYTES: usize = 128;
pub const MAX_VALUE_BYTES: usize = 256;
pub const MAX_TOTAL_BYTES: usize = 4096;
/// Of a content header.
pub const MAX_HEADER_BYTES: usize = 8192;
/// The items that sign temporary URLs.
pub const SECRETS: [&str; 2] = ["temp-url-key", "temp-url-key-2"];

pub type Items = BTreeMap<String, Vec<u8>>;

/// What the headers set for an `account`, a `container` or an `object`. An empty value removes.
pub fn edits(headers: &HeaderMap, kind: &str) -> Result<Items> {
    let (sets, removes) = (format!("x-{kind}-meta-"), format!("x-remove-{kind}-meta-"));
    let mut edits = Items::new();
    for (header, value) in headers {
        if let Some(name) = header.as_str().strip_prefix(&removes) {
            edits.entry(name.to_owned()).or_default();
        } else if let Some(name) = header.as_str().strip_prefix(&sets) {
            let kept = edits.entry(name.to_owned()).or_default();
            kept.extend((!kept.is_empty()).then_some(b','));
            kept.extend(value.as_bytes());
        }
    }
    for (name, value) in &edits {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || value.len() > MAX_VALUE_BYTES {
            return Err(bad(format!(
                "A name of metadata has 1 to {MAX_NAME_BYTES} bytes, and a value at most {MAX_VALUE_BYTES}."
            )));
        }
        if kind != "object" && str::from_utf8(value).is_err() {
            return Err(bad("Metadata must be valid UTF-8."));
        }
    }
    Ok(edits)
}

pub fn apply(items: &mut Items, edits: &Items) -> Result<()> {
    items.extend(edits.clone());
    items.retain(|name, _| edits.get(name).is_none_or(|value| !value.is_empty()));
    let total_bytes: usize = items.iter().map(|(name, value)| name.len() + value.len()).sum();
    // What S3 has stored may have more items, and is copied as it is.
    if !edits.is_empty() && (items.len() > MAX_ITEMS || total_bytes > MAX_TOTAL_BYTES) {
        return Err(bad(format!(
            "Metadata has at most {MAX_ITEMS} items, of {MAX_TOTAL_BYTES} bytes in all."
        )));
    }
    Ok(())
}

pub fn is_secret(name: &str) -> bool {
    SECRETS.contains(&name)
}

pub fn show(response: &mut Response, kind: &str, items: &Items, is_shown: &dyn Fn(&str) -> bool) {
    for (name, value) in items.iter().filter(|(name, _)| is_shown(name)) {
        response.set(&format!("x-{kind}-meta-{name}"), value);
    }
}
