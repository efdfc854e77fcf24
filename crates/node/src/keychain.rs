//! Opens the tenants' vaults with the operator's secret, and shares Varve's own secret between nodes.
//!
//! Invariant: a secret is durable on this node, and on every other that answers, before it wraps
//! anything. Only `varve secret rotate --destroy-old` ever removes one.

use crate::api::Node;
use crate::calls::{AskSecret, DropSecrets, OfferSecret};
use crate::control::{Control, lock};
use crate::secret::SecretSource;
use crate::vault::{Contents, DataKey, orphans, tenant_of};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::{Map, NodeId, VaultRecord};
use varve_io::{Error, Result, error, fail};
use varve_vault::{Keyring, Secret, Secrets};

/// A secret that is missing is looked for again this often.
const SEARCH_PAUSE: Duration = Duration::from_secs(3);

pub struct Keychain {
    source: Arc<dyn SecretSource>,
    pub keyring: Arc<Keyring>,
    /// Held while the source is read or written.
    busy: tokio::sync::Mutex<()>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    secrets: Secrets,
    searched: Option<Instant>,
    source_trouble: Option<Error>,
    /// By vault: what was last opened, and its keys.
    open: BTreeMap<u64, (VaultRecord, Vec<DataKey>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SecretInfo {
    /// Where this node gets it.
    pub source: String,
    /// Varve has made it, and shares it with the other nodes.
    pub is_own: bool,
    /// The fingerprints of the secrets that wrap some tenant's keys, and of those that this node has.
    pub needed: Vec<String>,
    pub present: Vec<String>,
    pub trouble: Option<String>,
}

fn fingerprint(id: u64) -> String {
    format!("{id:016x}")
}

impl Keychain {
    pub fn new(source: Arc<dyn SecretSource>) -> Self {
        Self { source, keyring: Arc::default(), busy: Default::default(), known: Default::default() }
    }

    /// The caller is `busy`. A source that fails takes nothing from a running node.
    async fn reload(&self) -> Result<Secrets> {
        let outcome = self.source.read().await;
        let mut known = lock(&self.known);
        known.source_trouble = outcome.as_ref().err().cloned();
        if let Some(secrets) = outcome.as_ref().ok().filter(|secrets| !secrets.0.is_empty()) {
            known.secrets = secrets.clone();
        }
        outcome
    }

    async fn edit(&self, edit: impl FnOnce(&mut Vec<Secret>)) -> Result<Secrets> {
        let _busy = self.busy.lock().await;
        let old = self.reload().await?;
        let mut new = old.clone();
        if self.source.is_own() {
            edit(&mut new.0);
        }
        if new != old {
            self.source.write(new.clone()).await?;
            lock(&self.known).secrets = new.clone();
        }
        Ok(new)
    }

    async fn add(&self, secret: Secret) -> Result<Secrets> {
        self.edit(|secrets| {
            secrets.splice(..0, (!secrets.contains(&secret)).then_some(secret)).for_each(drop)
        })
        .await
    }

    pub fn secret_of(&self, vault: &VaultRecord) -> Result<Secret> {
        let known = lock(&self.known);
        known.secrets.find(vault.secret).cloned().ok_or_else(|| {
            let (wanted, source) = (fingerprint(vault.secret), &self.source);
            let why = match &known.source_trouble {
                Some(trouble) => trouble.message.clone(),
                None if known.secrets.0.is_empty() => format!("{source} does not exist"),
                None => format!("{source} holds another secret"),
            };
            error!(
                Unavailable,
                "an encrypted tenant needs the secret with the fingerprint {wanted}, but {why}"
            )
        })
    }

    pub fn open(&self, vault: &VaultRecord) -> Result<Contents> {
        Contents::unwrap(vault, &self.secret_of(vault)?)
    }

    /// Makes the keyring hold the keys of the map's vaults, and no others.
    pub fn follow(&self, map: &Map) {
        for vault in &map.vaults {
            let is_known = lock(&self.known).open.get(&vault.id).is_some_and(|(opened, _)| opened == vault);
            if !is_known && let Ok(contents) = self.open(vault) {
                lock(&self.known).open.insert(vault.id, (vault.clone(), contents.data_keys));
            }
        }
        let open = &mut lock(&self.known).open;
        open.retain(|id, _| map.vaults.iter().any(|vault| vault.id == *id));
        self.keyring.hold(open.values().flat_map(|(_, keys)| keys).filter_map(DataKey::entry).collect());
    }

    /// Of the keys that this node has of that vault.
    pub fn newest_key(&self, vault: u64) -> Option<u64> {
        Some(lock(&self.known).open.get(&vault)?.1.last()?.id)
    }

    pub fn trouble(&self, map: &Map) -> Option<String> {
        map.vaults.iter().find_map(|vault| self.secret_of(vault).err()).map(|error| error.message)
    }
}

impl Control {
    pub fn random_bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = self.platform.random().to_le_bytes());
        bytes
    }

