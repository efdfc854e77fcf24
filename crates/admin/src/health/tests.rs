use super::*;
use varve_node::{DriveClass, NodeReport, QuorumReport, Stray, VoterReport};

const GIB: u64 = 1 << 30;

fn healthy() -> Report {
    let drive = |id| DriveReport {
        id,
        node: 1,
        slow: false,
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
        ..PoolReport::default()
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
        pools: vec![pool],
        ..Report::default()
    }
}

/// Three nodes, each with a drive and a voter.
fn cluster() -> Report {
    let mut report = healthy();
    report.drives.iter_mut().for_each(|drive| drive.node = drive.id);
    report.pools[0].failure_domain = FailureDomain::Host;
    let node = |id| NodeReport {
        id,
        name: format!("n{id}"),
        address: format!("10.0.0.{id}:9401"),
        up: true,
        held_bytes: GIB,
        ..NodeReport::default()
    };
    let voter = |id| VoterReport { node: Some(id), up: true, ..VoterReport::default() };
    let voters = (1..=3).map(voter).collect();
    let quorum = Some(QuorumReport { held: true, voters, voters_wanted: 3, ..QuorumReport::default() });
    Report { nodes: (1..=3).map(node).collect(), quorum, grace_seconds: 60, ..report }
}

fn quorum(report: &mut Report) -> &mut QuorumReport {
    report.quorum.as_mut().unwrap()
}

fn kill(report: &mut Report, index: usize) {
    report.protected = false;
    report.nodes[index].up = false;
    report.drives[index].state = DriveState::Unreachable;
    quorum(report).voters[index].up = false;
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
    let cases: [(&str, Change); 21] = [
        ("drive_missing", |report| report.drives[0].state = DriveState::Missing),
        ("drive_failed", |report| report.drives[0].state = DriveState::Failed),
        ("drive_stalled", |report| report.drives[0].state = DriveState::Stalled),
        ("drive_draining", |report| report.drives[0].state = DriveState::Draining),
        ("drive_bad_reads", |report| report.drives[0].bad_reads = 1),
        ("stray_path", |report| {
            report.strays.push(Stray { node: 1, path: "/x".into(), reason: "blank".into() })
        }),
        ("pool_offline", |report| report.pools[0].offline.push("no journal".into())),
        ("data_unreachable", |report| report.pools[0].unreachable_bytes = 1),
        ("data_lost", |report| report.pools[0].lost_blocks = 1),
        ("data_degraded", |report| report.pools[0].degraded_bytes = 1),
        ("repair_stuck", |report| (report.pools[0].degraded_bytes, report.pools[0].stuck_bytes) = (1, 1)),
        ("data_moving", |report| report.pools[0].misplaced_bytes = 1),
        ("pool_below_minimum", |report| report.pools[0].domains_up = 1),
        ("pool_short_of_drives", |report| report.pools[0].domains_up = 2),
        ("cold_unreachable", |report| report.pools[0].outside_trouble = Some("it answers 503".into())),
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
fn waiting_out_the_grace_time_is_no_want_of_space() {
    let health = after(|report| {
        report.drives[0].state = DriveState::Failed;
        (report.pools[0].degraded_bytes, report.pools[0].stuck_bytes) = (1, 1);
    });
    assert_eq!(codes(&health), ["drive_failed", "data_degraded"]);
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

#[test]
fn each_fault_of_a_cluster_has_its_own_code_and_some_fail_the_status() {
    assert!(is_sound(&cluster()) && assess(&cluster()).problems.is_empty());
    type Change = fn(&mut Report);
    let cases: [(&str, bool, Change); 11] = [
        ("node_down", true, |report| report.nodes[0].up = false),
        ("node_maintenance", true, |report| report.nodes[0].maintenance = true),
        ("node_draining", true, |report| report.nodes[0].draining = true),
        ("drive_slow", true, |report| report.drives[0].slow = true),
        ("drive_unreachable", true, |report| report.drives[0].state = DriveState::Unreachable),
        ("quorum_lost", false, |report| quorum(report).held = false),
        ("voters_missing", false, |report| quorum(report).voters[0].up = false),
        ("voters_missing", false, |report| quorum(report).voters_wanted = 5),
        ("etcd_full", false, |report| quorum(report).alarms.push("NOSPACE".into())),
        ("etcd_alarm", false, |report| quorum(report).alarms.push("CORRUPT".into())),
        ("state_unavailable", false, |report| report.state_trouble = Some("timed out".into())),
    ];
    for (code, sound, change) in cases {
        let mut report = cluster();
        change(&mut report);
        assert_eq!((codes(&assess(&report)), is_sound(&report)), (vec![code], sound));
    }
}

#[test]
fn a_dead_node_is_one_problem_that_names_its_drives_and_the_grace_time() {
    let mut report = cluster();
    kill(&mut report, 1);
    let health = assess(&report);
    assert_eq!(codes(&health), ["voters_missing", "node_down"]);
    assert_eq!(health.problems[0].message, "etcd should have 3 voters, and has 2 up. No answer from n2.");
    assert_eq!(
        health.problems[1].message,
        "Node n2 (10.0.0.2:9401) does not answer. Its drive 2 is unreachable. \
         The 1 GiB on it will be rebuilt elsewhere once it has been down for 1 minute."
    );
}

#[test]
fn a_lost_quorum_comes_first_and_stands_for_what_follows_from_it() {
    let mut report = cluster();
    (1..3).for_each(|index| kill(&mut report, index));
    quorum(&mut report).held = false;
    report.state_trouble = Some("timed out".into());
    report.pools[0].offline.push("timed out".into());
    let health = assess(&report);
    assert_eq!(codes(&health), ["quorum_lost", "node_down", "node_down"]);
    assert!(health.summary.contains("no quorum") && health.problems[0].message.contains("from n2 and n3."));
}

#[test]
fn a_drive_of_a_cluster_is_named_with_its_node() {
    let mut report = cluster();
    report.drives[2].state = DriveState::Stalled;
    let problem = &assess(&report).problems[0];
    assert!(problem.message.starts_with("Drive 3 (/srv/d3 on n3) has stopped answering"));
    assert!(problem.advice.contains("NEW_PATH` on n3"));
}

#[test]
fn repair_is_counted_only_once_the_grace_time_is_over() {
    let mut report = cluster();
    kill(&mut report, 0);
    report.pools[0].degraded_bytes = GIB;
    assert_eq!(crate::pace::remaining_bytes(&report), 0);
    report.drives[0].given_up = true;
    assert_eq!(crate::pace::remaining_bytes(&report), GIB);
}
