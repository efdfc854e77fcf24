//! A TCP port, on the node's own address and on the cluster's floating ones.
//!
//! Invariant: a floating address is listened on before the node has it, so none is ever refused.

use socket2::{Domain, Socket, Type};
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::Poll;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub const BACKLOG: i32 = 1024;

/// Bound, but not yet served.
pub struct Port {
    listener: std::net::TcpListener,
    address: SocketAddr,
    aliases: Aliases,
}

/// Sets the further addresses of a port.
#[derive(Clone, Default)]
pub struct Aliases(watch::Sender<Vec<IpAddr>>);

impl Aliases {
    pub fn set(&self, addresses: &[IpAddr]) {
        if *self.0.borrow() != addresses {
            self.0.send_replace(addresses.to_vec());
        }
    }
}

/// A socket that does not block, at an address that this machine need not have yet.
pub fn free_socket(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv4() { socket.set_freebind_v4(true) } else { socket.set_freebind_v6(true) }?;
    socket.bind(&address.into()).map(|()| socket)
}

impl Port {
    /// Needs no runtime.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let listener = std::net::TcpListener::from(socket);
        Ok(Self { address: listener.local_addr()?, listener, aliases: Aliases::default() })
    }

    /// With the port that the kernel picked, if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn aliases(&self) -> Aliases {
        self.aliases.clone()
    }

    /// Joins the current runtime.
    pub fn listen(self) -> io::Result<Acceptor> {
        let mut acceptor = Acceptor::of_aliases(self.address.port(), &self.aliases);
        acceptor.own = Some(self.address.ip());
        acceptor.listeners.push((self.address.ip(), TcpListener::from_std(self.listener)?));
        Ok(acceptor)
    }
}

pub struct Acceptor {
    own: Option<IpAddr>,
    port: u16,
    listeners: Vec<(IpAddr, TcpListener)>,
    wanted: watch::Receiver<Vec<IpAddr>>,
    /// Keeps `wanted` open.
    _aliases: Aliases,
}

impl Acceptor {
    /// It has no address of its own.
    pub fn of_aliases(port: u16, aliases: &Aliases) -> Self {
        let mut wanted = aliases.0.subscribe();
        wanted.mark_changed();
        Self { own: None, port, listeners: Vec::new(), wanted, _aliases: aliases.clone() }
    }

    /// Its future may be dropped.
    pub async fn accept(&mut self) -> io::Result<(TcpStream, SocketAddr)> {
        loop {
            let any = poll_fn(|cx| {
                let mut polls = self.listeners.iter().map(|(_, listener)| listener.poll_accept(cx));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            tokio::select! {
                biased;
                _ = self.wanted.changed() => self.follow(),
                accepted = any => {
                    self.listeners.rotate_left(1);
                    return accepted;
                }
            }
        }
    }

    fn follow(&mut self) {
        let (wanted, own) = (self.wanted.borrow_and_update().clone(), self.own);
        self.listeners.retain(|(ip, _)| own == Some(*ip) || wanted.contains(ip));
        for ip in wanted {
            let is_covered = own.is_some_and(|own| own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()));
            if is_covered || self.listeners.iter().any(|(known, _)| *known == ip) {
                continue;
            }
            let address = SocketAddr::new(ip, self.port);
            let listen =
                |socket: Socket| socket.listen(BACKLOG).and_then(|()| TcpListener::from_std(socket.into()));
            match free_socket(address, Type::STREAM).and_then(listen) {
                Ok(listener) => self.listeners.push((ip, listener)),
                Err(cause) => tracing::warn!("cannot listen on {address}: {cause}; {}", tcp_advice(&cause)),
            }
        }
    }
}

/// What the operator can do when [`Port::bind`] fails.
pub fn tcp_advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "stop the program that has the port, or choose another port",
        io::ErrorKind::AddrNotAvailable => "choose an address that this machine has",
        _ => "choose another address or port",
    }
}
