//! Accepts admin connections. All that an unauthenticated peer can hold is bounded in size and time.

use crate::guard::{self, Guard, MAX_OPERATIONS};
use crate::routes::{self, Api};
use crate::token::Token;
use crate::wire::JoinToken;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use varve_listen::Acceptor;
use varve_node::{MountKey, Node};

const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long a node that has left its cluster answers on, so that whoever waits for that learns of it.
const LINGER: Duration = Duration::from_secs(2);

/// Gives the URIs of `VOLUME` or `VOLUME@SNAPSHOT`. Only the binary knows which gateways run.
pub type VolumeUris = Box<dyn Fn(&str) -> Vec<String> + Send + Sync>;

/// Makes a token with which a machine can join the cluster for so long.
pub type JoinTokens = Box<dyn Fn(Duration) -> Result<JoinToken, varve_node::Error> + Send + Sync>;

/// How clients reach this node's buckets.
pub struct ObjectGateway {
    /// Such as `http://127.0.0.1:9000`, unless the port is off.
    pub url: Option<String>,
    pub region: String,
}

/// Makes the tokens that `varve mount` takes.
pub trait Mounts: Send + Sync {
    /// Where a mount first asks. Fails if no node has that port on.
    fn addresses(&self) -> Result<Vec<SocketAddr>, varve_node::Error>;

    fn token(&self, share: &str, key: &MountKey, addresses: Vec<SocketAddr>) -> String;
}

/// How clients reach this node's shares.
pub struct ShareGateways {
    /// Unless the port is off.
    pub nfs: Option<SocketAddr>,
    pub mounts: Arc<dyn Mounts>,
    pub smb: varve_smb::Smb,
}

pub struct Config {
    pub token: Token,
    pub volume_uris: VolumeUris,
    pub objects: ObjectGateway,
    pub shares: ShareGateways,
    /// How initiators reach the cluster.
    pub site: Arc<dyn varve_fabric::Site>,
    pub watch: Arc<crate::Watch>,
    /// If it is required, plain HTTP is taken only from this machine.
    pub tls: varve_listen::Security,
    /// `None` on a single machine.
    pub join_tokens: Option<JoinTokens>,
    /// Reported in the status; [`crate::scrub_on_schedule`] keeps to it.
    pub scrub_every: Option<Duration>,
}

pub struct Server {
    node: Node,
    acceptor: JoinHandle<()>,
    operations: Arc<Semaphore>,
}

impl Server {
    /// Serves on the current tokio runtime.
    pub fn start(listener: Acceptor, node: Node, config: Config) -> Server {
        let operations = Arc::new(Semaphore::new(MAX_OPERATIONS as usize));
        let known = node.clone();
        let authenticate = Arc::new(move |secret: &str| known.authenticate(secret));
        let guard = Guard { token: config.token.clone(), authenticate, operations: operations.clone() };
        let tls = config.tls.clone();
        let router = routes::router(Api::new(node.clone(), config))
            .layer(axum::middleware::from_fn_with_state(guard, guard::admit));
        Server {
            node: node.clone(),
            acceptor: tokio::spawn(crate::entrance::accept(
                listener,
                tls,
                node,
                crate::dashboard::router().fallback_service(router),
            )),
            operations,
        }
    }

    /// Takes no more requests, and gives those in hand a few seconds to end. One that takes longer,
    /// such as zeroing a drive, is left as a crash would leave it, which the node is built to bear.
    pub async fn stop(self) {
        let roster = self.node.roster();
        if roster.nodes.iter().all(|(node, _)| node.id != roster.this.0) {
            tokio::time::sleep(LINGER).await;
        }
        let idle = tokio::time::timeout(STOP_GRACE, self.operations.acquire_many(MAX_OPERATIONS)).await;
        if idle.is_err() {
            tracing::warn!("stopping with admin requests unfinished");
        }
        self.operations.close();
        self.acceptor.abort();
    }
}
