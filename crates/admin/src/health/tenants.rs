//! Findings about secrets, quotas and promised space.

use super::{Findings, Severity};
use crate::words::bytes;
use varve_node::PoolReport;

/// Promises that a pool cannot keep are named once less than this share of it is free.
const WORRYING_FREE_PERCENT: u64 = 30;
const NEAR_QUOTA_PERCENT: u64 = 90;

pub const GIVE_SECRET: &str = "Put the secret there, or start the node with the right --secret-file or --secret-command. \
     The data is unharmed, and is served again within a minute.";

impl Findings<'_> {
    pub(super) fn check_tenants(&mut self) {
        let report = self.report;
        for (node, trouble) in
            report.nodes.iter().filter_map(|node| Some((node, node.secret_trouble.as_ref()?)))
        {
            let message = format!("Encrypted data cannot be opened{}: {trouble}.", self.on_node(node.id));
            self.add(Severity::Warning, "secret_missing", message, GIVE_SECRET);
        }
        for quota in report
            .quotas
            .iter()
            .filter(|quota| quota.used_bytes >= quota.quota_bytes / 100 * NEAR_QUOTA_PERCENT)
        {
            let (tenant, used) = (&quota.tenant, bytes(quota.used_bytes));
            let message =
                format!("Tenant {tenant} uses {used} of its quota of {}.", bytes(quota.quota_bytes));
            let advice =
                format!("Have it delete data, or raise that with `varve tenant set {tenant} --quota SIZE`.");
            self.add(Severity::Notice, "tenant_near_quota", message, advice);
        }
    }

    pub(super) fn check_promises(&mut self, pool: &PoolReport) {
        if pool.promised_bytes > pool.available_bytes
            && pool.available_bytes < pool.nominal_bytes / 100 * WORRYING_FREE_PERCENT
        {
            let (promised, left) = (bytes(pool.promised_bytes), bytes(pool.available_bytes));
            let message =
                format!("Volumes in pool {} can grow by {promised}, but only {left} is left.", pool.name);
            let advice = "Their clients see free space that is not there. Add a drive with `varve drive add PATH`, \
                          or set quotas with `varve tenant set NAME --quota SIZE`.";
            self.add(Severity::Warning, "pool_overcommitted", message, advice);
        }
    }
}
