//! `varve import DIRECTORY SHARE`. It reaches the share as a mount does.

use super::pass;
use crate::client::{Client, segment};
use crate::directory::Directory;
use crate::error::{Context, Error, Result};
use crate::output::Output;
use crate::process;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::ExitCode;
use varve_admin::wire::{MountToken, NewShare};
use varve_link::{Connected, Token};
use varve_migrate::tree::{self, Choices, Source};
use varve_node::Kind;

#[derive(clap::Args)]
#[group(id = "tree")]
#[command(next_help_heading = "From a directory")]
pub struct Flags {
    /// Neither copy nor remove what has exactly this name, at any depth. It may be repeated
    #[arg(long, value_name = "NAME")]
    exclude: Vec<OsString>,
    /// Do without access control lists, which a share cannot hold, and do not report them
    #[arg(long)]
    drop_acls: bool,
}

impl Flags {
    pub fn check_unused(&self) -> Result<()> {
        match self.exclude.is_empty() && !self.drop_acls {
            true => Ok(()),
            false => Err(Error::usage("--exclude and --drop-acls are for a source that is a directory")),
        }
    }
}

pub(super) async fn run(
    (path, name): (&Path, &str),
    flags: super::Flags,
    Flags { exclude, drop_acls }: Flags,
    directory: &Directory,
    output: Output,
) -> Result<ExitCode> {
    let excluded: Vec<_> = exclude.into_iter().map(OsString::into_vec).collect();
    if excluded.iter().any(|name| name.is_empty() || name.contains(&b'/')) {
        return Err(Error::usage("--exclude takes one name, such as .snapshot, and no path"));
    }
    process::raise_file_limit();
    let source = Source::open(path)?;
    let mut client = Client::connect(directory).await?;
    let (pool, tenant) = (flags.pool.clone(), flags.tenant.clone());
    let new =
        NewShare { name: name.to_owned(), pool, tenant, limit_bytes: None, uid: None, gid: None, mode: None };
    pass::find_or_create(&mut client, (Kind::Share, name), &flags, &new).await?;
    let key: MountToken = client.post(&format!("/shares/{}/mount", segment(name)), &()).await?;
    let token: Token = key.token.parse().context("the node's answer")?;
    let report = pass::follow(&flags, move |pass| {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default());
        let runtime = runtime.context("cannot start")?;
        let outcome = runtime.block_on(async {
            let Connected { files, share, .. } = varve_link::connect(token).await?;
            tree::import(source, (files, &share), Choices { excluded, drop_acls }, pass).await
        });
        runtime.shutdown_background();
        Ok(outcome?)
    });
    pass::conclude(report.await?, (Kind::Share, name), &flags, output)
}
