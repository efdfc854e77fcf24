//! Volumes' exports to initiators, and the ports at which clients find each node.

use crate::Node;
use std::net::SocketAddr;
use varve_cluster::{Map, NodeId, NodeRecord};
use varve_io::Result;
use varve_volume::{Edit, Profile};

/// Those that are on, of the ports that clients learn of through other nodes.
#[derive(Clone, Copy, PartialEq)]
pub struct Ports {
    pub mount: Option<SocketAddr>,
    pub iscsi: Option<SocketAddr>,
    pub nvme: Option<SocketAddr>,
}

impl Ports {
    fn of(node: &NodeRecord) -> Self {
        let [mount, iscsi, nvme] =
            [&node.mount_address, &node.iscsi_address, &node.nvme_address].map(|at| at.parse().ok());
        Self { mount, iscsi, nvme }
    }
}

impl Node {
    /// Its profile, after the edit if there is one.
    pub async fn configure_volume(&self, name: &str, edit: Option<Edit>) -> Result<Profile> {
        let name = name.to_owned();
        self.run(async move |_, client| varve_volume::configure(&client, &name, edit).await).await
    }

    pub fn cluster_id(&self) -> u64 {
        self.control.map().cluster
    }

    pub async fn publish_ports(&self, ports: Ports) -> Result<()> {
        let this = self.id();
        if self.control.map().node(this).is_none_or(|node| Ports::of(node) == ports) {
            return Ok(());
        }
        let publish = move |map: &mut Map| {
            if let Some(node) = map.node_mut(this) {
                [node.mount_address, node.iscsi_address, node.nvme_address] =
                    [ports.mount, ports.iscsi, ports.nvme]
                        .map(|at| at.map(|at| at.to_string()).unwrap_or_default());
            }
            Ok(())
        };
        self.run(async move |control, _| control.change_map(publish).await).await
    }

    /// Of the other nodes. It costs no I/O.
    pub fn peer_ports(&self) -> Vec<(NodeId, Ports)> {
        let map = self.control.map();
        map.nodes
            .iter()
            .filter(|node| node.id != self.id().0)
            .map(|node| (NodeId(node.id), Ports::of(node)))
            .collect()
    }
}
