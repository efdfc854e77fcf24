//! `varve status`.

use super::{drive, exit_code, pool};
use crate::client::Client;
use crate::error::Result;
use crate::output::Output;
use std::process::ExitCode;
use varve_admin::health::Severity;
use varve_admin::wire::Status;
use varve_admin::words::{bytes, count, date};

pub async fn run(mut client: Client, output: Output) -> Result<ExitCode> {
    let status: Status = client.get("/status").await?;
    output.show(&status, describe(&status))?;
    Ok(exit_code(status.report.protected))
}

fn describe(status: &Status) -> Vec<String> {
    let report = &status.report;
    let mut lines = vec![status.health.summary.clone()];
    for problem in &status.health.problems {
        let severity = match problem.severity {
            Severity::Critical => "CRITICAL",
            Severity::Warning => "Warning",
            Severity::Notice => "Note",
        };
        let advice = format!("  What to do: {}", problem.advice);
        lines.extend([String::new(), format!("{severity}: {}", problem.message), advice]);
    }
    for table in [pool::table(&report.pools), drive::table(&report.drives)] {
        lines.push(String::new());
        lines.extend(table);
    }
    let (used, total) = (bytes(report.raw_used_bytes), bytes(report.raw_total_bytes));
    lines.extend([String::new(), format!("Raw space: {used} used of {total}."), scrub_line(status)]);
    lines
}

fn scrub_line(status: &Status) -> String {
    let scrub = &status.report.scrub;
    if scrub.running {
        return format!(
            "Scrub: running, {} of {} checked.",
            bytes(scrub.checked_bytes),
            bytes(scrub.total_bytes)
        );
    }
    let Some(seconds) = status.scrub_every_seconds else {
        return "Scrub: not scheduled; `varve scrub` runs one.".to_owned();
    };
    let every = [(86_400, "day"), (3600, "hour"), (60, "minute")]
        .into_iter()
        .find(|(unit_seconds, _)| seconds.is_multiple_of(*unit_seconds))
        .map_or_else(|| count(seconds, "second"), |(unit_seconds, unit)| count(seconds / unit_seconds, unit));
    format!("Scrub: every {every}, next at {}.", date(scrub.last_finished_unix.saturating_add(seconds)))
}
