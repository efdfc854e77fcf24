use super::{Answer, Shared};
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{Rate, Usage};

pub async fn of_tenant(State(api): Shared, Path(name): Path<String>) -> Answer<wire::TenantUsage> {
    let mut datasets = Vec::new();
    for dataset in api.node.datasets(None, Some(&name)).await? {
        let usage = api.node.usage(&dataset.name).await?;
        datasets.push(wire::DatasetUsage { name: dataset.name, kind: dataset.kind, usage });
    }
    let left = api.node.left_for_clones(&name).await?;
    let usage = datasets.iter().map(|dataset| dataset.usage).chain([left]).sum();
    Ok(Json(wire::TenantUsage { name, usage, datasets }))
}

pub async fn of_dataset(State(api): Shared, Path(name): Path<String>) -> Answer<wire::DatasetUsage> {
    let (kind, usage) = (api.node.dataset(None, &name).await?.kind, api.node.usage(&name).await?);
    Ok(Json(wire::DatasetUsage { name, kind, usage }))
}

pub async fn of_snapshot(
    State(api): Shared,
    Path((dataset, name)): Path<(String, String)>,
) -> Answer<wire::SnapshotUsage> {
    let Usage { logical_bytes, physical_bytes, raw_bytes, .. } =
        api.node.snapshot_usage(&dataset, &name).await?;
    Ok(Json(wire::SnapshotUsage { dataset, name, logical_bytes, physical_bytes, raw_bytes }))
}

pub async fn set_rate(
    State(api): Shared,
    Path(name): Path<String>,
    Json(rate): Json<Rate>,
) -> Answer<wire::Dataset> {
    Ok(Json(api.dataset(api.node.set_rate(&name, rate).await?)))
}
