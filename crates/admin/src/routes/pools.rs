use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{PoolReport, PoolSpec};

pub async fn list(State(api): Shared) -> Json<wire::Pools> {
    Json(wire::Pools { pools: api.node.report().await.pools })
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<PoolReport> {
    Ok(Json(find(&api, &name).await?))
}

pub async fn create(State(api): Shared, Json(new): Json<wire::NewPool>) -> Created<PoolReport> {
    let spec = PoolSpec {
        name: new.name.clone(),
        copies: parse_copies(&new.protect)?,
        min: new.min,
        failure_domain: new.failure_domain,
    };
    api.node.create_pool(spec).await?;
    created(find(&api, &new.name).await?)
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

fn parse_copies(protect: &str) -> Result<u32, ApiError> {
    let unknown =
        || ApiError::invalid(format!("{protect:?} is not a protection; write copies:N, such as copies:2"));
    let (scheme, number) = protect.split_once(':').ok_or_else(unknown)?;
    match scheme.trim().to_ascii_lowercase().as_str() {
        "copies" => number.trim().parse().map_err(|_| unknown()),
        "ec" => Err(ApiError::invalid(format!(
            "erasure codes such as {protect:?} are not supported by this release; use copies:2 or copies:3"
        ))),
        _ => Err(unknown()),
    }
}
