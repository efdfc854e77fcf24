//! Makes a new cluster state: for a first node, or for a recovery.
//!
//! Invariant: the state is filled before the charter names it. A founding that is cut short leaves
//! the directory as it was, beside some etcd data that the next founding deletes.

use crate::charter::{Charter, Terms};
use crate::join::Claim;
use crate::process::{Beginning, Process, Program};
use crate::shared::Shared;
use crate::site::{Site, file_error, sync_parent};
use crate::thread;
use crate::view::{Role, View};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::{Change, Embedded, LeaseRecord, Map, NodeId, Records, Revision, State};
use varve_io::{Result, fail};
use varve_node::FIRST_NODE;
use varve_trust::{Authority, Founding};

const START_TIME: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_millis(50);
/// Within what an etcd with default settings takes in one transaction.
const BATCH_KEYS: usize = 100;
const BATCH_BYTES: usize = 1 << 20;
/// Stands for the first member's id, which is known only once it runs.
const UNKNOWN_MEMBER: u64 = 0;
/// How many nodes a recovery asks whether the cluster still works.
const MOST_ASKED: usize = 64;

/// An empty cluster state that no directory names yet.
pub struct Draft {
    shared: Arc<Shared>,
    etcd: Option<(Process, u64)>,
}

/// Makes the directory the first node of a cluster. A single machine's state goes along.
pub async fn found(site: Site, terms: Terms, claims: &[Claim]) -> Result<Charter> {
    if let Some(external) = &terms.external
        && external.is_in_use().await?
    {
        fail!(
            Conflict,
            "this etcd already holds a cluster under {}; to add a node to it, run `varve node token` on one of \
             its nodes and `varve up --join TOKEN` here; if all their directories are lost, use \
             `varve recover --etcd`; for another cluster, give --etcd-prefix",
            external.prefix
        );
    }
    let embedded =
        site.embedded_state().exists().then(|| Embedded::open(&site.dir)).transpose()?.map(Arc::new);
    let own = match &embedded {
        Some(embedded) => Records(embedded.clone()).get::<Map>("").await?.map(|map| map.record.cluster),
        None => None,
    };
    if let Some(claim) = claims.iter().find(|claim| !claim.wipe && Some(claim.cluster) != own) {
        fail!(
            Conflict,
            "{} is a drive of a cluster that this directory does not know; if the directory was lost, use \
             `--join TOKEN` while other nodes run and else `varve recover`; to erase the drive, add `,wipe`",
            claim.path.display()
        );
    }
    let draft = Draft::open(site, new_charter(FIRST_NODE, Authority::generate()?, terms, 1)).await?;
    if let Some(embedded) = &embedded {
        copy(&**embedded, &*draft.shared.state).await?;
    }
    draft.commit().await
}

fn new_charter(node: NodeId, authority: Authority, terms: Terms, number: u32) -> Charter {
    let Terms { encrypts, external } = terms;
    let founding = Founding { number, stamp: varve_io::entropy() as u32 };
    let members = external.is_none().then_some((node.0, Role::Voter)).into_iter().collect();
    let view = View { founding, external, members, members_index: 0, contacts: BTreeMap::new() };
    Charter { node, authority, encrypts, formed: false, seat: None, view }
}

async fn copy(from: &dyn State, to: &dyn State) -> Result<()> {
    let entries = from.list("").await?;
    let mut rest = entries.iter().peekable();
    while let Some(first) = rest.next() {
        let (mut batch, mut bytes) = (vec![first], first.value.len());
        while let Some(next) =
            rest.next_if(|next| batch.len() < BATCH_KEYS && bytes + next.value.len() <= BATCH_BYTES)
        {
            bytes += next.value.len();
            batch.push(next);
        }
        let create = |entry: &varve_cluster::Entry| Change {
            key: entry.key.clone(),
            expected: Revision(0),
            value: Some(entry.value.clone()),
        };
        // `None` comes of a repeated attempt. The comparison below settles it.
        to.commit(batch.into_iter().map(create).collect()).await?;
    }
    let copied = to.list("").await?;
    if !copied
        .iter()
        .map(|entry| (&entry.key, &entry.value))
        .eq(entries.iter().map(|entry| (&entry.key, &entry.value)))
    {
        fail!(Unavailable, "etcd does not hold what was copied to it; nothing has changed, so try again");
    }
    Ok(())
}

impl Draft {
    /// For `node`, whose drives hold `map`. With the `old` charter the other nodes still trust it.
    pub async fn for_recovery(
        site: Site,
        old: Option<Charter>,
        terms: Terms,
        node: NodeId,
        map: &Map,
    ) -> Result<Draft> {
        let mut charter = match old {
            None => {
                refuse_beside_old_nodes(&site, node, map).await?;
                new_charter(node, Authority::generate()?, terms, 1)
            }
            Some(old) if old.node != node => {
                fail!(
                    Conflict,
                    "the drives are those of {node}, but {} is the directory of {}",
                    site.dir.display(),
                    old.node
                )
            }
            Some(old) => {
                let view = ask_the_others(site.clone(), old.clone()).await?;
                let mut charter = new_charter(node, old.authority, terms, view.founding.number + 1);
                charter.view.contacts = view.contacts;
                charter
            }
        };
        for record in map
            .nodes
            .iter()
            .filter(|record| !charter.view.contacts.contains_key(&record.id))
            .collect::<Vec<_>>()
        {
            if let Ok(address) = record.address.parse() {
                charter.view.note_address(record.id, address);
            }
        }
        Draft::open(site, charter).await
    }

