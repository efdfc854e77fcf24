use super::*;
use varve_node::{DriveClass, FailureDomain, Stray};

const GIB: u64 = 1 << 30;

fn healthy() -> Report {
    let drive = |id| DriveReport {
        id,
        path: format!("/srv/d{id}").into(),
        class: DriveClass::Ssd,
        state: DriveState::Up,
        trouble: None,
        given_up: false,
        size_bytes: 4 * GIB,
        used_bytes: GIB,
        held_bytes: GIB,
        bad_reads: 0,
    };
    let pool = PoolReport {
        name: "default".into(),
        protect: "copies:3".into(),
        copies: 3,
        min: 2,
        failure_domain: FailureDomain::Drive,
        domains_up: 3,
        failures_survived: 2,
        nominal_bytes: 4 * GIB,
        stored_bytes: GIB,
        available_bytes: 2 * GIB,
        full: false,
        degraded_bytes: 0,
        stuck_bytes: 0,
        misplaced_bytes: 0,
        unreachable_bytes: 0,
        lost_blocks: 0,
        offline: Vec::new(),
    };
    Report {
        cluster_id: "c".into(),
        generation: 1,
        protected: true,
        raw_total_bytes: 12 * GIB,
        raw_used_bytes: 3 * GIB,
        io_engine: "io_uring".into(),
        cores: 2,
        drives: (1..=3).map(drive).collect(),
        strays: Vec::new(),
        pools: vec![pool],
        scrub: Default::default(),
        counters: Default::default(),
    }
}

fn after(change: impl FnOnce(&mut Report)) -> Health {
    let mut report = healthy();
    change(&mut report);
    assess(&report)
}

fn codes(health: &Health) -> Vec<&str> {
    health.problems.iter().map(|problem| problem.code.as_str()).collect()
}

#[test]
fn a_healthy_node_has_no_problems() {
    let health = assess(&healthy());
    assert!(health.problems.is_empty() && health.summary.starts_with("Healthy"));
    assert_eq!(protection(&healthy().pools[0]), "keeps 3 copies and survives 2 drive failures");
}

#[test]
fn each_fault_has_its_own_code() {
    type Change = fn(&mut Report);
    let cases: [(&str, Change); 20] = [
        ("drive_missing", |report| report.drives[0].state = DriveState::Missing),
        ("drive_failed", |report| report.drives[0].state = DriveState::Failed),
        ("drive_stalled", |report| report.drives[0].state = DriveState::Stalled),
        ("drive_draining", |report| report.drives[0].state = DriveState::Draining),
        ("drive_bad_reads", |report| report.drives[0].bad_reads = 1),
        ("stray_path", |report| report.strays.push(Stray { path: "/x".into(), reason: "blank".into() })),
        ("pool_offline", |report| report.pools[0].offline.push("no journal".into())),
        ("data_unreachable", |report| report.pools[0].unreachable_bytes = 1),
        ("data_lost", |report| report.pools[0].lost_blocks = 1),
        ("data_degraded", |report| report.pools[0].degraded_bytes = 1),
        ("repair_stuck", |report| (report.pools[0].degraded_bytes, report.pools[0].stuck_bytes) = (1, 1)),
        ("data_moving", |report| report.pools[0].misplaced_bytes = 1),
        ("pool_below_minimum", |report| report.pools[0].domains_up = 1),
        ("pool_short_of_drives", |report| report.pools[0].domains_up = 2),
        ("pool_single_copy", |report| report.pools[0].copies = 1),
        ("pool_full", |report| report.pools[0].full = true),
        ("pool_nearly_full", |report| report.pools[0].available_bytes = GIB / 4),
        ("scrub_unrepaired", |report| report.scrub.unrepaired = 1),
        ("no_io_uring", |report| report.io_engine = "threads".into()),
        ("unprotected", |report| report.protected = false),
    ];
    for (code, change) in cases {
        assert_eq!(codes(&after(change)), [code]);
    }
}

#[test]
fn a_failed_drive_is_named_with_its_cause_and_remedy() {
    let health = after(|report| {
        report.protected = false;
        report.drives[1].state = DriveState::Failed;
        report.drives[1].trouble = Some("Input/output error".into());
    });
    assert!(health.summary.starts_with("Degraded"));
    let problem = &health.problems[0];
    assert!(problem.message.starts_with("Drive 2 (/srv/d2) has failed: Input/output error."));
    assert!(problem.advice.contains("varve drive replace 2 NEW_PATH"));
}

#[test]
fn removal_is_advised_only_for_a_drive_that_holds_nothing() {
    let advice = |held_bytes| {
        let health = after(|report| {
            report.drives[0].state = DriveState::Missing;
            report.drives[0].held_bytes = held_bytes;
        });
        health.problems[0].advice.clone()
    };
    assert!(advice(0).contains("varve drive remove 1"));
    assert!(!advice(1).contains("remove"));
}

#[test]
fn the_worst_problem_comes_first() {
    let health = after(|report| {
        report.drives[0].state = DriveState::Draining;
        report.drives[1].bad_reads = 3;
        report.pools[0].full = true;
    });
    assert_eq!(codes(&health), ["pool_full", "drive_bad_reads", "drive_draining"]);
    assert!(health.summary.starts_with("Failing"));
}

#[test]
fn the_advice_on_lost_blocks_ends_with_a_scrub() {
    let health = after(|report| report.pools[0].lost_blocks = 1);
    assert!(health.problems[0].advice.ends_with("run `varve scrub --wait`."));
}
