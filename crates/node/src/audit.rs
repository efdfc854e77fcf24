//! The audit log. Each node keeps what was asked of it, as lines of JSON, and any node gathers them all.
//!
//! Invariant: a change is on record before it is begun. A second line with its id gives the outcome.

use crate::api::Node;
use crate::calls::ReadAudit;
use crate::control::{Control, lock};
use crate::platform::blocking;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use varve_io::{Result, error, fail};

const FILE_BYTES: u64 = 8 << 20;
/// With the present one.
const FILES: usize = 8;
const MOST_ENTRIES: usize = 5000;

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct AuditEntry {
    pub id: String,
    pub unix_ms: u64,
    pub node: String,
    /// The token's name. A node's own has none.
    pub token: Option<String>,
    pub peer: String,
    /// Whose dataset or key it concerns, or whose token asked.
    pub tenant: Option<String>,
    pub method: String,
    pub path: String,
    /// The request's body, without passwords.
    pub request: String,
    /// `None` if it is under way, or if the node stopped first.
    pub status: Option<u16>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AuditQuery {
    pub tenant: Option<String>,
    pub since_unix_ms: u64,
    /// The newest so many.
    pub limit: usize,
}

/// Without a directory it keeps nothing.
#[derive(Clone, Default)]
pub struct AuditLog(Option<Arc<Mutex<PathBuf>>>);

fn file_name(dir: &Path, age: usize) -> PathBuf {
    dir.join(if age == 0 { "audit.log".to_owned() } else { format!("audit.log.{age}") })
}

fn append(dir: &Path, line: &str) -> io::Result<()> {
    if fs::metadata(file_name(dir, 0)).is_ok_and(|found| found.len() >= FILE_BYTES) {
        for age in (1..FILES).rev().filter(|age| file_name(dir, age - 1).exists()) {
            fs::rename(file_name(dir, age - 1), file_name(dir, age))?;
        }
    }
    let mut file =
        File::options().read(true).append(true).create(true).mode(0o600).open(file_name(dir, 0))?;
    let (length_bytes, mut last) = (file.metadata()?.len(), *b"\n");
    if length_bytes == 0 {
        File::open(dir)?.sync_all()?;
    } else {
        file.read_exact_at(&mut last, length_bytes - 1)?;
    }
    // A crash may have cut the last line short.
    file.write_all(format!("{}{line}\n", if last == *b"\n" { "" } else { "\n" }).as_bytes())?;
    file.sync_data()
}

fn search(dir: &Path, query: &AuditQuery) -> io::Result<Vec<AuditEntry>> {
    let mut found = BTreeMap::new();
    for path in (0..FILES).map(|age| file_name(dir, age)).filter(|path| path.exists()) {
        for line in fs::read(path)?.rsplit(|byte| *byte == b'\n') {
            let Ok(entry) = serde_json::from_slice::<AuditEntry>(line) else { continue };
            if entry.unix_ms >= query.since_unix_ms
                && (query.tenant.is_none() || entry.tenant == query.tenant)
            {
                found.entry(entry.id.clone()).or_insert(entry);
            }
            if found.len() == query.limit {
                return Ok(found.into_values().collect());
            }
        }
    }
    Ok(found.into_values().collect())
}

impl AuditLog {
    pub fn in_dir(dir: PathBuf) -> Self {
        Self(Some(Arc::new(Mutex::new(dir))))
    }

    async fn with<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(dir) = self.0.clone() else { return Ok(T::default()) };
        blocking(move || {
            work(&lock(&dir)).map_err(|cause| error!(Unavailable, "the audit log cannot be used: {cause}"))
        })
        .await
    }

    pub async fn read(&self, query: AuditQuery) -> Result<Vec<AuditEntry>> {
        self.with(move |dir| search(dir, &query)).await
    }
}

impl Control {
    async fn gather_audit(&self, query: AuditQuery) -> Result<(Vec<AuditEntry>, Vec<String>)> {
        let (mut entries, mut absent) = (self.audit.read(query.clone()).await?, self.map().nodes.clone());
        absent.retain(|node| node.id != self.this().0);
        for (node, found) in self.ask_others(ReadAudit(query.clone())).await {
            let Ok(found) = found else { continue };
            entries.extend(found);
            absent.retain(|other| other.id != node.0);
        }
        entries.sort_by(|a, b| (a.unix_ms, &a.id).cmp(&(b.unix_ms, &b.id)));
        entries.drain(..entries.len().saturating_sub(query.limit));
        Ok((entries, absent.into_iter().map(|node| node.name).collect()))
    }
}

impl Node {
    /// Has this node's name, the time and a new id.
    pub fn audit_entry(&self) -> AuditEntry {
        let (control, map) = (&self.control, self.control.map());
        let node = map.node(control.this()).map(|node| node.name.clone()).unwrap_or_default();
        let id = format!("{:016x}", control.platform.random());
        AuditEntry { id, unix_ms: control.platform.unix_ms(), node, ..AuditEntry::default() }
    }

    pub async fn audit(&self, entry: &AuditEntry) -> Result<()> {
        let line = serde_json::to_string(entry).expect("it is plain data");
        self.control.audit.with(move |dir| append(dir, &line)).await
    }

    /// Oldest first. Also names the nodes whose logs are missing from it.
    pub async fn read_audit(&self, query: AuditQuery) -> Result<(Vec<AuditEntry>, Vec<String>)> {
        if !(1..=MOST_ENTRIES).contains(&query.limit) {
            fail!(Invalid, "ask for 1 to {MOST_ENTRIES} entries");
        }
        self.run(async move |control, _| control.gather_audit(query).await).await
    }
}
