//! `varve token` and `varve audit`.

use crate::args;
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use varve_admin::wire;
use varve_admin::words::{date, list};
use varve_node::{AuditEntry, Role, TokenInfo};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve token create ops --role read-only\n  varve token list")]
pub enum Command {
    /// Create a token for the admin API and for these commands
    #[command(after_help = "\
Examples:
  varve token create alice --role cluster-admin
  varve token create acme-ops --role tenant-admin --tenant acme
  varve token create monitor --role read-only")]
    Create {
        #[arg(value_parser = args::name)]
        name: String,
        #[arg(
            long,
            value_name = "cluster-admin|tenant-admin|read-only",
            value_parser = args::choice::<Role>("cluster-admin, tenant-admin or read-only")
        )]
        role: Role,
        /// It then reaches only this tenant's datasets and keys
        #[arg(long, value_parser = args::name)]
        tenant: Option<String>,
    },
    /// List tokens
    #[command(after_help = "Examples:\n  varve token list")]
    List,
    /// Revoke a token
    #[command(after_help = "Examples:\n  varve token revoke alice")]
    Revoke {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

fn or_dash(text: Option<&String>) -> String {
    text.cloned().unwrap_or("-".to_owned())
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, role, tenant } => {
                let issued: wire::IssuedToken =
                    client.post("/tokens", &wire::NewToken { name, role, tenant }).await?;
                let lines = [
                    format!(
                        "Created the {} token {}. It is shown only now. Use it with:",
                        role.word(),
                        issued.info.name
                    ),
                    format!("  export VARVE_API={} VARVE_TOKEN={}", client.address(), issued.token),
                ];
                output.show(&issued, lines)
            }
            Command::List => {
                let list: wire::Tokens = client.get("/tokens").await?;
                let row = |token: &TokenInfo| {
                    [
                        token.name.clone(),
                        token.role.word().to_owned(),
                        or_dash(token.tenant.as_ref()),
                        date(token.created_unix),
                    ]
                };
                output.show(
                    &list,
                    output::headed_table(["TOKEN", "ROLE", "TENANT", "CREATED"], list.tokens.iter().map(row)),
                )
            }
            Command::Revoke { name } => {
                let deleted: wire::Deleted = client.delete(&format!("/tokens/{}", segment(&name))).await?;
                output.show(&deleted, [format!("Revoked token {name}.")])
            }
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  varve audit\n  varve audit --tenant acme --since 7d --limit 1000")]
pub struct Audit {
    #[arg(long, value_parser = args::name)]
    tenant: Option<String>,
    /// Only what is newer than this, such as 12h or 7d
    #[arg(long, value_name = "INTERVAL", value_parser = args::interval)]
    since: Option<Duration>,
    /// Only the newest so many, up to 5000
    #[arg(long, value_name = "N", default_value = "100", value_parser = args::positive)]
    limit: usize,
}

impl Audit {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let since_unix_ms = self.since.map_or(0, |since| now.saturating_sub(since).as_millis());
        let whose = self.tenant.map(|tenant| format!("&tenant={}", segment(&tenant))).unwrap_or_default();
        let audit: wire::Audit =
            client.get(&format!("/audit?limit={}&since_unix_ms={since_unix_ms}{whose}", self.limit)).await?;
        let row = |entry: &AuditEntry| {
            let who = entry.token.clone().unwrap_or(format!("({})", entry.node));
            let request =
                format!("{} {} {}", entry.method, entry.path.trim_start_matches(wire::PREFIX), entry.request);
            let status = or_dash(entry.status.map(|status| status.to_string()).as_ref());
            [
                date(entry.unix_ms / 1000),
                who,
                entry.peer.clone(),
                or_dash(entry.tenant.as_ref()),
                status,
                request,
            ]
        };
        let lines = output::headed_table(
            ["TIME", "TOKEN", "FROM", "TENANT", "STATUS", "REQUEST"],
            audit.entries.iter().map(row),
        );
        let gap = (!audit.missing_nodes.is_empty())
            .then(|| format!("This lacks the log of {}.", list(&audit.missing_nodes)));
        output.show_and_warn(&audit, lines, gap.into_iter().collect())
    }
}
