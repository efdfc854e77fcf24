use super::{Answer, Api, Asker, Created, DeleteOptions, Shared, Whose, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use varve_node::{Joined, Kind, NewSmbUser, NfsExport, ShareDetails, ShareKeyInfo, Top};

/// A share's name, and a key's or a user's.
type Names = Path<(String, String)>;

const DEFAULT_MODE: u32 = 0o755;
const MAX_PASSWORD_CHARACTERS: usize = 127;
const MAX_ADDRESSES: usize = 8;

async fn share(api: &Api, name: &str) -> Result<wire::Share, ApiError> {
    let info = api.node.dataset(Some(Kind::Share), name).await?;
    let (details, holders) = match info.online {
        true => (api.node.share_details(name).await?, api.node.share_holders(name).await?),
        false => Default::default(),
    };
    let ShareDetails { limit_bytes, nfs_read_only, root_squash, smb, smb_read_only, joins, keys, users } =
        details;
    Ok(wire::Share {
        dataset: api.dataset(info),
        limit_bytes,
        holders,
        nfs: wire::Nfs { address: api.shares.nfs, read_only: nfs_read_only, root_squash },
        smb: smb.then(|| wire::Smb {
            address: api.shares.smb.address(),
            read_only: smb_read_only,
            trouble: api.shares.smb.trouble(name),
        }),
        joins,
        keys,
        users,
    })
}

pub async fn list(State(api): Shared, whose: Whose) -> Answer<wire::Shares> {
    Ok(Json(wire::Shares { shares: api.datasets(Kind::Share, whose).await? }))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Share> {
    share(&api, &name).await.map(Json)
}

pub async fn create(
    State(api): Shared,
    asker: Asker,
    Json(mut new): Json<wire::NewShare>,
) -> Created<wire::Share> {
    new.tenant = asker.narrow(new.tenant)?;
    let top =
        Top { uid: new.uid.unwrap_or(0), gid: new.gid.unwrap_or(0), mode: new.mode.unwrap_or(DEFAULT_MODE) };
    api.node
        .create_share(&new.name, (new.pool.as_deref(), new.tenant.as_deref()), top, new.limit_bytes)
        .await?;
    created(share(&api, &new.name).await?)
}

pub async fn delete(
    State(api): Shared,
    Path(name): Path<String>,
    Query(options): Query<DeleteOptions>,
) -> Answer<wire::Deleted> {
    api.node.delete_share(&name, options.with_snapshots, options.force).await?;
    api.shares.smb.settle().await;
    Ok(Json(wire::Deleted { deleted: name }))
}

pub async fn relocate(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Move>,
) -> Answer<wire::Dataset> {
    api.relocate(Kind::Share, name, to).await
}

pub async fn set_limit(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Limit>,
) -> Answer<wire::Share> {
    api.node.set_share_limit(&name, to.limit_bytes).await?;
    share(&api, &name).await.map(Json)
}

pub async fn allow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(list): Json<wire::Allow>,
) -> Answer<wire::Share> {
    api.node.set_share_allow(&name, list.allow).await?;
    share(&api, &name).await.map(Json)
}

pub async fn edit_allow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(edit): Json<wire::EditAllow>,
) -> Answer<wire::Share> {
    api.node.edit_share_allow(&name, edit.add, edit.remove).await?;
    share(&api, &name).await.map(Json)
}

pub async fn export_nfs(
    State(api): Shared,
    Path(name): Path<String>,
    Json(wire::ExportNfs { allow, read_only, root_squash }): Json<wire::ExportNfs>,
) -> Answer<wire::Share> {
    // The new clients are admitted last, so that they never meet the old terms.
    varve_node::check_networks(&allow)?;
    if read_only.or(root_squash).is_some() {
        api.node.export_nfs(&name, NfsExport { read_only, root_squash }).await?;
    }
    if !allow.is_empty() {
        api.node.edit_share_allow(&name, allow, vec![]).await?;
    }
    share(&api, &name).await.map(Json)
}

pub async fn export_smb(
    State(api): Shared,
    Path(name): Path<String>,
    Json(how): Json<wire::ExportSmb>,
) -> Answer<wire::SmbExported> {
    let has_users = !api.node.share_details(&name).await?.users.is_empty();
    api.shares.smb.check().await?;
    api.node.export_smb(&name, how.read_only).await?;
    let first_user = match has_users {
        true => None,
        false => Some(admit(&api, &name, None, None, (None, None)).await?),
    };
    api.shares.smb.settle().await;
    Ok(Json(wire::SmbExported { share: share(&api, &name).await?, first_user }))
}

