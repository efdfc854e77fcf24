//! `varve volume`.

use super::waiting;
use crate::args::{self, size::SizeWords};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, Volume};
use varve_admin::words::{bytes, date};
use varve_node::Flash;

const FLASH_WORDS: &str = "auto, always or never";

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve volume create db 100G\n  varve volume list")]
pub enum Command {
    /// Create a thin volume, which takes space only as it is written
    #[command(
        after_help = "Examples:\n  varve volume create db 100G\n  varve volume create scratch 1.5 TB --pool pairs"
    )]
    Create {
        /// Letters, digits, `.`, `_` and `-`
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        size: SizeWords,
        /// The pool that holds it [default: default]
        #[arg(long)]
        pool: Option<String>,
        /// Who owns it [default: default]
        #[arg(long)]
        tenant: Option<String>,
        /// In a hybrid pool: pin it to the flash, or keep it off [default: auto]
        #[arg(long, value_name = "auto|always|never", value_parser = args::choice::<Flash>(FLASH_WORDS))]
        flash: Option<Flash>,
    },
    /// Pin a volume to the flash of a hybrid pool, or keep it off, while it is in use
    #[command(
        after_help = "Examples:\n  varve volume set db --flash always\n  varve volume set backups --flash never"
    )]
    Set {
        #[arg(value_parser = args::name)]
        name: String,
        /// With `auto`, the flash takes its small writes and its hot blocks
        #[arg(long, value_name = "auto|always|never", value_parser = args::choice::<Flash>(FLASH_WORDS))]
        flash: Flash,
    },
    /// List volumes
    #[command(after_help = "Examples:\n  varve volume list\n  varve volume list --json")]
    List,
    /// Show a volume, and how to connect to it
    #[command(after_help = "Examples:\n  varve volume show db")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Raise a volume's size to SIZE; clients see it when they next connect
    #[command(after_help = "Examples:\n  varve volume grow db 200G")]
    Grow {
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        size: SizeWords,
    },
    /// Rename a volume
    #[command(after_help = "Examples:\n  varve volume rename db db-old")]
    Rename {
        #[arg(value_parser = args::name)]
        name: String,
        #[arg(value_parser = args::name)]
        new_name: String,
    },
    /// Move a volume to another node or pool while it is in use
    #[command(
        group = clap::ArgGroup::new("to").required(true),
        after_help = "Examples:\n  varve volume move db --node node2\n  varve volume move db --pool pairs"
    )]
    Move {
        #[arg(value_parser = args::name)]
        name: String,
        /// The node to own it, and the volumes that share its store. No data is copied
        #[arg(long, group = "to", value_parser = args::name)]
        node: Option<String>,
        /// The pool whose protection it is to have
        #[arg(long, group = "to", value_parser = args::name)]
        pool: Option<String>,
    },
    /// Delete a volume and its data; its clones live on
    #[command(
        after_help = "Examples:\n  varve volume delete scratch\n  varve volume delete db --with-snapshots"
    )]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
        /// Delete its snapshots too
        #[arg(long)]
        with_snapshots: bool,
        /// Go on although clients are attached; they get errors
        #[arg(long)]
        force: bool,
    },
    /// Show or change the list of clients that may connect, which starts as loopback only
    #[command(after_help = "\
Examples:
  varve volume allow db
  varve volume allow db --add 192.0.2.7
  varve volume allow db --remove 192.0.2.7
  varve volume allow db 127.0.0.1 192.0.2.0/24
  varve volume allow db --none")]
    Allow {
        #[arg(value_parser = args::name)]
        name: String,
        /// Addresses, or networks such as 192.0.2.0/24
        #[arg(value_name = "NETWORK", value_delimiter = ',')]
        networks: Vec<String>,
        /// Add to the list instead of replacing it
        #[arg(long, requires = "networks")]
        add: bool,
        /// Take these off the list
        #[arg(long, requires = "networks", conflicts_with = "add")]
        remove: bool,
        /// Let nobody connect, not even through the Unix socket
        #[arg(long, conflicts_with = "networks")]
        none: bool,
    },
}

