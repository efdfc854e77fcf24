//! What this crate assumes of a network.

use std::io;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};
use varve_cluster::NodeId;
use varve_io::LocalFuture;

/// Bytes in order, both ways. It may break or fall silent at any time, in either direction.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

/// It stays on the core that made it.
pub type Stream = Box<dyn Duplex>;

/// A connection that has arrived. Run on the core that it is for, it proves which node it is from.
pub type Incoming = Box<dyn FnOnce() -> LocalFuture<'static, io::Result<(NodeId, Stream)>> + Send>;

/// Takes a connection, and the number of the core that it asks for. Any thread may call it.
pub type Accept = Arc<dyn Fn(u32, Incoming) + Send + Sync>;

/// Streams between the nodes of one cluster. Both ends have proved which node they are.
pub trait Network: Send + Sync {
    /// Fails unless it is `node` that answers at `address`. The caller bounds the wait, and sends
    /// before it expects to receive.
    fn connect(&self, node: NodeId, address: &str, core: u32) -> LocalFuture<'static, io::Result<Stream>>;

    /// Hands connections to `accept` from now on. Without one, they are refused.
    fn listen(&self, accept: Option<Accept>);
}
