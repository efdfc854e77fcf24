//! The gateways' ports and certificates. Knows nothing of their protocols.

mod port;
mod tls;

pub use port::{Acceptor, Aliases, BACKLOG, Port, free_socket, tcp_advice};
pub use tls::{Security, Tls, Unusable};
