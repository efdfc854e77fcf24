//! `varve secret`.

use super::dataset::or_none;
use crate::client::Client;
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire;
use varve_node::SecretInfo;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve secret show\n  varve secret rotate")]
pub enum Command {
    /// Say where this node gets the secret, and whether it has the one that is needed
    #[command(after_help = "Examples:\n  varve secret show")]
    Show,
    /// Wrap all tenants' keys with a new secret; no data is rewritten
    #[command(after_help = "\
If Varve has made the secret, it makes the new one too. Otherwise first put a new line above the old one, on every node.

Examples:
  varve secret rotate
  varve secret rotate --destroy-old")]
    Rotate {
        /// Remove the old secrets from every node's file, so that deleted tenants' keys are beyond recovery
        #[arg(long)]
        destroy_old: bool,
    },
}

pub fn back_up(secret: &SecretInfo) -> String {
    let what = if secret.is_own {
        format!("the file {}", secret.source)
    } else {
        format!("the secret in {}", secret.source)
    };
    format!(
        "Back up {what} now, and keep it apart from the drives. Without it, encrypted data is lost for good."
    )
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Show => {
                let secret: SecretInfo = client.get("/secret").await?;
                let mut fields = vec![
                    ("Source", secret.source.clone()),
                    ("Needed", or_none(&secret.needed)),
                    ("Present", or_none(&secret.present)),
                ];
                fields.extend(secret.trouble.clone().map(|trouble| ("Trouble", trouble)));
                let mut lines = output::fields(fields);
                lines.extend(
                    (!secret.needed.is_empty() && secret.trouble.is_none()).then(|| back_up(&secret)),
                );
                output.show(&secret, lines)
            }
            Command::Rotate { destroy_old } => {
                let secret: SecretInfo =
                    client.post("/secret/rotate", &wire::RotateSecret { destroy_old }).await?;
                let news = format!(
                    "The tenants' keys are now wrapped by the secret {}.",
                    secret.present.first().map_or("", String::as_str)
                );
                output.show_and_warn(&secret, vec![news], vec![back_up(&secret)])
            }
        }
    }
}
