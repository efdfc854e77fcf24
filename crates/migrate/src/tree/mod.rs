//! Makes a share equal to a directory.
//!
//! `walk` takes directories apart into jobs, `entry` brings one name into line, and `content` the
//! bytes of one file.

mod acl;
mod content;
mod entry;
mod source;
mod walk;

use crate::pass::{Pass, Report, Setback, Side};
use source::Listed;
use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::Semaphore;
use varve_io::{Error, ErrorKind, Result, entropy, error, fail};
use varve_share::{
    Attr, Caller, Edit, Fault, FileId, Files, New, Outcome, SNAPSHOT_TIMES, SNAPSHOTS, SetTime, ShareInfo,
    XattrMode,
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
}

impl Source {
    /// The path itself may lead through symbolic links.
    pub fn open(path: &Path) -> Result<Self> {
        if !Path::new("/proc/self/fd").exists() {
            fail!(Invalid, "extended attributes are read by way of /proc; mount it");
        }
        let open = || {
            let path = path.canonicalize()?;
            source::top(&path).map(|top| Self { path, top })
        };
        open().map_err(|cause| error!(Invalid, "cannot read {}: {cause}", path.display()))
    }

    /// The inode tells one export from another that is later mounted in its place.
    fn side(&self, choices: &Choices) -> Side {
        let is_data =
            |name: &Vec<u8>| !is_reserved(name) && name != b"lost+found" && !choices.excluded.contains(name);
        let path = text(self.path.as_os_str().as_encoded_bytes());
        let name = format!("{path} (inode {})", self.top.original.stat.id.1);
        Side { name, is_empty: !self.top.names.iter().any(is_data) }
    }
}

/// One pass.
struct Run {
    pass: Arc<Pass>,
    choices: Choices,
    files: Files,
    caller: Caller,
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
        probe: format!("{PROBE}{:016x}", entropy()).into_bytes(),
        jobs: walk::Jobs::default(),
        chunks: Semaphore::new(content::CHUNKS_IN_MEMORY),
        families: RefCell::default(),
        claims: RefCell::default(),
    });
    let top = FileId::root(share.id);
    let before = run.claim(top, (&source.path, &side), name).await.map_err(fatal)?;
    run.walk(source.top, before).await?;
    Ok(run.pass.report())
}

impl Run {
    /// Checks that the share may be filled from the source, and records that it is. Returns its top
    /// directory as it was.
    async fn claim(&self, top: FileId, (path, source): (&Path, &Side), name: String) -> Outcome<Attr> {
        let (files, caller) = (&self.files, &self.caller);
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
        if source::lies_beneath(path, &self.probe) {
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
