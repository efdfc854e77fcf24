//! What makes a node one of several.

use crate::report::QuorumReport;
use std::sync::Arc;
use varve_cluster::{Map, NodeId, NodeRecord, Records};
use varve_io::{LocalFuture, Result, error, fail};
use varve_rpc::Network;

/// The node that a single machine is, also once it has become a cluster.
pub const FIRST_NODE: NodeId = NodeId(1);
const MOST_NODES: usize = 2000;

#[derive(Clone)]
pub struct Membership {
    pub id: NodeId,
    /// All the nodes have it, and nobody else.
    pub common_key: [u8; 32],
    pub network: Arc<dyn Network>,
    pub quorum: Arc<dyn Quorum>,
    /// Where other nodes reach this one. It may differ from start to start.
    pub address: String,
    /// Where clients reach it. Only shown.
    pub client_address: String,
    /// These two keep what the map has if they are not given.
    pub name: Option<String>,
    pub rack: Option<String>,
}

/// The servers that keep the cluster state.
pub trait Quorum: Send + Sync {
    /// Answers within about two seconds, with or without a quorum.
    fn report(&self) -> LocalFuture<'_, QuorumReport>;
}

/// The nodes as one of them sees them just now. It costs no I/O.
#[derive(Clone, Debug)]
pub struct Roster {
    pub this: NodeId,
    /// This node is the elected controller.
    pub controls: bool,
    /// Each with whether it answers.
    pub nodes: Vec<(NodeRecord, bool)>,
    /// Nodes up to this id that are not listed have been removed.
    pub last_node: u32,
}

/// Gives a new node its place in the map. It has no address until it starts.
pub async fn admit_node(records: &Records, stamp: u64) -> Result<NodeId> {
    let admit = |map: &mut Map| {
        if map.nodes.len() >= MOST_NODES {
            fail!(Conflict, "the cluster has {MOST_NODES} nodes, which is the limit");
        }
        Ok((add_node(map), vec![]))
    };
    let absent = || Err(error!(Unavailable, "the cluster has no map yet"));
    Ok(records.change_map(stamp, absent, admit).await?.1)
}

pub(crate) fn add_node(map: &mut Map) -> NodeId {
    map.last_node += 1;
    let id = map.last_node;
    map.nodes.push(NodeRecord { id, name: format!("node{id}"), ..NodeRecord::default() });
    NodeId(id)
}

/// Finds a node by its name or its id.
pub(crate) fn node_named<'a>(map: &'a Map, name: &str) -> Result<&'a NodeRecord> {
    varve_dataset::check_name("node", name)?;
    let by_name = map.nodes.iter().find(|node| node.name == name);
    by_name
        .or_else(|| map.node(NodeId(name.parse().ok()?)))
        .ok_or_else(|| error!(NotFound, "there is no node named {name}; see `varve node list`"))
}

impl Membership {
    /// Brings this node's record up to date.
    pub(crate) fn describe(&self, map: &mut Map) -> Result<()> {
        let rack = self.rack.as_deref().map(|rack| map.rack_id(rack));
        if let Some(name) = &self.name {
            if name.parse::<u32>().is_ok() {
                fail!(Invalid, "a node's name cannot be a number");
            }
            if map.nodes.iter().any(|node| node.name == *name && node.id != self.id.0) {
                fail!(Conflict, "another node is named {name}; choose another name");
            }
        }
        let Some(node) = map.node_mut(self.id) else { return Err(removed(self.id)) };
        node.address.clone_from(&self.address);
        node.client_address.clone_from(&self.client_address);
        node.name = self.name.clone().unwrap_or(node.name.clone());
        node.rack = rack.unwrap_or(node.rack);
        let rack = node.rack;
        map.drives.iter_mut().filter(|drive| drive.host == self.id.0).for_each(|drive| drive.rack = rack);
        Ok(())
    }
}

pub(crate) fn removed(id: NodeId) -> varve_io::Error {
    error!(
        Conflict,
        "{id} has been removed from the cluster; to add the machine again, join with an empty --dir"
    )
}
