//! A tenant's vault: its keys, and all that the map says of it, wrapped by the operator's secret. No I/O.
//!
//! Invariant: each change to such a tenant wraps its vault anew. So the notes on the drives leave the
//! tenant out, and a recovery brings it back once the secret is at hand.

use std::collections::BTreeSet;
use varve_cluster::{KeyRecord, Map, TenantRecord, TokenRecord, VaultRecord, decode, encode};
use varve_io::{Result, error};
use varve_vault::{KEY_BYTES, SALT_BYTES, Secret};

#[derive(Clone, PartialEq, prost::Message)]
#[prost(skip_debug)]
pub struct DataKey {
    /// Random, and not zero.
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub bytes: Vec<u8>,
}

impl DataKey {
    pub fn entry(&self) -> Option<(u64, [u8; KEY_BYTES])> {
        Some((self.id, self.bytes[..].try_into().ok()?))
    }
}

#[derive(Clone, PartialEq, prost::Message)]
#[prost(skip_debug)]
pub struct Contents {
    /// The last is in use.
    #[prost(message, repeated, tag = "1")]
    pub data_keys: Vec<DataKey>,
    #[prost(message, required, tag = "2")]
    pub tenant: TenantRecord,
    #[prost(message, repeated, tag = "3")]
    keys: Vec<KeyRecord>,
    #[prost(message, repeated, tag = "4")]
    tokens: Vec<TokenRecord>,
}

impl Contents {
    pub fn of(map: &Map, tenant: &TenantRecord, data_keys: Vec<DataKey>) -> Self {
        Self {
            data_keys,
            tenant: tenant.clone(),
            keys: map.keys.iter().filter(|key| key.tenant == tenant.name).cloned().collect(),
            tokens: map.tokens.iter().filter(|token| token.tenant == tenant.name).cloned().collect(),
        }
    }

    pub fn wrap(&self, secret: &Secret, salt: [u8; SALT_BYTES]) -> VaultRecord {
        let id = self.tenant.vault;
        VaultRecord { id, secret: secret.id(), wrapped: secret.wrap(salt, id, encode(self)) }
    }

    pub fn unwrap(vault: &VaultRecord, secret: &Secret) -> Result<Self> {
        decode(
            &secret
                .unwrap(vault.id, &vault.wrapped)
                .ok_or_else(|| error!(Damaged, "a tenant's keys are damaged"))?,
        )
    }

    /// Puts back what the drives' notes have left out.
    pub fn restore(&self, map: &mut Map) {
        map.tenants.retain(|tenant| tenant.name != self.tenant.name);
        map.tenants.push(self.tenant.clone());
        map.tenants.sort_by(|a, b| a.name.cmp(&b.name));
        map.keys.extend(self.keys.iter().cloned());
        map.keys.sort_by(|a, b| a.access_key.cmp(&b.access_key));
        map.tokens.extend(self.tokens.iter().cloned());
    }
}

/// The map as the drives get it.
pub fn without_secrets(map: &Map) -> Map {
    let hidden: BTreeSet<_> =
        map.tenants.iter().filter(|tenant| tenant.vault != 0).map(|tenant| &tenant.name).collect();
    let mut shown = map.clone();
    shown.tenants.retain(|tenant| !hidden.contains(&tenant.name));
    shown.keys.retain(|key| !hidden.contains(&key.tenant));
    shown.tokens.retain(|token| !hidden.contains(&token.tenant));
    shown
}

pub fn tenant_of(map: &Map, vault: u64) -> Option<&TenantRecord> {
    map.tenants.iter().find(|tenant| tenant.vault == vault)
}

/// After a recovery, a vault has no tenant until some node has opened it.
pub fn orphans(map: &Map) -> impl Iterator<Item = &VaultRecord> {
    map.vaults.iter().filter(|vault| tenant_of(map, vault.id).is_none())
}
