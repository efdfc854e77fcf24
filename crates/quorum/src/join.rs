//! Joining, from both ends, and the tokens that allow it.

use crate::charter::Charter;
use crate::process::Program;
use crate::shared::Shared;
use crate::site::{Site, set_aside};
use crate::talk::{receive, send};
use crate::thread;
use serde::{Deserialize, Serialize};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::time::{Instant, timeout};
use varve_cluster::{Embedded, Map, NameRecord, NodeId, Records};
use varve_io::{Error, ErrorKind, Result, error, fail};
use varve_trust::{Line, Ticket, Token, call_as_guest};

const MAX_TOKEN_LIFE: Duration = Duration::from_secs(365 * 86_400);
const CONNECT_TIME: Duration = Duration::from_secs(2);
/// Long enough for the other node to wait out an election.
const ANSWER_TIME: Duration = Duration::from_secs(15);
/// How long a node keeps trying a cluster that cannot answer, as it may be starting too.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// It has no `Debug`, so that it cannot slip into a log.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub token: String,
    pub expires_unix: u64,
}

/// A drive of the joining machine that has been some node's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub path: PathBuf,
    pub cluster: u64,
    pub node: NodeId,
    pub wipe: bool,
}

#[derive(Serialize, Deserialize)]
struct Request {
    ticket: Ticket,
    claims: Vec<Claim>,
    /// Why the machine cannot run an etcd member. Only the cluster knows whether it has to.
    etcd_trouble: Option<Error>,
}

fn now_unix() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// Reads only the directory, so it works while the node is stopped or has no quorum.
pub fn make_token(dir: &Path, life: Duration) -> Result<Invitation> {
    if !(Duration::from_secs(1)..=MAX_TOKEN_LIFE).contains(&life) {
        fail!(Invalid, "a token can be valid for 1 second to {} days", MAX_TOKEN_LIFE.as_secs() / 86_400);
    }
    let Some(Charter { node, authority, view, .. }) = Charter::read(dir)? else {
        fail!(Conflict, "{} is not a node of a cluster; restart it with `varve up --cluster`", dir.display());
    };
    let nodes = [node.0].into_iter().chain(view.voters().filter(|voter| *voter != node.0));
    let addresses: Vec<_> = nodes.filter_map(|node| Some(view.contacts.get(&node)?.address)).collect();
    if addresses.is_empty() {
        fail!(Conflict, "this node has no address yet; start it with `varve up`");
    }
    // Rounded up, so that a token lasts at least as long as was asked.
    let expires_unix = now_unix() + life.as_secs() + 1;
    Ok(Invitation { token: Token::new(&authority, &addresses, expires_unix)?.encode(), expires_unix })
}

/// Makes the directory a node of the token's cluster: a new one, or the one that its drives were.
pub async fn join(site: Site, token: Token, claims: Vec<Claim>) -> Result<Charter> {
    thread::run(async move || {
        let own_drive = own_default_drive(&site).await?;
        site.listen().await?;
        check_reach(site.address, &token.addresses)?;
        let etcd_trouble = Program::find().await.err().or(site.check_etcd_ports().await.err());
        let request = Request { ticket: token.ticket.clone(), claims, etcd_trouble };
        let mut charter = apply(&site, &token, &request).await?;
        charter.view.settle(charter.node.0, &site);
        own_drive.as_deref().map(set_aside).transpose()?;
        Charter::write_text(&site.dir, &charter.text())?;
        tracing::info!("joined the cluster as {}", charter.node);
        Ok(charter)
    })
    .await
}

/// The default address is loopback, so forgetting --listen on either machine is the usual mistake.
fn check_reach(own: SocketAddr, theirs: &[SocketAddr]) -> Result<()> {
    let (own, first) = (own.ip(), theirs[0].ip());
    if theirs.iter().any(|address| address.ip().is_loopback() == own.is_loopback()) {
        Ok(())
    } else if own.is_loopback() {
        fail!(
            Invalid,
            "the cluster at {first} cannot reach this node at {own}; give its address with --listen"
        )
    } else {
        fail!(
            Invalid,
            "the cluster listens on {first}, which other machines cannot reach; restart its nodes with \
             --listen or --cluster-listen, and make a new token"
        )
    }
}

/// The file that a single machine made for itself, whose path the new node may need. Fails if the
/// machine has volumes.
async fn own_default_drive(site: &Site) -> Result<Option<PathBuf>> {
    if !site.embedded_state().exists() {
        return Ok(None);
    }
    let (dir, records) = (&site.dir, Records(Arc::new(Embedded::open(&site.dir)?)));
    if !records.list::<NameRecord>().await?.is_empty() {
        fail!(
            Conflict,
            "{} has volumes of its own, which cannot be merged into another cluster; join with an empty --dir, \
             or make this machine the first of a cluster with --cluster",
            dir.display()
        );
    }
    let drives = records.get::<Map>("").await?.map(|map| map.record.drives).unwrap_or_default();
    let path = dir.join("drive0.img");
    Ok(drives.iter().any(|drive| drive.path == path.as_os_str().as_encoded_bytes()).then_some(path))
}

