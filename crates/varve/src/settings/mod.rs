//! What `varve up` remembers from one start to the next. The node itself remembers its drives.

mod admin;
mod files;
mod objects;
mod san;
mod tls;

pub use files::{MOUNT_PORT, NFS_PORT, SMB_PORT};
pub use tls::TlsMode;

use crate::args::{self, Optional, or_word, size};
use crate::directory::Versioned;
use crate::error::{Error, Result};
use admin::{AdminFlags, AdminSettings};
use files::{FileFlags, FileSettings};
use objects::{ObjectFlags, ObjectSettings};
use san::{SanFlags, SanSettings};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;
use varve_node::SecretSpec;
use varve_quorum::Site;

/// etcd advises against more than the larger.
const ETCD_QUOTAS: std::ops::RangeInclusive<u64> = 16 << 20..=8 << 30;

/// `None` is `off`, or the node's own choice for `cores` and `index_cache_bytes`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The directory checks and writes it; here it only has to be a known field.
    #[serde(skip_serializing)]
    version: IgnoredAny,
    pub listen: IpAddr,
    pub memory_bytes: u64,
    pub cores: Option<usize>,
    pub index_cache_bytes: Option<u64>,
    pub admin_port: Option<u16>,
    pub nbd_port: Option<u16>,
    pub nbd_socket: Option<PathBuf>,
    pub nbd_tls: TlsMode,
    pub nbd_tls_cert: Option<PathBuf>,
    pub nbd_tls_key: Option<PathBuf>,
    pub nbd_tls_client_ca: Option<PathBuf>,
    pub scrub_every_seconds: Option<NonZeroU64>,
    /// At most one of these is set. With neither, Varve makes a secret in the node's directory.
    pub secret_file: Option<PathBuf>,
    pub secret_command: Option<String>,
    pub files: FileSettings,
    pub san: SanSettings,
    /// Left out until it is changed, so that a node can go back to a release that does not know it.
    #[serde(skip_serializing_if = "AdminSettings::is_default")]
    pub admin: AdminSettings,
    pub s3: ObjectSettings,
    pub cluster: ClusterSettings,
}

/// They mean nothing on a single machine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterSettings {
    /// `None` is the same as for clients.
    pub listen: Option<IpAddr>,
    pub port: u16,
    pub etcd_peer_port: u16,
    pub etcd_client_port: u16,
    pub etcd_quota_bytes: u64,
}

impl Default for ClusterSettings {
    fn default() -> ClusterSettings {
        ClusterSettings {
            listen: None,
            port: 9401,
            etcd_peer_port: 9402,
            etcd_client_port: 9403,
            etcd_quota_bytes: 2 << 30,
        }
    }
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            version: IgnoredAny,
            listen: Ipv4Addr::LOCALHOST.into(),
            memory_bytes: 1 << 30,
            cores: None,
            index_cache_bytes: None,
            admin_port: Some(9400),
            nbd_port: Some(10809),
            nbd_socket: None,
            nbd_tls: TlsMode::Off,
            nbd_tls_cert: None,
            nbd_tls_key: None,
            nbd_tls_client_ca: None,
            scrub_every_seconds: NonZeroU64::new(7 * 86_400),
            secret_file: None,
            secret_command: None,
            files: FileSettings::default(),
            san: SanSettings::default(),
            admin: AdminSettings::default(),
            s3: ObjectSettings::default(),
            cluster: ClusterSettings::default(),
        }
    }
}

impl Versioned for Settings {
    const FILE: &str = "settings.json";
    const VERSION: u64 = 1;
}

impl Settings {
    pub fn site(&self, dir: &Path) -> Site {
        let cluster = &self.cluster;
        Site {
            dir: dir.to_owned(),
            address: SocketAddr::new(cluster.listen.unwrap_or(self.listen), cluster.port),
            peer_port: cluster.etcd_peer_port,
            client_port: cluster.etcd_client_port,
            quota_bytes: cluster.etcd_quota_bytes,
        }
    }

    /// These settings, at the addresses of `other`.
    pub fn placed_as(self, other: &Settings) -> Settings {
        Settings { listen: other.listen, cluster: other.cluster, ..self }
    }

