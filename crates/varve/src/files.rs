//! The gateways for shares: NFS, the port for mounts, and SMB.

use crate::error::{Context, Error, Result};
use crate::gateways::reachable;
use crate::settings::{NFS_PORT, Settings};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use varve_admin::{Mounts, ShareGateways};
use varve_link::{Peers, Token};
use varve_node::{ErrorKind, MountKey, Node, NodeId};
use varve_smb::Smb;

/// Of each of the two ports.
const LEAST_MEMORY_BYTES: u64 = 16 << 20;
/// A mount learns of the other nodes from the first that answers.
const TOKEN_ADDRESSES: usize = 8;

/// Bound, but not yet served.
pub struct Ports {
    nfs: Option<varve_nfs::Listeners>,
    link: Option<varve_link::Listeners>,
}

pub struct Servers {
    nfs: Option<varve_nfs::Server>,
    link: Option<varve_link::Server>,
    smb: Smb,
}

impl Ports {
    pub fn bind(settings: &Settings) -> Result<Ports> {
        let (files, memory_bytes) = (settings.files, (settings.memory_bytes / 16).max(LEAST_MEMORY_BYTES));
        let address = |port| SocketAddr::new(settings.listen, port);
        let refused = |flag, error: String| Error::new("system", format!("{error} ({flag} PORT, or off)"));
        let nfs = files.nfs_port.map(|port| {
            let rpcbind = files.rpcbind && port == NFS_PORT;
            varve_nfs::Listeners::bind(varve_nfs::Config { address: address(port), memory_bytes, rpcbind })
                .map_err(|error| refused("--nfs-port", error.to_string()))
        });
        let link = files.mount_port.map(|port| {
            varve_link::Listeners::bind(varve_link::Config { address: address(port), memory_bytes })
                .map_err(|error| refused("--mount-port", error.to_string()))
        });
        Ok(Ports { nfs: nfs.transpose()?, link: link.transpose()? })
    }

    pub fn nfs_address(&self) -> Option<SocketAddr> {
        self.nfs.as_ref().map(|listeners| reachable(listeners.address()))
    }

    pub fn mount_address(&self) -> Option<SocketAddr> {
        self.link.as_ref().map(|listeners| reachable(listeners.address()))
    }

    pub fn aliases(&self) -> [Option<varve_listen::Aliases>; 2] {
        [
            self.nfs.as_ref().map(varve_nfs::Listeners::aliases),
            self.link.as_ref().map(varve_link::Listeners::aliases),
        ]
    }

    /// Mounts reach this node at `own`. `encrypts` is the cluster's choice, and `None` on a single machine.
    pub async fn serve(
        self,
        node: &Node,
        settings: &Settings,
        (dir, own): (&Path, Option<SocketAddr>),
        encrypts: Option<bool>,
    ) -> Result<(Servers, ShareGateways)> {
        let (cores, clock, nfs_address) = (node.cores(), varve_share::system_clock(), self.nfs_address());
        let nodes = Arc::new(Nodes { node: node.clone(), own, encrypts: encrypts.unwrap_or(true) });

        let mounts = nodes.clone();
        let config = varve_smb::Config {
            dir: dir.join("smb"),
            address: settings.files.smb_port.map(|port| SocketAddr::new(settings.listen, port)),
            tokens: Box::new(move |share, key| Ok(mounts.token(share, key, mounts.addresses()?))),
        };
        let smb = Smb::start(node.clone(), config).context("cannot start a thread")?;
        let servers = Servers {
            nfs: self.nfs.map(|listeners| listeners.serve(&cores, clock.clone())),
            link: self.link.map(|listeners| listeners.serve(&cores, clock, nodes.clone())),
            smb: smb.clone(),
        };
        Ok((servers, ShareGateways { nfs: nfs_address, mounts: nodes, smb }))
    }
}

impl Servers {
    pub async fn stop(self) {
        // Its mounts write back through the port for mounts.
        self.smb.stop().await;
        if let Some(nfs) = self.nfs {
            nfs.stop().await;
        }
        if let Some(link) = self.link {
            link.stop().await;
        }
    }
}

struct Nodes {
    node: Node,
    own: Option<SocketAddr>,
    encrypts: bool,
}

impl Peers for Nodes {
    fn this(&self) -> NodeId {
        self.node.id()
    }

    fn all(&self) -> Vec<(NodeId, SocketAddr)> {
        let others =
            self.node.peer_ports().into_iter().filter_map(|(node, ports)| Some((node, ports.mount?)));
        self.own.map(|own| (self.this(), own)).into_iter().chain(others).collect()
    }

    fn encrypts(&self) -> bool {
        self.encrypts
    }
}

impl Mounts for Nodes {
    fn addresses(&self) -> std::result::Result<Vec<SocketAddr>, varve_node::Error> {
        let all: Vec<_> = self.all().into_iter().take(TOKEN_ADDRESSES).map(|(_, address)| address).collect();
        if all.is_empty() {
            let message = "the port for mounts is off; restart the node with --mount-port 9404";
            return Err(varve_node::Error::new(ErrorKind::Conflict, message));
        }
        Ok(all)
    }

    fn token(&self, share: &str, key: &MountKey, addresses: Vec<SocketAddr>) -> String {
        Token { share: share.to_owned(), key: key.name.clone(), secret: key.secret.clone(), addresses }
            .to_string()
    }
}
