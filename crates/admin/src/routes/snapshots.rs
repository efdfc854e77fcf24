use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::VolumeInfo;

pub async fn list_all(State(api): Shared) -> Answer<wire::Snapshots> {
    let volumes = api.node.volumes().await?;
    let snapshots = volumes.into_iter().flat_map(|volume| snapshots_of(&api, volume)).collect();
    Ok(Json(wire::Snapshots { snapshots }))
}

pub async fn list(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Snapshots> {
    let volume = api.node.volume(&name).await?;
    if !volume.online {
        return Err(ApiError::unavailable(format!("volume {name} is offline; `varve status` says why")));
    }
    Ok(Json(wire::Snapshots { snapshots: snapshots_of(&api, volume).collect() }))
}

pub async fn create(
    State(api): Shared,
    Path(name): Path<String>,
    Json(new): Json<wire::NewName>,
) -> Created<wire::Snapshot> {
    let volume = api.node.create_snapshot(&name, &new.name).await?;
    let snapshot = snapshots_of(&api, volume).find(|snapshot| snapshot.info.name == new.name);
    let gone = || ApiError::not_found(format!("{name}@{} was deleted as soon as it was made", new.name));
    created(snapshot.ok_or_else(gone)?)
}

pub async fn delete(
    State(api): Shared,
    Path((name, snapshot)): Path<(String, String)>,
) -> Answer<wire::Deleted> {
    api.node.delete_snapshot(&name, &snapshot).await?;
    Ok(Json(wire::Deleted { deleted: format!("{name}@{snapshot}") }))
}

pub async fn rollback(
    State(api): Shared,
    Path(name): Path<String>,
    Json(to): Json<wire::Rollback>,
) -> Answer<wire::Volume> {
    Ok(Json(api.volume(api.node.rollback(&name, &to.snapshot, to.force).await?)))
}

pub async fn clone(
    State(api): Shared,
    Path((name, snapshot)): Path<(String, String)>,
    Json(new): Json<wire::NewName>,
) -> Created<wire::Volume> {
    created(api.volume(api.node.clone_snapshot(&name, &snapshot, &new.name).await?))
}

fn snapshots_of(api: &Api, volume: VolumeInfo) -> impl Iterator<Item = wire::Snapshot> {
    let dataset = volume.name;
    volume.snapshots.into_iter().map(move |info| wire::Snapshot {
        uris: (api.volume_uris)(&format!("{dataset}@{}", info.name)),
        dataset: dataset.clone(),
        info,
    })
}
