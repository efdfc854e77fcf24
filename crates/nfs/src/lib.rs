//! The NFS gateway: serves shares by NFS 3 and 4.1, with the mount protocol on the same TCP port.
//!
//! Invariants: the gateway stores nothing, and answers a change only once it is durable. Who may do
//! what is decided by the share's owner. Whatever clients send, their buffers stay inside one budget.
//!
//! [`Listeners::bind`] opens the port, [`Listeners::serve`] serves it from a node's cores, and
//! [`Server::stop`] ends that. `docs/nfs.md` says what clients see.

mod budget;
mod connection;
mod mount;
mod once;
mod programs;
#[cfg(test)]
mod properties;
mod rpc;
mod rpcbind;
mod server;
mod status;
mod v3;
mod v4;
mod xdr;

pub use server::{BindError, Config, Listeners, MIN_MEMORY_BYTES, Server};