impl Command {
    /// Parses what clap leaves as words, so that a slip shows whether or not a node runs.
    pub fn check(&self) -> Result<()> {
        match self {
            Command::Create { size, .. } | Command::Grow { size, .. } => size.bytes().map(drop),
            _ => Ok(()),
        }
    }

    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, size, pool, tenant, flash } => {
                let new = wire::NewVolume { name, size_bytes: size.bytes()?, pool, tenant, flash };
                let volume: Volume = client.post("/volumes", &new).await?;
                let (name, size, pool) =
                    (&volume.info.name, bytes(volume.info.size_bytes), &volume.info.pool);
                let news = format!("Created volume {name}, {size}, in pool {pool}.");
                output.show(&volume, introduce(news, &volume))
            }
            Command::List => {
                let list: wire::Volumes = client.get("/volumes").await?;
                let head = ["VOLUME", "POOL", "SIZE", "STORED", "SNAPSHOTS", "URI"];
                output.show(&list, output::headed_table(head, list.volumes.iter().map(row)))
            }
            Command::Show { name } => {
                let volume: Volume = client.get(&route(&name)).await?;
                output.show(&volume, details(&volume))
            }
            Command::Grow { name, size } => {
                let to = wire::Grow { size_bytes: size.bytes()? };
                let volume: Volume = client.post(&(route(&name) + "/grow"), &to).await?;
                let size = bytes(volume.info.size_bytes);
                output.show(
                    &volume,
                    [format!("Volume {name} is now {size}. Clients see that when they reconnect.")],
                )
            }
            Command::Rename { name, new_name } => {
                let to = wire::NewName { name: new_name };
                let volume: Volume = client.post(&(route(&name) + "/rename"), &to).await?;
                output.show(
                    &volume,
                    how_to_connect(format!("Renamed volume {name} to {}.", to.name), &volume.uris),
                )
            }
            Command::Delete { name, with_snapshots, force } => {
                let route = format!("{}?with_snapshots={with_snapshots}&force={force}", route(&name));
                let deleted: wire::Deleted = client.delete(&route).await?;
                output.show(&deleted, [format!("Deleted volume {name}.")])
            }
            Command::Move { name, node, pool } => {
                let (route, to) = (route(&name) + "/move", wire::Move { node, pool });
                let progress = progress_of(&name);
                let watcher = client.another().await?;
                let volume: Volume =
                    waiting::with_bar("Moving", watcher, "/moves", progress, client.post(&route, &to))
                        .await?;
                let place = match to.node {
                    Some(node) => format!("owned by node {}", volume.info.node.as_ref().unwrap_or(&node)),
                    None => format!("in pool {}", volume.info.pool),
                };
                output.show(&volume, [format!("Volume {name} is now {place}.")])
            }
            Command::Set { name, flash } => {
                let (route, to, watcher) =
                    (route(&name) + "/flash", wire::SetFlash { flash }, client.another().await?);
                let volume: Volume = waiting::with_bar(
                    "Moving",
                    watcher,
                    "/moves",
                    progress_of(&name),
                    client.put(&route, &to),
                )
                .await?;
                output.show(
                    &volume,
                    [format!("Volume {name} now has --flash {flash}. Its data follows while it is in use.")],
                )
            }
            Command::Allow { name, networks, add, remove, none } => {
                let allow: Vec<_> = networks.iter().map(|network| network.trim().to_owned()).collect();
                let list = route(&name) + "/allow";
                let volume: Volume = if add {
                    client.patch(&list, &wire::EditAllow { add: allow, remove: Vec::new() }).await?
                } else if remove {
                    client.patch(&list, &wire::EditAllow { add: Vec::new(), remove: allow }).await?
                } else if none || !allow.is_empty() {
                    client.put(&list, &wire::Allow { allow }).await?
                } else {
                    client.get(&route(&name)).await?
                };
                output.show(&volume, [format!("Volume {name} allows: {}", or_none(&volume.info.allow))])
            }
        }
    }
}

fn progress_of(volume: &str) -> impl Fn(wire::Moves) -> Option<(u64, u64)> {
    move |list| {
        list.moves
            .into_iter()
            .find(|work| work.volume == volume)
            .map(|work| (work.done_bytes, work.total_bytes))
    }
}

fn route(name: &str) -> String {
    format!("/volumes/{}", segment(name))
}

/// `news`, then the URIs.
pub fn how_to_connect(news: String, uris: &[String]) -> Vec<String> {
    let mut lines = vec![news];
    lines.extend(uris.iter().map(|uri| format!("Connect to {uri}")));
    if uris.is_empty() {
        lines.push("NBD is off; to connect, restart the node with --nbd-port or --nbd-socket.".to_owned());
    }
    lines
}

/// `news` of a new volume, then how clients reach it.
pub fn introduce(news: String, volume: &Volume) -> Vec<String> {
    let mut lines = how_to_connect(news, &volume.uris);
    let name = &volume.info.name;
    lines.push(format!("Admit clients beyond loopback with: varve volume allow {name} --add NETWORK"));
    lines
}

fn or_none(items: &[String]) -> String {
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

fn row(Volume { info, uris }: &Volume) -> [String; 6] {
    let (name, pool) = (info.name.clone(), info.pool.clone());
    if !info.online {
        return [name, pool, "-".into(), "-".into(), "-".into(), "offline".into()];
    }
    let uri = uris.first().cloned().unwrap_or_default();
    [name, pool, bytes(info.size_bytes), bytes(info.stored_bytes), info.snapshots.len().to_string(), uri]
}

fn details(Volume { info, uris }: &Volume) -> Vec<String> {
    let mut fields = vec![("Volume", info.name.clone()), ("Pool", info.pool.clone())];
    if info.online {
        let snapshots: Vec<_> = info.snapshots.iter().map(|snapshot| snapshot.name.clone()).collect();
        fields.extend([
            ("Size", format!("{} ({} bytes)", bytes(info.size_bytes), info.size_bytes)),
            ("Stored", bytes(info.stored_bytes)),
            ("Created", date(info.created_unix)),
            ("Snapshots", or_none(&snapshots)),
            ("Allows", or_none(&info.allow)),
        ]);
        fields.extend((info.flash != Flash::Auto).then(|| ("Uses flash", info.flash.to_string())));
        fields.extend(info.node.clone().map(|node| ("Owned by", node)));
        fields.extend(info.origin.clone().map(|origin| ("Cloned from", origin)));
        fields.extend(uris.iter().map(|uri| ("Connect to", uri.clone())));
    } else {
        fields.push(("State", "offline; `varve status` says why".to_owned()));
    }
    output::table(fields.into_iter().map(|(label, value)| [label.to_owned(), value]))
}
