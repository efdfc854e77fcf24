//! Holds a gateway's requests to the rates of their tenant and dataset, and to the tenant's window.
//!
//! A node's cores share each [`Meter`]. The node reads them, and sets this node's part of each limit.
//! Waiting here holds nothing at a store's owner, so it delays no other tenant.

use crate::reuse::{Probe, Sampler};
use crate::traffic::{Access, Traffic, Traffics};
use serde::{Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use varve_cluster::Rate;

const DEFAULT_BURST_MS: u64 = 100;
/// A request counts once in a window, and once more for each so many bytes.
const WEIGHT_BYTES: u64 = 32 << 10;
/// One who waits looks this often whether the limit has been raised.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A meter outlives its last user by this long, so that connecting again earns no burst.
const KEPT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MeterId {
    Tenant(String),
    /// By its identity.
    Dataset(u64),
}

/// What a meter has seen since it was last read. The pairs are of operations and of bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub rate: Rate,
    pub used: [u64; 2],
    /// Someone had to wait.
    pub is_short: [bool; 2],
    /// Of the requests that have ended: their weight, and their time under way times that.
    pub weight: u64,
    pub busy_micros: u64,
}

/// A token bucket that may go into debt, and a count of all that has been put in and taken out.
#[derive(Default)]
struct Bucket {
    per_second: Option<f64>,
    earned: f64,
    spent: f64,
    is_short: bool,
}

#[derive(Default)]
struct Buckets {
    rate: Rate,
    both: [Bucket; 2],
    filled: Option<Instant>,
}

impl Buckets {
    fn fill(&mut self) {
        let (now, burst_ms) = (Instant::now(), self.rate.burst_ms.unwrap_or(DEFAULT_BURST_MS));
        let seconds = self.filled.replace(now).map_or(f64::INFINITY, |then| (now - then).as_secs_f64());
        for Bucket { per_second, earned, spent, .. } in &mut self.both {
            *earned = per_second
                .map_or(*spent, |rate| (*earned + rate * seconds).min(*spent + rate * burst_ms as f64 / 1e3));
        }
    }

    /// How long until so much has been earned.
    fn wait_for(&mut self, due: [f64; 2]) -> Duration {
        self.fill();
        let seconds = |(bucket, due): (&mut Bucket, f64)| {
            bucket.is_short |= due > bucket.earned && bucket.per_second.is_some();
            bucket.per_second.map_or(0.0, |rate| (due - bucket.earned) / rate)
        };
        Duration::from_secs_f64(self.both.iter_mut().zip(due).map(seconds).fold(0.0, f64::max).min(3600.0))
    }
}

#[derive(Default)]
pub struct Meter {
    is_limited: AtomicBool,
    buckets: Mutex<Buckets>,
    used: [AtomicU64; 2],
    /// The most weight that may be under way, or zero for any.
    window: AtomicU64,
    under_way: AtomicU64,
    queue: tokio::sync::Mutex<()>,
    freed: Notify,
    weight: AtomicU64,
    busy_micros: AtomicU64,
}

impl Meter {
    fn buckets(&self) -> MutexGuard<'_, Buckets> {
        self.buckets.lock().expect("a panic ends the process")
    }

    /// A new limit is all this node's, until it is given its part.
    pub fn set_rate(&self, rate: Rate) {
        let mut buckets = self.buckets();
        if buckets.rate != rate {
            buckets.fill();
            for (bucket, limit) in buckets.both.iter_mut().zip([rate.iops, rate.bytes_per_second]) {
                bucket.per_second = limit.map(|limit| limit as f64);
            }
            (buckets.rate, buckets.filled) = (rate, buckets.filled.filter(|_| buckets.rate.is_limited()));
            self.is_limited.store(rate.is_limited(), Relaxed);
        }
    }

    /// This node's part of each limit, above zero and at most one.
    pub fn set_parts(&self, parts: [f64; 2]) {
        let mut buckets = self.buckets();
        buckets.fill();
        let limits = [buckets.rate.iops, buckets.rate.bytes_per_second];
        for ((bucket, limit), part) in buckets.both.iter_mut().zip(limits).zip(parts) {
            bucket.per_second = limit.map(|limit| limit as f64 * part);
        }
    }

    pub fn is_in_debt(&self) -> bool {
        self.buckets().both.iter().any(|bucket| bucket.spent > bucket.earned)
    }

    pub fn set_window(&self, window: Option<u64>) {
        self.window.store(window.unwrap_or(0), SeqCst);
        self.freed.notify_one();
    }

    pub fn read(&self) -> Reading {
        let mut buckets = self.buckets();
        buckets.fill();
        Reading {
            rate: buckets.rate,
            used: self.used.each_ref().map(|used| used.swap(0, Relaxed)),
            is_short: buckets
                .both
                .each_mut()
                .map(|bucket| std::mem::take(&mut bucket.is_short) || bucket.spent > bucket.earned),
            weight: self.weight.swap(0, Relaxed),
            busy_micros: self.busy_micros.swap(0, Relaxed),
        }
    }

    /// Returns what must have been earned before the spender goes on, which is all that was spent before it.
    fn spend(&self, amounts: [u64; 2]) -> Option<[f64; 2]> {
        let mut buckets = self.is_limited.load(Relaxed).then(|| self.buckets())?;
        buckets.fill();
        Some([0, 1].map(|at| {
            self.used[at].fetch_add(amounts[at], Relaxed);
            let bucket = &mut buckets.both[at];
            let before = bucket.spent;
            bucket.spent += amounts[at] as f64;
            before
        }))
    }

    async fn wait_for(&self, due: [f64; 2]) {
        loop {
            let wait = self.buckets().wait_for(due);
            if wait.is_zero() {
                return;
            }
            sleep(wait.min(LONGEST_SLEEP)).await;
        }
    }

    async fn enter(&self, weight: u64) {
        let _first = self.queue.lock().await;
        while (1..=self.under_way.load(SeqCst)).contains(&self.window.load(SeqCst)) {
            self.freed.notified().await;
        }
        self.under_way.fetch_add(weight, SeqCst);
    }
}

