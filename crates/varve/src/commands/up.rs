//! `varve up`: runs a node until it is told to stop.
//!
//! Invariant: settings are remembered only once they have proved to work, so a start that fails on a
//! bad flag leaves the next plain `varve up` as it would have been. In a cluster the addresses have
//! proved that once they are bound, and are remembered then, because other nodes are told of them.

use crate::args::{self, drive::SYNTAX};
use crate::directory::{Directory, Endpoints, Lock};
use crate::error::{Context, Error, Result};
use crate::floating::Keeping;
use crate::forming::{self, Forming};
use crate::gateways::{Sockets, nbd_uris, public_ports, publish};
use crate::objects;
use crate::output::{self, Bar, Output, POLL_INTERVAL};
use crate::process::{self, StopSignals};
use crate::settings::{Flags, Settings};
use serde::Serialize;
use varve_admin::health::{self, Severity};
use varve_admin::wire::Dataset;
use varve_admin::words::{bytes, count};
use varve_admin::{ObjectGateway, Token, VolumeUris, Watch};
use varve_node::{DatasetInfo, DriveSpec, ErrorKind, Node, Progress, Report};
use varve_quorum::Cluster;

#[derive(clap::Args)]
#[command(after_help = "\
With no drives, the node keeps its data in a file in its directory. It prints a line starting `ready` once it \
serves, and stops on SIGTERM or SIGINT.

Examples:
  varve up --volume demo:10G
  varve up --drive /dev/nvme1n1 --drive /dev/nvme2n1 --drive /dev/nvme3n1 --memory 8G
  varve up --dir node2 --listen 127.0.0.12 --drive a.img,size=1G --drive b.img,size=1G
  varve up --cluster --listen 192.0.2.11 --drive /dev/nvme1n1
  varve up --join TOKEN --listen 192.0.2.12 --drive /dev/nvme1n1")]
pub struct Up {
    /// A device or a file, remembered from then on. A file that does not exist is created.
    /// `wipe` takes a drive that holds something else; `sparse` lets a file take space only as it fills
    #[arg(long = "drive", value_name = SYNTAX, value_parser = args::drive::parse)]
    drives: Vec<DriveSpec>,
    /// Create this volume in the default pool, unless it exists
    #[arg(long = "volume", value_name = "NAME:SIZE", value_parser = args::sized_volume)]
    volumes: Vec<(String, u64)>,
    /// How the log on stderr is written
    #[arg(long, default_value = "text")]
    log_format: LogFormat,
    #[command(flatten)]
    forming: Forming,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// Why a node no longer runs.
enum Ending {
    Stopped,
    Removed,
    /// Another node has recovered the cluster.
    Superseded,
}

impl Up {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<()> {
        output::start_log(self.log_format == LogFormat::Json)?;
        process::abort_on_panic();
        process::raise_file_limit();
        let mut stop = StopSignals::catch().context("cannot catch signals")?;
        for (name, size_bytes) in &self.volumes {
            varve_volume::check_new(name, *size_bytes)?;
        }
        let lock = directory.lock()?;
        let settings = self.flags.apply(directory.read()?.unwrap_or_default())?;
        // A rehearsal, so that a taken port or a bad certificate shows before any drive is touched.
        Sockets::bind(&settings, varve_nbd::MIN_MEMORY_BYTES)?;
        let (token, tls) = (lock.token()?, crate::certificate::load(&lock, &settings)?);

