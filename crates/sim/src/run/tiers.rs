//! What an operator does to a tiered pool, and what befalls its cold tier or its Ceph.

use super::{Check, Life, World};
use crate::ensure;
use std::time::Duration;
use tokio::time::sleep;
use varve_node::{CephRecord, ColdRecord, FailureDomain, Flash, PoolChange, PoolSpec, Progress, Protection};

/// Shorter than a client waits, so no read may fail for it.
const LONGEST_OUTAGE_MS: usize = 12_000;

impl World {
    fn protection(&self, data_shards: usize) -> Protection {
        Protection::code(data_shards as u32, self.config.copies as u32 - 1)
    }

    pub(super) fn pool_spec(&self) -> PoolSpec {
        let data_shards = self.config.tiering.map_or(1, |tiering| tiering.data_shards);
        let mut spec = PoolSpec::new(self.pool(), self.protection(data_shards), Some(FailureDomain::Drive));
        if self.config.tiering.is_some_and(|tiering| tiering.ceph) {
            spec.ceph = Some(CephRecord {
                conf: "/ceph.conf".to_owned(),
                pool: "sim".to_owned(),
                ..CephRecord::default()
            });
            spec.terms = PoolChange::default();
        }
        if self.config.tiering.is_some_and(|tiering| tiering.cold) {
            spec.terms.cold = Some(ColdRecord { url: "sim".to_owned(), ..ColdRecord::default() });
            spec.terms.cold_after_seconds = Some(Some(self.dice.one_of(&[1, 10, 40])));
        }
        spec
    }

    pub(super) fn is_spinning(&self, disk_number: usize) -> bool {
        match self.config.tiering.map_or(0, |tiering| tiering.flashes) {
            0 => false,
            flashes if disk_number < self.config.drives => disk_number >= flashes,
            _ => self.dice.percent(60),
        }
    }

    /// Returns whether it has caused one.
    pub(super) fn cause_outage(&self) -> bool {
        let has_objects = self.config.tiering.is_some_and(|tiering| tiering.cold || tiering.ceph);
        let strikes = has_objects && !self.machine.objects_are_away() && self.dice.percent(40);
        if strikes {
            let lasting = self.dice.millis(1..=LONGEST_OUTAGE_MS);
            self.say(&format!("the objects are away for {lasting:?}"));
            self.count("faults: outage");
            self.machine.cut_off_objects(lasting);
        }
        strikes
    }
}

impl Life<'_> {
    /// Changes where the data should be, and gives the mover time to act on that.
    pub(super) async fn reform(&self) -> Check {
        let (dice, Some(tiering)) = (&self.dice, self.config.tiering) else { return Ok(()) };
        let volume =
            dice.pick(self.model.borrow().volumes()).filter(|_| self.model.borrow().volumes().len() == 1);
        let outcome = match (dice.below(4), volume) {
            (0, Some(volume)) if tiering.flashes > 0 && !self.config.fills => {
                let flash = dice.one_of(&[Flash::Auto, Flash::Always, Flash::Never]);
                self.say(&format!("{volume} is given --flash {flash}"));
                self.node
                    .set_flash(&volume, flash, Progress::default())
                    .await
                    .map(|_| self.count("changes of flash"))
            }
            (1, _) if tiering.cold => {
                let cold_after_seconds = Some(dice.one_of(&[None, Some(1), Some(20)]));
                self.say(&format!("data is cold after {cold_after_seconds:?}"));
                self.node
                    .change_pool(self.pool(), PoolChange { cold_after_seconds, ..PoolChange::default() })
                    .await
            }
            (2, _) if !tiering.ceph && !self.config.fills => {
                let most =
                    (self.config.drives - tiering.flashes + 1).saturating_sub(self.config.copies).max(1);
                let protection = Some(self.protection(dice.within(1..=most)));
                self.say(&format!("the pool is given {protection:?}"));
                let changed =
                    self.node.change_pool(self.pool(), PoolChange { protection, ..PoolChange::default() });
                changed.await.map(|()| self.count("changes of protection"))
            }
            _ => Ok(()),
        };
        self.say(&format!("{outcome:?}"));
        Ok(())
    }

    /// Lets the data age, with a crash perhaps due at any I/O of the moves that follow.
    pub(super) async fn let_age(&self) -> Check {
        sleep(Duration::from_secs(self.dice.one_of(&[3, 21, 33]))).await;
        for pool in self.report().await?.pools {
            let is_striped =
                |tier: &&varve_node::TierReport| tier.protect.starts_with("ec:") && tier.stored_bytes > 0;
            self.machine.count("pools with stripes", pool.tiers.iter().filter(is_striped).count() as u64);
            self.machine.count("hits on flash", pool.cache.map_or(0, |cache| cache.flash_hits));
        }
        Ok(())
    }

    pub(super) async fn check_objects_are_gone(&self) -> Check {
        for _ in 0..10 {
            if self.config.tiering.is_some_and(|tiering| tiering.cold) && self.machine.object_bytes() > 0 {
                sleep(Duration::from_secs(10)).await;
            }
        }
        let left_bytes = self.machine.object_bytes();
        let most_bytes = if self.config.tiering.is_some_and(|tiering| tiering.ceph) { 16 << 20 } else { 0 };
        ensure!(left_bytes <= most_bytes, "{left_bytes} bytes of objects have leaked");
        Ok(())
    }
}
