//! An interface's addresses, through netlink.
//!
//! Invariant: an address is added with a short life. So the kernel takes it from a node that is killed
//! or frozen before another is given it.

use ipnet::IpNet;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

const LIFE_SECONDS: u32 = 2;

pub struct Interface {
    socket: OwnedFd,
    pub index: u32,
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

/// Whether this machine has the address.
pub fn is_local(ip: IpAddr) -> bool {
    let source =
        || UdpSocket::bind((ip, 0)).and_then(|socket| socket.connect((ip, 9)).and(socket.local_addr()));
    source().is_ok()
}

impl Interface {
    pub fn named(name: &str) -> io::Result<Self> {
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let any = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, index: net::netdevice::name_to_index(any, name)? })
    }

    /// The body of the kernel's answer.
    fn ask(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<u8>> {
        let (length, flags) = (16 + body.len() as u32, (libc::NLM_F_REQUEST | flags) as u16);
        let message =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        net::send(&self.socket, &message, SendFlags::empty())?;
        let mut answer = vec![0; 16 << 10];
        let (length, _) = net::recv(&self.socket, &mut answer[..], RecvFlags::empty())?;
        let code = i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]);
        if i32::from(u16::from_ne_bytes([answer[4], answer[5]])) == libc::NLMSG_ERROR && code != 0 {
            return Err(io::Error::from_raw_os_error(-code));
        }
        Ok(answer[16..length.max(32)].to_vec())
    }

    /// Whether it is up and has a carrier, and its Ethernet address if it has one.
    pub fn state(&self) -> io::Result<(bool, Option<[u8; 6]>)> {
        let link =
            self.ask(libc::RTM_GETLINK, 0, &[&[0; 4][..], &self.index.to_ne_bytes(), &[0; 8]].concat())?;
        let is_running = i32::from_ne_bytes([link[8], link[9], link[10], link[11]]) & libc::IFF_RUNNING != 0;
        let mut attributes = &link[16..];
        while let [a, b, c, d, ..] = *attributes {
            let length = usize::from(u16::from_ne_bytes([a, b])).max(4);
            if u16::from_ne_bytes([c, d]) == libc::IFLA_ADDRESS {
                return Ok((
                    is_running,
                    attributes.get(4..length).and_then(|address| address.try_into().ok()),
                ));
            }
            attributes = attributes.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok((is_running, None))
    }

    fn change(&self, kind: u16, flags: i32, network: IpNet) -> io::Result<()> {
        let family = if network.addr().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        // Duplicate detection would hold the address back for a second.
        let mut body = vec![family as u8, network.prefix_len(), libc::IFA_F_NODAD as u8, 0];
        body.extend(self.index.to_ne_bytes());
        // With no preferred life, IPv6 does not choose it for this machine's own connections.
        let (address, lives) =
            (octets(network.addr()), [0, LIFE_SECONDS, 0, 0].map(u32::to_ne_bytes).concat());
        for (kind, value) in
            [(libc::IFA_LOCAL, &address), (libc::IFA_ADDRESS, &address), (libc::IFA_CACHEINFO, &lives)]
        {
            body.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).concat());
            body.extend(value);
        }
        self.ask(kind, libc::NLM_F_ACK | flags, &body).map(drop)
    }

    /// Adds the address, or renews its life.
    pub fn keep(&self, network: IpNet) -> io::Result<()> {
        self.change(libc::RTM_NEWADDR, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, network)
    }

    pub fn remove(&self, network: IpNet) -> io::Result<()> {
        self.change(libc::RTM_DELADDR, 0, network)
    }
}

/// Resets this process's TCP connections at `ip`. A client that only waits for a reply would otherwise
/// never learn that the address has gone.
pub fn reset_connections(ip: IpAddr) {
    let is_meant = |socket: BorrowedFd| {
        let socket = socket2::SockRef::from(&socket);
        let local = socket.local_addr().ok().and_then(|local| local.as_socket());
        local.is_some_and(|local| local.ip().to_canonical() == ip) && socket.peer_addr().is_ok()
    };
    let Ok(listing) = std::fs::read_dir("/proc/self/fd") else { return };
    for number in listing.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        // SAFETY: the descriptor may be closed or reused meanwhile. It is only looked at, which then fails
        // or describes another file; what is reset is a duplicate, after a second look.
        let seen = unsafe { BorrowedFd::borrow_raw(number) };
        if is_meant(seen)
            && let Ok(own) = seen.try_clone_to_owned()
            && is_meant(std::os::fd::AsFd::as_fd(&own))
            && let Err(error) = net::connect_unspec(&own)
        {
            tracing::debug!("cannot reset connection {}: {error}", own.as_raw_fd());
        }
    }
}
