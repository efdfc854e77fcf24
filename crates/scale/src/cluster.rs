//! The maps of made-up clusters, and changes to them.

use varve_cluster::{DriveRecord, FailureDomain, Map, NodeRecord, PoolRecord};
use varve_io::mix;

const TB: u64 = 1_000_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// Every node has 32 cores, and as many drives of 16 TB.
    Even,
    /// Nodes have two, three or four thirds of that many drives, of 8, 16 or 24 TB, and 16, 32 or
    /// 48 cores.
    Mixed,
    /// As `Mixed`, in this many racks, which they fill in turn. The rack is the failure domain.
    Racks(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    pub nodes: u32,
    /// On a mean node.
    pub drives: u32,
    pub build: Build,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    AddDrive,
    LoseDrive,
    AddNode,
    LoseNode,
}

pub const CHANGES: [Change; 4] = [Change::AddDrive, Change::LoseDrive, Change::AddNode, Change::LoseNode];

fn add_drive(map: &mut Map, host: u32, size_bytes: u64) {
    map.last_drive += 1;
    let (id, rack) = (map.last_drive, map.nodes[host as usize - 1].rack);
    let serial = mix(u64::from(id), 0);
    let path = format!("/dev/disk/by-id/wwn-0x{serial:016x}").into_bytes();
    map.drives.push(DriveRecord { id, serial, path, size_bytes, host, rack, ..DriveRecord::default() });
}

fn add_node(map: &mut Map, rack: u32, cores: u32, drives: u32, size_bytes: u64) {
    map.last_node += 1;
    let id = map.last_node;
    let address =
        |network: u32, port: u32| format!("10.{network}.{}.{}:{port}", 100 + id / 150, 100 + id % 150);
    map.nodes.push(NodeRecord {
        id,
        name: format!("storage-{id:04}"),
        address: address(100, 9401),
        client_address: address(200, 10809),
        rack,
        cores,
        ..NodeRecord::default()
    });
    (0..drives).for_each(|_| add_drive(map, id, size_bytes));
}

impl Cluster {
    pub fn name(&self) -> String {
        match self.build {
            Build::Even => format!("{} even", self.nodes),
            Build::Mixed => format!("{} mixed", self.nodes),
            Build::Racks(racks) => format!("{} in {racks} racks", self.nodes),
        }
    }

    /// With one pool of three copies.
    pub fn map(&self) -> Map {
        let level =
            if matches!(self.build, Build::Racks(_)) { FailureDomain::Rack } else { FailureDomain::Host };
        let pool = PoolRecord {
            id: 1,
            name: "default".to_owned(),
            copies: 3,
            min: 2,
            failure_domain: level.into(),
            groups: varve_placement::GROUPS,
            ..PoolRecord::default()
        };
        let mut map = Map { cluster: 1, stamp: 1, last_pool: 1, pools: vec![pool], ..Map::default() };
        for node in 0..self.nodes {
            let rack = match self.build {
                Build::Racks(racks) => map.rack_id(&format!("rack-{}", node % racks)),
                _ => 0,
            };
            let (thirds, terabytes) = match self.build {
                Build::Even => (3, 16),
                _ => ([3, 2, 4][node as usize % 3], [8, 16, 24][node as usize / 2 % 3]),
            };
            add_node(&mut map, rack, 16 * (thirds - 1), self.drives * thirds / 3, terabytes * TB);
        }
        map
    }

    /// The drive or node that is lost or joined is the first, and a new drive has 16 TB.
    pub fn changed(&self, change: Change) -> Map {
        let mut map = self.map();
        match change {
            Change::AddDrive => add_drive(&mut map, 1, 16 * TB),
            Change::LoseDrive => map.drives[0].out = true,
            Change::AddNode => {
                let rack = map.nodes[0].rack;
                add_node(&mut map, rack, 32, self.drives, 16 * TB);
            }
            Change::LoseNode => map.drives.iter_mut().for_each(|drive| drive.out = drive.host == 1),
        }
        map
    }
}
