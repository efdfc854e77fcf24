//! The gateways for initiators: iSCSI and NVMe/TCP.

use crate::error::Result;
use crate::gateways::bind_port;
use crate::settings::Settings;
use std::net::SocketAddr;
use std::sync::Arc;
use varve_fabric::{Fabric, Portal, Site};
use varve_listen::Port;
use varve_node::Node;
use varve_volume::Protocol;

/// Bound, but not yet served.
pub struct Ports {
    pub iscsi: Option<Port>,
    pub nvme: Option<Port>,
}

impl Ports {
    pub fn bind(settings: &Settings) -> Result<Ports> {
        Ok(Ports {
            iscsi: bind_port(settings, settings.san.iscsi_port, "iSCSI", "--iscsi-port")?,
            nvme: bind_port(settings, settings.san.nvme_port, "NVMe/TCP", "--nvme-port")?,
        })
    }

    pub fn serve(self, node: &Node, settings: &Settings, own: varve_node::Ports) -> Arc<Fabric> {
        let fabric = Fabric::new(
            node.cores(),
            Arc::new(Cluster { node: node.clone(), own }),
            settings.memory_bytes / 16,
        );
        self.iscsi.into_iter().for_each(|port| varve_iscsi::serve(&fabric, port));
        self.nvme.into_iter().for_each(|port| varve_nvme::serve(&fabric, port));
        fabric
    }
}

struct Cluster {
    node: Node,
    own: varve_node::Ports,
}

impl Site for Cluster {
    fn cluster(&self) -> u64 {
        self.node.cluster_id()
    }

    fn node(&self) -> u32 {
        self.node.id().0
    }

    fn portals(&self, protocol: Protocol) -> Vec<Portal> {
        let mut portals = vec![];
        for (node, ports) in [(self.node.id(), self.own)].into_iter().chain(self.node.peer_ports()) {
            let (id, address) = (
                Portal::id_of_node(node.0),
                if protocol == Protocol::Iscsi { ports.iscsi } else { ports.nvme },
            );
            portals.extend(address.map(|address| Portal { id, address, node: node.0, is_floating: false }));
        }
        for floating in self.node.assignments() {
            let (id, node) = (Portal::id_of_floating(floating.id), floating.node.map_or(0, |node| node.0));
            let Some(holder) = portals.iter().find(|portal| portal.node == node).or(portals.first()) else {
                break;
            };
            let address = SocketAddr::new(floating.network.addr(), holder.address.port());
            portals.push(Portal { id, address, node, is_floating: true });
        }
        portals
    }
}
