//! The routes of `/api/v1`. They are a promise: one may be added, but none changed or removed.

mod drives;
mod pools;
mod snapshots;
mod volumes;

use crate::error::ApiError;
use crate::server::VolumeUris;
use crate::{health, wire};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use std::sync::Arc;
use std::time::Duration;
use varve_node::{Node, ScrubReport, VolumeInfo};

pub(crate) struct Api {
    node: Node,
    volume_uris: VolumeUris,
    scrub_every: Option<Duration>,
    preparing: drives::Preparations,
}

impl Api {
    pub fn new(node: Node, volume_uris: VolumeUris, scrub_every: Option<Duration>) -> Api {
        Api { node, volume_uris, scrub_every, preparing: drives::Preparations::default() }
    }

    fn volume(&self, info: VolumeInfo) -> wire::Volume {
        wire::Volume { uris: (self.volume_uris)(&info.name), info }
    }
}

type Shared = State<Arc<Api>>;
type Answer<T> = Result<Json<T>, ApiError>;
type Created<T> = Result<(StatusCode, Json<T>), ApiError>;

fn created<T>(body: T) -> Created<T> {
    Ok((StatusCode::CREATED, Json(body)))
}

pub(crate) fn router(api: Api) -> Router {
    let routes = Router::new()
        .route("/status", get(status))
        .route("/scrub", get(scrub).post(start_scrub))
        .route("/pools", get(pools::list).post(pools::create))
        .route("/pools/{name}", get(pools::show).delete(pools::delete))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{name}", get(volumes::show).delete(volumes::delete))
        .route("/volumes/{name}/grow", post(volumes::grow))
        .route("/volumes/{name}/rename", post(volumes::rename))
        .route("/volumes/{name}/allow", put(volumes::allow))
        // Every kind of dataset snapshots alike, and `NAME@SNAP` does not say which kind it names.
        .route("/snapshots", get(snapshots::list_all))
        .route("/datasets/{name}/snapshots", get(snapshots::list).post(snapshots::create))
        .route("/datasets/{name}/snapshots/{snapshot}", delete(snapshots::delete))
        .route("/datasets/{name}/snapshots/{snapshot}/clones", post(snapshots::clone))
        .route("/datasets/{name}/rollback", post(snapshots::rollback))
        .route("/drives", get(drives::list).post(drives::add))
        .route("/drives/{id}", get(drives::show))
        .route("/drives/{id}/drain", put(drives::drain).delete(drives::cancel_drain))
        .route("/drives/{id}/replace", post(drives::replace));
    Router::new().nest(wire::PREFIX, routes).with_state(Arc::new(api))
}

async fn status(State(api): Shared) -> Json<wire::Status> {
    let report = api.node.report().await;
    Json(wire::Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        health: health::assess(&report),
        scrub_every_seconds: api.scrub_every.map(|every| every.as_secs()),
        report,
    })
}

async fn scrub(State(api): Shared) -> Json<ScrubReport> {
    Json(api.node.report().await.scrub)
}

async fn start_scrub(State(api): Shared) -> (StatusCode, Json<wire::ScrubStarted>) {
    (StatusCode::ACCEPTED, Json(wire::ScrubStarted { run: api.node.start_scrub().await }))
}
