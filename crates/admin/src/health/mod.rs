//! Turns a node's report into plain words: what is wrong, and what to do about it.
//!
//! Invariant: a report that is not sound always yields a problem, so that `varve status` never
//! fails without saying why. Advice names drives by id, as a path may need quoting or be reused.

use crate::words::{bytes, count};
use serde::{Deserialize, Serialize};
use varve_node::{DriveClass, DriveReport, DriveState, FailureDomain, PoolReport, Report};

mod addresses;
mod cluster;
mod tenants;
#[cfg(test)]
mod tests;
mod tiers;

pub use cluster::voters_line;

/// A pool is nearly full when less than this share of it can still be written.
const NEARLY_FULL_PERCENT: u64 = 10;

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Health {
    pub summary: String,
    /// The worst first.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Problem {
    /// For programs. The sentences, which are for people, may change.
    pub code: String,
    pub severity: Severity,
    pub message: String,
    pub advice: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Clients get errors now.
    Critical,
    /// Clients are served, with less of a margin than was asked for.
    Warning,
    /// Worth knowing.
    Notice,
}

/// What `varve status` exits 0 for: all data is fully protected, and the cluster state can be read
/// and written, with all the voters that it should have.
pub fn is_sound(report: &Report) -> bool {
    report.protected && report.state_trouble.is_none() && report.quorum.as_ref().is_none_or(cluster::is_whole)
}

pub fn assess(report: &Report) -> Health {
    assess_with(report, vec![])
}

/// With `problems` that a report does not show.
pub fn assess_with(report: &Report, problems: Vec<Problem>) -> Health {
    let mut found = Findings { report, problems };
    found.check_state();
    report.nodes.iter().for_each(|node| found.check_member(node));
    report.drives.iter().for_each(|drive| found.check_drive(drive));
    for pool in &report.pools {
        found.check_data(pool);
        found.check_tiers(pool);
        found.check_room(pool);
    }
    found.check_tenants();
    found.check_addresses();
    found.check_node(report);
    let mut problems = found.problems;
    problems.sort_by_key(|problem| problem.severity);

    let summary = match (problems.first().map(|problem| problem.severity), report.protected) {
        _ if cluster::is_lost(report) => "Failing: this node has no quorum, so its clients wait.",
        (Some(Severity::Critical), true) => "Failing: all data is fully protected, but some writes fail.",
        (Some(Severity::Critical), false) => "Failing: some reads or writes fail.",
        (_, false) => "Degraded: some data has fewer copies than it should.",
        (Some(Severity::Warning), true) => "Needs attention, but all data is fully protected.",
        (Some(Severity::Notice) | None, true) => "Healthy: all data is fully protected.",
    };
    Health { summary: summary.to_owned(), problems }
}

pub(crate) fn works(drive: &DriveReport) -> bool {
    matches!(drive.state, DriveState::Up | DriveState::Draining)
}

/// `keeps 3 copies and survives 2 drive failures`.
pub fn protection(pool: &PoolReport) -> String {
    if let Some(ceph) = &pool.ceph {
        return format!("lies in the Ceph pool {}, and is as safe as that", ceph.pool);
    }
    let copies = match pool.protect.strip_prefix("ec:") {
        Some(code) => format!("a {code} erasure code"),
        None => count(pool.copies, "copy"),
    };
    match pool.failures_survived {
        0 if pool.is_on_arrays() => format!(
            "keeps {copies} on protected drives and survives what their array does, but is offline without a \
             drive's node or its path to the array"
        ),
        0 => format!("keeps {copies} and survives no {} failure", pool.failure_domain),
        failures => {
            format!(
                "keeps {copies} and survives {}",
                count(failures, format!("{} failure", pool.failure_domain))
            )
        }
    }
}

struct Findings<'a> {
    report: &'a Report,
    problems: Vec<Problem>,
}

