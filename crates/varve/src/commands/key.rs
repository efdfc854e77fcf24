//! `varve key`.

use super::bucket::PORT_IS_OFF;
use super::tenant;
use crate::args;
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use std::time::Duration;
use varve_admin::wire::{self, Key};
use varve_admin::words::date;
use varve_node::{DEFAULT_TENANT, KeyInfo};

#[derive(clap::Args)]
pub struct KeyName {
    /// Letters, digits, `.`, `_` and `-`. Each tenant has its own names
    #[arg(value_parser = args::name)]
    name: String,
    /// Whose key it is
    #[arg(long, default_value = DEFAULT_TENANT, value_parser = args::name)]
    tenant: String,
}

impl KeyName {
    fn route(&self) -> String {
        format!("{}/keys/{}", tenant::route(&self.tenant), segment(&self.name))
    }
}

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve key create app\n  varve key rotate app --grace 1h")]
pub enum Command {
    /// Create a key for S3 and Swift; its secret is shown only now
    #[command(after_help = "\
Examples:
  varve key create app
  varve key create reports --tenant acme --bucket logs --bucket bills --read-only")]
    Create {
        #[command(flatten)]
        key: KeyName,
        /// Let it reach only this bucket, and others given likewise [default: all]
        #[arg(long = "bucket", value_name = "BUCKET", value_parser = args::name)]
        buckets: Vec<String>,
        /// Let it change nothing
        #[arg(long)]
        read_only: bool,
    },
    /// List keys
    #[command(after_help = "Examples:\n  varve key list\n  varve key list --tenant acme")]
    List {
        /// Only this tenant's
        #[arg(long, value_parser = args::name)]
        tenant: Option<String>,
    },
    /// Show a key, without its secret
    #[command(after_help = "Examples:\n  varve key show app")]
    Show(KeyName),
    /// Narrow or widen what a key may do
    #[command(
        group = clap::ArgGroup::new("change").required(true).multiple(true),
        after_help = "\
Examples:
  varve key set app --bucket photos --read-only
  varve key set app --all-buckets --read-write"
    )]
    Set {
        #[command(flatten)]
        key: KeyName,
        /// Let it reach only this bucket, and others given likewise, in place of those it has
        #[arg(long = "bucket", value_name = "BUCKET", group = "change", value_parser = args::name)]
        buckets: Vec<String>,
        /// Let it reach all that its tenant may
        #[arg(long, group = "change", conflicts_with = "buckets")]
        all_buckets: bool,
        /// Let it change nothing
        #[arg(long, group = "change")]
        read_only: bool,
        /// Let it make changes
        #[arg(long, group = "change", conflicts_with = "read_only")]
        read_write: bool,
    },
    /// Give a key a new secret; its access key stays
    #[command(after_help = "Examples:\n  varve key rotate app\n  varve key rotate app --grace 1h")]
    Rotate {
        #[command(flatten)]
        key: KeyName,
        /// Let the old secret work on for this long, up to 30d [default: not at all]
        #[arg(long, value_name = "TIME", value_parser = args::interval)]
        grace: Option<Duration>,
    },
    /// Delete a key; its tenant's buckets stay
    #[command(after_help = "Examples:\n  varve key revoke app")]
    Revoke(KeyName),
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { key: KeyName { name, tenant }, buckets, read_only } => {
                let new = wire::NewKey { name, buckets: Some(buckets), read_only: Some(read_only) };
                let key: Key = client.post(&(tenant::route(&tenant) + "/keys"), &new).await?;
                output.show(&key, introduce(format!("Created key {} of tenant {tenant}.", new.name), &key))
            }
            Command::List { tenant } => {
                let list: wire::Keys = client.get(&tenant::listing("/keys", tenant)).await?;
                output.show(
                    &list,
                    output::headed_table(["KEY", "TENANT", "ACCESS KEY", "MAY"], list.keys.iter().map(row)),
                )
            }
            Command::Show(name) => {
                let key: Key = client.get(&name.route()).await?;
                output.show(&key, details(&key))
            }
            Command::Set { key, buckets, all_buckets, read_only, read_write } => {
                let edit = wire::EditKey {
                    buckets: (all_buckets || !buckets.is_empty()).then_some(buckets),
                    read_only: (read_only || read_write).then_some(read_only),
                };
                let key: Key = client.patch(&key.route(), &edit).await?;
                output.show(&key, [format!("Key {} may now {}.", key.info.name, rights(&key.info))])
            }
            Command::Rotate { key, grace } => {
                let how = wire::Rotate { grace_seconds: grace.unwrap_or_default().as_secs() };
                let key: Key = client.post(&(key.route() + "/rotate"), &how).await?;
                let old = key.info.old_secret_until_unix;
                let old =
                    old.map_or("no longer works".to_owned(), |until| format!("works until {}", date(until)));
                output.show(
                    &key,
                    introduce(format!("Rotated key {}. The old secret {old}.", key.info.name), &key),
                )
            }
            Command::Revoke(key) => {
                let deleted: wire::Deleted = client.delete(&key.route()).await?;
                output.show(&deleted, [format!("Revoked key {} of tenant {}.", key.name, key.tenant)])
            }
        }
    }
}

fn rights(key: &KeyInfo) -> String {
    let buckets = if key.buckets.is_empty() { "all buckets".to_owned() } else { key.buckets.join(", ") };
    format!("{} {buckets}", if key.read_only { "read" } else { "read and write" })
}

/// `news` of a secret, then how clients connect with it.
fn introduce(news: String, key: &Key) -> Vec<String> {
    let Key { info, s3_region, swift_user, .. } = key;
    let secret = key.secret_key.as_deref().unwrap_or_default();
    let mut lines = vec![news, format!("It may {}. Its secret is not shown again.", rights(info))];
    lines.extend(["", "For S3:"].map(str::to_owned));
    lines.extend(key.s3_endpoint.iter().map(|url| format!("  export AWS_ENDPOINT_URL={url}")));
    lines.extend([
        format!("  export AWS_DEFAULT_REGION={s3_region}"),
        format!("  export AWS_ACCESS_KEY_ID={}", info.access_key),
        format!("  export AWS_SECRET_ACCESS_KEY={secret}"),
        "For Swift:".to_owned(),
    ]);
    lines.extend(key.swift_auth_url.iter().map(|url| format!("  export ST_AUTH={url}")));
    lines.extend([format!("  export ST_USER={swift_user}"), format!("  export ST_KEY={secret}")]);
    lines.extend(key.s3_endpoint.is_none().then(|| PORT_IS_OFF.to_owned()));
    lines
}

fn row(Key { info, .. }: &Key) -> [String; 4] {
    [info.name.clone(), info.tenant.clone(), info.access_key.clone(), rights(info)]
}

fn details(Key { info, s3_endpoint, swift_auth_url, swift_user, .. }: &Key) -> Vec<String> {
    let mut fields = vec![
        ("Key", info.name.clone()),
        ("Tenant", info.tenant.clone()),
        ("May", rights(info)),
        ("Created", date(info.created_unix)),
        ("Access key", info.access_key.clone()),
        ("Swift user", swift_user.clone()),
    ];
    fields.extend(
        info.old_secret_until_unix.map(|until| ("Old secret", format!("works until {}", date(until)))),
    );
    fields.extend(s3_endpoint.clone().map(|url| ("S3 at", url)));
    fields.extend(swift_auth_url.clone().map(|url| ("Swift at", url)));
    output::fields(fields)
}
