//! `varve mount`: serves a share as a file system until it is told to stop.

use crate::args;
use crate::client::{Client, segment};
use crate::directory::Directory;
use crate::error::{Context, Error, Result};
use crate::output::{self, Output};
use crate::process::{self, StopSignals};
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use varve_admin::wire::MountToken;
use varve_link::{Connected, Token};

const KEY_VARIABLE: &str = "VARVE_SHARE_KEY";
const MOST_TOKEN_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = "\
On a node's machine it needs no key. Elsewhere, put the token from `varve share key create` in a file, or in \
VARVE_SHARE_KEY. It prints a line starting `ready` once the share is mounted, and unmounts it on SIGTERM or SIGINT.

Examples:
  varve mount home /mnt/home
  varve mount home /mnt/home --key-file home.key --read-only")]
pub struct Mount {
    #[arg(value_parser = args::name)]
    share: String,
    /// Where it appears. It must exist
    #[arg(value_parser = args::path)]
    directory: PathBuf,
    /// A file with the token of one of the share's keys
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    key_file: Option<PathBuf>,
    /// Let nothing be changed through this mount
    #[arg(long)]
    read_only: bool,
    /// Let other users in, as root's mounts always do. It needs `user_allow_other` in /etc/fuse.conf
    #[arg(long)]
    allow_other: bool,
    /// Obey set-user-id and set-group-id bits
    #[arg(long)]
    suid: bool,
    /// Let device files be opened
    #[arg(long)]
    devices: bool,
    /// Cache no names, attributes or data, and make each write durable before it returns
    #[arg(long)]
    no_cache: bool,
    /// How long this mount's locks and unlinked files outlast its silence, up to 5m
    #[arg(long, value_name = "INTERVAL", default_value = "30s", value_parser = lease)]
    lease: Duration,
}

fn lease(text: &str) -> std::result::Result<Duration, String> {
    let lease = args::interval(text)?;
    (2..=300).contains(&lease.as_secs()).then_some(lease).ok_or("a lease lasts from 2s to 5m".to_owned())
}

/// A terminal that closes stops the mount cleanly, except under `nohup`.
fn catch_hang_up() -> std::io::Result<Option<Signal>> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    (ignored.unwrap_or(0) & 1 == 0).then(|| signal(SignalKind::hangup())).transpose()
}

impl Mount {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<()> {
        output::start_log(false)?;
        process::abort_on_panic();
        let token = self.token(directory).await?;
        let mut signals = StopSignals::catch().context("cannot catch signals")?;
        let mut hang_up = catch_hang_up().context("cannot catch signals")?;
        let (stop, stopped) = oneshot::channel();
        let mut serving = tokio::task::spawn_blocking(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default());
            let runtime = runtime.context("cannot start")?;
            let result = runtime.block_on(self.serve(token, stopped, output));
            runtime.shutdown_background();
            result
        });
        tokio::select! {
            result = &mut serving => return result.context("the mount has failed")?,
            () = signals.next() => drop(stop),
            Some(()) = async { hang_up.as_mut()?.recv().await } => drop(stop),
        }
        tokio::select! {
            result = serving => result.context("the mount has failed")?,
            () = signals.next() => Err(Error::unavailable("stopped at once; open files may have lost writes")),
        }
    }

    async fn token(&self, directory: &Directory) -> Result<Token> {
        let (source, text) = if let Some(path) = &self.key_file {
            let mut text = String::new();
            let read = std::fs::File::open(path)
                .and_then(|file| file.take(MOST_TOKEN_BYTES).read_to_string(&mut text));
            read.context(format!("cannot read {}", path.display()))?;
            (path.display().to_string(), text)
        } else if let Some(text) = std::env::var_os(KEY_VARIABLE).filter(|text| !text.is_empty()) {
            (KEY_VARIABLE.to_owned(), text.to_string_lossy().into_owned())
        } else {
            let mut client = Client::connect(directory).await.map_err(|error| Error {
                message: format!("{}. On a machine without a node, pass --key-file", error.message),
                ..error
            })?;
            let route = format!("/shares/{}/mount", segment(&self.share));
            ("the node's answer".to_owned(), client.post::<MountToken>(&route, &()).await?.token)
        };
        let token: Token =
            text.trim().parse().map_err(|error| Error::invalid(format!("{source}: {error}")))?;
        if token.share != self.share {
            return Err(Error::invalid(format!(
                "{source} has a key of share {}, not of {}",
                token.share, self.share
            )));
        }
        Ok(token)
    }

    async fn serve(self, token: Token, mut stopped: oneshot::Receiver<()>, output: Output) -> Result<()> {
        let start = async {
            let Connected { files, share, read_only } = varve_link::connect(token).await?;
            let options = varve_fuse::Options {
                read_only: read_only || self.read_only,
                allow_other: self.allow_other,
                suid: self.suid,
                devices: self.devices,
                caches: !self.no_cache,
                lease_seconds: self.lease.as_secs() as u32,
            };
            Ok::<_, Error>((
                varve_fuse::mount(files, &share, &self.directory, options).await?,
                options.read_only,
            ))
        };
        let (mounted, read_only) = tokio::select! {
            started = start => started?,
            _ = &mut stopped => return Err(Error::unavailable("stopped before the share was mounted")),
        };
        let (share, path) = (&self.share, self.directory.display().to_string());
        let line = format!("ready: share {share} is at {path}{}", if read_only { ", read-only" } else { "" });
        if output.json {
            output::note(&line);
        }
        let ready =
            serde_json::json!({ "ready": true, "share": share, "directory": path, "read_only": read_only });
        // It serves on although nobody reads what it prints.
        if let Err(error) = output.show(&ready, [line]) {
            tracing::warn!("{}", error.message);
        }
        Ok(mounted.serve(async { drop(stopped.await) }).await?)
    }
}
