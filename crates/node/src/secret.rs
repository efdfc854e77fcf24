//! Where a node gets the operator's secret.

use crate::platform::blocking;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use varve_io::{LocalFuture, Result, error, fail};
use varve_vault::{MAX_TEXT_BYTES, Secrets};

const OWN_FILE: &str = "secret.key";
const COMMAND_TIME: Duration = Duration::from_secs(20);

/// Its `Display` names it in messages.
pub trait SecretSource: fmt::Display + Send + Sync {
    /// Varve's own file gives none while it does not exist.
    fn read(&self) -> LocalFuture<'_, Result<Secrets>>;

    /// Whether it is Varve's own, which Varve writes and shares with the other nodes.
    fn is_own(&self) -> bool;

    /// Durably replaces Varve's own.
    fn write(&self, secrets: Secrets) -> LocalFuture<'_, Result<()>>;
}

#[derive(Clone, Debug)]
pub enum SecretSpec {
    /// A file in this directory.
    Own(PathBuf),
    File(PathBuf),
    /// For `sh -c`. It prints what a file would hold.
    Command(String),
}

impl fmt::Display for SecretSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(dir) => write!(out, "{}", dir.join(OWN_FILE).display()),
            Self::File(path) => write!(out, "{}", path.display()),
            // Its arguments may hold a credential.
            Self::Command(_) => out.write_str("the output of --secret-command"),
        }
    }
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

async fn run(command: &str) -> Result<Vec<u8>> {
    let mut shell = tokio::process::Command::new("/bin/sh");
    shell.arg("-c").arg(command).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let finish = async {
        let (mut child, mut bytes) = (shell.spawn()?, Vec::new());
        let output = child.stdout.take().expect("it is piped");
        output.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
        io::Result::Ok((child.wait().await?, bytes))
    };
    match tokio::time::timeout(COMMAND_TIME, finish).await {
        Ok(Ok((status, bytes))) if status.success() || bytes.len() > MAX_TEXT_BYTES => Ok(bytes),
        Ok(Ok((status, _))) => {
            fail!(Unavailable, "the command has failed ({status}); the node's log has what it said")
        }
        Ok(Err(cause)) => fail!(Unavailable, "the command cannot be run: {cause}"),
        Err(_) => fail!(Unavailable, "the command has not ended in {} s", COMMAND_TIME.as_secs()),
    }
}

impl SecretSource for SecretSpec {
    fn read(&self) -> LocalFuture<'_, Result<Secrets>> {
        let read = async move {
            let (path, is_own) = match self {
                Self::Command(command) => return Secrets::parse(&run(command).await?),
                Self::Own(dir) => (dir.join(OWN_FILE), true),
                Self::File(path) => (path.clone(), false),
            };
            let read = move || match read_file(&path) {
                Err(cause) if is_own && cause.kind() == io::ErrorKind::NotFound => Ok(Secrets::default()),
                bytes => Secrets::parse(&bytes.map_err(|cause| error!(Invalid, "{cause}"))?),
            };
            blocking(read).await
        };
        Box::pin(async move {
            read.await.map_err(|error| error.about(format!("cannot read a secret from {self}")))
        })
    }

    fn is_own(&self) -> bool {
        matches!(self, Self::Own(_))
    }

    fn write(&self, secrets: Secrets) -> LocalFuture<'_, Result<()>> {
        let Self::Own(dir) = self.clone() else { unreachable!("only Varve's own is written") };
        let (path, draft) = (dir.join(OWN_FILE), dir.join(format!("{OWN_FILE}.new")));
        let write = move || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(secrets.text().as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&dir)?.sync_all()
        };
        let name = self.to_string();
        Box::pin(blocking(move || {
            write().map_err(|cause| error!(Unavailable, "cannot write {name}: {cause}"))
        }))
    }
}
