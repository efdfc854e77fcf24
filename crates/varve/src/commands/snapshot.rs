//! `varve snapshot` and `varve clone`.

use super::{bucket, share, volume};
use crate::args::{self, SnapshotName};
use crate::client::{Client, segment};
use crate::error::{Error, Result};
use crate::output::{self, Output};
use varve_admin::wire::{self, Dataset, Snapshot};
use varve_admin::words::{bytes, count, date, list};
use varve_node::Kind;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve snapshot create db@monday\n  varve snapshot rollback db@monday")]
pub enum Command {
    /// Keep the contents of a volume, a share or a bucket as they are now, read-only; of several, at one instant
    #[command(
        after_help = "Examples:\n  varve snapshot create db@monday\n  varve snapshot create db@monday logs@monday"
    )]
    Create {
        #[arg(value_name = "DATASET@SNAP", required = true, value_parser = args::snapshot_name)]
        names: Vec<SnapshotName>,
    },
    /// List the snapshots of one dataset, or of all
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
    /// Return a dataset to a snapshot, dropping what was written since; later snapshots are kept
    #[command(after_help = "Examples:\n  varve snapshot rollback db@monday")]
    Rollback {
        #[arg(value_name = "DATASET@SNAP", value_parser = args::snapshot_name)]
        name: SnapshotName,
        /// Go on although a volume or a share has clients; they get errors
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { names } if names.len() > 1 => {
                if names.iter().any(|name| name.snapshot != names[0].snapshot) {
                    return Err(Error::usage(
                        "snapshots that are taken at one instant have one name after the @",
                    ));
                }
                let datasets = names.iter().map(|name| name.dataset.clone()).collect();
                let made: wire::Snapshots = client
                    .post("/snapshots", &wire::NewSnapshots { datasets, name: names[0].snapshot.clone() })
                    .await?;
                output.show(&made, [format!("Created snapshots {} at one instant, read-only.", list(&names))])
            }
            Command::Create { names } => {
                let name = &names[0];
                let new = wire::NewName { name: name.snapshot.clone() };
                let snapshot: Snapshot =
                    client.post(&dataset_route(&name.dataset, "snapshots"), &new).await?;
                let news = format!("Created snapshot {name}, read-only.");
                let lines = match snapshot.kind {
                    Kind::Volume => volume::how_to_connect(news, &snapshot.uris),
                    Kind::Share => {
                        vec![
                            news,
                            format!("Each directory of the share shows it as .snapshot/{}", name.snapshot),
                        ]
                    }
                    Kind::Bucket => {
                        vec![news, format!("Make a bucket from it with: varve clone {name} NAME")]
                    }
                };
                output.show(&snapshot, lines)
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
                let rolled: Dataset = client.post(&dataset_route(&dataset, "rollback"), &to).await?;
                let (info, snapshot) = (&rolled.info, to.snapshot);
                let state = match info.kind {
                    Kind::Volume => format!("size of {}", bytes(info.size_bytes)),
                    Kind::Share => count(info.count.items.unsigned_abs(), "file"),
                    Kind::Bucket => count(info.count.items.unsigned_abs(), "object"),
                };
                output.show(
                    &rolled,
                    [format!("Rolled {} {dataset} back to {snapshot}, and to its {state}.", info.kind)],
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
    /// The name of the new dataset
    #[arg(value_parser = args::name)]
    name: String,
}

impl NewClone {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let new = wire::NewName { name: self.name };
        let clone: Dataset = client.post(&(snapshot_route(&self.origin) + "/clones"), &new).await?;
        let news = format!("Created {} {} from {}.", clone.info.kind, new.name, self.origin);
        let lines = match clone.info.kind {
            Kind::Volume => volume::introduce(news, &clone),
            Kind::Share => share::introduce(news, &client.get(&share::route(&new.name)).await?),
            Kind::Bucket => bucket::introduce(news, &clone),
        };
        output.show(&clone, lines)
    }
}

fn dataset_route(dataset: &str, rest: &str) -> String {
    format!("/datasets/{}/{rest}", segment(dataset))
}

fn snapshot_route(name: &SnapshotName) -> String {
    dataset_route(&name.dataset, &format!("snapshots/{}", segment(&name.snapshot)))
}

fn row(Snapshot { dataset, kind, info, uris }: &Snapshot) -> [String; 4] {
    let uri = uris.first().cloned().unwrap_or_default();
    let size_bytes = if *kind == Kind::Volume { info.size_bytes } else { info.count.bytes.unsigned_abs() };
    [format!("{dataset}@{}", info.name), bytes(size_bytes), date(info.created_unix), uri]
}
