//! `varve drive`.

use crate::args::{self, drive::SYNTAX};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::{self, Bar, Output, POLL_INTERVAL};
use std::path::Path;
use std::time::{Duration, Instant};
use varve_admin::wire;
use varve_admin::words::{bytes, count};
use varve_node::{DriveReport, DriveSpec, DriveState, PoolReport};

/// A wait ends when a drive has shed nothing for this long, and the node knows of a reason.
const STUCK_AFTER: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve drive list\n  varve drive replace 2 /dev/nvme4n1 --wait")]
pub enum Command {
    /// List drives
    #[command(after_help = "Examples:\n  varve drive list\n  varve drive list --json")]
    List,
    /// Add a device or a file while serving, or take back a drive that was missing or failed
    #[command(after_help = "\
Examples:
  varve drive add /dev/nvme4n1
  varve drive add /dev/sdc,class=hdd,wipe
  varve drive add /srv/d4.img,size=100G")]
    Add {
        /// A file that does not exist is created; `wipe` takes a drive that holds something else
        #[arg(value_name = SYNTAX, value_parser = args::drive::parse)]
        drive: DriveSpec,
    },
    /// Move a drive's data to the others; once it is empty it leaves the node
    #[command(
        after_help = "Examples:\n  varve drive drain /dev/nvme1n1 --wait\n  varve drive drain 2 --cancel"
    )]
    Drain {
        /// Its id or its path
        drive: String,
        /// Wait until it has left
        #[arg(long)]
        wait: bool,
        /// Stop draining, and keep it in use
        #[arg(long, conflicts_with = "wait")]
        cancel: bool,
    },
    /// Add a new drive and drain an old one, which may be working, failed or missing
    #[command(after_help = "\
Examples:
  varve drive replace 2 /dev/nvme4n1
  varve drive replace /srv/d1.img /srv/d4.img,size=100G --wait")]
    Replace {
        /// The old drive's id or path
        old: String,
        /// The new drive, as for `varve drive add`
        #[arg(value_parser = args::drive::parse)]
        new: DriveSpec,
        /// Wait until the old drive has left
        #[arg(long)]
        wait: bool,
    },
    /// Drain a drive and wait until it has left, so that it can be unplugged
    #[command(after_help = "Examples:\n  varve drive remove 2\n  varve drive remove /dev/nvme1n1")]
    Remove {
        /// Its id or its path
        drive: String,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let list: wire::Drives = client.get("/drives").await?;
        match self {
            Command::List => output.show(&list, table(&list.drives)),
            Command::Add { drive } => {
                let drive = take_in(&mut client, "/drives", drive).await?;
                output.show(&drive, [added(&drive)])
            }
            Command::Drain { drive, cancel: true, .. } => {
                let id = find(&list.drives, &drive)?.id;
                let drain: wire::Drain = client.delete(&format!("/drives/{id}/drain")).await?;
                output.show(&drain, [format!("Drive {id} stays in use.")])
            }
            Command::Drain { drive, wait, .. } => {
                drain(client, find(&list.drives, &drive)?, wait, output).await
            }
            Command::Remove { drive } => drain(client, find(&list.drives, &drive)?, true, output).await,
            Command::Replace { old, new, wait } => {
                let old = find(&list.drives, &old)?;
                let new = take_in(&mut client, &format!("/drives/{}/replace", old.id), new).await?;
                let news = follow_drain(&mut client, old, wait).await?;
                output.show(&new, [added(&new), news])
            }
        }
    }
}

pub fn table(drives: &[DriveReport]) -> Vec<String> {
    let row = |drive: &DriveReport| {
        let state = format!("{:?}", drive.state).to_lowercase();
        let (used, size) = (bytes(drive.used_bytes), bytes(drive.size_bytes));
        [drive.id.to_string(), state, drive.class.to_string(), used, size, drive.path.display().to_string()]
    };
    output::headed_table(["DRIVE", "STATE", "CLASS", "USED", "SIZE", "PATH"], drives.iter().map(row))
}

