//! The benchmarks that run on the nodes: the flags of each, and the work that they stand for.

use super::flags::{self, Placing, Reporting, Sweep, Work, given_or};
use crate::args;
use crate::error::Result;
use varve_bench::{Job, Length, MOST_CLIENTS, Subject, Workload};

const KIB: u32 = 1 << 10;
const MIB: u32 = 1 << 20;
const FILE_BYTES: u32 = 8 * KIB;
/// Of one size, in one bucket. Small objects would otherwise take long to put.
const MOST_OBJECTS: u64 = 100_000;

#[derive(clap::Args)]
pub struct Common {
    /// The nodes that drive load [default: all that are up]
    #[arg(long, value_name = "NODE,..", value_delimiter = ',', value_parser = args::name)]
    pub nodes: Vec<String>,
    #[command(flatten)]
    pub sweep: Sweep,
    #[command(flatten)]
    pub reporting: Reporting,
}

#[derive(clap::Args)]
#[command(after_help = "\
It sends 4 KiB at depth 1, for the round trip, and then 1 MiB at depth 8 from 1 and 4 clients.

Examples:
  varve bench network
  varve bench network --nodes node1,node4 --port 9410 --save network.json")]
pub struct Network {
    /// The TCP port that each node opens on its cluster address meanwhile [default: any free one]
    #[arg(long, value_parser = args::port)]
    port: Option<u16>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(after_help = "\
It runs 1 client on each node, at depth 16.

Examples:
  varve bench pool
  varve bench pool --pool archive --size 20G --seconds 60")]
pub struct Pool {
    /// Of each scratch volume [default: 1G, or less in a small pool]
    #[arg(long, value_parser = args::size::parse)]
    size: Option<u64>,
    #[arg(long, value_name = "SIZE", default_value = "4M", value_parser = flags::item_size)]
    object_size: u32,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    placing: Placing,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum VolumeWorkload {
    Read,
    Write,
    /// 70% reads
    Mixed,
    /// 60% writes: pages of two blocks with hot spots, and a log
    Database,
}

#[derive(clap::Args)]
#[command(after_help = "\
It runs 1 and 4 clients on each node, at depths 1, 8 and 32.

Examples:
  varve bench volume
  varve bench volume --workloads write --depths 1,32,128 --clients 8 --size 50G
  varve bench volume --workloads database --rates 10000,20000,40000 --html db.html
  varve bench volume --raw drive.json --price 42000 --currency EUR --save volume.json")]
pub struct Volume {
    /// Of each scratch volume [default: 1G, or less in a small pool]
    #[arg(long, value_parser = args::size::parse)]
    size: Option<u64>,
    /// For each node [default: one for each client, up to the node's cores]
    #[arg(long, value_name = "N", value_parser = |text: &str| flags::count(text, MOST_CLIENTS))]
    volumes: Option<u32>,
    /// [default: all]
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    workloads: Vec<VolumeWorkload>,
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = flags::item_size)]
    block_size: u32,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    placing: Placing,
}

#[derive(clap::Args)]
#[command(after_help = "\
It runs 1 and 4 clients on each node, at depths 1, 8 and 32.

Examples:
  varve bench share
  varve bench share --files 1000000 --clients 8 --html share.html")]
pub struct Share {
    /// Of 8 KiB, in each scratch share
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = |text: &str| flags::count(text, 1_000_000_000))]
    files: u32,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    placing: Placing,
}

#[derive(clap::Args)]
#[command(after_help = "\
It runs 1 client on each node, at depths 1, 8 and 32. In the report, a put is a write and a get is a read.

Examples:
  varve bench bucket
  varve bench bucket --object-sizes 64K,16M --size 20G")]
pub struct Bucket {
    /// Of the objects of each size in each scratch bucket, up to 100,000 of them [default: 256M, or less]
    #[arg(long, value_parser = args::size::parse)]
    size: Option<u64>,
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', default_value = "4K,1M", value_parser = flags::item_size)]
    object_sizes: Vec<u32>,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    placing: Placing,
}

pub struct Plan {
    pub kind: &'static str,
    /// It has no keys yet.
    pub subject: Subject,
    pub common: Common,
    /// `None` if it stores nothing.
    pub placing: Option<Placing>,
    pub sink_port: Option<u16>,
    works: Vec<Work>,
    clients: &'static [u32],
    /// For each node.
    pub datasets: Option<u32>,
    pub size_bytes: Option<u64>,
    pub default_size_bytes: u64,
}

impl Plan {
    fn new(kind: &'static str, subject: Subject, common: Common, works: Vec<Work>) -> Self {
        let (placing, sink_port, datasets, size_bytes) = Default::default();
        let default_size_bytes = 1 << 30;
        Self {
            kind,
            subject,
            common,
            placing,
            sink_port,
            works,
            clients: &[1],
            datasets,
            size_bytes,
            default_size_bytes,
        }
    }

