//! The flags that make a node one of a cluster, and the wait for that cluster at a start.
//!
//! Invariant: giving the same flags again changes nothing, so one command line serves for every start.

use crate::args;
use crate::directory::{Directory, Lock, Waiting};
use crate::error::{Context, Error, Result};
use crate::output::POLL_INTERVAL;
use crate::settings::{ClusterSettings, Settings};
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use varve_admin::JoinTokens;
use varve_admin::wire::JoinToken;
use varve_node::{DriveSpec, Membership, Node};
use varve_quorum::{Charter, Claim, Cluster, External, Standing, Terms, Token};

const DEFAULT_PREFIX: &str = "varve/";
const MAX_PEM_BYTES: u64 = 32 << 10;

/// What is chosen when a cluster is made or recovered.
#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct TermFlags {
    /// Nodes still prove who they are, but send data in the clear. Fixed when the cluster is made
    #[arg(long)]
    no_wire_encryption: bool,
    /// Keep the cluster's state in an existing etcd. Nodes that join learn of it
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    etcd: Vec<String>,
    /// The authority that signed that etcd's certificates, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd", value_parser = args::path)]
    etcd_ca: Option<PathBuf>,
    /// The client certificate for that etcd, as PEM
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"], value_parser = args::path)]
    etcd_cert: Option<PathBuf>,
    /// The client's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert", value_parser = args::path)]
    etcd_key: Option<PathBuf>,
    /// Where in that etcd the cluster's keys go [default: varve/]
    #[arg(long, value_name = "PREFIX", requires = "etcd", value_parser = args::name)]
    etcd_prefix: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Forming {
    /// Make this machine the first node of a cluster. Its data stays in place
    #[arg(long)]
    cluster: bool,
    /// Join the cluster on which `varve node token` gave this token
    #[arg(
        long,
        value_name = "TOKEN",
        env = "VARVE_JOIN",
        hide_env_values = true,
        conflicts_with = "cluster"
    )]
    join: Option<String>,
    /// This node's name, remembered from then on [default: node1, node2, ...]
    #[arg(long, alias = "name", value_name = "NAME")]
    node_name: Option<String>,
    /// The rack that this node is in, remembered from then on
    #[arg(long, value_name = "NAME")]
    rack: Option<String>,
    /// Where another node is now, for a start after all addresses have changed
    #[arg(long = "peer", value_name = "IP[:PORT]", value_delimiter = ',', value_parser = peer)]
    peers: Vec<SocketAddr>,
    #[command(flatten)]
    terms: TermFlags,
}

fn peer(text: &str) -> args::Parsed<SocketAddr> {
    let bare = text.trim().parse::<IpAddr>().map(|ip| SocketAddr::new(ip, ClusterSettings::default().port));
    bare.or_else(|_| text.trim().parse())
        .map_err(|_| "write an address such as 192.0.2.11 or 192.0.2.11:9401".to_owned())
}

fn read_pem(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_string(&mut text));
    if read.context(format_args!("cannot read {}", path.display()))? as u64 > MAX_PEM_BYTES {
        let (path, limit) = (path.display(), MAX_PEM_BYTES >> 10);
        return Err(Error::invalid(format!(
            "{path} is over {limit} KiB; give a file with only what etcd needs"
        )));
    }
    Ok(text)
}

impl TermFlags {
    pub fn any(&self) -> bool {
        self.no_wire_encryption || !self.etcd.is_empty()
    }

    /// A flag that is absent keeps what the cluster has.
    pub fn apply(&self, old: Option<Terms>) -> Result<Terms> {
        if self.no_wire_encryption && old.as_ref().is_some_and(|old| old.encrypts) {
            return Err(Error::invalid(
                "this cluster was made with wire encryption, which cannot be turned off; leave out --no-wire-encryption",
            ));
        }
        let mut terms = old.unwrap_or(Terms { encrypts: !self.no_wire_encryption, external: None });
        if self.etcd.is_empty() {
            return Ok(terms);
        }
        let urls: Vec<_> = self.etcd.iter().map(|url| url.trim().to_owned()).collect();
        let old = terms.external.take();
        let prefix = self.etcd_prefix.as_ref().map(|prefix| format!("{}/", prefix.trim_end_matches('/')));
        let prefix =
            prefix.or(old.as_ref().map(|old| old.prefix.clone())).unwrap_or(DEFAULT_PREFIX.to_owned());
        let old = old.filter(|_| urls.iter().any(|url| url.starts_with("https:")));
        let (authorities, identity) = old.map_or((None, None), |old| (old.authorities, old.identity));
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_pem).transpose();
        terms.external = Some(External {
            urls,
            prefix,
            authorities: read(&self.etcd_ca)?.or(authorities),
            identity: read(&self.etcd_cert)?.zip(read(&self.etcd_key)?).or(identity),
        });
        Ok(terms)
    }
}

