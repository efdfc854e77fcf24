//! The search for the cheapest cluster that carries the workloads with its spare nodes lost.

use crate::demand::Shape;
use crate::outlook::{Outlook, Resource, Use};
use crate::spec::{Drive, Spec};
use serde::Serialize;

pub const MOST_NODES: u32 = 10_000;
/// In a cluster this small, one more node may add more traffic between nodes than it carries.
const TRIED_IN_TURN: u32 = 12;
/// etcd needs as many to outlive one.
const LEAST_VOTERS: u32 = 3;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Drives {
    pub per_node: u32,
    pub count: u32,
    pub raw_bytes: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// The workloads are within every limit, with the spare nodes lost.
    pub fits: bool,
    /// Why they are not.
    pub problems: Vec<String>,
    pub nodes: u32,
    pub spare_nodes: u32,
    /// The fewest that the protection allows, with the spares.
    pub least_nodes: u32,
    pub years: f64,
    pub ssds: Option<Drives>,
    pub hdds: Option<Drives>,
    pub ports: u32,
    pub port_bits_per_second: f64,
    pub racks: u32,
    /// These two are `None` if the file gives no figure for them.
    pub watts: Option<f64>,
    pub cost: Option<f64>,
    pub bottleneck: Resource,
    pub all_up: Outlook,
    /// `None` without spares, or if too few nodes would be left.
    pub spares_lost: Option<Outlook>,
}

fn width(spec: &Spec) -> u32 {
    spec.workloads.iter().map(|load| load.protection.width).max().unwrap_or(1)
}

/// A single machine has nobody to fail over to.
fn spare_nodes(spec: &Spec) -> u32 {
    spec.cluster.spare_nodes.unwrap_or(u32::from(spec.cluster.nodes != Some(1)))
}

fn least_nodes(spec: &Spec) -> u32 {
    match spare_nodes(spec) {
        0 => width(spec),
        spares => (width(spec) + spares).max(LEAST_VOTERS),
    }
}

/// The fewest working nodes with which every use that `matters` is within its limit.
fn fewest(spec: &Spec, drives: Shape, matters: impl Fn(&Use) -> bool) -> Option<u32> {
    let fits = |nodes| {
        Outlook::of(spec, Shape { nodes, ..drives }).uses.iter().all(|one| one.fits() || !matters(one))
    };
    let (least, mut enough) = (least_nodes(spec) - spare_nodes(spec), MOST_NODES - spare_nodes(spec));
    if !fits(enough) {
        return None;
    }
    let mut too_few = least.max(TRIED_IN_TURN);
    if let Some(nodes) = (least..=too_few).find(|&nodes| fits(nodes)) {
        return Some(nodes);
    }
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        *(if fits(middle) { &mut enough } else { &mut too_few }) = middle;
    }
    Some(enough)
}

/// What no number of nodes would mend adds none.
fn nodes_for(spec: &Spec, drives: Shape) -> u32 {
    let grows = |one: &Use| one.resource.grows_with_nodes();
    fewest(spec, drives, grows)
        .or_else(|| fewest(spec, drives, |one| grows(one) && one.resource != Resource::Latency))
        .map_or(MOST_NODES, |nodes| nodes + spare_nodes(spec))
}

fn problem(spec: &Spec, over: &Use) -> String {
    let advice = match over.resource {
        Resource::DatasetCore => "spread the load over more volumes, shares or buckets",
        Resource::Clients => "give the clients more or faster links",
        Resource::Etcd => "split the writes over several clusters",
        Resource::Latency if spec.hdd.is_some() => "add flash and memory, or allow more latency",
        Resource::Latency => "use faster hardware or more datasets, or allow more latency",
        _ if spec.cluster.nodes.is_some() => "add nodes, or make them larger",
        _ => "use larger nodes, as the most that are planned are too few",
    };
    let [used, limit] = [over.used, over.limit].map(|share| share * 100.0);
    format!("{} would be at {used:.0}%, and the limit is {limit:.0}%; {advice}", over.resource)
}

