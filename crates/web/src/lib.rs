//! The HTTP/1.1 server that S3 and Swift share. Knows nothing of either.
//!
//! Invariants: a connection stays on one core, so nothing that a handler touches need be `Send`. A
//! handler's future is polled to its end, even if its client leaves. What a handler leaves unread
//! of a request is never taken for the next request.
//!
//! [`Listeners::bind`] opens the port, [`Listeners::serve`] serves it from a node's cores, and
//! [`Server::stop`] ends that.

mod body;
pub mod conditions;
mod config;
mod connection;
pub mod range;
mod request;
mod server;
#[cfg(test)]
mod tests;
mod watch;
mod wire;

pub use body::Body;
pub use config::{BindError, Config, Limits, MAX_HEAD_BYTES, MAX_HEADERS};
pub use http;
pub use request::{BodyError, RequestBody};
pub use server::{Listeners, Server};
pub use varve_listen::Tls;

/// It has the extension [`Connection`].
pub type Request = http::Request<RequestBody>;
pub type Response = http::Response<Body>;

/// How a request came.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub peer: std::net::SocketAddr,
    /// Whether it came over TLS.
    pub secure: bool,
}
