//! Tokens for the admin API, each with a role. The map holds only their digests.

use crate::api::Node;
use crate::keys::random_text;
use crate::tenants::check_exists;
use serde::{Deserialize, Serialize};
use varve_cluster::{Map, Role, TokenRecord};
use varve_dataset::check_name;
use varve_io::{Result, error, fail};

const SECRET: (usize, &[u8]) = (48, b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789");

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TokenInfo {
    pub name: String,
    pub role: Role,
    /// It reaches no other.
    pub tenant: Option<String>,
    pub created_unix: u64,
}

impl From<&TokenRecord> for TokenInfo {
    fn from(token: &TokenRecord) -> Self {
        let tenant = Some(token.tenant.clone()).filter(|tenant| !tenant.is_empty());
        Self { name: token.name.clone(), role: token.role(), tenant, created_unix: token.created_unix }
    }
}

/// A secret is random, so how long a comparison of digests takes gives nothing away.
fn digest(secret: &str) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, secret.as_bytes()).as_ref().to_vec()
}

impl Node {
    /// It costs no I/O, so it answers without a quorum.
    pub fn authenticate(&self, secret: &str) -> Option<TokenInfo> {
        let digest = digest(secret);
        self.control.map().tokens.iter().find(|token| token.digest == digest).map(TokenInfo::from)
    }

    /// In order of name.
    pub async fn tokens(&self) -> Result<Vec<TokenInfo>> {
        let mut tokens: Vec<_> = self.newest_map().await?.tokens.iter().map(TokenInfo::from).collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tokens)
    }

    /// Also returns its secret.
    pub async fn create_token(
        &self,
        name: &str,
        role: Role,
        tenant: Option<&str>,
    ) -> Result<(TokenInfo, String)> {
        check_name("token", name)?;
        match (role, tenant) {
            (Role::ClusterAdmin, Some(_)) => {
                fail!(Invalid, "a cluster-admin reaches all tenants; leave out the tenant")
            }
            (Role::TenantAdmin, None) => {
                fail!(Invalid, "a tenant-admin needs a tenant; name one with --tenant")
            }
            _ => tenant.map_or(Ok(()), |tenant| check_name("tenant", tenant))?,
        }
        let secret = random_text(&*self.control.platform, SECRET);
        let new = TokenRecord {
            name: name.to_owned(),
            role: role.into(),
            tenant: tenant.unwrap_or_default().to_owned(),
            digest: digest(&secret),
            created_unix: self.control.platform.unix_seconds(),
        };
        let create = move |map: &mut Map| {
            if !new.tenant.is_empty() {
                check_exists(map, &new.tenant)?;
            }
            if map.tokens.iter().any(|token| token.name == new.name) {
                fail!(Conflict, "the token {} already exists; choose another name, or revoke it", new.name);
            }
            map.tokens.push(new.clone());
            Ok((TokenInfo::from(&new), secret.clone()))
        };
        self.run(async move |control, _| control.change_credentials(create).await).await
    }

    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        check_name("token", name)?;
        let name = name.to_owned();
        let revoke = move |map: &mut Map| {
            let revoked = map.tokens.extract_if(.., |token| token.name == name).count();
            (revoked > 0)
                .then_some(())
                .ok_or_else(|| error!(NotFound, "there is no token named {name}; see `varve token list`"))
        };
        self.run(async move |control, _| control.change_credentials(revoke).await).await
    }
}