    async fn open(site: Site, charter: Charter) -> Result<Draft> {
        thread::run(async move || {
            let shared = Shared::new(site, charter)?;
            shared.site.listen().await?;
            let etcd = if shared.external.is_none() { Some(start_alone(&shared).await?) } else { None };
            Ok(Draft { shared, etcd })
        })
        .await
    }

    pub fn records(&self) -> Records {
        self.shared.records()
    }

    /// Puts the state in force.
    pub async fn commit(self) -> Result<Charter> {
        let Draft { shared, etcd } = self;
        let formed = shared.records().get::<Map>("").await?.is_some();
        let seat = etcd.as_ref().map(|(_, member)| *member);
        if let Some((process, member)) = etcd {
            process.stop().await;
            let [from, to] =
                [UNKNOWN_MEMBER, member].map(|member| shared.site.data_dir(shared.founding, member));
            std::fs::rename(from, &to).and_then(|()| sync_parent(&to)).map_err(file_error(&to))?;
        }
        let charter = Charter { formed, seat, ..shared.charter().clone() };
        Charter::write_text(&shared.site.dir, &charter.text())?;
        Ok(charter)
    }
}

/// Returns the newest view that any node has. Fails if the cluster needs no recovery.
async fn ask_the_others(site: Site, old: Charter) -> Result<View> {
    thread::run(async move || {
        let nodes: Vec<_> = old.view.contacts.keys().copied().take(MOST_ASKED).chain(old.view.voters()).collect();
        let shared = Shared::new(site, old)?;
        if shared.talk_to_all(nodes).await.iter().any(|news| news.works) {
            fail!(
                Conflict,
                "the cluster is running and has a quorum, so it needs no recovery; start this node with `varve up`"
            );
        }
        if shared.external.is_some() {
            end_old_leases(&shared.records()).await?;
        }
        Ok(shared.charter().view.clone())
    })
    .await
}

/// A node that reaches an external etcd may be serving although no other node reaches it.
async fn end_old_leases(old: &Records) -> Result<()> {
    let leases = old.list::<LeaseRecord>().await.unwrap_or_default();
    let doubts = leases.iter().map(|lease| old.doubt(NodeId(lease.record.holder.node)));
    match leases.iter().zip(join_all(doubts).await).find(|(_, gone)| *gone == Ok(false)) {
        Some((lease, _)) => fail!(Conflict, "node {} still runs on the old state; stop it first", lease.name),
        None => Ok(()),
    }
}

/// They would not trust a new authority, so they would never hear of the recovery, and would serve on.
async fn refuse_beside_old_nodes(site: &Site, this: NodeId, map: &Map) -> Result<()> {
    let others = map.nodes.iter().filter(|node| node.id != this.0);
    let addresses: Vec<_> = others.filter_map(|node| node.address.parse::<SocketAddr>().ok()).collect();
    for batch in addresses.chunks(MOST_ASKED) {
        let answers =
            join_all(batch.iter().map(|address| varve_trust::is_node_at(site.address.ip(), *address)));
        if let Some((address, _)) = batch.iter().zip(answers.await).find(|(_, answers)| *answers) {
            fail!(
                Conflict,
                "a node is running at {address}, and this directory has no keys to meet it; if its cluster has \
                 a quorum use `varve up --join TOKEN --drive ...` here, and otherwise run `varve recover` there"
            );
        }
    }
    Ok(())
}

async fn start_alone(shared: &Arc<Shared>) -> Result<(Process, u64)> {
    let (site, program) = (&shared.site, Program::find().await?);
    site.check_etcd_ports().await?;
    shared.write_certificates().await?;
    let data_dir = site.data_dir(shared.founding, UNKNOWN_MEMBER);
    for entry in std::fs::read_dir(site.etcd_dir()).into_iter().flatten().flatten() {
        let abandoned = entry.path();
        if abandoned.extension() == data_dir.extension() && abandoned.join("member").is_dir() {
            std::fs::remove_dir_all(&abandoned).map_err(file_error(&abandoned))?;
        }
    }
    let mut process = program.start(site, (shared.node, shared.founding), &data_dir, &Beginning::Alone)?;
    let deadline = Instant::now() + START_TIME;
    while process.ended().is_none() && Instant::now() < deadline {
        if let Some(status) = shared.take_survey().await.statuses.values().find(|status| status.leads()) {
            return Ok((process, status.member()));
        }
        tokio::time::sleep(START_POLL).await;
    }
    fail!(Unavailable, "etcd did not start; see {}", process.log.display())
}
