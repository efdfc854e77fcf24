//! Deleting many things with one request. The outcome is in the body, whatever it is.

use std::collections::BTreeMap;
use std::fmt::Write;

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::{Map, Value, json};
use varve_web::{RequestBody, Response};

use crate::access::{Call, Need};
use crate::auth::Caller;
use crate::listing::Format;
use crate::reply::{Answer, Reply, Result, refuse};
use crate::target::split_path;
use crate::text::{escape_xml, quote, unquote};
use crate::{container, object};

pub const MAX_DELETES: usize = 10_000;
const MAX_BODY_BYTES: usize = 12 << 20;
/// So many share an append to the journal.
const DELETES_AT_ONCE: usize = 30;

#[derive(Default)]
pub struct Tally {
    deleted: usize,
    not_found: usize,
    errors: Vec<(String, StatusCode)>,
}

impl Tally {
    fn note(&mut self, path: &str, outcome: Result<()>) {
        match outcome.map_err(|refusal| refusal.status) {
            Ok(()) => self.deleted += 1,
            Err(StatusCode::NOT_FOUND) => self.not_found += 1,
            Err(status) => self.errors.push((quote(path), status)),
        }
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    /// Each path is `CONTAINER/OBJECT` or `CONTAINER`. Containers go last, when they may be empty.
    pub async fn delete(&mut self, call: &Call<'_>, paths: &[String]) {
        let (mut objects, mut containers) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for path in paths {
            match split_path(path) {
                Some((container, name)) => objects.entry(container).or_default().push((path, name)),
                None => containers.push(path),
            }
        }
        for (container, names) in objects {
            let bucket = &call.open(container, Need::Write).await;
            for batch in names.chunks(DELETES_AT_ONCE) {
                let deletes = batch.iter().map(async |(_, name)| {
                    object::remove(bucket.as_ref().map_err(Clone::clone)?, name).await
                });
                for ((path, _), outcome) in batch.iter().zip(join_all(deletes).await) {
                    self.note(path, outcome);
                }
            }
        }
        for path in containers {
            self.note(path, container::delete(call, path.trim_matches('/')).await.map(drop));
        }
    }

    pub fn finish(self, call: &Call) -> Response {
        let (status, body) = match self.errors.as_slice() {
            [] if self.deleted + self.not_found == 0 => (StatusCode::BAD_REQUEST, "Invalid bulk delete."),
            [] => (StatusCode::OK, ""),
            errors if errors.iter().any(|(_, status)| status.is_server_error()) => {
                (StatusCode::BAD_GATEWAY, "")
            }
            _ => (StatusCode::BAD_REQUEST, ""),
        };
        let fields = [
            ("Number Deleted", self.deleted.into()),
            ("Number Not Found", self.not_found.into()),
            ("Response Body", body.into()),
            ("Response Status", status.to_string().into()),
        ];
        report(call, "delete", &fields, &self.errors)
    }
}

pub async fn delete_listed(call: &Call<'_>, mut body: RequestBody) -> Answer {
    if matches!(*call.caller, Caller::Anonymous | Caller::Link(_)) {
        return Err(call.denial());
    }
    let _turn = call.swift.bulky.acquire().await;
    let body = body.collect(MAX_BODY_BYTES).await?;
    let lines = body.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    // Not in the body as Swift has it: a client that looks only at the status must not think it done.
    if lines.clone().count() > MAX_DELETES {
        return Err(refuse(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("Maximum Bulk Deletes: {MAX_DELETES} per request"),
        ));
    }
    let (mut tally, mut paths) = (Tally::default(), Vec::new());
    for line in lines {
        match unquote(str::from_utf8(line).unwrap_or("\0")) {
            Ok(path) => paths.push(path),
            Err(refusal) => tally.note(&String::from_utf8_lossy(line), Err(refusal)),
        }
    }
    tally.delete(call, &paths).await;
    Ok(tally.finish(call))
}

/// The body with which Swift ends a long request. `root` is its XML element.
pub fn report(
    call: &Call,
    root: &str,
    fields: &[(&str, Value)],
    errors: &[(String, StatusCode)],
) -> Response {
    let format = Format::accepted(call.header("accept")).unwrap_or(Format::Plain);
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut text = String::new();
    match format {
        Format::Plain => {
            fields.iter().for_each(|(name, value)| _ = writeln!(text, "{name}: {}", plain(value)));
            text.push_str("Errors:\n");
            errors.iter().for_each(|(path, status)| _ = writeln!(text, "{path}, {status}"));
        }
        Format::Json => {
            let mut all: Map<_, _> =
                fields.iter().map(|(name, value)| ((*name).to_owned(), value.clone())).collect();
            let errors = errors.iter().map(|(path, status)| json!([path, status.to_string()]));
            all.insert("Errors".to_owned(), errors.collect());
            text = Value::from(all).to_string();
        }
        Format::Xml(_) => {
            _ = writeln!(text, "<{root}>");
            for (name, value) in fields {
                let name = name.to_ascii_lowercase().replace(' ', "_");
                _ = writeln!(text, "<{name}>{}</{name}>", escape_xml(&plain(value)));
            }
            text.push_str("<errors>\n");
            for (path, status) in errors {
                _ = writeln!(text, "<object><name>{path}</name><status>{status}</status></object>");
            }
            _ = writeln!(text, "</errors>\n</{root}>");
        }
    }
    Response::text(StatusCode::OK, format.content_type(), text)
}
