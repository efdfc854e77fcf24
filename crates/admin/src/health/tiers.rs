//! What may be wrong with a pool that has several tiers, or lies on Ceph.

use super::{Findings, Severity};
use crate::words::{bytes, count};
use varve_node::{PoolReport, TierReport};

pub const MEND_CEPH: &str =
    "See `ceph status`, and check that each node can read the configuration and the keyring.";
const MEND_COLD: &str = "Check the endpoint, the bucket and the keys. Service then resumes by itself.";

fn on_drives(pool: &PoolReport) -> impl Iterator<Item = &TierReport> {
    pool.tiers.iter().filter(|tier| pool.ceph.is_none() && tier.tier != "cold")
}

/// It keeps copies on one set of drives.
pub fn is_plain(pool: &PoolReport) -> bool {
    pool.ceph.is_none() && on_drives(pool).count() < 2
}

pub fn is_short(pool: &PoolReport) -> bool {
    match is_plain(pool) {
        true => pool.domains_up < pool.copies,
        false => on_drives(pool).any(|tier| tier.domains_up < tier.width),
    }
}

impl Findings<'_> {
    pub(super) fn check_tiers(&mut self, pool: &PoolReport) {
        let (name, stranded) = (&pool.name, bytes(pool.stranded_bytes));
        let trouble =
            pool.outside_trouble.as_deref().or((pool.stranded_bytes > 0).then_some("it does not answer"));
        match trouble {
            Some(trouble) if pool.ceph.is_some() => {
                let message = format!("Pool {name} cannot use Ceph: {trouble}.");
                self.add(Severity::Critical, "ceph_unreachable", message, MEND_CEPH);
            }
            Some(trouble) if pool.stranded_bytes > 0 => {
                let message = format!("{stranded} in pool {name} cannot be read: {trouble}.");
                self.add(Severity::Critical, "cold_unreachable", message, MEND_COLD);
            }
            Some(trouble) => {
                let message = format!("Old data of pool {name} stays on the drives: {trouble}.");
                self.add(Severity::Warning, "cold_unreachable", message, MEND_COLD);
            }
            None => {}
        }
    }

    pub(super) fn check_tier_drives(&mut self, pool: &PoolReport) {
        let (name, advice) = (&pool.name, self.more_domains(pool));
        for tier in on_drives(pool).filter(|tier| tier.domains_up < tier.width) {
            let working = count(tier.domains_up, format!("working {}", pool.failure_domain));
            let state = format!("its {} tier, {}, has only {working}", tier.tier, tier.protect);
            if tier.domains_up >= tier.min {
                self.add(
                    Severity::Warning,
                    "pool_short_of_drives",
                    format!("Pool {name} is short of drives: {state}."),
                    advice,
                );
            } else if tier.tier == "log" {
                self.add(
                    Severity::Critical,
                    "pool_below_minimum",
                    format!("Pool {name} takes no writes: {state}."),
                    advice,
                );
            } else {
                let message = format!("New data of pool {name} stays in its log tier: {state}.");
                self.add(Severity::Warning, "pool_short_of_drives", message, advice);
            }
        }
    }
}