fn problems(spec: &Spec, shape: Shape, worst: &Outlook) -> Vec<String> {
    let mut problems: Vec<_> =
        worst.uses.iter().filter(|one| !one.fits()).map(|one| problem(spec, one)).collect();
    let (width, spares, least) = (width(spec), spare_nodes(spec), least_nodes(spec));
    if shape.nodes == 1 && spares == 0 {
        let drives = if shape.hdds > 0 { shape.hdds } else { shape.ssds };
        problems
            .extend((drives < width).then(|| format!("the protection needs {width} drives, not {drives}")));
    } else if shape.nodes < least {
        let spared =
            if spares > 0 { format!(", with room to lose {spares} and rebuild") } else { String::new() };
        problems.push(format!("the protection needs {least} nodes{spared}, not {}", shape.nodes));
    }
    for (load, served) in spec.workloads.iter().zip(&worst.workloads) {
        if let Some(datasets) = load.datasets.filter(|&datasets| datasets < served.least_datasets) {
            let (name, least) = (&load.name, served.least_datasets);
            problems.push(format!("{name} needs {least} volumes, shares or buckets, not {datasets}"));
        }
    }
    problems
}

fn plan_for(spec: &Spec, shape: Shape) -> Plan {
    let (nodes, spare_nodes, node) = (shape.nodes, spare_nodes(spec), &spec.node);
    let all_up = Outlook::of(spec, shape);
    let spares_lost = (spare_nodes > 0 && nodes >= least_nodes(spec))
        .then(|| Outlook::of(spec, Shape { nodes: nodes - spare_nodes, ..shape }));
    let worst = spares_lost.as_ref().unwrap_or(&all_up);
    let problems = problems(spec, shape, worst);

    let classes = [(&spec.ssd, shape.ssds), (&spec.hdd, shape.hdds)];
    let in_drives = |of: fn(&Drive) -> f64| {
        classes.iter().map(|(drive, count)| drive.as_ref().map_or(0.0, of) * f64::from(*count)).sum::<f64>()
    };
    let (watts, price) =
        (node.watts + in_drives(|drive| drive.watts), node.price + in_drives(|drive| drive.price));
    let powered = spec.rack.watts.filter(|_| watts > 0.0).map_or(u32::MAX, |most| (most / watts) as u32);
    let racks = nodes.div_ceil((spec.rack.units / node.rack_units).min(powered).max(1));
    let cost = f64::from(nodes) * price + f64::from(racks) * spec.rack.price;
    let [ssds, hdds] = classes.map(|(drive, per_node)| {
        let count = per_node * nodes;
        drive.as_ref().map(|drive| Drives { per_node, count, raw_bytes: f64::from(count) * drive.size_bytes })
    });
    Plan {
        fits: problems.is_empty(),
        problems,
        nodes,
        spare_nodes,
        least_nodes: least_nodes(spec),
        years: spec.cluster.years,
        ssds,
        hdds,
        ports: nodes * node.ports,
        port_bits_per_second: node.port_bandwidth * 8.0,
        racks,
        watts: (watts > 0.0).then_some(watts * f64::from(nodes)),
        cost: (cost > 0.0).then_some(cost),
        bottleneck: worst.bottleneck,
        all_up,
        spares_lost,
    }
}

/// Where the file leaves a choice, it takes the lowest cost, then the fewest nodes, then the fewest drives.
/// If nothing fits, it takes what comes nearest.
pub fn plan(spec: &Spec) -> Plan {
    let spec = &spec.grown();
    let counts = |drive: &Option<Drive>| drive.as_ref().map_or(0..=0, |drive| drive.per_node.clone());
    let choices =
        counts(&spec.ssd).flat_map(|ssds| counts(&spec.hdd).map(move |hdds| Shape { nodes: 0, ssds, hdds }));
    let ranked = choices.map(|drives| {
        let nodes = spec.cluster.nodes.unwrap_or_else(|| nodes_for(spec, drives));
        let plan = plan_for(spec, Shape { nodes, ..drives });
        let uses = plan.spares_lost.as_ref().unwrap_or(&plan.all_up).uses.iter();
        let excess = uses.filter(|one| !one.fits() && one.resource.grows_with_nodes());
        let excess = excess.filter(|one| one.resource != Resource::Latency).map(|one| one.used / one.limit);
        let rank = [
            excess.sum(),
            plan.problems.len() as f64,
            plan.cost.unwrap_or(0.0),
            f64::from(nodes),
            f64::from(drives.ssds + drives.hdds),
        ];
        (rank, plan)
    });
    let best = ranked.min_by(|(a, _), (b, _)| a.partial_cmp(b).expect("every figure of a file is finite"));
    best.expect("a node has some number of drives").1
}
