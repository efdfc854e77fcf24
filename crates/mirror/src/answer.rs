//! Answers a peer.
//!
//! Invariant: a peer reaches only the datasets that bear its name and the link that it gives.

use crate::keys::{Keys, server_name};
use crate::line::{Ask, End, Far, Making, Reply, Request, receive, send};
use crate::now_unix;
use crate::pairing::{SEED_BYTES, check_addresses};
use bytes::Bytes;
use std::io;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio_rustls::StartHandshake;
use varve_dataset::copies::{Mirror, News, Role, Standing, Step, Turn, check_pace};
use varve_io::{ErrorKind, Result, error, fail};
use varve_node::{Landing, Node, PeerRecord, check_name};

/// A TLS hello that asks for a name which ends so is a peer's.
pub const SERVER_SUFFIX: &str = ".peer.varve.invalid";
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// Serves the connection until it ends, if the caller proves to be a peer.
pub async fn serve(node: Node, hello: StartHandshake<TcpStream>) -> io::Result<()> {
    let asked = hello.client_hello().server_name().unwrap_or_default().to_owned();
    let is_asked = |peer: &PeerRecord| {
        server_name(&peer.seed, peer.is_inviter) == asked
            && peer.expires_unix.is_none_or(|end| now_unix() < end)
    };
    let peers = node.peers().await.map_err(io::Error::other)?;
    let (name, peer) = peers.into_iter().find(|(_, peer)| is_asked(peer)).ok_or(io::ErrorKind::NotFound)?;
    let keys = Keys::of(&peer).map_err(io::Error::other)?;
    let mut stream = tokio::time::timeout(HANDSHAKE_TIME, hello.into_stream(keys.server)).await??;
    stream.get_ref().0.set_nodelay(true)?;
    let caller = Caller { node, name, peer };
    loop {
        let (request, frames, _turn) = receive(&mut stream).await?;
        send(&mut stream, &caller.answer(request, frames).await, &[]).await?;
    }
}

struct Caller {
    node: Node,
    name: String,
    peer: PeerRecord,
}

fn far(standing: Standing) -> Option<Far> {
    let (stamps, position) = (
        standing.snapshots.iter().map(|found| found.stamp).collect(),
        standing.partial().map(|found| found.position.clone()),
    );
    Some(Far { role: standing.mirror?.role(), stamps, position })
}

impl Caller {
    async fn answer(&self, request: Request, frames: Bytes) -> Reply {
        if self.node.peer(&self.name).await?.seed != self.peer.seed {
            fail!(Conflict, "this pairing has been replaced");
        }
        match (request, self.peer.expires_unix) {
            (Request::Pair { seed, addresses }, Some(_)) if seed.len() == SEED_BYTES => {
                check_addresses(&addresses)?;
                let paired = PeerRecord { addresses, seed, is_inviter: true, expires_unix: None };
                self.node
                    .set_peer(&self.name, Some(self.peer.seed.clone()), Some(paired))
                    .await
                    .map(|()| None)
            }
            (Request::About(end, ask), None) => self.about(end, ask, frames).await,
            _ => fail!(Invalid, "an invitation is only for pairing, and pairing needs one"),
        }
    }

    async fn look(&self, End { name, link }: &End) -> Result<Option<Standing>> {
        match self.node.alter(name, Step::Look).await {
            Ok(found)
                if found
                    .mirror
                    .as_ref()
                    .is_some_and(|mirror| mirror.link == *link && mirror.peer == self.name) =>
            {
                Ok(Some(found))
            }
            Ok(_) => fail!(Conflict, "{name} exists, and is no end of this mirror"),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn landing(
        &self,
        link: u64,
        Making { pool, tenant, far_name, far_tenant, every_seconds }: Making,
    ) -> Result<Landing> {
        [&far_name, &far_tenant].into_iter().try_for_each(|name| check_name("dataset or tenant", name))?;
        check_pace(every_seconds)?;
        let (role, peer) = (Role::Replica.into(), self.name.clone());
        let mirror = Mirror { link, role, peer, far_name, far_tenant, every_seconds, ..Mirror::default() };
        Ok(Landing { pool, tenant: Some(tenant), mirror: Some(mirror), ..Landing::default() })
    }

    async fn about(&self, end: End, ask: Ask, frames: Bytes) -> Reply {
        let (node, found, End { name, link }) = (&self.node, self.look(&end).await?, end);
        let step = match (ask, found) {
            (Ask::Look(_), Some(found)) => return Ok(far(found)),
            (Ask::Look(making), None) => {
                return node.check_landing(making.pool.as_deref(), &making.tenant).await.map(|()| None);
            }
            (Ask::Begin(making), _) => {
                return node.begin_stream(&name, frames, self.landing(link, making)?).await.map(far);
            }
            (_, None) => return Err(error!(NotFound, "{name} has been deleted")),
            (Ask::Load, _) => return node.load_pack(&name, Some(link), frames).await.map(|()| None),
            (Ask::Finish, _) => Step::Finish { header: frames.into(), link: Some(link), hold: true },
            (Ask::Take { last }, _) => Step::Mirror(Turn::Take { link, last }),
            (Ask::Prune { stamps }, _) => Step::Mirror(Turn::Prune { link, theirs: stamps }),
            (Ask::Settle { age_seconds, sent_bytes, every_seconds }, Some(found)) if found.held.is_some() => {
                node.alter(&name, Step::Mirror(Turn::Pace { every_seconds })).await?;
                Step::Note(News {
                    current_unix: Some(now_unix().saturating_sub(age_seconds)),
                    sent_bytes,
                    ..News::default()
                })
            }
            (Ask::Settle { .. }, _) => fail!(Conflict, "{name} has been promoted"),
        };
        node.alter(&name, step).await.map(far)
    }
}
