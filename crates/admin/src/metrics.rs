//! Metrics in Prometheus's text format. Names and labels are a promise.
//!
//! Traffic is this node's own. Everything else is the whole cluster's, and the same from every node.

use crate::copies::Copies;
use crate::health::{self, Severity};
use crate::watch::{WHOLE_NODE, Watch, cpu_time};
use crate::wire;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt::Write;
use varve_node::traffic::{Counts, FIRST_BOUND_MICROS};
use varve_node::{DatasetInfo, DriveReport, Node, PoolReport, Report};

const ACCESSES: [&str; 3] = ["read", "write", "other"];

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Page(String);

/// As JSON has it.
fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| Some(value.as_str()?.to_owned())).unwrap_or_default()
}

impl Page {
    fn line(&mut self, name: &str, labels: &Labels, value: f64) {
        let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> =
            labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escaped(text))).collect();
        let _ = writeln!(self.0, "varve_{name}{{{}}} {value}", labels.join(","));
    }

    fn family(&mut self, name: &str, help: &str, rows: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP varve_{name} {help}.\n# TYPE varve_{name} {kind}");
        rows.into_iter().for_each(|(labels, value)| self.line(name, &labels, value));
    }

    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.family(name, help, [(vec![], value)]);
    }

    fn traffic(&mut self, prefix: &str, all: &[(Labels, &Counts)]) {
        let rows = |field: fn(&Counts) -> &[u64]| {
            let row = move |(labels, counts): &(Labels, &Counts)| {
                let with = |(access, count): (&str, &u64)| {
                    ([labels.clone(), vec![("access", access.to_owned())]].concat(), *count as f64)
                };
                Vec::from_iter(ACCESSES.into_iter().zip(field(counts)).map(with))
            };
            all.iter().flat_map(row)
        };
        self.family(
            &format!("{prefix}requests_total"),
            "Clients' requests through this node",
            rows(|counts| &counts.requests),
        );
        self.family(
            &format!("{prefix}transferred_bytes_total"),
            "Clients' bytes through this node",
            rows(|counts| &counts.bytes[..2]),
        );
    }

    fn latency(&mut self, counts: &Counts) {
        const NAME: &str = "request_duration_seconds";
        let _ = writeln!(
            self.0,
            "# HELP varve_{NAME} Of a sample of the requests through this node.\n# TYPE varve_{NAME} histogram"
        );
        let mut below = 0.0;
        for (bucket, &count) in counts.latencies.iter().enumerate() {
            let is_last = bucket + 1 == counts.latencies.len();
            let bound = if is_last {
                "+Inf".to_owned()
            } else {
                ((FIRST_BOUND_MICROS << bucket) as f64 / 1e6).to_string()
            };
            below += count as f64;
            self.line(&format!("{NAME}_bucket"), &vec![("le", bound)], below);
        }
        self.line(&format!("{NAME}_sum"), &vec![], counts.timed_micros as f64 / 1e6);
        self.line(&format!("{NAME}_count"), &vec![], below);
    }

    fn hardware(&mut self, report: &Report) {
        let nodes = report.nodes.iter().map(|node| (vec![("node", node.name.clone())], node.up.into()));
        self.family("node_up", "Whether the node answers", nodes);
        let drives = |value: fn(&DriveReport) -> u64| {
            report.drives.iter().map(move |drive| {
                let node =
                    report.nodes.iter().find(|node| node.id == drive.node).map(|node| node.name.clone());
                (
                    vec![("drive", drive.id.to_string()), ("node", node.unwrap_or_default())],
                    value(drive) as f64,
                )
            })
        };
        self.family("drive_up", "Whether the drive works", drives(|drive| health::works(drive).into()));
        self.family("drive_size_bytes", "The drive's capacity", drives(|drive| drive.size_bytes));
        self.family("drive_used_bytes", "What is used of the drive", drives(|drive| drive.used_bytes));
        self.family(
            "drive_bad_reads_total",
            "Reads that failed or were damaged",
            drives(|drive| drive.bad_reads),
        );
        let voters = report.quorum.iter().map(|quorum| (vec![], quorum.held.into()));
        self.family("quorum_held", "Whether this node has etcd's quorum", voters);
    }

    fn copies(&mut self, Copies { mirrors, imports, .. }: &Copies) {
        let mirrors = |value: fn(&wire::Mirror) -> Option<u64>| {
            mirrors.iter().filter_map(move |mirror| {
                let labels = vec![
                    ("dataset", mirror.name.clone()),
                    ("peer", mirror.peer.clone()),
                    ("role", word(mirror.role)),
                ];
                Some((labels, value(mirror)? as f64))
            })
        };
        self.family(
            "mirror_lag_seconds",
            "The replica lacks nothing that is older",
            mirrors(|mirror| mirror.lag_seconds),
        );
        self.family(
            "mirror_interval_seconds",
            "How often it is renewed",
            mirrors(|mirror| Some(mirror.every_seconds)),
        );
        self.family(
            "mirror_failing",
            "Whether the last round failed",
            mirrors(|mirror| Some(mirror.trouble.is_some().into())),
        );
        self.family(
            "mirror_diverged",
            "Whether both ends are primaries",
            mirrors(|mirror| Some(mirror.diverged.into())),
        );
        let left = |import: &wire::Import| {
            (vec![("dataset", import.name.clone())], (import.total_bytes - import.done_bytes) as f64)
        };
        self.family(
            "import_remaining_bytes",
            "What is yet to be copied from the source",
            imports.iter().map(left),
        );
    }

    fn pools(&mut self, report: &Report) {
        let pools = |value: fn(&PoolReport) -> u64| {
            report.pools.iter().map(move |pool| (vec![("pool", pool.name.clone())], value(pool) as f64))
        };
        self.family(
            "pool_size_bytes",
            "What the pool could store if it had its drives to itself",
            pools(|pool| pool.nominal_bytes),
        );
        self.family("pool_stored_bytes", "What the pool stores", pools(|pool| pool.stored_bytes));
        self.family("pool_available_bytes", "What can still be written", pools(|pool| pool.available_bytes));
        self.family("pool_degraded_bytes", "What lacks a copy or a piece", pools(|pool| pool.degraded_bytes));
        self.family(
            "pool_misplaced_bytes",
            "What is yet to move for balance",
            pools(|pool| pool.misplaced_bytes),
        );
        self.family(
            "pool_failures_survived",
            "How many more failures the pool can take",
            pools(|pool| pool.failures_survived.into()),
        );
        self.family("pool_lost_blocks", "Blocks that are bad on every copy", pools(|pool| pool.lost_blocks));
    }
}

