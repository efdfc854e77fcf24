//! `varve upgrade`.

use crate::client::Client;
use crate::error::Result;
use crate::output::{self, Output};
use varve_node::{NodeRelease, Upgrade};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve upgrade status\n  varve upgrade finish")]
pub enum Command {
    /// Show each node's release, and the format that the cluster uses
    #[command(after_help = "Examples:\n  varve upgrade status")]
    Status,
    /// Switch on the newest format that every node knows. After that no node can go back
    #[command(after_help = "Examples:\n  varve upgrade finish")]
    Finish,
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let upgrade: Upgrade = match self {
            Command::Status => client.get("/upgrade").await?,
            Command::Finish => client.post("/upgrade/finish", &()).await?,
        };
        let row = |node: &NodeRelease| {
            let version = node.version.clone().unwrap_or("older, or down".to_owned());
            [
                node.name.clone(),
                version,
                node.newest_format.map_or("-".to_owned(), |format| format.to_string()),
            ]
        };
        let mut lines =
            output::headed_table(["NODE", "RELEASE", "NEWEST FORMAT"], upgrade.nodes.iter().map(row));
        lines.push(format!("The cluster uses format {}.", upgrade.format));
        if upgrade.can_finish {
            lines.push(
                "`varve upgrade finish` switches the newer one on. Until then a node can go back.".to_owned(),
            );
        }
        output.show(&upgrade, lines)
    }
}
