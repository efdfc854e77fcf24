//! Which shares are exported over SMB, and to whom.
//!
//! A client logs in before it names a share, so a user's name stands for one password, one uid and one
//! tenant in the whole cluster. Changes here refuse to break that. If two nodes race, [`Node::smb_exports`]
//! admits the user only to the shares that agree with the oldest.

use crate::api::Node;
use crate::shares::Surveyed;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use varve_cluster::Map;
use varve_dataset::Kind;
use varve_io::{Result, error, fail};
use varve_share::{Caller, FileId, Files, MountKey, Settings, ShareId, Shares, SmbUser};

const MAX_USERS: usize = 256;
const MAX_USER_NAME_BYTES: usize = 32;
const MAX_SHARE_NAME_BYTES: usize = 80;
/// Sections of smb.conf that are not shares.
const RESERVED_SHARES: [&str; 4] = ["global", "globals", "homes", "printers"];
/// No character needs quoting, or looks like another.
const PASSWORD: (usize, &[u8]) = (24, b"ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnpqrstuvwxyz23456789");

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct SmbUserInfo {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
}

impl From<&SmbUser> for SmbUserInfo {
    fn from(user: &SmbUser) -> Self {
        Self { name: user.name.clone(), uid: user.uid, gid: user.gid }
    }
}

pub struct NewSmbUser {
    /// By default one that is made from the share's, and that nobody has.
    pub name: Option<String>,
    pub hash: [u8; 16],
    /// The password was made up, and gives way to the one that the user has on another share.
    pub is_generated: bool,
    /// These two are by default those of the share's top directory.
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Clone)]
pub struct SmbExport {
    pub id: ShareId,
    pub key: MountKey,
    pub read_only: bool,
    pub users: Vec<SmbUser>,
}

#[derive(Default)]
pub struct SmbExports {
    pub exports: BTreeMap<String, SmbExport>,
    /// Shares that did not answer, and may be exported.
    pub offline: BTreeSet<String>,
    /// What is wrong with a share's export.
    pub troubles: BTreeMap<String, String>,
}

/// SMB ignores the case of names.
fn user_name(typed: &str) -> Result<String> {
    varve_dataset::check_name("user", typed)?;
    if typed.len() > MAX_USER_NAME_BYTES {
        fail!(Invalid, "a user's name has at most {MAX_USER_NAME_BYTES} characters");
    }
    Ok(typed.to_ascii_lowercase())
}

/// The shares that have the user.
fn accounts<'a>(survey: &'a [Surveyed], name: &str) -> Vec<(&'a varve_dataset::DatasetInfo, &'a SmbUser)> {
    let account = |(share, found): &'a Surveyed| {
        Some((share, found.as_ref()?.1.smb_users.iter().find(|user| user.name == name)?))
    };
    survey.iter().filter_map(account).collect()
}

fn no_user(share: &str, name: &str) -> varve_io::Error {
    error!(NotFound, "{share} has no user named {name}; see `varve share user list {share}`")
}

impl Node {
    pub fn new_password(&self) -> String {
        crate::keys::random_text(&*self.control.platform, PASSWORD)
    }

    /// It rises whenever [`Self::smb_exports`] may have changed, and is zero until a share is first
    /// exported. It costs no I/O.
    pub fn smb_revision(&self) -> u64 {
        self.control.map().smb_revision
    }

    pub(crate) async fn announce_smb_if(&self, has_changed: bool) -> Result<()> {
        if !has_changed {
            return Ok(());
        }
        let raise = |map: &mut Map| {
            map.smb_revision += 1;
            Ok(())
        };
        self.run(async move |control, _| control.change_map(raise).await).await
    }

    async fn survey_all_shares(&self) -> Result<Vec<Surveyed>> {
        let survey = self.survey_shares().await?;
        if survey.iter().any(|(_, found)| found.is_none()) {
            fail!(Unavailable, "a share is offline, so its SMB users are unknown; see `varve status`");
        }
        Ok(survey)
    }

