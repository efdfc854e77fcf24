//! Watches the cluster: its load, its problems and its drives' wear.
//!
//! The controller gathers a summary from all nodes, and the others fetch that. Each node keeps its own
//! history of the summaries, so any of them can show the past. A node that finds no controller makes the
//! summary itself, from the nodes that it reaches.

mod events;
mod forecasts;
mod history;
mod load;
mod smart;
mod snapshots;
mod store;
pub(crate) mod webhooks;
mod working_set;

use crate::copies::Copies;
use crate::health::{self, Problem};
use crate::wire;
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};
use tokio::task::JoinSet;
use varve_node::traffic::Counts;
use varve_node::{Node, NodeId};

pub(crate) use load::{Reading, WHOLE_NODE, cpu_time, rates};
pub(crate) use smart::Smart;
pub(crate) use working_set::working_set;

const TICK: Duration = Duration::from_secs(2);
/// A report costs every node some work, so it is made only every so many ticks.
const TICKS_PER_REPORT: u64 = 5;
const TICKS_PER_DAY: u64 = 86_400 / TICK.as_secs();
const FORGET_EVERY: Duration = Duration::from_secs(3600);
const NODES_AT_ONCE: usize = 64;
/// What follows it is for the node's load generator.
pub(crate) const BENCH_TOPIC: &str = "bench ";

/// As of the last report.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Standing {
    problems: Vec<Problem>,
    raw_used_bytes: u64,
    raw_total_bytes: u64,
    /// The share of each pool that is used.
    pools: BTreeMap<String, f64>,
    drives: Vec<Smart>,
    /// Only the controller knows of them.
    schedule_problems: Vec<Problem>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Summary {
    reading: Reading,
    /// `None` until the first report.
    standing: Option<Standing>,
}

#[derive(Default)]
struct State {
    own: Reading,
    /// Since this node started, by dataset.
    totals: BTreeMap<u64, Counts>,
    smart: Vec<Smart>,
    summary: Summary,
    history: history::History,
    events: events::Events,
    runs: snapshots::Runs,
    /// Where this node's admin port listens.
    admin: Option<SocketAddr>,
}

pub struct Watch {
    node: Node,
    dir: PathBuf,
    state: Mutex<State>,
    bench: varve_bench::nodes::Host,
}

pub(crate) fn now_unix() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The answers of the nodes that give one.
async fn gather<T: DeserializeOwned>(node: &Node, topic: &str) -> Vec<(NodeId, T)> {
    let ids: Vec<_> =
        node.roster().nodes.iter().filter(|(_, is_up)| *is_up).map(|(record, _)| NodeId(record.id)).collect();
    let ask = |id| async move { Some((id, serde_json::from_str(&node.inquire(id, topic).await?).ok()?)) };
    stream::iter(ids)
        .map(ask)
        .buffered(NODES_AT_ONCE)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .flatten()
        .collect()
}

fn beyond_report(standing: &Standing, history: &history::History) -> Vec<Problem> {
    [forecasts::problems(standing, history), standing.schedule_problems.clone()].concat()
}

