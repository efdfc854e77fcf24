//! What a cluster asks of etcd, from the sizes of its real records and the commits of a real store.

use crate::commits::Commits;
use varve_cluster::{Change, Holder, LeaseRecord, Map, NameRecord, Revision, change};

/// etcd's default limit on one request.
pub const MOST_REQUEST_BYTES: usize = 3 << 19;
/// The largest database that etcd suggests.
pub const MOST_BYTES: f64 = (8u64 << 30) as f64;
/// What etcd says that three members complete in a second.
pub const MOST_REQUESTS: f64 = 30_000.0;
/// What the clients of each node write in a second, when the cluster is busy.
const NODE_WRITE_BYTES: f64 = (500 << 20) as f64;

const VOLUMES_PER_STORE: usize = 10;
/// Every 30 s, etcd is compacted to the revision of 30 s before.
const HISTORY_SECONDS: f64 = 60.0;
const MAP_CHANGES: f64 = 0.1;
/// A node reads its lease twice a second, and the controller's record and lease every 2 s.
const NODE_READS: f64 = 3.0;
/// The controller lists the stores and the leases this often, in pages of so many.
const LISTINGS: f64 = 0.1;
const PAGE_KEYS: usize = 128;

/// Rates are for one second.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub map_bytes: usize,
    /// Of the newest version of every record.
    pub live_bytes: usize,
    /// With the history that is kept at the higher rate of writes.
    pub peak_bytes: f64,
    pub reads: f64,
    pub read_bytes: f64,
    /// With each node's clients writing `NODE_WRITE_BYTES`, in the way that makes most commits.
    pub busy_writes: f64,
    /// With a trickle to every store.
    pub trickle_writes: f64,
    /// How much all clients together may write before etcd gets [`MOST_REQUESTS`].
    pub most_write_bytes: f64,
}

fn bytes(Change { key, value, .. }: Change) -> usize {
    key.len() + value.map_or(0, |value| value.len())
}

impl Demand {
    pub fn new(map: &Map, trickle: Commits, busy: &[Commits]) -> Self {
        let (nodes, stores) =
            (map.nodes.len(), map.nodes.iter().map(|node| node.cores as usize).sum::<usize>());
        let (holder, none) = (Holder { node: map.last_node, nonce: u64::MAX }, Revision::default());
        let map_bytes = bytes(change("", none, Some(map)));
        let lease_bytes =
            bytes(change(&nodes.to_string(), none, Some(&LeaseRecord { holder, doubted: false, writes: 2 })));
        let name = NameRecord { store: stores as u32, stamp: u64::MAX, kind: 0 };
        let name_bytes = bytes(change("pvc-00000000-0000-0000-0000-000000000000", none, Some(&name)));
        let store_bytes =
            busy.iter().map(|commits| commits.record_bytes).fold(trickle.record_bytes, usize::max);
        let listed_bytes = stores * store_bytes + nodes * lease_bytes;
        let live_bytes = map_bytes + listed_bytes + stores * VOLUMES_PER_STORE * name_bytes;

        let per_byte = busy.iter().map(Commits::per_byte).fold(0.0, f64::max);
        let busy_writes = MAP_CHANGES + nodes as f64 * NODE_WRITE_BYTES * per_byte;
        let trickle_writes = MAP_CHANGES + stores as f64 * trickle.count as f64 / trickle.seconds;
        let written_bytes =
            busy_writes.max(trickle_writes) * store_bytes as f64 + MAP_CHANGES * map_bytes as f64;
        let pages = stores.div_ceil(PAGE_KEYS) + nodes.div_ceil(PAGE_KEYS);
        let reads = nodes as f64 * (NODE_READS + MAP_CHANGES) + LISTINGS * pages as f64;
        let node_read_bytes = NODE_READS * lease_bytes as f64 + MAP_CHANGES * map_bytes as f64;
        Self {
            map_bytes,
            live_bytes,
            peak_bytes: live_bytes as f64 + HISTORY_SECONDS * written_bytes,
            reads,
            read_bytes: nodes as f64 * node_read_bytes + LISTINGS * listed_bytes as f64,
            busy_writes,
            trickle_writes,
            most_write_bytes: (MOST_REQUESTS - reads) / per_byte,
        }
    }
}