    /// `read_only` stays as it is if it is `None`.
    pub async fn export_smb(&self, name: &str, read_only: Option<bool>) -> Result<()> {
        self.share_settings(name).await?;
        if name.len() > MAX_SHARE_NAME_BYTES || RESERVED_SHARES.contains(&&*name.to_ascii_lowercase()) {
            fail!(
                Invalid,
                "SMB takes no share named {name}: names have at most {MAX_SHARE_NAME_BYTES} characters, and are not \
                 global, globals, homes or printers; export a clone of it with another name"
            );
        }
        for (other, found) in self.survey_shares().await? {
            if other.name != name
                && other.name.eq_ignore_ascii_case(name)
                && found.is_some_and(|(_, set)| set.smb)
            {
                fail!(
                    Conflict,
                    "{} is exported over SMB, which cannot tell its name from {name}",
                    other.name
                );
            }
        }
        // From here on all nodes look now and then, so they find the export even if this one dies.
        self.announce_smb_if(self.smb_revision() == 0).await?;
        let export = move |settings: &mut Settings| {
            (settings.smb, settings.smb_read_only) = (true, read_only.unwrap_or(settings.smb_read_only));
            Ok(())
        };
        self.configure_share(name, export).await?;
        self.announce_smb_if(true).await
    }

    /// Its users are kept.
    pub async fn unexport_smb(&self, name: &str) -> Result<()> {
        let unexport = |settings: &mut Settings| {
            settings.smb = false;
            Ok(())
        };
        self.configure_share(name, unexport).await?;
        self.announce_smb_if(self.smb_revision() > 0).await
    }

    async fn top_owner(&self, share: ShareId) -> Result<(u32, u32)> {
        let clock = self.clock();
        let stat = async move |_, client| {
            let top =
                Files(Shares::new(client, clock)).stat(&Caller::administrator(), FileId::root(share)).await;
            top.map(|top| (top.uid, top.gid))
                .map_err(|fault| error!(Unavailable, "cannot read the share's top directory: {fault}"))
        };
        self.run(stat).await
    }

    /// Also says whether the user keeps the password that it has on another share.
    pub async fn add_smb_user(&self, share: &str, new: NewSmbUser) -> Result<(SmbUserInfo, bool)> {
        let typed = new.name.as_deref().map(user_name).transpose()?;
        if [new.uid, new.gid].contains(&Some(u32::MAX)) {
            fail!(Invalid, "a user's or a group's number must be below {}", u32::MAX);
        }
        let tenant = self.dataset(Some(Kind::Share), share).await?.tenant;
        let survey = self.survey_all_shares().await?;
        let name = typed.unwrap_or_else(|| {
            let stem = share[..share.len().min(MAX_USER_NAME_BYTES - 12)].to_ascii_lowercase();
            let mut names =
                std::iter::once(stem.clone()).chain((2u64..).map(|number| format!("{stem}{number}")));
            names.find(|name| accounts(&survey, name).is_empty()).expect("the names never end")
        });
        let accounts = accounts(&survey, &name);
        let user = match accounts.first() {
            None => {
                let (uid, gid) = self.top_owner(self.share_settings(share).await?.0.id).await?;
                SmbUser {
                    name,
                    hash: new.hash.into(),
                    uid: new.uid.unwrap_or(uid),
                    gid: new.gid.unwrap_or(gid),
                }
            }
            Some(_) if accounts.iter().any(|(other, _)| other.name == share) => fail!(
                Conflict,
                "{share} already has the user {name}; `varve share user password {share} {name}` changes its password"
            ),
            Some((other, _)) if other.tenant != tenant => {
                fail!(Conflict, "another tenant has a user named {name}; choose another name")
            }
            Some((other, user)) => {
                if (new.uid.unwrap_or(user.uid), new.gid.unwrap_or(user.gid)) != (user.uid, user.gid)
                    || (!new.is_generated && user.hash != new.hash)
                {
                    fail!(
                        Conflict,
                        "{name} is a user of {} with another password, uid or gid; leave those out to admit the \
                         same user, or choose another name",
                        other.name
                    );
                }
                (*user).clone()
            }
        };
        let (info, owner) = (SmbUserInfo::from(&user), share.to_owned());
        let add = move |settings: &mut Settings| {
            let users = &mut settings.smb_users;
            match users.binary_search_by(|other| other.name.cmp(&user.name)) {
                Ok(at) if users[at] == user => {}
                Ok(_) => fail!(Conflict, "{owner} already has the user {}", user.name),
                Err(_) if users.len() >= MAX_USERS => {
                    fail!(Conflict, "{owner} has {MAX_USERS} users, which is the limit; remove some")
                }
                Err(at) => users.insert(at, user.clone()),
            }
            Ok(())
        };
        let settings = self.configure_share(share, add).await?;
        self.announce_smb_if(settings.smb).await?;
        Ok((info, !accounts.is_empty()))
    }

