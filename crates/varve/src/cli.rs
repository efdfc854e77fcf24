//! The top of the command line. Each command declares its own arguments in `commands`.

use crate::commands::{
    address, alert, backup, bench, bucket, doctor, drive, import, key, mirror, monitor, mount, node, peer,
    pool, receive, recover, schedule, scrub, secret, send, share, size, snapshot, tenant, token, up, upgrade,
    usage, volume,
};
use clap::{Parser, Subcommand};
use std::path::PathBuf;

/// Varve keeps volumes, shares and buckets on the drives of one machine or many, and serves them over NBD,
/// iSCSI, NVMe/TCP, NFS, FUSE, SMB, S3 and Swift.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 110,
    after_help = "\
Examples:
  varve up --volume demo:10G
  varve snapshot create demo@monday
  varve share create home
  varve bucket create photos
  varve status"
)]
pub struct Cli {
    /// The node's directory [default: $XDG_DATA_HOME/varve, or ~/.local/share/varve]
    #[arg(long, global = true, env = "VARVE_DIR", hide_env_values = true, help_heading = "Global options")]
    pub dir: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a node in the foreground
    Up(Box<up::Up>),
    /// Say what is wrong and what to do; exit 0 only while all data is fully protected and etcd has all its voters
    #[command(after_help = "Examples:\n  varve status\n  varve status --json")]
    Status,
    /// Check every host and the cluster, and say what mends each finding
    Doctor(doctor::Doctor),
    /// Show the load, and the busiest datasets
    Top(monitor::Top),
    /// Show the problems that have come and gone
    #[command(after_help = "Examples:\n  varve events\n  varve events --limit 500")]
    Events {
        /// The newest so many
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Say when pools fill, load reaches its limit, and SSDs wear out
    #[command(after_help = "Examples:\n  varve forecast")]
    Forecast,
    /// Work out the hardware that some workloads need, or what more flash would gain
    Size(size::Size),
    /// Manage webhooks, and what happens to a failing drive
    #[command(subcommand)]
    Alert(alert::Command),
    /// Manage pools, which say how many copies their volumes, shares and buckets keep
    #[command(subcommand)]
    Pool(pool::Command),
    /// Manage volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Manage shares, which are file systems
    #[command(subcommand)]
    Share(share::Command),
    /// Mount a share on this machine, by FUSE
    Mount(mount::Mount),
    /// Manage buckets
    #[command(subcommand)]
    Bucket(bucket::Command),
    /// Manage the keys of S3 and Swift clients
    #[command(subcommand)]
    Key(key::Command),
    /// Manage tenants, who own volumes, shares, buckets and keys
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Show logical and physical bytes, what was saved, and what deleting a snapshot would free
    Usage(usage::Usage),
    /// Limit the rate of one volume, share or bucket
    Limit(usage::Limit),
    /// Manage the secret that wraps encrypted tenants' keys
    #[command(subcommand)]
    Secret(secret::Command),
    /// Manage the tokens and roles of administrators
    #[command(subcommand)]
    Token(token::Command),
    /// Show who has changed what
    Audit(token::Audit),
    /// Bring in a directory or a bucket from other storage
    Import(Box<import::Import>),
    /// Manage snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Make a writable volume, share or bucket from a snapshot, without copying its data
    Clone(snapshot::NewClone),
    /// Take and delete snapshots at set times
    #[command(subcommand)]
    Schedule(schedule::Command),
    /// Write a snapshot as a stream, whole or as its difference from another
    Send(send::Send),
    /// Make or update a volume, share or bucket from a stream
    Receive(receive::Receive),
    /// Pair with other clusters, for mirrors
    #[command(subcommand)]
    Peer(peer::Command),
    /// Keep replicas on another cluster, and switch to them
    #[command(subcommand)]
    Mirror(mirror::Command),
    /// Back up to a directory or an S3 bucket, and restore from there
    #[command(subcommand)]
    Backup(backup::Command),
    /// Manage drives
    #[command(subcommand)]
    Drive(drive::Command),
    /// Manage the nodes of a cluster
    #[command(subcommand)]
    Node(node::Command),
    /// Manage floating addresses, which fail over between nodes
    #[command(subcommand)]
    Address(address::Command),
    /// Measure drives, the network, pools, volumes, shares and buckets
    #[command(subcommand)]
    Bench(Box<bench::Command>),
    /// Follow and finish a rolling upgrade
    #[command(subcommand)]
    Upgrade(upgrade::Command),
    /// Print a shell's completions
    #[command(after_help = "Examples:\n  varve completions bash")]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, for `man -l -`
    #[command(after_help = "Examples:\n  varve manual")]
    Manual,
    /// Check every copy of all data, and repair what is damaged
    Scrub(scrub::Scrub),
    /// Rebuild a lost node directory from the drives
    Recover(recover::Recover),
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    fn check_examples(command: &clap::Command) {
        let name = command.get_name();
        let help = command.get_after_help().unwrap_or_else(|| panic!("`{name}` has no examples")).to_string();
        let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  varve ")).collect();
        assert!(!examples.is_empty(), "`{name}` has no examples");
        for example in examples {
            let words = example.split_whitespace();
            assert!(words.clone().any(|word| word == name), "`{example}` is no example of `{name}`");
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("`{example}`: {error}");
            }
        }
        command.get_subcommands().for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        Cli::command().debug_assert();
        check_examples(&Cli::command());
    }
}