    /// Links need not be encrypted, so a secret travels under one that only the cluster's nodes have.
    fn pack_secret(&self, secret: &Secret) -> Option<Vec<u8>> {
        let text = Secrets(vec![secret.clone()]).text().into_bytes();
        let member = self.membership.as_ref().filter(|_| self.keychain.source.is_own())?;
        Some(Secret::from_random(&member.common_key).wrap(self.random_bytes(), secret.id(), text))
    }

    fn unpack_secret(&self, id: u64, packed: &[u8]) -> Option<Secret> {
        let text = Secret::from_random(&self.membership.as_ref()?.common_key).unwrap(id, packed)?;
        Secrets::parse(&text).ok()?.find(id).cloned()
    }

    pub fn lend_secret(&self, id: u64) -> Option<Vec<u8>> {
        let secret = lock(&self.keychain.known).secrets.find(id).cloned();
        self.pack_secret(&secret?)
    }

    /// Succeeds if this node has that secret afterwards.
    pub async fn take_secret(&self, id: u64, packed: Option<Vec<u8>>) -> Result<()> {
        let secrets = match packed.and_then(|packed| self.unpack_secret(id, &packed)) {
            Some(secret) => self.keychain.add(secret).await?,
            None => self.keychain.edit(|_| ()).await?,
        };
        let source = &self.keychain.source;
        secrets.find(id).map(drop).ok_or_else(|| error!(Conflict, "{source} does not have it"))
    }

    /// Looks for the secrets that the map needs, here and on the other nodes, and opens what it can.
    pub async fn unlock(&self, at_once: bool) {
        let (keychain, map) = (&self.keychain, self.map());
        let missing = || map.vaults.iter().filter(|vault| keychain.secret_of(vault).is_err());
        if missing().next().is_some() {
            let _busy = keychain.busy.lock().await;
            let searched = lock(&keychain.known).searched;
            if !at_once && searched.is_some_and(|at| at.elapsed() < SEARCH_PAUSE) {
                return keychain.follow(&self.map());
            }
            let _ = keychain.reload().await;
            lock(&keychain.known).searched = Some(Instant::now());
        }
        for VaultRecord { secret: id, .. } in missing().filter(|_| keychain.source.is_own()) {
            for packed in self.ask_others(AskSecret(*id)).await.into_iter().filter_map(|(_, packed)| packed) {
                if let Err(error) = self.take_secret(*id, Some(packed)).await {
                    tracing::warn!("the secret from another node cannot be kept: {error}");
                }
            }
        }
        keychain.follow(&self.map());
    }

    /// Brings back the tenants that a recovery has left in their vaults.
    pub async fn restore_tenants(&self) -> Result<()> {
        if !orphans(&self.map()).any(|vault| self.keychain.secret_of(vault).is_ok()) {
            return Ok(());
        }
        let restore = |map: &mut Map| {
            let opened: Vec<_> = orphans(map).filter_map(|vault| self.keychain.open(vault).ok()).collect();
            opened.iter().for_each(|contents| contents.restore(map));
            Ok(())
        };
        self.change_map(restore).await
    }

    /// Sees that every node which answers has the secret.
    async fn spread(&self, secret: &Secret) -> Result<()> {
        for (node, outcome) in self.ask_others(OfferSecret(secret.id(), self.pack_secret(secret))).await {
            let name =
                |node: NodeId| self.map().node(node).map(|record| record.name.clone()).unwrap_or_default();
            outcome.map_err(|error| {
                let wanted = fingerprint(secret.id());
                error!(
                    Conflict,
                    "the node {} lacks the secret {wanted}: {error}; give all nodes the same",
                    name(node)
                )
            })?;
        }
        Ok(())
    }

    /// The one that wraps the other vaults, or else the source's first. `renew` takes or makes a new first.
    pub async fn wrapping_secret(&self, renew: bool) -> Result<Secret> {
        self.refresh_map().await?;
        self.unlock(true).await;
        let in_use = self.map().vaults.first().map(|vault| self.keychain.secret_of(vault)).transpose()?;
        if let Some(secret) = in_use.filter(|_| !renew) {
            return Ok(secret);
        }
        let make = |secrets: &mut Vec<Secret>| {
            // A file that has gone missing is written again.
            let known = lock(&self.keychain.known).secrets.0.clone();
            secrets.extend(known.into_iter().filter(|secret| !secrets.contains(secret)).collect::<Vec<_>>());
            if renew || secrets.is_empty() {
                secrets.insert(0, Secret::from_random(&self.random_bytes()));
            }
        };
        let secret = self.keychain.edit(make).await?.0.swap_remove(0);
        self.spread(&secret).await.map(|()| secret)
    }

