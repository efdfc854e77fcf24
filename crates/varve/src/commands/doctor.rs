//! `varve doctor`.

use crate::client::Client;
use crate::directory::Directory;
use crate::error::{Context, Result};
use crate::output::{self, Output};
use crate::settings::Settings;
use serde_json::{Value, json};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use varve_admin::wire::{Finding, Findings};
use varve_admin::words::count;

/// None of these answers holds a secret.
const BUNDLED: [&str; 9] = [
    "status",
    "upgrade",
    "forecasts",
    "events?limit=2000",
    "history?span=live",
    "history?span=day",
    "volumes",
    "shares",
    "buckets",
];

#[derive(clap::Args)]
#[command(after_help = "\
It exits 1 if any check fails. Without a running node it checks this machine alone.

Examples:
  varve doctor
  varve doctor --bundle support.json")]
pub struct Doctor {
    /// List the checks that pass too
    #[arg(long)]
    all: bool,
    /// Also write a new file for whoever helps you. It has names and addresses, but no secrets and no data
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

async fn bundle(
    path: &Path,
    directory: &Directory,
    client: Option<Client>,
    findings: &Findings,
) -> Result<()> {
    let mut settings = directory.read::<Settings>().ok().flatten();
    // A command may have a credential in it.
    settings
        .iter_mut()
        .for_each(|settings| (settings.secret_command, settings.admin.smartctl) = (None, None));
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut whole = json!({"version": env!("CARGO_PKG_VERSION"), "kernel": kernel, "doctor": findings, "settings": settings});
    if let Some(mut client) = client {
        for route in BUNDLED {
            whole[route] = client
                .get::<Value>(&format!("/{route}"))
                .await
                .unwrap_or_else(|error| json!({"error": error.message}));
        }
    }
    let written = std::fs::File::create_new(path).and_then(|mut file| writeln!(file, "{whole:#}"));
    written.context(format_args!("cannot write {}", path.display()))
}

fn lines(found: &Finding) -> Vec<String> {
    let place = found.node.as_ref().map(|node| format!("{node}: ")).unwrap_or_default();
    let first =
        format!("{} {}: {place}{}", if found.passed { "ok  " } else { "FAIL" }, found.check, found.message);
    [first].into_iter().chain(found.fix.iter().map(|fix| format!("     {fix}"))).collect()
}

impl Doctor {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<ExitCode> {
        let (client, all) = match Client::connect(directory).await {
            Ok(mut client) => {
                let all = client.get_slowly("/doctor").await?;
                (Some(client), all)
            }
            Err(error) => {
                let (check, fix) =
                    ("node".to_owned(), Some("varve up  # or: systemctl start varve".to_owned()));
                let absent = Finding { node: None, check, passed: false, message: error.message, fix };
                (None, Findings { findings: [varve_admin::examine_host(), vec![absent]].concat() })
            }
        };
        if let Some(path) = &self.bundle {
            bundle(path, directory, client, &all).await?;
            output::note(&format!("Wrote {}.", path.display()));
        }
        let failed = all.findings.iter().filter(|found| !found.passed).count();
        let summary =
            format!("{} passed, and {failed} failed.", count((all.findings.len() - failed) as u64, "check"));
        output.show(
            &all,
            all.findings.iter().filter(|found| self.all || !found.passed).flat_map(lines).chain([summary]),
        )?;
        Ok(super::exit_code(failed == 0))
    }
}
