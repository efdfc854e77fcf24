//! `varve volume`.

use super::dataset::{self, or_none, progress_of};
use super::{export, lio, tenant, waiting};
use crate::args::{self, size::SizeWords};
use crate::client::Client;
use crate::error::Result;
use crate::output::{self, Output};
use serde::de::DeserializeOwned;
use varve_admin::wire::{self, Dataset};
use varve_admin::words::bytes;
use varve_node::{Flash, Kind};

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
    List {
        /// Only this tenant's
        #[arg(long, value_parser = args::name)]
        tenant: Option<String>,
    },
    /// Show a volume, and how to connect to it
    #[command(after_help = "Examples:\n  varve volume show db")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Raise a volume's size to SIZE; NBD clients see it when they next connect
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
        /// The node to own it, and the datasets that share its store. No data is copied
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
        #[command(flatten)]
        list: AllowList,
    },
    /// Export a volume over iSCSI or NVMe/TCP, change an export, or show how to log in
    #[command(after_help = "\
Examples:
  varve volume export db --iscsi
  varve volume export db --iscsi --initiator iqn.2004-10.com.example:web1
  varve volume export db --iscsi --chap-user web1 --chap-secret-file secret.txt
  varve volume export db --nvme --sector-size 4096
  varve volume export db")]
    Export(export::Export),
    /// End an export, and its sessions
    #[command(
        mut_group("protocol", |group| group.required(true)),
        after_help = "Examples:\n  varve volume unexport db --iscsi"
    )]
    Unexport {
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        over: export::Over,
    },
    /// Show what initiators have reserved
    #[command(
        after_help = "Examples:\n  varve volume reservations db\n  varve volume reservations db --clear"
    )]
    Reservations {
        #[arg(value_parser = args::name)]
        name: String,
        /// End them all, which lets hosts that were fenced write again
        #[arg(long)]
        clear: bool,
    },
    /// Print a configuration with which Linux's target, LIO, serves an attached volume over Fibre Channel
    #[command(after_help = "\
Examples:
  varve volume lio db --wwpn 21:00:00:24:ff:00:00:01 --initiator 21:00:00:24:ff:00:00:02")]
    Lio(lio::Lio),
}

#[derive(clap::Args)]
pub struct AllowList {
    /// Addresses, or networks such as 192.0.2.0/24
    #[arg(value_name = "NETWORK", value_delimiter = ',')]
    networks: Vec<String>,
    /// Add to the list instead of replacing it
    #[arg(long, requires = "networks")]
    add: bool,
    /// Take these off the list
    #[arg(long, requires = "networks", conflicts_with = "add")]
    remove: bool,
    /// Let nobody connect, not even through NBD's Unix socket
    #[arg(long, conflicts_with = "networks")]
    none: bool,
}

impl AllowList {
    /// Returns the dataset at `route`.
    pub async fn send<T: DeserializeOwned>(self, mut client: Client, route: &str) -> Result<T> {
        let allow: Vec<_> = self.networks.iter().map(|network| network.trim().to_owned()).collect();
        let list = format!("{route}/allow");
        if self.add {
            client.patch(&list, &wire::EditAllow { add: allow, remove: Vec::new() }).await
        } else if self.remove {
            client.patch(&list, &wire::EditAllow { add: Vec::new(), remove: allow }).await
        } else if self.none || !allow.is_empty() {
            client.put(&list, &wire::Allow { allow }).await
        } else {
            client.get(route).await
        }
    }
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
                let volume: Dataset = client.post("/volumes", &new).await?;
                let (name, size, pool) =
                    (&volume.info.name, bytes(volume.info.size_bytes), &volume.info.pool);
                let news = format!("Created volume {name}, {size}, in pool {pool}.");
                output.show(&volume, introduce(news, &volume))
            }
            Command::List { tenant } => {
                let list: wire::Volumes = client.get(&tenant::listing("/volumes", tenant)).await?;
                let head = ["VOLUME", "POOL", "SIZE", "STORED", "SNAPSHOTS", "URI"];
                output.show(&list, output::headed_table(head, list.volumes.iter().map(row)))
            }
            Command::Show { name } => dataset::show(client, output, Kind::Volume, &name).await,
            Command::Grow { name, size } => {
                let to = wire::Grow { size_bytes: size.bytes()? };
                let volume: Dataset = client.post(&(route(&name) + "/grow"), &to).await?;
                let size = bytes(volume.info.size_bytes);
                output.show(
                    &volume,
                    [format!("Volume {name} is now {size}. NBD clients see that when they reconnect.")],
                )
            }
            Command::Rename { name, new_name } => {
                let to = wire::NewName { name: new_name };
                let volume: Dataset = client.post(&(route(&name) + "/rename"), &to).await?;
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
                dataset::relocate(client, output, Kind::Volume, &name, wire::Move { node, pool }).await
            }
            Command::Set { name, flash } => {
                let (route, to, watcher) =
                    (route(&name) + "/flash", wire::SetFlash { flash }, client.another().await?);
                let volume: Dataset = waiting::with_bar(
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
            Command::Export(export) => export.run(client, output).await,
            Command::Unexport { name, over } => export::unexport(client, output, &name, over).await,
            Command::Reservations { name, clear } => export::reservations(client, output, &name, clear).await,
            Command::Lio(lio) => lio.run(client, output).await,
            Command::Allow { name, list } => {
                let volume: Dataset = list.send(client, &route(&name)).await?;
                output.show(&volume, [format!("Volume {name} allows: {}", or_none(&volume.info.allow))])
            }
        }
    }
}

fn route(name: &str) -> String {
    dataset::route(Kind::Volume, name)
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
pub fn introduce(news: String, volume: &Dataset) -> Vec<String> {
    let mut lines = how_to_connect(news, &volume.uris);
    let name = &volume.info.name;
    lines.push(format!("Admit clients beyond loopback with: varve volume allow {name} --add NETWORK"));
    lines
}

fn row(Dataset { info, uris }: &Dataset) -> [String; 6] {
    let (name, pool) = (info.name.clone(), info.pool.clone());
    if !info.online {
        return [name, pool, "-".into(), "-".into(), "-".into(), "offline".into()];
    }
    let uri = uris.first().cloned().unwrap_or_default();
    [name, pool, bytes(info.size_bytes), bytes(info.stored_bytes), info.snapshots.len().to_string(), uri]
}
