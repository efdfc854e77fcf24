//! Opening the listening sockets.
//!
//! Invariants: the Unix socket accepts nobody before its mode is 0600, and the only file ever
//! removed to make way for it is a socket on which nobody listens.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};
use varve_listen::{Aliases, BACKLOG, Port};

use crate::config::{BindError, Config, Limits, MIN_MEMORY_BYTES};
use crate::export::Backend;
use crate::server::{self, Server};
use crate::tls::Security;

/// Sockets that are bound, but not yet served. Clients that connect meanwhile wait.
pub struct Listeners {
    pub(crate) tcp: Option<Port>,
    pub(crate) unix: Option<(UnixListener, SocketFile)>,
    pub(crate) security: Option<Security>,
    pub(crate) memory_bytes: u64,
    pub(crate) limits: Limits,
}

impl Listeners {
    /// Checks `config`, loads its TLS files and binds its sockets. Needs no runtime.
    pub fn bind(config: Config) -> Result<Self, BindError> {
        if config.memory_bytes < MIN_MEMORY_BYTES {
            return Err(BindError::Memory(config.memory_bytes));
        }
        let security = config.tls.as_ref().map(Security::load).transpose()?;
        let tcp = config
            .tcp
            .map(|address| Port::bind(address).map_err(|cause| BindError::Tcp { address, cause }))
            .transpose()?;
        let unix = config
            .unix
            .map(|path| bind_unix(&path).map_err(|cause| BindError::Unix { path, cause }))
            .transpose()?;
        Ok(Self { tcp, unix, security, memory_bytes: config.memory_bytes, limits: Limits::default() })
    }

    /// Replaces the default limits.
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// The TCP address, with the port that the kernel picked if 0 was asked for.
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        self.tcp.as_ref().map(Port::address)
    }

    pub fn aliases(&self) -> Option<Aliases> {
        self.tcp.as_ref().map(Port::aliases)
    }

    /// Starts serving on the backend's cores, and returns at once. The backend of a node is its
    /// `varve_client::Cores`.
    pub fn serve(self, backend: impl Backend) -> Server {
        server::start(self, &backend)
    }
}

/// Removes the socket's file when dropped.
pub(crate) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // A file left behind is replaced at the next start.
        let _ = fs::remove_file(&self.0);
    }
}

fn bind_unix(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    let address = SockAddr::unix(path)
        .map_err(|_| io::Error::other("the path of a Unix socket has at most 107 bytes"))?;
    let new_socket = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    if let Ok(found) = fs::symlink_metadata(path) {
        if !found.file_type().is_socket() {
            return Err(io::Error::other("a file that is not a socket is there"));
        }
        match new_socket()?.connect(&address) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => return Err(io::Error::other("another program listens there")),
        }
    }
    let socket = new_socket()?;
    socket.bind(&address)?;
    let file = SocketFile(path.to_owned());
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    Ok((socket.into(), file))
}
