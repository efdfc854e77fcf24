//! `varve snapshot` and `varve clone`.

use super::volume::{how_to_connect, introduce};
use crate::args::{self, SnapshotName};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, Snapshot, Volume};
use varve_admin::words::{bytes, date};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve snapshot create db@monday\n  varve snapshot rollback db@monday")]
pub enum Command {
    /// Keep a volume's contents as they are now, read-only
    #[command(after_help = "Examples:\n  varve snapshot create db@monday")]
    Create {
        #[arg(value_name = "DATASET@SNAP", value_parser = args::snapshot_name)]
        name: SnapshotName,
    },
    /// List the snapshots of one volume, or of all
    #[command(after_help = "Examples:\n  varve snapshot list\n  varve snapshot list db")]
    List {
        #[arg(value_parser = args::name)]
        dataset: Option<String>,
    },
    /// Delete a snapshot; its clones live on
    #[command(after_help = "Examples:\n  varve snapshot delete db@monday")]
    Delete {
        #[arg(value_name = "DATASET@SNAP", value_parser = args::snapshot_name)]
        name: SnapshotName,
    },
    /// Return a volume to a snapshot's contents and size, dropping what was written since; later snapshots are kept
    #[command(after_help = "Examples:\n  varve snapshot rollback db@monday")]
    Rollback {
        #[arg(value_name = "DATASET@SNAP", value_parser = args::snapshot_name)]
        name: SnapshotName,
        /// Go on although clients are attached; they get errors
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name } => {
                let new = wire::NewName { name: name.snapshot.clone() };
                let snapshot: Snapshot =
                    client.post(&dataset_route(&name.dataset, "snapshots"), &new).await?;
                output.show(
                    &snapshot,
                    how_to_connect(format!("Created snapshot {name}, read-only."), &snapshot.uris),
                )
            }
            Command::List { dataset } => {
                let route = dataset.map_or("/snapshots".to_owned(), |name| dataset_route(&name, "snapshots"));
                let list: wire::Snapshots = client.get(&route).await?;
                let head = ["SNAPSHOT", "SIZE", "CREATED", "URI"];
                output.show(&list, output::headed_table(head, list.snapshots.iter().map(row)))
            }
            Command::Delete { name } => {
                let deleted: wire::Deleted = client.delete(&snapshot_route(&name)).await?;
                output.show(&deleted, [format!("Deleted snapshot {name}.")])
            }
            Command::Rollback { name: SnapshotName { dataset, snapshot }, force } => {
                let to = wire::Rollback { snapshot, force };
                let volume: Volume = client.post(&dataset_route(&dataset, "rollback"), &to).await?;
                let (snapshot, size) = (to.snapshot, bytes(volume.info.size_bytes));
                output.show(
                    &volume,
                    [format!("Rolled volume {dataset} back to {snapshot}, and to its size of {size}.")],
                )
            }
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  varve clone db@monday db-test")]
pub struct NewClone {
    #[arg(value_name = "DATASET@SNAP", value_parser = args::snapshot_name)]
    origin: SnapshotName,
    /// The new volume's name
    #[arg(value_parser = args::name)]
    name: String,
}

impl NewClone {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let new = wire::NewName { name: self.name };
        let volume: Volume = client.post(&(snapshot_route(&self.origin) + "/clones"), &new).await?;
        let news = format!("Created volume {} from {}.", new.name, self.origin);
        output.show(&volume, introduce(news, &volume))
    }
}

fn dataset_route(dataset: &str, rest: &str) -> String {
    format!("/datasets/{}/{rest}", segment(dataset))
}

fn snapshot_route(name: &SnapshotName) -> String {
    dataset_route(&name.dataset, &format!("snapshots/{}", segment(&name.snapshot)))
}

fn row(Snapshot { dataset, info, uris }: &Snapshot) -> [String; 4] {
    let uri = uris.first().cloned().unwrap_or_default();
    [format!("{dataset}@{}", info.name), bytes(info.size_bytes), date(info.created_unix), uri]
}
