//! What peers say to each other. A message is two lengths, a postcard, and a stream's frames.

use crate::keys::Keys;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use varve_dataset::copies::{MOST_PACK_BYTES, Role};
use varve_io::{Result, error};
use varve_node::PeerRecord;

const DIAL_TIME: Duration = Duration::from_secs(4);
/// For an answer, and for each further part of a message.
const PATIENCE: Duration = Duration::from_secs(60);
/// Bounds the memory that peers' streams take. Further ones wait.
static PACKS_AT_ONCE: Semaphore = Semaphore::const_new(4);
const PART_BYTES: usize = 256 << 10;
/// It has room for the stamps of a dataset's 10,000 snapshots.
const MOST_POSTCARD_BYTES: usize = 1 << 20;

/// The answering side's end of a mirror.
#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    pub name: String,
    pub link: u64,
}

/// How to make a replica that is not there.
#[derive(Serialize, Deserialize)]
pub struct Making {
    pub pool: Option<String>,
    pub tenant: String,
    /// These two are the caller's own.
    pub far_name: String,
    pub far_tenant: String,
    pub every_seconds: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Takes an invitation up, and replaces its seed.
    Pair {
        seed: Vec<u8>,
        addresses: Vec<String>,
    },
    About(End, Ask),
}

#[derive(Serialize, Deserialize)]
pub enum Ask {
    /// Fails if a replica that is not there could not be made so.
    Look(Making),
    /// These two come with the stream's header.
    Begin(Making),
    Finish,
    /// It comes with frames.
    Load,
    /// These are all the snapshots that the primary has.
    Prune {
        stamps: Vec<u64>,
    },
    /// A round has ended. The replica has all that was written until `age_seconds` ago.
    Settle {
        age_seconds: u64,
        sent_bytes: u64,
        every_seconds: u64,
    },
    Take {
        last: u64,
    },
}

/// How the other end stands.
#[derive(Serialize, Deserialize)]
pub struct Far {
    pub role: Role,
    /// Oldest first.
    pub stamps: Vec<u64>,
    /// Where the stream that it is receiving goes on.
    pub position: Option<String>,
}

/// There is no `Far` where the end does not exist, or was not asked about.
pub type Reply = Result<Option<Far>>;

pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    postcard: &impl Serialize,
    frames: &[u8],
) -> io::Result<()> {
    let postcard = postcard::to_allocvec(postcard).map_err(io::Error::other)?;
    let head = [
        [postcard.len(), frames.len()].map(|length| (length as u32).to_le_bytes()).as_flattened(),
        &postcard,
    ]
    .concat();
    for part in head.chunks(PART_BYTES).chain(frames.chunks(PART_BYTES)) {
        timeout(PATIENCE, stream.write_all(part)).await??;
    }
    timeout(PATIENCE, stream.flush()).await?
}

pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<(T, Bytes, Option<SemaphorePermit<'static>>)> {
    let mut lengths = [[0; 4]; 2];
    timeout(PATIENCE, stream.read_exact(lengths.as_flattened_mut())).await??;
    let [postcard_bytes, frames_bytes] = lengths.map(|length| u32::from_le_bytes(length) as usize);
    if postcard_bytes > MOST_POSTCARD_BYTES || frames_bytes > MOST_PACK_BYTES {
        return Err(io::Error::other("a message is too long"));
    }
    let turn = if frames_bytes > PART_BYTES { PACKS_AT_ONCE.acquire().await.ok() } else { None };
    let mut all = vec![0; postcard_bytes + frames_bytes];
    for part in all.chunks_mut(PART_BYTES) {
        timeout(PATIENCE, stream.read_exact(part)).await??;
    }
    let postcard = postcard::from_bytes(&all[..postcard_bytes]).map_err(io::Error::other)?;
    Ok((postcard, Bytes::from(all).slice(postcard_bytes..), turn))
}

/// A connection to some node of a peer.
pub struct Line {
    peer: String,
    stream: TlsStream<TcpStream>,
}

impl Line {
    pub async fn dial(peer: &str, record: &PeerRecord) -> Result<Self> {
        let (keys, mut cause) = (Keys::of(record)?, "it has not taken up its invitation".to_owned());
        let first = usize::from(crate::random::<1>()?[0]) % record.addresses.len().max(1);
        for address in record.addresses.iter().cycle().skip(first).take(record.addresses.len()) {
            let dial = async {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                let secured =
                    TlsConnector::from(keys.client.clone()).connect(keys.far_name.clone(), socket).await;
                secured.map_err(|cause| {
                    io::Error::other(format!("it does not know this cluster, or has no quorum ({cause})"))
                })
            };
            match timeout(DIAL_TIME, dial).await {
                Ok(Ok(stream)) => return Ok(Self { peer: peer.to_owned(), stream }),
                Ok(Err(error)) => cause = format!("at {address}, {error}"),
                Err(_) => cause = format!("at {address}, it gives no answer"),
            }
        }
        Err(error!(Unavailable, "cannot reach the peer {peer}: {cause}"))
    }

    pub async fn ask(&mut self, request: &Request, frames: &[u8]) -> Reply {
        let exchange = async {
            send(&mut self.stream, request, frames).await?;
            receive::<Reply>(&mut self.stream).await
        };
        let (reply, ..) = exchange
            .await
            .map_err(|cause| error!(Unavailable, "lost contact with the peer {}: {cause}", self.peer))?;
        reply.map_err(|error| {
            let said: String =
                error.message.chars().filter(|character| !character.is_control()).take(500).collect();
            varve_io::Error::new(error.kind, format!("the peer {} says: {said}", self.peer))
        })
    }
}
