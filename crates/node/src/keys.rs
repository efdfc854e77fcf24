//! Keys, with which S3 and Swift clients act for a tenant.
//!
//! Invariant: a secret leaves the node only in the answer to the request that made it.

use crate::api::Node;
use crate::platform::Platform;
use crate::tenants::check_exists;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use varve_cluster::{KeyRecord, Map};
use varve_dataset::check_name;
use varve_io::{Result, error, fail};

const MAX_BUCKETS: usize = 100;
const MOST_GRACE_SECONDS: u64 = 30 * 86_400;
/// The lengths are AWS's, which some clients check. No character needs quoting in a shell or a URL.
const ACCESS_KEY: (usize, &[u8]) = (20, b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567");
const SECRET_KEY: (usize, &[u8]) = (40, b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789");

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct KeyInfo {
    pub name: String,
    pub tenant: String,
    pub access_key: String,
    /// If there are any, it reaches no other bucket.
    pub buckets: Vec<String>,
    pub read_only: bool,
    pub created_unix: u64,
    /// Until then, the secret from before its last rotation works too.
    pub old_secret_until_unix: Option<u64>,
}

/// A key with a secret that has just been made.
pub struct Issued {
    pub info: KeyInfo,
    pub secret_key: String,
}

/// What is `None` stays as it is. A new key starts with all buckets, and may write.
#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    /// An empty list stands for all.
    pub buckets: Option<Vec<String>>,
    pub read_only: Option<bool>,
}

impl KeyInfo {
    fn of(key: &KeyRecord, now_unix: u64) -> Self {
        Self {
            name: key.name.clone(),
            tenant: key.tenant.clone(),
            access_key: key.access_key.clone(),
            buckets: key.buckets.clone(),
            read_only: key.read_only,
            created_unix: key.created_unix,
            old_secret_until_unix: Some(key.old_secret_until_unix).filter(|until| *until > now_unix),
        }
    }
}

impl Narrowing {
    fn apply(&self, key: &mut KeyRecord) -> Result<()> {
        if let Some(buckets) = &self.buckets {
            let buckets = BTreeSet::from_iter(buckets);
            if buckets.len() > MAX_BUCKETS {
                fail!(Invalid, "a key can be narrowed to at most {MAX_BUCKETS} buckets");
            }
            buckets.iter().try_for_each(|name| check_name("bucket", name))?;
            key.buckets = buckets.into_iter().cloned().collect();
        }
        key.read_only = self.read_only.unwrap_or(key.read_only);
        Ok(())
    }
}

/// Each character takes 64 bits of the kernel's randomness, so none is measurably more likely.
pub(crate) fn random_text(platform: &dyn Platform, (length, alphabet): (usize, &[u8])) -> String {
    (0..length).map(|_| char::from(alphabet[(platform.random() % alphabet.len() as u64) as usize])).collect()
}

fn position(map: &Map, tenant: &str, name: &str) -> Result<usize> {
    check_exists(map, tenant)?;
    check_name("key", name)?;
    let found = map.keys.iter().position(|key| key.tenant == tenant && key.name == name);
    found.ok_or_else(|| error!(NotFound, "the tenant {tenant} has no key named {name}; see `varve key list`"))
}

impl Node {
    /// In order of tenant and name.
    pub async fn keys(&self, tenant: Option<&str>) -> Result<Vec<KeyInfo>> {
        let (map, now_unix) = (self.newest_map().await?, self.control.platform.unix_seconds());
        tenant.map(|tenant| check_exists(&map, tenant)).transpose()?;
        let asked = map.keys.iter().filter(|key| tenant.is_none_or(|tenant| tenant == key.tenant));
        let mut keys: Vec<_> = asked.map(|key| KeyInfo::of(key, now_unix)).collect();
        keys.sort_by(|a, b| (&a.tenant, &a.name).cmp(&(&b.tenant, &b.name)));
        Ok(keys)
    }

    pub async fn key(&self, tenant: &str, name: &str) -> Result<KeyInfo> {
        let map = self.newest_map().await?;
        Ok(KeyInfo::of(&map.keys[position(&map, tenant, name)?], self.control.platform.unix_seconds()))
    }

    pub async fn create_key(&self, tenant: &str, name: &str, narrowing: Narrowing) -> Result<Issued> {
        check_name("key", name)?;
        let platform = &*self.control.platform;
        let mut new = KeyRecord {
            name: name.to_owned(),
            tenant: tenant.to_owned(),
            access_key: random_text(platform, ACCESS_KEY),
            secret_key: random_text(platform, SECRET_KEY),
            created_unix: platform.unix_seconds(),
            ..KeyRecord::default()
        };
        narrowing.apply(&mut new)?;
        let create = move |map: &mut Map| {
            let KeyRecord { name, tenant, .. } = &new;
            check_exists(map, tenant)?;
            if position(map, tenant, name).is_ok() {
                fail!(
                    Conflict,
                    "the tenant {tenant} already has a key named {name}; choose another name, or rotate it"
                );
            }
            map.keys.insert(map.keys.partition_point(|other| other.access_key < new.access_key), new.clone());
            Ok(Issued { info: KeyInfo::of(&new, new.created_unix), secret_key: new.secret_key.clone() })
        };
        self.run(async move |control, _| control.change_credentials(create).await).await
    }

    async fn change_key(
        &self,
        tenant: &str,
        name: &str,
        edit: impl Fn(&mut KeyRecord) -> Result<()> + Send + 'static,
    ) -> Result<KeyInfo> {
        let (tenant, name, now_unix) =
            (tenant.to_owned(), name.to_owned(), self.control.platform.unix_seconds());
        let change = move |map: &mut Map| {
            let at = position(map, &tenant, &name)?;
            edit(&mut map.keys[at]).map(|()| KeyInfo::of(&map.keys[at], now_unix))
        };
        self.run(async move |control, _| control.change_credentials(change).await).await
    }

    pub async fn narrow_key(&self, tenant: &str, name: &str, narrowing: Narrowing) -> Result<KeyInfo> {
        self.change_key(tenant, name, move |key| narrowing.apply(key)).await
    }

    /// The access key stays. The present secret works on for `grace_seconds`, and any older one ends.
    pub async fn rotate_key(&self, tenant: &str, name: &str, grace_seconds: u64) -> Result<Issued> {
        if grace_seconds > MOST_GRACE_SECONDS {
            fail!(Invalid, "an old secret can be kept for at most 30 days");
        }
        let platform = &*self.control.platform;
        let (secret_key, until_unix) =
            (random_text(platform, SECRET_KEY), platform.unix_seconds() + grace_seconds);
        let secret = secret_key.clone();
        let rotate = move |key: &mut KeyRecord| {
            let old = std::mem::replace(&mut key.secret_key, secret.clone());
            (key.old_secret_key, key.old_secret_until_unix) =
                if grace_seconds == 0 { Default::default() } else { (old, until_unix) };
            Ok(())
        };
        Ok(Issued { info: self.change_key(tenant, name, rotate).await?, secret_key })
    }

    pub async fn revoke_key(&self, tenant: &str, name: &str) -> Result<()> {
        let (tenant, name) = (tenant.to_owned(), name.to_owned());
        let revoke = move |map: &mut Map| position(map, &tenant, &name).map(|at| drop(map.keys.remove(at)));
        self.run(async move |control, _| control.change_credentials(revoke).await).await
    }
}
