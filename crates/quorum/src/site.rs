//! Where a node is for one run: its directory and its ports.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::net::TcpListener;
use varve_io::{Error, Result, error, fail};
use varve_trust::{Authority, Founding, Identity};

/// The etcd of a node that was just killed needs a moment to let go of its ports.
const BIND_ATTEMPTS: u32 = 20;
const BIND_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Site {
    /// The caller holds its lock.
    pub dir: PathBuf,
    /// Where other nodes reach this one. etcd's two ports are on the same IP address.
    pub address: SocketAddr,
    pub peer_port: u16,
    pub client_port: u16,
    pub quota_bytes: u64,
}

pub fn file_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| error!(Unavailable, "{}: {cause}", path.display())
}

pub fn make_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(file_error(path))
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().expect("it is in the node's directory"))?.sync_all()
}

/// Replaces a file whole, with one that only its owner can read.
pub fn write_secret(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension("new");
    let steps = || {
        fs::remove_file(&draft).or_else(|error| if draft.exists() { Err(error) } else { Ok(()) })?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    steps().map_err(file_error(path))
}

/// Renames a file, if it is there, to `NAME.old-N`.
pub fn set_aside(path: &Path) -> Result<()> {
    if path.exists() {
        let mut names = (1u32..).map(|n| path.with_added_extension(format!("old-{n}")));
        let aside = names.find(|name| !name.exists()).expect("some number is free");
        fs::rename(path, &aside).and_then(|()| sync_parent(path)).map_err(file_error(path))?;
        tracing::info!("{} is no longer used, and is kept as {}", path.display(), aside.display());
    }
    Ok(())
}

impl Site {
    pub(crate) fn peer_address(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.peer_port)
    }

    pub(crate) fn client_address(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.client_port)
    }

    pub(crate) fn embedded_state(&self) -> PathBuf {
        self.dir.join("state.redb")
    }

    pub(crate) fn etcd_dir(&self) -> PathBuf {
        self.dir.join("etcd")
    }

    /// Each seat has a directory of its own. So old data is never started on, and never overwritten.
    pub(crate) fn data_dir(&self, founding: Founding, member: u64) -> PathBuf {
        self.etcd_dir().join(format!("{founding}.{member:x}"))
    }

    pub(crate) fn tls_dir(&self) -> PathBuf {
        self.dir.join("tls")
    }

    /// etcd's working directory, which holds the relay's sockets.
    pub(crate) fn run_dir(&self) -> PathBuf {
        self.dir.join("run")
    }

    pub(crate) fn write_certificates(&self, authority: &Authority, identity: &Identity) -> Result<()> {
        let dir = self.tls_dir();
        make_dir(&dir)?;
        write_secret(&dir.join("ca.pem"), authority.certificate())?;
        write_secret(&dir.join("node.pem"), &identity.certificate.certificate)?;
        write_secret(&dir.join("node.key"), &identity.certificate.key)
    }

    pub(crate) async fn listen(&self) -> Result<TcpListener> {
        let ip = self.address.ip();
        if ip.is_unspecified() || ip.is_multicast() {
            fail!(
                Invalid,
                "other nodes cannot reach this one at {ip}; give its address with --cluster-listen"
            );
        }
        bind(self.address, "other nodes", "--cluster-port").await
    }

    pub(crate) async fn check_etcd_ports(&self) -> Result<()> {
        let _held = bind(self.peer_address(), "etcd's peers", "--etcd-peer-port").await?;
        bind(self.client_address(), "etcd's clients", "--etcd-client-port").await.map(drop)
    }
}

async fn bind(address: SocketAddr, whom: &str, flag: &str) -> Result<TcpListener> {
    let mut attempts = 1..BIND_ATTEMPTS;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse && attempts.next().is_some() => {
                tokio::time::sleep(BIND_PAUSE).await;
            }
            Err(cause) => fail!(
                Conflict,
                "cannot listen for {whom} on {address}: {cause}; choose another {flag} or --cluster-listen address"
            ),
        }
    }
}
