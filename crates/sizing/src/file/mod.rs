//! Reads a sizing file.
//!
//! Invariant: every number that leaves here is within bounds that keep the model's results finite.

mod quantity;
mod table;
#[cfg(test)]
mod tests;
mod text;

pub use text::MOST_FILE_BYTES;

use crate::spec::{Cluster, Design, Drive, Node, Protection, Rack, Software, Spec, Workload};
use quantity as q;
use std::fmt;
use table::{Kind, Table, line_at, shortened};
use toml_span::ErrorKind;

const MOST_WORKLOADS: usize = 32;
/// Each pair of numbers of SSDs and disks is planned in full.
const MOST_CHOICES: usize = 1500;

type Keys = (&'static str, &'static [&'static str]);
const FILE: Keys = ("the file", &["workload", "cluster", "node", "ssd", "hdd", "rack", "software"]);
const WORKLOAD: Keys = (
    "[[workload]]",
    &[
        "name",
        "capacity",
        "protect",
        "iops",
        "throughput",
        "reads",
        "block_size",
        "pattern",
        "working_set",
        "latency",
        "growth",
        "datasets",
    ],
);
const CLUSTER: Keys = ("[cluster]", &["nodes", "spare_nodes", "years", "fill", "busy", "client_network"]);
const NODE: Keys = ("[node]", &["threads", "memory", "ports", "port_speed", "rack_units", "power", "price"]);
const DRIVE_KEYS: &[&str] = &[
    "size",
    "per_node",
    "most_per_node",
    "read_iops",
    "write_iops",
    "read_speed",
    "write_speed",
    "latency",
    "power",
    "price",
];
const SSD: Keys = ("[ssd]", DRIVE_KEYS);
const HDD: Keys = ("[hdd]", DRIVE_KEYS);
const RACK: Keys = ("[rack]", &["rack_units", "power", "price"]);
const SOFTWARE: Keys = (
    "[software]",
    &[
        "design",
        "read_cpu",
        "write_cpu",
        "copy_cpu",
        "hop_cpu",
        "read_cpu_per_mib",
        "copy_cpu_per_mib",
        "hop_cpu_per_mib",
    ],
);
const TABLES: [Keys; 7] = [WORKLOAD, CLUSTER, NODE, SSD, HDD, RACK, SOFTWARE];

const DATA: Kind = Kind(q::size, "1 MB", "100 EB");
const IOPS: Kind = Kind(q::number, "1", "100,000 M");
const SPEED: Kind = Kind(q::bandwidth, "1 kB/s", "1 PB/s");
const LINK: Kind = Kind(q::link, "1 Mbit", "1 Pbit");
const LATENCY: Kind = Kind(q::seconds, "1 us", "60 s");
const CPU: Kind = Kind(q::seconds, "0 us", "1 s");
const PRICE: Kind = Kind(q::price, "0", "1,000,000 M");
const POWER: Kind = Kind(q::watts, "0 W", "1,000 kW");
const UNITS: Kind = Kind(q::rack_units, "1", "100");

#[derive(Debug, PartialEq)]
pub struct Mistake {
    /// From 1. `None` for what is missing from the whole file.
    pub line: Option<usize>,
    pub message: String,
}

impl Mistake {
    fn at(line: usize, message: impl Into<String>) -> Self {
        Self { line: Some(line), message: message.into() }
    }

    fn anywhere(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into() }
    }

    fn of_syntax(text: &str, error: &toml_span::Error) -> Self {
        let line = line_at(text, error.span.start);
        let message = match &error.kind {
            ErrorKind::DuplicateKey { key, first } => {
                format!("`{}` is already set on line {}", shortened(key), line_at(text, first.start))
            }
            ErrorKind::DuplicateTable { name, .. } if name.eq_ignore_ascii_case("workload") => {
                "with several workloads, head each one [[workload]]".to_owned()
            }
            ErrorKind::DuplicateTable { name, first } => {
                format!("[{}] has already begun on line {}", shortened(name), line_at(text, first.start))
            }
            _ => {
                let typed = shortened(text.lines().nth(line - 1).unwrap_or_default().trim());
                format!(
                    "cannot read `{typed}` ({error}); a line is key = \"value\", a [table] or a # comment"
                )
            }
        };
        Self::at(line, message)
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) => write!(out, "line {line}: {}", self.message),
            None => out.write_str(&self.message),
        }
    }
}

