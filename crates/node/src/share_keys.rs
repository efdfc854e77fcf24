//! A share's settings as they are shown, and the keys with which it is mounted.
//!
//! Invariant: [`ShareDetails`] holds no secret and no hash.

use crate::api::Node;
use crate::shares::Joined;
use crate::smb::SmbUserInfo;
use serde::{Deserialize, Serialize};
use varve_dataset::check_name;
use varve_io::{Result, error, fail};
use varve_share::{MountKey, Settings};

/// The key of mounts that get their token from a node's directory. It is made on first use.
const LOCAL_KEY: &str = "local";
const MAX_KEYS: usize = 100;
const SECRET_WORDS: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ShareKeyInfo {
    pub name: String,
    pub read_only: bool,
    pub created_unix: u64,
}

impl From<&MountKey> for ShareKeyInfo {
    fn from(key: &MountKey) -> Self {
        Self { name: key.name.clone(), read_only: key.read_only, created_unix: key.created_unix }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ShareDetails {
    pub limit_bytes: Option<u64>,
    pub nfs_read_only: bool,
    pub root_squash: bool,
    pub smb: bool,
    pub smb_read_only: bool,
    pub joins: Vec<Joined>,
    pub keys: Vec<ShareKeyInfo>,
    pub users: Vec<SmbUserInfo>,
}

fn find<'a>(settings: &'a Settings, name: &str) -> Option<&'a MountKey> {
    settings.keys.iter().find(|key| key.name == name)
}

fn insert(settings: &mut Settings, key: &MountKey) {
    settings.keys.insert(settings.keys.partition_point(|other| other.name < key.name), key.clone());
}

impl Node {
    pub async fn share_details(&self, name: &str) -> Result<ShareDetails> {
        let (_, settings) = self.share_settings(name).await?;
        Ok(ShareDetails {
            limit_bytes: settings.limit_bytes,
            nfs_read_only: settings.nfs_read_only,
            root_squash: settings.root_squash,
            smb: settings.smb,
            smb_read_only: settings.smb_read_only,
            joins: settings
                .joins
                .into_iter()
                .map(|join| Joined { path: join.path, share: join.share })
                .collect(),
            keys: settings.keys.iter().map(ShareKeyInfo::from).collect(),
            users: settings.smb_users.iter().map(SmbUserInfo::from).collect(),
        })
    }

    fn new_mount_key(&self, name: &str, read_only: bool) -> MountKey {
        let platform = &self.control.platform;
        let secret = (0..SECRET_WORDS).flat_map(|_| platform.random().to_le_bytes()).collect();
        MountKey { name: name.to_owned(), secret, read_only, created_unix: platform.unix_seconds() }
    }

    pub async fn create_share_key(&self, share: &str, name: &str, read_only: bool) -> Result<MountKey> {
        check_name("key", name)?;
        if name == LOCAL_KEY {
            fail!(Invalid, "the name {LOCAL_KEY} is kept for mounts on the nodes themselves; choose another");
        }
        let key = self.new_mount_key(name, read_only);
        let (new, owner) = (key.clone(), share.to_owned());
        let create = move |settings: &mut Settings| {
            match find(settings, &new.name) {
                Some(found) if *found == new => {}
                Some(_) => {
                    fail!(Conflict, "{owner} already has a key named {}; choose another name", new.name)
                }
                None if settings.keys.len() >= MAX_KEYS => {
                    fail!(Conflict, "{owner} has {MAX_KEYS} keys, which is the limit; revoke some")
                }
                None => insert(settings, &new),
            }
            Ok(())
        };
        self.configure_share(share, create).await.map(|_| key)
    }

    pub async fn local_share_key(&self, share: &str) -> Result<MountKey> {
        let mut settings = self.share_settings(share).await?.1;
        if find(&settings, LOCAL_KEY).is_none() {
            let new = self.new_mount_key(LOCAL_KEY, false);
            let create = move |settings: &mut Settings| {
                if find(settings, LOCAL_KEY).is_none() {
                    insert(settings, &new);
                }
                Ok(())
            };
            settings = self.configure_share(share, create).await?;
        }
        let key = find(&settings, LOCAL_KEY).cloned();
        key.ok_or_else(|| error!(Conflict, "the key {LOCAL_KEY} of {share} has just been revoked; try again"))
    }

    pub async fn revoke_share_key(&self, share: &str, name: &str) -> Result<()> {
        check_name("key", name)?;
        let (owner, revoked) = (share.to_owned(), name.to_owned());
        let revoke = move |settings: &mut Settings| {
            if find(settings, &revoked).is_none() {
                fail!(NotFound, "{owner} has no key named {revoked}; see `varve share key list {owner}`");
            }
            settings.keys.retain(|key| key.name != revoked);
            Ok(())
        };
        let settings = self.configure_share(share, revoke).await?;
        self.announce_smb_if(settings.smb && name == LOCAL_KEY).await
    }
}
