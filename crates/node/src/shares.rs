//! Makes, changes and deletes shares.

use crate::api::Node;
use crate::control::Control;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use varve_client::Client;
use varve_cluster::{Flash, NodeId};
use varve_dataset::manage::Change;
use varve_dataset::{DatasetInfo, Kind};
use varve_io::{Result, fail};
use varve_share::manage::{self, Top};
use varve_share::{Clock, Settings, ShareInfo, Time};

const SHARES_AT_ONCE: usize = 32;
/// A survey does not wait for a takeover.
const SURVEY_PATIENCE: Duration = Duration::from_secs(5);
const LEAST_LIMIT_BYTES: u64 = 4096;

/// What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct NfsExport {
    pub read_only: Option<bool>,
    pub root_squash: Option<bool>,
}

/// Another share, shown in place of a directory.
#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Joined {
    pub path: String,
    pub share: String,
}

/// A share and, unless it is offline, its settings.
pub(crate) type Surveyed = (DatasetInfo, Option<(ShareInfo, Settings)>);

fn check_limit(limit_bytes: Option<u64>) -> Result<()> {
    if limit_bytes.is_some_and(|limit_bytes| limit_bytes < LEAST_LIMIT_BYTES) {
        fail!(Invalid, "a share's limit must be at least 4 KiB; write a size with its unit, such as 10G");
    }
    Ok(())
}

impl Node {
    pub(crate) fn clock(&self) -> Clock {
        let platform = self.control.platform.clone();
        Arc::new(move || {
            let unix_ms = platform.unix_ms();
            Time { seconds: (unix_ms / 1000) as i64, nanos: (unix_ms % 1000) as u32 * 1_000_000 }
        })
    }