impl std::error::Error for Mistake {}

fn workload(table: &Table, number: usize) -> Result<Workload, Mistake> {
    table.at_most_one("iops", "throughput")?;
    let capacity_bytes = table.need("capacity", DATA)?;
    let working_set_bytes = table.parsed("working_set", |typed| {
        let part = q::share(typed).map(|share| share * capacity_bytes).or_else(|_| q::size(typed));
        let part = part.map_err(|why| why + ", or like \"10%\"")?;
        (part <= capacity_bytes).then_some(part).ok_or("it is more than the capacity".to_owned())
    })?;
    let iops = table.get("iops", Kind(q::number, "0", IOPS.2))?;
    let throughput = table.get("throughput", SPEED)?;
    // A guess at either would change the answer many times over.
    let is_busy = iops.or(throughput).is_some_and(|rate| rate > 0.0);
    let if_busy =
        |key, kind, idle| table.get(key, kind)?.or((!is_busy).then_some(idle)).ok_or(table.missing(key));
    let block_bytes = if_busy("block_size", Kind(q::binary_size, "512 B", "1 GiB"), 4096.0)?;
    Ok(Workload {
        name: table.parsed("name", |name| Ok(shortened(name)))?.unwrap_or(format!("workload {number}")),
        protection: table
            .parsed("protect", q::protection)?
            .unwrap_or(Protection { data_shards: 1, width: 3 }),
        capacity_bytes,
        working_set_bytes: working_set_bytes.unwrap_or(capacity_bytes),
        iops: iops.or(throughput.map(|bytes| bytes / block_bytes)).unwrap_or(0.0),
        read_share: if_busy("reads", Kind(q::read_share, "0%", "100%"), 1.0)?,
        block_bytes,
        is_sequential: table.choice("pattern", [("random", false), ("sequential", true)])?.unwrap_or(false),
        latency_seconds: table.get("latency", LATENCY)?,
        growth: table.get("growth", Kind(q::growth, "0%", "1000%"))?.unwrap_or(0.0),
        datasets: table.get("datasets", Kind(q::whole, "1", "1,000,000"))?.map(|count| count as u32),
    })
}

fn workloads(text: &str, file: &Table) -> Result<Vec<Workload>, Mistake> {
    let missing =
        || Mistake::anywhere("the file has no [[workload]]; `varve size --example` prints one to start from");
    let (line, value) = file.find("workload").ok_or_else(missing)?;
    let all: Vec<_> = match value.as_array() {
        Some(all) => all.iter().map(|one| (line_at(text, one.span.start), one)).collect(),
        None => vec![(line, value)],
    };
    if !(1..=MOST_WORKLOADS).contains(&all.len()) {
        let line = all.get(MOST_WORKLOADS).map_or(line, |(line, _)| *line);
        return Err(Mistake::at(line, format!("a file has from 1 to {MOST_WORKLOADS} workloads")));
    }
    (1..).zip(all).map(|(number, one)| workload(&Table::new(text, WORKLOAD, Some(one))?, number)).collect()
}

fn cluster(table: &Table, grows: bool) -> Result<Cluster, Mistake> {
    Ok(Cluster {
        nodes: table.get("nodes", Kind(q::whole, "1", "10,000"))?.map(|count| count as u32),
        spare_nodes: table.get("spare_nodes", Kind(q::whole, "0", "100"))?.map(|count| count as u32),
        years: table.get("years", Kind(q::years, "0", "15"))?.unwrap_or(if grows { 3.0 } else { 0.0 }),
        fill: table.get("fill", Kind(q::share, "1%", "90%"))?.unwrap_or(0.7),
        busy: table.get("busy", Kind(q::share, "1%", "100%"))?.unwrap_or(0.8),
        client_bandwidth: table.get("client_network", LINK)?,
    })
}

fn node(table: &Table) -> Result<Node, Mistake> {
    Ok(Node {
        threads: table.need("threads", Kind(q::whole, "1", "4096"))? as u32,
        memory_bytes: table.need("memory", Kind(q::binary_size, "256 MiB", "64 TiB"))?,
        ports: table.get("ports", Kind(q::whole, "1", "64"))?.unwrap_or(1.0) as u32,
        port_bandwidth: table.need("port_speed", LINK)?,
        rack_units: table.get("rack_units", UNITS)?.unwrap_or(2.0) as u32,
        watts: table.get("power", POWER)?.unwrap_or(0.0),
        price: table.get("price", PRICE)?.unwrap_or(0.0),
    })
}

