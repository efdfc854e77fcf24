//! One page of a listing. It seeks past what a common prefix or a name's older versions hide, so its
//! cost follows what it shows.

use super::Task;
use super::place::Place;
use crate::fault::Outcome;
use crate::listing::{Entry, Query, Scope};
use crate::object::{Description, Object, VersionId};
use crate::rows::{self, UPLOADS, VERSIONS, beyond};
use serde::{Deserialize, Serialize};
use varve_cluster::decode;
use varve_io::{Result, breathe};
use varve_store::just_after;

/// Bounds on one page. The gateway asks again for more.
const MOST_ENTRIES: usize = 1024;
const MOST_SCANS: usize = 1024;
/// A scan asks for the first of these after a seek, and for twice as many each time up to the second.
const SCAN_ROWS: (usize, usize) = (2, 128);

#[derive(Clone, Serialize, Deserialize)]
pub struct List {
    pub query: Query,
    /// Where the last page ended.
    pub from: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub entries: Vec<Entry>,
    pub next: Option<Vec<u8>>,
}

/// No name has a zero byte, so what comes before the first one sorts the same among them.
fn before_zero(text: &str) -> &str {
    text.split('\0').next().unwrap_or_default()
}

impl Query {
    fn table(&self) -> u8 {
        if matches!(self.scope, Scope::Uploads { .. }) { UPLOADS } else { VERSIONS }
    }

    fn key(&self, text: &str) -> Vec<u8> {
        [&[self.table()], text.as_bytes()].concat()
    }

    fn common_prefix<'a>(&self, name: &'a str) -> Option<&'a str> {
        let at =
            name.strip_prefix(&self.prefix).filter(|_| !self.delimiter.is_empty())?.find(&self.delimiter)?;
        Some(&name[..self.prefix.len() + at + self.delimiter.len()])
    }

    /// The first key after the marker.
    async fn start(&self, at: &Place<'_>) -> Result<Vec<u8>> {
        let name = before_zero(&self.after);
        if let Some(prefix) = self.common_prefix(name) {
            return Ok(beyond(&self.key(prefix)));
        }
        Ok(match self.scope {
            Scope::Uploads { after: Some(upload) } => just_after(&rows::upload(name, upload.blob)),
            Scope::Versions { after: Some(version) } => {
                let Some(newest) = at.newest(name).await? else { return Ok(beyond(&rows::newest(name))) };
                let sequence = match version {
                    VersionId::Null => newest.is_null.then_some(newest.sequence).or(newest.null_sequence),
                    VersionId::Number(sequence) => Some(sequence),
                };
                // If the marker has been deleted, a version that is yet to be listed may be the newest.
                match sequence.filter(|sequence| *sequence <= newest.sequence) {
                    Some(sequence) => just_after(&rows::older(name, sequence)),
                    None => rows::newest(name),
                }
            }
            _ => beyond(&rows::named(self.table(), name, &[])),
        })
    }

    /// What a row adds, and the key below which other rows then add nothing.
    fn entry(&self, key: &[u8], value: &[u8], now_ms: u64) -> Result<(Option<Entry>, Option<Vec<u8>>)> {
        let ((name, is_latest), only_current) = (rows::name_of(key), matches!(self.scope, Scope::Objects));
        if only_current && !is_latest {
            return Ok((None, Some(beyond(&rows::newest(name)))));
        }
        let object: Object = decode(value)?;
        if only_current && !object.shows(now_ms) {
            return Ok((None, None));
        }
        if let Some(prefix) = self.common_prefix(name) {
            return Ok((Some(Entry::Prefix(prefix.to_owned())), Some(beyond(&self.key(prefix)))));
        }
        let Description { etag, owner, content_type, checksum, composed, .. } = object.description;
        let description =
            Description { etag, owner, content_type, checksum, composed, ..Description::default() };
        let object = Box::new(Object { description, ..object });
        Ok((Some(Entry::Object { name: name.to_owned(), object, is_latest }), None))
    }
}

impl Task for List {
    const METHOD: u16 = 550;
    const REPLY_BYTES: usize = 512 << 10;
    type Reply = Page;

    async fn run(self, at: &Place<'_>) -> Outcome<Page> {
        let (query, mut entries) = (&self.query, Vec::new());
        if query.prefix.contains('\0') {
            return Ok(Page { entries, next: None });
        }
        let (first, limit) = (query.key(&query.prefix), query.limit.min(MOST_ENTRIES));
        let mut end = beyond(&first);
        if !query.before.is_empty() {
            end = end.min(query.key(before_zero(&query.before)));
        }
        let mut from = match self.from {
            Some(from) => from,
            None => query.start(at).await?.max(first),
        };
        let mut most = if query.delimiter.is_empty() { SCAN_ROWS.1 } else { SCAN_ROWS.0 };
        for _ in 0..MOST_SCANS {
            let scanned = at.scan(&from, &end, most).await?;
            for (key, value) in &scanned.rows {
                if **key < *from {
                    continue;
                }
                let (entry, hidden) = query.entry(key, value, at.now_ms)?;
                entries.extend(entry);
                if entries.len() >= limit {
                    return Ok(Page { entries, next: Some(hidden.unwrap_or_else(|| just_after(key))) });
                }
                from = hidden.unwrap_or(from);
            }
            let Some(next) = scanned.next else { return Ok(Page { entries, next: None }) };
            most = if from > next { SCAN_ROWS.0 } else { (2 * most).min(SCAN_ROWS.1) };
            from = from.max(next);
            if most > SCAN_ROWS.0 {
                breathe().await;
            }
        }
        Ok(Page { entries, next: Some(from) })
    }
}
