//! Telling neighbours that an address is here now.

use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

pub fn announce(ip: IpAddr, index: u32, mac: [u8; 6]) -> io::Result<()> {
    match ip {
        IpAddr::V4(ip) => gratuitous_arp(ip, index, mac),
        IpAddr::V6(ip) => neighbour_advertisement(ip, index, mac),
    }
}

/// A request for the address itself, as RFC 5227 announces one.
fn gratuitous_arp(ip: Ipv4Addr, index: u32, mac: [u8; 6]) -> io::Result<()> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's socket addresses, and the family and length say so.
    let everyone = unsafe {
        *storage.view_as() = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ARP as u16).to_be(),
            sll_ifindex: index as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 6,
            sll_addr: [0xff; 8],
        };
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    };
    let request = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &mac, &ip.octets(), &[0; 6], &ip.octets()].concat();
    Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?.send_to(&request, &everyone).map(drop)
}

/// Unsolicited, and overriding (RFC 4861, 7.2.6). The kernel adds the checksum.
fn neighbour_advertisement(ip: Ipv6Addr, index: u32, mac: [u8; 6]) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
    socket.set_multicast_hops_v6(255)?;
    socket.set_multicast_loop_v6(false)?;
    socket.bind(&SocketAddrV6::new(ip, 0, 0, index).into())?;
    let everyone = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, index);
    socket
        .send_to(
            &[&[136, 0, 0, 0, 0x20, 0, 0, 0][..], &ip.octets(), &[2, 1], &mac].concat(),
            &everyone.into(),
        )
        .map(drop)
}
