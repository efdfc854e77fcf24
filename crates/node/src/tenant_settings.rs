//! Makes tenants, and changes their quotas, rates and the way their data is kept.

use crate::api::Node;
use crate::calls::Enforce;
use crate::control::Control;
use crate::tally::{TICK, kept_raw_bytes};
use crate::tenants::{TenantInfo, check_email, check_exists, check_none_hidden, record_mut};
use crate::vault::{Contents, DataKey};
use std::time::Duration;
use varve_cluster::{Compression, Flash, Map, Rate, StoreId, TenantRecord, changed};
use varve_dataset::check_name;
use varve_io::{ErrorKind, Result, error, fail};
use varve_pool::{Reserve, Tier};
use varve_vault::{KEY_BYTES, Secret};

const LEAST_QUOTA_BYTES: u64 = 1 << 20;
/// No sum of these can overflow.
const MOST_RESERVED_BYTES: u64 = 1 << 50;
const ENFORCE_ATTEMPTS: u32 = 20;

/// What is `None` stays as it is. Zero removes a limit, and an empty address the address.
#[derive(Clone, Debug, Default)]
pub struct TenantChange {
    pub email: Option<String>,
    pub quota_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub compression: Option<Compression>,
    pub dedupe: Option<bool>,
    pub encrypt: Option<bool>,
    pub rate: Rate,
    /// New data gets a new key.
    pub rotate_key: bool,
}

impl TenantChange {
    fn apply(&self, map: &mut Map, name: &str) -> Result<()> {
        if let Some(email) = self.email.as_ref().filter(|email| !email.is_empty()) {
            check_email(email)?;
            if let Some(other) =
                map.tenants.iter().find(|other| other.name != name && other.email.eq_ignore_ascii_case(email))
            {
                fail!(Conflict, "{email} is the address of the tenant {}; choose another", other.name);
            }
        }
        let tenant = record_mut(map, name);
        tenant.email = self.email.clone().unwrap_or(tenant.email.clone());
        tenant.quota_bytes = changed(tenant.quota_bytes, self.quota_bytes);
        tenant.reserved_bytes = changed(tenant.reserved_bytes, self.reserved_bytes);
        tenant.set_compression(self.compression.unwrap_or(tenant.compression()));
        tenant.dedupe = self.dedupe.unwrap_or(tenant.dedupe);
        tenant.encrypt = self.encrypt.unwrap_or(tenant.encrypt);
        tenant.rate = tenant.rate.with(self.rate)?;
        if [tenant.quota_bytes, tenant.reserved_bytes]
            .iter()
            .flatten()
            .any(|bytes| *bytes < LEAST_QUOTA_BYTES)
        {
            fail!(
                Invalid,
                "a quota or a reservation must be at least 1 MiB; write a size with its unit, such as 10G"
            );
        }
        if tenant.reserved_bytes > Some(tenant.quota_bytes.unwrap_or(u64::MAX).min(MOST_RESERVED_BYTES)) {
            fail!(Invalid, "a reservation cannot be more than the quota, or than 1 PiB");
        }
        if self.rotate_key && !tenant.encrypt {
            fail!(Invalid, "the tenant {name} is not encrypted; see `varve tenant set {name} --encrypt`");
        }
        Ok(())
    }

    fn changes_terms(&self) -> bool {
        self.compression.is_some() || self.dedupe.or(self.encrypt).is_some() || self.rotate_key
    }
}

impl Control {
    /// Gives the tenant a new key, and a vault if it has none.
    fn add_key(&self, map: &mut Map, name: &str, secret: &Secret) -> Result<()> {
        let (tenant, key) = (record_mut(map, name), self.random_bytes::<KEY_BYTES>().to_vec());
        tenant.vault = if tenant.vault == 0 { self.platform.random().max(1) } else { tenant.vault };
        tenant.key_version += 1;
        let tenant = tenant.clone();
        let old = map.vaults.extract_if(.., |vault| vault.id == tenant.vault).next();
        let mut data_keys =
            old.map(|vault| self.keychain.open(&vault)).transpose()?.map_or(vec![], |old| old.data_keys);
        data_keys.push(DataKey { id: self.platform.random().max(1), bytes: key });
        map.vaults.push(Contents::of(map, &tenant, data_keys).wrap(secret, self.random_bytes()));
        Ok(())
    }

