use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::DriveReport;

pub async fn list(State(api): Shared) -> Json<wire::Drives> {
    let report = api.node.report().await;
    let preparing = api.preparing.list(|path, (done_bytes, total_bytes)| wire::Preparing {
        path,
        done_bytes,
        total_bytes,
    });
    let node_names = report.nodes.into_iter().map(|node| (node.id, node.name)).collect();
    Json(wire::Drives { drives: report.drives, preparing, node: report.node, node_names })
}

pub async fn show(State(api): Shared, Path(id): Path<u32>) -> Answer<DriveReport> {
    Ok(Json(find(&api, id).await?))
}

pub async fn add(State(api): Shared, Json(new): Json<wire::NewDrive>) -> Created<DriveReport> {
    take_in(&api, new, None).await
}

pub async fn replace(
    State(api): Shared,
    Path(id): Path<u32>,
    Json(new): Json<wire::NewDrive>,
) -> Created<DriveReport> {
    take_in(&api, new, Some(id)).await
}

pub async fn drain(State(api): Shared, Path(id): Path<u32>) -> Answer<wire::Drain> {
    api.node.drain_drive(id).await?;
    Ok(Json(wire::Drain { id, draining: true }))
}

pub async fn cancel_drain(State(api): Shared, Path(id): Path<u32>) -> Answer<wire::Drain> {
    api.node.cancel_drain(id).await?;
    Ok(Json(wire::Drain { id, draining: false }))
}

async fn take_in(api: &Api, new: wire::NewDrive, replacing: Option<u32>) -> Created<DriveReport> {
    let path = new.path.clone();
    if !path.is_absolute() {
        return Err(ApiError::invalid(format!("{path:?} is not an absolute path")));
    }
    let progress = api.preparing.begin(&path, format!("{} is already being added", path.display()))?;
    let id = match replacing {
        Some(old) => api.node.replace_drive(old, new.into(), progress).await,
        None => api.node.add_drive(new.into(), progress).await,
    };
    api.preparing.end(&path);
    created(find(api, id?).await?)
}

async fn find(api: &Api, id: u32) -> Result<DriveReport, ApiError> {
    let drive = api.node.report().await.drives.into_iter().find(|drive| drive.id == id);
    drive.ok_or_else(|| ApiError::not_found(format!("there is no drive {id}; `varve drive list` names them")))
}
