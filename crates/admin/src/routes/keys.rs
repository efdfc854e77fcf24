use super::{Answer, Api, Created, Shared, Whose, created};
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{Issued, KeyInfo, Narrowing};

/// A tenant's name and a key's.
const MOST_OWN_KEYS: usize = 32;

type Names = Path<(String, String)>;

pub async fn list(State(api): Shared, whose: Whose) -> Answer<wire::Keys> {
    let keys = api.node.keys(whose.0.as_deref()).await?;
    Ok(Json(wire::Keys { keys: keys.into_iter().map(|info| key(&api, info)).collect() }))
}

pub async fn show(State(api): Shared, Path((tenant, name)): Names) -> Answer<wire::Key> {
    Ok(Json(key(&api, api.node.key(&tenant, &name).await?)))
}

pub async fn create(
    State(api): Shared,
    asker: super::Asker,
    Path(tenant): Path<String>,
    Json(wire::NewKey { name, buckets, read_only }): Json<wire::NewKey>,
) -> Created<wire::Key> {
    // All tenants' keys share the room in the map.
    if api.node.keys(Some(&tenant)).await?.len() >= MOST_OWN_KEYS {
        asker.check_is_clusters(&format!("having more than {MOST_OWN_KEYS} keys"))?;
    }
    created(with_secret(&api, api.node.create_key(&tenant, &name, Narrowing { buckets, read_only }).await?))
}

pub async fn edit(
    State(api): Shared,
    Path((tenant, name)): Names,
    Json(wire::EditKey { buckets, read_only }): Json<wire::EditKey>,
) -> Answer<wire::Key> {
    Ok(Json(key(&api, api.node.narrow_key(&tenant, &name, Narrowing { buckets, read_only }).await?)))
}

pub async fn rotate(
    State(api): Shared,
    Path((tenant, name)): Names,
    Json(how): Json<wire::Rotate>,
) -> Answer<wire::Key> {
    Ok(Json(with_secret(&api, api.node.rotate_key(&tenant, &name, how.grace_seconds).await?)))
}

pub async fn revoke(State(api): Shared, Path((tenant, name)): Names) -> Answer<wire::Deleted> {
    api.node.revoke_key(&tenant, &name).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

fn key(api: &Api, info: KeyInfo) -> wire::Key {
    wire::Key {
        secret_key: None,
        s3_endpoint: api.objects.url.clone(),
        s3_region: api.objects.region.clone(),
        swift_auth_url: api.objects.url.as_ref().map(|url| format!("{url}/auth/v1.0")),
        swift_user: format!("{}:{}", info.tenant, info.name),
        info,
    }
}

fn with_secret(api: &Api, Issued { info, secret_key }: Issued) -> wire::Key {
    wire::Key { secret_key: Some(secret_key), ..key(api, info) }
}
