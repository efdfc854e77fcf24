//! `varve share`.

mod keys;
mod users;
mod words;

pub use words::introduce;

use super::dataset::{self, or_none};
use super::tenant;
use super::volume::AllowList;
use crate::args::{self, or_word, size};
use crate::client::{Client, segment};
use crate::error::{Error, Result};
use crate::output::{self, Output};
use rustix::process::{getegid, geteuid};
use varve_admin::wire::{self, Share};
use varve_node::{Joined, Kind};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve share create home\n  varve share export home --smb")]
pub enum Command {
    /// Create a file system, which NFS and `varve mount` serve at once
    #[command(after_help = "\
Examples:
  varve share create home
  varve share create scratch --pool pairs --limit 100G --owner 0:0 --mode 1777")]
    Create {
        /// Letters, digits, `.`, `_` and `-`
        #[arg(value_parser = args::name)]
        name: String,
        /// The pool that holds it [default: default]
        #[arg(long)]
        pool: Option<String>,
        /// Who owns it [default: default]
        #[arg(long)]
        tenant: Option<String>,
        /// The most that its files may hold [default: none]
        #[arg(long, value_name = "SIZE", num_args = 1..=2, action = clap::ArgAction::Set)]
        limit: Option<Vec<String>>,
        /// Whom its top directory belongs to [default: whoever runs this]
        #[arg(long, value_name = "UID:GID", value_parser = args::share::owner)]
        owner: Option<(u32, u32)>,
        /// The mode of its top directory, in octal [default: 755]
        #[arg(long, value_parser = args::share::mode)]
        mode: Option<u32>,
    },
    /// List shares
    #[command(after_help = "Examples:\n  varve share list\n  varve share list --tenant acme")]
    List {
        /// Only this tenant's
        #[arg(long, value_parser = args::name)]
        tenant: Option<String>,
    },
    /// Show a share, and how to connect to it
    #[command(after_help = "Examples:\n  varve share show home")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Change a share's size limit
    #[command(
        after_help = "Examples:\n  varve share set home --limit 2T\n  varve share set home --limit none"
    )]
    Set {
        #[arg(value_parser = args::name)]
        name: String,
        /// The most that its files may hold
        #[arg(long, value_name = "SIZE|none", required = true, num_args = 1..=2, action = clap::ArgAction::Set)]
        limit: Vec<String>,
    },
    /// Move a share to another node or pool while it is in use
    #[command(
        group = clap::ArgGroup::new("to").required(true),
        after_help = "Examples:\n  varve share move home --node node2\n  varve share move home --pool pairs"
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
    /// Delete an empty share; its clones live on
    #[command(
        after_help = "Examples:\n  varve share delete scratch\n  varve share delete old --force --with-snapshots"
    )]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
        /// Delete its snapshots too
        #[arg(long)]
        with_snapshots: bool,
        /// Go on although it has files, is joined or is in use; its clients get errors
        #[arg(long)]
        force: bool,
    },
    /// Show or change the list of NFS clients that may connect, which starts as loopback only
    #[command(after_help = "\
Examples:
  varve share allow home
  varve share allow home --add 192.0.2.7
  varve share allow home 127.0.0.1 192.0.2.0/24
  varve share allow home --none")]
    Allow {
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        list: AllowList,
    },
    /// Show or change how a share is served over NFS, or with --smb over SMB
    #[command(after_help = "\
Examples:
  varve share export home --allow 192.0.2.0/24 --root-squash
  varve share export home --smb
  varve share export archive --smb --read-only
  varve share export home --no-smb")]
    Export(Export),
    /// Show one share in place of a directory of another
    #[command(after_help = "Examples:\n  varve share join archive home:/old/archive")]
    Join {
        #[arg(value_parser = args::name)]
        child: String,
        /// An empty directory, which is made if it is missing
        #[arg(value_name = "PARENT:/PATH", value_parser = args::share::place)]
        place: (String, String),
    },
    /// Undo a join; both shares keep their files
    #[command(after_help = "Examples:\n  varve share unjoin home:/old/archive")]
    Unjoin {
        #[arg(value_name = "PARENT:/PATH", value_parser = args::share::place)]
        place: (String, String),
    },
    /// Manage the keys with which other machines run `varve mount`
    #[command(subcommand)]
    Key(keys::Command),
    /// Manage the users of SMB
    #[command(subcommand)]
    User(users::Command),
}

