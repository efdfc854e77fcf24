//! What the operator chooses, and what can be wrong with it.
//!
//! Invariant: every mistake in a [`Config`] is found by `Listeners::bind`, before anything is served.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use varve_listen::Tls;
use varve_listen::tcp_advice;

/// The smallest budget that has room for the largest request beside the receive buffers.
pub const MIN_MEMORY_BYTES: u64 = 40 << 20;

/// Where the gateway listens, and how much memory it may use.
#[derive(Clone, Debug)]
pub struct Config {
    /// Port 0 picks a free port.
    pub tcp: Option<SocketAddr>,
    /// Made with mode 0600. Its clients count as 127.0.0.1, and never have to use TLS.
    pub unix: Option<PathBuf>,
    pub tls: Option<Tls>,
    /// Bounds the request buffers of all connections together. At least [`MIN_MEMORY_BYTES`].
    pub memory_bytes: u64,
}

/// What the gateway puts up with from its clients.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Connections past their handshake. Further ones are refused, and told why.
    pub connections: u32,
    /// From accepting a connection to attaching its export, TLS included.
    pub handshake_time: Duration,
    /// How long a client may hold buffers that others wait for, and hardly move a byte.
    pub stall_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 1024,
            handshake_time: Duration::from_secs(30),
            stall_time: Duration::from_secs(10),
        }
    }
}

/// Why the gateway cannot start.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen for NBD on {address}: {cause}; {}", tcp_advice(cause))]
    Tcp { address: SocketAddr, cause: io::Error },
    #[error("cannot listen for NBD on the socket {}: {cause}; choose another path", path.display())]
    Unix { path: PathBuf, cause: io::Error },
    #[error("cannot use {} as the TLS {role} for NBD: {cause}", path.display())]
    Tls { role: &'static str, path: PathBuf, cause: String },
    #[error(
        "NBD needs {MIN_MEMORY_BYTES} bytes for its buffers, and was given {0}; give the node more memory"
    )]
    Memory(u64),
}
