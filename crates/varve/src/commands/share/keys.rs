//! `varve share key`.

use super::route;
use super::words::access;
use crate::args;
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use std::net::SocketAddr;
use varve_admin::wire;
use varve_admin::words::date;
use varve_node::ShareKeyInfo;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve share key create home laptop\n  varve share key list home")]
pub enum Command {
    /// Make a key that mounts only this share and those joined beneath it, and print its token
    #[command(after_help = "\
Examples:
  varve share key create home laptop
  varve share key create home backup --read-only --address 192.0.2.11")]
    Create {
        #[arg(value_parser = args::name)]
        share: String,
        /// Letters, digits, `.`, `_` and `-`
        #[arg(value_parser = args::name)]
        name: String,
        /// Let it only read
        #[arg(long)]
        read_only: bool,
        /// Where the token says that a node is. May be repeated [default: the nodes' own addresses]
        #[arg(long = "address", value_name = "IP[:PORT]", value_parser = args::share::mount_address)]
        addresses: Vec<SocketAddr>,
    },
    /// List a share's keys, without their tokens
    #[command(after_help = "Examples:\n  varve share key list home")]
    List {
        #[arg(value_parser = args::name)]
        share: String,
    },
    /// Delete a key
    #[command(after_help = "Examples:\n  varve share key revoke home laptop")]
    Revoke {
        #[arg(value_parser = args::name)]
        share: String,
        #[arg(value_parser = args::name)]
        name: String,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { share, name, read_only, addresses } => {
                let new = wire::NewShareKey { name, read_only, addresses };
                let key: wire::ShareKey = client.post(&(route(&share) + "/keys"), &new).await?;
                let mut lines = vec![
                    format!(
                        "Created {} key {} for share {share}. Its token is shown only now:",
                        access(read_only),
                        new.name
                    ),
                    key.token.clone(),
                    format!("Put it in a file, and run: varve mount {share} DIRECTORY --key-file FILE"),
                ];
                if key.addresses.iter().all(|address| address.ip().is_loopback()) {
                    lines.push(
                        "It works only on this machine; others need a node with --listen IP, or --address."
                            .into(),
                    );
                }
                output.show(&key, lines)
            }
            Command::List { share } => {
                let list: wire::ShareKeys = client.get(&(route(&share) + "/keys")).await?;
                let row = |key: &ShareKeyInfo| {
                    [key.name.clone(), access(key.read_only).into(), date(key.created_unix)]
                };
                output.show(
                    &list,
                    output::headed_table(["KEY", "ACCESS", "CREATED"], list.keys.iter().map(row)),
                )
            }
            Command::Revoke { share, name } => {
                let deleted: wire::Deleted =
                    client.delete(&format!("{}/keys/{}", route(&share), segment(&name))).await?;
                output.show(&deleted, [format!("Revoked key {name} of share {share}.")])
            }
        }
    }
}
