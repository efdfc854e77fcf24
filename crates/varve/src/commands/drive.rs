//! `varve drive`.

use super::waiting;
use crate::args::{self, drive::SYNTAX};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::{self, Output};
use std::collections::BTreeMap;
use std::path::Path;
use varve_admin::wire;
use varve_admin::words::bytes;
use varve_node::{DriveClass, DriveReport, DriveSpec, DriveState, Report};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve drive list\n  varve drive replace 2 /dev/nvme4n1 --wait")]
pub enum Command {
    /// List the drives of all nodes
    #[command(after_help = "Examples:\n  varve drive list\n  varve drive list --json")]
    List,
    /// Add a device or a file to this node while serving, or take back a drive that was missing or failed
    #[command(after_help = "\
Examples:
  varve drive add /dev/nvme4n1
  varve drive add /dev/sdc,class=hdd,wipe
  varve drive add /dev/mapper/lun7,protected
  varve drive add /srv/d4.img,size=100G")]
    Add {
        /// A file that does not exist is created; `wipe` takes a drive that holds something else;
        /// `protected` is for an array's LUN, which only pools of that class use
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
    /// Add a new drive to this node and drain an old one, which may be working, failed or missing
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
            Command::List => output.show(&list, table(&list.drives, &list.node_names)),
            Command::Add { drive } => {
                let drive = take_in(&mut client, "/drives", drive).await?;
                let advice = "Only pools of its class use it: varve pool create NAME --protect copies:1 --class protected";
                let advice = (drive.class == DriveClass::Protected).then(|| advice.to_owned());
                output.show(&drive, [added(&drive)].into_iter().chain(advice))
            }
            Command::Drain { drive, cancel: true, .. } => {
                let id = find(&list, &drive)?.id;
                let drain: wire::Drain = client.delete(&format!("/drives/{id}/drain")).await?;
                output.show(&drain, [format!("Drive {id} stays in use.")])
            }
            Command::Drain { drive, wait, .. } => drain(client, find(&list, &drive)?, wait, output).await,
            Command::Remove { drive } => drain(client, find(&list, &drive)?, true, output).await,
            Command::Replace { old, new, wait } => {
                let old = find(&list, &old)?;
                let new = take_in(&mut client, &format!("/drives/{}/replace", old.id), new).await?;
                let news = follow_drain(&mut client, old, wait).await?;
                output.show(&new, [added(&new), news])
            }
        }
    }
}

/// Has a column for the node where there are several.
pub fn table(drives: &[DriveReport], node_names: &BTreeMap<u32, String>) -> Vec<String> {
    let row = |drive: &DriveReport| {
        let slow = drive.slow && drive.state == DriveState::Up;
        let state = if slow { "slow".to_owned() } else { format!("{:?}", drive.state).to_lowercase() };
        let (used, size) = (bytes(drive.used_bytes), bytes(drive.size_bytes));
        [drive.id.to_string(), state, drive.class.to_string(), used, size, drive.path.display().to_string()]
    };
    if node_names.len() < 2 {
        return output::headed_table(
            ["DRIVE", "STATE", "CLASS", "USED", "SIZE", "PATH"],
            drives.iter().map(row),
        );
    }
    let with_node = |drive: &DriveReport| {
        let [id, state, class, used, size, path] = row(drive);
        [id, node_names.get(&drive.node).cloned().unwrap_or_default(), state, class, used, size, path]
    };
    output::headed_table(
        ["DRIVE", "NODE", "STATE", "CLASS", "USED", "SIZE", "PATH"],
        drives.iter().map(with_node),
    )
}

fn added(drive: &DriveReport) -> String {
    format!("Added {} as drive {}, {}.", drive.path.display(), drive.id, bytes(drive.size_bytes))
}

/// A number is an id. Anything else is a path on the node that was asked, or a link to the same file.
fn find<'a>(list: &'a wire::Drives, name: &str) -> Result<&'a DriveReport> {
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let named = |drive: &&DriveReport| match name.parse::<u32>() {
        Ok(id) => drive.id == id,
        Err(_) => drive.node == list.node && real(&drive.path) == real(Path::new(name)),
    };
    match list.drives.iter().filter(named).collect::<Vec<_>>()[..] {
        [drive] => Ok(drive),
        [] if list.node_names.len() > 1 && name.parse::<u32>().is_err() => {
            let advice = "name a drive of another node by its id in `varve drive list`";
            Err(Error::new("not_found", format!("this node has no drive {name:?}; {advice}")))
        }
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
    let progress = |list: wire::Drives| {
        let work = list.preparing.into_iter().find(|work| work.path == new.path)?;
        Some((work.done_bytes, work.total_bytes))
    };
    waiting::with_bar("Zeroing", client.another().await?, "/drives", progress, client.post(route, &new)).await
}

async fn drain(mut client: Client, drive: &DriveReport, wait: bool, output: Output) -> Result<()> {
    let started: wire::Drain =
        waiting::start_drain(&mut client, &format!("/drives/{}/drain", drive.id)).await?;
    let news = follow_drain(&mut client, drive, wait).await?;
    output.show(&wire::Drain { draining: !wait, ..started }, [news])
}

/// Waits, if asked to, until the drive has left; returns what to tell the user.
async fn follow_drain(client: &mut Client, drive: &DriveReport, wait: bool) -> Result<String> {
    let (id, path) = (drive.id, drive.path.display());
    if !wait {
        return Ok(format!("Draining drive {id} ({path}). It leaves `varve drive list` once it is empty."));
    }
    let look = |report: &Report| {
        let now = report.drives.iter().find(|other| other.id == id)?;
        Some((now.held_bytes, now.state != DriveState::Up))
    };
    waiting::drained(client, &format!("drive {id}"), drive.held_bytes, look).await?;
    Ok(format!("Drive {id} ({path}) is empty and has left the node."))
}
