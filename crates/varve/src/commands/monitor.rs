//! `varve top`, `events` and `forecast`.

use crate::client::Client;
use crate::error::Result;
use crate::output::{self, Output};
use std::io::IsTerminal;
use std::time::Duration;
use varve_admin::wire::{self, EventState, Load};
use varve_admin::words::{bytes, date};

const REFRESH: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  varve top\n  varve top --once --json")]
pub struct Top {
    /// Print once, as it does whenever the output is not a terminal
    #[arg(long)]
    once: bool,
}

fn row(name: &str, tenant: &str, load: &Load) -> [String; 9] {
    let [reads, writes, others] =
        [load.read_iops, load.write_iops, load.other_iops].map(|rate| format!("{rate:.0}"));
    let [read, written] =
        [load.read_bytes_per_second, load.write_bytes_per_second].map(|rate| bytes(rate as u64) + "/s");
    let [mean, tail] = [load.latency_us, load.p99_us]
        .map(|us| us.map_or("-".to_owned(), |us| format!("{:.2} ms", us / 1e3)));
    [name.to_owned(), tenant.to_owned(), reads, writes, others, read, written, mean, tail]
}

impl Top {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let repeats = !self.once && !output.json && std::io::stdout().is_terminal();
        loop {
            let top: wire::Busiest = client.get("/top").await?;
            let rows = top.datasets.iter().map(|busy| row(&busy.name, &busy.tenant, &busy.load));
            let head =
                ["DATASET", "TENANT", "READS/S", "WRITES/S", "OTHER/S", "READ", "WRITTEN", "LATENCY", "P99"];
            if repeats {
                print!("\x1b[H\x1b[2J");
            }
            output.show(
                &top,
                output::headed_table(head, [row("(all)", "", &top.total)].into_iter().chain(rows)),
            )?;
            if !repeats {
                return Ok(());
            }
            tokio::time::sleep(REFRESH).await;
        }
    }
}

pub async fn events(mut client: Client, output: Output, limit: usize) -> Result<()> {
    let list: wire::Events = client.get(&format!("/events?limit={limit}")).await?;
    let row = |event: &wire::Event| {
        let what = if event.state == EventState::Cleared {
            "over".to_owned()
        } else {
            format!("{:?}", event.severity).to_lowercase()
        };
        [date(event.unix), what, event.message.clone()]
    };
    output.show(&list, output::headed_table(["TIME", "STATE", "PROBLEM"], list.events.iter().rev().map(row)))
}

pub async fn forecast(mut client: Client, output: Output) -> Result<()> {
    let list: wire::Forecasts = client.get("/forecasts").await?;
    let line = |found: &wire::Forecast| format!("{:3.0}% used. {}", 100.0 * found.used, found.message);
    let none = list
        .forecasts
        .is_empty()
        .then(|| "The node has only just started; ask again in a moment.".to_owned());
    output.show(&list, list.forecasts.iter().map(line).chain(none))
}