    pub async fn create_share(
        &self,
        name: &str,
        (pool, tenant): (Option<&str>, Option<&str>),
        top: Top,
        limit_bytes: Option<u64>,
    ) -> Result<()> {
        varve_dataset::check_name("share", name)?;
        check_limit(limit_bytes)?;
        if top.uid.max(top.gid) == u32::MAX {
            fail!(Invalid, "a user's or a group's number must be below {}", u32::MAX);
        }
        let (name, pool, tenant) = (name.to_owned(), pool.map(str::to_owned), tenant.map(str::to_owned));
        let (settings, now) = (Settings { limit_bytes, ..Settings::default() }, self.clock()());
        let create = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            let store = control.place(pool.as_deref(), tenant.as_deref(), Flash::Auto).await?;
            manage::create(&client, store, &name, top, settings, now).await
        };
        self.run(create).await
    }

    /// The settings hold secrets.
    pub(crate) async fn share_settings(&self, name: &str) -> Result<(ShareInfo, Settings)> {
        let name = name.to_owned();
        self.run(async move |_, client| manage::settings(&client, &name).await).await
    }

    /// How many mounts and NFS 4 clients it has.
    pub async fn share_holders(&self, name: &str) -> Result<u64> {
        Ok(self.share_usage(name).await?.holders)
    }

    async fn share_usage(&self, name: &str) -> Result<manage::Usage> {
        let name = name.to_owned();
        self.run(async move |_, client| manage::usage(&client, &name).await).await
    }

    /// `alter` may run several times.
    pub(crate) async fn configure_share(
        &self,
        name: &str,
        alter: impl Fn(&mut Settings) -> Result<()> + Send + 'static,
    ) -> Result<Settings> {
        let name = name.to_owned();
        self.run(async move |_, client| manage::configure(&client, &name, alter).await).await
    }

    /// Oldest first.
    pub(crate) async fn survey_shares(&self) -> Result<Vec<Surveyed>> {
        let mut shares = self.datasets(Some(Kind::Share), None).await?;
        shares.sort_by_key(|share| share.created_unix);
        let survey = async move |_, client: Client| {
            let ask = async |share: DatasetInfo| {
                if !share.online {
                    return (share, None);
                }
                let found =
                    tokio::time::timeout(SURVEY_PATIENCE, manage::settings(&client, &share.name)).await;
                (share, found.ok().and_then(Result::ok))
            };
            Ok(stream::iter(shares).map(ask).buffered(SHARES_AT_ONCE).collect().await)
        };
        self.run(survey).await
    }

    /// A limit below what the share holds stops it from growing.
    pub async fn set_share_limit(&self, name: &str, limit_bytes: Option<u64>) -> Result<()> {
        check_limit(limit_bytes)?;
        let set = move |settings: &mut Settings| {
            settings.limit_bytes = limit_bytes;
            Ok(())
        };
        self.configure_share(name, set).await.map(drop)
    }

    pub async fn export_nfs(&self, name: &str, export: NfsExport) -> Result<()> {
        let set = move |settings: &mut Settings| {
            settings.nfs_read_only = export.read_only.unwrap_or(settings.nfs_read_only);
            settings.root_squash = export.root_squash.unwrap_or(settings.root_squash);
            Ok(())
        };
        self.configure_share(name, set).await.map(drop)
    }

    /// Replaces the list of networks whose NFS clients may use it.
    pub async fn set_share_allow(&self, name: &str, networks: Vec<String>) -> Result<()> {
        self.change(Some(Kind::Share), name, Change::Allow { networks }).await
    }

    pub async fn edit_share_allow(&self, name: &str, add: Vec<String>, remove: Vec<String>) -> Result<()> {
        self.change(Some(Kind::Share), name, Change::EditAllow { add, remove }).await
    }

    pub async fn join_share(&self, parent: &str, Joined { path, share }: Joined) -> Result<()> {
        let (parent, clock) = (parent.to_owned(), self.clock());
        let join = async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            manage::join(&client, clock, &parent, &path, &share).await
        };
        self.run(join).await
    }

    pub async fn unjoin_share(&self, parent: &str, path: &str) -> Result<()> {
        let (parent, path, clock) = (parent.to_owned(), path.to_owned(), self.clock());
        self.run(async move |_, client| manage::unjoin(&client, clock, &parent, &path).await).await
    }

    /// It must be empty, unused and joined nowhere, unless `force`. Its clones live on.
    pub async fn delete_share(&self, name: &str, with_snapshots: bool, force: bool) -> Result<()> {
        if !force {
            let (info, settings) = self.share_settings(name).await?;
            for (parent, found) in self.survey_shares().await? {
                let mut joins = found.into_iter().flat_map(|(_, settings)| settings.joins);
                if let Some(join) = joins.find(|join| join.identity == info.identity) {
                    let place = format!("{}:{}", parent.name, join.path);
                    fail!(Conflict, "{name} is joined at {place:?}; unjoin it, or add --force");
                }
            }
            let usage = self.share_usage(name).await?;
            check_unused(name, &settings, usage.holders)?;
            if !usage.is_empty {
                fail!(Conflict, "{name} is not empty; delete its files, or add --force");
            }
        }
        self.change(Some(Kind::Share), name, Change::Delete { with_snapshots, force }).await?;
        self.announce_smb_if(force && self.smb_revision() > 0).await
    }

    pub(crate) async fn roll_share_back(&self, name: &str, snapshot: &str, force: bool) -> Result<()> {
        if !force {
            let (_, settings) = self.share_settings(name).await?;
            check_unused(name, &settings, self.share_holders(name).await?)?;
        }
        self.change(Some(Kind::Share), name, Change::RollBack { snapshot: snapshot.to_owned(), force })
            .await?;
        self.announce_smb_if(force && self.smb_revision() > 0).await
    }

    pub fn id(&self) -> NodeId {
        self.control.this()
    }
}

fn check_unused(name: &str, settings: &Settings, holders: u64) -> Result<()> {
    if settings.smb {
        fail!(
            Conflict,
            "{name} is exported over SMB; run `varve share export {name} --no-smb`, or add --force"
        );
    }
    if holders > 0 {
        fail!(Conflict, "{name} is in use by {holders} client(s); unmount it, or add --force");
    }
    Ok(())
}
