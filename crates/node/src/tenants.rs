//! Tenants, who own datasets and keys.
//!
//! Invariant: every store's tenant is in the map. A store is made together with a change to the map,
//! and a tenant goes only if no store has been made since its last one was deleted.

use crate::api::Node;
use crate::calls::Retire;
use crate::control::Control;
use crate::summary::healths;
use crate::vault::{orphans, without_secrets};
use prost::Message;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use varve_client::Client;
use varve_cluster::{
    Compression, DEFAULT_TENANT, KeyRecord, Map, PoolId, Rate, StoreId, StoreRecord, TenantRecord,
};
use varve_dataset::check_name;
use varve_io::{Result, error, fail};

const MAX_EMAIL_BYTES: usize = 254;
/// Any of its keys may set a tenant's metadata, and must not crowd out the others.
const MAX_METADATA_BYTES: usize = 4096;
/// With the rest of a large cluster's map, this fits etcd's default limit on a request.
const MOST_ROOM_BYTES: u64 = 256 << 10;
/// Counted for each key whether it has an old secret or not, so that a rotation always fits.
const OLD_SECRET_BYTES: usize = 48;

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TenantInfo {
    pub name: String,
    pub email: Option<String>,
    /// The default tenant has none.
    pub created_unix: Option<u64>,
    /// The names of its keys, in order.
    pub keys: Vec<String>,
    pub quota_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// What counts against those two, if it has either.
    pub used_bytes: Option<u64>,
    pub compression: Compression,
    pub dedupe: bool,
    pub encrypt: bool,
    /// How many encryption keys it has had.
    pub key_version: u32,
    pub rate: Rate,
}

impl TenantInfo {
    fn of(control: &Control, map: &Map, name: &str) -> Self {
        let record = map.tenant(name).cloned().unwrap_or_default();
        let keys: BTreeSet<_> =
            map.keys.iter().filter(|key| key.tenant == name).map(|key| &key.name).collect();
        let used_bytes = control.seen().totals.tenants.get(name).map_or(0, |holding| holding.used_bytes);
        Self {
            name: name.to_owned(),
            quota_bytes: record.quota_bytes,
            reserved_bytes: record.reserved_bytes,
            used_bytes: record.is_counted().then_some(used_bytes),
            compression: record.compression(),
            dedupe: record.dedupe,
            encrypt: record.encrypt,
            key_version: record.key_version,
            rate: record.rate,
            email: Some(record.email).filter(|email| !email.is_empty()),
            created_unix: Some(record.created_unix).filter(|_| name != DEFAULT_TENANT),
            keys: keys.into_iter().cloned().collect(),
        }
    }
}

pub fn check_exists(map: &Map, tenant: &str) -> Result<()> {
    check_name("tenant", tenant)?;
    if map.tenant(tenant).is_none() {
        check_none_hidden(map)?;
    }
    if !map.has_tenant(tenant) {
        fail!(NotFound, "there is no tenant named {tenant}; see `varve tenant list`");
    }
    Ok(())
}

/// Until all vaults have been opened after a recovery, any name may be that of a tenant in one.
pub fn check_none_hidden(map: &Map) -> Result<()> {
    match orphans(map).next() {
        Some(_) => {
            fail!(Unavailable, "an encrypted tenant is unknown until its secret is given; see `varve status`")
        }
        None => Ok(()),
    }
}

/// Adds one if there is none, as for the default tenant.
pub fn record_mut<'a>(map: &'a mut Map, name: &str) -> &'a mut TenantRecord {
    let at = map.tenants.binary_search_by(|tenant| tenant.name.as_str().cmp(name)).unwrap_or_else(|at| {
        map.tenants.insert(at, TenantRecord { name: name.to_owned(), ..TenantRecord::default() });
        at
    });
    &mut map.tenants[at]
}

