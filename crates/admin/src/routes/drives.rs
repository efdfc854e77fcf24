use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use varve_node::{DriveReport, Progress};

/// The drives being added now, by path, so that a second request can follow their progress.
#[derive(Default)]
pub struct Preparations(Mutex<BTreeMap<PathBuf, Progress>>);

impl Preparations {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Progress>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin(&self, path: &std::path::Path) -> Result<Progress, ApiError> {
        let mut running = self.lock();
        if running.contains_key(path) {
            let message = format!("{} is already being added; wait for that to end", path.display());
            return Err(ApiError::new(StatusCode::CONFLICT, "conflict", message));
        }
        Ok(running.entry(path.to_owned()).or_default().clone())
    }
}

pub async fn list(State(api): Shared) -> Json<wire::Drives> {
    let drives = api.node.report().await.drives;
    let describe = |(path, progress): (&PathBuf, &Progress)| {
        let (done_bytes, total_bytes) = progress.get();
        wire::Preparing { path: path.clone(), done_bytes, total_bytes }
    };
    let preparing = api.preparing.lock().iter().map(describe).collect();
    Json(wire::Drives { drives, preparing })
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
    let progress = api.preparing.begin(&path)?;
    let id = match replacing {
        Some(old) => api.node.replace_drive(old, new.into(), progress).await,
        None => api.node.add_drive(new.into(), progress).await,
    };
    api.preparing.lock().remove(&path);
    created(find(api, id?).await?)
}

async fn find(api: &Api, id: u32) -> Result<DriveReport, ApiError> {
    let drive = api.node.report().await.drives.into_iter().find(|drive| drive.id == id);
    drive.ok_or_else(|| ApiError::not_found(format!("there is no drive {id}; `varve drive list` names them")))
}
