//! Two reports side by side. Only steps that asked for the same are set against each other.

use super::chart::{self, Axis};
use super::html::Page;
use super::page::{LOAD_NOTE, load_series, tails};
use super::table::{Table, maybe, naming};
use super::{Report, Shape, Step, ratio};
use serde::Serialize;
use std::collections::BTreeMap;
use varve_io::{Result, fail};

#[derive(Serialize)]
pub struct Comparison<'a> {
    #[serde(skip)]
    reports: [&'a Report; 2],
    /// Of A and of B.
    names: [String; 2],
    steps: Vec<Pair<'a>>,
    /// How many of A's steps, and of B's, the other lacks.
    unmatched: [usize; 2],
    differences: Vec<Difference<'a>>,
    faults: Vec<String>,
}

/// Each ratio is B's figure over A's.
#[derive(Serialize)]
struct Pair<'a> {
    #[serde(skip)]
    steps: [&'a Step; 2],
    #[serde(flatten)]
    shape: &'a Shape,
    per_second: Both,
    p99_us: Both,
    server_cpu_us: Both,
}

#[derive(Serialize)]
struct Both {
    a: Option<f64>,
    b: Option<f64>,
    ratio: Option<f64>,
}

#[derive(Serialize)]
struct Difference<'a> {
    setting: String,
    a: Option<&'a str>,
    b: Option<&'a str>,
}

impl<'a> Pair<'a> {
    fn new(steps: [&'a Step; 2]) -> Self {
        let both = |figure: fn(&Step) -> Option<f64>| {
            let [a, b] = steps.map(figure);
            Both { a, b, ratio: a.zip(b).and_then(|(a, b)| ratio(b, a)) }
        };
        Self {
            steps,
            shape: &steps[0].shape,
            per_second: both(|step| Some(step.per_second)),
            p99_us: both(|step| Some(step.latency_us?.p99)),
            server_cpu_us: both(|step| step.server_cpu_us),
        }
    }
}

fn differences(reports: [&Report; 2]) -> Vec<Difference<'_>> {
    let mut all = BTreeMap::<_, [Option<&str>; 2]>::new();
    for (side, report) in reports.into_iter().enumerate() {
        for section in &report.configuration {
            for (name, value) in &section.rows {
                all.entry((&section.title, name)).or_default()[side] = Some(value);
            }
        }
    }
    let differing = all.into_iter().filter(|(_, [a, b])| a != b);
    differing
        .map(|((title, name), [a, b])| Difference { setting: format!("{title}: {name}"), a, b })
        .collect()
}

impl<'a> Comparison<'a> {
    pub fn new(names: [String; 2], reports @ [a, b]: [&'a Report; 2]) -> Result<Self> {
        if a.kind != b.kind {
            fail!(Invalid, "one is a report on a {}, and the other on a {}", a.kind, b.kind);
        }
        let like =
            |step: &Step, report: &'a Report| report.steps.iter().find(|other| other.shape == step.shape);
        let steps: Vec<_> =
            a.steps.iter().filter_map(|step| Some(Pair::new([step, like(step, b)?]))).collect();
        if steps.is_empty() {
            fail!(
                Invalid,
                "the reports have no step in common; run both with the same nodes, clients and depths"
            );
        }
        let unmatched = [(a, b), (b, a)]
            .map(|(own, other)| own.steps.iter().filter(|step| like(step, other).is_none()).count());
        let faults = [("A", a), ("B", b)].into_iter().flat_map(|(side, report)| {
            report.faults().into_iter().map(move |fault| format!("{side}: {fault}"))
        });
        Ok(Self {
            reports,
            names,
            steps,
            unmatched,
            differences: differences(reports),
            faults: faults.collect(),
        })
    }

    fn table(&self) -> Table {
        let times = |both: &Both| both.ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let row = |pair: &Pair| {
            let figures = [
                (["IOPS A", "IOPS B"], &pair.per_second),
                (["p99 µs A", "p99 µs B"], &pair.p99_us),
                (["Server µs/op A", "Server µs/op B"], &pair.server_cpu_us),
            ];
            let cells =
                figures.map(|([a, b], both)| [(a, maybe(both.a)), (b, maybe(both.b)), ("B/A", times(both))]);
            [naming(pair.steps[0]), cells.concat()].concat()
        };
        Table::new(1, self.steps.iter().map(row))
    }

    fn difference_table(&self) -> Option<Table> {
        let row = |Difference { setting, a, b }: &Difference| {
            let [a, b] = [a, b].map(|value| value.unwrap_or("-").to_owned());
            vec![("Differs", setting.clone()), ("A", a), ("B", b)]
        };
        (!self.differences.is_empty()).then(|| Table::new(3, self.differences.iter().map(row)))
    }

    fn heading(&self) -> Vec<String> {
        let line = |side: usize| {
            let (report, mut line) =
                (self.reports[side], format!("{} is {}", ["A", "B"][side], self.names[side]));
            line.extend(report.label.iter().chain([&report.started]).map(|words| format!(", {words}")));
            line += ".";
            line.extend(report.capacity_cost().map(|cost| format!(" {cost}")));
            if let count @ 1.. = self.unmatched[side] {
                line += &format!(" The other lacks {count} of its steps.");
            }
            line
        };
        vec![line(0), line(1)]
    }

    /// For a terminal.
    pub fn lines(&self) -> Vec<String> {
        let mut blocks = vec![[self.heading(), self.faults.clone()].concat(), self.table().lines()];
        let lines = |Difference { setting, a, b }: &Difference| {
            [setting.clone(), format!("  A  {}", a.unwrap_or("-")), format!("  B  {}", b.unwrap_or("-"))]
        };
        blocks.extend(
            (!self.differences.is_empty()).then(|| self.differences.iter().flat_map(lines).collect()),
        );
        blocks.join(&String::new())
    }

    pub fn page(&self) -> String {
        let mut page = Page::new(&format!("Two Varve {} benchmarks", self.reports[0].kind));
        self.heading().iter().for_each(|line| page.element("p", "", line));
        self.faults.iter().for_each(|fault| page.element("p", "fault", fault));
        page.table(&self.table());

        let by_workload = super::group(&self.steps, |pair| pair.shape.work());
        page.section("Latency against load", LOAD_NOTE);
        page.figures(by_workload.iter().map(|(work, pairs)| {
            let series = [(0, "A, "), (1, "B, ")].into_iter().flat_map(|(side, prefix)| {
                load_series(prefix, &pairs.iter().map(|pair| pair.steps[side]).collect::<Vec<_>>())
            });
            chart::latencies(work, Axis::Rate, &series.collect::<Vec<_>>())
        }));
        page.section("Tails", "Of the step in which A has its peak.");
        page.figures(by_workload.iter().filter_map(|(_, pairs)| {
            let peak = pairs.iter().max_by(|a, b| a.steps[0].per_second.total_cmp(&b.steps[0].per_second))?;
            Some(tails(&peak.shape.title(), ["A", "B"].map(str::to_owned).into_iter().zip(peak.steps)))
        }));
        if let Some(table) = self.difference_table() {
            page.element("h2", "", "Configuration");
            page.table(&table);
        }
        page.finish()
    }
}
