use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{PoolChange, PoolReport, PoolSpec};

pub async fn list(State(api): Shared) -> Json<wire::Pools> {
    Json(wire::Pools { pools: api.node.report().await.pools })
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<PoolReport> {
    Ok(Json(find(&api, &name).await?))
}

pub async fn create(State(api): Shared, Json(new): Json<wire::NewPool>) -> Created<PoolReport> {
    let wire::NewPool { name, protect, min, failure_domain, class, ceph, cold, cold_after_seconds } = new;
    let terms =
        change_of(wire::EditPool { protect, min, failure_domain, cold, cold_after_seconds, recall: false })?;
    api.node.create_pool(PoolSpec { name: name.clone(), class, ceph, terms }).await?;
    created(find(&api, &name).await?)
}

pub async fn edit(
    State(api): Shared,
    Path(name): Path<String>,
    Json(edit): Json<wire::EditPool>,
) -> Answer<PoolReport> {
    api.node.change_pool(&name, change_of(edit)?).await?;
    Ok(Json(find(&api, &name).await?))
}

pub async fn delete(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    api.node.delete_pool(&name).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

async fn find(api: &Api, name: &str) -> Result<PoolReport, ApiError> {
    let pool = api.node.report().await.pools.into_iter().find(|pool| pool.name == name);
    pool.ok_or_else(|| {
        ApiError::not_found(format!("there is no pool {name:?}; `varve pool list` names them"))
    })
}

fn change_of(edit: wire::EditPool) -> Result<PoolChange, ApiError> {
    let wire::EditPool { protect, min, failure_domain, cold, cold_after_seconds, recall } = edit;
    if recall && cold_after_seconds.is_some() {
        return Err(ApiError::invalid("give either recall or cold_after_seconds"));
    }
    let cold_after_seconds = if recall { Some(None) } else { cold_after_seconds.map(Some) };
    let protection = protect.map(|text| text.parse()).transpose()?;
    Ok(PoolChange { protection, min, failure_domain, cold, cold_after_seconds })
}
