//! What a sizing file says. Sizes are in bytes, times in seconds, and rates for each second.

use std::ops::RangeInclusive;

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub(crate) workloads: Vec<Workload>,
    pub(crate) cluster: Cluster,
    pub(crate) node: Node,
    /// At least one of the two is there.
    pub(crate) ssd: Option<Drive>,
    pub(crate) hdd: Option<Drive>,
    pub(crate) rack: Rack,
    pub(crate) software: Software,
}

impl Spec {
    pub fn with_nodes(mut self, nodes: u32) -> Self {
        self.cluster.nodes = Some(nodes);
        self
    }

    pub fn with_software(self, software: Software) -> Self {
        Self { software, ..self }
    }

    /// Each workload alone on the same hardware.
    pub fn each(&self) -> Vec<Self> {
        self.workloads.iter().map(|one| Self { workloads: vec![one.clone()], ..self.clone() }).collect()
    }

    /// The workloads as they will be at the end of the plan.
    pub(crate) fn grown(&self) -> Self {
        let grow = |now: &Workload| {
            let times = (1.0 + now.growth).powf(self.cluster.years);
            Workload {
                capacity_bytes: now.capacity_bytes * times,
                working_set_bytes: now.working_set_bytes * times,
                iops: now.iops * times,
                ..now.clone()
            }
        };
        Self { workloads: self.workloads.iter().map(grow).collect(), ..self.clone() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    pub protection: Protection,
    pub capacity_bytes: f64,
    pub working_set_bytes: f64,
    pub iops: f64,
    pub read_share: f64,
    pub block_bytes: f64,
    pub is_sequential: bool,
    pub latency_seconds: Option<f64>,
    /// In a year.
    pub growth: f64,
    /// The volumes, shares or buckets that share the load evenly.
    pub datasets: Option<u32>,
}

/// Copies have one data shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Protection {
    pub data_shards: u32,
    pub width: u32,
}

impl Protection {
    pub fn is_coded(self) -> bool {
        self.data_shards > 1
    }

    pub fn overhead(self) -> f64 {
        f64::from(self.width) / f64::from(self.data_shards)
    }

    /// The copies that survive as many failures.
    pub fn log_copies(self) -> f64 {
        f64::from(self.width - self.data_shards + 1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub nodes: Option<u32>,
    pub spare_nodes: Option<u32>,
    pub years: f64,
    /// The most of the drives' room, and of any resource's time, that a plan may use.
    pub fill: f64,
    pub busy: f64,
    /// Of all clients together, each way.
    pub client_bandwidth: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub threads: u32,
    pub memory_bytes: f64,
    pub ports: u32,
    pub port_bandwidth: f64,
    pub rack_units: u32,
    pub watts: f64,
    pub price: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drive {
    pub per_node: RangeInclusive<u32>,
    pub size_bytes: f64,
    pub read_iops: f64,
    pub write_iops: f64,
    pub read_bandwidth: f64,
    pub write_bandwidth: f64,
    pub latency_seconds: f64,
    pub watts: f64,
    pub price: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rack {
    pub units: u32,
    pub watts: Option<f64>,
    pub price: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Design {
    /// Appends, with a cleaner, and one core for each dataset.
    Varve,
    /// Overwrites in place. Clients send to the primary copy, which sends to the others.
    Ceph,
}

/// Seconds of one hardware thread, summed over all servers. The first four are for a 4 KiB request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Software {
    pub(crate) design: Design,
    pub(crate) read: f64,
    pub(crate) write: f64,
    /// For each copy or shard that a write makes.
    pub(crate) copy: f64,
    /// For each time that a request or a copy goes to another node, at both ends together.
    pub(crate) hop: f64,
    /// The same for each further MiB.
    pub(crate) read_mib: f64,
    pub(crate) copy_mib: f64,
    pub(crate) hop_mib: f64,
}
