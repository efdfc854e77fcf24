//! `varve status`.

use super::{drive, exit_code, mirror, node, pool};
use crate::client::Client;
use crate::error::Result;
use crate::output::Output;
use std::process::ExitCode;
use std::time::Duration;
use varve_admin::health::{Severity, voters_line};
use varve_admin::wire::{Repair, Status};
use varve_admin::words::{bytes, date, interval, roughly};

/// How long a repair is watched for an estimate, if the node has not been asked about it lately.
const WATCH_TIME: Duration = Duration::from_secs(2);

pub async fn run(mut client: Client, output: Output) -> Result<ExitCode> {
    let mut status: Status = client.get("/status").await?;
    let unwatched = status.repair.as_ref().is_some_and(|repair| repair.watched_seconds == 0);
    if unwatched && !output.json && status.report.state_trouble.is_none() {
        tokio::time::sleep(WATCH_TIME).await;
        status = client.get("/status").await?;
    }
    output.show(&status, describe(&status))?;
    Ok(exit_code(status.sound))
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
    let nodes = report.quorum.as_ref().map(|quorum| node::table(&report.nodes, Some(quorum)));
    let names = report.nodes.iter().map(|node| (node.id, node.name.clone())).collect();
    let mirrors = (!status.mirrors.is_empty()).then(|| mirror::table(&status.mirrors));
    for table in nodes
        .into_iter()
        .chain([pool::table(&report.pools), drive::table(&report.drives, &names)])
        .chain(mirrors)
    {
        lines.push(String::new());
        lines.extend(table);
    }
    let (used, total) = (bytes(report.raw_used_bytes), bytes(report.raw_total_bytes));
    lines.extend([String::new(), format!("Raw space: {used} used of {total}."), scrub_line(status)]);
    lines.extend(status.repair.as_ref().map(repair_line));
    lines.extend(report.quorum.as_ref().map(voters_line));
    lines
}

fn repair_line(repair: &Repair) -> String {
    let pace = match repair.bytes_per_second.zip(repair.seconds_left) {
        Some((rate, seconds)) => format!(" at {}/s, about {} left", bytes(rate), roughly(seconds)),
        None => "; no estimate yet".to_owned(),
    };
    format!("Repair and rebalancing: {} to go{pace}.", bytes(repair.remaining_bytes))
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
    let (every, next) = (interval(seconds), date(scrub.last_finished_unix.saturating_add(seconds)));
    format!("Scrub: every {every}, next at {next}.")
}