pub fn check_email(email: &str) -> Result<()> {
    let has_parts =
        email.split_once('@').is_some_and(|(user, domain)| !user.is_empty() && !domain.is_empty());
    if !has_parts || email.len() > MAX_EMAIL_BYTES || !email.bytes().all(|byte| byte.is_ascii_graphic()) {
        fail!(
            Invalid,
            "write an e-mail address such as ops@example.com, of up to {MAX_EMAIL_BYTES} ASCII characters"
        );
    }
    Ok(())
}

/// Every drive notes the map in its table, so tenants and keys may take an eighth of the smallest table.
fn room_bytes(map: &Map) -> u64 {
    let smallest = map.drives.iter().map(|drive| drive.size_bytes).min().unwrap_or(0);
    let least = if smallest < 128 << 20 { 16 << 10 } else { 32 << 10 };
    (smallest >> 18).clamp(least, MOST_ROOM_BYTES)
}

fn used_bytes(map: &Map) -> u64 {
    let key_bytes = |key: &KeyRecord| {
        let bare = KeyRecord { old_secret_key: String::new(), old_secret_until_unix: 0, ..key.clone() };
        bare.encoded_len() + OLD_SECRET_BYTES
    };
    let shown = without_secrets(map);
    let records = shown.tenants.iter().map(Message::encoded_len).chain(shown.keys.iter().map(key_bytes));
    let records = records.chain(shown.tokens.iter().map(Message::encoded_len));
    let records = records.chain(shown.vaults.iter().map(Message::encoded_len));
    // Each also has a tag and a length.
    records.map(|bytes| bytes as u64 + 4).sum()
}

impl Control {
    /// Changes tenants or keys. A change that takes no more room is never refused for want of it.
    pub async fn change_credentials<T>(&self, mut change: impl FnMut(&mut Map) -> Result<T>) -> Result<T> {
        let _turn = self.turn.lock().await;
        if !self.map().vaults.is_empty() {
            self.refresh_map().await?;
            self.unlock(false).await;
        }
        self.change_map(|map| {
            let (before, value) = (map.clone(), change(map)?);
            self.update_vaults(&before, map)?;
            if used_bytes(map) > used_bytes(&before).max(room_bytes(map)) {
                fail!(
                    NoSpace,
                    "tenants and keys have filled their {} KiB of the cluster's map; revoke keys or delete tenants",
                    room_bytes(map) >> 10
                );
            }
            Ok(value)
        })
        .await
    }

    pub async fn stores_of_tenant(&self, tenant: &str) -> Result<Vec<StoreRecord>> {
        let stores = self.records().list::<StoreRecord>().await?.into_iter();
        let vault = self.map().tenant(tenant).map(|tenant| tenant.vault).filter(|vault| *vault != 0);
        let is_theirs = |store: &StoreRecord| store.tenant == tenant || Some(store.vault) == vault;
        Ok(stores.map(|found| found.record).filter(is_theirs).collect())
    }

    /// Deletes a tenant's stores, which must be empty, and returns their pools.
    async fn retire_stores(&self, client: &Client, tenant: &str) -> Result<BTreeSet<PoolId>> {
        let _turn = self.turn.lock().await;
        if let Some(dataset) = varve_dataset::list(client, Some(tenant)).await?.first() {
            fail!(
                Conflict,
                "the tenant {tenant} still has the {} {}; delete its datasets first",
                dataset.kind,
                dataset.name
            );
        }
        let (stores, postings) = (self.stores_of_tenant(tenant).await?, self.postings().await?);
        for store in stores.iter().map(|store| StoreId(store.id)) {
            let owner = postings.owner(store).ok_or_else(|| {
                error!(
                    Unavailable,
                    "a store of the tenant {tenant} is offline, and may hold data; see `varve status`"
                )
            })?;
            self.ask(owner, Retire(store)).await??;
        }
        Ok(stores.iter().map(|store| PoolId(store.pool)).collect())
    }

