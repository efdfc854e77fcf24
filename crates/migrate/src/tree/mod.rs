//! Makes a share equal to a directory.
//!
//! `walk` takes directories apart into jobs, `entry` brings one name into line, and `content` the
//! bytes of one file.

mod acl;
mod content;
mod entry;
mod mount;
mod source;
mod walk;

use crate::pass::{Pass, Report, Setback, Side};
use mount::Place;
use source::Listed;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::Semaphore;
use varve_io::{Error, ErrorKind, Result, entropy, error, fail};
use varve_share::{
    Attr, Caller, Edit, Fault, FileId, FileKind, Files, New, Outcome, SNAPSHOT_TIMES, SNAPSHOTS, SetTime,
    ShareInfo, XattrMode,
};

/// On the share's top directory: which source it is filled from. No client sees this namespace.
const SOURCE_MARK: &[u8] = b"varve.import.source";
/// A file of this name and a random number is in the share while a pass runs. A source in which
/// it shows is a mount of the share itself.
const PROBE: &str = ".varve-import-";

#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// Names that are neither copied nor removed, at any depth.
    pub excluded: Vec<Vec<u8>>,
    /// Access control lists go without a word.
    pub drop_acls: bool,
}

/// A directory that has been found readable.
pub struct Source {
    path: PathBuf,
    top: Listed,
    place: Place,
}

impl Source {
    /// The path itself may lead through symbolic links.
    pub fn open(path: &Path) -> Result<Self> {
        if !Path::new("/proc/self/fd").exists() {
            fail!(Invalid, "extended attributes are read by way of /proc; mount it");
        }
        let open = || {
            let path = path.canonicalize()?;
            let top = source::top(&path)?;
            mount::place(&top.handle, path.as_os_str().as_encoded_bytes()).map(|place| Self {
                path,
                top,
                place,
            })
        };
        open().map_err(|cause| error!(Invalid, "cannot read {}: {cause}", path.display()))
    }

    fn side(&self, choices: &Choices) -> Side {
        let is_data =
            |name: &Vec<u8>| !is_reserved(name) && name != b"lost+found" && !choices.excluded.contains(name);
        let path = text(self.path.as_os_str().as_encoded_bytes());
        let name = format!("{path} ({})", self.place.identity);
        Side { name, is_empty: !self.top.names.iter().any(is_data) }
    }
}

/// One pass.
struct Run {
    pass: Arc<Pass>,
    choices: Choices,
    files: Files,
    caller: Caller,
    top: FileId,
    probe: Vec<u8>,
    jobs: walk::Jobs,
    /// One permit for each chunk of data in memory.
    chunks: Semaphore,
    /// Files with several names, by their identity in the source, until all those have been met.
    families: RefCell<HashMap<(u64, u64), Rc<entry::Family>>>,
    /// For the share's inodes that have several names: whose copy each is.
    claims: RefCell<HashMap<u64, (u64, u64)>>,
}

/// One pass. It needs a local runtime.
pub async fn import(
    source: Source,
    (files, share): (Files, &ShareInfo),
    choices: Choices,
    pass: Arc<Pass>,
) -> Result<Report> {
    let (side, name) = (source.side(&choices), format!("the share {}", share.name));
    let run = Rc::new(Run {
        pass,
        choices,
        files,
        caller: Caller::administrator(),
        top: FileId::root(share.id),
        probe: format!("{PROBE}{:016x}", entropy()).into_bytes(),
        jobs: walk::Jobs::default(),
        chunks: Semaphore::new(content::CHUNKS_IN_MEMORY),
        families: RefCell::default(),
        claims: RefCell::default(),
    });
    let before = run.claim(&source, &side, name).await.map_err(fatal)?;
    run.walk(source.top, before).await?;
    Ok(run.pass.report())
}

