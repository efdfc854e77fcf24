//! SMB 3: Samba's `smbd` over a `varve mount` of each exported share. It stores nothing that cannot be
//! written again from the shares' settings.
//!
//! One thread starts all the children, in a mount namespace of its own. So they end with the node
//! however it ends, no mount outlives them, and the machine's users cannot reach the mounts.

mod conf;
mod hash;
mod place;
mod process;
mod samba;
mod supervisor;

pub use hash::nt_hash;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use varve_io::{Result, error};
use varve_node::{MountKey, Node};

const SETTLE_TIME: Duration = Duration::from_secs(30);

/// Gives the token with which a share is mounted.
pub type Tokens = Box<dyn Fn(&str, &MountKey) -> Result<String> + Send>;

pub struct Config {
    /// Made when a share is first served.
    pub dir: PathBuf,
    /// `None` if the port is off.
    pub address: Option<SocketAddr>,
    pub tokens: Tokens,
}

#[derive(Clone, Copy, Default)]
struct Wish {
    /// Each rise asks for a new look at the exports.
    round: u64,
    stop: bool,
}

#[derive(Default)]
struct State {
    /// The last round after which nothing was still starting.
    round: u64,
    /// Each exported share that is known here, with its trouble.
    shares: BTreeMap<String, Option<String>>,
}

/// The handle on a node's SMB service.
#[derive(Clone)]
pub struct Smb {
    node: Node,
    address: Option<SocketAddr>,
    wish: Arc<watch::Sender<Wish>>,
    state: watch::Receiver<State>,
}

impl Smb {
    /// No process is started until a share is exported.
    pub fn start(node: Node, config: Config) -> std::io::Result<Smb> {
        let ((wish, wishes), (states, state)) =
            (watch::channel(Wish::default()), watch::channel(State::default()));
        let smb = Smb { node: node.clone(), address: config.address, wish: Arc::new(wish), state };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let run = move || runtime.block_on(supervisor::supervise(node, config, wishes, states));
        std::thread::Builder::new().name("smb".to_owned()).spawn(run)?;
        Ok(smb)
    }

    /// Where this machine's clients connect.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address.map(reachable)
    }

    /// Fails if this node lacks something that it needs to serve SMB.
    pub async fn check(&self) -> Result<()> {
        self.address.ok_or_else(port_is_off)?;
        let found = tokio::task::spawn_blocking(samba::Samba::find).await;
        found.map_err(|_| error!(Unavailable, "the node is stopping"))?.map(drop)
    }

    /// Why a share that is exported is not served here as it should be.
    pub fn trouble(&self, share: &str) -> Option<String> {
        self.state
            .borrow()
            .shares
            .get(share)
            .cloned()
            .unwrap_or_else(|| Some(supervisor::STARTING.to_owned()))
    }

    /// Waits a while for this node to serve what is exported now, or to fail to.
    pub async fn settle(&self) {
        if self.node.smb_revision() == 0 {
            return;
        }
        self.wish.send_modify(|wish| wish.round += 1);
        let (round, mut state) = (self.wish.borrow().round, self.state.clone());
        let _ = tokio::time::timeout(SETTLE_TIME, state.wait_for(|state| state.round >= round)).await;
    }

    pub async fn stop(mut self) {
        self.wish.send_modify(|wish| wish.stop = true);
        while self.state.changed().await.is_ok() {}
    }
}

fn port_is_off() -> varve_io::Error {
    error!(Conflict, "SMB is off on this node; restart it with --smb-port 445")
}

fn reachable(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}