#[derive(clap::Args)]
pub struct Export {
    #[arg(value_parser = args::name)]
    name: String,
    /// Admit these NFS clients too. May be repeated
    #[arg(long, value_name = "NETWORK", value_delimiter = ',')]
    allow: Vec<String>,
    /// Let NFS clients only read, or with --smb SMB clients
    #[arg(long)]
    read_only: bool,
    /// Let them write again
    #[arg(long, conflicts_with = "read_only")]
    read_write: bool,
    /// Treat NFS clients' root as the user and group 65534
    #[arg(long)]
    root_squash: bool,
    /// Let NFS clients' root be root, as it is at first
    #[arg(long, conflicts_with = "root_squash")]
    no_root_squash: bool,
    /// Serve it over SMB 3 on each node that has Samba, and make a first user if it has none
    #[arg(long, conflicts_with_all = ["allow", "root_squash", "no_root_squash"])]
    smb: bool,
    /// Stop serving it over SMB. Its users are kept
    #[arg(long, conflicts_with_all = ["smb", "allow", "root_squash", "no_root_squash", "read_only", "read_write"])]
    no_smb: bool,
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Create { name, pool, tenant, limit, owner, mode } => {
                let limit_bytes = limit.map_or(Ok(None), |words| parse_limit(&words))?;
                let (uid, gid) = owner.unwrap_or((geteuid().as_raw(), getegid().as_raw()));
                let new =
                    wire::NewShare { name, pool, tenant, limit_bytes, uid: Some(uid), gid: Some(gid), mode };
                let share: Share = client.post("/shares", &new).await?;
                let news = format!("Created share {} in pool {}.", new.name, share.dataset.info.pool);
                output.show(&share, introduce(news, &share))
            }
            Command::List { tenant } => {
                let list: wire::Shares = client.get(&tenant::listing("/shares", tenant)).await?;
                let head = ["SHARE", "TENANT", "POOL", "FILES", "SIZE", "SNAPSHOTS", "NFS"];
                output.show(&list, output::headed_table(head, list.shares.iter().map(dataset::counted_row)))
            }
            Command::Show { name } => {
                let share: Share = client.get(&route(&name)).await?;
                output.show(&share, words::details(&share))
            }
            Command::Set { name, limit } => {
                let to = wire::Limit { limit_bytes: parse_limit(&limit)? };
                let share: Share = client.put(&(route(&name) + "/limit"), &to).await?;
                output.show(&share, [format!("The limit of share {name} is now: {}", words::limit(&share))])
            }
            Command::Move { name, node, pool } => {
                dataset::relocate(client, output, Kind::Share, &name, wire::Move { node, pool }).await
            }
            Command::Delete { name, with_snapshots, force } => {
                let route = format!("{}?with_snapshots={with_snapshots}&force={force}", route(&name));
                let deleted: wire::Deleted = client.delete(&route).await?;
                output.show(&deleted, [format!("Deleted share {name}.")])
            }
            Command::Allow { name, list } => {
                let share: Share = list.send(client, &route(&name)).await?;
                output.show(&share, [format!("Share {name} allows: {}", or_none(&share.dataset.info.allow))])
            }
            Command::Export(export) => export.run(client, output).await,
            Command::Join { child, place: (parent, path) } => {
                let news = format!("Share {child} is now at {parent}:{path}.");
                let share: Share =
                    client.post(&(route(&parent) + "/joins"), &Joined { path, share: child }).await?;
                output.show(&share, [news])
            }
            Command::Unjoin { place: (parent, path) } => {
                let share: Share =
                    client.delete(&format!("{}/joins?path={}", route(&parent), segment(&path))).await?;
                output.show(&share, [format!("{parent}:{path} is a plain directory again.")])
            }
            Command::Key(command) => command.run(client, output).await,
            Command::User(command) => command.run(client, output).await,
        }
    }
}

impl Export {
    async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let either = |yes: bool, no: bool| (yes || no).then_some(yes);
        let (route, read_only) = (route(&self.name), either(self.read_only, self.read_write));
        if self.smb {
            let exported: wire::SmbExported =
                client.put(&(route + "/smb"), &wire::ExportSmb { read_only }).await?;
            return output.show(&exported, words::introduce_smb(&exported));
        }
        if self.no_smb {
            let share: Share = client.delete(&(route + "/smb")).await?;
            return output.show(&share, [format!("Share {} is not exported over SMB.", self.name)]);
        }
        let allow = self.allow.iter().map(|network| network.trim().to_owned()).collect();
        let export =
            wire::ExportNfs { allow, read_only, root_squash: either(self.root_squash, self.no_root_squash) };
        let share: Share = client.patch(&(route + "/nfs"), &export).await?;
        output.show(&share, output::fields(words::exports(&share)))
    }
}

pub fn route(name: &str) -> String {
    dataset::route(Kind::Share, name)
}

fn parse_limit(words: &[String]) -> Result<Option<u64>> {
    or_word("none", size::parse)(&words.join(" ")).map(|limit| limit.0).map_err(Error::usage)
}
