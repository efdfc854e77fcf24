//! The cluster state as each node sees it: one linearizable [`Memory`], behind a bad connection.
//!
//! Invariant: a commit that was sent lands whatever becomes of its caller, unless it is lost.

use super::Scribe;
use super::network::Noise;
use crate::{Dice, lock};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use varve_cluster::{
    Change, ControllerRecord, Entry, Holder, LeaseRecord, Map, Memory, NodeId, Record, Revision, State,
    StoreRecord, decode,
};
use varve_io::{LocalFuture, Result, fail};
use varve_node::{Quorum, QuorumReport, VoterReport};

/// A call that gets no answer fails after this long.
const TIMEOUT: Duration = Duration::from_secs(2);
/// A commit whose caller has given up may land this much later.
const LATEST_MS: usize = 12_000;

struct Service {
    dice: Dice,
    scribe: Scribe,
    memory: Arc<Memory>,
    latency_ms: BTreeMap<NodeId, usize>,
    noise: Noise,
    /// The nodes that get no answers, each with whether its requests may still arrive.
    cut_off: BTreeMap<NodeId, bool>,
    down_until: Instant,
    clear_at: Instant,
    /// Who last raised a store's epoch.
    taker: NodeId,
}

/// What becomes of one call.
struct Fate {
    /// When it takes effect, if ever.
    lands: Option<Instant>,
    ends: Instant,
    answered: bool,
}

impl Service {
    fn reaches(&self, node: NodeId) -> bool {
        !self.cut_off.contains_key(&node) && self.down_until <= Instant::now()
    }

    fn fate(&mut self, node: NodeId) -> Fate {
        let (dice, noise, now) = (&self.dice, self.noise, Instant::now());
        let latency_ms = *self.latency_ms.entry(node).or_insert_with(|| dice.one_of(&[1, 1, 2, 8]));
        let strikes = |per_mille| per_mille > 0 && dice.below(1000) < per_mille;
        let leg = |least| match strikes(noise.delayed) {
            true => Duration::from_millis(dice.scaled(noise.longest_delay_ms) as u64),
            false => dice.millis(least..=latency_ms),
        };
        let lands = now.max(self.down_until) + leg(0);
        let ends = lands + leg(1);
        if ends <= now + TIMEOUT && !self.cut_off.contains_key(&node) && !strikes(noise.lost) {
            return Fate { lands: Some(lands), ends, answered: true };
        }
        let ends = if dice.percent(50) { now + TIMEOUT } else { now + dice.millis(1..=50) };
        let late = ends + Duration::from_millis(dice.scaled(LATEST_MS) as u64);
        let lands = dice.one_of(&[None, None, Some(lands), Some(late)]);
        Fate { lands: lands.filter(|_| self.cut_off.get(&node) != Some(&false)), ends, answered: false }
    }

    /// Counts what a commit that is about to be made does.
    fn tally(&mut self, node: NodeId, change: &Change, before: Option<Entry>) -> bool {
        let count = |happens: bool, path| happens.then(|| self.scribe.count(path)).is_some();
        let before = before.as_ref().map(|entry| &entry.value[..]);
        let after = change.value.as_deref();
        if change.key.starts_with(StoreRecord::PREFIX) {
            let [old, new] = [before, after].map(record::<StoreRecord>);
            count(new.grants.iter().any(|grant| !old.grants.contains(grant)), "grants for the bulk path");
            if count(old.epoch > 0 && new.epoch > old.epoch, "takeovers") {
                self.scribe.event(&format!("  {node} takes store {} in epoch {}", new.id, new.epoch));
                self.taker = node;
                return true;
            }
        } else if change.key.starts_with(LeaseRecord::PREFIX) {
            let [old, new] = [before, after].map(record::<LeaseRecord>);
            count(old.doubted && after.is_some() && !new.doubted, "doubts cleared");
            if count(after.is_none() && old.holder.node != node.0, "leases taken away") {
                self.scribe.event(&format!("  {node} ends the lease of node {}", old.holder.node));
            }
        } else if change.key.starts_with(ControllerRecord::PREFIX) {
            count(after.is_some(), "elections");
        } else if change.key.starts_with(Map::PREFIX) {
            let [old, new] = [before, after].map(record::<Map>);
            let out = |map: &Map| map.drives.iter().filter(|drive| drive.out).count();
            if count(out(&new) > out(&old), "drives marked out") {
                self.scribe.event(&format!("  {node} marks drives out"));
            }
        }
        false
    }
}

fn record<T: Record>(value: Option<&[u8]>) -> T {
    value.map_or_else(T::default, |value| decode(value).expect("a node wrote it"))
}

#[derive(Clone)]
pub struct Keeper {
    service: Arc<Mutex<Service>>,
    takeover: Arc<Notify>,
}

impl Keeper {
    pub(super) fn new(dice: Dice, scribe: Scribe) -> Self {
        let service = Service {
            dice,
            scribe,
            memory: Arc::default(),
            latency_ms: BTreeMap::new(),
            noise: Noise::default(),
            cut_off: BTreeMap::new(),
            down_until: Instant::now(),
            clear_at: Instant::now(),
            taker: NodeId(0),
        };
        Self { service: Arc::new(Mutex::new(service)), takeover: Arc::default() }
    }

