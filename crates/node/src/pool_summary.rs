//! The part of a report that is about one pool.

use crate::observe::Observed;
use crate::report::{CacheReport, PoolReport, TierReport};
use crate::summary::{Summary, healths};
use varve_cluster::{DriveClass, DriveId, Flash, PoolRecord};
use varve_pool::{Reserve, Shape, Tier};
use varve_store::{Health, TierUse};

impl Summary<'_> {
    fn stores_of<'a>(&'a self, pool: &'a PoolRecord) -> impl Iterator<Item = &'a Observed> {
        self.stores.iter().filter(|store| store.pool.0 == pool.id)
    }

    pub fn pool(&self, pool: &PoolRecord) -> PoolReport {
        let own = || self.stores_of(pool);
        let sum = |figure: fn(&Health) -> u64| healths(own()).map(figure).sum::<u64>();
        let shape = self.shelf.shape(pool, Flash::Auto);
        let tier = |tier| self.tier(pool, &shape, tier);
        let capacity = tier(Tier::Capacity);
        let (above, below) =
            (shape.is_tiered().then(|| tier(Tier::Log)), pool.cold.as_ref().map(|_| tier(Tier::Cold)));

        let (log, form) = (shape.form(Tier::Log), shape.form(Tier::Capacity));
        let widest = log.protection.width.min(form.protection.as_copies());
        let fewest = healths(own()).filter_map(|health| health.fewest_copies).fold(widest, u32::min);
        let room_bytes = |tier| self.shelf.room_bytes(pool, Flash::Auto, tier, Reserve::Write);
        let dead_bytes = self.reclaimable_bytes(pool, &shape);
        let spent = dead_bytes < shape.segment_bytes || healths(own()).any(|health| health.refusing);
        let full = capacity.domains_up > 0 && room_bytes(Tier::Log) < shape.segment_bytes && spent;
        let reason = |store: &Observed| {
            let known = self.accounts.values().find_map(|account| account.offline.get(&store.id));
            known.cloned().unwrap_or(format!("{} is opening", store.id))
        };
        let (hits, misses) = (
            sum(|health| health.cache.memory_hits + health.cache.flash_hits),
            sum(|health| health.cache.misses),
        );
        let cache = shape.caches.then(|| CacheReport {
            memory_hits: sum(|health| health.cache.memory_hits),
            flash_hits: sum(|health| health.cache.flash_hits),
            misses,
            hit_rate: (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64),
            flash_used_bytes: sum(|health| health.cache.flash_bytes),
            flash_blocks: sum(|health| health.cache.flash_blocks),
        });
        let seen_here = || match (&pool.ceph, &pool.cold) {
            (Some(record), _) => self.shelf.ceph(record).standing().trouble,
            (_, record) => self.shelf.bucket(record.as_ref()?).standing().trouble,
        };
        PoolReport {
            name: pool.name.clone(),
            protect: capacity.protect.clone(),
            copies: pool.copies,
            min: capacity.min,
            failure_domain: pool.failure_domain(),
            domains_up: capacity.domains_up,
            failures_survived: fewest.saturating_sub(1),
            nominal_bytes: form.nominal_bytes,
            stored_bytes: sum(|health| health.stored_bytes),
            available_bytes: capacity.available_bytes.filter(|_| !full).map_or(0, |bytes| bytes + dead_bytes),
            full,
            degraded_bytes: sum(|health| health.degraded_bytes),
            stuck_bytes: sum(|health| health.stuck_bytes),
            misplaced_bytes: sum(|health| health.misplaced_bytes),
            unreachable_bytes: sum(|health| health.unreachable_bytes),
            lost_blocks: sum(|health| health.lost_blocks),
            offline: own().filter(|store| store.health.is_none()).map(reason).collect(),
            tiers: [above, Some(capacity), below].into_iter().flatten().collect(),
            converting_bytes: sum(|health| health.converting_bytes),
            promised_bytes: healths(own()).fold(0, |sum, health| health.promised_bytes.saturating_add(sum)),
            cache,
            flash_written_bytes: self.flash_written_bytes(pool),
            ceph: pool.ceph.clone(),
            cold: pool.cold.clone(),
            cold_after_seconds: pool.cold_after_seconds,
            outside_trouble: healths(own()).find_map(|health| health.trouble.clone()).or_else(seen_here),
            stranded_bytes: sum(|health| health.stranded_bytes),
        }
    }

    /// Pools share drives, so the dead space of any of them can become room in this one. So can the
    /// copies that have yet to become stripes.
    fn reclaimable_bytes(&self, pool: &PoolRecord, shape: &Shape) -> u64 {
        let raw_bytes = |store: &Observed| {
            let (health, other) = (store.health.as_ref()?, self.inventory.map.pool(store.pool)?);
            let (protection, log) = (other.protection(), health.tiers[Tier::Log as usize]);
            let surplus_bytes = if shape.split {
                0
            } else {
                (log.stored_bytes * u64::from(other.copies))
                    .saturating_sub(protection.raw_bytes(log.stored_bytes))
            };
            (other.ceph == pool.ceph && other.is_on_arrays() == pool.is_on_arrays())
                .then(|| protection.raw_bytes(health.dead_bytes) + surplus_bytes)
        };
        pool.protection().data_bytes(self.stores.iter().filter_map(raw_bytes).sum())
    }

    fn flash_written_bytes(&self, pool: &PoolRecord) -> u64 {
        let may_use = pool.ceph.is_none() && pool.only_class().is_none_or(|class| class == DriveClass::Ssd);
        let is_flash = |id: &DriveId| {
            self.inventory.map.drive(*id).is_some_and(|drive| drive.class() == DriveClass::Ssd)
        };
        let drives = self.accounts.values().flat_map(|account| &account.drives);
        drives.filter(|(id, _)| may_use && is_flash(id)).map(|(_, drive)| drive.written_bytes).sum()
    }

    fn usage(&self, pool: &PoolRecord, shape: &Shape, tier: Tier) -> TierUse {
        let mut total = TierUse::default();
        for store in self.stores_of(pool) {
            for (own, used) in [Tier::Log, Tier::Capacity, Tier::Cold]
                .into_iter()
                .zip(store.health.iter().flat_map(|health| health.tiers))
            {
                // A store that is pinned to the flash, or kept off it, has both its tiers on one class.
                let holder = match self.flash.get(&store.id).filter(|_| shape.split && own != Tier::Cold) {
                    Some(Flash::Always) => Tier::Log,
                    Some(Flash::Never) => Tier::Capacity,
                    _ => own,
                };
                if holder == tier {
                    total.stored_bytes += used.stored_bytes;
                    total.raw_bytes += used.raw_bytes;
                }
            }
        }
        total
    }

    fn tier(&self, pool: &PoolRecord, shape: &Shape, tier: Tier) -> TierReport {
        let (inventory, form, used) = (self.inventory, shape.form(tier), self.usage(pool, shape, tier));
        let rule = inventory.tiers(pool, Flash::Auto).rule(tier).filter(|_| pool.ceph.is_none());
        let usable_bytes = Some(form.nominal_bytes).filter(|bytes| rule.is_some() || *bytes > 0);
        let report = TierReport {
            tier: format!("{tier:?}").to_lowercase(),
            class: None,
            protect: if tier == Tier::Cold { "s3" } else { "ceph" }.to_owned(),
            width: 1,
            min: 1,
            domains_up: form.open.into(),
            raw_total_bytes: 0,
            raw_used_bytes: used.raw_bytes,
            usable_bytes,
            available_bytes: usable_bytes
                .map(|_| self.shelf.room_bytes(pool, Flash::Auto, tier, Reserve::Write)),
            stored_bytes: used.stored_bytes,
        };
        let Some(rule) = rule else { return report };
        let working =
            inventory.map.drives.iter().filter(|drive| rule.admits(drive) && inventory.is_up(drive));
        TierReport {
            class: rule.class.or_else(|| {
                let mut classes =
                    inventory.map.drives.iter().filter(|drive| rule.admits(drive)).map(|drive| drive.class());
                classes.next().filter(|first| classes.all(|class| class == *first))
            }),
            protect: rule.protection.to_string(),
            width: rule.protection.width,
            min: rule.min,
            domains_up: inventory.domains_up(&rule),
            raw_total_bytes: working.map(|drive| drive.size_bytes).sum(),
            ..report
        }
    }
}
