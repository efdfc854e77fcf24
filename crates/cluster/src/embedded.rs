//! The engine for one machine: a redb file in the node's directory.

use crate::{Change, Entry, Revision, State};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use varve_io::{LocalFuture, Result, error, fail};

/// Key to revision and value. The empty key holds the last revision.
const ENTRIES: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("entries");
const CACHE_BYTES: usize = 4 << 20;

pub struct Embedded(Arc<Inner>);

struct Inner {
    path: PathBuf,
    /// Empty after an error, because redb must then be opened again.
    database: Mutex<Option<Database>>,
    _lock: File,
}

impl Embedded {
    /// Opens or makes the state in `dir`. Blocks.
    pub fn open(dir: &Path) -> Result<Self> {
        Self::open_locked(dir, lock(dir)?)
    }

    /// Starts an empty state in `dir`. An old one is renamed, and never deleted.
    pub fn start_over(dir: &Path) -> Result<Self> {
        let lock = lock(dir)?;
        let path = dir.join("state.redb");
        if path.exists() {
            let mut names = (1u32..).map(|n| dir.join(format!("state.redb.old-{n}")));
            let aside = names.find(|name| !name.exists()).expect("some number is free");
            std::fs::rename(&path, aside).map_err(|error| error!(Invalid, "{}: {error}", path.display()))?;
        }
        Self::open_locked(dir, lock)
    }

    fn open_locked(dir: &Path, lock: File) -> Result<Self> {
        let inner = Inner { path: dir.join("state.redb"), database: Mutex::new(None), _lock: lock };
        let prepare = |database: &Database| {
            let transaction = database.begin_write()?;
            transaction.open_table(ENTRIES)?;
            transaction.commit()?;
            Ok(File::open(dir)?.sync_all()?)
        };
        inner.with(prepare).map_err(|error| {
            error!(Damaged, "{error}; if the file is damaged, `varve recover` rebuilds it from the drives")
        })?;
        Ok(Self(Arc::new(inner)))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T> {
        let inner = self.0.clone();
        let done = tokio::task::spawn_blocking(move || inner.with(work)).await;
        done.map_err(|_| error!(Unavailable, "the node is stopping"))?
    }
}

fn lock(dir: &Path) -> Result<File> {
    let path = dir.join("state.lock");
    let file = File::options().write(true).create(true).truncate(false).open(&path);
    let file = file.map_err(|error| error!(Invalid, "{}: {error}", path.display()))?;
    // A process that was just killed needs a moment to let go.
    for _ in 0..50 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            Err(TryLockError::Error(error)) => fail!(Invalid, "{}: {error}", path.display()),
        }
    }
    fail!(Conflict, "{} is in use by another process; stop it, or use another --dir", dir.display())
}

impl Inner {
    fn with<T>(&self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T> {
        let mut slot = self.database.lock().expect("a panic ends the process");
        let attempt = || {
            let database = match slot.take() {
                Some(database) => database,
                None => Database::builder().set_cache_size(CACHE_BYTES).create(&self.path)?,
            };
            let value = work(&database)?;
            *slot = Some(database);
            Ok(value)
        };
        attempt().map_err(|error: redb::Error| error!(Unavailable, "{}: {error}", self.path.display()))
    }
}

fn entry(key: &str, (revision, value): (u64, &[u8])) -> Entry {
    Entry { key: key.to_owned(), value: value.to_vec(), revision: Revision(revision) }
}

impl State for Embedded {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>> {
        let key = key.to_owned();
        Box::pin(self.run(move |database| {
            let found = database.begin_read()?.open_table(ENTRIES)?.get(key.as_str())?;
            Ok(found.map(|found| entry(&key, found.value())))
        }))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>> {
        let prefix = prefix.to_owned();
        Box::pin(self.run(move |database| {
            let mut entries = Vec::new();
            for row in database.begin_read()?.open_table(ENTRIES)?.range(prefix.as_str()..)? {
                let (key, value) = row?;
                if !key.value().starts_with(&prefix) {
                    break;
                }
                if !key.value().is_empty() {
                    entries.push(entry(key.value(), value.value()));
                }
            }
            Ok(entries)
        }))
    }

    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>> {
        Box::pin(self.run(move |database| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(ENTRIES)?;
            let revision_of =
                |key: &str| table.get(key).map(|found| found.map_or(0, |found| found.value().0));
            for change in &changes {
                if revision_of(&change.key)? != change.expected.0 {
                    return Ok(None);
                }
            }
            let revision = revision_of("")? + 1;
            table.insert("", (revision, &[][..]))?;
            for change in &changes {
                match &change.value {
                    Some(value) => table.insert(change.key.as_str(), (revision, value.as_slice()))?,
                    None => table.remove(change.key.as_str())?,
                };
            }
            drop(table);
            transaction.commit()?;
            Ok(Some(Revision(revision)))
        }))
    }
}
