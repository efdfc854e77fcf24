use super::{Answer, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeleteOptions {
    with_snapshots: bool,
    force: bool,
}

pub async fn list(State(api): Shared) -> Answer<wire::Volumes> {
    let volumes = api.node.volumes().await?.into_iter().map(|info| api.volume(info)).collect();
    Ok(Json(wire::Volumes { volumes }))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Volume> {
    Ok(Json(api.volume(api.node.volume(&name).await?)))
}

pub async fn create(State(api): Shared, Json(new): Json<wire::NewVolume>) -> Created<wire::Volume> {
    let (pool, tenant) = (new.pool.as_deref(), new.tenant.as_deref());
    created(
        api.volume(
            api.node
                .create_volume_with(&new.name, new.size_bytes, pool, tenant, new.flash.unwrap_or_default())
                .await?,
        ),
    )
}

pub async fn grow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Grow>,
) -> Answer<wire::Volume> {
    Ok(Json(api.volume(api.node.grow_volume(&name, to.size_bytes).await?)))
}

pub async fn rename(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::NewName>,
) -> Answer<wire::Volume> {
    Ok(Json(api.volume(api.node.rename_volume(&name, &to.name).await?)))
}

pub async fn allow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(list): Json<wire::Allow>,
) -> Answer<wire::Volume> {
    Ok(Json(api.volume(api.node.set_allow(&name, &list.allow).await?)))
}

pub async fn edit_allow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(edit): Json<wire::EditAllow>,
) -> Answer<wire::Volume> {
    Ok(Json(api.volume(api.node.edit_allow(&name, &edit.add, &edit.remove).await?)))
}

pub async fn relocate(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Move>,
) -> Answer<wire::Volume> {
    let moved = match (to.node, to.pool) {
        (Some(node), None) => api.node.move_volume_to_node(&name, &node).await,
        (None, Some(pool)) => {
            let progress = api.moving.begin(&name, format!("volume {name} is already being moved"))?;
            let moved = api.node.move_volume_to_pool(&name, &pool, progress).await;
            api.moving.end(&name);
            moved
        }
        _ => return Err(ApiError::invalid("name either a node or a pool to move to")),
    };
    Ok(Json(api.volume(moved?)))
}

pub async fn set_flash(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::SetFlash>,
) -> Answer<wire::Volume> {
    let progress = api.moving.begin(&name, format!("volume {name} is already being moved"))?;
    let moved = api.node.set_flash(&name, to.flash, progress).await;
    api.moving.end(&name);
    Ok(Json(api.volume(moved?)))
}

pub async fn moves(State(api): Shared) -> Json<wire::Moves> {
    let describe = |volume, (done_bytes, total_bytes)| wire::Moving { volume, done_bytes, total_bytes };
    Json(wire::Moves { moves: api.moving.list(describe) })
}

pub async fn delete(
    State(api): Shared,
    Path(name): Path<String>,
    Query(options): Query<DeleteOptions>,
) -> Answer<wire::Deleted> {
    api.node.delete_volume(&name, options.with_snapshots, options.force).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}
