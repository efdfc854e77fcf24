use super::{Answer, Api, Created, Shared, Whose, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{Kind, SecretInfo, TenantChange, TenantInfo};

pub async fn list(State(api): Shared, Whose(own): Whose) -> Answer<wire::Tenants> {
    let mut tenants = api.node.tenants().await?;
    tenants.retain(|tenant| own.as_ref().is_none_or(|own| *own == tenant.name));
    Ok(Json(wire::Tenants { tenants }))
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Tenant> {
    tenant(&api, api.node.tenant(&name).await?).await.map(Json)
}

pub async fn create(State(api): Shared, Json(mut new): Json<wire::TenantSettings>) -> Created<wire::Tenant> {
    let name = new.name.take().ok_or_else(|| ApiError::invalid("a new tenant needs a `name`"))?;
    created(tenant(&api, api.node.create_tenant(&name, change(new)?).await?).await?)
}

pub async fn edit(
    State(api): Shared,
    Path(name): Path<String>,
    Json(settings): Json<wire::TenantSettings>,
) -> Answer<wire::Tenant> {
    tenant(&api, api.node.set_tenant(&name, change(settings)?).await?).await.map(Json)
}

pub async fn rotate_key(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Tenant> {
    let change = TenantChange { rotate_key: true, ..TenantChange::default() };
    tenant(&api, api.node.set_tenant(&name, change).await?).await.map(Json)
}

pub async fn delete(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    api.node.delete_tenant(&name).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

pub async fn secret(State(api): Shared) -> Answer<SecretInfo> {
    Ok(Json(api.node.secret().await?))
}

pub async fn rotate_secret(State(api): Shared, Json(how): Json<wire::RotateSecret>) -> Answer<SecretInfo> {
    Ok(Json(api.node.rotate_secret(how.destroy_old).await?))
}

fn change(settings: wire::TenantSettings) -> Result<TenantChange, ApiError> {
    let wire::TenantSettings { name, email, quota_bytes, reserved_bytes, compression, dedupe, encrypt, rate } =
        settings;
    if name.is_some() {
        return Err(ApiError::invalid("a tenant cannot be renamed"));
    }
    Ok(TenantChange {
        email,
        quota_bytes,
        reserved_bytes,
        compression,
        dedupe,
        encrypt,
        rate,
        rotate_key: false,
    })
}

async fn tenant(api: &Api, info: TenantInfo) -> Result<wire::Tenant, ApiError> {
    let datasets = api.node.datasets(None, Some(&info.name)).await?;
    let names =
        |kind| datasets.iter().filter(|found| found.kind == kind).map(|found| found.name.clone()).collect();
    Ok(wire::Tenant {
        converting_bytes: api.node.converting_bytes(&info.name).await?,
        info,
        volumes: names(Kind::Volume),
        shares: names(Kind::Share),
        buckets: names(Kind::Bucket),
        stored_bytes: datasets.iter().map(|dataset| dataset.stored_bytes).sum(),
    })
}
