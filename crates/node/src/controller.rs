//! Sees that every store has an owner. The elected controller does this, as does a single machine.
//!
//! It only ever suggests: a node takes a store by compare-and-swap, so a second controller that has
//! not heard of its defeat can waste time but do no harm.

use crate::assign::{Posting, Seat, assign};
use crate::calls::{HandOver, Open};
use crate::control::Control;
use crate::stores::Passing;
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};
use varve_cluster::{Flash, LeaseRecord, NodeId, PoolId, StoreId, StoreRecord};
use varve_io::{Result, fail};

const TICK: Duration = Duration::from_millis(200);
/// Stores are looked over this often although nothing is known to have changed.
const LOOK_PAUSE: Duration = Duration::from_secs(10);
/// Stores move for balance only when the nodes have not changed for this long.
const CALM: Duration = Duration::from_secs(5);
const BALANCING: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// The stores and who could own them.
pub struct Postings {
    pub seats: Vec<Seat>,
    pub stores: Vec<(Posting, PoolId)>,
    pub flash: BTreeMap<StoreId, Flash>,
    pub tenants: BTreeMap<StoreId, String>,
}

impl Postings {
    pub fn all(&self) -> Vec<Posting> {
        self.stores.iter().map(|(posting, _)| *posting).collect()
    }

    pub fn owner(&self, store: StoreId) -> Option<NodeId> {
        self.stores.iter().find(|(posting, _)| posting.store == store)?.0.owner
    }
}

impl Control {
    /// This node comes first.
    pub fn seats(&self) -> Vec<Seat> {
        let (inventory, own, seen) = (self.shelf.inventory(), self.status(), self.seen());
        let others = seen.statuses.iter().filter(|(node, _)| inventory.reached.contains(node));
        let seat = |(node, status): (&NodeId, &crate::peers::Status)| {
            let record = inventory.map.node(*node).filter(|_| status.able || !status.stores.is_empty())?;
            Some(Seat {
                node: *node,
                cores: record.cores,
                willing: status.able && !record.maintenance && !record.draining,
            })
        };
        [(&self.this(), &own)]
            .into_iter()
            .chain(others)
            .filter(|(_, status)| !status.lapsed)
            .filter_map(seat)
            .collect()
    }

    pub async fn postings(&self) -> Result<Postings> {
        // Stores first: an owner that they name took its lease earlier.
        let records = self.records().list::<StoreRecord>().await?;
        let leases = self.records().list::<LeaseRecord>().await?;
        let leases: BTreeSet<_> = leases.into_iter().map(|lease| lease.record.holder).collect();
        let post = |record: StoreRecord| {
            let store = StoreId(record.id);
            let owner = match self.membership {
                Some(_) => {
                    record.holder.filter(|holder| leases.contains(holder)).map(|holder| NodeId(holder.node))
                }
                None => self.cores.owner(store).map(|_| self.this()),
            };
            let home = (record.home > 0).then_some(NodeId(record.home));
            (Posting { store, owner, home, pinned: record.pinned }, PoolId(record.pool))
        };
        Ok(Postings {
            seats: self.seats(),
            flash: records.iter().map(|found| (StoreId(found.record.id), found.record.flash())).collect(),
            tenants: records
                .iter()
                .map(|found| (StoreId(found.record.id), found.record.tenant.clone()))
                .collect(),
            stores: records.into_iter().map(|found| post(found.record)).collect(),
        })
    }

    /// Has the store opened on `to`, after its owner, if it has one, has let go.
    pub async fn post(&self, store: StoreId, owner: Option<NodeId>, to: NodeId) -> Result<()> {
        match owner {
            Some(owner) if owner != to => self.ask(owner, HandOver(store, Passing::to(to))).await?,
            _ => self.ask(to, Open { store, again: owner.is_some() }).await?,
        }
    }

    /// One round, to its end. A store that fails to open is listed as offline.
    pub async fn open_stores(&self) -> Result<()> {
        let postings = self.postings().await?;
        let moves = assign(&postings.seats, &postings.all(), 0);
        join_all(moves.into_iter().map(|(store, to)| self.post(store, postings.owner(store), to))).await;
        Ok(())
    }