impl Watch {
    /// It runs until `tasks` is dropped, and keeps its files in `dir`.
    pub fn start(
        node: Node,
        dir: PathBuf,
        admin: Option<SocketAddr>,
        smartctl: Option<String>,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let (history, events) = (store::load(&dir, store::HISTORY), store::load(&dir, store::EVENTS));
        let state = State { history, events, admin, ..State::default() }.into();
        let watch = Arc::new(Self { node, bench: varve_bench::nodes::Host::new(dir.clone()), dir, state });
        let weak = Arc::downgrade(&watch);
        watch.node.answer_inquiries(Arc::new(move |topic| weak.upgrade()?.answer(topic)));
        let (alerts, queue) = tokio::sync::mpsc::channel(webhooks::MOST_QUEUED);
        tasks.spawn(webhooks::deliver(watch.node.clone(), queue));
        tasks.spawn(watch.clone().run(alerts));
        tasks.spawn(watch.clone().forget_deleted());
        tasks.spawn(watch.clone().keep_schedules());
        tasks.spawn(varve_mirror::drive(watch.node.clone()));
        if let Some(program) = smartctl {
            tasks.spawn(watch.clone().watch_drives(program));
        }
        watch
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer(&self, topic: &str) -> Option<String> {
        let answer = match topic {
            "reading" => serde_json::to_string(&self.state().own),
            "smart" => serde_json::to_string(&self.state().smart),
            "summary" if self.node.roster().controls => serde_json::to_string(&self.state().summary),
            "admin" => serde_json::to_string(&self.state().admin?),
            "clock" => serde_json::to_string(&SystemTime::now()),
            "host" => serde_json::to_string(&crate::doctor::examine_node(&self.node)),
            working_set::TOPIC => serde_json::to_string(&self.node.sampler().reuse()),
            _ => return self.bench.answer(topic.strip_prefix(BENCH_TOPIC)?),
        };
        answer.ok()
    }

    async fn stand(&self) -> Standing {
        let (report, drives, copies) = tokio::join!(
            self.node.report(),
            gather::<Vec<Smart>>(&self.node, "smart"),
            Copies::gather(&self.node)
        );
        let drives: Vec<_> = drives.into_iter().flat_map(|(_, drives)| drives).collect();
        let used = |pool: &varve_node::PoolReport| {
            let whole = pool.nominal_bytes.max(pool.available_bytes);
            (whole > 0).then(|| (pool.name.clone(), 1.0 - pool.available_bytes as f64 / whole as f64))
        };
        let pools = report.pools.iter().filter_map(used).collect();
        let (raw_used_bytes, raw_total_bytes) = (report.raw_used_bytes, report.raw_total_bytes);
        let schedule_problems = snapshots::problems(&self.state().runs);
        let mut standing =
            Standing { problems: vec![], raw_used_bytes, raw_total_bytes, pools, drives, schedule_problems };
        let ahead =
            beyond_report(&standing, &self.state().history).into_iter().chain(copies.problems()).collect();
        standing.problems = health::assess_with(&report, ahead).problems;
        standing
    }

    /// The controller's, if there is another node in that office.
    async fn fetch(&self, source: &mut Option<NodeId>) -> Option<Summary> {
        if self.node.roster().controls {
            return None;
        } else if let Some(id) = *source
            && let Some(summary) = self.node.inquire(id, "summary").await
        {
            return serde_json::from_str(&summary).ok();
        }
        let summary;
        (*source, summary) = gather(&self.node, "summary").await.pop().unzip();
        summary
    }

    async fn run(self: Arc<Self>, alerts: tokio::sync::mpsc::Sender<wire::Event>) {
        let (mut meter, mut source, mut ticks) = (load::Meter::new(), None, tokio::time::interval(TICK));
        let mut saved = Instant::now();
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        ticks.tick().await;
        for number in 0.. {
            ticks.tick().await;
            if number % TICKS_PER_DAY == TICKS_PER_DAY - 1 {
                self.node.sampler().age();
            }
            let own = meter.read(&self.node, &mut self.state().totals);
            self.state().own = own;
            let fetched = self.fetch(&mut source).await;
            let is_own = fetched.is_none();
            let summary = match fetched {
                Some(summary) => summary,
                None => {
                    let reading = Reading::of_all(
                        gather(&self.node, "reading").await.into_iter().map(|(_, reading)| reading),
                    );
                    let last = self.state().summary.standing.clone();
                    let is_due = last.is_none() || number % TICKS_PER_REPORT == 0;
                    Summary { reading, standing: if is_due { Some(self.stand().await) } else { last } }
                }
            };
            let events = self.record(summary);
            if !events.is_empty() || saved.elapsed() >= history::SAVE_EVERY {
                saved = Instant::now();
                self.save().await;
            }
            // Whoever has made the summary tells of it. Without a quorum that is every node.
            for event in events.into_iter().filter(|_| is_own) {
                if alerts.try_send(event).is_err() {
                    tracing::warn!("an alert was dropped, since the webhooks are far behind");
                }
            }
        }
    }

    fn record(&self, summary: Summary) -> Vec<wire::Event> {
        let (mut state, unix, mut events) = (self.state(), now_unix(), vec![]);
        if let Some(standing) = &summary.standing {
            state.history.add(unix, &summary.reading, standing);
            events = state.events.follow(unix, &standing.problems);
        }
        state.summary = summary;
        events
    }

    pub async fn save(&self) {
        let files = {
            let state = self.state();
            [(store::HISTORY, store::text(&state.history)), (store::EVENTS, store::text(&state.events))]
        };
        let dir = self.dir.clone();
        let _ = tokio::task::spawn_blocking(move || {
            files.iter().for_each(|(name, text)| store::save(&dir, name, text))
        })
        .await;
    }

    pub(crate) fn history(&self, span: wire::Span) -> wire::History {
        self.state().history.show(span, now_unix())
    }

    pub(crate) fn events(&self, limit: usize) -> Vec<wire::Event> {
        self.state().events.newest(limit)
    }

    /// Of the whole cluster, over the last tick.
    pub(crate) fn reading(&self) -> Reading {
        self.state().summary.reading.clone()
    }

    /// Of this node, since it started.
    pub(crate) fn totals(&self) -> BTreeMap<u64, Counts> {
        self.state().totals.clone()
    }

    /// Drops the totals of datasets that have been deleted, whenever it can be told which those are.
    async fn forget_deleted(self: Arc<Self>) {
        loop {
            tokio::time::sleep(FORGET_EVERY).await;
            let mut gone = BTreeSet::from_iter(self.state().totals.keys().copied());
            gone.remove(&WHOLE_NODE);
            if !gone.is_empty()
                && let Ok(datasets) = self.node.datasets(None, None).await
                && datasets.iter().all(|dataset| dataset.online)
            {
                datasets.iter().for_each(|dataset| _ = gone.remove(&dataset.identity));
                self.state().totals.retain(|dataset, _| !gone.contains(dataset));
            }
        }
    }

    fn with_standing<T: Default>(&self, look: impl FnOnce(&Standing, &history::History) -> T) -> T {
        let state = self.state();
        state.summary.standing.as_ref().map(|standing| look(standing, &state.history)).unwrap_or_default()
    }

    pub(crate) fn forecasts(&self) -> Vec<wire::Forecast> {
        self.with_standing(forecasts::all)
    }

    /// Those that a report does not show.
    pub(crate) fn problems_with(&self, copies: &Copies) -> Vec<Problem> {
        self.with_standing(beyond_report).into_iter().chain(copies.problems()).collect()
    }

    /// Where the nodes that are up take admin connections.
    pub(crate) async fn admin_addresses(&self) -> Vec<SocketAddr> {
        let map = self.node.map();
        let public = |(id, address): (NodeId, SocketAddr)| match address.ip().is_unspecified() {
            true => {
                Some(SocketAddr::new(map.node(id)?.address.parse::<SocketAddr>().ok()?.ip(), address.port()))
            }
            false => Some(address),
        };
        gather(&self.node, "admin").await.into_iter().filter_map(public).collect()
    }

    pub(crate) fn drives(&self) -> Vec<Smart> {
        self.with_standing(|standing, _| standing.drives.clone())
    }
}
