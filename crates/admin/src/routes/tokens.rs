use super::{Answer, Created, Shared, created};
use crate::access::Principal;
use crate::wire;
use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use serde::Deserialize;
use varve_node::AuditQuery;

const DEFAULT_ENTRIES: usize = 100;

pub async fn list(State(api): Shared) -> Answer<wire::Tokens> {
    Ok(Json(wire::Tokens { tokens: api.node.tokens().await? }))
}

pub async fn create(State(api): Shared, Json(new): Json<wire::NewToken>) -> Created<wire::IssuedToken> {
    let (info, token) = api.node.create_token(&new.name, new.role, new.tenant.as_deref()).await?;
    created(wire::IssuedToken { info, token })
}

pub async fn revoke(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    api.node.revoke_token(&name).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    tenant: Option<String>,
    since_unix_ms: u64,
    limit: Option<usize>,
}

pub async fn audit(
    State(api): Shared,
    Extension(principal): Extension<Principal>,
    Query(Selection { tenant, mut since_unix_ms, limit }): Query<Selection>,
) -> Answer<wire::Audit> {
    // An earlier tenant may have had its name.
    if let Some(own) = principal.tenant() {
        since_unix_ms = since_unix_ms.max(api.node.tenant(own).await?.created_unix.unwrap_or(0) * 1000);
    }
    let query = AuditQuery {
        tenant: principal.narrow(tenant)?,
        since_unix_ms,
        limit: limit.unwrap_or(DEFAULT_ENTRIES),
    };
    let (entries, missing_nodes) = api.node.read_audit(query).await?;
    Ok(Json(wire::Audit { entries, missing_nodes }))
}