async fn apply(site: &Site, token: &Token, request: &Request) -> Result<Charter> {
    let ask = async |address: SocketAddr| {
        let mut line = timeout(CONNECT_TIME, call_as_guest(site.address.ip(), address, token)).await??;
        send(&mut line, request).await?;
        timeout(ANSWER_TIME, receive::<Result<Charter>>(&mut line)).await?
    };
    let began = Instant::now();
    loop {
        let mut causes = Vec::new();
        for &address in &token.addresses {
            match ask(address).await {
                Ok(Err(error)) if error.kind == ErrorKind::Unavailable => {
                    causes.push(format!("{address}: {error}"))
                }
                Ok(answer) => return answer,
                Err(cause) => causes.push(format!("{address}: {cause}")),
            }
        }
        if began.elapsed() >= PATIENCE {
            let advice =
                "check that the cluster runs, and that --listen or --cluster-listen is on its network";
            fail!(Unavailable, "cannot join from {} ({}); {advice}", site.address.ip(), causes.join("; "));
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

impl Shared {
    pub async fn answer_guest(&self, mut line: Line) -> io::Result<()> {
        let request: Request = timeout(CONNECT_TIME, receive(&mut line)).await??;
        let answer = self.admit(request).await.map(|node| {
            let own = self.charter();
            Charter { node, formed: true, seat: None, view: own.view.excerpt(self.node.0), ..own.clone() }
        });
        send(&mut line, &answer).await
    }

    async fn admit(&self, request: Request) -> Result<NodeId> {
        request.ticket.check(&self.charter().authority, now_unix())?;
        if let Some(trouble) = request.etcd_trouble.filter(|_| self.external.is_none()) {
            return Err(trouble);
        }
        let records = self.records();
        let map =
            records.get::<Map>("").await?.ok_or_else(|| error!(Unavailable, "the cluster has no map yet"))?;
        match claimed_node(&map.record, &request.claims)? {
            Some(Claim { node, path, .. }) if *node == self.node || self.talk_to(node.0).await.is_ok() => {
                fail!(Conflict, "{} is a drive of {node}, which is running; leave it out", path.display())
            }
            Some(claim) => Ok(claim.node),
            None if map.record.recovery.is_some() => fail!(
                Conflict,
                "the cluster is being recovered, and takes only its own nodes until then; give this node's --drive"
            ),
            None => varve_node::admit_node(&records, varve_io::entropy()).await,
        }
    }
}

/// A recovery's map may be older than some node, whose drives are then needed all the more.
fn claimed_node<'a>(map: &Map, claims: &'a [Claim]) -> Result<Option<&'a Claim>> {
    let mut first = None::<&Claim>;
    for claim in claims {
        let path = claim.path.display();
        if claim.cluster != map.cluster || (map.node(claim.node).is_none() && map.recovery.is_none()) {
            if !claim.wipe {
                let whose =
                    if claim.cluster == map.cluster { "a node that was removed" } else { "another cluster" };
                fail!(Conflict, "{path} is a drive of {whose}; leave it out, or add `,wipe` to erase it");
            }
        } else if let Some(other) = first.replace(claim).filter(|other| other.node != claim.node) {
            fail!(
                Conflict,
                "{} is a drive of {}, and {path} of {}; give the drives of one node",
                other.path.display(),
                other.node,
                claim.node
            );
        }
    }
    Ok(first)
}

#[cfg(test)]
mod tests {
    use super::*;
    use varve_cluster::NodeRecord;

    #[test]
    fn loopback_is_not_mixed_with_other_networks() {
        let [near, far] = ["127.0.0.1:1", "192.0.2.1:1"].map(|address| address.parse().unwrap());
        assert_eq!([check_reach(near, &[near]), check_reach(far, &[near, far])], [Ok(()), Ok(())]);
        assert!(check_reach(near, &[far]).unwrap_err().message.contains("give its address"));
        assert!(check_reach(far, &[near]).unwrap_err().message.contains("restart its nodes"));
    }

    #[test]
    fn drives_name_the_node_that_a_machine_was() {
        let nodes = [1, 2].map(|id| NodeRecord { id, ..NodeRecord::default() }).into();
        let map = Map { cluster: 7, nodes, last_node: 3, ..Map::default() };
        let claimed = |drives: &[(u64, u32, bool)]| {
            let claim =
                |&(cluster, node, wipe)| Claim { path: "d".into(), cluster, node: NodeId(node), wipe };
            let claims: Vec<_> = drives.iter().map(claim).collect();
            claimed_node(&map, &claims)
                .map(|claim| claim.map(|claim| claim.node.0))
                .map_err(|error| error.message)
        };
        assert_eq!(claimed(&[]), Ok(None));
        assert_eq!(claimed(&[(7, 2, false), (8, 1, true), (7, 2, true)]), Ok(Some(2)));
        assert_eq!(claimed(&[(7, 3, true)]), Ok(None));
        assert!(claimed(&[(7, 3, false)]).unwrap_err().contains("removed"));
        assert!(claimed(&[(8, 2, false)]).unwrap_err().contains("another cluster"));
        assert!(claimed(&[(7, 1, false), (7, 2, false)]).unwrap_err().contains("of one node"));
    }
}
