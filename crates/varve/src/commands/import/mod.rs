//! `varve import`.

mod bucket;
mod pass;
mod tree;

use crate::args;
use crate::directory::Directory;
use crate::error::{Error, Result};
use crate::output::Output;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use varve_migrate::bucket::Address;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    after_help = "\
A directory fills a share, and a bucket a bucket; either is created if it is missing. Each run is one pass, which \
copies what has changed and removes what is gone. The source is never written.

Examples:
  varve import /mnt/old/home home --rate 200M
  varve import /mnt/old/home home --verify
  varve import s3://photos photos --endpoint https://s3.example.com --credentials old-keys"
)]
pub struct Import {
    #[command(subcommand)]
    command: Option<Command>,
    /// A directory, s3://BUCKET[/PREFIX], or http[s]://HOST/BUCKET[/PREFIX]
    #[arg(required = true)]
    source: Option<OsString>,
    /// What to fill
    #[arg(required = true, value_parser = args::name)]
    name: Option<String>,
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
    /// Read the source no faster than this many bytes a second, such as 100M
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

#[derive(clap::Subcommand)]
enum Command {
    /// Show the progress of a volume's import, until its source is no longer needed
    #[command(after_help = "Examples:\n  varve import wait db")]
    Wait {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

impl Import {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<ExitCode> {
        if let Some(Command::Wait { name }) = self.command {
            return Err(Error::invalid(format!("{name} is no volume that is being imported")));
        }
        let (source, name) = self.source.zip(self.name).expect("they are required without a subcommand");
        if let Some(url) = source.to_str().filter(|text| Address::is_meant_by(text)) {
            self.tree.check_unused()?;
            return bucket::run((url, &name), self.flags, self.bucket, directory, output).await;
        }
        self.bucket.check_unused()?;
        let path = Path::new(&source);
        match path.metadata() {
            Ok(found) if found.is_dir() => {
                tree::run((path, &name), self.flags, self.tree, directory, output).await
            }
            Err(cause) if !source.to_string_lossy().contains("://") => {
                Err(Error::invalid(format!("cannot read {}: {cause}", path.display())))
            }
            _ => Err(Error::invalid("the source is neither a directory nor an S3 bucket")),
        }
    }
}
