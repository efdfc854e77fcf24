//! A client for etcd 3.4 and later: the [`varve_cluster::State`] engine, and the calls that look
//! after an etcd. Knows nothing of who runs that etcd.
//!
//! All sockets live on one runtime that the caller provides, so the futures may be awaited anywhere.

mod endpoint;
mod engine;
mod grpc;
mod messages;
mod server;

pub use endpoint::{Endpoint, Tls};
pub use engine::Etcd;
pub use messages::{Member, Status};
pub use server::Server;
