//! `varve import`.

mod bucket;
mod pass;
mod tree;
mod volume;

use crate::args;
use crate::client::Client;
use crate::directory::Directory;
use crate::error::{Error, Result};
use crate::output::Output;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::ExitCode;
use varve_migrate::bucket::Address;
use varve_node::NewImport;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    after_help = "\
An image, a device or an NBD server makes a volume, which serves at once while it is copied. A directory fills a \
share, and a bucket a bucket; each run is then one pass, which copies what has changed and removes what is gone. \
The source is never written.

Examples:
  varve import /dev/mapper/old-lun db
  varve import nbd://127.0.0.1:10810 db --wait
  varve import /mnt/old/home home --rate 200M
  varve import /mnt/old/home home --verify
  varve import s3://photos photos --endpoint https://s3.example.com --credentials old-keys"
)]
pub struct Import {
    #[command(subcommand)]
    command: Option<volume::Command>,
    /// A raw image, a block device, nbd://HOST[:PORT]/EXPORT, a directory, s3://BUCKET[/PREFIX], or http[s]://HOST/BUCKET[/PREFIX]
    #[arg(required = true)]
    source: Option<OsString>,
    /// What to fill
    #[arg(required = true, value_parser = args::name)]
    name: Option<String>,
    /// Take an image's bytes as they are, even if they look like another format
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    tree: tree::Flags,
    #[command(flatten)]
    bucket: bucket::Flags,
}

#[derive(clap::Args)]
#[group(id = "common")]
struct Flags {
    /// The pool that is to hold it [default: default]
    #[arg(long)]
    pool: Option<String>,
    /// Who is to own it [default: default]
    #[arg(long)]
    tenant: Option<String>,
    /// Read the source no faster than this many bytes a second, such as 100M [default: 100M for a volume]
    #[arg(long, value_parser = args::rate::bandwidth)]
    rate: Option<u64>,
    /// Return only when all is copied, as a pass over a directory or a bucket always does
    #[arg(long)]
    wait: bool,
    /// Compare all contents and metadata, and mend what differs; exit 0 only if no difference is left
    #[arg(long)]
    verify: bool,
    /// Take a share or a bucket that was not filled from this source, and remove all else from it
    #[arg(long)]
    overwrite: bool,
}

impl Import {
    async fn fill_volume(
        self,
        source: &OsStr,
        name: String,
        directory: &Directory,
        output: Output,
    ) -> Result<()> {
        let Flags { pool, tenant, rate, wait, verify, overwrite } = self.flags;
        self.tree.check_unused()?;
        if verify || overwrite {
            return Err(Error::usage("--verify and --overwrite are for a directory or a bucket"));
        }
        let source = volume::source_for_node(source)?;
        let new = NewImport { name, source, pool, tenant, bytes_per_second: rate, raw: self.raw };
        volume::begin(Client::connect(directory).await?, output, new, wait).await
    }

    pub async fn run(mut self, directory: &Directory, output: Output) -> Result<ExitCode> {
        if let Some(command) = self.command {
            return command.run(Client::connect(directory).await?, output).await.map(|()| ExitCode::SUCCESS);
        }
        let (source, name) =
            self.source.take().zip(self.name.take()).expect("they are required without a subcommand");
        let (path, url) = (Path::new(&source), source.to_str().filter(|text| Address::is_meant_by(text)));
        if self.raw && (url.is_some() || path.is_dir()) {
            return Err(Error::usage("--raw is for an image"));
        } else if let Some(url) = url {
            self.tree.check_unused()?;
            return bucket::run((url, &name), self.flags, self.bucket, directory, output).await;
        }
        self.bucket.check_unused()?;
        match path.metadata() {
            Ok(found) if found.is_dir() => {
                tree::run((path, &name), self.flags, self.tree, directory, output).await
            }
            // A node elsewhere may have what this machine lacks.
            Err(cause)
                if !source.to_string_lossy().contains("://") && crate::remote::named().await?.is_none() =>
            {
                Err(Error::invalid(format!("cannot read {}: {cause}", path.display())))
            }
            _ => self.fill_volume(&source, name, directory, output).await.map(|()| ExitCode::SUCCESS),
        }
    }
}
