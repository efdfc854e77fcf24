//! Telling this machine's rpcbind (RFC 1833, version 3) where the port is.
//!
//! Invariants: an entry is removed only if it names this gateway's address, or one at which
//! connections are refused. Beside another server that lives, nothing is registered at all, since a
//! client must get NFS and the mount protocol from the same one.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::programs::{ALL, MOUNT, NFS};
use crate::rpc::{self, LAST_FRAGMENT};
use crate::xdr::{Malformed, Parsed, Reader};

const SOCKET: &str = "/run/rpcbind.sock";
const PROGRAM: u32 = 100_000;
const VERSION: u32 = 3;
const SET: u32 = 1;
const UNSET: u32 = 2;
const DUMP: u32 = 4;
const PATIENCE: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 256 << 10;
const MAX_STRING_BYTES: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    program: u32,
    version: u32,
    address: SocketAddr,
}

/// Whether there may be something to [`unregister`].
pub async fn register(address: SocketAddr) -> bool {
    let Ok(socket) = UnixStream::connect(SOCKET).await else { return false };
    let outcome = timeout(PATIENCE, Rpcbind { socket, xid: 0 }.register(address)).await;
    if let Err(error) = outcome.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())) {
        let port = address.port();
        tracing::warn!(
            "NFS is not registered with rpcbind: {error}; mount with proto=tcp,port={port},mountport={port}"
        );
    }
    true
}

pub async fn unregister(address: SocketAddr) {
    let unregister = async {
        let mut rpcbind = Rpcbind { socket: UnixStream::connect(SOCKET).await?, xid: 0 };
        for entry in rpcbind.entries().await? {
            if addresses(address).contains(&entry.address) {
                rpcbind.change(UNSET, &entry).await?;
            }
        }
        io::Result::Ok(())
    };
    // What stays behind is replaced at the next start.
    let _ = timeout(PATIENCE, unregister).await;
}

/// A listener on all of IPv6 also takes IPv4.
fn addresses(bound: SocketAddr) -> Vec<SocketAddr> {
    let also = (bound.ip() == Ipv6Addr::UNSPECIFIED).then_some(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
    also.into_iter().chain([bound.ip()]).map(|ip| SocketAddr::new(ip, bound.port())).collect()
}

/// It sends nothing to an address that is not this machine's.
async fn is_dead(address: SocketAddr) -> bool {
    // To Linux, connecting to the unspecified address means loopback.
    std::net::UdpSocket::bind((address.ip(), 0)).is_ok()
        && TcpStream::connect(address).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

struct Rpcbind {
    socket: UnixStream,
    xid: u32,
}

impl Rpcbind {
    async fn register(mut self, address: SocketAddr) -> io::Result<()> {
        let (ours, found) = (addresses(address), self.entries().await?);
        for entry in &found {
            if !ours.contains(&entry.address) && !is_dead(entry.address).await {
                return Err(io::Error::other(format!("another NFS server is, at {}", entry.address)));
            }
        }
        for entry in &found {
            self.change(UNSET, entry).await?;
        }
        for (program, version) in ALL {
            for &address in &ours {
                self.change(SET, &Entry { program, version, address }).await?;
            }
        }
        Ok(())
    }

    async fn entries(&mut self) -> io::Result<Vec<Entry>> {
        read_entries(&mut self.call(DUMP, None).await?).map_err(garbled)
    }

    async fn change(&mut self, procedure: u32, entry: &Entry) -> io::Result<()> {
        let is_done = self.call(procedure, Some(entry)).await?.bool().map_err(garbled)?;
        is_done.then_some(()).ok_or_else(|| io::Error::other("another user's server has the entry"))
    }

    async fn call(&mut self, procedure: u32, entry: Option<&Entry>) -> io::Result<Reader> {
        self.xid += 1;
        let mut out = rpc::ask(self.xid, PROGRAM, VERSION, procedure);
        if let Some(&Entry { program, version, address }) = entry {
            let [high, low] = address.port().to_be_bytes();
            out.u32(program).u32(version).opaque(if address.is_ipv4() { b"tcp" } else { b"tcp6" });
            // The last is the owner, which rpcbind takes from the socket instead.
            out.opaque(format!("{}.{high}.{low}", address.ip()).as_bytes()).opaque(b"varve");
        }
        rpc::seal(&mut out);
        self.socket.write_all(&out.copy_since(Default::default())).await?;
        let mut record = Vec::new();
        loop {
            let mark = self.socket.read_u32().await?;
            let start = record.len();
            let end = start + (mark & !LAST_FRAGMENT) as usize;
            if end > MAX_REPLY_BYTES {
                return Err(garbled(Malformed));
            }
            record.resize(end, 0);
            self.socket.read_exact(&mut record[start..]).await?;
            if mark & LAST_FRAGMENT != 0 {
                let mut results = Reader::new(record.into());
                return rpc::read_success(&mut results, self.xid).map(|()| results).map_err(garbled);
            }
        }
    }
}

fn garbled(Malformed: Malformed) -> io::Error {
    io::Error::other("its reply is a refusal, or makes no sense")
}

/// Those of NFS and the mount protocol over TCP.
pub fn read_entries(results: &mut Reader) -> Parsed<Vec<Entry>> {
    let mut entries = Vec::new();
    while results.bool()? {
        let (program, version) = (results.u32()?, results.u32()?);
        let is_tcp = matches!(results.slice(MAX_STRING_BYTES)?, b"tcp" | b"tcp6");
        let address = parse_address(results.slice(MAX_STRING_BYTES)?);
        results.slice(MAX_STRING_BYTES)?;
        if is_tcp && [NFS, MOUNT].contains(&program) {
            entries.push(Entry { program, version, address: address.ok_or(Malformed)? });
        }
    }
    Ok(entries)
}

/// A universal address: the host, and the port's two bytes after dots.
fn parse_address(text: &[u8]) -> Option<SocketAddr> {
    let (rest, low) = str::from_utf8(text).ok()?.rsplit_once('.')?;
    let (host, high) = rest.rsplit_once('.')?;
    Some(SocketAddr::new(host.parse().ok()?, u16::from_be_bytes([high.parse().ok()?, low.parse().ok()?])))
}
