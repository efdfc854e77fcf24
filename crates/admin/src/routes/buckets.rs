use super::{Answer, Asker, Created, DeleteOptions, Shared, Whose, created};
use crate::wire;
use axum::Json;
use axum::extract::{Path, Query, State};
use varve_node::Kind;

pub async fn list(State(api): Shared, whose: Whose) -> Answer<wire::Buckets> {
    Ok(Json(wire::Buckets { buckets: api.datasets(Kind::Bucket, whose).await? }))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.dataset(Some(Kind::Bucket), &name).await?)))
}

pub async fn create(
    State(api): Shared,
    asker: Asker,
    Json(mut new): Json<wire::NewBucket>,
) -> Created<wire::Dataset> {
    new.tenant = asker.narrow(new.tenant)?;
    created(api.dataset(api.node.create_bucket(&new.name, new.pool.as_deref(), new.tenant.as_deref()).await?))
}

pub async fn relocate(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Move>,
) -> Answer<wire::Dataset> {
    api.relocate(Kind::Bucket, name, to).await
}

pub async fn delete(
    State(api): Shared,
    Path(name): Path<String>,
    Query(options): Query<DeleteOptions>,
) -> Answer<wire::Deleted> {
    api.node.delete_bucket(&name, options.with_snapshots, options.force).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}