    /// It keeps to the state of now, also if that is replaced.
    pub(super) fn view(&self, node: NodeId) -> Arc<View> {
        Arc::new(View { keeper: self.clone(), node, memory: self.memory() })
    }

    pub fn memory(&self) -> Arc<Memory> {
        lock(&self.service).memory.clone()
    }

    /// Processes that start from now on find an empty state.
    pub fn lose(&self) {
        lock(&self.service).memory = Arc::default();
    }

    pub fn peek<T: Record>(&self, name: &str) -> Option<T> {
        self.memory().entry(&format!("{}{name}", T::PREFIX)).map(|entry| record(Some(&entry.value)))
    }

    pub fn all<T: Record>(&self) -> Vec<T> {
        self.memory().entries(T::PREFIX).iter().map(|entry| record(Some(&entry.value))).collect()
    }

    pub fn map(&self) -> Map {
        self.peek("").unwrap_or_default()
    }

    pub fn lease_of(&self, node: NodeId) -> Option<Holder> {
        self.peek::<LeaseRecord>(&node.0.to_string()).map(|lease| lease.holder)
    }

    /// Ends as the next takeover raises its epoch, with the node that does so.
    pub async fn next_takeover(&self) -> NodeId {
        self.takeover.notified().await;
        lock(&self.service).taker
    }

    /// Only delay and loss apply.
    pub fn set_noise(&self, noise: Noise) {
        lock(&self.service).noise = noise;
    }

    /// The node gets no answers, but some of its commits still land.
    pub fn cut(&self, node: NodeId) {
        lock(&self.service).cut_off.insert(node, true);
    }

    /// Nothing that the node sends from now on arrives, as if its cable were pulled.
    pub fn sever(&self, node: NodeId) {
        lock(&self.service).cut_off.insert(node, false);
    }

    pub fn join(&self, node: NodeId) {
        lock(&self.service).cut_off.remove(&node);
    }

    /// It answers nobody for a time, as while etcd elects a leader or has no quorum.
    pub fn go_down(&self, lasting: Duration) {
        let service = &mut *lock(&self.service);
        service.down_until = service.down_until.max(Instant::now() + lasting);
    }

    /// Ends all cuts and noise.
    pub fn mend(&self) {
        let service = &mut *lock(&self.service);
        service.noise = Noise::default();
        service.cut_off.clear();
    }

    /// When it is up, and every late commit has landed.
    pub fn clear_at(&self) -> Instant {
        let service = lock(&self.service);
        service.clear_at.max(service.down_until)
    }
}

#[derive(Clone)]
pub(super) struct View {
    keeper: Keeper,
    node: NodeId,
    memory: Arc<Memory>,
}

async fn unanswered<T>(fate: Fate) -> Result<T> {
    sleep_until(fate.ends).await;
    fail!(Unavailable, "the cluster state did not answer")
}

impl View {
    async fn read<T>(&self, look: impl FnOnce(&Memory) -> T) -> Result<T> {
        let fate = lock(&self.keeper.service).fate(self.node);
        let Some(lands) = fate.lands.filter(|_| fate.answered) else { return unanswered(fate).await };
        if lands > Instant::now() {
            sleep_until(lands).await;
        }
        let found = look(&self.memory);
        sleep_until(fate.ends).await;
        Ok(found)
    }

    fn land(&self, changes: Vec<Change>, late: bool) -> Option<Revision> {
        let before: Vec<_> = changes.iter().map(|change| self.memory.entry(&change.key)).collect();
        let revision = self.memory.apply(changes.clone())?;
        let service = &mut *lock(&self.keeper.service);
        service.scribe.count(if late { "state: commits that landed late" } else { "state: commits" });
        for (change, before) in changes.iter().zip(before) {
            if service.tally(self.node, change, before) {
                self.keeper.takeover.notify_waiters();
            }
        }
        Some(revision)
    }
}

impl State for View {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>> {
        Box::pin(self.read(|memory| memory.entry(key)))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>> {
        Box::pin(self.read(|memory| memory.entries(prefix)))
    }

    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>> {
        Box::pin(async move {
            let fate = lock(&self.keeper.service).fate(self.node);
            let Some(lands) = fate.lands else { return unanswered(fate).await };
            let (view, late) = (self.clone(), lands > fate.ends);
            {
                let service = &mut *lock(&self.keeper.service);
                service.clear_at = service.clear_at.max(lands);
            }
            // A task of the runtime's own belongs to no process.
            let landing = tokio::spawn(async move {
                sleep_until(lands).await;
                view.land(changes, late)
            });
            if !fate.answered {
                return unanswered(fate).await;
            }
            sleep_until(fate.ends).await;
            Ok(landing.await.expect("it only lands"))
        })
    }
}

/// An etcd that someone else runs.
impl Quorum for View {
    fn report(&self) -> LocalFuture<'_, QuorumReport> {
        Box::pin(async {
            sleep(Duration::from_millis(1)).await;
            let held = lock(&self.keeper.service).reaches(self.node);
            let voter = VoterReport { node: None, url: "simulated".to_owned(), up: held, leader: held };
            QuorumReport { external: true, held, voters: vec![voter], voters_wanted: 1, ..Default::default() }
        })
    }
}
