use super::*;
use crate::{Job, Length, Outcome, Subject, Workload};
use proptest::prelude::*;
use proptest::sample::Index;

/// Two seconds on two nodes, each of which has done so many reads and writes, and used a second of CPU.
fn step(workload: Workload, item_bytes: u32, [reads, writes]: [u64; 2]) -> Step {
    let mut outcome = Outcome { server_cpu_seconds: 1.0, generator_cpu_seconds: 0.25, ..Outcome::default() };
    for (side, count) in [(&mut outcome.tally.reads, reads), (&mut outcome.tally.writes, writes)] {
        (side.operations, side.bytes) = (count, count * u64::from(item_bytes));
        side.latencies.record(500_000, count);
    }
    let job = Job {
        subject: Subject::Volume,
        workload,
        datasets: 1,
        items: 1,
        item_bytes,
        clients: 1,
        depth: 8,
        per_second: None,
        length: Length::Seconds(2.0),
    };
    Step::new(&job, 2, &[("a".to_owned(), outcome.clone()), ("b".to_owned(), outcome)])
}

fn report(kind: &str, steps: impl IntoIterator<Item = Step>) -> Report {
    let mut report = Report::new(kind, None, "today".to_owned());
    report.cost = Some(Cost::new(5000.0, "EUR".to_owned(), 4_000_000_000_000));
    steps.into_iter().for_each(|step| report.add(step));
    report
}

#[test]
fn figures_add_up_over_the_nodes() {
    let report = report("volume", [step(Workload::Mixed, 4096, [7000, 3000])]);
    let step = &report.steps[0];
    assert_eq!(
        (step.per_second, step.server_cpu_us, step.generator_cpu_us),
        (10_000.0, Some(100.0), Some(25.0))
    );
    assert_eq!((step.cost_per_iops, step.latency_us.unwrap().mean), (Some(0.5), 500.0));
    assert_eq!(report.capacity_cost().unwrap(), "At 5,000 EUR for 4.00 TB, a usable TB costs 1,250 EUR.");
}

#[test]
fn the_share_of_the_hardware_counts_every_copy() {
    let small = [step(Workload::Read, 4096, [40_000, 0]), step(Workload::Write, 4096, [0, 10_000])];
    let large = step(Workload::SequentialWrite, 1 << 20, [0, 1000]);
    let mut raw = Raw::default();
    assert!(
        raw.learn(&report("drive", [large.clone()])).is_err() && raw.learn(&report("volume", [])).is_err()
    );
    raw.learn(&report("drive", small.into_iter().chain([large.clone()]))).unwrap();
    raw.learn(&report("network", [large])).unwrap();
    let hardware = Hardware { raw, nodes: 2, cores: 4, drives: 4, stored_factor: 2.0, sent_factor: 1.0 };

    let mut mixed = step(Workload::Mixed, 4096, [20_000, 5000]);
    hardware.weigh(&mut mixed);
    assert_eq!((mixed.core_share, mixed.drive_share), (Some(0.25), Some((0.5 + 2.0 * 0.5) / 4.0)));
    let mut stream = step(Workload::SequentialWrite, 4 << 20, [0, 125]);
    hardware.weigh(&mut stream);
    assert_eq!((stream.drive_share, stream.network_share), (Some(0.25), Some(0.5)));
}

#[test]
fn numbers_keep_three_digits() {
    let texts = [0.0, 0.012_34, 9.876, 99.0, 999.4, 1234.5, 12_345_678.0].map(table::number);
    assert_eq!(texts, ["0", "0.0123", "9.88", "99.0", "999", "1,234", "12,345,678"]);
}

#[test]
fn only_like_steps_are_compared() {
    let a = report("volume", [step(Workload::Read, 4096, [100, 0]), step(Workload::Write, 4096, [0, 100])]);
    let b = report("volume", [step(Workload::Write, 4096, [0, 150])]);
    let compared = serde_json::to_value(Comparison::new(Default::default(), [&a, &b]).unwrap()).unwrap();
    assert_eq!(compared["steps"][0]["per_second"]["ratio"], 1.5);
    assert_eq!(compared["unmatched"], serde_json::json!([1, 0]));
    for other in [report("pool", a.steps.clone()), report("volume", [step(Workload::Read, 8192, [1, 0])])] {
        assert!(Comparison::new(Default::default(), [&a, &other]).is_err());
    }
}

#[test]
fn no_text_of_a_report_becomes_markup() {
    let text = || "\"><mark>".to_owned();
    let mut step = step(Workload::Read, 4096, [1, 0]);
    (step.shape.workload, step.by_node[0].name, step.first_failure, step.failed) =
        (text(), text(), Some(text()), 1);
    let mut a =
        Report { label: Some(text()), started: text(), stopped: Some(text()), ..report(&text(), [step]) };
    a.cost.as_mut().unwrap().currency = text();
    let b = a.clone();
    a.describe(&text(), [(text(), text())]);
    for page in [a.page(), Comparison::new([text(), text()], [&a, &b]).unwrap().page()] {
        assert!(page.contains("&#60;mark&#62;") && !page.contains("<mark"));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_report_with_any_number_changed_is_refused_or_shown(
        at: Index,
        value in "0|-1|1e308|-1e308|1e-308|null|18446744073709551615|4294967295|\\[\\]",
    ) {
        let json = serde_json::to_string(&report("volume", [step(Workload::Mixed, 4096, [7, 3])])).unwrap();
        let places: Vec<_> = json.match_indices(':').map(|(at, _)| at + 1).collect();
        let (head, rest) = json.split_at(*at.get(&places));
        let changed = [head, &value, &rest[rest.find([',', '}']).unwrap()..]].concat();
        if let Ok(report) = Report::parse(changed.as_bytes()) {
            let pages = report.page() + &Comparison::new(Default::default(), [&report; 2]).unwrap().page();
            prop_assert!(!pages.contains("NaN") && pages.len() < 100_000 && !report.lines().is_empty());
        }
    }
}