    async fn check_reservation(&self, client: &varve_client::Client, name: &str, bytes: u64) -> Result<()> {
        let used_bytes: u64 =
            varve_dataset::list(client, Some(name)).await?.iter().map(|found| found.stored_bytes).sum();
        let (map, totals) = (self.map(), self.seen().totals.clone());
        let pool = &map.pools[0];
        let kept_bytes = pool.protection().data_bytes(kept_raw_bytes(&map, &totals, name));
        let room_bytes = self
            .shelf
            .room_bytes(pool, Flash::Auto, Tier::Capacity, Reserve::Write)
            .saturating_sub(kept_bytes);
        if bytes > room_bytes + used_bytes
            && map.tenant(name).and_then(|tenant| tenant.reserved_bytes) < Some(bytes)
        {
            fail!(
                NoSpace,
                "at most {} MiB can be reserved for {name}; add a drive",
                (room_bytes + used_bytes) >> 20
            );
        }
        Ok(())
    }

    /// A store that no node serves gets its terms when it is opened.
    async fn enforce(&self, store: StoreId) -> Result<()> {
        let mut attempts = 1..ENFORCE_ATTEMPTS;
        loop {
            let Some(owner) = self.postings().await?.owner(store) else { return Ok(()) };
            match self.ask(owner, Enforce(store)).await.and_then(|outcome| outcome) {
                Err(error) if error.kind == ErrorKind::Unavailable && attempts.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(250)).await
                }
                outcome => return outcome,
            }
        }
    }

    async fn set_tenant(
        &self,
        client: &varve_client::Client,
        name: &str,
        change: TenantChange,
        is_new: bool,
    ) -> Result<()> {
        self.refresh_map().await?;
        let prepare = |map: &mut Map| {
            match is_new {
                true if map.has_tenant(name) => {
                    fail!(Conflict, "the tenant {name} already exists; choose another name")
                }
                true => check_none_hidden(map)?,
                false => check_exists(map, name)?,
            }
            change.apply(map, name)?;
            let tenant: &mut TenantRecord = record_mut(map, name);
            tenant.created_unix = if is_new { self.platform.unix_seconds() } else { tenant.created_unix };
            Ok(change.rotate_key || (tenant.encrypt && tenant.vault == 0))
        };
        // A rehearsal, so that no secret is made for a change that is refused.
        let needs_key = prepare(&mut Map::clone(&self.map()))?;
        if let Some(bytes) = change.reserved_bytes {
            self.check_reservation(client, name, bytes).await?;
        }
        let secret = if needs_key { Some(self.wrapping_secret(false).await?) } else { None };
        let set = |map: &mut Map| match (prepare(map)?, &secret) {
            (false, _) => Ok(()),
            (true, Some(secret)) if self.is_current(map, secret) => self.add_key(map, name, secret),
            _ => Err(error!(Conflict, "the tenant or the secret is being changed just now; try again")),
        };
        self.change_credentials(set).await?;
        for store in self.stores_of_tenant(name).await?.iter().filter(|_| change.changes_terms()) {
            let unsure =
                |error: varve_io::Error| error.about("the change is made, but not yet in force everywhere");
            self.enforce(StoreId(store.id)).await.map_err(unsure)?;
        }
        if change.quota_bytes.or(change.reserved_bytes).is_some() {
            tokio::time::sleep(8 * TICK).await;
        }
        Ok(())
    }
}

impl Node {
    pub async fn create_tenant(&self, name: &str, change: TenantChange) -> Result<TenantInfo> {
        self.change_tenant(name, change, true).await
    }

    /// Returns once new writes follow it. Upkeep then brings old data into line.
    pub async fn set_tenant(&self, name: &str, change: TenantChange) -> Result<TenantInfo> {
        self.change_tenant(name, change, false).await
    }

    async fn change_tenant(&self, name: &str, change: TenantChange, is_new: bool) -> Result<TenantInfo> {
        check_name("tenant", name)?;
        let owned = name.to_owned();
        self.run(async move |control, client| control.set_tenant(&client, &owned, change, is_new).await)
            .await?;
        self.tenant(name).await
    }
}
