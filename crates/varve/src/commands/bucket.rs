//! `varve bucket`.

use super::{dataset, tenant};
use crate::args;
use crate::client::Client;
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, Dataset};
use varve_node::{DEFAULT_TENANT, Kind};

pub const PORT_IS_OFF: &str = "S3 and Swift are off; to connect, restart the node with --s3-port 9000.";

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve bucket create photos\n  varve bucket list")]
pub enum Command {
    /// Create a bucket, which S3 and Swift both serve
    #[command(
        after_help = "Examples:\n  varve bucket create photos\n  varve bucket create logs --pool pairs --tenant acme"
    )]
    Create {
        /// 3 to 63 lower-case letters, digits, `.` and `-`
        #[arg(value_parser = args::name)]
        name: String,
        /// The pool that holds it [default: default]
        #[arg(long)]
        pool: Option<String>,
        /// Who owns it [default: default]
        #[arg(long)]
        tenant: Option<String>,
    },
    /// List buckets
    #[command(after_help = "Examples:\n  varve bucket list\n  varve bucket list --tenant acme")]
    List {
        /// Only this tenant's
        #[arg(long, value_parser = args::name)]
        tenant: Option<String>,
    },
    /// Show a bucket, and how to connect to it
    #[command(after_help = "Examples:\n  varve bucket show photos")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Move a bucket to another node or pool while it is in use
    #[command(
        group = clap::ArgGroup::new("to").required(true),
        after_help = "Examples:\n  varve bucket move photos --node node2\n  varve bucket move photos --pool pairs"
    )]
    Move {
        #[arg(value_parser = args::name)]
        name: String,
        /// The node to own it, and the datasets that share its store. No data is copied
        #[arg(long, group = "to", value_parser = args::name)]
        node: Option<String>,
        /// The pool whose protection it is to have
        #[arg(long, group = "to", value_parser = args::name)]
        pool: Option<String>,
    },
    /// Delete an empty bucket; its clones live on
    #[command(
        after_help = "Examples:\n  varve bucket delete scratch\n  varve bucket delete logs --force --with-snapshots"
    )]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
        /// Delete its snapshots too
        #[arg(long)]
        with_snapshots: bool,
        /// Delete its objects too, even those that are locked
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, pool, tenant } => {
                let bucket: Dataset =
                    client.post("/buckets", &wire::NewBucket { name, pool, tenant }).await?;
                let news = format!("Created bucket {} in pool {}.", bucket.info.name, bucket.info.pool);
                output.show(&bucket, introduce(news, &bucket))
            }
            Command::List { tenant } => {
                let list: wire::Buckets = client.get(&tenant::listing("/buckets", tenant)).await?;
                let head = ["BUCKET", "TENANT", "POOL", "OBJECTS", "SIZE", "SNAPSHOTS", "URI"];
                output.show(&list, output::headed_table(head, list.buckets.iter().map(dataset::counted_row)))
            }
            Command::Show { name } => dataset::show(client, output, Kind::Bucket, &name).await,
            Command::Move { name, node, pool } => {
                dataset::relocate(client, output, Kind::Bucket, &name, wire::Move { node, pool }).await
            }
            Command::Delete { name, with_snapshots, force } => {
                let route = format!(
                    "{}?with_snapshots={with_snapshots}&force={force}",
                    dataset::route(Kind::Bucket, &name)
                );
                let deleted: wire::Deleted = client.delete(&route).await?;
                output.show(&deleted, [format!("Deleted bucket {name}.")])
            }
        }
    }
}

/// `news` of a new bucket, then how clients reach it.
pub fn introduce(news: String, Dataset { info, uris }: &Dataset) -> Vec<String> {
    let way = uris.first().map_or(PORT_IS_OFF.to_owned(), |uri| format!("Connect to {uri}"));
    let whose =
        if info.tenant == DEFAULT_TENANT { String::new() } else { format!(" --tenant {}", info.tenant) };
    vec![news, way, format!("Make a key for it with: varve key create NAME{whose}")]
}
