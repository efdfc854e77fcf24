//! What an operator does to drives: adds, drains and replaces them, and heals the pool after faults.
//!
//! Invariant: the taint is lifted only after the faults have stopped, every drive is up, a scrub has
//! repaired all that it found, and the node reports that it is protected.

use super::faults::state_ails;
use super::{Check, Life};
use crate::ensure;
use std::path::PathBuf;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_node::{DriveSpec, DriveState, Progress, Report};

const MOST_DRIVES: usize = 7;
/// Enough for several tries to open a store.
const OPENING_PATIENCE: Duration = Duration::from_secs(60);

/// The report that shows what is still wrong.
pub type Healing = Result<(), Box<Report>>;

fn wiping(path: PathBuf) -> DriveSpec {
    DriveSpec { path, wipe: true, ..DriveSpec::default() }
}

fn count(report: &Report, state: DriveState) -> usize {
    report.drives.iter().filter(|drive| drive.state == state).count()
}

impl Life<'_> {
    pub(super) async fn change_drives(&self) -> Check {
        let (dice, report) = (&self.dice, self.report().await?);
        let Some(drive) = dice.pick(&report.drives) else { return Ok(()) };
        self.harm.borrow_mut().members.clear();
        let roomy = report.drives.len() < MOST_DRIVES.max(self.config.drives + 1);
        let outcome = match dice.below(3) {
            0 if drive.state == DriveState::Draining => {
                self.say(&format!("cancel the drain of drive {}", drive.id));
                self.node.cancel_drain(drive.id).await
            }
            0 | 1 if count(&report, DriveState::Up) > self.config.drives => {
                self.say(&format!("drain drive {}", drive.id));
                self.count("drives drained");
                self.node.drain_drive(drive.id).await
            }
            0 | 1 if roomy => {
                let path = self.plug_new_disk();
                self.say(&format!("add {}", path.display()));
                self.count("drives added");
                self.node.add_drive(wiping(path), Progress::default()).await.map(drop)
            }
            _ if roomy => {
                let path = self.plug_new_disk();
                self.say(&format!("replace drive {} with {}", drive.id, path.display()));
                self.count("drives replaced");
                self.node.replace_drive(drive.id, wiping(path), Progress::default()).await.map(drop)
            }
            _ => Ok(()),
        };
        self.say(&format!("{outcome:?}"));
        Ok(())
    }

    /// Within the budget, only mishaps of the cluster state can keep a store from opening, and only
    /// for a while.
    pub(super) async fn await_stores(&self) -> Check {
        let began = Instant::now();
        while self.within_budget() {
            let report = self.report().await?;
            let Some(reason) = report.pools.iter().flat_map(|pool| &pool.offline).next() else { break };
            let excused = state_ails(reason)
                || reason.contains(crate::machine::OUTAGE)
                || reason.ends_with("is opening");
            ensure!(excused && began.elapsed() < OPENING_PATIENCE, "a store is offline: {reason}");
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// Runs a scrub to its end.
    pub(super) async fn scrub(&self) -> Check<Healing> {
        let run = self.node.start_scrub().await;
        loop {
            sleep(Duration::from_millis(300)).await;
            let report = self.report().await?;
            let scrub = &report.scrub;
            if scrub.run >= run && !scrub.running {
                self.say(&format!("{scrub:?}"));
                ensure!(
                    scrub.lost_blocks == 0 || !self.within_budget(),
                    "a scrub finds blocks lost: {scrub:?}"
                );
                self.machine.count("damaged copies found by a scrub", scrub.damaged);
                let clean = scrub.unrepaired + scrub.lost_blocks + scrub.skipped_stores == 0;
                let whole = count(&report, DriveState::Up) == report.drives.len();
                return Ok(if clean && whole && report.protected { Ok(()) } else { Err(Box::new(report)) });
            }
        }
    }

    /// Stops the faults, and gives the node this long to become whole. A full pool may not.
    pub(super) async fn heal(&self, patience: Duration) -> Check<Healing> {
        self.say("the faults stop");
        self.machine.cut_off_objects(Duration::ZERO);
        self.harm.borrow_mut().members.clear();
        for (path, disk) in std::mem::take(&mut self.harm.borrow_mut().absent) {
            self.machine.plug(&path, disk);
        }
        for disk in self.machine.plugged().into_values() {
            self.machine.cure(disk, !self.config.beyond_budget);
        }
        let (began, mut pause, mut scrubbed) = (Instant::now(), Duration::from_millis(250), false);
        loop {
            let mut report = Box::new(self.report().await?);
            let whole = count(&report, DriveState::Up) == report.drives.len();
            if !whole || report.drives.len() < self.config.drives {
                self.tend_drives(&report).await;
            } else if report.protected || !scrubbed {
                scrubbed = true;
                match self.scrub().await? {
                    Ok(()) => break,
                    Err(unwell) => report = unwell,
                }
            }
            if began.elapsed() >= patience {
                self.say("the pool is not healed");
                return Ok(Err(report));
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(16));
        }
        self.say("the pool is healed");
        self.count("healings");
        self.harm.borrow_mut().tainted.clear();
        self.settled.set(true);
        Ok(Ok(()))
    }

    /// Offers the node the disks that it does not hold, and drains the drives that are still missing.
    async fn tend_drives(&self, report: &Report) {
        let missing = count(report, DriveState::Missing);
        let short =
            missing > 0 || report.drives.len() - count(report, DriveState::Draining) < self.config.drives;
        let mut offered: Vec<_> = (self.machine.plugged().into_iter())
            .filter(|(_, disk)| short && !self.machine.is_held(*disk))
            .map(|(path, _)| path)
            .collect();
        let down = report
            .drives
            .iter()
            .filter(|drive| matches!(drive.state, DriveState::Failed | DriveState::Stalled));
        offered.extend(down.filter(|_| self.dice.percent(30)).map(|drive| drive.path.clone()));
        for path in offered {
            let outcome = self.node.add_drive(wiping(path.clone()), Progress::default()).await;
            self.say(&format!("add {}: {outcome:?}", path.display()));
            // A disk that is wiped beyond the budget may take the last copy of some data with it.
            let is_wiped = outcome.is_ok_and(|id| report.drives.iter().all(|drive| drive.id != id));
            if is_wiped && missing > 0 && !self.within_budget() {
                self.harm.borrow_mut().ruined = true;
            }
        }
        let report = self.node.report().await;
        // A forced recovery drains a drive that it was not given, and the pool may be unable to spare it.
        if count(&report, DriveState::Up) < self.config.copies {
            for drive in report.drives.iter().filter(|drive| drive.state == DriveState::Draining) {
                let outcome = self.node.cancel_drain(drive.id).await;
                self.say(&format!("keep drive {}: {outcome:?}", drive.id));
            }
        }
        if count(&report, DriveState::Up) >= self.config.drives {
            for drive in report.drives.iter().filter(|drive| drive.state == DriveState::Missing) {
                let outcome = self.node.drain_drive(drive.id).await;
                self.say(&format!("drain drive {}: {outcome:?}", drive.id));
            }
        }
    }
}
