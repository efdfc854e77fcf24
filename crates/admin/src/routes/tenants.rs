use super::{Answer, Created, Shared, created};
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{DatasetInfo, Kind, TenantInfo};

pub async fn list(State(api): Shared) -> Answer<wire::Tenants> {
    Ok(Json(wire::Tenants { tenants: api.node.tenants().await? }))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Tenant> {
    Ok(Json(tenant(api.node.tenant(&name).await?, &api.node.datasets(None, Some(&name)).await?)))
}

pub async fn create(State(api): Shared, Json(new): Json<wire::NewTenant>) -> Created<wire::Tenant> {
    created(tenant(api.node.create_tenant(&new.name, new.email.as_deref()).await?, &[]))
}

pub async fn delete(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    api.node.delete_tenant(&name).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

fn tenant(info: TenantInfo, datasets: &[DatasetInfo]) -> wire::Tenant {
    let names =
        |kind| datasets.iter().filter(|found| found.kind == kind).map(|found| found.name.clone()).collect();
    let stored_bytes = datasets.iter().map(|dataset| dataset.stored_bytes).sum();
    wire::Tenant {
        info,
        volumes: names(Kind::Volume),
        shares: names(Kind::Share),
        buckets: names(Kind::Bucket),
        stored_bytes,
    }
}
