//! The NBD gateway: serves volumes and their snapshots over TCP, TLS and Unix sockets.
//!
//! Invariants: the gateway stores nothing, and answers a write only once storage has made it durable.
//! Whatever clients send, their request buffers stay inside one budget.
//!
//! [`Listeners::bind`] opens the sockets, [`Listeners::serve`] serves them from a node's cores, and
//! [`Server::stop`] ends that. The protocol knows storage only by the traits [`Backend`], [`Exports`]
//! and [`Device`]. `docs/nbd.md` says what clients see.

mod arena;
mod budget;
mod config;
mod export;
mod farewell;
mod flight;
mod handshake;
mod inbox;
mod listen;
mod options;
mod outbox;
#[cfg(test)]
mod properties;
mod reply;
mod request;
mod server;
mod socket;
mod stall;
mod tls;
mod transmit;
mod volumes;

pub use config::{BindError, Config, Limits, MIN_MEMORY_BYTES, Tls};
pub use export::{Backend, Device, Export, Exports, Extent, Failure, FailureKind, Payload};
pub use listen::Listeners;
pub use server::Server;