    async fn delete_tenant(&self, client: &Client, name: &str) -> Result<()> {
        self.refresh_map().await?;
        check_exists(&self.map(), name)?;
        if name == DEFAULT_TENANT {
            fail!(Invalid, "the tenant {name} cannot be deleted");
        }
        let pools = self.retire_stores(client, name).await?;
        self.refresh_map().await?;
        let (map, is_used) = (self.map(), !self.stores_of_tenant(name).await?.is_empty());
        self.change_credentials(|newest| {
            if is_used || newest.last_store != map.last_store {
                fail!(Conflict, "a volume, a share or a bucket is being created just now; try again");
            }
            newest.tenants.retain(|tenant| tenant.name != name);
            newest.keys.retain(|key| key.tenant != name);
            newest.tokens.retain(|token| token.tenant != name);
            Ok(())
        })
        .await?;
        self.purge_retired().await?;
        for pool in pools.into_iter().filter_map(|pool| map.pool(pool)) {
            // Deleting the pool would remove what is left.
            if let Err(error) = crate::outside::clear_out(client, pool, &map.retired_stores).await {
                tracing::warn!("{error}");
            }
        }
        Ok(())
    }
}

impl Node {
    /// In order of name.
    pub async fn tenants(&self) -> Result<Vec<TenantInfo>> {
        let map = self.newest_map().await?;
        let names: BTreeSet<_> =
            map.tenants.iter().map(|tenant| tenant.name.as_str()).chain([DEFAULT_TENANT]).collect();
        Ok(names.into_iter().map(|name| TenantInfo::of(&self.control, &map, name)).collect())
    }

    pub async fn tenant(&self, name: &str) -> Result<TenantInfo> {
        let map = self.newest_map().await?;
        check_exists(&map, name).map(|()| TenantInfo::of(&self.control, &map, name))
    }

    /// What of its data has yet to be brought into line, in the stores that are served.
    pub async fn converting_bytes(&self, name: &str) -> Result<u64> {
        let name = name.to_owned();
        let add_up = async move |control: std::sync::Arc<Control>, _| {
            let theirs: BTreeSet<_> =
                control.stores_of_tenant(&name).await?.iter().map(|store| StoreId(store.id)).collect();
            let stores = if theirs.is_empty() { vec![] } else { control.observe_stores().await? };
            Ok(healths(stores.iter().filter(|store| theirs.contains(&store.id)))
                .map(|health| health.converting_bytes)
                .sum())
        };
        self.run(add_up).await
    }

    /// Sets items of a tenant's metadata, and removes those whose value is empty.
    pub(crate) async fn edit_metadata(&self, name: String, items: BTreeMap<String, Vec<u8>>) -> Result<()> {
        let edit = move |map: &mut Map| {
            check_exists(map, &name)?;
            let metadata = &mut record_mut(map, &name).metadata;
            metadata.extend(items.clone());
            metadata.retain(|_, value| !value.is_empty());
            if metadata.iter().map(|(item, value)| item.len() + value.len()).sum::<usize>()
                > MAX_METADATA_BYTES
            {
                fail!(Invalid, "an account's metadata may take at most {MAX_METADATA_BYTES} bytes");
            }
            Ok(())
        };
        self.run(async move |control, _| control.change_credentials(edit).await).await
    }

    /// It must have no datasets. Its keys, its tokens and its vault go with it.
    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.run(async move |control, client| control.delete_tenant(&client, &name).await).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use varve_cluster::{DriveId, DriveRecord};
    use varve_drive::Label;

    #[test]
    fn credentials_fit_an_eighth_of_any_drives_table() {
        for size_bytes in
            (26..46).flat_map(|power| [1u64 << power, (1 << power) + (1 << 20), 3 << (power - 1)])
        {
            let map =
                Map { drives: vec![DriveRecord { size_bytes, ..DriveRecord::default() }], ..Map::default() };
            assert!(
                room_bytes(&map) <= Label::new(1, DriveId(1), 1, size_bytes).area_bytes / 8,
                "{size_bytes}"
            );
        }
    }
}