    pub fn secret(&self, dir: &Path) -> SecretSpec {
        let given = self
            .secret_command
            .clone()
            .map(SecretSpec::Command)
            .or(self.secret_file.clone().map(SecretSpec::File));
        given.unwrap_or(SecretSpec::Own(dir.to_owned()))
    }

    pub fn scrub_every(&self) -> Option<Duration> {
        self.scrub_every_seconds.map(|seconds| Duration::from_secs(seconds.get()))
    }

    pub fn nbd_tls(&self) -> Result<Option<varve_nbd::Tls>> {
        let pair = self.nbd_tls_cert.clone().zip(self.nbd_tls_key.clone());
        self.nbd_tls.with_files(("NBD", "--nbd-tls"), pair, self.nbd_tls_client_ca.clone())
    }
}

/// The settings that say where a node is. `varve recover` takes them too.
#[derive(clap::Args)]
#[command(next_help_heading = "Settings, remembered for later starts")]
pub struct PlaceFlags {
    /// The address that all gateways and the admin API bind to [default: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    pub listen: Option<IpAddr>,
    /// The address for traffic between nodes, or `auto` for that of --listen [default: auto]
    #[arg(long, value_name = "IP|auto", value_parser = or_word("auto", ip_address))]
    pub cluster_listen: Option<Optional<IpAddr>>,
    /// The port for traffic between nodes [default: 9401]
    #[arg(long, value_name = "PORT", value_parser = fixed_port)]
    cluster_port: Option<u16>,
    /// The port on which this node's etcd member hears the others [default: 9402]
    #[arg(long, value_name = "PORT", value_parser = fixed_port)]
    etcd_peer_port: Option<u16>,
    /// The port on which this node's etcd member serves the nodes [default: 9403]
    #[arg(long, value_name = "PORT", value_parser = fixed_port)]
    etcd_client_port: Option<u16>,
    /// The size at which this node's etcd member stops taking writes, from 16M to 8G [default: 2G]
    #[arg(long, value_name = "SIZE", num_args = 1..=2, action = clap::ArgAction::Set)]
    etcd_quota: Option<Vec<String>>,
}

fn ip_address(text: &str) -> args::Parsed<IpAddr> {
    text.trim().parse().map_err(|_| "write an IP address such as 192.0.2.11".to_owned())
}

/// Other nodes remember it, so it cannot be any free one.
fn fixed_port(text: &str) -> args::Parsed<u16> {
    text.trim().parse().ok().filter(|&port| port > 0).ok_or("write a port from 1 to 65535".to_owned())
}

impl PlaceFlags {
    pub fn any(&self) -> bool {
        let ports = self.cluster_port.or(self.etcd_peer_port).or(self.etcd_client_port);
        self.listen.is_some() || self.cluster_listen.is_some() || ports.is_some() || self.etcd_quota.is_some()
    }

    pub fn apply(self, old: Settings) -> Result<Settings> {
        let kept = old.cluster;
        let cluster = ClusterSettings {
            listen: or_old(self.cluster_listen, kept.listen),
            port: self.cluster_port.unwrap_or(kept.port),
            etcd_peer_port: self.etcd_peer_port.unwrap_or(kept.etcd_peer_port),
            etcd_client_port: self.etcd_client_port.unwrap_or(kept.etcd_client_port),
            etcd_quota_bytes: self
                .etcd_quota
                .map_or(Ok(kept.etcd_quota_bytes), |words| size::parse_words(&words))?,
        };
        if !ETCD_QUOTAS.contains(&cluster.etcd_quota_bytes) {
            return Err(Error::usage("--etcd-quota takes a size from 16M to 8G"));
        }
        let ports = [cluster.port, cluster.etcd_peer_port, cluster.etcd_client_port];
        if BTreeSet::from(ports).len() < ports.len() {
            return Err(Error::usage("--cluster-port, --etcd-peer-port and --etcd-client-port must differ"));
        }
        Ok(Settings { listen: self.listen.unwrap_or(old.listen), cluster, ..old })
    }
}

fn or_old<T>(flag: Option<Optional<T>>, old: Option<T>) -> Option<T> {
    flag.map_or(old, |Optional(new)| new)
}

