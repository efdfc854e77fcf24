//! `varve up`: runs a node until it is told to stop.
//!
//! Invariant: settings are remembered only once they have proved to work, so a start that fails on a
//! bad flag leaves the next plain `varve up` as it would have been.

use crate::args::{self, drive::SYNTAX};
use crate::directory::{Directory, Endpoints, Lock};
use crate::error::{Context, Error, Result};
use crate::gateways::{Sockets, nbd_uris};
use crate::output::{self, Bar, Output, POLL_INTERVAL};
use crate::settings::{Flags, Settings};
use serde::Serialize;
use tokio::signal::unix::{Signal, SignalKind, signal};
use varve_admin::health::{self, Severity};
use varve_admin::wire::Volume;
use varve_admin::words::bytes;
use varve_admin::{Token, VolumeUris};
use varve_node::{DriveSpec, ErrorKind, Node, Progress, Report, VolumeInfo};

#[derive(clap::Args)]
#[command(after_help = "\
With no drives, the node keeps its data in a file in its directory. It prints a line starting `ready` once it \
serves, and stops on SIGTERM or SIGINT.

Examples:
  varve up --volume demo:10G
  varve up --drive /dev/nvme1n1 --drive /dev/nvme2n1 --drive /dev/nvme3n1 --memory 8G
  varve up --dir node2 --listen 127.0.0.12 --drive a.img,size=1G --drive b.img,size=1G")]
pub struct Up {
    /// A device or a file, remembered from then on. A file that does not exist is created.
    /// `wipe` takes a drive that holds something else; `sparse` lets a file take space only as it fills
    #[arg(long = "drive", value_name = SYNTAX, value_parser = args::drive::parse)]
    drives: Vec<DriveSpec>,
    /// Create this volume in the default pool, unless it exists
    #[arg(long = "volume", value_name = "NAME:SIZE", value_parser = args::sized_volume)]
    volumes: Vec<(String, u64)>,
    #[command(flatten)]
    flags: Flags,
}

impl Up {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<()> {
        output::start_log()?;
        abort_on_panic();
        let mut stop = StopSignals::catch().context("cannot catch signals")?;
        let lock = directory.lock()?;
        let settings = self.flags.apply(directory.read()?.unwrap_or_default())?;
        // A rehearsal, so that a taken port or a bad certificate shows before any drive is touched.
        Sockets::bind(&settings, varve_nbd::MIN_MEMORY_BYTES).await?;
        let token = lock.token()?;

        let config = varve_node::Config {
            dir: directory.path().to_owned(),
            drives: self.drives,
            memory_bytes: settings.memory_bytes,
            cores: settings.cores,
            index_cache_bytes: settings.index_cache_bytes,
            cluster: None,
        };
        let node = tokio::select! {
            node = start_node(config) => node?,
            () = stop.next() => return Err(Error::unavailable("stopped before the node was ready")),
        };
        let serving = Serving { node: &node, lock: &lock, settings, token, output };
        let served = serving.run(&self.volumes, &mut stop).await;
        tokio::select! {
            () = node.stop() => served,
            () = stop.next() => Err(Error::unavailable("stopped without a checkpoint; no acknowledged write is lost")),
        }
    }
}

async fn start_node(config: varve_node::Config) -> Result<Node> {
    let progress = Progress::default();
    let bar = Bar::new("Zeroing new drives");
    let mut start = std::pin::pin!(Node::start(config, progress.clone()));
    loop {
        if let Ok(node) = tokio::time::timeout(POLL_INTERVAL, &mut start).await {
            return Ok(node?);
        }
        let (done_bytes, total_bytes) = progress.get();
        bar.set(done_bytes, total_bytes);
    }
}

/// The part of `up` between the node's start and its stop.
struct Serving<'a> {
    node: &'a Node,
    lock: &'a Lock<'a>,
    settings: Settings,
    token: Token,
    output: Output,
}

