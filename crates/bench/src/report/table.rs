//! Figures as rows of text, for a terminal and for the page alike.

use super::{Latency, Report, Step};

/// A column that is empty in every row is left out.
pub struct Table {
    /// The first is the head.
    pub rows: Vec<Vec<String>>,
    /// So many columns hold words, and the rest numbers.
    pub labels: usize,
}

/// Three digits, or all that come before the point.
pub fn number(value: f64) -> String {
    if value.abs() < 100.0 {
        let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
        return format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize);
    }
    let mut text = format!("{value:.0}");
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

pub fn maybe(value: Option<f64>) -> String {
    value.map(number).unwrap_or_default()
}

pub fn percent(share: Option<f64>) -> String {
    share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default()
}

fn mebibytes(bytes: f64) -> String {
    number(bytes / 1_048_576.0)
}

fn if_any(count: u64) -> String {
    if count > 0 { count.to_string() } else { String::new() }
}

pub type Cells = Vec<(&'static str, String)>;

/// The cells that say which step a row is of.
pub fn naming(Step { shape, .. }: &Step) -> Cells {
    vec![
        ("Workload", shape.work()),
        (
            "Clients",
            if shape.nodes > 1 {
                format!("{}×{}", shape.nodes, shape.clients)
            } else {
                shape.clients.to_string()
            },
        ),
        ("Depth", shape.depth.to_string()),
        ("Offered", if_any(shape.offered_per_second.unwrap_or(0))),
    ]
}

impl Table {
    pub fn new(labels: usize, rows: impl IntoIterator<Item = Cells>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let first = rows.first().map_or(&[][..], Vec::as_slice);
        let used: Vec<_> =
            (0..first.len()).filter(|&at| rows.iter().any(|row| !row[at].1.is_empty())).collect();
        let head = used.iter().map(|&at| first[at].0.to_owned()).collect();
        let body = rows.iter().map(|row| used.iter().map(|&at| row[at].1.clone()).collect());
        Self { rows: std::iter::once(head).chain(body).collect(), labels }
    }

    pub fn lines(&self) -> Vec<String> {
        let width =
            |at: usize| self.rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(200);
        let widths: Vec<_> = (0..self.rows[0].len()).map(width).collect();
        let cell = |(at, (text, &width)): (usize, (&String, &usize))| match at < self.labels {
            true => format!("{text:width$}  "),
            false => format!("{text:>width$}  "),
        };
        let line = |row: &Vec<String>| row.iter().zip(&widths).enumerate().map(cell).collect::<String>();
        self.rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
    }
}

impl Report {
    pub(super) fn step_table(&self) -> Table {
        let row = |step: &Step| {
            let latency = |which: fn(Latency) -> f64| maybe(step.latency_us.map(which));
            let figures = vec![
                ("IOPS", number(step.per_second)),
                ("MiB/s", mebibytes(step.bytes_per_second)),
                ("Mean µs", latency(|latency| latency.mean)),
                ("p99 µs", latency(|latency| latency.p99)),
                ("p99.99 µs", latency(|latency| latency.p9999)),
                ("Server µs/op", maybe(step.server_cpu_us)),
                ("Generator µs/op", maybe(step.generator_cpu_us)),
                ("Unsent", if_any(step.unsent)),
                ("Failed", if_any(step.failed)),
            ];
            [naming(step), figures].concat()
        };
        Table::new(1, self.steps.iter().map(row))
    }

    pub(super) fn peak_table(&self) -> Table {
        let currency = self.cost.as_ref().map_or("", |cost| &cost.currency);
        let money = |amount| format!("{} {currency}", number(amount)).trim_end().to_owned();
        let row = |step: &Step| {
            vec![
                ("At its peak", step.shape.work()),
                ("IOPS", number(step.per_second)),
                ("MiB/s", mebibytes(step.bytes_per_second)),
                ("Of the cores", percent(step.core_share)),
                ("Of the drives", percent(step.drive_share)),
                ("Of the network", percent(step.network_share)),
                ("Cost per IOPS", step.cost_per_iops.map(money).unwrap_or_default()),
            ]
        };
        Table::new(1, self.peaks().into_iter().map(row))
    }

    /// Each node's part of each workload's peak, if there are several nodes.
    pub(super) fn node_table(&self) -> Option<Table> {
        let parts =
            self.peaks().into_iter().flat_map(|step| step.by_node.iter().map(move |node| (step, node)));
        let rows = parts.map(|(step, node)| {
            vec![
                ("At its peak", step.shape.work()),
                ("From", node.name.clone()),
                ("IOPS", number(node.per_second)),
                ("MiB/s", mebibytes(node.bytes_per_second)),
                ("p99 µs", maybe(node.p99_us)),
                ("Server cores", maybe(step.server_cpu_us.map(|_| node.server_cores))),
            ]
        });
        self.steps.iter().any(|step| step.by_node.len() > 1).then(|| Table::new(2, rows))
    }

    pub(super) fn capacity_cost(&self) -> Option<String> {
        let cost = self.cost.as_ref()?;
        let money = |amount| format!("{} {}", number(amount), cost.currency).trim_end().to_owned();
        let (each, size) = (money(cost.per_usable_tb?), number(cost.usable_bytes as f64 / 1e12));
        Some(format!("At {} for {size} TB, a usable TB costs {each}.", money(cost.price)))
    }

    /// For a terminal.
    pub fn lines(&self) -> Vec<String> {
        let mut blocks = vec![self.step_table().lines()];
        let has_sweep = self.peaks().len() < self.steps.len();
        if has_sweep || self.steps.iter().any(|step| step.core_share.or(step.cost_per_iops).is_some()) {
            blocks.push(self.peak_table().lines());
        }
        blocks.extend(self.node_table().filter(|_| self.kind == "network").map(|table| table.lines()));
        blocks.push(self.capacity_cost().into_iter().chain(self.remarks()).collect());
        blocks.retain(|block| !block.is_empty());
        blocks.join(&String::new())
    }
}