        let cluster = tokio::select! {
            cluster = self.forming.enter(&lock, &settings, &self.drives) => cluster?,
            () = stop.next() => return Err(stopped_early()),
        };
        let config = varve_node::Config {
            dir: directory.path().to_owned(),
            drives: self.drives,
            memory_bytes: settings.memory_bytes,
            cores: settings.cores,
            secret: settings.secret(directory.path()),
            index_cache_bytes: settings.index_cache_bytes,
            cluster: cluster
                .as_ref()
                .map(|cluster| (cluster.state(), self.forming.membership(cluster, &settings))),
        };
        let run = Run {
            lock: &lock,
            cluster: cluster.as_ref(),
            settings,
            token,
            tls,
            volumes: self.volumes,
            output,
        };
        let Some(superseded) = cluster.as_ref().map(Cluster::superseded) else {
            return run.run(config, &mut stop).await.map(drop);
        };
        let ending = tokio::select! {
            ending = run.run(config, &mut stop) => ending,
            () = superseded => Ok(Ending::Superseded),
        };
        leave(cluster.expect("a single machine has returned"), ending).await
    }
}

async fn leave(cluster: Cluster, ending: Result<Ending>) -> Result<()> {
    match ending {
        Ok(Ending::Removed) => {
            tracing::info!("this node has been removed from the cluster");
            Ok(cluster.leave().await?)
        }
        Ok(Ending::Superseded) => {
            tracing::warn!("the cluster has been recovered on another node; starting again to take part");
            cluster.stop().await?;
            Err(process::start_again())
        }
        ending => {
            let stopped = cluster.stop().await;
            ending.and(stopped.map_err(Error::from))
        }
    }
}

fn stopped_early() -> Error {
    Error::unavailable("stopped before the node was ready")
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

/// The part of `up` from the node's start to its stop.
struct Run<'a> {
    lock: &'a Lock<'a>,
    cluster: Option<&'a Cluster>,
    settings: Settings,
    token: Token,
    tls: varve_listen::Security,
    volumes: Vec<(String, u64)>,
    output: Output,
}

impl Run<'_> {
    async fn run(self, config: varve_node::Config, stop: &mut StopSignals) -> Result<Ending> {
        let start = async {
            match self.cluster {
                Some(cluster) => forming::start_in(cluster, self.lock, start_node(config)).await,
                None => start_node(config).await.map(Some),
            }
        };
        let node = tokio::select! {
            node = start => node?,
            () = stop.next() => return Err(stopped_early()),
        };
        let Some(node) = node else { return Ok(Ending::Removed) };
        let ending = self.serve(&node, stop).await;
        tokio::select! {
            () = node.stop() => ending,
            () = stop.next() => Err(Error::unavailable("stopped without a checkpoint; no acknowledged write is lost")),
        }
    }

    async fn serve(self, node: &Node, stop: &mut StopSignals) -> Result<Ending> {
        let Run { lock, cluster, settings, token, tls, volumes, output } = self;
        let sockets = Sockets::bind(&settings, node.gateway_memory_bytes())?;
        let (aliases, Sockets { admin, nbd, san, files, objects, endpoints }) = (sockets.aliases(), sockets);
        let admin = admin.map(varve_listen::Port::listen).transpose().context("the admin socket")?;
        let volume_uris = nbd_uris(&endpoints, settings.nbd_tls);
        let volumes = tokio::select! {
            volumes = ensure_volumes(node, &volumes, &volume_uris) => volumes?,
            () = stop.next() => return Err(stopped_early()),
        };
        let (dir, encrypts) = (lock.directory().path(), cluster.map(Cluster::encrypts));
        lock.write(&settings)?;
        lock.write(&endpoints)?;

        let ports = public_ports(&settings, &endpoints);
        let publishing = if cluster.is_some() { Some(publish(node, ports).await) } else { None };
        let (files, shares) = files.serve(node, &settings, (dir, ports.mount), encrypts).await?;
        let fabric = san.serve(node, &settings, ports);
        let scrub_every = settings.scrub_every();
        let nbd = nbd.serve_volumes(node.cores());
        let web = objects.map(|port| port.serve(node, &settings));
        let url = endpoints.s3.map(|address| objects::url(address, settings.s3.tls));
        let objects = ObjectGateway { url, region: settings.s3.region.clone() };
        let join_tokens = cluster.map(|_| forming::join_tokens(lock.directory()));
        let (site, mut watching) = (fabric.site.clone(), tokio::task::JoinSet::new());
        let watch = Watch::start(
            node.clone(),
            dir.to_owned(),
            endpoints.admin,
            settings.admin.smartctl.clone(),
            &mut watching,
        );
        let config = varve_admin::Config {
            token,
            volume_uris,
            objects,
            shares,
            site,
            watch: watch.clone(),
            tls,
            join_tokens,
            scrub_every,
        };
        let admin = admin.map(|listener| varve_admin::Server::start(listener, node.clone(), config));
        let schedule =
            scrub_every.map(|every| tokio::spawn(varve_admin::scrub_on_schedule(node.clone(), every)));
        let addresses = Keeping::start(node, &settings, aliases);
        announce(&node.report().await, &settings, &endpoints, &volumes, output);
        process::announce_ready();

        let ending = tokio::select! {
            () = stop.next() => Ending::Stopped,
            () = node.removed() => Ending::Removed,
        };
        tracing::info!("stopping");
        [schedule, publishing].into_iter().flatten().for_each(|task| task.abort());
        drop(watching);
        tokio::join!(addresses.stop(), watch.save());
        if let Some(admin) = admin {
            admin.stop().await;
        }
        let stop_web = async {
            if let Some(web) = web {
                web.stop().await;
            }
        };
        tokio::join!(nbd.stop(), fabric.stop(), files.stop(), stop_web);
        Ok(ending)
    }
}

