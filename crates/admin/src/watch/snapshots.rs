//! Takes and prunes the snapshots of schedules. Only the controller does.
//!
//! A snapshot is named by the start of its period, so a new controller neither skips nor repeats one.

use super::{Watch, now_unix};
use crate::health::{Problem, Severity};
use crate::words::compact_date;
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;
use varve_node::{CopyStep, Error, ErrorKind, Node, ScheduleRecord, period};

const TICK: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(30);
/// Ends the name of a snapshot that could not be taken at one instant with the others.
const ALONE: &str = "-alone";

/// A schedule's last run.
pub struct Run {
    schedule: ScheduleRecord,
    period: u64,
    ended: Instant,
    trouble: Option<Error>,
}

pub type Runs = BTreeMap<String, Run>;

fn is_own(schedule: &str, snapshot: &str) -> bool {
    let time = snapshot.strip_prefix("auto-").and_then(|rest| rest.strip_prefix(schedule)?.strip_prefix('-'));
    let shape = |text: &str| text.replace(|character: char| character.is_ascii_digit(), "0");
    time.is_some_and(|time| shape(time.strip_suffix(ALONE).unwrap_or(time)) == "00000000-000000")
}

async fn prune(node: &Node, schedule: &ScheduleRecord, dataset: &str) -> Result<(), Error> {
    let mut own = node.dataset(None, dataset).await?.snapshots;
    own.retain(|snapshot| is_own(&schedule.name, &snapshot.name));
    let kept = schedule.keep.keeps(&Vec::from_iter(own.iter().map(|snapshot| snapshot.created_unix)));
    for (_, snapshot) in own.iter().enumerate().filter(|(at, _)| !kept.contains(at)) {
        match node.delete_snapshot(dataset, &snapshot.name).await {
            // A mirror or a move needs it, so it waits for a later run.
            Err(error) if error.kind != ErrorKind::Conflict => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// A dataset that cannot take part does not keep the others from it. It is reported.
async fn run(node: &Node, schedule: &ScheduleRecord, start_unix: u64) -> Result<(), Error> {
    let name = format!("auto-{}-{}", schedule.name, compact_date(start_unix));
    let (mut outcome, mut ready, mut lacking) = (Ok(()), Vec::new(), Vec::new());
    for found in join_all(schedule.datasets.iter().map(|dataset| node.alter(dataset, CopyStep::Look))).await {
        match found {
            // A replica gets its primary's, and an import has none until it is whole.
            Ok(found) if found.held.is_some() || found.import.is_some() => {}
            Ok(found) => {
                lacking.extend(
                    (!found.snapshots.iter().any(|taken| taken.name.starts_with(&name)))
                        .then(|| found.name.clone()),
                );
                ready.push(found.name);
            }
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    if !ready.is_empty() && lacking == ready {
        match node.snapshot_together(&ready, &name).await {
            Ok(()) => lacking.clear(),
            Err(error) => outcome = Err(error),
        }
    }
    for dataset in lacking.iter().filter(|_| ready.len() > 1) {
        outcome = node.create_snapshot(dataset, &format!("{name}{ALONE}")).await.and(outcome);
    }
    // Also after a failure, which may be for want of room.
    for dataset in &ready {
        outcome = outcome.and(prune(node, schedule, dataset).await);
    }
    outcome
}

pub fn problems(runs: &Runs) -> Vec<Problem> {
    let problem = |(name, run): (&String, &Run)| {
        Some(Problem {
            code: "schedule_failing".to_owned(),
            severity: Severity::Warning,
            message: format!("The schedule {name} fails: {}.", run.trouble.as_ref()?),
            advice: format!("It is tried again. `varve schedule set {name}` changes its datasets."),
        })
    };
    runs.iter().filter_map(problem).collect()
}

impl Watch {
    pub(super) async fn keep_schedules(self: Arc<Self>) {
        let (mut runs, mut running) = (JoinSet::<Run>::new(), BTreeSet::new());
        loop {
            tokio::time::sleep(TICK).await;
            while let Some(Ok(last)) = runs.try_join_next() {
                running.remove(&last.schedule.name);
                self.state().runs.insert(last.schedule.name.clone(), last);
            }
            let schedules =
                if self.node.roster().controls { self.node.map().schedules.clone() } else { vec![] };
            self.state().runs.retain(|_, last| schedules.contains(&last.schedule));
            for schedule in schedules {
                let (node, period) = (self.node.clone(), period(now_unix(), schedule.every_seconds));
                let is_done = |last: &Run| {
                    last.period == period && (last.trouble.is_none() || last.ended.elapsed() < RETRY_PAUSE)
                };
                if !self.state().runs.get(&schedule.name).is_some_and(is_done)
                    && running.insert(schedule.name.clone())
                {
                    runs.spawn(async move {
                        let trouble = run(&node, &schedule, period).await.err();
                        Run { schedule, period, ended: Instant::now(), trouble }
                    });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_knows_only_its_own_snapshots() {
        assert!(is_own("db", &format!("auto-db-{}", compact_date(1_767_571_200))));
        for other in [
            "auto-db-2-20260105-000000",
            "auto-db2-20260105-000000",
            "auto-db-20260105-000000-mine",
            "auto-db-keep",
        ] {
            assert!(!is_own("db", other), "{other}");
        }
    }
}
