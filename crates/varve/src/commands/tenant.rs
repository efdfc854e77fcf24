//! `varve tenant`.

use super::dataset::or_none;
use crate::args;
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, Tenant};
use varve_admin::words::{bytes, date};
use varve_node::TenantInfo;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve tenant create acme\n  varve tenant list")]
pub enum Command {
    /// Create a tenant, which is an account to S3 and Swift
    #[command(
        after_help = "Examples:\n  varve tenant create acme\n  varve tenant create acme --email ops@acme.example"
    )]
    Create {
        /// Letters, digits, `.`, `_` and `-`
        #[arg(value_parser = args::name)]
        name: String,
        /// The address by which S3 grants may name it
        #[arg(long, value_name = "ADDRESS")]
        email: Option<String>,
    },
    /// List tenants
    #[command(after_help = "Examples:\n  varve tenant list")]
    List,
    /// Show a tenant, with its keys, volumes, shares and buckets
    #[command(after_help = "Examples:\n  varve tenant show acme")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Delete a tenant that has no volumes, shares or buckets, and revoke its keys
    #[command(after_help = "Examples:\n  varve tenant delete acme")]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, email } => {
                let tenant: Tenant = client.post("/tenants", &wire::NewTenant { name, email }).await?;
                let name = &tenant.info.name;
                let advice = format!("Give it a key with: varve key create NAME --tenant {name}");
                output.show(&tenant, [format!("Created tenant {name}."), advice])
            }
            Command::List => {
                let list: wire::Tenants = client.get("/tenants").await?;
                output.show(
                    &list,
                    output::headed_table(["TENANT", "KEYS", "EMAIL"], list.tenants.iter().map(row)),
                )
            }
            Command::Show { name } => {
                let tenant: Tenant = client.get(&route(&name)).await?;
                output.show(&tenant, details(&tenant))
            }
            Command::Delete { name } => {
                let deleted: wire::Deleted = client.delete(&route(&name)).await?;
                output.show(&deleted, [format!("Deleted tenant {name} and its keys.")])
            }
        }
    }
}

pub fn route(name: &str) -> String {
    format!("/tenants/{}", segment(name))
}

/// The route of a listing, for one tenant or for all.
pub fn listing(route: &str, tenant: Option<String>) -> String {
    tenant.map_or(route.to_owned(), |tenant| format!("{route}?tenant={}", segment(&tenant)))
}

fn row(tenant: &TenantInfo) -> [String; 3] {
    [tenant.name.clone(), tenant.keys.len().to_string(), tenant.email.clone().unwrap_or("-".to_owned())]
}

fn details(Tenant { info, volumes, shares, buckets, stored_bytes }: &Tenant) -> Vec<String> {
    let mut fields = vec![("Tenant", info.name.clone())];
    fields.extend(info.email.clone().map(|email| ("E-mail", email)));
    fields.extend(info.created_unix.map(|created| ("Created", date(created))));
    fields.extend([
        ("Keys", or_none(&info.keys)),
        ("Volumes", or_none(volumes)),
        ("Shares", or_none(shares)),
        ("Buckets", or_none(buckets)),
        ("Stored", bytes(*stored_bytes)),
    ]);
    output::fields(fields)
}
