//! The gateways' ports and certificates. Knows nothing of their protocols.

mod tls;

use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

pub use tls::{Security, Tls, Unusable};

pub const BACKLOG: i32 = 1024;

/// A listener that does not block. Needs no runtime.
pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// What the operator can do when [`bind_tcp`] fails.
pub fn tcp_advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "stop the program that has the port, or choose another port",
        io::ErrorKind::AddrNotAvailable => "choose an address that this machine has",
        _ => "choose another address or port",
    }
}