    /// Removes from Varve's own file these secrets and all older ones, unless they wrap something.
    pub async fn drop_secrets(&self, ids: &[u64]) -> Result<()> {
        self.refresh_map().await?;
        let map = self.map();
        let remove = |secrets: &mut Vec<Secret>| {
            // The node that asks may have joined too late to know the oldest.
            let old: Vec<_> = secrets.iter().map(Secret::id).skip_while(|id| !ids.contains(id)).collect();
            let is_spent = |id| old.contains(&id) && map.vaults.iter().all(|vault| vault.secret != id);
            if !secrets.iter().all(|secret| is_spent(secret.id())) {
                secrets.retain(|secret| !is_spent(secret.id()));
            }
        };
        self.keychain.edit(remove).await.map(drop)
    }

    /// Whether a new vault may be wrapped in it: a rotation may since have replaced or destroyed it.
    pub fn is_current(&self, map: &Map, secret: &Secret) -> bool {
        map.vaults.first().is_none_or(|vault| vault.secret == secret.id())
            && lock(&self.keychain.known).secrets.0.contains(secret)
    }

    async fn rotate_secret(&self, destroy_old: bool) -> Result<()> {
        let (_turn, source) = (self.turn.lock().await, &self.keychain.source);
        if destroy_old && !source.is_own() {
            fail!(
                Invalid,
                "Varve does not change {source}; rotate without --destroy-old, then remove the old secret"
            );
        }
        if destroy_old && self.shelf.inventory().reached.len() + 1 < self.map().nodes.len() {
            fail!(Unavailable, "a node is down, and would keep the old secret; see `varve node list`");
        }
        self.refresh_map().await?;
        let in_use = |map: &Map| map.vaults.first().map(|vault| vault.secret);
        let (old, secret) = (in_use(&self.map()), self.wrapping_secret(true).await?);
        let rewrap = |map: &mut Map| {
            // That rotation may have destroyed this one's secret, as one that wrapped nothing.
            if in_use(map) != old {
                fail!(Conflict, "another node has just changed the secret; try again");
            }
            if !source.is_own()
                && !map.vaults.is_empty()
                && map.vaults.iter().all(|vault| vault.secret == secret.id())
            {
                fail!(
                    Conflict,
                    "the first secret in {source} is in use already; put a new one above it, on every node"
                );
            }
            for vault in &mut map.vaults {
                *vault = self.keychain.open(vault)?.wrap(&secret, self.random_bytes());
            }
            Ok(())
        };
        self.change_map(rewrap).await?;
        if destroy_old {
            let ids: Vec<_> = lock(&self.keychain.known)
                .secrets
                .0
                .iter()
                .map(Secret::id)
                .filter(|id| *id != secret.id())
                .collect();
            let outcomes = self.ask_others(DropSecrets(ids.clone())).await;
            self.drop_secrets(&ids).await?;
            if outcomes.len() + 1 < self.map().nodes.len() {
                fail!(
                    Unavailable,
                    "the secret is rotated, but a node keeps the old one; rotate again when all are up"
                );
            }
            outcomes.into_iter().try_for_each(|(_, outcome)| outcome)?;
        }
        Ok(())
    }

    /// Wraps anew the vaults whose tenants differ from `before`, and drops those of tenants that have gone.
    pub fn update_vaults(&self, before: &Map, map: &mut Map) -> Result<()> {
        for vault in &before.vaults {
            let contents = |map: &Map| Some(Contents::of(map, tenant_of(map, vault.id)?, vec![]));
            let Some(at) = map.vaults.iter().position(|now| now.id == vault.id) else { continue };
            match contents(map) {
                now if now == contents(before) => {}
                None => drop(map.vaults.remove(at)),
                Some(mut now) => {
                    now.data_keys = self.keychain.open(&map.vaults[at])?.data_keys;
                    map.vaults[at] =
                        now.wrap(&self.keychain.secret_of(&map.vaults[at])?, self.random_bytes());
                }
            }
        }
        Ok(())
    }
}

impl Node {
    pub async fn secret(&self) -> Result<SecretInfo> {
        let describe = async |control: Arc<Control>, _| {
            control.refresh_map().await?;
            control.unlock(true).await;
            let (keychain, map) = (&control.keychain, control.map());
            let stored = keychain.edit(|_| ()).await;
            let mut needed: Vec<_> = map.vaults.iter().map(|vault| fingerprint(vault.secret)).collect();
            needed.sort_unstable();
            needed.dedup();
            Ok(SecretInfo {
                source: keychain.source.to_string(),
                is_own: keychain.source.is_own(),
                needed,
                present: stored
                    .iter()
                    .flat_map(|secrets| &secrets.0)
                    .map(|secret| fingerprint(secret.id()))
                    .collect(),
                trouble: keychain.trouble(&map).or(stored.err().map(|error| error.message)),
            })
        };
        self.run(describe).await
    }

    /// Wraps every tenant's keys with a new secret. No data is rewritten.
    pub async fn rotate_secret(&self, destroy_old: bool) -> Result<SecretInfo> {
        self.run(async move |control, _| control.rotate_secret(destroy_old).await).await?;
        self.secret().await
    }
}
