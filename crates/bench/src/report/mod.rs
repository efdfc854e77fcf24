//! A benchmark's figures, and the ways to show them. Knows nothing of how they were measured.
//!
//! [`Report`] is what `--json` prints and `varve bench compare` reads, so a field may be added but
//! never renamed or removed.

mod chart;
mod compare;
mod hardware;
mod html;
mod page;
mod step;
mod table;

pub use compare::Comparison;
pub use hardware::{Hardware, Raw};
pub use step::{Latency, Shape, Step};

use serde::{Deserialize, Serialize};
use varve_io::{Result, error, fail};

const FORMAT: u32 = 1;
pub const MOST_REPORT_BYTES: usize = 16 << 20;
const MOST_STEPS: usize = 2000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The format's version.
    pub varve_bench: u32,
    /// The subcommand, such as `volume`.
    pub kind: String,
    pub label: Option<String>,
    pub started: String,
    pub configuration: Vec<Section>,
    pub cost: Option<Cost>,
    pub steps: Vec<Step>,
    /// Why it has ended before its last step.
    pub stopped: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Section {
    pub title: String,
    pub rows: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cost {
    pub price: f64,
    pub currency: String,
    pub usable_bytes: u64,
    /// A terabyte is 10^12 bytes here, as it is where drives are sold.
    pub per_usable_tb: Option<f64>,
}

impl Cost {
    pub fn new(price: f64, currency: String, usable_bytes: u64) -> Self {
        Self { price, currency, usable_bytes, per_usable_tb: ratio(price, usable_bytes as f64 / 1e12) }
    }
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    Some(part / whole).filter(|ratio| ratio.is_finite())
}

impl Report {
    pub fn new(kind: &str, label: Option<String>, started: String) -> Self {
        Self { varve_bench: FORMAT, kind: kind.to_owned(), label, started, ..Self::default() }
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            varve_bench: u32,
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let wrong = |cause| error!(Invalid, "it is not a report from `varve bench --save` ({cause})");
        if json.len() > MOST_REPORT_BYTES {
            fail!(Invalid, "a report has at most {} MiB", MOST_REPORT_BYTES >> 20);
        }
        if serde_json::from_slice::<Versioned>(json).map_err(wrong)?.varve_bench > FORMAT {
            fail!(Invalid, "the report is from a newer release; upgrade Varve");
        }
        let report: Self = serde_json::from_slice(json).map_err(wrong)?;
        let settings: usize = report.configuration.iter().map(|section| section.rows.len()).sum();
        if report.steps.len() > MOST_STEPS || settings > 100 * MOST_STEPS {
            fail!(Invalid, "a report has at most {MOST_STEPS} steps, and {} settings", 100 * MOST_STEPS);
        }
        Ok(report)
    }

    pub fn add(&mut self, mut step: Step) {
        step.cost_per_iops = self.cost.as_ref().and_then(|cost| ratio(cost.price, step.per_second));
        self.steps.push(step);
    }

    pub fn describe(&mut self, title: &str, rows: impl IntoIterator<Item = (impl ToString, String)>) {
        let rows = rows.into_iter().map(|(name, value)| (name.to_string(), value)).collect();
        self.configuration.push(Section { title: title.to_owned(), rows });
    }

    /// All that makes its figures unfit to quote.
    pub fn faults(&self) -> Vec<String> {
        let failed = self.steps.iter().filter(|step| step.failed > 0).map(|step| {
            let why = step.first_failure.as_deref().unwrap_or_default();
            format!("{}: {} operations failed; the first: {why}", step.shape.title(), step.failed)
        });
        failed.chain(self.stopped.iter().map(|why| format!("The benchmark did not finish: {why}"))).collect()
    }

    /// What a reader must know to judge the figures.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if self.steps.iter().any(|step| step.unsent as f64 > 0.01 * step.operations as f64) {
            remarks
                .push("Unsent operations were due at the offered rate, and found no room within the depth.");
        }
        if self.steps.iter().any(|step| step.generator_busy > 0.9) {
            remarks
                .push("The load generator was over 90% busy in some steps; more --clients may reach more.");
        }
        remarks.into_iter().map(str::to_owned).collect()
    }

    /// The steps of each workload, in the order of their first.
    fn by_workload(&self) -> Vec<(String, Vec<&Step>)> {
        group(&self.steps, |step| step.shape.work())
    }

    /// Each workload's step with the highest rate.
    fn peaks(&self) -> Vec<&Step> {
        let peak =
            |steps: Vec<_>| steps.into_iter().max_by(|a: &&Step, b| a.per_second.total_cmp(&b.per_second));
        self.by_workload().into_iter().filter_map(|(_, steps)| peak(steps)).collect()
    }
}

fn group<T, K: PartialEq>(all: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for one in all {
        let key = key(&one);
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, group)) => group.push(one),
            None => groups.push((key, vec![one])),
        }
    }
    groups
}

#[cfg(test)]
mod tests;
