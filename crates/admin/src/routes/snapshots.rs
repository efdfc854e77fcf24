use super::{Answer, Api, Created, Shared, Whose, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use varve_node::{DatasetInfo, Kind, ScheduleRecord};

pub async fn list_all(State(api): Shared, Whose(tenant): Whose) -> Answer<wire::Snapshots> {
    let datasets = api.node.datasets(None, tenant.as_deref()).await?;
    let snapshots = datasets.into_iter().flat_map(|dataset| snapshots_of(&api, dataset)).collect();
    Ok(Json(wire::Snapshots { snapshots }))
}

pub async fn list(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Snapshots> {
    let dataset = api.node.dataset(None, &name).await?;
    if !dataset.online {
        return Err(ApiError::unavailable(format!(
            "{} {name} is offline; `varve status` says why",
            dataset.kind
        )));
    }
    Ok(Json(wire::Snapshots { snapshots: snapshots_of(&api, dataset).collect() }))
}

pub async fn create(
    State(api): Shared,
    Path(name): Path<String>,
    Json(new): Json<wire::NewName>,
) -> Created<wire::Snapshot> {
    let dataset = api.node.create_snapshot(&name, &new.name).await?;
    let snapshot = snapshots_of(&api, dataset).find(|snapshot| snapshot.info.name == new.name);
    let gone = || ApiError::not_found(format!("{name}@{} was deleted as soon as it was made", new.name));
    created(snapshot.ok_or_else(gone)?)
}

pub async fn create_together(
    State(api): Shared,
    Json(new): Json<wire::NewSnapshots>,
) -> Created<wire::Snapshots> {
    api.node.snapshot_together(&new.datasets, &new.name).await?;
    let mut snapshots = Vec::new();
    for name in &new.datasets {
        snapshots.extend(
            snapshots_of(&api, api.node.dataset(None, name).await?)
                .filter(|found| found.info.name == new.name),
        );
    }
    created(wire::Snapshots { snapshots })
}

pub async fn schedules(State(api): Shared) -> Answer<wire::Schedules> {
    Ok(Json(wire::Schedules { schedules: api.node.schedules().await? }))
}

pub async fn set_schedule(
    State(api): Shared,
    Path(name): Path<String>,
    Json(set): Json<wire::SetSchedule>,
) -> Answer<ScheduleRecord> {
    let every_seconds = set.every_seconds.or(set.keep.shortest_seconds()).unwrap_or(0);
    let schedule = ScheduleRecord { name, datasets: set.datasets, every_seconds, keep: set.keep };
    api.node.set_schedule(schedule.clone()).await?;
    Ok(Json(schedule))
}

pub async fn delete_schedule(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    api.node.delete_schedule(&name).await?;
    Ok(Json(wire::Deleted { deleted: name }))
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
) -> Answer<wire::Dataset> {
    let rolled = api.node.rollback(&name, &to.snapshot, to.force).await?;
    if rolled.kind == Kind::Share {
        api.shares.smb.settle().await;
    }
    Ok(Json(api.dataset(rolled)))
}

pub async fn clone(
    State(api): Shared,
    Path((name, snapshot)): Path<(String, String)>,
    Json(new): Json<wire::NewName>,
) -> Created<wire::Dataset> {
    created(api.dataset(api.node.clone_snapshot(&name, &snapshot, &new.name).await?))
}

fn snapshots_of(api: &Api, dataset: DatasetInfo) -> impl Iterator<Item = wire::Snapshot> {
    let DatasetInfo { name, kind, snapshots, .. } = dataset;
    snapshots.into_iter().map(move |info| wire::Snapshot {
        uris: match kind {
            Kind::Volume => (api.volume_uris)(&format!("{name}@{}", info.name)),
            Kind::Share => api.nfs_uris(&format!("{name}/.snapshot/{}", info.name)),
            Kind::Bucket => vec![],
        },
        dataset: name.clone(),
        kind,
        info,
    })
}