/// `latency` gives the default from the drive's reads a second.
fn drive(table: &Table, latency: fn(f64) -> f64) -> Result<Option<Drive>, Mistake> {
    if !table.exists() {
        return Ok(None);
    }
    table.at_most_one("per_node", "most_per_node")?;
    let per_node = match table.get("most_per_node", Kind(q::whole, "1", "120"))? {
        Some(most) => 1..=most as u32,
        None => {
            table.need("per_node", Kind(q::whole, "1", "1000")).map(|count| count as u32..=count as u32)?
        }
    };
    let (read_iops, read_bandwidth) = (table.need("read_iops", IOPS)?, table.need("read_speed", SPEED)?);
    Ok(Some(Drive {
        per_node,
        size_bytes: table.need("size", Kind(q::size, "10 MB", "10 PB"))?,
        read_iops,
        write_iops: table.need("write_iops", IOPS)?,
        read_bandwidth,
        write_bandwidth: table.need("write_speed", SPEED)?,
        latency_seconds: table.get("latency", LATENCY)?.unwrap_or(latency(read_iops)),
        watts: table.get("power", POWER)?.unwrap_or(0.0),
        price: table.get("price", PRICE)?.unwrap_or(0.0),
    }))
}

fn rack(table: &Table, node: &Node) -> Result<Rack, Mistake> {
    let units = table.get("rack_units", UNITS)?.map_or(node.rack_units.max(40), |units| units as u32);
    if units < node.rack_units {
        return Err(table.mistake("rack_units", format!("a node of {} units does not fit", node.rack_units)));
    }
    Ok(Rack { units, watts: table.get("power", POWER)?, price: table.get("price", PRICE)?.unwrap_or(0.0) })
}

/// Varve's costs are known. Another design must give at least those of a read and of a copy.
fn software(table: &Table) -> Result<Software, Mistake> {
    let design = table.choice("design", [("varve", Design::Varve), ("ceph", Design::Ceph)])?;
    let (design, known) = (design.unwrap_or(Design::Varve), Software::VARVE);
    let cost = |key, varves| match table.get(key, CPU)? {
        Some(cost) => Ok(cost),
        None if design == Design::Varve => Ok(varves),
        None if matches!(key, "read_cpu" | "copy_cpu") => Err(table.missing(key)),
        None => Ok(0.0),
    };
    Ok(Software {
        design,
        read: cost("read_cpu", known.read)?,
        write: cost("write_cpu", known.write)?,
        copy: cost("copy_cpu", known.copy)?,
        hop: cost("hop_cpu", known.hop)?,
        read_mib: cost("read_cpu_per_mib", known.read_mib)?,
        copy_mib: cost("copy_cpu_per_mib", known.copy_mib)?,
        hop_mib: cost("hop_cpu_per_mib", known.hop_mib)?,
    })
}

/// Gives the first mistake that it finds.
pub fn read(bytes: &[u8]) -> Result<Spec, Mistake> {
    let text = &text::toml(bytes)?;
    let root = toml_span::parse(text).map_err(|error| Mistake::of_syntax(text, &error))?;
    let file = Table::new(text, FILE, Some((1, &root)))?;
    let table = |keys: Keys| Table::new(text, keys, file.find(keys.0.trim_matches(['[', ']'])));
    let workloads = workloads(text, &file)?;
    let cluster = cluster(&table(CLUSTER)?, workloads.iter().any(|load| load.growth > 0.0))?;
    let node = node(&table(NODE)?)?;
    let (ssd, hdd) = (drive(&table(SSD)?, |_| 100e-6)?, drive(&table(HDD)?, |iops| 1.0 / iops)?);
    if ssd.is_none() && hdd.is_none() {
        return Err(Mistake::anywhere("the file has no drives; give [ssd], [hdd] or both"));
    }
    if ssd.iter().chain(&hdd).map(|drive| drive.per_node.clone().count()).product::<usize>() > MOST_CHOICES {
        let message = format!("the two `most_per_node` give over {MOST_CHOICES} choices; lower one of them");
        return Err(table(HDD)?.mistake("most_per_node", message));
    }
    let (rack, software) = (rack(&table(RACK)?, &node)?, software(&table(SOFTWARE)?)?);
    Ok(Spec { workloads, cluster, node, ssd, hdd, rack, software })
}