/// The flags that change a setting. One that is absent keeps what was remembered.
#[derive(clap::Args)]
#[command(next_help_heading = "Settings, remembered for later starts")]
pub struct Flags {
    #[command(flatten)]
    place: PlaceFlags,
    /// The budget for all caches and buffers [default: 1G]
    #[arg(long, value_name = "SIZE", num_args = 1..=2, action = clap::ArgAction::Set)]
    memory: Option<Vec<String>>,
    /// How many cores to use [default: all]
    #[arg(long, value_name = "N|all", value_parser = or_word("all", args::positive))]
    cores: Option<Optional<usize>>,
    /// The part of --memory that caches the index, or `auto` [default: auto]
    #[arg(long, value_name = "SIZE", num_args = 1..=2, action = clap::ArgAction::Set)]
    index_cache: Option<Vec<String>>,
    /// 0 takes any free port. With `off`, no other command can reach the node [default: 9400]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    admin_port: Option<Optional<u16>>,
    /// 0 takes any free port [default: 10809]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    nbd_port: Option<Optional<u16>>,
    /// Serve NBD on a Unix socket too [default: off]
    #[arg(long, value_name = "PATH|off", value_parser = or_word("off", args::path))]
    nbd_socket: Option<Optional<PathBuf>>,
    /// Whether NBD clients on TCP use TLS [default: required, once a certificate is given]
    #[arg(long, value_name = "MODE")]
    nbd_tls: Option<TlsMode>,
    /// The server's certificate chain, as PEM
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    nbd_tls_cert: Option<PathBuf>,
    /// The server's private key, as PEM
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    nbd_tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate that this authority signed [default: off]
    #[arg(long, value_name = "FILE|off", value_parser = or_word("off", args::path))]
    nbd_tls_client_ca: Option<Optional<PathBuf>>,
    /// The time from the end of one scrub to the next, such as 12h or 30d [default: 7d]
    #[arg(long, value_name = "INTERVAL|off", value_parser = or_word("off", args::interval))]
    scrub_every: Option<Optional<Duration>>,
    /// The file with the secret that wraps encrypted tenants' keys. With `auto`, Varve makes one in the node's
    /// directory, and shares it with the other nodes [default: auto]
    #[arg(long, value_name = "FILE|auto", value_parser = or_word("auto", args::path))]
    secret_file: Option<Optional<PathBuf>>,
    /// A shell command that prints the secret instead, such as a KMS client
    #[arg(long, value_name = "COMMAND", value_parser = args::name, conflicts_with = "secret_file")]
    secret_command: Option<String>,
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    san: SanFlags,
    #[command(flatten)]
    admin: AdminFlags,
    #[command(flatten)]
    s3: ObjectFlags,
}

