//! What a pool offers a store just now, on drives or on Ceph. No I/O.

use crate::{Inventory, Reserve, Shelf, Tier, Tiers};
use varve_cluster::{DriveClass, Flash, PoolId, PoolRecord, Protection};

/// An object is written a frame at a time, and Ceph recovers it whole.
const CEPH_SEGMENT_BYTES: u64 = 16 << 20;
/// The room of a cold tier, and of a Ceph cluster that does not tell.
const BOUNDLESS_BYTES: u64 = 1 << 56;

/// What a new segment of one tier would be.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    /// Narrower than the pool asks if failure domains are down.
    pub protection: Protection,
    /// What the tier would hold with no reserve and no other pool on its drives. Zero if not known.
    pub nominal_bytes: u64,
    /// It can be made.
    pub open: bool,
}

impl Form {
    fn outside(nominal_bytes: u64, open: bool) -> Self {
        Self { protection: Protection::copies(1), nominal_bytes, open }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Writers start a new segment rather than grow one past this.
    pub segment_bytes: u64,
    /// A piece occupies a multiple of this.
    pub extent_bytes: u64,
    /// The log and the capacity tier have no drive in common.
    pub split: bool,
    /// Some segments may be worth caching.
    pub caches: bool,
    /// The space is Ceph's, whose other users would like dead space back.
    pub borrowed: bool,
    pub cold_after_seconds: Option<u64>,
    /// How many stores share the flash.
    pub stores: u64,
    forms: [Form; 4],
}

impl Shape {
    pub fn form(&self, tier: Tier) -> Form {
        self.forms[tier as usize]
    }

    pub fn without_cold(self) -> Self {
        Self { cold_after_seconds: None, ..self }
    }

    /// Data that is born in the log tier does not stay there.
    pub fn is_tiered(&self) -> bool {
        self.split || self.form(Tier::Capacity).protection.is_coded()
    }
}

impl Inventory {
    /// The map's record of a pool, unless it has been deleted.
    pub(crate) fn present<'a>(&'a self, pool: &'a PoolRecord) -> &'a PoolRecord {
        self.map.pool(PoolId(pool.id)).unwrap_or(pool)
    }

    /// Where the stores of a pool on Ceph note their records.
    pub(crate) fn first_pool<'a>(&'a self, or: &'a PoolRecord) -> &'a PoolRecord {
        self.map.pools.first().unwrap_or(or)
    }
}

impl Tiers {
    /// There is flash in front of the disks that hold the data.
    pub fn fronts_disks(&self) -> bool {
        self.cache.is_some() && self.capacity.class == Some(DriveClass::Hdd)
    }
}

impl Shelf {
    pub fn shape(&self, pool: &PoolRecord, flash: Flash) -> Shape {
        let inventory = self.inventory();
        let (pool, closed) = (inventory.present(pool), Form::outside(0, false));
        let tiers = inventory.tiers(pool, flash);
        let mut shape = Shape {
            segment_bytes: inventory.segment_bytes(),
            extent_bytes: inventory.extent_bytes(),
            split: false,
            caches: false,
            borrowed: pool.ceph.is_some(),
            cold_after_seconds: pool.cold_after_seconds.filter(|_| tiers.chills),
            stores: u64::from(inventory.map.last_store)
                .saturating_sub(inventory.map.retired_stores.len() as u64),
            forms: [closed; 4],
        };
        if let Some(record) = &pool.ceph {
            let standing = self.ceph(record).standing();
            let notes = inventory.tiers(inventory.first_pool(pool), Flash::Auto).log;
            let open = standing.trouble.is_none() && inventory.prospect(&notes).form.open;
            let form = Form::outside(standing.total_bytes.unwrap_or(0), open);
            let (segment_bytes, extent_bytes) = (CEPH_SEGMENT_BYTES, varve_io::SECTOR_BYTES as u64);
            return Shape { segment_bytes, extent_bytes, forms: [form, form, closed, closed], ..shape };
        }
        for tier in [Tier::Log, Tier::Capacity, Tier::Cache] {
            shape.forms[tier as usize] =
                tiers.rule(tier).map_or(closed, |rule| inventory.prospect(&rule).form);
        }
        shape.forms[Tier::Cold as usize].open =
            pool.cold.as_ref().is_some_and(|record| self.bucket(record).standing().trouble.is_none());
        Shape { split: tiers.is_split(), caches: tiers.fronts_disks() || pool.cold.is_some(), ..shape }
    }

    /// How much data fits in a tier before `reserve` is touched.
    pub fn room_bytes(&self, pool: &PoolRecord, flash: Flash, tier: Tier, reserve: Reserve) -> u64 {
        let inventory = self.inventory();
        if let Some(record) = &pool.ceph {
            let free_bytes = self.ceph(record).standing().free_bytes.unwrap_or(BOUNDLESS_BYTES);
            return free_bytes.saturating_sub(reserve.eighths() * 2 * CEPH_SEGMENT_BYTES);
        }
        match inventory.tiers(pool, flash).rule(tier) {
            Some(rule) => inventory.room_bytes(&rule, reserve),
            None if tier == Tier::Cold => BOUNDLESS_BYTES,
            None => 0,
        }
    }
}