fn added(drive: &DriveReport) -> String {
    format!("Added {} as drive {}, {}.", drive.path.display(), drive.id, bytes(drive.size_bytes))
}

/// A number is an id. Anything else is a path, or a link to the same file.
fn find<'a>(drives: &'a [DriveReport], name: &str) -> Result<&'a DriveReport> {
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let named = |drive: &&DriveReport| match name.parse::<u32>() {
        Ok(id) => drive.id == id,
        Err(_) => real(&drive.path) == real(Path::new(name)),
    };
    match drives.iter().filter(named).collect::<Vec<_>>()[..] {
        [drive] => Ok(drive),
        [] => {
            Err(Error::new("not_found", format!("there is no drive {name:?}; `varve drive list` names them")))
        }
        [first, second, ..] => {
            let ids = format!("{} and {}", first.id, second.id);
            Err(Error::invalid(format!("drives {ids} were both last seen at {name}; name one by its id")))
        }
    }
}

async fn take_in(client: &mut Client, route: &str, spec: DriveSpec) -> Result<DriveReport> {
    let DriveSpec { path, size_bytes, class, wipe, sparse } = spec;
    let new = wire::NewDrive { path, size_bytes, class, wipe, sparse };
    let mut watcher = client.another().await?;
    let bar = Bar::new("Zeroing");
    let watch = async {
        while let Ok(list) = watcher.get::<wire::Drives>("/drives").await {
            if let Some(work) = list.preparing.iter().find(|work| work.path == new.path) {
                bar.set(work.done_bytes, work.total_bytes);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // Losing the bar is no reason to stop waiting for the drive.
        std::future::pending().await
    };
    tokio::select! {
        result = client.post(route, &new) => result,
        never = watch => never,
    }
}

async fn drain(mut client: Client, drive: &DriveReport, wait: bool, output: Output) -> Result<()> {
    let before: wire::Pools = client.get("/pools").await?;
    let started: wire::Drain = client.put(&format!("/drives/{}/drain", drive.id), &()).await?;
    for pool in client.get::<wire::Pools>("/pools").await?.pools {
        if before.pools.iter().any(|old| old.name == pool.name && old.copies > pool.copies) {
            let copies = count(pool.copies, "copy");
            output::note(&format!("warning: pool {} keeps only {copies} until a drive is added", pool.name));
        }
    }
    let news = follow_drain(&mut client, drive, wait).await?;
    output.show(&wire::Drain { draining: !wait, ..started }, [news])
}

/// Waits, if asked to, until the drive has left; returns what to tell the user.
async fn follow_drain(client: &mut Client, drive: &DriveReport, wait: bool) -> Result<String> {
    let (id, path) = (drive.id, drive.path.display());
    if !wait {
        return Ok(format!("Draining drive {id} ({path}). It leaves `varve drive list` once it is empty."));
    }
    let bar = Bar::new("Draining");
    let (mut held_bytes, mut since) = (drive.held_bytes, Instant::now());
    loop {
        bar.set(drive.held_bytes.saturating_sub(held_bytes), drive.held_bytes);
        let report = client.get::<wire::Status>("/status").await?.report;
        let Some(now) = report.drives.iter().find(|other| other.id == id) else {
            return Ok(format!("Drive {id} ({path}) is empty and has left the node."));
        };
        if now.state == DriveState::Up {
            return Err(Error::new("conflict", format!("the drain of drive {id} was cancelled")));
        }
        if now.held_bytes != held_bytes {
            (held_bytes, since) = (now.held_bytes, Instant::now());
        }
        if since.elapsed() > STUCK_AFTER && report.pools.iter().any(cannot_move_data) {
            return Err(Error::unavailable(format!(
                "the data on drive {id} cannot move now; `varve status` says why. The drain stays in force"
            )));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn cannot_move_data(pool: &PoolReport) -> bool {
    pool.full || pool.stuck_bytes > 0 || pool.unreachable_bytes > 0 || !pool.offline.is_empty()
}