    /// On all the shares of the tenant that have the user.
    pub async fn set_smb_password(&self, share: &str, name: &str, hash: [u8; 16]) -> Result<SmbUserInfo> {
        let (name, tenant) = (user_name(name)?, self.dataset(Some(Kind::Share), share).await?.tenant);
        let survey = self.survey_all_shares().await?;
        let accounts = accounts(&survey, &name);
        let (_, user) =
            accounts.iter().find(|(other, _)| other.name == share).ok_or_else(|| no_user(share, &name))?;
        let changed = SmbUser { hash: hash.into(), ..(*user).clone() };
        for (other, _) in accounts.iter().filter(|(other, _)| other.tenant == tenant) {
            let changed = changed.clone();
            let set = move |settings: &mut Settings| {
                let same = settings.smb_users.iter_mut().filter(|user| user.name == changed.name);
                same.for_each(|user| user.clone_from(&changed));
                Ok(())
            };
            self.configure_share(&other.name, set).await?;
        }
        self.announce_smb_if(self.smb_revision() > 0).await?;
        Ok(SmbUserInfo::from(&changed))
    }

    pub async fn remove_smb_user(&self, share: &str, name: &str) -> Result<()> {
        let (name, owner) = (user_name(name)?, share.to_owned());
        let remove = move |settings: &mut Settings| {
            let at = settings.smb_users.iter().position(|user| user.name == name);
            settings.smb_users.remove(at.ok_or_else(|| no_user(&owner, &name))?);
            Ok(())
        };
        self.configure_share(share, remove).await?;
        self.announce_smb_if(self.smb_revision() > 0).await
    }

    pub async fn smb_exports(&self) -> Result<SmbExports> {
        let (mut all, mut first) = (SmbExports::default(), BTreeMap::new());
        for (share, found) in self.survey_shares().await? {
            let name = share.name;
            let Some((info, mut settings)) = found else {
                all.offline.insert(name);
                continue;
            };
            settings.smb_users.retain(|user| {
                let account = (share.tenant.clone(), user.clone());
                let agrees = *first.entry(user.name.clone()).or_insert(account.clone()) == account;
                if !agrees {
                    let trouble =
                        format!("an older share has another user named {}; remove this one", user.name);
                    all.troubles.insert(name.clone(), trouble);
                }
                agrees
            });
            if !settings.smb {
                continue;
            }
            if let Some(other) = all.exports.keys().find(|other| other.eq_ignore_ascii_case(&name)) {
                all.troubles.insert(name, format!("SMB cannot tell its name from that of {other}"));
                continue;
            }
            match self.local_share_key(&name).await {
                Ok(key) => {
                    let Settings { smb_read_only: read_only, smb_users: users, .. } = settings;
                    all.exports.insert(name, SmbExport { id: info.id, key, read_only, users });
                }
                Err(error) => {
                    all.troubles.insert(name.clone(), error.message);
                    all.offline.insert(name);
                }
            }
        }
        Ok(all)
    }
}
