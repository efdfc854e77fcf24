//! Turns the nodes' accounts into a [`Report`]. It needs neither the cluster state nor a quorum.

use crate::control::{Control, path_of};
use crate::observe::{Accounts, Observed, observed};
use crate::report::{Counters, DriveReport, DriveState, NodeReport, PoolReport, QuotaReport, Report};
use crate::supervise::node_grace;
use std::collections::BTreeMap;
use varve_cluster::{DriveId, DriveRecord, Flash, NodeId, NodeRecord, PoolId, StoreId, StoreRecord};
use varve_pool::{Inventory, Shelf};
use varve_store::Health;

pub struct Summary<'a> {
    pub shelf: &'a Shelf,
    pub inventory: &'a Inventory,
    pub accounts: &'a Accounts,
    pub stores: &'a [Observed],
    pub flash: BTreeMap<StoreId, Flash>,
    held_bytes: BTreeMap<DriveId, u64>,
    silences: BTreeMap<NodeId, String>,
}

pub fn healths<'a>(stores: impl IntoIterator<Item = &'a Observed>) -> impl Iterator<Item = &'a Health> {
    stores.into_iter().filter_map(|store| store.health.as_ref())
}

impl Control {
    pub async fn report(&self) -> Report {
        let (records, accounts, quorum, _, _) = tokio::join!(
            biased;
            self.records().list::<StoreRecord>(),
            self.accounts(),
            self.quorum(),
            self.refresh_map(),
            self.scrubber.reload(self),
        );
        let listed =
            records.iter().flatten().map(|found| (StoreId(found.record.id), PoolId(found.record.pool)));
        let (stores, inventory) = (observed(listed, &accounts), self.shelf.inventory());
        let mut held_bytes = BTreeMap::new();
        for (id, bytes) in healths(&stores).flat_map(|health| &health.held_bytes) {
            *held_bytes.entry(*id).or_default() += bytes;
        }
        let (silences, state_trouble) = {
            let seen = self.seen();
            (seen.silences.clone(), seen.state_trouble.clone())
        };
        let flash =
            records.iter().flatten().map(|found| (StoreId(found.record.id), found.record.flash())).collect();
        let summary = Summary {
            shelf: &self.shelf,
            flash,
            inventory: &inventory,
            accounts: &accounts,
            stores: &stores,
            held_bytes,
            silences,
        };
        let (map, unlisted) = (&inventory.map, records.err().map(|error| error.message));
        let mut pools: Vec<_> = map.pools.iter().map(|pool| summary.pool(pool)).collect();
        pools.iter_mut().for_each(|pool| pool.offline.extend(unlisted.clone()));
        let sound = |pool: &PoolReport| {
            pool.degraded_bytes + pool.stranded_bytes == 0 && pool.lost_blocks == 0 && pool.offline.is_empty()
        };
        let drives: Vec<_> = map.drives.iter().map(|drive| summary.drive(drive)).collect();
        let working =
            || drives.iter().filter(|drive| matches!(drive.state, DriveState::Up | DriveState::Draining));
        // An owner that has not yet missed a drive still counts the copies on it.
        let counted = |drive: &DriveReport| {
            drive.held_bytes == 0 || matches!(drive.state, DriveState::Up | DriveState::Draining)
        };
        let quota = |tenant: &varve_cluster::TenantRecord| {
            let used_bytes =
                self.seen().totals.tenants.get(&tenant.name).map_or(0, |holding| holding.used_bytes);
            Some(QuotaReport { tenant: tenant.name.clone(), quota_bytes: tenant.quota_bytes?, used_bytes })
        };
        Report {
            cluster_id: format!("{:016x}", map.cluster),
            generation: map.generation,
            protected: pools.iter().all(sound)
                && working().next().is_some()
                && (quorum.is_none() || drives.iter().all(counted)),
            raw_total_bytes: working().map(|drive| drive.size_bytes).sum(),
            raw_used_bytes: working().map(|drive| drive.used_bytes).sum(),
            io_engine: varve_io::engine_name().to_owned(),
            cores: self.cores.count(),
            strays: accounts.values().flat_map(|account| account.strays.clone()).collect(),
            pools,
            scrub: self.scrubber.report(),
            counters: summary.counters(),
            node: self.this().0,
            nodes: map.nodes.iter().map(|node| summary.node(node)).collect(),
            quorum,
            state_trouble: state_trouble.or(unlisted),
            grace_seconds: node_grace(map).as_secs(),
            addresses: self.addresses(),
            quotas: map.tenants.iter().filter_map(quota).collect(),
            drives,
        }
    }
}

