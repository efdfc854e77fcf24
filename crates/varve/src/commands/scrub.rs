//! `varve scrub`.

use super::exit_code;
use crate::client::Client;
use crate::error::Result;
use crate::output::{Bar, Output, POLL_INTERVAL};
use std::process::ExitCode;
use varve_admin::wire::ScrubStarted;
use varve_admin::words::{bytes, count};
use varve_node::ScrubReport;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  varve scrub\n  varve scrub --wait")]
pub struct Scrub {
    /// Wait for the end; exit 0 only if everything was checked and all damage repaired
    #[arg(long)]
    wait: bool,
}

impl Scrub {
    pub async fn run(self, mut client: Client, output: Output) -> Result<ExitCode> {
        let started: ScrubStarted = client.post("/scrub", &()).await?;
        if !self.wait {
            output
                .show(&started, ["Started a scrub. `varve status` shows how far it has come.".to_owned()])?;
            return Ok(ExitCode::SUCCESS);
        }
        let scrub = wait(&mut client, started.run).await?;
        let (amount, damaged) = (bytes(scrub.checked_bytes), count(scrub.damaged, "damaged copy"));
        let mut lines = vec![format!("Checked {amount} and found {damaged}.")];
        let failures = [
            (scrub.unrepaired, "Copies that could not be repaired"),
            (scrub.lost_blocks, "Blocks damaged on every copy"),
            (scrub.skipped_stores, "Groups of volumes that are offline, and were not checked"),
        ];
        lines.extend(
            failures
                .iter()
                .filter(|(number, _)| *number > 0)
                .map(|(number, what)| format!("{what}: {number}.")),
        );
        let sound = failures.iter().all(|(number, _)| *number == 0);
        if !sound {
            lines.push("`varve status` says what to do.".to_owned());
        } else if scrub.damaged > 0 {
            lines.push("All damage was repaired.".to_owned());
        }
        output.show(&scrub, lines)?;
        Ok(exit_code(sound))
    }
}

/// The node reports only its latest scrub. If another has followed ours, that one gives the verdict.
async fn wait(client: &mut Client, run: u64) -> Result<ScrubReport> {
    let bar = Bar::new("Scrubbing");
    loop {
        let scrub: ScrubReport = client.get("/scrub").await?;
        if scrub.run >= run && !scrub.running {
            return Ok(scrub);
        }
        bar.set(scrub.checked_bytes, scrub.total_bytes);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
