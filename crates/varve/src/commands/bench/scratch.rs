//! The scratch data of a run: a tenant of its own, and that tenant's datasets.
//!
//! Invariant: a dataset is deleted only if it is named after a run, belongs to the tenant of that
//! name, and that tenant bears the run's mark. A snapshot, which only a person makes, keeps it.

use super::flags::Placing;
use crate::client::{Client, segment};
use crate::error::{Error, Result};
use serde::de::IgnoredAny;
use serde_json::json;
use varve_admin::wire::{self, BenchNode, Dataset, Deleted};
use varve_bench::{Run, Subject};
use varve_node::TenantInfo;

const KEY_NAME: &str = "bench";

pub struct Scratch<'a> {
    pub run: Run,
    pub placing: &'a Placing,
    /// Those that drive load, in the order of their seats.
    pub drivers: &'a [&'a BenchNode],
    /// For each of them.
    pub datasets: u32,
    pub volume_bytes: u64,
}

impl Scratch<'_> {
    pub async fn make_tenant(&self, client: &mut Client) -> Result<TenantInfo> {
        let mut new = wire::TenantSettings {
            name: Some(self.run.to_string()),
            email: Some(self.run.email()),
            ..Default::default()
        };
        if let Some(name) = &self.placing.like_tenant {
            let like = client.get::<wire::Tenant>(&format!("/tenants/{}", segment(name))).await?.info;
            (new.compression, new.dedupe, new.encrypt) =
                (Some(like.compression), Some(like.dedupe), Some(like.encrypt));
        }
        Ok(client.post::<wire::Tenant>("/tenants", &new).await?.info)
    }

    /// Puts the keys that it makes into `subject`. `owners` are the names of all nodes that are up.
    /// Returns who owns each dataset: those that share a store move together.
    pub async fn make_datasets(
        &self,
        client: &mut Client,
        subject: &mut Subject,
        owners: &[&str],
        check: impl Fn() -> Result<()>,
    ) -> Result<Vec<String>> {
        let (tenant, pool) = (self.run.to_string(), &self.placing.pool);
        let kind = match subject {
            Subject::Share { .. } => "shares",
            Subject::Bucket { .. } => "buckets",
            _ => "volumes",
        };
        let names: Vec<_> =
            (0..self.datasets * self.drivers.len() as u32).map(|number| self.run.dataset(number)).collect();
        for (name, driver) in names.iter().zip(self.drivers.iter().cycle()) {
            check()?;
            let mut new = json!({ "name": name, "pool": pool, "tenant": tenant });
            if let Subject::Volume = subject {
                new["size_bytes"] = self.volume_bytes.into();
            }
            let made: Dataset = client.post(&format!("/{kind}"), &new).await?;
            let place = owners.iter().position(|owner| *owner == driver.name).unwrap_or(0);
            let owner = owners[(place + usize::from(self.placing.remote)) % owners.len()];
            if made.info.node.is_some_and(|node| node != owner) {
                client.post::<IgnoredAny>(&format!("/{kind}/{name}/move"), &json!({ "node": owner })).await?;
            }
            match subject {
                Subject::Volume => {
                    let own = driver
                        .standing
                        .site
                        .as_ref()
                        .and_then(|site| site.nbd)
                        .map(|nbd| nbd.ip().to_string());
                    let edit = wire::EditAllow { add: own.into_iter().collect(), remove: vec![] };
                    client.patch::<IgnoredAny>(&format!("/volumes/{name}/allow"), &edit).await?;
                }
                Subject::Share { secrets } => {
                    let route = format!("/shares/{name}/keys");
                    secrets.push(
                        client.post::<wire::ShareKey>(&route, &json!({ "name": KEY_NAME })).await?.token,
                    );
                }
                _ => {}
            }
        }
        if let Subject::Bucket { access_key, secret_key } = subject {
            let key: wire::Key =
                client.post(&format!("/tenants/{tenant}/keys"), &json!({ "name": KEY_NAME })).await?;
            (*access_key, *secret_key) = (key.info.access_key, key.secret_key.unwrap_or_default());
        }
        let mut found = Vec::new();
        for name in names {
            found.extend(client.get::<Dataset>(&format!("/{kind}/{name}")).await?.info.node);
        }
        Ok(found)
    }
}

/// The runs that have scratch data.
pub async fn find(client: &mut Client) -> Result<Vec<Run>> {
    let marked =
        |tenant: TenantInfo| Run::parse(&tenant.name).filter(|run| tenant.email == Some(run.email()));
    Ok(client.get::<wire::Tenants>("/tenants").await?.tenants.into_iter().filter_map(marked).collect())
}

/// Takes only a run that [`find`] has given. It removes all that it may, before it fails.
pub async fn remove(client: &mut Client, run: Run) -> Result<()> {
    let (route, mut outcome) = (format!("/tenants/{run}"), Ok(()));
    let tenant: wire::Tenant = client.get(&route).await?;
    for (kind, names) in [("volumes", tenant.volumes), ("shares", tenant.shares), ("buckets", tenant.buckets)]
    {
        for name in names {
            let deleted = match run.names(&name) {
                true => client.delete::<Deleted>(&format!("/{kind}/{name}?force=true")).await.map(drop),
                false => {
                    Err(Error::new("conflict", format!("{name} is not the benchmark's; move or delete it")))
                }
            };
            outcome = outcome.and(deleted);
        }
    }
    if outcome.is_ok() {
        outcome = client.delete::<Deleted>(&route).await.map(drop);
    }
    outcome.map_err(|error| Error {
        message: format!("the scratch tenant {run} stays: {}. Then run `varve bench clean`", error.message),
        ..error
    })
}