impl Forming {
    /// Founds or joins a cluster if the directory is not yet in one. `None` for a single machine.
    pub async fn enter(
        &self,
        lock: &Lock<'_>,
        settings: &Settings,
        drives: &[DriveSpec],
    ) -> Result<Option<Cluster>> {
        self.check_names()?;
        let token = self.join.as_deref().map(str::parse::<Token>).transpose()?;
        let (directory, site) = (lock.directory(), settings.site(lock.directory().path()));
        let charter = match (Charter::read(directory.path())?, token) {
            (Some(charter), Some(token)) if !charter.made(&token)? => {
                let path = directory.path().display();
                let message =
                    format!("{path} is a node of another cluster than the token's; join with an empty --dir");
                return Err(Error::new("conflict", message));
            }
            (Some(mut charter), _) => {
                if let Some(external) = self.terms.apply(Some(charter.terms()))?.external {
                    charter.set_external(external).await?;
                }
                charter
            }
            (None, Some(_)) if self.terms.any() => {
                return Err(Error::usage(
                    "a node that joins learns --etcd and --no-wire-encryption from the cluster; leave them out",
                ));
            }
            (None, Some(token)) => varve_quorum::join(site.clone(), token, claims(drives).await).await?,
            (None, None) if self.cluster || !self.terms.etcd.is_empty() => {
                varve_quorum::found(site.clone(), self.terms.apply(None)?, &claims(drives).await).await?
            }
            (None, None) => return self.refuse_on_a_single_machine().map(|()| None),
        };
        let cluster = Cluster::start(site, charter, self.peers.clone()).await?;
        lock.write(&directory.read::<Settings>()?.unwrap_or_default().placed_as(settings))?;
        Ok(Some(cluster))
    }

    fn check_names(&self) -> Result<()> {
        for (what, name) in [("node", &self.node_name), ("rack", &self.rack)] {
            name.as_ref().map(|name| varve_node::check_name(what, name)).transpose()?;
        }
        if self.node_name.as_ref().is_some_and(|name| name.parse::<u32>().is_ok()) {
            return Err(Error::invalid("a node's name cannot be a number, which would be taken for its id"));
        }
        Ok(())
    }

    fn refuse_on_a_single_machine(&self) -> Result<()> {
        let flags = [
            ("--no-wire-encryption", self.terms.no_wire_encryption),
            ("--node-name", self.node_name.is_some()),
            ("--rack", self.rack.is_some()),
            ("--peer", !self.peers.is_empty()),
        ];
        match flags.into_iter().find(|(_, given)| *given) {
            Some((flag, _)) => {
                Err(Error::usage(format!("{flag} is for a node of a cluster; add --cluster or --join TOKEN")))
            }
            None => Ok(()),
        }
    }

    pub fn membership(&self, cluster: &Cluster, settings: &Settings) -> Membership {
        cluster.membership(settings.listen.to_string(), self.node_name.clone(), self.rack.clone())
    }
}

/// A path that holds no readable drive claims nothing. The node's start says what is wrong with it.
async fn claims(drives: &[DriveSpec]) -> Vec<Claim> {
    let mut claims = Vec::new();
    for DriveSpec { path, wipe, .. } in drives {
        if let Ok(share) = Node::read_share(std::slice::from_ref(path)).await {
            claims.push(Claim {
                path: path.clone(),
                cluster: share.map().cluster,
                node: share.host(),
                wipe: *wipe,
            });
        }
    }
    claims
}

pub fn join_tokens(directory: &Directory) -> JoinTokens {
    let dir = directory.path().to_owned();
    Box::new(move |life| {
        let invitation = varve_quorum::make_token(&dir, life)?;
        Ok(JoinToken { token: invitation.token, expires_unix: invitation.expires_unix })
    })
}

/// Runs `start` once the cluster state allows it, and meanwhile says what the node waits for, in the
/// log and to the other commands. `None` if the node has been removed.
pub async fn start_in(
    cluster: &Cluster,
    lock: &Lock<'_>,
    start: impl Future<Output = Result<Node>>,
) -> Result<Option<Node>> {
    let mut said = None;
    let mut look = async || {
        let standing = cluster.standing().await;
        let reason = match &standing {
            Standing::Waiting(reason) | Standing::Recovering(reason) => Some(reason.clone()),
            Standing::Ready | Standing::Removed => None,
        };
        if reason != said {
            match reason.clone().inspect(|reason| tracing::warn!("{reason}")) {
                Some(reason) => lock.write(&Waiting { reason })?,
                None => lock.remove::<Waiting>()?,
            }
            said = reason;
        }
        Ok::<_, Error>(standing)
    };
    loop {
        match look().await? {
            Standing::Removed => return Ok(None),
            Standing::Waiting(_) => tokio::time::sleep(POLL_INTERVAL).await,
            Standing::Ready | Standing::Recovering(_) => break,
        }
    }
    let keep_looking = async {
        loop {
            tokio::time::sleep(POLL_INTERVAL * 5).await;
            if let Err(error) = look().await {
                return error;
            }
        }
    };
    let node = tokio::select! {
        node = start => node?,
        error = keep_looking => return Err(error),
    };
    lock.remove::<Waiting>()?;
    cluster.attach(node.clone()).await?;
    Ok(Some(node))
}