/// A node's meters.
#[derive(Default)]
pub struct Meters {
    all: Mutex<BTreeMap<MeterId, (Arc<Meter>, Instant)>>,
    /// There are several tenants, so requests are timed.
    pub is_shared: AtomicBool,
    pub traffics: Traffics,
    pub sampler: Arc<Sampler>,
}

impl Meters {
    fn get(&self, id: MeterId) -> Arc<Meter> {
        let mut all = self.all.lock().expect("a panic ends the process");
        all.entry(id).or_insert_with(|| (Arc::default(), Instant::now())).0.clone()
    }

    /// Those that are in use or have been lately, and of the datasets' only those with a limit.
    pub fn list(&self) -> Vec<(MeterId, Arc<Meter>)> {
        let (mut all, now) = (self.all.lock().expect("a panic ends the process"), Instant::now());
        all.retain(|_, (meter, used)| {
            *used = if Arc::strong_count(meter) > 1 { now } else { *used };
            *used == now || (meter.is_limited.load(Relaxed) && now - *used < KEPT)
        });
        let matters =
            |id: &MeterId, meter: &Meter| matches!(id, MeterId::Tenant(_)) || meter.is_limited.load(Relaxed);
        all.iter()
            .filter(|(id, (meter, _))| matters(id, meter))
            .map(|(id, (meter, _))| (id.clone(), meter.clone()))
            .collect()
    }
}

/// One session's meters.
pub struct Pacer {
    meters: Arc<Meters>,
    pub tenant: Arc<Meter>,
    pub dataset: Arc<Meter>,
    pub traffic: Arc<Traffic>,
    pub probe: Probe,
    /// The dataset's allow-list. Whoever keeps that and its rate up to date clears `was_used`.
    pub allow: RefCell<Vec<String>>,
    pub was_used: Cell<bool>,
}

/// A request's place in its tenant's window.
pub struct Turn<'a> {
    meter: &'a Meter,
    weight: u64,
    began: Instant,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Self { meter, weight, began } = *self;
        meter.under_way.fetch_sub(weight, SeqCst);
        meter.weight.fetch_add(weight, Relaxed);
        meter.busy_micros.fetch_add(began.elapsed().as_micros() as u64 * weight, Relaxed);
        if meter.window.load(SeqCst) > 0 {
            meter.freed.notify_one();
        }
    }
}

impl Pacer {
    pub fn new(meters: &Arc<Meters>, tenant: &str, dataset: u64) -> Self {
        let (traffic, probe) = (meters.traffics.of(dataset), Probe::new(meters.sampler.clone(), dataset));
        let (tenant, dataset) =
            (meters.get(MeterId::Tenant(tenant.to_owned())), meters.get(MeterId::Dataset(dataset)));
        Self {
            meters: meters.clone(),
            tenant,
            dataset,
            traffic,
            probe,
            allow: RefCell::default(),
            was_used: Cell::new(false),
        }
    }

    /// Waits until what came before has been paid for.
    pub async fn pay(&self, operations: u64, bytes: u64) {
        self.was_used.set(true);
        for meter in [&self.dataset, &self.tenant] {
            if let Some(due) = meter.spend([operations, bytes]) {
                Box::pin(meter.wait_for(due)).await;
            }
        }
    }

    pub fn is_limited(&self) -> bool {
        self.tenant.is_limited.load(Relaxed) || self.dataset.is_limited.load(Relaxed)
    }

    /// For bytes whose number was not known ahead. Later requests wait for them.
    pub fn charge(&self, access: Access, bytes: u64) {
        self.traffic.carry(access, bytes);
        for meter in [&self.dataset, &self.tenant] {
            meter.spend([0, bytes]);
        }
    }

    /// Nobody may wait for a second while holding one.
    pub async fn turn(&self, bytes: u64) -> Option<Turn<'_>> {
        let (meter, weight) = (&*self.tenant, 1 + bytes / WEIGHT_BYTES);
        if !self.meters.is_shared.load(Relaxed) {
            return None;
        }
        if meter.window.load(Relaxed) > 0 {
            Box::pin(meter.enter(weight)).await;
        } else {
            meter.under_way.fetch_add(weight, SeqCst);
        }
        Some(Turn { meter, weight, began: Instant::now() })
    }

    /// Both, for one operation.
    pub async fn admit(&self, bytes: u64) -> Option<Turn<'_>> {
        self.pay(1, bytes).await;
        self.turn(bytes).await
    }
}