impl Run {
    /// Checks that the share may be filled from the source, and records that it is. Returns its top
    /// directory as it was.
    async fn claim(&self, from: &Source, source: &Side, name: String) -> Outcome<Attr> {
        let (files, caller, top, path) = (&self.files, &self.caller, self.top, &from.path);
        let mark = match files.get_xattr(caller, top, SOURCE_MARK).await {
            Err(Fault::NoAttribute) => None,
            mark => Some(text(&mark?)),
        };
        let listing = files.list(caller, top, 0, 1024, false).await?;
        let is_empty =
            listing.is_end && listing.entries.iter().all(|entry| entry.name.starts_with(PROBE.as_bytes()));
        let copy = Side { name, is_empty };
        self.pass.admit(source, &copy, mark.as_deref())?;

        files.create(caller, top, &self.probe, New::default()).await?;
        if source::lies_beneath(path, &self.probe) || self.is_within(&from.top.handle, &from.place).await? {
            files.remove(caller, top, &self.probe, None).await?;
            let modified = Some(SetTime::To(listing.directory.modified));
            files.edit(caller, top, Edit { modified, ..Edit::default() }).await?;
            return Err(error!(Invalid, "{} lies in {} itself", path.display(), copy.name).into());
        }
        if mark.as_ref() != Some(&source.name) {
            files
                .set_xattr(caller, top, SOURCE_MARK, Some(source.name.clone().into()), XattrMode::Any)
                .await?;
        }
        Ok(listing.directory)
    }

    /// Whether a mount shows a directory below the share's top. Its name cannot tell, as the old server's
    /// export is often called what the share is. So the probe is put wherever that name could lead.
    async fn is_within(&self, directory: &File, Place { served_as, .. }: &Place) -> Outcome<bool> {
        let (files, caller) = (&self.files, &self.caller);
        // Several workers may be here at once.
        let probe = [&self.probe[..], entropy().to_string().as_bytes()].concat();
        for start in 0..served_as.len() {
            let Some(Attr { id, modified, .. }) = self.directory_at(&served_as[start..]).await? else {
                continue;
            };
            files.create(caller, id, &probe, New::default()).await?;
            let (handle, name) = (directory.try_clone(), probe.clone());
            let shows = blocking(move || handle.map(|handle| source::has(handle, &name))).await;
            files.remove(caller, id, &probe, None).await?;
            files.edit(caller, id, Edit { modified: Some(SetTime::To(modified)), ..Edit::default() }).await?;
            if shows.map_err(|cause| error!(Unavailable, "cannot look into the source: {cause}"))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// It enters neither joined shares nor snapshots.
    async fn directory_at(&self, names: &[Vec<u8>]) -> Outcome<Option<Attr>> {
        let mut found: Option<Attr> = None;
        for name in names {
            match self
                .files
                .look_up(&self.caller, found.map_or(self.top, |attr| attr.id), name)
                .await
                .map(|found| found.file)
            {
                Ok(Some(attr))
                    if attr.kind == FileKind::Directory
                        && attr.id != self.top
                        && (attr.id.share, attr.id.view) == (self.top.share, self.top.view) =>
                {
                    found = Some(attr);
                }
                Err(fault @ Fault::Storage(_)) => return Err(fault),
                _ => return Ok(None),
            }
        }
        Ok(found)
    }

    /// One of the attributes in which passes keep their notes.
    async fn mark(&self, copy: &Attr, name: &[u8]) -> Outcome<Option<Vec<u8>>> {
        if !copy.has_xattrs {
            return Ok(None);
        }
        match self.files.get_xattr(&self.caller, copy.id, name).await {
            Err(Fault::NoAttribute) => Ok(None),
            value => value.map(Some),
        }
    }
}

fn is_reserved(name: &[u8]) -> bool {
    matches!(name, SNAPSHOTS | SNAPSHOT_TIMES)
}

fn text(bytes: &[u8]) -> String {
    bytes.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// Calls on the source wait beside the runtime, as over a network each takes a while.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(call).await.expect("a panic ends the process")
}

fn fatal(fault: Fault) -> Error {
    match fault {
        Fault::Storage(error) => error,
        Fault::OverLimit => error!(NoSpace, "the share is full; raise its limit, and import again"),
        fault => error!(Conflict, "the share cannot be filled: {fault}"),
    }
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Storage(error) if error.kind == ErrorKind::Damaged => Self::failed(error),
            Fault::Storage(_) | Fault::OverLimit | Fault::Refused | Fault::ReadOnly => {
                Self::Fatal(fatal(fault))
            }
            fault => Self::failed(format!("in the share: {fault}")),
        }
    }
}

impl From<std::io::Error> for Setback {
    fn from(cause: std::io::Error) -> Self {
        match cause.kind() {
            std::io::ErrorKind::NotFound => Self::changing(),
            _ => Self::failed(format!("it cannot be read: {cause}")),
        }
    }
}
