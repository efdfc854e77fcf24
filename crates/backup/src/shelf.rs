//! Where a backup's objects lie. Each is written whole or not at all, and is durable once that returns.

use bytes::Bytes;
use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use varve_cluster::ColdRecord;
use varve_io::{Result, error, fail};
use varve_pool::{Bucket, Outcome, PoolError};

/// No object is longer. One that is, is read only so far, and then found to be damaged.
const MOST_BYTES: usize = 16 << 20;
const OUTAGE_PATIENCE: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Shelf {
    Directory(PathBuf),
    /// It must be used within a `LocalSet`.
    Bucket(Remote),
}

#[derive(Clone)]
pub struct Remote {
    bucket: Arc<dyn Bucket>,
    has_answered: Rc<Cell<bool>>,
}

impl Remote {
    /// It waits an outage out, but not a mistake in the bucket's name or keys. `None` if there is no such object.
    async fn ask<T>(&self, request: impl Fn(&dyn Bucket) -> Outcome<'static, T>) -> Result<Option<T>> {
        let began = Instant::now();
        loop {
            match request(&*self.bucket).await {
                found @ (Ok(_) | Err(PoolError::BadPiece)) => {
                    self.has_answered.set(true);
                    return Ok(found.ok());
                }
                Err(_) if self.has_answered.get() && began.elapsed() < OUTAGE_PATIENCE => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                Err(error) => {
                    self.has_answered.set(false);
                    fail!(
                        Unavailable,
                        "{}",
                        self.bucket
                            .standing()
                            .trouble
                            .unwrap_or_else(|| format!("the backup's bucket fails: {error:?}"))
                    );
                }
            }
        }
    }
}

fn put_file(root: &Path, space: &str, name: &str, data: &[u8]) -> io::Result<()> {
    let directory = root.join(space);
    // The root is not made, in case it is a share that has been unmounted.
    match fs::create_dir(&directory) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => made.and_then(|()| File::open(root)?.sync_all())?,
    }
    let draft = directory.join(format!("{name}.part"));
    let mut file = File::create(&draft)?;
    let written = file.write_all(data).and_then(|()| file.sync_all());
    written
        .and_then(|()| fs::rename(&draft, directory.join(name)))
        .inspect_err(|_| drop(fs::remove_file(&draft)))?;
    File::open(directory)?.sync_all()
}

/// `None` where it is not there.
fn found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

async fn in_directory<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let shown = path.display().to_string();
    let outcome =
        tokio::task::spawn_blocking(move || work(&path)).await.unwrap_or_else(|cause| Err(cause.into()));
    outcome.map_err(|cause| match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            error!(NoSpace, "the backup fails at {shown}: {cause}")
        }
        _ => error!(Unavailable, "the backup fails at {shown}: {cause}"),
    })
}

impl Shelf {
    /// `target` is a path, or `http[s]://HOST[:PORT]/BUCKET[/PREFIX]`. Without a file of `credentials`, a
    /// bucket's keys come from the environment.
    pub fn at(target: &str, region: Option<String>, credentials: Option<String>) -> Result<Self> {
        match target.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase()).as_deref() {
            None => Ok(Self::Directory(target.into())),
            Some("http" | "https")
                if credentials.is_none() && std::env::var_os("AWS_SECRET_ACCESS_KEY").is_none() =>
            {
                fail!(
                    Invalid,
                    "the bucket needs keys; give --credentials, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
            }
            Some("http" | "https") => {
                let bucket =
                    varve_outside::backup_bucket(ColdRecord { url: target.to_owned(), region, credentials });
                Ok(Self::Bucket(Remote { bucket, has_answered: Rc::default() }))
            }
            Some(_) => fail!(Invalid, "name a directory, or a bucket as https://HOST/BUCKET[/PREFIX]"),
        }
    }

    pub(crate) async fn prepare(&self) -> Result<()> {
        match self {
            Self::Directory(root) => in_directory(root.clone(), |root| fs::create_dir_all(root)).await,
            Self::Bucket(_) => Ok(()),
        }
    }

    pub(crate) async fn put(&self, space: &'static str, name: &str, data: Bytes) -> Result<()> {
        let name = name.to_owned();
        match self {
            Self::Directory(root) => {
                in_directory(root.clone(), move |root| put_file(root, space, &name, &data)).await
            }
            Self::Bucket(bucket) => {
                bucket.ask(|bucket| bucket.put(space, &name, data.clone())).await.map(drop)
            }
        }
    }

    pub(crate) async fn get(&self, space: &str, name: &str) -> Result<Option<Bytes>> {
        let read = |path: &Path| {
            let mut bytes = Vec::new();
            File::open(path)?.take(MOST_BYTES as u64).read_to_end(&mut bytes).map(|_| bytes.into())
        };
        match self {
            Self::Directory(root) => {
                in_directory(root.join(space).join(name), move |path| found(read(path))).await
            }
            Self::Bucket(bucket) => bucket.ask(|bucket| bucket.read(space, name, 0, MOST_BYTES)).await,
        }
    }

    pub(crate) async fn list(&self, space: &str) -> Result<Vec<String>> {
        let names = |path: &Path| {
            fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        };
        match self {
            Self::Directory(root) => {
                Ok(in_directory(root.join(space), move |path| found(names(path))).await?.unwrap_or_default())
            }
            Self::Bucket(bucket) => {
                Ok(bucket.ask(|bucket| bucket.list(space, "")).await?.unwrap_or_default())
            }
        }
    }

    pub(crate) async fn remove(&self, space: &str, name: &str) -> Result<()> {
        match self {
            Self::Directory(root) => {
                in_directory(root.join(space).join(name), |path| found(fs::remove_file(path)).map(drop)).await
            }
            Self::Bucket(bucket) => bucket.ask(|bucket| bucket.remove(space, name)).await.map(drop),
        }
    }

    /// Makes the removals so far durable.
    pub(crate) async fn settle(&self, space: &str) -> Result<()> {
        match self {
            Self::Directory(root) => {
                in_directory(root.join(space), |path| File::open(path)?.sync_all()).await
            }
            Self::Bucket(_) => Ok(()),
        }
    }
}