impl Summary<'_> {
    fn counters(&self) -> Counters {
        let sum = |figure: fn(&Health) -> u64| healths(self.stores).map(figure).sum();
        let total = |figure: fn(&Counters) -> u64| {
            self.accounts.values().map(|account| figure(&account.counters)).sum()
        };
        Counters {
            client_written_bytes: sum(|health| health.written_bytes),
            client_read_bytes: sum(|health| health.read_bytes),
            owner_relayed_bytes: sum(|health| health.relayed_bytes),
            drive_written_bytes: total(|counters| counters.drive_written_bytes),
            drive_read_bytes: total(|counters| counters.drive_read_bytes),
            cleaned_bytes: sum(|health| health.cleaned_bytes),
            rebuilt_bytes: sum(|health| health.rebuilt_bytes),
            index_bytes: sum(|health| health.index_bytes),
            index_cache_bytes: total(|counters| counters.index_cache_bytes),
            index_cache_hits: total(|counters| counters.index_cache_hits),
            index_cache_misses: total(|counters| counters.index_cache_misses),
        }
    }

    fn drive(&self, record: &DriveRecord) -> DriveReport {
        let (id, node) = (DriveId(record.id), NodeId(record.host));
        let account = self.accounts.get(&node);
        let drive = account.and_then(|account| account.drives.get(&id));
        let (state, trouble) = match drive {
            None if account.is_none() => {
                let why = self.silences.get(&node).filter(|why| !why.is_empty());
                (
                    DriveState::Unreachable,
                    Some(why.map_or("its node does not answer".into(), |why| {
                        format!("its node does not answer: {why}")
                    })),
                )
            }
            None => (DriveState::Missing, Some("it was not found".to_owned())),
            Some(drive) if drive.state == DriveState::Up && record.draining => (DriveState::Draining, None),
            Some(drive) => (drive.state, drive.trouble.clone()),
        };
        DriveReport {
            id: record.id,
            node: record.host,
            slow: self.inventory.slow.contains(&id),
            path: path_of(record),
            class: record.class(),
            state,
            trouble,
            given_up: !matches!(state, DriveState::Up | DriveState::Draining) && !record.wanted(),
            size_bytes: record.size_bytes,
            used_bytes: drive.map_or(0, |drive| record.size_bytes - drive.free_bytes),
            held_bytes: self.held_bytes.get(&id).copied().unwrap_or(0),
            bad_reads: drive.map_or(0, |drive| drive.bad_reads),
        }
    }

    fn node(&self, record: &NodeRecord) -> NodeReport {
        let (map, account) = (&self.inventory.map, self.accounts.get(&NodeId(record.id)));
        NodeReport {
            id: record.id,
            name: record.name.clone(),
            address: record.address.clone(),
            client_address: record.client_address.clone(),
            rack: record.rack.checked_sub(1).and_then(|at| map.racks.get(at as usize)).cloned(),
            up: account.is_some(),
            controller: account.is_some_and(|account| account.controls),
            secret_trouble: account.and_then(|account| account.secret_trouble.clone()),
            maintenance: record.maintenance,
            draining: record.draining,
            cores: record.cores as usize,
            stores: account.map_or(0, |account| account.stores.len()),
            held_bytes: map
                .drives_of(NodeId(record.id))
                .filter_map(|drive| self.held_bytes.get(&DriveId(drive.id)))
                .sum(),
        }
    }
}
