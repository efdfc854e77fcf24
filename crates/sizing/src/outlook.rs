//! How full each resource is when some nodes carry all the workloads.

use crate::demand::{Demand, Setting, Shape};
use crate::spec::{Design, Spec, Workload};
use crate::varve;
use serde::Serialize;
use std::fmt;

/// What is left of a link's rate after the headers of Ethernet, IP and TCP, with frames of 1,500 bytes.
const PAYLOAD_SHARE: f64 = 0.94;
/// A queue at a resource that is overloaded has no mean. It counts as one that is this busy.
const FULLEST_QUEUE: f64 = 0.99;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Cpu,
    DatasetCore,
    Ssd,
    Hdd,
    Network,
    Clients,
    Etcd,
    Capacity,
    Log,
    Memory,
    Latency,
}

impl Resource {
    /// It limits the rate of requests, and is used in proportion to that.
    fn is_rate(self) -> bool {
        !matches!(self, Self::Capacity | Self::Memory | Self::Latency)
    }

    pub(crate) fn grows_with_nodes(self) -> bool {
        !matches!(self, Self::DatasetCore | Self::Clients | Self::Etcd)
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Cpu => "CPU",
            Self::DatasetCore => "one dataset's core",
            Self::Ssd => "flash speed",
            Self::Hdd => "disk speed",
            Self::Network => "the nodes' network",
            Self::Clients => "the clients' network",
            Self::Etcd => "etcd's commits",
            Self::Capacity => "capacity",
            Self::Log => "flash for the log",
            Self::Memory => "memory",
            Self::Latency => "the latency target",
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Use {
    pub resource: Resource,
    /// Of all that there is, and the most of that which a plan may use.
    pub used: f64,
    pub limit: f64,
}

impl Use {
    fn pressure(&self) -> f64 {
        self.used / self.limit
    }

    pub(crate) fn fits(&self) -> bool {
        // Rounding must not add a node to a cluster that is exactly large enough.
        self.pressure() <= 1.0 + 1e-9
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Served {
    pub name: String,
    /// These three are as asked, after growth.
    pub capacity_bytes: f64,
    pub iops: f64,
    pub bytes_per_second: f64,
    /// When all workloads rise together, until a resource is at its limit.
    pub most_iops: f64,
    pub most_bytes_per_second: f64,
    pub cpu_us: f64,
    /// A rough mean, at the rate that was asked for.
    pub latency_us: f64,
    /// The fewest volumes, shares or buckets that can carry it.
    pub least_datasets: u32,
}

#[derive(Clone, Debug, Serialize)]
pub struct Outlook {
    pub nodes: u32,
    /// The nearest to its limit first.
    pub uses: Vec<Use>,
    pub bottleneck: Resource,
    /// What stops the rates from rising. `None` if no requests were asked for.
    pub rate_limit: Option<Resource>,
    pub write_amplification: f64,
    /// Of reads that can be cached. `None` without both flash and disks.
    pub cache_hit_share: Option<f64>,
    /// The `--memory` that a node can be given.
    pub memory_budget_bytes: f64,
    pub workloads: Vec<Served>,
}

/// What depends on the data, and not on the requests.
struct Room {
    fill: f64,
    flash_bytes: f64,
    /// For each node.
    list_bytes: f64,
    budget_bytes: f64,
}

fn total(spec: &Spec, of: impl Fn(&Workload) -> f64) -> f64 {
    spec.workloads.iter().map(of).sum()
}

impl Room {
    fn of(spec: &Spec, shape: Shape) -> Self {
        let nodes = f64::from(shape.nodes);
        let [flash_bytes, disk_bytes] =
            [(&spec.ssd, shape.ssds), (&spec.hdd, shape.hdds)].map(|(drive, count)| {
                drive.as_ref().map_or(0.0, |drive| drive.size_bytes * f64::from(count) * nodes)
            });
        let cell = if spec.software.design == Design::Varve { varve::CELL_OVERHEAD } else { 1.0 };
        let stored_bytes = total(spec, |load| load.capacity_bytes * load.protection.overhead() * cell);
        let list_bytes = stored_bytes / nodes * varve::LIST_MEMORY_PER_BYTE;
        Self {
            fill: stored_bytes / if spec.hdd.is_some() { disk_bytes } else { flash_bytes },
            flash_bytes,
            list_bytes,
            budget_bytes: (spec.node.memory_bytes * varve::MEMORY_SHARE - list_bytes).max(0.0),
        }
    }

    /// Every block of a working set is taken to be as likely as any other.
    fn setting<'a>(&self, spec: &'a Spec, shape: Shape) -> Setting<'a> {
        let covered = |have: f64, want: f64| if want > have { have / want } else { 1.0 };
        let budget_bytes = self.budget_bytes * f64::from(shape.nodes);
        let is_busy = |load: &Workload| f64::from(u8::from(load.iops > 0.0));
        let cached = |load: &Workload| match load.block_bytes <= varve::CACHED_READ_BYTES {
            true => load.working_set_bytes * is_busy(load),
            false => 0.0,
        };
        let index = |load: &Workload| match load.is_sequential {
            true => 0.0,
            false => is_busy(load) * load.working_set_bytes / load.block_bytes.max(varve::BLOCK_BYTES),
        };
        let (amplification, hit_share, index_hit_share) = match spec.software.design {
            Design::Varve => (
                varve::write_amplification(self.fill),
                covered(
                    (self.flash_bytes * varve::CACHE_SHARE).min(budget_bytes * varve::CACHE_PER_MEMORY),
                    total(spec, cached),
                ),
                covered(
                    budget_bytes * varve::INDEX_CACHE_SHARE,
                    total(spec, index) * varve::INDEX_ENTRY_BYTES,
                ),
            ),
            Design::Ceph => {
                let wanted = total(spec, |load| cached(load) * load.protection.overhead());
                (1.0, covered(self.flash_bytes, wanted), 1.0)
            }
        };
        Setting { spec, shape, amplification, hit_share, index_miss_share: 1.0 - index_hit_share }
    }
}

/// All but latency, which follows from them.
fn uses(spec: &Spec, shape: Shape, room: &Room, demands: &[Demand]) -> Vec<Use> {
    let (nodes, node, busy) = (f64::from(shape.nodes), &spec.node, spec.cluster.busy);
    let loads = || spec.workloads.iter().zip(demands);
    let rate = |of: fn(&Demand) -> f64| loads().map(|(load, demand)| load.iops * of(demand)).sum::<f64>();
    let (is_varve, threads) = (spec.software.design == Design::Varve, f64::from(node.threads));
    let outside = rate(|demand| demand.bytes_in).max(rate(|demand| demand.bytes_out));
    let links = nodes * f64::from(node.ports) * node.port_bandwidth * PAYLOAD_SHARE;
    let core = loads()
        .filter_map(|(load, demand)| Some(load.iops * demand.owner_cpu / f64::from(load.datasets?)))
        .reduce(f64::max);
    let log = || rate(|demand| demand.log_bytes) * varve::LOG_SECONDS / room.flash_bytes;
    let memory = (threads * varve::CORE_MEMORY_BYTES + room.list_bytes) / node.memory_bytes;
    let drives = |count: u32, seconds: f64| (count > 0).then(|| seconds / (nodes * f64::from(count)));
    [
        (Resource::Cpu, Some(rate(|demand| demand.cpu) / (nodes * threads)), busy),
        (Resource::DatasetCore, core.filter(|_| is_varve), busy),
        (Resource::Ssd, drives(shape.ssds, rate(|demand| demand.ssd)), busy),
        (Resource::Hdd, drives(shape.hdds, rate(|demand| demand.hdd)), busy),
        (Resource::Network, Some((outside + rate(|demand| demand.bytes_between)) / links), busy),
        (
            Resource::Clients,
            spec.cluster.client_bandwidth.map(|links| outside / (links * PAYLOAD_SHARE)),
            busy,
        ),
        (
            Resource::Etcd,
            (is_varve && shape.nodes > 1).then(|| rate(|demand| demand.commits) / varve::COMMITS_PER_SECOND),
            busy,
        ),
        (Resource::Capacity, Some(room.fill), spec.cluster.fill),
        (Resource::Log, (is_varve && shape.ssds > 0 && shape.hdds > 0).then(log), varve::LOG_SHARE),
        (Resource::Memory, is_varve.then_some(memory), varve::MEMORY_SHARE),
    ]
    .into_iter()
    .filter_map(|(resource, used, limit)| Some(Use { resource, used: used?, limit }))
    .collect()
}

/// Each resource is a queue with random arrivals, so a wait grows by 1 / (1 - its busy share).
fn latency_seconds(load: &Workload, demand: &Demand, uses: &[Use]) -> f64 {
    let used = |resource| uses.iter().find(|one| one.resource == resource).map_or(0.0, |one| one.used);
    let core = load.datasets.map_or(0.0, |datasets| load.iops * demand.owner_cpu / f64::from(datasets));
    let waits = demand.waits;
    [
        (waits.cpu, used(Resource::Cpu).max(core)),
        (waits.ssd, used(Resource::Ssd)),
        (waits.hdd, used(Resource::Hdd)),
        (waits.network, used(Resource::Network)),
    ]
    .iter()
    .map(|(idle, used)| idle / (1.0 - used.min(FULLEST_QUEUE)))
    .sum()
}

impl Outlook {
    pub(crate) fn of(spec: &Spec, shape: Shape) -> Self {
        let room = Room::of(spec, shape);
        let setting = room.setting(spec, shape);
        let demands: Vec<_> = spec.workloads.iter().map(|load| setting.demand(load)).collect();
        let mut uses = uses(spec, shape, &room, &demands);
        let loads = || spec.workloads.iter().zip(&demands);
        let lateness = loads()
            .filter_map(|(load, demand)| Some(latency_seconds(load, demand, &uses) / load.latency_seconds?))
            .reduce(f64::max);
        uses.sort_by(|a, b| b.pressure().total_cmp(&a.pressure()));
        if let Some(used) = lateness {
            // An overloaded resource is the cause of the latency, and so is named before it.
            let latency = Use { resource: Resource::Latency, used, limit: 1.0 };
            uses.insert(uses.partition_point(|one| !one.fits() || one.pressure() >= used), latency);
        }
        let rate_limit = uses.iter().find(|one| one.resource.is_rate() && one.used > 0.0);
        let times = rate_limit.map_or(0.0, |one| 1.0 / one.pressure());
        let serve = |(load, demand): (&Workload, &Demand)| {
            let cores = load.iops * demand.owner_cpu / spec.cluster.busy;
            let datasets = match spec.software.design {
                Design::Varve => cores.max(load.capacity_bytes / varve::DATASET_BYTES),
                Design::Ceph => 1.0,
            };
            Served {
                name: load.name.clone(),
                capacity_bytes: load.capacity_bytes,
                iops: load.iops,
                bytes_per_second: load.iops * load.block_bytes,
                most_iops: load.iops * times,
                most_bytes_per_second: load.iops * times * load.block_bytes,
                cpu_us: demand.cpu * 1e6,
                latency_us: latency_seconds(load, demand, &uses) * 1e6,
                least_datasets: datasets.ceil().max(1.0) as u32,
            }
        };
        Self {
            nodes: shape.nodes,
            bottleneck: uses[0].resource,
            rate_limit: rate_limit.map(|one| one.resource),
            write_amplification: setting.amplification,
            cache_hit_share: (shape.ssds > 0 && shape.hdds > 0).then_some(setting.hit_share),
            memory_budget_bytes: room.budget_bytes,
            workloads: loads().map(serve).collect(),
            uses,
        }
    }
}
