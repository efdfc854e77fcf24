//! `varve node`.

use super::waiting;
use crate::args;
use crate::client::{Client, segment};
use crate::directory::{Directory, Waiting};
use crate::error::{Error, Result};
use crate::forming::join_tokens;
use crate::output::{self, Output};
use std::time::Duration;
use varve_admin::health::voters_line;
use varve_admin::wire;
use varve_admin::words::{bytes, date, interval};
use varve_node::{NodeReport, QuorumReport, Report};

const DEFAULT_TOKEN_LIFE: Duration = Duration::from_secs(3600);

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve node token\n  varve node list\n  varve node remove node4")]
pub enum Command {
    /// Make a token with which another machine joins the cluster
    #[command(after_help = "Examples:\n  varve node token\n  varve node token --valid-for 10m --json")]
    Token {
        /// Such as 10m or 2d, and at most 365d [default: 1h]
        #[arg(long, value_name = "INTERVAL", value_parser = args::interval)]
        valid_for: Option<Duration>,
    },
    /// List the nodes as this one sees them, with or without a quorum
    #[command(after_help = "Examples:\n  varve node list\n  varve node list --json")]
    List,
    /// Move a node's work and data to the others; once it is empty it leaves the cluster
    #[command(after_help = "Examples:\n  varve node drain node4 --wait\n  varve node drain 4 --cancel")]
    Drain {
        /// Its name or its id
        #[arg(value_parser = args::name)]
        node: String,
        /// Wait until it has left
        #[arg(long)]
        wait: bool,
        /// Stop draining, and keep it in use
        #[arg(long, conflicts_with = "wait")]
        cancel: bool,
    },
    /// Drain a node, running or dead, and wait until it has left
    #[command(after_help = "Examples:\n  varve node remove node4")]
    Remove {
        /// Its name or its id
        #[arg(value_parser = args::name)]
        node: String,
    },
    /// Hand a node's work to the others so that it can be stopped, and do not rebuild its data
    #[command(after_help = "\
It is refused if stopping the node would endanger data or the quorum.

Examples:
  varve node maintenance node2
  varve node maintenance node2 --off")]
    Maintenance {
        /// Its name or its id
        #[arg(value_parser = args::name)]
        node: String,
        /// Return it to service
        #[arg(long)]
        off: bool,
    },
    /// Show or set how long a node may be down before its data is rebuilt elsewhere
    #[command(after_help = "Examples:\n  varve node grace\n  varve node grace 10m")]
    Grace {
        /// Such as 30s or 10m
        #[arg(value_name = "INTERVAL", value_parser = args::interval)]
        time: Option<Duration>,
    },
}

fn show_token(made: &wire::JoinToken, output: Output) -> Result<()> {
    // On stderr, so that `--join "$(varve node token)"` works.
    if !output.json {
        let until = date(made.expires_unix);
        output::note(&format!(
            "Keep this token secret. Until {until}, a machine can join with: \
                         varve up --listen ITS_IP --join TOKEN"
        ));
    }
    output.show(made, [made.token.clone()])
}

impl Command {
    /// A node that waits has no admin API yet, and a recovery may be waiting for nodes that need a token.
    pub async fn run_in(self, directory: &Directory, output: Output) -> Result<()> {
        match self {
            Command::Token { valid_for }
                if directory.is_locked()? && directory.read::<Waiting>()?.is_some() =>
            {
                show_token(&join_tokens(directory)(valid_for.unwrap_or(DEFAULT_TOKEN_LIFE))?, output)
            }
            command => command.run(Client::connect(directory).await?, output).await,
        }
    }

