use super::{Answer, Asker, Created, DeleteOptions, Shared, Whose, created};
use crate::wire;
use axum::Json;
use axum::extract::{Path, Query, State};
use varve_node::Kind;

pub async fn list(State(api): Shared, whose: Whose) -> Answer<wire::Volumes> {
    Ok(Json(wire::Volumes { volumes: api.datasets(Kind::Volume, whose).await? }))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.volume(&name).await?)))
}

pub async fn create(
    State(api): Shared,
    asker: Asker,
    Json(mut new): Json<wire::NewVolume>,
) -> Created<wire::Dataset> {
    new.tenant = asker.narrow(new.tenant)?;
    if new.flash.is_some() {
        asker.check_is_clusters("choosing the flash")?;
    }
    let (pool, tenant) = (new.pool.as_deref(), new.tenant.as_deref());
    created(
        api.dataset(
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
) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.grow_volume(&name, to.size_bytes).await?)))
}

pub async fn rename(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::NewName>,
) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.rename_volume(&name, &to.name).await?)))
}

pub async fn allow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(list): Json<wire::Allow>,
) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.set_allow(&name, &list.allow).await?)))
}

pub async fn edit_allow(
    State(api): Shared,
    Path(name): Path<String>,
    Json(edit): Json<wire::EditAllow>,
) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.edit_allow(&name, &edit.add, &edit.remove).await?)))
}

pub async fn relocate(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Move>,
) -> Answer<wire::Dataset> {
    api.relocate(Kind::Volume, name, to).await
}

pub async fn set_flash(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::SetFlash>,
) -> Answer<wire::Dataset> {
    let progress = api.moving.begin(&name, format!("volume {name} is already being moved"))?;
    let moved = api.node.set_flash(&name, to.flash, progress).await;
    api.moving.end(&name);
    Ok(Json(api.dataset(moved?)))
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
