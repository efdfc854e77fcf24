//! `varve alert`.

use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::Output;
use std::process::ExitCode;
use varve_admin::wire::{Alerts, Deliveries, EditAlerts};

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  varve alert webhook add https://chat.example.com/hooks/storage\n  varve alert show"
)]
pub enum Command {
    /// Show where alerts go
    #[command(after_help = "Examples:\n  varve alert show")]
    Show,
    /// Post each problem, and its end, to a URL as JSON
    #[command(after_help = "Examples:\n  varve alert webhook add https://chat.example.com/hooks/storage")]
    Webhook {
        #[arg(value_parser = ["add", "remove"])]
        action: String,
        url: String,
    },
    /// Drain a drive as soon as SMART says that it is failing
    #[command(after_help = "Examples:\n  varve alert auto-drain on")]
    AutoDrain {
        #[arg(value_parser = ["on", "off"])]
        switch: String,
    },
    /// Send a test to every webhook; exit 1 if one does not take it
    #[command(after_help = "Examples:\n  varve alert test")]
    Test,
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<ExitCode> {
        let mut alerts: Alerts = client.get("/alerts").await?;
        let alerts = match self {
            Command::Show => alerts,
            Command::Webhook { action, url } => {
                if alerts.webhooks.extract_if(.., |known| *known == url).count() == 0 && action == "remove" {
                    return Err(Error::new("not_found", "there is no such webhook; see `varve alert show`"));
                }
                alerts.webhooks.extend((action == "add").then_some(url));
                client
                    .patch("/alerts", &EditAlerts { webhooks: Some(alerts.webhooks), auto_drain: None })
                    .await?
            }
            Command::AutoDrain { switch } => {
                client
                    .patch("/alerts", &EditAlerts { webhooks: None, auto_drain: Some(switch == "on") })
                    .await?
            }
            Command::Test if alerts.webhooks.is_empty() => {
                return Err(Error::new(
                    "not_found",
                    "there is no webhook; add one with `varve alert webhook add URL`",
                ));
            }
            Command::Test => {
                let sent: Deliveries = client.post("/alerts/test", &()).await?;
                let lines = sent
                    .deliveries
                    .iter()
                    .map(|one| format!("{}: {}", one.url, one.error.as_deref().unwrap_or("delivered")));
                output.show(&sent, lines)?;
                return Ok(super::exit_code(sent.deliveries.iter().all(|one| one.error.is_none())));
            }
        };
        let draining = format!(
            "Failing drives are {}drained automatically.",
            if alerts.auto_drain { "" } else { "not " }
        );
        let none = alerts.webhooks.is_empty().then(|| "Alerts go to no webhook.".to_owned());
        output.show(
            &alerts,
            alerts.webhooks.iter().map(|url| format!("Alerts go to {url}")).chain(none).chain([draining]),
        )?;
        Ok(ExitCode::SUCCESS)
    }
}
