//! What the operator chooses, and what the server puts up with.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use varve_listen::{Tls, tcp_advice};

/// Of the request line and the headers together. A longer head gets 431.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
/// A request with more gets 431.
pub const MAX_HEADERS: usize = 256;

#[derive(Clone, Debug)]
pub struct Config {
    /// Port 0 picks a free port.
    pub address: SocketAddr,
    /// Offered on the same port.
    pub tls: Option<Tls>,
}

/// A client may overstay a time by a quarter of `head_time`.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Further ones get 503.
    pub connections: u32,
    /// From the first byte of a request, or of a TLS handshake, to the end of the headers.
    pub head_time: Duration,
    /// Between requests.
    pub idle_time: Duration,
    /// Without a byte of a request's body coming, or a byte of a response being taken.
    pub stall_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 2048,
            head_time: Duration::from_secs(20),
            // Longer than clients keep idle connections, so that they are the ones to close them.
            idle_time: Duration::from_secs(120),
            stall_time: Duration::from_secs(60),
        }
    }
}

/// Why the server cannot start.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen for S3 and Swift on {address}: {cause}; {}", tcp_advice(cause))]
    Tcp { address: SocketAddr, cause: io::Error },
    #[error("cannot use {} as the TLS {role} for S3 and Swift: {cause}", path.display())]
    Tls { role: &'static str, path: PathBuf, cause: String },
}
