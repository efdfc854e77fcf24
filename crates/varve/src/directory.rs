//! The files that the command line keeps in a node's directory.
//!
//! Invariant: they are written only under the directory's [`Lock`], and each is replaced whole. So a
//! second process changes nothing that a running node relies on, and a crash leaves no half a file.

use crate::error::{Context, Error, Result};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use varve_admin::Token;

pub const SYSTEM_DIR: &str = "/var/lib/varve";
const LOCK_FILE: &str = "lock";
const TOKEN_FILE: &str = "admin.token";
const OWNER_ONLY: u32 = 0o600;

/// A JSON file whose `version` is read before the rest.
pub trait Versioned: Serialize + DeserializeOwned {
    const FILE: &str;
    const VERSION: u64;
}

/// Where the running node listens. It means something only while the lock is held.
#[derive(Default, Serialize, Deserialize)]
pub struct Endpoints {
    pub admin: Option<SocketAddr>,
    pub nbd: Option<SocketAddr>,
    pub nbd_socket: Option<PathBuf>,
    pub iscsi: Option<SocketAddr>,
    pub nvme: Option<SocketAddr>,
    pub nfs: Option<SocketAddr>,
    /// For `varve mount`.
    pub mount: Option<SocketAddr>,
    /// Swift is there too.
    pub s3: Option<SocketAddr>,
}

impl Versioned for Endpoints {
    const FILE: &str = "endpoints.json";
    const VERSION: u64 = 1;
}

/// Why the node that holds the lock does not serve yet, in whole sentences and with advice.
#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub reason: String,
}

impl Versioned for Waiting {
    const FILE: &str = "waiting.json";
    const VERSION: u64 = 1;
}

pub struct Directory {
    path: PathBuf,
}

impl Directory {
    /// A command falls back on the system service's node, but no node is started there unasked.
    pub fn locate(given: Option<PathBuf>, starts_node: bool) -> Result<Directory> {
        let from_environment =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let own =
            from_environment("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
        let own = own.map(|data| data.join("varve"));
        let has_node = |dir: &Path| dir.join(LOCK_FILE).exists();
        let takes_system =
            !starts_node && !own.as_deref().is_some_and(has_node) && has_node(Path::new(SYSTEM_DIR));
        let path = given
            .or(takes_system.then(|| SYSTEM_DIR.into()))
            .or(own)
            .ok_or_else(|| Error::invalid("this user has no home directory; name the node's with --dir"))?;
        let path = std::path::absolute(&path).context(path.display())?;
        if path.to_str().is_none() {
            return Err(Error::invalid(format!(
                "{} is not valid UTF-8; choose another --dir",
                path.display()
            )));
        }
        Ok(Directory { path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the directory if need be, and takes it for this process.
    pub fn lock(&self) -> Result<Lock<'_>> {
        let failure = format!("cannot use {} as the node's directory", self.path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path).context(&failure)?;
        let file = owner_only().open(self.path.join(LOCK_FILE)).context(&failure)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => {
                let path = self.path.display();
                let message =
                    format!("{path} is in use by another varve process; stop that, or choose another --dir");
                return Err(Error::new("conflict", message));
            }
            result => result.context(&failure)?,
        }
        let lock = Lock { directory: self, _file: file };
        lock.remove_run_files()?;
        Ok(lock)
    }

    /// Asks without taking the lock, so it never gets in the way of a node that is starting.
    /// Not for the holder: closing any descriptor of the file releases a process's POSIX lock.
    pub fn is_locked(&self) -> Result<bool> {
        let path = self.path.join(LOCK_FILE);
        let failure = format!("cannot read {}", path.display());
        let Some(file) = if_present(File::open(&path)).context(&failure)? else { return Ok(false) };
        Ok(fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).context(&failure)?.is_some())
    }

    pub fn read<T: Versioned>(&self) -> Result<Option<T>> {
        let Some(text) = self.read_text(T::FILE)? else { return Ok(None) };
        let path = self.path.join(T::FILE);
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!(
                "{} is not valid: {cause}; correct it, or delete it to get the defaults",
                path.display()
            ))
        };
        let fields: serde_json::Value = serde_json::from_str(&text).map_err(|error| damaged(&error))?;
        match fields["version"].as_u64() {
            None => Err(damaged(&"it has no `version`, or that is not a whole number")),
            Some(version) if version > T::VERSION => Err(Error::invalid(format!(
                "{} has format version {version}, from a newer Varve; this one reads up to {}, so upgrade it",
                path.display(),
                T::VERSION
            ))),
            Some(_) => serde_json::from_str(&text).map(Some).map_err(|error| damaged(&error)),
        }
    }

    pub fn token(&self) -> Result<Option<Token>> {
        let weak = || {
            let path = self.path.join(TOKEN_FILE);
            let rule = "must hold one word of 32 to 512 ASCII characters";
            Error::invalid(format!(
                "{} {rule}; delete it and restart the node to get a new token",
                path.display()
            ))
        };
        self.read_text(TOKEN_FILE)?.map(|text| Token::parse(&text).ok_or_else(weak)).transpose()
    }

    /// Without the byte-order mark that some editors add.
    fn read_text(&self, name: &str) -> Result<Option<String>> {
        let path = self.path.join(name);
        let text =
            if_present(fs::read_to_string(&path)).context(format_args!("cannot read {}", path.display()))?;
        Ok(text.map(|text| text.trim_start_matches('\u{feff}').to_owned()))
    }
}

/// The right to write in a directory. The kernel releases it however the process ends.
pub struct Lock<'a> {
    directory: &'a Directory,
    _file: File,
}

impl Lock<'_> {
    pub fn directory(&self) -> &Directory {
        self.directory
    }

    pub fn remove<T: Versioned>(&self) -> Result<()> {
        let path = self.directory.path.join(T::FILE);
        if_present(fs::remove_file(&path)).map(drop).context(format_args!("cannot remove {}", path.display()))
    }

    pub fn write<T: Versioned>(&self, value: &T) -> Result<()> {
        #[derive(Serialize)]
        struct Stamped<'a, T> {
            version: u64,
            #[serde(flatten)]
            value: &'a T,
        }
        let text = serde_json::to_string_pretty(&Stamped { version: T::VERSION, value }).context(T::FILE)?;
        self.replace(T::FILE, &text)
    }

    /// The admin token, made on first use and kept readable by its owner alone.
    pub fn token(&self) -> Result<Token> {
        if let Some(token) = self.directory.token()? {
            let path = self.directory.path.join(TOKEN_FILE);
            fs::set_permissions(&path, Permissions::from_mode(OWNER_ONLY)).context(path.display())?;
            return Ok(token);
        }
        let token = Token::generate().context("cannot make an admin token")?;
        self.replace(TOKEN_FILE, token.secret())?;
        Ok(token)
    }

    pub fn replace(&self, name: &str, text: &str) -> Result<()> {
        let directory = &self.directory.path;
        let (path, draft) = (directory.join(name), directory.join(format!("{name}.new")));
        let steps = || {
            if_present(fs::remove_file(&draft))?;
            let mut file = owner_only().create_new(true).open(&draft)?;
            writeln!(file, "{text}")?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(directory)?.sync_all()
        };
        steps().context(format_args!("cannot write {}", path.display()))
    }

    /// A dead node's port may be another program's by now, and must not be sent the token.
    fn remove_run_files(&self) -> Result<()> {
        self.remove::<Endpoints>()?;
        self.remove::<Waiting>()
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        // If it stays, it is ignored, as it is after a crash.
        let _ = self.remove_run_files();
    }
}

fn owner_only() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(OWNER_ONLY);
    options
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
