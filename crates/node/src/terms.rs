//! Gives each open store the terms of its tenant.
//!
//! Invariant: no store of an encrypted tenant is opened, or stays open, without a key.

use crate::control::Control;
use crate::vault::tenant_of;
use std::sync::Arc;
use std::time::Duration;
use varve_client::Client;
use varve_cluster::{Map, StoreId, StoreRecord, TenantRecord};
use varve_io::{Result, error};
use varve_pool::KeyName;
use varve_store::Terms;

const TICK: Duration = Duration::from_millis(250);

impl Control {
    fn terms_of(&self, tenant: Option<&TenantRecord>) -> Result<Terms> {
        let Some(tenant) = tenant else { return Ok(Terms::default()) };
        let (vault, salt) = (tenant.vault, self.key_salt);
        let key = self.keychain.newest_key(vault).map(|id| KeyName { id, salt }).filter(|_| tenant.encrypt);
        if tenant.encrypt && key.is_none() {
            return Err(error!(Unavailable, "{}", self.keychain.trouble(&self.map()).unwrap_or_default()));
        }
        Ok(Terms { key, vault, compression: tenant.compression(), dedupe: tenant.dedupe })
    }

    /// Also returns its tenant. It needs all of the tenant's keys, whether or not new data is encrypted.
    pub async fn terms_to_open(&self, record: &StoreRecord) -> Result<(String, Terms)> {
        self.refresh_map().await?;
        self.unlock(false).await;
        self.restore_tenants().await?;
        let map = self.map();
        let tenant =
            if record.vault == 0 { map.tenant(&record.tenant) } else { tenant_of(&map, record.vault) };
        // The store's note may be older than its tenant's vault, and the tenant still be in there.
        let is_unknown = tenant.is_none() && record.vault == 0;
        let id = tenant.map_or(record.vault, |tenant| tenant.vault);
        let may_be_theirs = |vault: u64| vault == id || (is_unknown && tenant_of(&map, vault).is_none());
        for vault in map.vaults.iter().filter(|vault| may_be_theirs(vault.id)) {
            self.keychain.open(vault)?;
        }
        self.keychain.follow(&map);
        Ok((tenant.map_or(&record.tenant, |tenant| &tenant.name).clone(), self.terms_of(tenant)?))
    }

    async fn impose(&self, map: &Map, store: StoreId, core: usize) -> Result<()> {
        let tenant = self
            .cores
            .run(core, async move |client: Client| Ok(client.owned(store)?.tenant().to_owned()))
            .await?;
        match self.terms_of(map.tenant(&tenant)) {
            Ok(terms) => {
                let (control, version) = (self.shelf.clone(), map.version);
                // Terms from an older map must not overtake those from a newer.
                let set = async move |client: Client| {
                    let store = client.owned(store)?;
                    let is_current = control.inventory().map.version == version;
                    is_current
                        .then(|| store.set_terms(terms))
                        .ok_or_else(|| error!(Unavailable, "the map has changed"))
                };
                self.cores.run(core, set).await
            }
            Err(error) => {
                self.close_store(store, Duration::ZERO).await;
                self.set_offline(store, error.message.clone());
                Err(error)
            }
        }
    }

    /// Returns once all that one of this node's stores acknowledges is under the newest terms.
    pub async fn enforce_terms(&self, store: StoreId) -> Result<()> {
        self.refresh_map().await?;
        self.unlock(true).await;
        let core =
            self.cores.owner(store).ok_or_else(|| error!(Unavailable, "{store} has just changed owners"))?;
        self.impose(&self.map(), store, core).await?;
        self.cores.run(core, async move |client: Client| client.owned(store)?.enforce_terms().await).await
    }
}

pub async fn follow_terms(control: Arc<Control>) {
    let mut done = None;
    loop {
        let (map, stores) = (control.map(), control.cores.routes());
        let basis = Some((map.version, stores.clone()));
        if done != basis && !(map.tenants.is_empty() && map.vaults.is_empty() && done.is_none()) {
            control.unlock(false).await;
            let mut is_done =
                control.restore_tenants().await.is_ok() && control.keychain.trouble(&map).is_none();
            for (store, core) in stores {
                is_done &= control.impose(&map, store, core).await.is_ok();
            }
            done = if is_done { basis } else { Some(Default::default()) };
        }
        tokio::time::sleep(TICK).await;
    }
}