    async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Token { valid_for } => {
                let new = wire::NewJoinToken { valid_seconds: valid_for.map(|time| time.as_secs()) };
                let made: wire::JoinToken = client.post("/join-tokens", &new).await?;
                show_token(&made, output)
            }
            Command::List => {
                let list: wire::Nodes = client.get("/nodes").await?;
                let mut lines = table(&list.nodes, list.quorum.as_ref());
                lines.extend(list.quorum.iter().flat_map(|quorum| [String::new(), voters_line(quorum)]));
                lines.extend(list.state_trouble.as_ref().map(|trouble| {
                    format!("This list may be stale: {trouble}. `varve status` says what to do.")
                }));
                output.show(&list, lines)
            }
            Command::Drain { node, cancel: true, .. } => {
                let drain: wire::NodeDrain = client.delete(&route(&node, "drain")).await?;
                output.show(&drain, [format!("Node {node} stays in use.")])
            }
            Command::Drain { node, wait, .. } => drain(client, &node, wait, output).await,
            Command::Remove { node } => drain(client, &node, true, output).await,
            Command::Maintenance { node, off: false } => {
                let begun: wire::Maintenance = client.put(&route(&node, "maintenance"), &()).await?;
                let lines = [
                    format!("Node {node} has handed over its work. Move its clients, and it can be stopped."),
                    format!("Return it to service with: varve node maintenance {node} --off"),
                ];
                output.show(&begun, lines)
            }
            Command::Maintenance { node, off: true } => {
                let ended: wire::Maintenance = client.delete(&route(&node, "maintenance")).await?;
                output.show(&ended, [format!("Node {node} is out of maintenance.")])
            }
            Command::Grace { time } => {
                let grace = match time {
                    Some(time) => {
                        client.put("/grace", &wire::Grace { grace_seconds: time.as_secs() }).await?
                    }
                    None => wire::Grace {
                        grace_seconds: client.get::<wire::Nodes>("/nodes").await?.grace_seconds,
                    },
                };
                let time = interval(grace.grace_seconds);
                output.show(
                    &grace,
                    [format!("A node's data is rebuilt elsewhere once it has been down for {time}.")],
                )
            }
        }
    }
}

fn route(node: &str, rest: &str) -> String {
    format!("/nodes/{}/{rest}", segment(node))
}

pub fn table(nodes: &[NodeReport], quorum: Option<&QuorumReport>) -> Vec<String> {
    let words = |words: &[(bool, &str)]| {
        words.iter().filter(|(holds, _)| *holds).map(|(_, word)| *word).collect::<Vec<_>>().join(", ")
    };
    let row = |node: &NodeReport| {
        let voter = quorum.and_then(|quorum| quorum.voters.iter().find(|voter| voter.node == Some(node.id)));
        let state = [
            (node.up, "up"),
            (!node.up, "down"),
            (node.maintenance, "maintenance"),
            (node.draining, "draining"),
        ];
        let roles = [
            (node.controller, "controller"),
            (voter.is_some_and(|voter| voter.up), "voter"),
            (voter.is_some_and(|voter| !voter.up), "silent voter"),
        ];
        let cells = [
            node.id.to_string(),
            node.name.clone(),
            words(&state),
            words(&roles),
            node.rack.clone().unwrap_or_default(),
            node.stores.to_string(),
            bytes(node.held_bytes),
            node.client_address.clone(),
            node.address.clone(),
        ];
        cells.map(|cell| if cell.is_empty() { "-".to_owned() } else { cell })
    };
    let head = ["NODE", "NAME", "STATE", "ROLES", "RACK", "STORES", "HOLDS", "CLIENTS", "CLUSTER"];
    output::headed_table(head, nodes.iter().map(row))
}

async fn drain(mut client: Client, name: &str, wait: bool, output: Output) -> Result<()> {
    let nodes = client.get::<wire::Nodes>("/nodes").await?.nodes;
    let node =
        nodes.iter().find(|node| node.name == name || name.parse() == Ok(node.id)).ok_or_else(|| {
            Error::new("not_found", format!("there is no node {name:?}; `varve node list` names them"))
        })?;
    let name = &node.name;
    let started: wire::NodeDrain = waiting::start_drain(&mut client, &route(name, "drain")).await?;
    if !wait {
        return output.show(
            &started,
            [format!("Draining node {name}. It leaves `varve node list` once it is empty.")],
        );
    }
    let look = |report: &Report| {
        let now = report.nodes.iter().find(|other| other.id == node.id)?;
        Some((now.held_bytes, now.draining))
    };
    waiting::drained(&mut client, &format!("node {name}"), node.held_bytes, look).await?;
    output
        .show(&wire::NodeDrain { draining: false, ..started }, [format!("Node {name} has left the cluster.")])
}