    /// The steps that are measured.
    pub fn steps(&self, datasets: u32, size_bytes: u64) -> Result<Vec<Job>> {
        let mut jobs = self.common.sweep.jobs(&self.subject, &self.works, self.clients, size_bytes)?;
        for job in &mut jobs {
            job.datasets = datasets;
            if let Subject::Bucket { .. } = job.subject {
                job.items = job.items.min(MOST_OBJECTS);
            }
        }
        Ok(jobs)
    }

    /// The jobs that fill and then age the data of `steps`, each with its name.
    pub fn preparations(&self, steps: &[Job]) -> Vec<(&'static str, Job)> {
        let Some(placing) = &self.placing else { return vec![] };
        let mut sizes = steps.to_vec();
        sizes.dedup_by_key(|job| job.item_bytes);
        let (mut fills, mut agings) = (Vec::new(), Vec::new());
        for step in sizes {
            let in_flight_bytes = (16 * MIB).min(1024 * MIB / step.datasets);
            let depth = |item_bytes: u32| (in_flight_bytes / item_bytes).clamp(1, 64);
            let each =
                Job { clients: step.datasets, depth: depth(step.item_bytes), per_second: None, ..step };
            let mut fill = Job { workload: Workload::Fill, ..each.clone() };
            if let Subject::Volume = fill.subject {
                let bytes = fill.items * u64::from(fill.item_bytes);
                // The largest power of two that divides it, unless the blocks are larger already.
                fill.item_bytes = fill.item_bytes.max(1 << bytes.trailing_zeros().min(22));
                (fill.items, fill.depth) = (bytes / u64::from(fill.item_bytes), depth(fill.item_bytes));
            }
            fills.push(("Filling", Job { length: Length::Operations(fill.items), ..fill }));
            let workload =
                if each.workload == Workload::FileServer { each.workload } else { Workload::Write };
            let length = Length::Operations((each.items as f64 * placing.age) as u64);
            agings.extend((placing.age > 0.0).then_some(("Aging", Job { workload, length, ..each })));
        }
        fills.into_iter().chain(agings).collect()
    }
}

impl From<Network> for Plan {
    fn from(Network { port, common }: Network) -> Self {
        let works = [(4 * KIB, &[1][..]), (MIB, &[8])].map(|(item_bytes, depths)| Work {
            workload: Workload::Write,
            item_bytes,
            depths,
        });
        let plan = Plan::new("network", Subject::Network, common, works.into());
        Plan { sink_port: Some(port.unwrap_or(0)), clients: &[1, 4], datasets: Some(1), ..plan }
    }
}

impl From<Pool> for Plan {
    fn from(Pool { size, object_size, common, placing }: Pool) -> Self {
        let works = [Workload::SequentialWrite, Workload::SequentialRead, Workload::Read]
            .map(|workload| Work { workload, item_bytes: object_size, depths: &[16] });
        Plan {
            placing: Some(placing),
            size_bytes: size,
            ..Plan::new("pool", Subject::Volume, common, works.into())
        }
    }
}

impl From<Volume> for Plan {
    fn from(Volume { size, volumes, workloads, block_size, common, placing }: Volume) -> Self {
        let work = |which| {
            let workload = match which {
                VolumeWorkload::Read => Workload::Read,
                VolumeWorkload::Write => Workload::Write,
                VolumeWorkload::Mixed => Workload::Mixed,
                VolumeWorkload::Database => Workload::Database,
            };
            Work { workload, item_bytes: block_size, depths: &[1, 8, 32] }
        };
        let works = given_or(&workloads, clap::ValueEnum::value_variants()).into_iter().map(work).collect();
        let plan = Plan::new("volume", Subject::Volume, common, works);
        Plan { placing: Some(placing), size_bytes: size, datasets: volumes, clients: &[1, 4], ..plan }
    }
}

impl From<Share> for Plan {
    fn from(Share { files, common, placing }: Share) -> Self {
        let work = Work { workload: Workload::FileServer, item_bytes: FILE_BYTES, depths: &[1, 8, 32] };
        let plan = Plan::new("share", Subject::Share { secrets: vec![] }, common, vec![work]);
        let size_bytes = Some(u64::from(files) * u64::from(FILE_BYTES));
        Plan { placing: Some(placing), size_bytes, clients: &[1, 4], ..plan }
    }
}

impl From<Bucket> for Plan {
    fn from(Bucket { size, object_sizes, common, placing }: Bucket) -> Self {
        let works = given_or(&object_sizes, &[]).into_iter().flat_map(|item_bytes| {
            [Workload::Write, Workload::Read].map(|workload| Work {
                workload,
                item_bytes,
                depths: &[1, 8, 32],
            })
        });
        let subject = Subject::Bucket { access_key: String::new(), secret_key: String::new() };
        let plan = Plan::new("bucket", subject, common, works.collect());
        Plan { placing: Some(placing), size_bytes: size, default_size_bytes: 256 << 20, ..plan }
    }
}
