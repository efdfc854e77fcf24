//! Reports this node's use of quotas and rates to the ledger, and holds its stores and meters to the answer.

use crate::calls::Tally;
use crate::control::{Control, lock};
use crate::ledger::{Figures, Holding, Totals};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_client::{Client, MeterId};
use varve_cluster::{Map, NodeId, StoreId, TenantRecord};
use varve_dataset::usage::arriving_bytes;
use varve_store::Allowance;

pub const TICK: Duration = Duration::from_millis(100);
/// While nothing changes, a report goes only this often.
const QUIET_TICK: Duration = Duration::from_millis(500);
const LEAST_STEP_BYTES: u64 = 256 << 10;

struct Held {
    store: StoreId,
    core: usize,
    tenant: String,
    used_bytes: u64,
    /// That part of it does not count.
    arriving_bytes: u64,
}

/// What a store that has just been opened gets until it has been counted.
pub fn first_allowance(map: &Map, tenant: &str) -> Option<Allowance> {
    map.tenant(tenant)?.quota_bytes.map(|ceiling_bytes| Allowance {
        ceiling_bytes,
        step_bytes: 0,
        is_alone: false,
    })
}

/// Each of several stores may take only a part of what is left, as the figures are a tick old.
fn allowance(quota_bytes: u64, all: Holding, own: &Held) -> Allowance {
    let others_bytes = all.used_bytes.saturating_sub(own.used_bytes - own.arriving_bytes);
    let ceiling_bytes = quota_bytes.saturating_sub(others_bytes).saturating_add(own.arriving_bytes);
    let part_bytes =
        (ceiling_bytes.saturating_sub(own.used_bytes) / (2 * all.stores.max(1))).max(LEAST_STEP_BYTES);
    let is_alone = all.stores <= 1;
    Allowance {
        ceiling_bytes,
        step_bytes: if is_alone { u64::MAX } else { own.used_bytes + part_bytes },
        is_alone,
    }
}

/// What tenants other than this one have reserved and not used, with the default pool's protection.
pub fn kept_raw_bytes(map: &Map, totals: &Totals, tenant: &str) -> u64 {
    let unused = |other: &TenantRecord| {
        let used_bytes = totals.tenants.get(&other.name).map_or(0, |holding| holding.used_bytes);
        other.reserved_bytes.unwrap_or(0).saturating_sub(used_bytes)
    };
    let bytes = map.tenants.iter().filter(|other| other.name != tenant).map(unused).sum();
    map.pools.first().map_or(0, |pool| pool.protection().raw_bytes(bytes))
}

impl Control {
    pub fn enter_figures(&self, node: NodeId, figures: Figures) -> Totals {
        lock(&self.ledger).enter(&self.map(), node, figures)
    }

    async fn held(&self) -> Vec<Held> {
        let mut held = Vec::new();
        for (store, core) in self.cores.routes() {
            let look = async move |client: Client| {
                let open = client.owned(store)?;
                let (used_bytes, tenant) = (open.used_bytes(), open.tenant().to_owned());
                Ok(Held {
                    store,
                    core,
                    tenant,
                    used_bytes,
                    arriving_bytes: arriving_bytes(&open).min(used_bytes),
                })
            };
            held.extend(self.cores.run(core, look).await);
        }
        held
    }

    fn hold_to(&self, map: &Map, totals: &Totals, own: Held) {
        let quota_bytes = map.tenant(&own.tenant).and_then(|tenant| tenant.quota_bytes);
        let allowance = match totals.tenants.get(&own.tenant) {
            Some(all) => quota_bytes.map(|quota_bytes| allowance(quota_bytes, *all, &own)),
            // The ledger's node has yet to hear of the quota.
            None => first_allowance(map, &own.tenant),
        };
        let kept_raw_bytes = kept_raw_bytes(map, totals, &own.tenant);
        self.cores.spawn(own.core, async move |client: Client| {
            client.owned(own.store).iter().for_each(|store| store.set_allowance(allowance, kept_raw_bytes));
        });
    }
}

pub async fn tally(control: Arc<Control>) {
    let (meters, mut read, mut sent) = (control.cores.meters(), Instant::now(), Instant::now());
    let (mut was_counting, mut last_stores, mut was_active) = (false, Vec::new(), false);
    loop {
        let (map, listed) = (control.map(), meters.list());
        let is_counting = map.tenants.iter().any(TenantRecord::is_counted);
        meters
            .is_shared
            .store(map.tenants.iter().any(|tenant| tenant.name != varve_cluster::DEFAULT_TENANT), Relaxed);
        let mut figures = Figures {
            seconds: std::mem::replace(&mut read, Instant::now()).elapsed().as_secs_f64(),
            ..Figures::default()
        };
        for (id, meter) in &listed {
            if let MeterId::Tenant(name) = id {
                meter.set_rate(map.tenant(name).map(|tenant| tenant.rate).unwrap_or_default());
            }
            figures.readings.push((id.clone(), meter.read()));
        }
        let held = if is_counting || was_counting { control.held().await } else { vec![] };
        let counted = held.iter().filter(|own| map.tenant(&own.tenant).is_some_and(TenantRecord::is_counted));
        figures.stores =
            counted.map(|own| (own.store, own.tenant.clone(), own.used_bytes - own.arriving_bytes)).collect();
        let is_active = figures.readings.iter().any(|(_, reading)| {
            reading.weight > 0 || reading.used != [0, 0] || reading.is_short.contains(&true)
        });
        let is_news = is_active || was_active || figures.stores != last_stores || is_counting != was_counting;
        if is_news || (is_counting && sent.elapsed() >= QUIET_TICK) {
            let keeper = control
                .shelf
                .inventory()
                .reached
                .first()
                .map_or(control.this(), |other| control.this().min(*other));
            let stores = figures.stores.clone();
            if let Ok(totals) = control.ask(keeper, Tally(control.this(), figures)).await {
                for ((_, meter), (parts, window)) in listed.iter().zip(&totals.grants) {
                    meter.set_parts(*parts);
                    meter.set_window(*window);
                }
                held.into_iter().for_each(|own| control.hold_to(&map, &totals, own));
                control.seen().totals = totals;
                (was_counting, last_stores, was_active, sent) =
                    (is_counting, stores, is_active, Instant::now());
            }
        }
        drop(listed);
        sleep(if map.tenants.is_empty() && !is_news { QUIET_TICK } else { TICK }).await;
    }
}
