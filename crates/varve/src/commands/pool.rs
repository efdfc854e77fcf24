//! `varve pool`.

use crate::args::{self, Parsed};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::health::protection;
use varve_admin::wire;
use varve_admin::words::{bytes, count};
use varve_node::{FailureDomain, PoolReport};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve pool create pairs --protect copies:2\n  varve pool list")]
pub enum Command {
    /// Create a pool over the drives of all nodes
    #[command(after_help = "\
Examples:
  varve pool create pairs --protect copies:2
  varve pool create strict --protect copies:3 --min 3
  varve pool create wide --protect copies:3 --failure-domain rack")]
    Create {
        #[arg(value_parser = args::name)]
        name: String,
        /// How many copies to keep: copies:1 to copies:5
        #[arg(long, value_name = "copies:N")]
        protect: String,
        /// Stop writes when fewer copies than this can be made [default: one fewer than all, at least 1]
        #[arg(long, value_name = "COPIES")]
        min: Option<u32>,
        /// What no two copies may share [default: drive, and host once there are hosts enough]
        #[arg(long, value_name = "drive|host|rack", value_parser = failure_domain)]
        failure_domain: Option<FailureDomain>,
    },
    /// List pools
    #[command(after_help = "Examples:\n  varve pool list\n  varve pool list --json")]
    List,
    /// Show a pool's protection and space
    #[command(after_help = "Examples:\n  varve pool show default")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Delete a pool that has no volumes
    #[command(after_help = "Examples:\n  varve pool delete pairs")]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, protect, min, failure_domain } => {
                let new = wire::NewPool { name, protect, min, failure_domain };
                let pool: PoolReport = client.post("/pools", &new).await?;
                let lines = [
                    format!("Created pool {}, which {}.", pool.name, protection(&pool)),
                    format!("Put a volume in it with: varve volume create NAME SIZE --pool {}", pool.name),
                ];
                output.show(&pool, lines)
            }
            Command::List => {
                let list: wire::Pools = client.get("/pools").await?;
                output.show(&list, table(&list.pools))
            }
            Command::Show { name } => {
                let pool: PoolReport = client.get(&format!("/pools/{}", segment(&name))).await?;
                output.show(&pool, details(&pool))
            }
            Command::Delete { name } => {
                let deleted: wire::Deleted = client.delete(&format!("/pools/{}", segment(&name))).await?;
                output.show(&deleted, [format!("Deleted pool {name}.")])
            }
        }
    }
}

fn failure_domain(text: &str) -> Parsed<FailureDomain> {
    serde_json::from_value(text.to_ascii_lowercase().into())
        .map_err(|_| "write drive, host or rack".to_owned())
}

pub fn table(pools: &[PoolReport]) -> Vec<String> {
    let row = |pool: &PoolReport| {
        [
            pool.name.clone(),
            pool.protect.clone(),
            count(pool.failures_survived, format!("{} failure", pool.failure_domain)),
            bytes(pool.stored_bytes),
            if pool.full { "full".to_owned() } else { bytes(pool.available_bytes) },
        ]
    };
    output::headed_table(["POOL", "PROTECT", "SURVIVES", "STORED", "AVAILABLE"], pools.iter().map(row))
}

fn details(pool: &PoolReport) -> Vec<String> {
    let working = count(pool.min, format!("working {}", pool.failure_domain));
    let fields = [
        ("Pool", pool.name.clone()),
        ("Protection", protection(pool)),
        ("Writes need", format!("{working}, of {} now", pool.domains_up)),
        ("Nominal size", bytes(pool.nominal_bytes)),
        ("Stored", bytes(pool.stored_bytes)),
        ("Available", bytes(pool.available_bytes) + if pool.full { " (full)" } else { "" }),
        ("Short of copies", bytes(pool.degraded_bytes)),
        ("Waiting to move", bytes(pool.misplaced_bytes)),
        ("Unreachable", bytes(pool.unreachable_bytes)),
    ];
    output::table(fields.map(|(label, value)| [label.to_owned(), value]))
}
