//! What the imports of trees and buckets share: finding what to fill, and telling how a pass goes.

use super::Flags;
use crate::client::Client;
use crate::commands::{dataset, exit_code};
use crate::error::{Context, Error, Result};
use crate::output::{self, Output, POLL_INTERVAL};
use crate::process;
use indicatif::ProgressBar;
use serde::Serialize;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};
use varve_admin::wire::Dataset;
use varve_admin::words::{bytes, count};
use varve_migrate::{Finding, Pass, Report, Terms, Trouble};
use varve_node::Kind;

/// It shows only on a terminal.
static SPINNER: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::new_spinner);

/// The share or bucket of that name. If there is none, `new` is posted to create it.
pub async fn find_or_create(
    client: &mut Client,
    (kind, name): (Kind, &str),
    flags: &Flags,
    new: &impl Serialize,
) -> Result<Dataset> {
    let found: Dataset = match client.get(&dataset::route(kind, name)).await {
        Err(error) if error.code == "not_found" => return client.post(&format!("/{kind}s"), new).await,
        found => found?,
    };
    for (what, asked, is) in
        [("pool", &flags.pool, &found.info.pool), ("tenant", &flags.tenant, &found.info.tenant)]
    {
        if let Some(asked) = asked.as_ref().filter(|asked| *asked != is) {
            return Err(Error::new(
                "conflict",
                format!("the {kind} {name} exists, and its {what} is {is}, not {asked}"),
            ));
        }
    }
    Ok(found)
}

fn tell(Finding { trouble, path, message }: &Finding) {
    let word = match trouble {
        Trouble::Failed => "failed",
        Trouble::Changing => "changing",
        Trouble::LeftOut => "left out",
    };
    SPINNER.suspend(|| output::note(&format!("{word}: {path}: {message}")));
}

/// Runs a pass on a thread of its own, and shows its progress.
pub async fn follow(
    flags: &Flags,
    work: impl FnOnce(Arc<Pass>) -> Result<Report> + Send + 'static,
) -> Result<Report> {
    process::abort_on_panic();
    let terms = Terms { verify: flags.verify, overwrite: flags.overwrite, bytes_per_second: flags.rate };
    let pass = Arc::new(Pass::new(terms, tell));
    let own = pass.clone();
    let mut running = tokio::task::spawn_blocking(|| work(own));
    loop {
        if let Ok(outcome) = tokio::time::timeout(POLL_INTERVAL, &mut running).await {
            SPINNER.finish_and_clear();
            return outcome.context("the import has failed")?;
        }
        let (examined, read_bytes) = pass.progress();
        SPINNER.set_message(format!("{examined} examined, {} read", bytes(read_bytes)));
    }
}

/// A file that is changing, or that has more than the copy can hold, fails only the last pass.
pub fn conclude(
    report: Report,
    (kind, name): (Kind, &str),
    flags: &Flags,
    output: Output,
) -> Result<ExitCode> {
    #[derive(Serialize)]
    struct Outcome<'a> {
        name: &'a str,
        kind: Kind,
        #[serde(flatten)]
        report: &'a Report,
    }
    let Report { examined, copied, removed, mended, failed, changing, left_out, .. } = report;
    let examined = count(examined, if kind == Kind::Share { "file" } else { "object" });
    let (read, written) = (bytes(report.read_bytes), bytes(report.written_bytes));
    let mut lines = vec![format!(
        "Examined {examined} for {kind} {name}: {copied} copied, {removed} removed; {read} read, {written} written."
    )];
    lines.extend(
        (mended > 0).then(|| format!("{mended} differed although nothing but the contents showed it.")),
    );
    lines.extend(
        (failed + changing + left_out > 0)
            .then(|| format!("Not complete: {failed} failed, {changing} changing, {left_out} left out.")),
    );
    lines.push(match (flags.verify, report.verified) {
        (true, true) => format!("Verified: {name} equals its source."),
        (true, false) => format!("Not verified: {name} may differ from its source."),
        (false, _) => {
            "Run it again to copy what changes. Once the source is still, end with --verify.".to_owned()
        }
    });
    output.show(&Outcome { name, kind, report: &report }, lines)?;
    Ok(exit_code(if flags.verify { report.verified } else { failed == 0 }))
}
