//! Lets etcd's members find each other by node id.
//!
//! etcd keeps its members' URLs in its log, and changes them only with a quorum. Were they IP
//! addresses, a cluster whose majority had moved could never meet again. So a member's URL names a
//! Unix socket in etcd's working directory, and the node passes each connection on to wherever that
//! member is now. TLS runs from etcd to etcd, and checks the same name.

use crate::shared::Shared;
use crate::site::{file_error, make_dir};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use varve_cluster::NodeId;
use varve_io::Result;
use varve_trust::{Founding, node_name};

const CONNECT_TIME: Duration = Duration::from_secs(1);
/// etcd's own limit on TCP, which it does not apply to Unix sockets. Its streams send more often.
const IDLE_TIME: Duration = Duration::from_secs(5);
/// For one member. Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 64;
const BUFFER_BYTES: usize = 32 << 10;

/// etcd wants a port in every URL.
fn socket_name(node: NodeId, founding: Founding) -> String {
    format!("{}:0", node_name(node, Some(founding)).to_str())
}

pub fn peer_url(node: NodeId, founding: Founding) -> String {
    format!("unixs://{}", socket_name(node, founding))
}

/// The node that an etcd member runs on.
pub fn node_of(member: &varve_etcd::Member) -> Option<u32> {
    member.peer_urls.first()?.strip_prefix("unixs://node")?.split_once('.')?.0.parse().ok()
}

/// One socket for each other member.
#[derive(Default)]
pub struct Relay(BTreeMap<u32, Socket>);

struct Socket {
    path: PathBuf,
    _serving: JoinSet<()>,
}

impl Drop for Socket {
    fn drop(&mut self) {
        // One that stays is replaced when it is next needed.
        let _ = fs::remove_file(&self.path);
    }
}

impl Relay {
    pub fn follow(&mut self, shared: &Arc<Shared>) -> Result<()> {
        let members = shared.charter().view.members.clone();
        self.0.retain(|node, socket| members.contains_key(node) && socket.path.exists());
        for &node in members.keys() {
            if node != shared.node.0 && !self.0.contains_key(&node) {
                self.0.insert(node, open(shared.clone(), node)?);
            }
        }
        Ok(())
    }
}

fn open(shared: Arc<Shared>, node: u32) -> Result<Socket> {
    let (dir, name) = (shared.site.run_dir(), socket_name(NodeId(node), shared.founding));
    let path = dir.join(&name);
    make_dir(&dir)?;
    let bind = || {
        if path.exists() {
            fs::remove_file(&path)?;
        }
        // A socket's path has at most 107 bytes, and the node's directory may have more.
        let dir = File::open(&dir)?;
        UnixListener::bind(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))
    };
    let (listener, mut serving) = (bind().map_err(file_error(&path))?, JoinSet::new());
    serving.spawn_local(async move {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    // etcd logs a connection that fails, and makes another.
                    Ok((near, _)) => drop(connections.spawn_local(pass_on(shared.clone(), node, near))),
                    Err(_) => tokio::time::sleep(CONNECT_TIME).await,
                },
            }
        }
    });
    Ok(Socket { path, _serving: serving })
}

async fn pass_on(shared: Arc<Shared>, node: u32, mut near: UnixStream) -> io::Result<()> {
    let address = shared.contact(node).and_then(|contact| contact.peer_address());
    let dial = varve_trust::dial(shared.site.address.ip(), address.ok_or(io::ErrorKind::NotFound)?);
    let mut far = timeout(CONNECT_TIME, dial).await??;
    let ((from_near, to_near), (from_far, to_far), busy) = (near.split(), far.split(), Notify::new());
    let idle = async { while timeout(IDLE_TIME, busy.notified()).await.is_ok() {} };
    tokio::select! {
        ended = copy(from_near, to_far, &busy) => ended,
        ended = copy(from_far, to_near, &busy) => ended,
        () = idle => Ok(()),
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    busy: &Notify,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        buffer.clear();
        busy.notify_one();
    }
    Ok(())
}
