//! Which drives each tier of a pool uses, and in what form. No I/O.

use crate::{Layout, Medium};
use varve_cluster::{DriveClass, DriveRecord, FailureDomain, Flash, Map, PoolRecord, Protection};

/// On a pool of copies on one class of drive, the first two are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Takes small appends: the journal and the index. Always copies.
    Log,
    /// Takes data in large appends.
    Capacity,
    Cold,
    /// One copy on flash, of what can be lost.
    Cache,
}

/// How the segments of one tier are placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub(crate) pool: u32,
    pub(crate) groups: u32,
    pub level: FailureDomain,
    pub class: Option<DriveClass>,
    pub protection: Protection,
    /// The fewest drives that a new segment may take.
    pub min: u32,
}

impl Rule {
    pub fn admits(&self, drive: &DriveRecord) -> bool {
        drive.is_of(self.class)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiers {
    pub log: Rule,
    pub capacity: Rule,
    /// `None` if there is no flash to cache on.
    pub cache: Option<Rule>,
    /// The store may use the pool's cold tier.
    pub chills: bool,
}

impl Tiers {
    /// A pool is hybrid if its disks alone can hold it. Its log leaves the flash when too little of
    /// that is left, but its data never floods the flash because disks have failed.
    pub fn of(map: &Map, pool: &PoolRecord, flash: Flash) -> Self {
        let (level, protection) = (pool.failure_domain(), pool.protection());
        let disks = map.domains(level, |drive| drive.class() == DriveClass::Hdd && !drive.draining);
        let flashes = map.domains(level, |drive| drive.class() == DriveClass::Ssd && drive.wanted());
        let class = pool.only_class().or((disks >= protection.width).then_some(DriveClass::Hdd));
        let may_use_flash =
            flash != Flash::Never && pool.only_class().is_none_or(|class| class == DriveClass::Ssd);
        let hybrid = may_use_flash && class == Some(DriveClass::Hdd) && flashes >= pool.copies;

        let min = pool.min + protection.data_shards - 1;
        let capacity = Rule { pool: pool.id, groups: pool.groups, level, class, protection, min };
        let class = if hybrid { Some(DriveClass::Ssd) } else { class };
        let log = Rule { class, protection: Protection::copies(pool.copies), min: pool.min, ..capacity };
        let (class, protection) = (Some(DriveClass::Ssd), Protection::copies(1));
        let cache = Rule { level: FailureDomain::Drive, class, protection, min: 1, ..capacity };
        Self {
            log,
            capacity: if hybrid && flash == Flash::Always { log } else { capacity },
            cache: (may_use_flash && flashes > 0).then_some(cache),
            chills: flash != Flash::Always && pool.cold.is_some(),
        }
    }

    pub fn rule(&self, tier: Tier) -> Option<Rule> {
        match tier {
            Tier::Log => Some(self.log),
            Tier::Capacity => Some(self.capacity),
            Tier::Cold => None,
            Tier::Cache => self.cache,
        }
    }

    /// The log and the capacity tier have no drive in common.
    pub fn is_split(&self) -> bool {
        self.log.class != self.capacity.class
    }

    /// Whose space the segment takes.
    pub fn holder(&self, map: &Map, layout: &Layout) -> Tier {
        let is_log = if self.is_split() {
            lies_within(map, layout, &self.log)
        } else {
            self.capacity.protection.is_coded() && layout.code().is_none()
        };
        match layout.medium() {
            Medium::Cold => Tier::Cold,
            Medium::Drives if is_log => Tier::Log,
            _ => Tier::Capacity,
        }
    }

    /// Whether a segment of this tier would have the layout's form, and be on its class of drive.
    pub fn suits(&self, map: &Map, layout: &Layout, tier: Tier) -> bool {
        let Some(rule) = self.rule(tier) else { return layout.medium() == Medium::Cold };
        let code = Some(rule.protection).filter(|protection| protection.is_coded());
        !layout.is_outside()
            && layout.code().map(|code| code.protection()) == code
            && lies_within(map, layout, &rule)
    }

    /// A segment's pieces are rebuilt in the form that it has, and on the flash only if it is there.
    pub(crate) fn rule_for(&self, map: &Map, layout: &Layout) -> Rule {
        match layout.code() {
            Some(code) => Rule { protection: code.protection(), min: code.data_shards, ..self.capacity },
            None if self.holder(map, layout) == Tier::Log => self.log,
            None => Rule { class: self.capacity.class, ..self.log },
        }
    }
}

pub(crate) fn lies_within(map: &Map, layout: &Layout, rule: &Rule) -> bool {
    rule.class.is_none()
        || layout.places.iter().filter_map(|place| map.drive(place.drive())).all(|drive| rule.admits(drive))
}
