//! `varve bench`. The crate `bench` makes the load and the report; this is the order of the work.

mod cluster;
mod describe;
mod drive;
mod files;
mod flags;
mod plan;
mod scratch;
mod session;
mod stop;

use crate::directory::{Directory, Endpoints};
use crate::error::Result;
use crate::output::Output;
use crate::settings::{Settings, TlsMode};
use plan::Plan;
use std::process::ExitCode;
use varve_bench::Machine;
use varve_bench::nodes::Site;

#[derive(clap::Subcommand)]
#[command(after_help = "\
A benchmark works on scratch data of its own, and removes it afterwards. It slows a cluster's other clients. \
It exits 1 if any operation has failed.

Examples:
  varve bench volume --html volume.html
  varve bench drive /dev/nvme4n1 --save drive.json
  varve bench compare before.json after.json")]
pub enum Command {
    /// A blank drive on this machine, without Varve: 4 KiB at random, and 1 MiB in order
    Drive(drive::Drive),
    /// The network: each node sends to the next, all at once
    Network(plan::Network),
    /// A pool: 4 MiB objects, written and then read in order and at random
    Pool(plan::Pool),
    /// Volumes over NBD: 4 KiB reads, writes and both, and a database's mix
    Volume(plan::Volume),
    /// Shares: a file server's mix, mostly of metadata
    Share(plan::Share),
    /// Buckets over S3: puts and gets
    Bucket(plan::Bucket),
    /// Set two saved reports side by side
    Compare(files::Compare),
    /// End any benchmark that is running, and remove the scratch data that a killed one has left
    #[command(after_help = "Examples:\n  varve bench clean")]
    Clean,
    /// The load generator that a node starts for a benchmark; not for use by hand
    #[command(hide = true, after_help = "Examples:\n  varve bench agent")]
    Agent,
}

impl Command {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<ExitCode> {
        let plan: Plan = match self {
            Command::Drive(drive) => return drive.run(output).await,
            Command::Compare(compare) => return compare.run(output),
            Command::Clean => return cluster::clean(directory, output).await,
            Command::Agent => return serve(directory),
            Command::Network(network) => network.into(),
            Command::Pool(pool) => pool.into(),
            Command::Volume(volume) => volume.into(),
            Command::Share(share) => share.into(),
            Command::Bucket(bucket) => bucket.into(),
        };
        cluster::run(plan, directory, output).await
    }
}

fn serve(directory: &Directory) -> Result<ExitCode> {
    crate::process::abort_on_panic();
    let settings: Settings = directory.read()?.unwrap_or_default();
    let endpoints: Endpoints = directory.read()?.unwrap_or_default();
    varve_bench::nodes::serve(Site {
        machine: Machine::this(),
        memory_bytes: settings.memory_bytes,
        encrypts_wire: varve_quorum::Charter::read(directory.path())?.map(|charter| charter.terms().encrypts),
        nbd: endpoints.nbd.filter(|_| settings.nbd_tls != TlsMode::Required),
        mount: endpoints.mount,
        s3: endpoints.s3.filter(|_| settings.s3.tls != TlsMode::Required),
        s3_region: settings.s3.region,
    })?;
    Ok(ExitCode::SUCCESS)
}
