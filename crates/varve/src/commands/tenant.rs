//! `varve tenant`.

use super::dataset::or_none;
use super::secret;
use crate::args::rate::{self, RateFlags, or_zero};
use crate::args::{self, Optional, or_word};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, Tenant};
use varve_admin::words::{bytes, date};
use varve_node::{Compression, TenantInfo};

#[derive(clap::Args)]
pub struct Settings {
    /// The address by which S3 grants may name it
    #[arg(long, value_name = "ADDRESS")]
    email: Option<String>,
    /// The most that its datasets and snapshots may hold, before compression and deduplication
    #[arg(long, value_name = "SIZE|off", value_parser = or_word("off", rate::limit))]
    quota: Option<Optional<u64>>,
    /// Space that other tenants cannot take from it
    #[arg(long, value_name = "SIZE|off", value_parser = or_word("off", rate::limit))]
    reserve: Option<Optional<u64>>,
    /// lz4 is quicker, and zstd saves more
    #[arg(long, value_name = "lz4|zstd|off", value_parser = args::choice::<Compression>("lz4, zstd or off"))]
    compress: Option<Compression>,
    /// Keep equal 4 KiB blocks once
    #[arg(long)]
    dedupe: bool,
    #[arg(long, conflicts_with = "dedupe")]
    no_dedupe: bool,
    /// Encrypt all of its data and names on the drives
    #[arg(long)]
    encrypt: bool,
    /// Write its data in the clear, old data too
    #[arg(long, conflicts_with = "encrypt")]
    no_encrypt: bool,
    #[command(flatten)]
    rate: RateFlags,
}

impl Settings {
    fn request(self, name: Option<String>) -> wire::TenantSettings {
        wire::TenantSettings {
            name,
            email: self.email,
            quota_bytes: or_zero(self.quota),
            reserved_bytes: or_zero(self.reserve),
            compression: self.compress,
            dedupe: (self.dedupe || self.no_dedupe).then_some(self.dedupe),
            encrypt: (self.encrypt || self.no_encrypt).then_some(self.encrypt),
            rate: self.rate.change(),
        }
    }
}

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve tenant create acme\n  varve tenant list")]
pub enum Command {
    /// Create a tenant, which is also an account to S3 and Swift
    #[command(after_help = "\
Examples:
  varve tenant create acme
  varve tenant create acme --quota 10T --compress zstd --dedupe --encrypt --iops 20000 --bandwidth 500M")]
    Create {
        /// Letters, digits, `.`, `_` and `-`
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List tenants
    #[command(after_help = "Examples:\n  varve tenant list")]
    List,
    /// Show a tenant, with its settings, keys, volumes, shares and buckets
    #[command(after_help = "Examples:\n  varve tenant show acme")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Change a tenant's settings; its old data is brought into line in the background
    #[command(
        after_help = "Examples:\n  varve tenant set acme --quota 20T --iops off\n  varve tenant set default --compress lz4"
    )]
    Set {
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Encrypt a tenant's new data with a new key; old data is not rewritten
    #[command(after_help = "Examples:\n  varve tenant rotate-key acme")]
    RotateKey {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Delete a tenant that has no volumes, shares or buckets, with its keys and tokens
    #[command(after_help = "Examples:\n  varve tenant delete acme")]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

/// What has to be backed up, if the tenant has just been encrypted.
async fn warning(client: &mut Client, request: &wire::TenantSettings) -> Result<Vec<String>> {
    Ok(if request.encrypt == Some(true) {
        vec![secret::back_up(&client.get("/secret").await?)]
    } else {
        vec![]
    })
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, settings } => {
                let request = settings.request(Some(name.clone()));
                let tenant: Tenant = client.post("/tenants", &request).await?;
                let advice = format!("Give it a key with: varve key create NAME --tenant {name}");
                let lines = vec![format!("Created tenant {name}."), advice];
                output.show_and_warn(&tenant, lines, warning(&mut client, &request).await?)
            }
            Command::List => {
                let list: wire::Tenants = client.get("/tenants").await?;
                let head = ["TENANT", "KEYS", "QUOTA", "KEPT", "EMAIL"];
                output.show(&list, output::headed_table(head, list.tenants.iter().map(row)))
            }
            Command::Show { name } => {
                let tenant: Tenant = client.get(&route(&name)).await?;
                output.show(&tenant, details(&tenant))
            }
            Command::Set { name, settings } => {
                let request = settings.request(None);
                let tenant: Tenant = client.patch(&route(&name), &request).await?;
                output.show_and_warn(&tenant, details(&tenant), warning(&mut client, &request).await?)
            }
            Command::RotateKey { name } => {
                let tenant: Tenant = client.post(&(route(&name) + "/rotate-key"), &()).await?;
                output.show(
                    &tenant,
                    [format!("New data of {name} is encrypted with its key {}.", tenant.info.key_version)],
                )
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

fn keeping(tenant: &TenantInfo) -> String {
    let compressed = (tenant.compression != Compression::Off).then(|| tenant.compression.word());
    let words = [compressed, tenant.dedupe.then_some("deduplicated"), tenant.encrypt.then_some("encrypted")];
    Some(words.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .filter(|words| !words.is_empty())
        .unwrap_or("plain".to_owned())
}

fn row(tenant: &TenantInfo) -> [String; 5] {
    let [quota, email] =
        [tenant.quota_bytes.map(bytes), tenant.email.clone()].map(|cell| cell.unwrap_or("-".to_owned()));
    [tenant.name.clone(), tenant.keys.len().to_string(), quota, keeping(tenant), email]
}

fn details(
    Tenant { info, volumes, shares, buckets, stored_bytes, converting_bytes }: &Tenant,
) -> Vec<String> {
    let mut fields = vec![("Tenant", info.name.clone())];
    fields.extend(info.email.clone().map(|email| ("E-mail", email)));
    fields.extend(info.created_unix.map(|created| ("Created", date(created))));
    fields.extend([
        ("Keys", or_none(&info.keys)),
        ("Volumes", or_none(volumes)),
        ("Shares", or_none(shares)),
        ("Buckets", or_none(buckets)),
        ("Stored", bytes(*stored_bytes)),
        ("Kept", keeping(info)),
    ]);
    fields.extend((*converting_bytes > 0).then(|| ("Yet to be rewritten", bytes(*converting_bytes))));
    let used = info.used_bytes.map(|used| format!(", of which {} is used", bytes(used))).unwrap_or_default();
    fields.extend(info.quota_bytes.map(|quota| ("Quota", bytes(quota) + &used)));
    fields.extend(info.reserved_bytes.map(|reserved| ("Reserved", bytes(reserved))));
    fields.extend(rate::describe(info.rate).map(|rate| ("Limited to", rate)));
    output::fields(fields)
}