impl Flags {
    pub fn apply(self, old: Settings) -> Result<Settings> {
        let old = self.place.apply(old)?;
        let gives_client_ca = matches!(self.nbd_tls_client_ca, Some(Optional(Some(_))));
        let gives_pair = self.nbd_tls_cert.is_some() || self.nbd_tls_key.is_some();
        let index_cache = self.index_cache.map(|words| or_word("auto", size::parse)(&words.join(" ")));
        let scrub_every = or_old(self.scrub_every, old.scrub_every());
        Ok(Settings {
            version: IgnoredAny,
            listen: old.listen,
            cluster: old.cluster,
            memory_bytes: self.memory.map_or(Ok(old.memory_bytes), |words| size::parse_words(&words))?,
            cores: or_old(self.cores, old.cores),
            index_cache_bytes: or_old(index_cache.transpose().map_err(Error::usage)?, old.index_cache_bytes),
            admin_port: or_old(self.admin_port, old.admin_port),
            nbd_port: or_old(self.nbd_port, old.nbd_port),
            nbd_socket: or_old(self.nbd_socket, old.nbd_socket),
            nbd_tls: old.nbd_tls.after("--nbd-tls", self.nbd_tls, gives_pair, gives_client_ca)?,
            nbd_tls_cert: self.nbd_tls_cert.or(old.nbd_tls_cert),
            nbd_tls_key: self.nbd_tls_key.or(old.nbd_tls_key),
            nbd_tls_client_ca: or_old(self.nbd_tls_client_ca, old.nbd_tls_client_ca),
            scrub_every_seconds: scrub_every.and_then(|every| NonZeroU64::new(every.as_secs())),
            secret_command: self
                .secret_command
                .clone()
                .or(old.secret_command.filter(|_| self.secret_file.is_none())),
            secret_file: or_old(self.secret_file, old.secret_file).filter(|_| self.secret_command.is_none()),
            files: self.files.apply(old.files),
            san: self.san.apply(old.san),
            admin: self.admin.apply(old.admin)?,
            s3: self.s3.apply(old.s3)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::Directory;
    use clap::{Args, FromArgMatches};

    fn flags(line: &str) -> Flags {
        let command = Flags::augment_args(clap::Command::new("up")).no_binary_name(true);
        Flags::from_arg_matches(&command.get_matches_from(line.split_whitespace())).unwrap()
    }

    /// The settings after one start for each line of flags.
    fn after(starts: &[&str]) -> Settings {
        let scratch = tempfile::tempdir().unwrap();
        let directory = Directory::locate(Some(scratch.path().to_owned()), true).unwrap();
        for line in starts {
            let settings = flags(line).apply(directory.read().unwrap().unwrap_or_default()).unwrap();
            directory.lock().unwrap().write(&settings).unwrap();
        }
        directory.read().unwrap().unwrap()
    }

    #[test]
    fn flags_are_remembered_until_changed() {
        let settings = after(&["--memory 2 GB --nbd-port off --scrub-every off --cores 4", "--cores 2", ""]);
        let expected = Settings {
            memory_bytes: 2 << 30,
            nbd_port: None,
            scrub_every_seconds: None,
            cores: Some(2),
            ..Settings::default()
        };
        assert_eq!(settings, expected);
    }

    #[test]
    fn a_word_returns_a_setting_to_its_default() {
        let starts =
            ["--cores 1 --index-cache 8M --nbd-socket s", "--cores all --index-cache auto --nbd-socket off"];
        assert_eq!(after(&starts), Settings::default());
    }

    #[test]
    fn tls_is_never_weaker_than_asked() {
        let pair = "--nbd-tls-cert c --nbd-tls-key k";
        let tls = |starts: &[&str]| after(starts).nbd_tls();
        assert!(tls(&[pair]).unwrap().unwrap().required);
        assert!(!tls(&[pair, "--nbd-tls optional"]).unwrap().unwrap().required);
        assert!(tls(&[pair, "--nbd-tls off"]).unwrap().is_none());
        assert!(tls(&[pair, "--nbd-tls-client-ca a", pair]).unwrap().unwrap().client_ca.is_some());
        for half in ["--nbd-tls required", "--nbd-tls-cert c", "--nbd-tls-key k", "--nbd-tls-client-ca a"] {
            assert!(tls(&[half]).is_err(), "{half}");
        }
        assert!(tls(&[pair, "--nbd-tls optional --nbd-tls-client-ca a"]).is_err());
        assert!(flags("--nbd-tls off --nbd-tls-client-ca a").apply(after(&[pair])).is_err());
    }

    #[test]
    fn domains_are_replaced_together() {
        let both = "--s3-domain S3.Example. --s3-domain b --s3-region here";
        assert_eq!(after(&[both, "--s3-port off"]).s3.domains, ["s3.example", "b"]);
        assert_eq!(after(&[both, "--s3-domain c"]).s3.domains, ["c"]);
        assert_eq!(after(&[both, "--s3-domain off --s3-region us-east-1"]), Settings::default());
        assert!(flags("--s3-domain off --s3-domain a").apply(Settings::default()).is_err());
    }

    #[test]
    fn the_cluster_address_follows_the_clients_unless_it_is_given() {
        let address = |starts: &[&str]| after(starts).site(Path::new("/")).address.to_string();
        assert_eq!(address(&["--listen 127.0.0.2", "--listen 127.0.0.3"]), "127.0.0.3:9401");
        assert_eq!(address(&["--cluster-listen ::1 --cluster-port 7", "--listen 127.0.0.3"]), "[::1]:7");
        assert_eq!(address(&["--cluster-listen ::1", "--cluster-listen auto"]), "127.0.0.1:9401");
        for line in ["--cluster-port 9403", "--etcd-quota 1M", "--etcd-quota 9G"] {
            assert!(flags(line).apply(Settings::default()).is_err(), "{line}");
        }
    }
}