pub async fn unexport_smb(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Share> {
    api.node.unexport_smb(&name).await?;
    api.shares.smb.settle().await;
    share(&api, &name).await.map(Json)
}

pub async fn join(
    State(api): Shared,
    Path(name): Path<String>,
    asker: Asker,
    Json(join): Json<Joined>,
) -> Created<wire::Share> {
    asker.check_owns(&api, Some(Kind::Share), &join.share).await?;
    api.node.join_share(&name, join).await?;
    created(share(&api, &name).await?)
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Place {
    path: String,
}

pub async fn unjoin(
    State(api): Shared,
    Path(name): Path<String>,
    Query(at): Query<Place>,
) -> Answer<wire::Share> {
    api.node.unjoin_share(&name, &at.path).await?;
    share(&api, &name).await.map(Json)
}

pub async fn mount(State(api): Shared, Path(name): Path<String>) -> Answer<wire::MountToken> {
    let key = api.node.local_share_key(&name).await?;
    let addresses = api.shares.mounts.addresses()?;
    Ok(Json(wire::MountToken { token: api.shares.mounts.token(&name, &key, addresses) }))
}

pub async fn keys(State(api): Shared, Path(name): Path<String>) -> Answer<wire::ShareKeys> {
    Ok(Json(wire::ShareKeys { keys: api.node.share_details(&name).await?.keys }))
}

pub async fn create_key(
    State(api): Shared,
    Path(name): Path<String>,
    Json(new): Json<wire::NewShareKey>,
) -> Created<wire::ShareKey> {
    if new.addresses.len() > MAX_ADDRESSES {
        return Err(ApiError::invalid(format!("a token holds at most {MAX_ADDRESSES} addresses")));
    }
    let addresses = if new.addresses.is_empty() { api.shares.mounts.addresses()? } else { new.addresses };
    let key = api.node.create_share_key(&name, &new.name, new.read_only).await?;
    let token = api.shares.mounts.token(&name, &key, addresses.clone());
    created(wire::ShareKey { info: ShareKeyInfo::from(&key), addresses, token })
}

pub async fn revoke_key(State(api): Shared, Path((name, key)): Names) -> Answer<wire::Deleted> {
    api.node.revoke_share_key(&name, &key).await?;
    Ok(Json(wire::Deleted { deleted: key }))
}

pub async fn users(State(api): Shared, Path(name): Path<String>) -> Answer<wire::SmbUsers> {
    Ok(Json(wire::SmbUsers { users: api.node.share_details(&name).await?.users }))
}

/// The hash of the password that is given or of a new one, and the new one.
fn hashed(api: &Api, given: Option<String>) -> Result<([u8; 16], Option<String>), ApiError> {
    let Some(password) = given else {
        let password = api.node.new_password();
        return Ok((varve_smb::nt_hash(&password), Some(password)));
    };
    if !(1..=MAX_PASSWORD_CHARACTERS).contains(&password.chars().count())
        || password.contains(char::is_control)
    {
        return Err(ApiError::invalid(format!(
            "a password is one line of 1 to {MAX_PASSWORD_CHARACTERS} characters, without control characters"
        )));
    }
    Ok((varve_smb::nt_hash(&password), None))
}

async fn admit(
    api: &Api,
    share: &str,
    name: Option<String>,
    password: Option<String>,
    (uid, gid): (Option<u32>, Option<u32>),
) -> Result<wire::SmbUser, ApiError> {
    let (hash, password) = hashed(api, password)?;
    let new = NewSmbUser { name, hash, is_generated: password.is_some(), uid, gid };
    let (info, is_known) = api.node.add_smb_user(share, new).await?;
    Ok(wire::SmbUser { info, password: password.filter(|_| !is_known) })
}

pub async fn add_user(
    State(api): Shared,
    Path(name): Path<String>,
    Json(new): Json<wire::NewSmbUser>,
) -> Created<wire::SmbUser> {
    let user = admit(&api, &name, Some(new.name), new.password, (new.uid, new.gid)).await?;
    api.shares.smb.settle().await;
    created(user)
}

pub async fn set_password(
    State(api): Shared,
    Path((name, user)): Names,
    Json(to): Json<wire::Password>,
) -> Answer<wire::SmbUser> {
    let (hash, password) = hashed(&api, to.password)?;
    let info = api.node.set_smb_password(&name, &user, hash).await?;
    api.shares.smb.settle().await;
    Ok(Json(wire::SmbUser { info, password }))
}

pub async fn remove_user(State(api): Shared, Path((name, user)): Names) -> Answer<wire::Deleted> {
    api.node.remove_smb_user(&name, &user).await?;
    api.shares.smb.settle().await;
    Ok(Json(wire::Deleted { deleted: user }))
}
