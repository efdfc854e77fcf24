//! What a gateway knows of its cluster.

use std::net::SocketAddr;
use varve_volume::Protocol;

/// An address at which a protocol is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portal {
    /// Stays with the address, and is never zero.
    pub id: u16,
    pub address: SocketAddr,
    /// The node that answers there now.
    pub node: u32,
    pub is_floating: bool,
}

/// None of it costs I/O.
pub trait Site: Send + Sync {
    fn cluster(&self) -> u64;
    fn node(&self) -> u32;
    /// This node's, the other nodes', and then the floating ones.
    fn portals(&self, protocol: Protocol) -> Vec<Portal>;

    /// The one that a connection to `local` has come through.
    fn portal(&self, protocol: Protocol, local: SocketAddr) -> Portal {
        let floating =
            self.portals(protocol).into_iter().find(|at| at.is_floating && at.address.ip() == local.ip());
        let id = floating.map_or(Portal::id_of_node(self.node()), |portal| portal.id);
        Portal { id, address: local, node: self.node(), is_floating: floating.is_some() }
    }

    /// What discovery through `local` offers: that portal first, then the others of its kind.
    fn offered(&self, protocol: Protocol, local: SocketAddr) -> Vec<Portal> {
        let own = self.portal(protocol, local);
        let is_of_use = |other: &Portal| {
            other.id != own.id
                && other.is_floating == own.is_floating
                && (local.ip().is_loopback() || !other.address.ip().is_loopback())
        };
        [own].into_iter().chain(self.portals(protocol).into_iter().filter(is_of_use)).collect()
    }
}

impl Portal {
    pub fn id_of_node(node: u32) -> u16 {
        (node.saturating_sub(1) % 0x7fff) as u16 + 1
    }

    pub fn id_of_floating(address: u32) -> u16 {
        0x8000 + (address % 0x7ff0) as u16
    }
}