impl Findings<'_> {
    fn add(&mut self, severity: Severity, code: &str, message: impl Into<String>, advice: impl Into<String>) {
        self.problems.push(Problem {
            code: code.to_owned(),
            severity,
            message: message.into(),
            advice: advice.into(),
        });
    }

    fn check_drive(&mut self, drive: &DriveReport) {
        let id = drive.id;
        let there = self.on_node(drive.node);
        let name = format!("Drive {id} ({}{there})", drive.path.display());
        let replace = format!("replace it with `varve drive replace {id} NEW_PATH`{there}");
        let (code, what, remedy) = match drive.state {
            DriveState::Missing => (
                "drive_missing",
                "is missing",
                format!("Reconnect it and run `varve drive add PATH`{there}, or {replace}."),
            ),
            DriveState::Failed => (
                "drive_failed",
                "has failed",
                format!(
                    "If the cause is mended, take it back with `varve drive add PATH`{there}; otherwise {replace}."
                ),
            ),
            DriveState::Stalled => (
                "drive_stalled",
                "has stopped answering",
                format!("Check its cable, its controller and the kernel log; if it stays silent, {replace}."),
            ),
            // What is said of its node covers it.
            DriveState::Unreachable if self.node(drive.node).is_some_and(|node| !node.up) => return,
            DriveState::Unreachable => (
                "drive_unreachable",
                "cannot be reached",
                "If this lasts, check the network between the nodes, and read that node's log.".to_owned(),
            ),
            DriveState::Up | DriveState::Draining if drive.slow => {
                let message = format!("{name} is much slower than the others, and is passed over.");
                let advice =
                    format!("See what else loads it, and read the kernel log; if it stays slow, {replace}.");
                return self.add(Severity::Warning, "drive_slow", message, advice);
            }
            DriveState::Draining if self.node(drive.node).is_some_and(|node| node.draining) => return,
            DriveState::Draining => {
                let message = format!("{name} is being emptied, with {} to go.", bytes(drive.held_bytes));
                let advice =
                    format!("Leave it connected. `varve drive drain {id} --cancel` keeps it in use.");
                return self.add(Severity::Notice, "drive_draining", message, advice);
            }
            DriveState::Up if drive.bad_reads > 0 => {
                let reads = count(drive.bad_reads, "read");
                let message =
                    format!("{name} has failed or given wrong bytes for {reads} since the node started.");
                let advice = format!("Run `varve scrub --wait`. If the count keeps rising, {replace}.");
                return self.add(Severity::Warning, "drive_bad_reads", message, advice);
            }
            DriveState::Up => return,
        };
        let cause = drive.trouble.as_ref().map(|trouble| format!(": {trouble}")).unwrap_or_default();
        let remedy = match drive.class {
            DriveClass::Protected => format!(
                "Mend the array and the path to it, and run `varve drive add PATH`{there}; any node can take it so."
            ),
            _ => remedy,
        };
        let (data, last_step) = match (drive.held_bytes, drive.given_up) {
            (0, _) => {
                ("No data depends on it.".to_owned(), format!(" `varve drive remove {id}` forgets it."))
            }
            (held, _) if drive.class == DriveClass::Protected => {
                (format!("It may have the only copy of {}.", bytes(held)), String::new())
            }
            (held, true) => (format!("{} that it held is still to be rebuilt.", bytes(held)), String::new()),
            (held, false) => (
                format!("The {} on it will be rebuilt elsewhere unless it returns.", bytes(held)),
                String::new(),
            ),
        };
        self.add(Severity::Warning, code, format!("{name} {what}{cause}. {data}"), remedy + &last_step);
    }

    fn check_data(&mut self, pool: &PoolReport) {
        let name = &pool.name;
        let bring_back = if self.has_node_down() {
            "Start the nodes that are down, or mend the network to them. \
             Do not remove them or wipe their drives: they may hold the only copy."
        } else {
            "Reconnect the drives that are down and run `varve drive add PATH` for each. \
             Do not wipe or remove them: they may hold the only copy."
        };
        let bring_back = if pool.ceph.is_some() { tiers::MEND_CEPH } else { bring_back };
        // Without a quorum every store is offline, for a reason that has been given.
        for reason in pool.offline.iter().filter(|_| !cluster::is_lost(self.report)) {
            let message = format!("Volumes, shares and buckets in pool {name} are offline: {reason}.");
            let is_locked = self.report.nodes.iter().any(|node| node.secret_trouble.as_ref() == Some(reason));
            self.add(
                Severity::Critical,
                "pool_offline",
                message,
                if is_locked { tenants::GIVE_SECRET } else { bring_back },
            );
        }
        if pool.unreachable_bytes > 0 {
            let amount = bytes(pool.unreachable_bytes);
            let message =
                format!("{amount} in pool {name} has no copy on a working drive, so reads of it fail.");
            self.add(Severity::Critical, "data_unreachable", message, bring_back);
        }
        if pool.lost_blocks > 0 {
            let blocks = count(pool.lost_blocks, "block");
            let message = format!("Pool {name} has {blocks} damaged on every copy; reads of them fail.");
            let advice = "Restore the files that give read errors from a backup: writing a block anew mends it. \
                 Then run `varve scrub --wait`.";
            self.add(Severity::Critical, "data_lost", message, advice);
        }
        // Nothing is rebuilt while a drive may yet come back, which is no want of space.
        let short = tiers::is_short(pool);
        let waits = !short && self.report.drives.iter().any(|drive| !works(drive) && !drive.given_up);
        let stuck_bytes = if waits { 0 } else { pool.stuck_bytes };
        if stuck_bytes > 0 {
            let lack = if short { format!("a working {}", pool.failure_domain) } else { "space".to_owned() };
            let amount = bytes(stuck_bytes);
            let message = format!(
                "{amount} in pool {name} has too few copies, and cannot be repaired for want of {lack}."
            );
            let remedy =
                if short { self.more_domains(pool) } else { "Add a drive with `varve drive add PATH`." };
            let advice = format!("{remedy} Repair then goes on by itself.");
            self.add(Severity::Warning, "repair_stuck", message, advice);
        }
        if pool.degraded_bytes > stuck_bytes {
            let amount = bytes(pool.degraded_bytes - stuck_bytes);
            let message =
                format!("{amount} in pool {name} has too few copies, and will be repaired unaided.");
            let advice = "Keep the other drives connected until the repair is over.";
            self.add(Severity::Warning, "data_degraded", message, advice);
        }
        if pool.misplaced_bytes > 0 {
            let message =
                format!("{} in pool {name} is moving to other drives.", bytes(pool.misplaced_bytes));
            self.add(Severity::Notice, "data_moving", message, "Nothing: it stays protected meanwhile.");
        }
    }

    fn more_domains(&self, pool: &PoolReport) -> &'static str {
        match pool.failure_domain {
            _ if self.has_node_down() => {
                "Start the nodes that are down, or join new ones; `varve node token` says how."
            }
            _ if pool.is_on_arrays() => {
                "Mend the path to the array, or add a LUN with `varve drive add PATH,protected`."
            }
            FailureDomain::Drive => {
                "Bring back a drive that is down, or add a new one, with `varve drive add PATH`."
            }
            FailureDomain::Host => {
                "Give each node a working drive, or join another node; `varve node token` says how."
            }
            FailureDomain::Rack => "Give each rack a working drive, or join a node in another rack.",
        }
    }

    fn check_room(&mut self, pool: &PoolReport) {
        let name = &pool.name;
        let working = count(pool.domains_up, format!("working {}", pool.failure_domain));
        let more_drives = self.more_domains(pool);
        if !tiers::is_plain(pool) {
            self.check_tier_drives(pool);
        } else if pool.domains_up < pool.min {
            let message = format!("Pool {name} takes no writes: it has {working} and needs {}.", pool.min);
            self.add(Severity::Critical, "pool_below_minimum", message, more_drives);
        } else if pool.domains_up < pool.copies {
            let message = format!("Pool {name} should keep {} copies but has only {working}.", pool.copies);
            self.add(Severity::Warning, "pool_short_of_drives", message, more_drives);
        } else if pool.copies == 1 && !pool.is_on_arrays() {
            let message = format!("Pool {name} keeps one copy, so a failed drive loses data.");
            let advice =
                "For data that matters, use two or more drives and a pool with `--protect copies:2`.";
            self.add(Severity::Notice, "pool_single_copy", message, advice);
        }

        let make_room = "Delete volumes, objects or snapshots, trim unused blocks (`fstrim` in the client), \
                         or add a drive with `varve drive add PATH`.";
        if pool.full {
            let message = format!("Pool {name} is full: writes fail, while reads, trims and deletes work.");
            self.add(Severity::Critical, "pool_full", message, make_room);
        } else if !tiers::is_short(pool)
            && pool.available_bytes < pool.nominal_bytes / 100 * NEARLY_FULL_PERCENT
        {
            let message = format!("Pool {name} is nearly full, with {} left.", bytes(pool.available_bytes));
            self.add(Severity::Warning, "pool_nearly_full", message, make_room);
        } else if !tiers::is_short(pool) {
            self.check_promises(pool);
        }
    }

    fn check_node(&mut self, report: &Report) {
        for stray in &report.strays {
            let message = format!(
                "{}{} is not in use: {}.",
                stray.path.display(),
                self.on_node(stray.node),
                stray.reason
            );
            let advice = "If it is a new drive, take it in with `varve drive add PATH` or \
                          `varve drive replace OLD_ID PATH`. Add `,wipe` to the path only if its contents may go.";
            self.add(Severity::Warning, "stray_path", message, advice);
        }
        if !report.scrub.running && report.scrub.unrepaired > 0 {
            let copies = count(report.scrub.unrepaired, "damaged copy");
            let message = format!("The last scrub left {copies} unrepaired.");
            let advice =
                "See that the pools have working drives and free space, then run `varve scrub --wait`.";
            self.add(Severity::Warning, "scrub_unrepaired", message, advice);
        }
        if report.io_engine != "io_uring" {
            let message =
                "io_uring is blocked here, so drives are served by a pool of threads, which is slower.";
            let advice = "Allow io_uring in the container's seccomp profile or in kernel.io_uring_disabled.";
            self.add(Severity::Notice, "no_io_uring", message, advice);
        }
        if !report.protected && self.problems.iter().all(|problem| problem.severity == Severity::Notice) {
            let message = "The node cannot yet vouch for every copy of its data.";
            let advice = "Run `varve status` again in a moment; if this stays, read the node's log.";
            self.add(Severity::Warning, "unprotected", message, advice);
        }
    }
}