    /// Moves all stores off a node that is not willing to keep them.
    pub async fn evacuate(&self, node: NodeId) -> Result<()> {
        for _ in 0..20 {
            let postings = self.postings().await?;
            let takes = |seat: &Seat| seat.willing && seat.node != node;
            if postings.stores.iter().all(|(posting, _)| posting.owner != Some(node)) {
                return Ok(());
            }
            if !postings.seats.iter().any(takes) {
                fail!(Unavailable, "no other node can take the stores of {node}; see `varve status`");
            }
            let moves = assign(&postings.seats, &postings.all(), 0).into_iter();
            let own = moves.filter(|(store, _)| postings.owner(*store) == Some(node));
            let outcomes = join_all(own.map(|(store, to)| self.post(store, Some(node), to))).await;
            if outcomes.is_empty() || outcomes.iter().any(Result::is_err) {
                sleep(2 * TICK).await;
            }
        }
        fail!(Unavailable, "{node} has not yet handed over all its stores; see `varve status`")
    }
}

/// The work on one store that is under way, or that has failed.
struct Try {
    task: Option<JoinHandle<bool>>,
    failures: u32,
    again: Instant,
}

struct Controller {
    control: Arc<Control>,
    tries: BTreeMap<StoreId, Try>,
    /// The shelf's version, and the seats, when they last changed.
    basis: (u64, Vec<(NodeId, bool)>),
    changed: Instant,
    next_look: Instant,
}

pub async fn assign_stores(control: Arc<Control>) {
    let now = Instant::now();
    let mut controller =
        Controller { control, tries: BTreeMap::new(), basis: (0, vec![]), changed: now, next_look: now };
    let mut counts = Vec::new();
    loop {
        let control = controller.control.clone();
        if control.controls() {
            // A node that has closed a store shows it by having fewer.
            let mut latest: Vec<_> =
                control.seen().statuses.values().map(|status| status.stores.len()).collect();
            latest.push(control.cores.routes().len());
            if std::mem::replace(&mut counts, latest) != counts {
                controller.next_look = Instant::now();
            }
            if let Err(error) = controller.turn().await {
                tracing::debug!("the stores cannot be looked over: {error}");
            }
        } else {
            controller.next_look = Instant::now();
        }
        sleep(TICK).await;
    }
}

impl Controller {
    async fn turn(&mut self) -> Result<()> {
        let (control, now) = (self.control.clone(), Instant::now());
        let seats = control.seats().iter().map(|seat| (seat.node, seat.willing)).collect();
        let basis = (control.shelf.inventory().version(), seats);
        if basis != self.basis {
            (self.basis, self.changed, self.next_look) = (basis, now, now);
            self.tries.values_mut().for_each(|tried| tried.again = now);
        }
        for tried in self.tries.values_mut() {
            if let Some(task) = tried.task.take_if(|task| task.is_finished()) {
                tried.failures = if task.await.unwrap_or(false) { 0 } else { tried.failures + 1 };
                tried.again = now + (TICK * (1 << tried.failures.min(10))).min(LONGEST_PAUSE) - TICK;
                self.next_look = self.next_look.min(tried.again);
            }
        }
        self.tries.retain(|_, tried| {
            tried.task.is_some() || (tried.failures > 0 && now < tried.again + LONGEST_PAUSE)
        });
        if now >= self.next_look {
            self.look(control.postings().await?);
        }
        Ok(())
    }

    fn look(&mut self, postings: Postings) {
        let (control, now, all) = (&self.control, Instant::now(), postings.all());
        let calm = self.changed.elapsed() >= CALM;
        self.next_look = if calm { now + LOOK_PAUSE } else { self.changed + CALM };
        let mut moves =
            assign(&postings.seats, &all, if calm && self.tries.is_empty() { BALANCING } else { 0 });
        let own = control.status();
        for posting in &all {
            let Some(owner) = posting.owner else { continue };
            control.doubt_if_removed(owner);
            let seen = control.seen();
            let status = if owner == control.this() { Some(&own) } else { seen.statuses.get(&owner) };
            match status.filter(|_| postings.seats.iter().any(|seat| seat.node == owner)) {
                // Its lease is about to go.
                None => self.next_look = now,
                Some(status) if !status.stores.contains(&posting.store) => {
                    moves.insert(0, (posting.store, owner))
                }
                Some(_) => {}
            }
        }
        for (store, mut to) in moves {
            let tried = self.tries.entry(store).or_insert(Try { task: None, failures: 0, again: now });
            if tried.task.is_some() || now < tried.again {
                self.next_look = self.next_look.min(tried.again.max(now + 5 * TICK));
                continue;
            }
            // The fault may lie with the node, which perhaps reaches fewer drives than another.
            let (owner, willing) =
                (postings.owner(store), || postings.seats.iter().filter(|seat| seat.willing));
            if owner.is_none() && tried.failures > 1 {
                to = willing()
                    .nth(tried.failures as usize % willing().count().max(1))
                    .map_or(to, |seat| seat.node);
            }
            let control = control.clone();
            tried.task = Some(spawn_local(async move { control.post(store, owner, to).await.is_ok() }));
        }
    }
}