impl Serving<'_> {
    async fn run(self, wanted: &[(String, u64)], stop: &mut StopSignals) -> Result<()> {
        let Serving { node, lock, settings, token, output } = self;
        let Sockets { admin, nbd, endpoints } = Sockets::bind(&settings, node.gateway_memory_bytes()).await?;
        let volume_uris = nbd_uris(&endpoints, settings.nbd_tls);
        let volumes = ensure_volumes(node, wanted, &volume_uris).await?;
        lock.write(&settings)?;
        lock.write(&endpoints)?;

        let scrub_every = settings.scrub_every();
        let nbd = nbd.serve(node.cores());
        let config = varve_admin::Config { token, volume_uris, join_tokens: None, scrub_every };
        let admin = admin.map(|listener| varve_admin::Server::start(listener, node.clone(), config));
        let schedule =
            scrub_every.map(|every| tokio::spawn(varve_admin::scrub_on_schedule(node.clone(), every)));
        announce(&node.report().await, &endpoints, &volumes, output);

        stop.next().await;
        tracing::info!("stopping");
        if let Some(schedule) = schedule {
            schedule.abort();
        }
        if let Some(admin) = admin {
            admin.stop().await;
        }
        nbd.stop().await;
        Ok(())
    }
}

async fn ensure_volumes(node: &Node, wanted: &[(String, u64)], uris: &VolumeUris) -> Result<Vec<Volume>> {
    let mut volumes = Vec::new();
    for (name, size_bytes) in wanted {
        let info = match node.volume(name).await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                node.create_volume(name, *size_bytes, None, None).await?
            }
            found => found?,
        };
        if info.online && info.size_bytes < *size_bytes {
            let size = bytes(info.size_bytes);
            tracing::warn!("volume {name} exists, and stays at {size}; `varve volume grow` makes it larger");
        }
        volumes.push(Volume { uris: uris(name), info });
    }
    Ok(volumes)
}

fn announce(report: &Report, endpoints: &Endpoints, volumes: &[Volume], output: Output) {
    #[derive(Serialize)]
    struct Ready<'a> {
        ready: bool,
        #[serde(flatten)]
        endpoints: &'a Endpoints,
        io_engine: &'a str,
        failures_survived: Option<u32>,
        volumes: &'a [Volume],
    }
    let pool = report.pools.iter().find(|pool| pool.name == "default");
    let mut lines = Vec::from_iter(pool.map(|pool| format!("Pool default {}.", health::protection(pool))));
    for problem in health::assess(report).problems {
        if problem.severity != Severity::Notice || problem.code == "no_io_uring" {
            lines.push(format!("{} {}", problem.message, problem.advice));
        }
    }
    for Volume { info: VolumeInfo { name, size_bytes, online, .. }, uris } in volumes {
        let size = if *online { bytes(*size_bytes) } else { "offline".to_owned() };
        lines.extend(uris.iter().map(|uri| format!("Volume {name} ({size}) is at {uri}")));
    }
    let places = [
        endpoints.nbd.map(|address| format!("NBD on {address}")),
        endpoints.nbd_socket.as_ref().map(|path| format!("NBD on {}", path.display())),
        Some(
            endpoints
                .admin
                .map_or("admin API off".to_owned(), |address| format!("admin API on http://{address}")),
        ),
    ];
    lines.push(format!("ready: {}", places.into_iter().flatten().collect::<Vec<_>>().join(", ")));

    if output.json {
        lines.iter().for_each(|line| output::note(line));
    }
    let failures_survived = pool.map(|pool| pool.failures_survived);
    let ready = Ready { ready: true, endpoints, io_engine: &report.io_engine, failures_survived, volumes };
    // A node serves on although nobody reads what it prints.
    if let Err(error) = output.show(&ready, lines) {
        tracing::warn!("{}", error.message);
    }
}

/// A core that has panicked would leave its clients waiting for ever. Release builds abort anyway.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn catch() -> std::io::Result<StopSignals> {
        Ok(StopSignals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