pub async fn page(node: &Node, watch: &Watch) -> String {
    let (report, datasets, copies) =
        tokio::join!(node.report(), node.datasets(None, None), Copies::gather(node));
    let mut page = Page::default();
    let about =
        vec![("version", env!("CARGO_PKG_VERSION").to_owned()), ("cluster", report.cluster_id.clone())];
    page.family("info", "This node's release and cluster", [(about, 1.0)]);
    page.one("cpu_seconds_total", "CPU time of this node", cpu_time().as_secs_f64());
    page.one("protected", "Whether all data is fully protected", report.protected.into());
    page.one(
        "scrub_finished_timestamp_seconds",
        "When the last scrub ended",
        report.scrub.last_finished_unix as f64,
    );
    let mut problems = BTreeMap::<(Severity, String), f64>::new();
    for problem in health::assess_with(&report, watch.problems_with(&copies)).problems {
        *problems.entry((problem.severity, problem.code)).or_default() += 1.0;
    }
    let problems = problems
        .into_iter()
        .map(|((severity, code), count)| (vec![("code", code), ("severity", word(severity))], count));
    page.family("problems", "The problems that `varve status` shows", problems);
    page.hardware(&report);
    page.pools(&report);
    page.copies(&copies);
    let worn = watch.drives().into_iter().filter_map(|drive| {
        Some((vec![("drive", drive.id.to_string())], drive.worn_percent? as f64 / 100.0))
    });
    page.family("drive_worn_ratio", "The share of its rated writes that an SSD has used", worn);
    let ahead = watch.forecasts().into_iter().filter_map(|found| {
        Some((vec![("subject", word(found.subject)), ("name", found.name)], found.days? * 86_400.0))
    });
    page.family("forecast_seconds", "The time until a limit is expected to be reached", ahead);

    let datasets: BTreeMap<_, _> =
        datasets.iter().flatten().filter(|found| found.online).map(|found| (found.identity, found)).collect();
    let totals = watch.totals();
    let labels = |found: &DatasetInfo| {
        vec![("dataset", found.name.clone()), ("kind", word(found.kind)), ("tenant", found.tenant.clone())]
    };
    page.family(
        "dataset_stored_bytes",
        "With its snapshots",
        datasets.values().map(|found| (labels(found), found.stored_bytes as f64)),
    );
    page.traffic(
        "dataset_",
        &Vec::from_iter(
            datasets.values().filter_map(|found| Some((labels(found), totals.get(&found.identity)?))),
        ),
    );
    let whole = totals.get(&WHOLE_NODE).cloned().unwrap_or_default();
    page.traffic("", &[(vec![], &whole)]);
    page.latency(&whole);
    page.0
}
