//! A client's connection to one volume, through the gateway of one node.
//!
//! Requests queue as in a socket: a gateway that wakes from a pause serves those that are waiting,
//! and only then sees that their client has gone.

use super::{Cluster, Host};
use bytes::Bytes;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use varve_client::Client;
use varve_cluster::{Holder, NodeId};
use varve_io::{Error, Result, error};
use varve_volume::Volume;

/// A gateway that has been silent for longer than this has lost its sessions.
const SILENCE: Duration = Duration::from_secs(5);

enum Request {
    Read { offset: u64, length: u32 },
    Write { offset: u64, data: Bytes },
    Zero { offset: u64, length: u64 },
}

type Letter = (Request, oneshot::Sender<Result<Vec<u8>>>);

/// Dropping it closes the connection.
pub struct Connection {
    pub gateway: Gateway,
    requests: mpsc::UnboundedSender<Letter>,
}

/// The process that served a connection, and the lease that it then had.
#[derive(Clone, Copy)]
pub struct Gateway {
    pub node: NodeId,
    process: (NodeId, u64),
    lease: Option<Holder>,
}

fn closed() -> Error {
    error!(Unavailable, "the connection is closed")
}

async fn serve(
    client: Client,
    name: String,
    attached: oneshot::Sender<Result<()>>,
    mut requests: mpsc::UnboundedReceiver<Letter>,
) {
    let attach = async { Volume::attach(&client, &varve_volume::find(&client, &name).await?).await };
    let volume = match attach.await {
        Ok(volume) => Rc::new(volume),
        Err(error) => return drop(attached.send(Err(error))),
    };
    drop(attached.send(Ok(())));
    while let Some((request, reply)) = requests.recv().await {
        let volume = volume.clone();
        tokio::task::spawn_local(async move {
            drop(reply.send(match request {
                Request::Read { offset, length } => volume.read(offset, length).await.map(|it| it.concat()),
                Request::Write { offset, data } => volume.write(offset, data).await.map(|()| vec![]),
                Request::Zero { offset, length } => volume.zero(offset, length).await.map(|()| vec![]),
            }));
        });
        // The request gets going before the end of the connection is seen.
        tokio::task::yield_now().await;
    }
    volume.fence();
}

impl Connection {
    async fn ask(&self, request: Request) -> Result<Vec<u8>> {
        let (reply, answer) = oneshot::channel();
        self.requests.send((request, reply)).map_err(|_| closed())?;
        answer.await.map_err(|_| closed())?
    }

    pub async fn read(&self, offset: u64, length: u32) -> Result<Vec<u8>> {
        self.ask(Request::Read { offset, length }).await
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        self.ask(Request::Write { offset, data }).await.map(drop)
    }

    pub async fn zero(&self, offset: u64, length: u64) -> Result<()> {
        self.ask(Request::Zero { offset, length }).await.map(drop)
    }
}

impl Cluster {
    pub async fn connect(&self, host: &Host, name: &str) -> Result<Connection> {
        let (cores, name) = (host.node().ok_or_else(closed)?.cores(), name.to_owned());
        let process = self.network.process(host.id);
        let ((attached, answer), (requests, queue)) = (oneshot::channel(), mpsc::unbounded_channel());
        cores.spawn(self.dice.below(cores.count()), move |client| serve(client, name, attached, queue));
        drop(cores);
        answer.await.map_err(|_| closed())??;
        let gateway = Gateway { node: host.id, process, lease: self.state.lease_of(host.id) };
        Ok(Connection { gateway, requests })
    }

    /// Whether a client that attaches elsewhere now is safe from the writes that it left there.
    pub fn is_fenced(&self, gateway: Gateway) -> bool {
        let lost = gateway.lease.is_some_and(|lease| self.state.lease_of(gateway.node) != Some(lease));
        lost || self.network.silence(gateway.process) > SILENCE
    }
}