async fn ensure_volumes(node: &Node, wanted: &[(String, u64)], uris: &VolumeUris) -> Result<Vec<Dataset>> {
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
        volumes.push(Dataset { uris: uris(name), info });
    }
    Ok(volumes)
}

fn announce(
    report: &Report,
    settings: &Settings,
    endpoints: &Endpoints,
    volumes: &[Dataset],
    output: Output,
) {
    #[derive(Serialize)]
    struct Ready<'a> {
        ready: bool,
        #[serde(flatten)]
        endpoints: &'a Endpoints,
        io_engine: &'a str,
        failures_survived: Option<u32>,
        volumes: &'a [Dataset],
    }
    let pool = report.pools.iter().find(|pool| pool.name == "default");
    let mut lines = Vec::from_iter(pool.map(|pool| format!("Pool default {}.", health::protection(pool))));
    for problem in health::assess(report).problems {
        if problem.severity != Severity::Notice || problem.code == "no_io_uring" {
            lines.push(format!("{} {}", problem.message, problem.advice));
        }
    }
    for Dataset { info: DatasetInfo { name, size_bytes, online, .. }, uris } in volumes {
        let size = if *online { bytes(*size_bytes) } else { "offline".to_owned() };
        lines.extend(uris.iter().map(|uri| format!("Volume {name} ({size}) is at {uri}")));
        if endpoints.nbd.is_some() && !settings.listen.is_loopback() {
            lines
                .push(format!("Admit clients beyond loopback with: varve volume allow {name} --add NETWORK"));
        }
    }
    if let Some(own) = report.nodes.iter().find(|node| node.id == report.node && report.quorum.is_some()) {
        let size = count(report.nodes.len() as u64, "node");
        let advice = "`varve node token` gives a token with which to add one";
        lines.push(format!("This is {} at {}, in a cluster of {size}; {advice}.", own.name, own.address));
    }
    let scheme = if settings.listen.is_loopback() { "http" } else { "https" };
    let places = [
        endpoints.nbd.map(|address| format!("NBD on {address}")),
        endpoints.nbd_socket.as_ref().map(|path| format!("NBD on {}", path.display())),
        endpoints.iscsi.map(|address| format!("iSCSI on {address}")),
        endpoints.nvme.map(|address| format!("NVMe/TCP on {address}")),
        endpoints.nfs.map(|address| format!("NFS on {address}")),
        endpoints.mount.map(|address| format!("mounts on {address}")),
        endpoints.s3.map(|address| format!("S3 and Swift on {}", objects::url(address, settings.s3.tls))),
        Some(endpoints.admin.map_or("admin API off".to_owned(), |address| {
            format!("dashboard and admin API on {scheme}://{address}")
        })),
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
