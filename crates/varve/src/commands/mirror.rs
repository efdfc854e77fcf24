//! `varve mirror`.

use crate::args::{self, interval};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use std::time::Duration;
use varve_admin::wire::{self, Force, Mirror};
use varve_admin::words::{self, bytes, roughly};
use varve_node::MirrorRole;

#[derive(clap::Args)]
pub struct Named {
    #[arg(value_name = "DATASET", value_parser = args::name)]
    name: String,
}

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  varve mirror create db oslo\n  varve mirror list\n  varve mirror switch db"
)]
pub enum Command {
    /// Keep a replica of a volume, a share or a bucket at a peer
    #[command(
        after_help = "Examples:\n  varve mirror create db oslo\n  varve mirror create db oslo --every 10s --pool archive --wait"
    )]
    Create {
        #[arg(value_parser = args::name)]
        dataset: String,
        #[arg(value_parser = args::name)]
        peer: String,
        /// How often to send what has changed [default: 1m]
        #[arg(long, value_name = "INTERVAL", value_parser = interval)]
        every: Option<Duration>,
        /// The replica's name [default: the same]
        #[arg(long = "as", value_name = "NAME", value_parser = args::name)]
        name: Option<String>,
        /// The replica's pool [default: default]
        #[arg(long, value_parser = args::name)]
        pool: Option<String>,
        /// The replica's tenant [default: that of the same name]
        #[arg(long, value_parser = args::name)]
        tenant: Option<String>,
        /// Return only when the first copy is whole
        #[arg(long)]
        wait: bool,
    },
    /// List this cluster's ends of mirrors, with their lag
    #[command(after_help = "Examples:\n  varve mirror list")]
    List,
    /// Show one
    #[command(after_help = "Examples:\n  varve mirror show db")]
    Show(Named),
    /// Change how often it is renewed
    #[command(after_help = "Examples:\n  varve mirror set db --every 5m")]
    Set {
        #[command(flatten)]
        dataset: Named,
        #[arg(long, value_name = "INTERVAL", value_parser = interval)]
        every: Duration,
    },
    /// On the primary: send what has changed now, and wait until the replica has it
    #[command(after_help = "Examples:\n  varve mirror sync db")]
    Sync(Named),
    /// On the primary: exchange the two roles, losing nothing
    #[command(after_help = "Examples:\n  varve mirror switch db")]
    Switch {
        #[command(flatten)]
        dataset: Named,
        /// Go on although it has clients; they get errors
        #[arg(long)]
        force: bool,
    },
    /// On the replica, when the primary is lost: serve the last snapshot that has arrived
    #[command(after_help = "Examples:\n  varve mirror promote db")]
    Promote {
        #[command(flatten)]
        dataset: Named,
        /// Go on although the primary is up; the two then diverge
        #[arg(long)]
        force: bool,
    },
    /// On one of two primaries: become the other's replica; its own changes are kept in a snapshot
    #[command(after_help = "Examples:\n  varve mirror rejoin db")]
    Rejoin {
        #[command(flatten)]
        dataset: Named,
        /// Go on although it has clients; they get errors
        #[arg(long)]
        force: bool,
    },
    /// End the mirror on this side; the dataset stays, and takes writes
    #[command(after_help = "Examples:\n  varve mirror delete db")]
    Delete(Named),
}

fn route(name: &str, rest: &str) -> String {
    format!("/mirrors/{}{rest}", segment(name))
}

fn role(mirror: &Mirror) -> String {
    match mirror.role {
        MirrorRole::Primary => "primary",
        MirrorRole::Replica => "replica",
        MirrorRole::Yielding => "switching",
    }
    .to_owned()
}

fn lag(mirror: &Mirror) -> String {
    mirror.lag_seconds.map_or("first copy".to_owned(), roughly)
}

pub fn table(mirrors: &[Mirror]) -> Vec<String> {
    let row = |mirror: &Mirror| {
        let state =
            if mirror.diverged { "diverged" } else { mirror.trouble.as_ref().map_or("ok", |_| "failing") };
        [
            mirror.name.clone(),
            role(mirror),
            mirror.peer.clone(),
            words::interval(mirror.every_seconds),
            lag(mirror),
            state.to_owned(),
        ]
    };
    output::headed_table(["MIRROR", "ROLE", "PEER", "EVERY", "LAG", "STATE"], mirrors.iter().map(row))
}

fn describe(mirror: &Mirror) -> Vec<String> {
    let mut fields = vec![
        ("Dataset", format!("{} {}", mirror.kind, mirror.name)),
        ("Role", role(mirror)),
        ("Other end", format!("{} at {}", mirror.peer_dataset, mirror.peer)),
        ("Every", words::interval(mirror.every_seconds)),
        ("Lag", lag(mirror)),
        ("Last sent", bytes(mirror.sent_bytes)),
    ];
    fields.extend(mirror.snapshot.clone().map(|snapshot| ("Snapshot", snapshot)));
    fields
        .extend((!mirror.kept_snapshots.is_empty()).then(|| ("Only here", mirror.kept_snapshots.join(" "))));
    fields.extend(mirror.trouble.clone().map(|trouble| ("Trouble", trouble)));
    output::fields(fields)
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let (mirror, news): (Mirror, _) = match self {
            Command::Create { dataset, peer, every, name, pool, tenant, wait } => {
                let (every_seconds, sync) = (every.map(|every| every.as_secs()), route(&dataset, "/sync"));
                let made = client
                    .post("/mirrors", &wire::NewMirror { dataset, peer, every_seconds, name, pool, tenant })
                    .await?;
                match wait {
                    true => (client.post(&sync, &()).await?, "The replica is whole."),
                    false => (made, "The first copy is under way."),
                }
            }
            Command::List => {
                let list: wire::Mirrors = client.get("/mirrors").await?;
                return output.show(&list, table(&list.mirrors));
            }
            Command::Show(Named { name }) => (client.get(&route(&name, "")).await?, ""),
            Command::Set { dataset, every } => (
                client
                    .patch(&route(&dataset.name, ""), &wire::EditMirror { every_seconds: every.as_secs() })
                    .await?,
                "",
            ),
            Command::Sync(Named { name }) => {
                (client.post(&route(&name, "/sync"), &()).await?, "The replica is up to date.")
            }
            Command::Switch { dataset, force } => {
                // This may take long, and should end with the command if that is interrupted.
                if client.get::<Mirror>(&route(&dataset.name, "")).await?.role == MirrorRole::Primary {
                    client.post::<Mirror>(&route(&dataset.name, "/sync"), &()).await?;
                }
                let news = "The peer is the primary now, and has every write. Point the clients there.";
                (client.post(&route(&dataset.name, "/switch"), &Force { force }).await?, news)
            }
            Command::Promote { dataset, force } => {
                let news = "This is the primary now. When the other cluster is back, run `varve mirror rejoin` there.";
                (client.post(&route(&dataset.name, "/promote"), &Force { force }).await?, news)
            }
            Command::Rejoin { dataset, force } => {
                let news =
                    "This is the replica now. Snapshots that are only here hold what the primary lacks.";
                (client.post(&route(&dataset.name, "/rejoin"), &Force { force }).await?, news)
            }
            Command::Delete(Named { name }) => {
                let deleted: wire::Deleted = client.delete(&route(&name, "")).await?;
                return output.show(
                    &deleted,
                    [format!(
                        "{name} is no longer mirrored here, and takes writes. The other end is left as it is."
                    )],
                );
            }
        };
        output.show(&mirror, (!news.is_empty()).then(|| news.to_owned()).into_iter().chain(describe(&mirror)))
    }
}
