//! One report as a page.

use super::chart::{self, Axis, Figure, Series};
use super::html::Page;
use super::table::Table;
use super::{Latency, Report, Step, group};

pub(super) const LOAD_NOTE: &str = "Solid lines are the mean, and dashed ones the 99th percentile. \
    At an offered rate, latency runs from when an operation was due.";

/// A line through the steps that differ only in depth, or only in the offered rate.
pub(super) fn load_series(prefix: &str, steps: &[&Step]) -> Vec<Series> {
    let name = |step: &&&Step| match step.shape.offered_per_second {
        Some(_) => format!("{prefix}{}, depth {}", step.shape.callers(), step.shape.depth),
        None => format!("{prefix}{}", step.shape.callers()),
    };
    let series = |(name, mut steps): (String, Vec<&&Step>)| {
        steps.sort_by_key(|step| (step.shape.offered_per_second, step.shape.depth));
        let line = |which: fn(Latency) -> f64| {
            steps.iter().filter_map(|step| Some((step.per_second, which(step.latency_us?)))).collect()
        };
        Series { name, solid: line(|latency| latency.mean), dashed: line(|latency| latency.p99) }
    };
    group(steps, name).into_iter().map(series).collect()
}

pub(super) fn tails<'a>(title: &str, steps: impl IntoIterator<Item = (String, &'a Step)>) -> Figure {
    let series = |(name, step): (String, &Step)| {
        let values =
            step.latency_us.iter().flat_map(|of| [of.p50, of.p90, of.p99, of.p999, of.p9999, of.max]);
        Series {
            name,
            solid: values.enumerate().map(|(at, micros)| (at as f64, micros)).collect(),
            dashed: vec![],
        }
    };
    let all: Vec<_> = steps.into_iter().map(series).collect();
    chart::latencies(title, Axis::Named(&["50%", "90%", "99%", "99.9%", "99.99%", "longest"]), &all)
}

fn named(step: &Step) -> (String, &Step) {
    (step.shape.work(), step)
}

type Kind = (&'static str, fn(&Step) -> Option<f64>);

/// `None` if no step has any of these figures.
fn bars(title: &str, steps: &[&Step], kinds: &[Kind], unit: (&str, f64)) -> Option<Figure> {
    let kinds: Vec<_> = kinds.iter().filter(|(_, of)| steps.iter().any(|step| of(step).is_some())).collect();
    let rows: Vec<_> = steps
        .iter()
        .map(|step| (step.shape.work(), kinds.iter().map(|(_, of)| of(step)).collect()))
        .collect();
    let names: Vec<_> = kinds.iter().map(|(name, _)| *name).collect();
    (!names.is_empty()).then(|| chart::bars(title, &names, &rows, unit))
}

impl Report {
    pub fn page(&self) -> String {
        let label = self.label.as_ref().map(|label| format!(": {label}")).unwrap_or_default();
        let mut page = Page::new(&format!("Varve {} benchmark{label}", self.kind));
        page.element("p", "note", &self.started);
        self.faults().iter().for_each(|fault| page.element("p", "fault", fault));
        page.table(&self.peak_table());
        self.capacity_cost().iter().chain(&self.remarks()).for_each(|line| page.element("p", "", line));

        page.section("Latency against load", LOAD_NOTE);
        let by_workload = self.by_workload();
        page.figures(
            by_workload
                .iter()
                .map(|(work, steps)| chart::latencies(work, Axis::Rate, &load_series("", steps))),
        );

        page.section("Tails", "The latency within which each share of the operations has ended.");
        let lightest = by_workload.iter().filter_map(|(_, steps)| {
            steps.iter().copied().min_by(|a, b| a.per_second.total_cmp(&b.per_second))
        });
        let peaks = self.peaks();
        let light =
            (self.steps.len() > peaks.len()).then(|| tails("At the lowest rate", lightest.map(named)));
        page.figures(light.into_iter().chain([tails("At the peak", peaks.iter().copied().map(named))]));

        add_costs(&mut page, &peaks);

        page.section("Every step", "Clients are nodes × threads on each, and each has the depth in flight.");
        page.table(&self.step_table());
        self.node_table().iter().for_each(|table| page.table(table));

        page.element("h2", "", "Configuration");
        for section in &self.configuration {
            let rows = section.rows.iter().map(|(name, value)| vec![name.clone(), value.clone()]);
            let head = vec![section.title.clone(), String::new()];
            page.table(&Table { rows: std::iter::once(head).chain(rows).collect(), labels: 2 });
        }
        page.finish()
    }
}

fn add_costs(page: &mut Page, peaks: &[&Step]) {
    let cpu: [Kind; 2] =
        [("server", |step| step.server_cpu_us), ("load generator", |step| step.generator_cpu_us)];
    let shares: [Kind; 3] = [
        ("cores", |step| Some(100.0 * step.core_share?)),
        ("drives", |step| Some(100.0 * step.drive_share?)),
        ("network", |step| Some(100.0 * step.network_share?)),
    ];
    let note = match peaks.iter().any(|step| step.core_share.is_some()) {
        true => {
            "At each workload's peak. The server's CPU is that of all nodes' processes. The shares of drives \
                and network need --raw, and count every copy; small writes can pass 100%, as they are merged."
        }
        false => "At each workload's peak. No node takes part in the work.",
    };
    page.section("CPU and hardware", note);
    let cpu = bars("CPU for each operation", peaks, &cpu, (" µs", 1.0));
    page.figures(cpu.into_iter().chain(bars("Share of the raw hardware", peaks, &shares, ("%", 100.0))));
}
