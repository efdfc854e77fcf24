//! `varve peer`.

use crate::args;
use crate::client::{Client, segment};
use crate::error::{Context, Result};
use crate::output::{self, Output};
use std::io::Read;
use varve_admin::wire::{self, Paired, Pairing};
use varve_admin::words::date;

const MOST_INPUT_BYTES: u64 = 16 << 10;

#[derive(clap::Args)]
pub struct Side {
    /// What this cluster is to call the other
    #[arg(value_parser = args::name)]
    name: String,
    /// Where the other reaches an admin port of this one; give several [default: where the nodes listen]
    #[arg(long = "address", value_name = "HOST:PORT", value_delimiter = ',', value_parser = args::name)]
    addresses: Vec<String>,
}

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve peer invite paris\n  varve peer add oslo INVITATION")]
pub enum Command {
    /// Make an invitation, with which another cluster can pair with this one, once and within a day
    #[command(
        after_help = "Examples:\n  varve peer invite paris\n  varve peer invite paris --address oslo.example.org:9400"
    )]
    Invite(Side),
    /// Pair with the cluster that has made an invitation
    #[command(after_help = "Examples:\n  varve peer add oslo INVITATION\n  varve peer add oslo -")]
    Add {
        #[command(flatten)]
        side: Side,
        /// What `varve peer invite` has printed there, or - to read it from standard input
        invitation: String,
    },
    /// List the peers
    #[command(after_help = "Examples:\n  varve peer list")]
    List,
    /// Forget a peer, which can then send nothing more
    #[command(after_help = "Examples:\n  varve peer remove oslo")]
    Remove {
        #[arg(value_parser = args::name)]
        name: String,
        /// Go on although datasets are mirrored with it
        #[arg(long)]
        force: bool,
    },
}

fn route(name: &str) -> String {
    format!("/peers/{}", segment(name))
}

fn row(peer: &wire::Peer) -> [String; 3] {
    let state =
        peer.invited_until_unix.map_or("paired".to_owned(), |until| format!("invited until {}", date(until)));
    [peer.name.clone(), state, peer.addresses.join(" ")]
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Invite(Side { name, addresses }) => {
                let paired: Paired = client.put(&route(&name), &Pairing { secret: None, addresses }).await?;
                let command =
                    format!("  varve peer add NAME {}", paired.invitation.as_deref().unwrap_or_default());
                output.show(
                    &paired,
                    [format!("Within a day, run this on {name}, with its name for this cluster:"), command],
                )
            }
            Command::Add { side: Side { name, addresses }, mut invitation } => {
                if invitation == "-" {
                    invitation.clear();
                    std::io::stdin()
                        .take(MOST_INPUT_BYTES)
                        .read_to_string(&mut invitation)
                        .context("cannot read the invitation")?;
                    client.reconnect_if_stale().await?;
                }
                let paired: Paired =
                    client.put(&route(&name), &Pairing { secret: Some(invitation), addresses }).await?;
                output.show(
                    &paired,
                    [format!(
                        "Paired with {name}. Mirror a dataset with: varve mirror create DATASET {name}"
                    )],
                )
            }
            Command::List => {
                let list: wire::Peers = client.get("/peers").await?;
                output.show(
                    &list,
                    output::headed_table(["NAME", "STATE", "ADDRESSES"], list.peers.iter().map(row)),
                )
            }
            Command::Remove { name, force } => {
                let deleted: wire::Deleted =
                    client.delete(&format!("{}?force={force}", route(&name))).await?;
                output.show(&deleted, [format!("Removed peer {name}.")])
            }
        }
    }
}
